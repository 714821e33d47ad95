"""Runs a described decoder on our kernels."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.core.attention.buffers import Inputs, overlay
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.loader.files import with_progress
from forerun.core.loader.weights import bytes_per_weight
from forerun.core.models.causal_lm import CausalLM, as_rows, look_up, normalise
from forerun.core.models.native.architecture import Architecture
from forerun.core.models.native.forward import Buffers, Pass
from forerun.core.models.native.layers.per_layer import PER_LAYER, PerLayerTables
from forerun.core.models.native.loader import Loader
from forerun.core.models.native.source import Source
from forerun.core.models.native.stack import Stack
from forerun.core.models.shard import WHOLE, Shard
from forerun.core.models.shortlist import CutOutput
from forerun.kernels.interface import AttentionMetadata, Kernels, Matrix

_RECORDINGS = 64  # passes of different sizes that are kept ready to replay


def open_source(
    described: Architecture,
    checkpoint: Checkpoint,
    dtype: str,
    kernels: Kernels,
    max_context: int,
    ranks: int = 1,
    here: Sequence[int] = (0,),
) -> tuple[Architecture, Source]:
    """Get ready to read a model for some `ranks`, of which those `here` share this device."""
    held = sum(described.weights(rank, ranks) for rank in here)
    itemsize = bytes_per_weight(checkpoint, dtype, described.weights())
    source = Source(checkpoint, dtype, kernels, max_context, held, itemsize)
    return dataclasses.replace(described, tied=len(source.tables) == 1), source


class Lent(NamedTuple):
    """What a head that is built of the same layers can use of its target, in place of copies."""

    buffers: Buffers
    rotary_tables: dict[tuple[int, str | None], Tensor]
    output: Matrix  # the first outputs, if other ranks hold the rest
    ranks: int


class NativeModel(CausalLM):
    """A decoder, or one rank's share of it. It runs in fixed buffers, so that a pass can be replayed."""

    capturable = True
    cut_output: CutOutput | None = None  # a drafter's

    def __init__(
        self,
        architecture: Architecture,
        source: Source | None,  # only on rank 0
        kernels: Kernels,
        max_context: int,
        max_rows: int,
        shard: Shard = WHOLE,
    ) -> None:
        self.architecture, self._kernels, self._shard = architecture, kernels, shard
        self.vocab_size, self.hidden_size = architecture.vocab_size, architecture.hidden_size
        self.num_layers, self.kv_layers = len(architecture.blocks), architecture.kv_layers()
        self._buffers = Buffers(kernels, max_rows)
        loader = Loader(kernels, shard, source, self.hidden_size, architecture.eps, max_context, architecture.norms)
        self._vocabulary = loader.divide(self.vocab_size)
        # The largest tensors go first, while a temporary second copy of one cannot raise the peak of memory.
        self._embedding, self._head = loader.tables(self.vocab_size, architecture.tied)
        self.takes_embeddings = not (per_layer := architecture.per_layer)
        self._per_layer = PerLayerTables(per_layer, self.vocab_size, loader) if per_layer and source else None
        # transformers rounds the scale to the activations' dtype, and the models were trained so.
        self._embedding_scale = torch.tensor(architecture.embedding_scale, dtype=kernels.dtype, device="cpu").item()
        blocks = with_progress(architecture.blocks, f"Loading {source.name}") if source else architecture.blocks
        self._stack = Stack(blocks, architecture.final_norm, loader)
        self.lent = Lent(self._buffers, loader.rotary_tables, self._head, shard.size)
        if source:
            source.account_for_spares()

    def embedded(self, count: int) -> dict[str, Tensor]:
        """The buffers in which `decode` expects a pass's embeddings."""
        found = {"embeddings": self._buffers.get("residual", count, self.hidden_size)}
        if per_layer := self.architecture.per_layer:
            found["per_layer"] = self._buffers.get(PER_LAYER, count, per_layer.width * per_layer.blocks)
        return found

    def forward(
        self, inputs: Inputs, kv: PagedKV, logit_rows: Tensor | None, logits: Tensor, taps: tuple[int, ...] = ()
    ) -> dict[int, Tensor]:
        assert self._embedding
        count = len(inputs.ids)
        embeddings, *per_layer = self.embedded(count).values()
        self._kernels.lookup(self._embedding, inputs.ids, embeddings)
        overlay(self._scaled(embeddings), inputs.embedded)
        if self._per_layer:
            self._per_layer.embed(inputs.ids, embeddings, self._buffers, *per_layer)
        tapped = {tap: self._buffers.get(f"tap {tap}", count, self.hidden_size) for tap in taps}
        self.decode(inputs.rows, kv, logit_rows, logits, tapped)
        if (cap := self.architecture.logit_cap) and len(logits):
            self._kernels.soft_cap(logits, cap)
        return tapped

    def decode(
        self,
        rows: AttentionMetadata,
        kv: PagedKV,
        logit_rows: Tensor | None,
        logits: Tensor | None,
        tapped: dict[int, Tensor],
    ) -> None:
        """The part of `forward` that every rank runs, on the embeddings in `embedded`."""
        step = Pass(self._kernels, self._shard, rows, kv, self._buffers)
        # Our own recording cannot hold a gather, and under a graph it would keep stale `rows.segments`.
        if self._kernels.capturable or self._shard is not WHOLE:
            self._stack.run(step, tapped)
        else:
            self._replay(step, tapped)
        if logits is not None:
            normed = step.buffer("normed", self.hidden_size)
            self._project(normed if logit_rows is None else normed.index_select(0, logit_rows), logits)

    def _project(self, normed: Tensor, out: Tensor) -> None:
        if self.cut_output and self.cut_output.fill(normed, out):
            return
        own = out if self._shard is WHOLE else out.new_empty(len(out), self._head.outputs)
        self._kernels.linear(normed, self._head, own)
        if len(out):
            self._shard.gather(own, self._vocabulary, out)

    def _replay(self, step: Pass, tapped: dict[int, Tensor]) -> None:
        """Replay the blocks' launches, which are recorded the first time that a pass of this size is seen."""
        recordings = step.kv.recordings
        key: tuple[object, ...] = (self, len(step.rows.slots), tuple(tapped), step.rows.slots.data_ptr())
        if step.kv.states:  # their kernels read the segments, which each pass brings at a new address
            given = step.rows.segments
            segments = self._buffers.get("segments", len(given), given.shape[1], torch.int64).copy_(given)
            step = dataclasses.replace(step, rows=dataclasses.replace(step.rows, segments=segments))
            key += (len(segments),)
        replay = recordings.pop(key, None) or self._kernels.record(lambda: self._stack.run(step, tapped))
        recordings[key] = replay  # put last, so that the first is the longest unused
        if len(recordings) > _RECORDINGS:
            del recordings[next(iter(recordings))]
        replay()

    def _scaled(self, embeddings: Tensor) -> Tensor:
        return embeddings if self._embedding_scale == 1 else embeddings.mul_(self._embedding_scale)

    def embed(self, ids: Tensor, raw: bool = False) -> Tensor:
        assert self._embedding
        rows = look_up(self._kernels, self._embedding, ids)
        return rows if raw else self._scaled(rows)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return normalise(self._kernels, hidden, self._stack.final_norm)[1]

    def head(self, hidden: Tensor) -> Tensor:
        rows = as_rows(self._kernels, hidden, self.hidden_size)
        self._project(rows, out := rows.new_empty(len(rows), self.vocab_size, dtype=torch.float32))
        return out.view(*hidden.shape[:-1], self.vocab_size)
