"""Grouped-query attention over the paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    gated: bool = False  # `q_proj` gives each head's query, then a gate whose sigmoid multiplies that head's result
    sinks: bool = False
    scale: float | None = None  # of the scores, if it is not head_dim ** -0.5
    rotary_dim: int | None = None  # if only the start of each head is turned
    layer_type: str | None = None  # which of the config's sets of RoPE parameters it takes, if there are several
    output_module: str = "o_proj"
    norm_modules: Sequence[str] = ("q_norm", "k_norm")
    stacked: str | None = None  # the one module that holds the three projections, if they are stored so
    value_norm: bool = False  # which has no weight
    keys_as_values: bool = False  # there is no `v_proj`: the values are the keys before their norm and rotation
    shared_kv: int | None = None  # the layer of the KV cache that it reads, if it has no keys and values of its own

    @property
    def most_ranks(self) -> int:
        return self.query_heads

    @property
    def _kv_modules(self) -> tuple[str, ...]:
        return () if self.shared_kv is not None else ("k_proj",) if self.keys_as_values else ("k_proj", "v_proj")

    def _own_heads(self, rank: int, ranks: int) -> tuple[int, int]:
        queries, keys = divide_heads(self.query_heads, self.kv_heads, ranks)
        return len(queries[rank]), len(keys[rank])

    def weights(self, hidden: int, rank: int, ranks: int) -> int:
        (queries, keys), outputs = self._own_heads(rank, ranks), len(divide_outputs(hidden, ranks)[rank])
        return (
            (queries * (1 + self.gated) + len(self._kv_modules) * keys) * hidden + outputs * self.query_heads
        ) * self.head_dim

    def kv_layers(self, rank: int, ranks: int) -> tuple[KVShape, ...]:
        if self.shared_kv is not None:
            return ()
        return (KVShape(self._own_heads(rank, ranks)[1], self.head_dim, self.head_dim, self.window),)

    def _rotary(self, loader: Loader) -> Rotary:
        dim, table = self.head_dim, loader.rotary_table(self.rotary_dim or self.head_dim, self.layer_type)
        modules = self.norm_modules[: 2 if self._kv_modules else 1] if self.head_norms else ()
        norms = [loader.norm(f"{self.name}.{module}", dim) for module in modules]
        return replace(Rotary(table, *norms), value_norm=loader.bare_norm(dim) if self.value_norm else None)

    def load(self, loader: Loader) -> Run:
        dim, shard, hidden = self.head_dim, loader.shard, loader.divide(loader.hidden_size)
        query_heads, kv_heads = divide_heads(self.query_heads, self.kv_heads, shard.size)
        query_parts, key_parts = scaled(query_heads, dim), scaled(kv_heads, dim)
        projections = {"q_proj": scaled(query_parts, 1 + self.gated)} | dict.fromkeys(self._kv_modules, key_parts)
        head_counts = [len(parts[shard.rank]) // dim for parts in projections.values()]
        if self.stacked:
            qkv = loader.stacked(f"{self.name}.{self.stacked}", projections.values(), loader.hidden_size)
        else:
            qkv = loader.linear(self.name, projections, loader.hidden_size, self.qkv_bias)
        output = loader.linear(self.name, {self.output_module: hidden}, self.query_heads * dim, self.output_bias)
        rotary = self._rotary(loader)
        sinks = loader.vector(f"{self.name}.sinks", query_heads) if self.sinks else None
        sinks = None if sinks is None else sinks.to(loader.kernels.device, loader.kernels.dtype, copy=True)
        scoring = Scoring(self.scale or dim**-0.5, self.window, sinks=sinks)
        index = loader.next_kv_layer() if self.shared_kv is None else self.shared_kv
        if self.shared_kv is not None:
            for module in ("k_proj", "v_proj", "k_norm"):
                loader.skip(f"{self.name}.{module}.")

        def run(step: Pass, x: Tensor, out: Tensor) -> None:
            kernels, pages = step.kernels, _first_heads(step.kv.layers[index], len(kv_heads[shard.rank]))
            projected, attended = step.buffer("qkv", qkv.outputs), step.buffer("attended", output.inputs)
            queries, *own_kv = projected.unflatten(1, (-1, dim)).split(head_counts, 1)
            keys, values = (own_kv[0], own_kv[-1]) if own_kv else (None, None)
            if self.gated:
                queries, gates = queries[:, ::2], queries[:, 1::2]
            own, rows = step.own(attended, query_parts), step.kv.rows_for(index, step.rows)
            results = own.view(queries.shape)
            kernels.linear(x, qkv, projected)
            kernels.rotate_and_store(queries, keys, values, rotary, pages, rows)
            if step.storing:
                return
            kernels.paged_attention(queries, pages, rows, scoring, results)
            if self.gated:
                kernels.activate_and_mul(gates, results, "sigmoid", results)
            step.shard.gather(own, query_parts, attended)
            step.linear(attended, output, hidden, out)

        return run
