"""The gated short convolution."""

from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from forerun.core.models.native.architecture import Layer, Run
from forerun.core.models.native.forward import Pass
from forerun.core.models.native.loader import Loader
from forerun.core.models.shard import divide_outputs
from forerun.kernels.interface import KVShape, StateShape
from forerun.kernels.recurrent import Convolution

_FUSED_ORDER = (1, 0, 2)  # `in_proj` gives B, C and x. With C first, the two that must be kept are neighbours.


@dataclass(frozen=True)
class ShortConvolution(Layer):
    """out_proj(C * convolution(B * x)). Ranks divide its channels."""

    channels: int
    taps: int
    bias: bool = False

    @property
    def most_ranks(self) -> int:
        return self.channels

    def weights(self, hidden: int, rank: int, ranks: int) -> int:
        own, outputs = (len(divide_outputs(count, ranks)[rank]) for count in (self.channels, hidden))
        return 3 * own * hidden + outputs * self.channels

    def kv_layers(self, rank: int, ranks: int) -> tuple[KVShape, ...]:
        own = len(divide_outputs(self.channels, ranks)[rank])
        return (StateShape(0, 0, 0, channels=2 * own, history=self.taps - 1),)

    def load(self, loader: Loader) -> Run:
        name, width, deal = self.name, self.channels, loader.shard.deal
        parts, hidden = loader.divide(width), loader.divide(loader.hidden_size)
        matrix = cache(lambda: loader.source.reader.matrix(f"{name}.in_proj.weight", (3 * width, loader.hidden_size)))
        vector = cache(lambda: loader.source.reader.tensor(f"{name}.in_proj.bias", (3 * width,)))
        thirds = [slice(third * width, (third + 1) * width) for third in _FUSED_ORDER]
        weights = [deal(partial(lambda rows: matrix()[rows], rows), parts) for rows in thirds]
        biases = [deal(partial(lambda rows: vector()[rows], rows), parts) for rows in thirds if self.bias]
        projection = loader.kernels.pack_fused(weights, torch.cat(biases) if biases else None)
        output = loader.linear(name, {"out_proj": hidden}, width, self.bias)
        taps = deal(lambda: loader.source.reader.tensor(f"{name}.conv.weight", (width, 1, self.taps)), parts)
        bias = loader.in_float32(loader.vector(f"{name}.conv.bias", parts)) if self.bias else None
        convolution, own = Convolution(loader.in_float32(taps[:, 0].T), bias), len(parts[loader.shard.rank])
        index = loader.next_state_layer()

        def run(step: Pass, x: Tensor, out: Tensor) -> None:
            assert step.kv.states
            projected, mixed = step.buffer("qkv", projection.outputs), step.buffer("attended", width)
            gates, inputs = projected[:, :own], projected[:, own:]
            results, storage = step.own(mixed, parts), step.kv.states.layers[index]
            step.kernels.linear(x, projection, projected)
            step.kernels.short_convolution(inputs, gates, convolution, storage, step.rows, results)
            step.kernels.store_inputs(inputs, storage, step.rows)
            step.shard.gather(results, parts, mixed)
            step.linear(mixed, output, hidden, out)

        return run
