"""Grouped-query attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from forerun.core.models.native.architecture import Layer, Run
from forerun.core.models.native.forward import Pass
from forerun.core.models.native.loader import Loader
from forerun.core.models.shard import divide_heads, divide_outputs, scaled
from forerun.kernels.interface import KVLayer, KVShape, Rotary, Scoring


def _first_heads(pages: KVLayer, count: int) -> KVLayer:
    """A proposer that runs the target has pages for all of its heads, of which a rank fills the first few."""
    return pages if pages.keys.shape[1] == count else KVLayer(pages.keys[:, :count], pages.values[:, :count])


@dataclass(frozen=True)
class Attention(Layer):
    """Attention with rotary positions. Ranks divide its heads."""

    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False

    @property
    def most_ranks(self) -> int:
        return self.query_heads

    def _own_heads(self, rank: int, ranks: int) -> tuple[int, int]:
        queries, keys = divide_heads(self.query_heads, self.kv_heads, ranks)
        return len(queries[rank]), len(keys[rank])

    def weights(self, hidden: int, rank: int, ranks: int) -> int:
        (queries, keys), outputs = self._own_heads(rank, ranks), len(divide_outputs(hidden, ranks)[rank])
        return ((queries + 2 * keys) * hidden + outputs * self.query_heads) * self.head_dim

    def kv_layers(self, rank: int, ranks: int) -> tuple[KVShape, ...]:
        return (KVShape(self._own_heads(rank, ranks)[1], self.head_dim, self.head_dim, self.window),)

    def load(self, loader: Loader) -> Run:
        dim, shard, hidden = self.head_dim, loader.shard, loader.divide(loader.hidden_size)
        query_parts, key_parts = (scaled(one, dim) for one in divide_heads(self.query_heads, self.kv_heads, shard.size))
        query_heads, kv_heads = self._own_heads(shard.rank, shard.size)
        projections = {"q_proj": query_parts, "k_proj": key_parts, "v_proj": key_parts}
        qkv = loader.linear(self.name, projections, loader.hidden_size, self.qkv_bias)
        output = loader.linear(self.name, {"o_proj": hidden}, self.query_heads * dim, self.output_bias)
        norms = [loader.norm(f"{self.name}.{name}", dim) for name in ("q_norm", "k_norm") if self.head_norms]
        rotary, scoring = Rotary(loader.rotary_table(dim), *norms), Scoring(dim**-0.5, self.window)
        index = loader.next_kv_layer()

        def run(step: Pass, x: Tensor, out: Tensor) -> None:
            kernels, pages = step.kernels, _first_heads(step.kv.layers[index], kv_heads)
            projected, attended = step.buffer("qkv", qkv.outputs), step.buffer("attended", output.inputs)
            queries, keys, values = projected.unflatten(1, (-1, dim)).split([query_heads, kv_heads, kv_heads], 1)
            own, rows = step.own(attended, query_parts), step.kv.rows_for(index, step.rows)
            kernels.linear(x, qkv, projected)
            kernels.rotate_and_store(queries, keys, values, rotary, pages, rows)
            kernels.paged_attention(queries, pages, rows, scoring, own.view(queries.shape))
            step.shard.gather(own, query_parts, attended)
            step.linear(attended, output, hidden, out)

        return run
