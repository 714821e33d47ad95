"""A pass's inputs and masks, in buffers that are allocated once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from forerun.core.hardware import zeros
from forerun.core.kv_cache import BlockTable
from forerun.core.tree import NO_DRAFT, Tree
from forerun.kernels.interface import Kernels, Rows

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Segment:
    """One request's rows in a pass: committed positions from `start`, then a draft that hangs from the last."""

    slot: int
    start: int
    tokens: Sequence[int]
    draft: Tree = NO_DRAFT
    embeds: Tensor | None = None  # [n, hidden] stands in for the first n tokens
    first: int = 0  # the entry that counts as position 0


@dataclass(frozen=True)
class Inputs:
    ids: Tensor  # [T] always inside the vocabulary
    rows: Rows
    embedded: tuple[Tensor, Tensor] | None  # a [T, 1] mask, and the [T, hidden] rows that replace those ids' embeddings

    def overlay(self, embeddings: Tensor) -> None:
        if self.embedded is not None:
            torch.where(*self.embedded, embeddings, out=embeddings)


class InputBuffers:
    def __init__(self, max_rows: int, tree_width: int, hidden_size: int, blocks: BlockTable, kernels: Kernels) -> None:
        self._table = blocks.table
        self._embeds = zeros((max_rows, hidden_size), kernels.dtype, kernels.device)
        layout = [((6, max_rows), torch.int64), ((max_rows, tree_width), torch.bool), ((max_rows, 1), torch.bool)]
        self._host = [zeros(shape, dtype, _CPU) for shape, dtype in layout]
        self._device = [buffer.to(kernels.device) for buffer in self._host]  # on a CPU, the same memory
        self._arrays = [buffer.numpy() for buffer in self._host]

    def fill(self, segments: Sequence[Segment]) -> Inputs:
        (ids, slots, positions, entries, first, seen), tree, embedded = self._arrays
        end = 0
        for segment in segments:
            draft, begin = segment.draft, end
            nodes = begin + len(segment.tokens)
            end = nodes + len(draft)
            own = np.arange(segment.start, segment.start + end - begin)
            ids[begin:end] = [*segment.tokens, *draft.tokens]
            slots[begin:end], entries[begin:end], first[begin:end] = segment.slot, own, segment.first
            positions[begin:end], seen[begin:end] = own - segment.first, own + 1
            tree[begin:end] = embedded[begin:end] = False
            if draft.branches:
                positions[nodes:end] = positions[nodes - 1] + draft.depths
                seen[nodes:end] = seen[nodes - 1]
                for row, path in enumerate(draft.paths[1:], nodes):
                    tree[row, list(path)] = True
            if segment.embeds is not None:
                embedded[begin : begin + len(segment.embeds)] = True
                self._embeds[begin : begin + len(segment.embeds)] = segment.embeds
        for host, device in zip(self._host, self._device, strict=True):
            if device is not host:
                device.copy_(host)
        indices, masks, is_embedded = self._device
        token_ids, *places = indices[:, :end]
        overlay = (is_embedded[:end], self._embeds[:end]) if embedded[:end].any() else None
        return Inputs(token_ids, Rows(*places, masks[:end], self._table), overlay)  # type: ignore[call-arg]
