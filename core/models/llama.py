"""Our own decoder for Llama, Mistral, Qwen2 and Qwen3, built from the kernels."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from forerun.core.attention.buffers import Inputs, overlay
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.device.hardware import zeros
from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.loader.weights import bytes_per_weight
from forerun.core.models.causal_lm import CausalLM, as_rows, is_customised, look_up, normalise
from forerun.core.models.llama_weights import Architecture, Loader, Partition, Source, Weights
from forerun.core.models.shard import WHOLE, Shard
from forerun.kernels.interface import AttentionMetadata, Kernels, KVLayer, KVShape

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_RECORDINGS = 64  # passes of different sizes that are kept ready to replay


def is_supported(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return (
        config.model_type in _FAMILIES
        and config.hidden_act == "silu"
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and getattr(config, "is_causal", True)
        and (checkpoint.module is None or not any(map(is_customised, checkpoint.module.modules())))
    )


def open_source(
    checkpoint: Checkpoint, dtype: str, kernels: Kernels, max_context: int, ranks: int = 1, here: Sequence[int] = (0,)
) -> tuple[Architecture, Source]:
    """Get ready to read a model for some `ranks`, of which those `here` share this device."""
    sizes = Architecture.of(checkpoint.config)
    held, whole = sum(map(Partition(sizes, ranks).weights, here)), Partition(sizes, 1).weights(0)
    source = Source(checkpoint, dtype, kernels, max_context, held, bytes_per_weight(checkpoint, dtype, whole))
    return dataclasses.replace(sizes, tied=len(source.tables) == 1), source


def load(checkpoint: Checkpoint, dtype: str, kernels: Kernels, max_context: int, max_rows: int) -> "LlamaModel":
    sizes, source = open_source(checkpoint, dtype, kernels, max_context)
    return LlamaModel(sizes, Loader(sizes, kernels, WHOLE, source).load(max_context), kernels, max_rows, WHOLE)


class LlamaModel(CausalLM):
    """A Llama-style decoder, or one rank's share of it. It runs in fixed buffers, so that a pass can be replayed.

    A rank computes some of each matrix's outputs from all of its inputs, so no sum is ever divided between ranks.
    """

    capturable = True

    def __init__(self, sizes: Architecture, weights: Weights, kernels: Kernels, max_rows: int, shard: Shard) -> None:
        self.vocab_size, self.hidden_size, self.num_layers = sizes.vocab_size, sizes.hidden_size, len(weights.layers)
        self.kv_layers = (KVShape(sizes.kv_heads, sizes.head_dim, sizes.head_dim),) * self.num_layers
        self.parts = parts = Partition(sizes, shard.size)
        self.weights = weights
        self._kernels, self._max_rows, self._shard = kernels, max_rows, shard
        rank = shard.rank
        self._heads = [len(parts.query_heads[rank]), len(parts.kv_heads[rank]), len(parts.kv_heads[rank])]
        self._widths = {  # of the buffers that are not `hidden_size` wide
            "qkv": sum(self._heads) * sizes.head_dim,
            "attended": sizes.query_heads * sizes.head_dim,
            "gate_up": 2 * len(parts.inner[rank]),
            "activated": sizes.intermediate_size,
            "own attended": len(parts.queries[rank]),
            "own activated": len(parts.inner[rank]),
            "own delta": len(parts.hidden[rank]),
        }
        self._buffers: dict[tuple[str | int, int], Tensor] = {}

    def _buffer(self, name: str | int, count: int) -> Tensor:
        """Recordings and graphs hold a buffer's address, so a larger pass than was planned for gets a new one."""
        key = (name, self._max_rows if count <= self._max_rows else 1 << (count - 1).bit_length())
        if key not in self._buffers:
            width = self._widths.get(str(name), self.hidden_size)
            self._buffers[key] = zeros((key[1], width), self._kernels.dtype, self._kernels.device)
        return self._buffers[key][:count]

    def residual(self, count: int) -> Tensor:
        """The buffer in which `decode` expects a pass's embeddings."""
        return self._buffer("residual", count)

    def forward(
        self, inputs: Inputs, kv: PagedKV, logit_rows: Tensor | None, logits: Tensor, taps: tuple[int, ...] = ()
    ) -> dict[int, Tensor]:
        assert self.weights.embedding
        count = len(inputs.ids)
        embeddings = self.residual(count)
        self._kernels.lookup(self.weights.embedding, inputs.ids, embeddings)
        overlay(embeddings, inputs.embedded)
        tapped = {tap: self._buffer(tap, count) for tap in taps}
        self.decode(inputs.rows, kv, logit_rows, logits, tapped)
        return tapped

    def decode(
        self,
        rows: AttentionMetadata,
        kv: PagedKV,
        logit_rows: Tensor | None,
        logits: Tensor | None,
        tapped: dict[int, Tensor],
    ) -> None:
        """The part of `forward` that every rank runs, on the embeddings in `residual`."""
        # Our own recording cannot hold a gather, and under a graph it would keep stale `rows.segments`.
        if self._kernels.capturable or self._shard is not WHOLE:
            self._run(rows, kv, tapped)
        else:
            self._replay(rows, kv, tapped)
        normed = self._buffer("normed", len(rows.slots))
        if logits is not None:
            self._project(normed if logit_rows is None else normed.index_select(0, logit_rows), logits)

    def _project(self, normed: Tensor, out: Tensor) -> None:
        own = out if self._shard is WHOLE else out.new_empty(len(out), self.weights.head.outputs)
        self._kernels.linear(normed, self.weights.head, own)
        if len(out):
            self._shard.gather(own, self.parts.vocabulary, out)

    def _replay(self, rows: AttentionMetadata, kv: PagedKV, tapped: dict[int, Tensor]) -> None:
        """Replay the kernel launches of `_run`, which are recorded the first time that a pass of this size is seen."""
        key = (self, len(rows.slots), tuple(tapped), rows.slots.data_ptr())
        replay = kv.recordings.pop(key, None) or self._kernels.record(lambda: self._run(rows, kv, tapped))
        kv.recordings[key] = replay  # put last, so that the first is the longest unused
        if len(kv.recordings) > _RECORDINGS:
            del kv.recordings[next(iter(kv.recordings))]
        replay()

    def _pages(self, kv: PagedKV) -> list[KVLayer]:
        """A proposer that runs the target has pages for all of its heads, of which this rank fills the first few."""
        if kv.shapes[0].heads == (heads := self._heads[1]):
            return kv.layers
        return [KVLayer(layer.keys[:, :heads], layer.values[:, :heads]) for layer in kv.layers]

    def _run(self, rows: AttentionMetadata, kv: PagedKV, tapped: dict[int, Tensor]) -> None:
        kernels, gather, parts = self._kernels, self._shard.gather, self.parts
        buffer = partial(self._buffer, count=len(rows.slots))
        residual, normed, qkv, gate_up = map(buffer, ("residual", "normed", "qkv", "gate_up"))
        gathered = ("attended", "activated", "delta")
        attended, activated, delta = map(buffer, gathered)
        own_attended, own_activated, own_delta = (buffer(x if self._shard is WHOLE else f"own {x}") for x in gathered)
        queries, keys, values = qkv.unflatten(1, (sum(self._heads), -1)).split(self._heads, 1)
        attended_by_head = own_attended.view(queries.shape)
        for index, (layer, pages) in enumerate(zip(self.weights.layers, self._pages(kv), strict=True)):
            entering = tapped.get(index, residual)
            kernels.add_rms_norm(residual, delta if index else None, layer.attention_norm, entering, normed)
            kernels.linear(normed, layer.qkv, qkv)
            kernels.rotate_and_store(queries, keys, values, layer.rotary, pages, rows)
            kernels.paged_attention(queries, pages, rows, layer.scoring, attended_by_head)
            gather(own_attended, parts.queries, attended)
            kernels.linear(attended, layer.output, own_delta)
            gather(own_delta, parts.hidden, delta)
            kernels.add_rms_norm(entering, delta, layer.mlp_norm, residual, normed)
            kernels.gated_linear(normed, layer.gate_up, gate_up, own_activated)
            gather(own_activated, parts.inner, activated)
            kernels.linear(activated, layer.down, own_delta)
            gather(own_delta, parts.hidden, delta)
        kernels.add_rms_norm(residual, delta, self.weights.norm, tapped.get(self.num_layers, residual), normed)

    def embed(self, ids: Tensor, raw: bool = False) -> Tensor:
        assert self.weights.embedding
        return look_up(self._kernels, self.weights.embedding, ids)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return normalise(self._kernels, hidden, self.weights.norm)[1]

    def head(self, hidden: Tensor) -> Tensor:
        rows = as_rows(self._kernels, hidden, self.hidden_size)
        self._project(rows, out := rows.new_empty(len(rows), self.vocab_size, dtype=torch.float32))
        return out.view(*hidden.shape[:-1], self.vocab_size)
