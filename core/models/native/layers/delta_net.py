"""Gated DeltaNet: linear attention with a state of fixed size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from forerun.core.models.native.architecture import Layer, Run
from forerun.core.models.native.forward import Pass
from forerun.core.models.native.loader import Loader
from forerun.core.models.shard import divide_heads, divide_outputs, scaled
from forerun.kernels.interface import KVShape, StateShape
from forerun.kernels.quantised import Weight
from forerun.kernels.recurrent import DeltaRule


@dataclass(frozen=True)
class DeltaNet(Layer):
    """A Gated DeltaNet layer. Ranks divide its value heads, each with its state."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    interleaved: bool = False  # its projections are stored key head by key head, as Qwen3-Next's are

    @property
    def most_ranks(self) -> int:
        return self.value_heads

    def _parts(self, ranks: int) -> dict[str, list[range]]:
        """Each rank's outputs of each projection, in the order that they are fused in."""
        heads, key_heads = divide_heads(self.value_heads, self.key_heads, ranks)
        keys, values = scaled(key_heads, self.key_dim), scaled(heads, self.value_dim)
        return {"z": values, "q": keys, "k": keys, "v": values, "b": heads, "a": heads}

    def weights(self, hidden: int, rank: int, ranks: int) -> int:
        projected = sum(len(parts[rank]) for parts in self._parts(ranks).values())
        return projected * hidden + len(divide_outputs(hidden, ranks)[rank]) * self.value_heads * self.value_dim

    def kv_layers(self, rank: int, ranks: int) -> tuple[KVShape, ...]:
        own = {name: len(parts[rank]) for name, parts in self._parts(ranks).items()}
        channels = sum(own[name] for name in "qkvba")
        return (StateShape(own["b"], self.key_dim, self.value_dim, channels=channels, history=self.taps - 1),)

    def _dealt(self, loader: Loader, module: str, names: str, shape: Sequence[int]) -> Iterator[Weight]:
        """Read a tensor that holds the named projections' rows, each of a `shape`, and yield this rank's of each."""
        parts = self._parts(loader.shard.size)
        groups = self.key_heads if self.interleaved and module != "conv1d" else 1
        sizes = [parts[name][-1].stop // groups for name in names]

        @cache
        def read() -> Weight:
            reader = loader.source.reader
            method = reader.tensor if module == "conv1d" else reader.matrix
            return method(f"{self.name}.{module}.weight", (sum(sizes) * groups, *shape))

        order = torch.arange(sum(sizes) * groups, device="cpu").view(groups, -1)
        for name, rows in zip(names, order.split(sizes, 1), strict=True):
            yield loader.shard.deal(partial(lambda rows: read()[rows.flatten()], rows), parts[name])

    def _projections(self, loader: Loader) -> dict[str, Weight]:
        found: dict[str, Weight] = {}
        for names in ("qkvz", "ba") if self.interleaved else ("qkv", "z", "b", "a"):
            found.update(zip(names, self._dealt(loader, f"in_proj_{names}", names, [loader.hidden_size]), strict=True))
        return found

    def load(self, loader: Loader) -> Run:
        parts, hidden = self._parts(loader.shard.size), loader.divide(loader.hidden_size)
        own = {name: len(one[loader.shard.rank]) for name, one in parts.items()}
        projection = loader.kernels.pack_fused(list(map(self._projections(loader).__getitem__, parts)))
        output = loader.linear(self.name, {"out_proj": hidden}, self.value_heads * self.value_dim)
        taps = torch.cat(
            [one for one in self._dealt(loader, "conv1d", "qkv", [1, self.taps]) if isinstance(one, Tensor)]
        )
        rule = DeltaRule(
            key_heads=own["k"] // self.key_dim,
            value_heads=own["b"],
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            taps=loader.in_float32(taps[:, 0].T),
            # Worked out before it is divided, as PyTorch rounds an element of `exp` by its place in the tensor.
            rates=loader.in_float32(loader.shard.deal(partial(self._rates, loader), parts["a"])),
            dt_bias=loader.in_float32(loader.vector(f"{self.name}.dt_bias", parts["a"])),
            norm=loader.in_float32(loader.vector(f"{self.name}.norm.weight", loader.everywhere(self.value_dim))),
            eps=loader.eps,
        )
        index = loader.next_state_layer()

        def run(step: Pass, x: Tensor, out: Tensor) -> None:
            assert step.kv.states
            projected, mixed = step.buffer("qkv", projection.outputs), step.buffer("attended", output.inputs)
            gates, inputs = projected[:, : own["z"]], projected[:, own["z"] :]
            results, storage = step.own(mixed, parts["z"]), step.kv.states.layers[index]
            step.kernels.linear(x, projection, projected)
            step.kernels.gated_delta(inputs, gates, rule, storage, step.rows, results)
            step.kernels.store_inputs(inputs, storage, step.rows)
            step.shard.gather(results, parts["z"], mixed)
            step.linear(mixed, output, hidden, out)

        return run

    def _rates(self, loader: Loader) -> Tensor:
        return -loader.source.reader.tensor(f"{self.name}.A_log", (self.value_heads,)).float().exp()
