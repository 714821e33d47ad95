"""Gemma 4's per-layer embeddings: the tables that make them, and the layer by which a block reads its own."""

from dataclasses import dataclass, replace

from torch import Tensor

from forerun.core.models.native.architecture import Layer, PerLayerEmbedding, Run
from forerun.core.models.native.forward import Buffers, Pass
from forerun.core.models.native.loader import Loader
from forerun.core.models.shard import divide_outputs

PER_LAYER = "per layer"  # the buffer [T, blocks * width] that holds them


class PerLayerTables:
    """The weights of a `PerLayerEmbedding`, which only rank 0 holds."""

    def __init__(self, described: PerLayerEmbedding, vocab_size: int, loader: Loader) -> None:
        reader, kernels, hidden = loader.source.reader, loader.kernels, loader.hidden_size
        self._kernels, self._width, total = kernels, described.width, described.width * described.blocks
        self._table = kernels.pack(reader.matrix("embed_tokens_per_layer.weight", (vocab_size, total), vocabulary=True))
        self._projection = kernels.pack(reader.matrix("per_layer_model_projection.weight", (total, hidden)))
        # The projection is meant to be divided by sqrt(hidden) first, which to a norm is only a larger epsilon.
        norm = reader.norm("per_layer_projection_norm", self._width, loader.eps * hidden)
        self._norm = replace(norm, weight=norm.weight.float())

    def embed(self, ids: Tensor, embeddings: Tensor, buffers: Buffers, out: Tensor) -> None:
        kernels, spare = self._kernels, buffers.get("per-layer spare", *out.shape)
        by_block = spare.view(-1, self._width)
        kernels.linear(embeddings, self._projection, spare)
        kernels.add_rms_norm(by_block, None, self._norm, by_block, out.view_as(by_block))
        kernels.lookup(self._table, ids, spare)
        out.add_(spare.mul_(self._width**0.5)).mul_(0.5**0.5)


@dataclass(frozen=True)
class PerLayerInput(Layer):
    """projection(gelu(gate(x)) * the block's own embedding). Each rank has the whole gate, which is narrow."""

    embedding: PerLayerEmbedding
    block: int

    @property
    def most_ranks(self) -> int:
        return self.embedding.width

    def weights(self, hidden: int, rank: int, ranks: int) -> int:
        return self.embedding.width * (hidden + len(divide_outputs(hidden, ranks)[rank]))

    def load(self, loader: Loader) -> Run:
        width, hidden = self.embedding.width, loader.divide(loader.hidden_size)
        gate = loader.linear(self.name, {"per_layer_input_gate": loader.everywhere(width)}, loader.hidden_size)
        projection = loader.linear(self.name, {"per_layer_projection": hidden}, width)

        def run(step: Pass, x: Tensor, out: Tensor) -> None:
            own = step.buffer(PER_LAYER, width * self.embedding.blocks).narrow(1, width * self.block, width)
            gates = step.buffer("per-layer gates", width)
            step.kernels.linear(x, gate, gates)
            step.kernels.activate_and_mul(gates, own, "gelu", gates)
            step.linear(gates, projection, hidden, out)

        return run
