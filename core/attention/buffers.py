"""A pass's inputs and masks. The host states each request's segment, and a kernel derives every row from that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NewType

import torch
from torch import Tensor

from forerun.core.attention.draft_batch import on_device
from forerun.core.attention.kv_cache import BlockTable
from forerun.core.device.hardware import zeros
from forerun.core.device.transfer import integers, upload
from forerun.kernels.interface import SIZE, AttentionMetadata, DraftTensors, Kernels

Places = NewType("Places", object)  # where a pass's rows lie in a proposer's own KV pages, and which keys each sees
Embedded = tuple[tuple[int, Tensor], ...]  # (first row, embeddings) for each run of rows given as embeddings


@dataclass(frozen=True)
class Segment:
    """One request's rows in a pass: committed positions from `start`, then room for a draft after the last."""

    slot: int
    start: int
    tokens: Sequence[int]
    nodes: int = 0
    embeds: Tensor | None = None  # [n, hidden] stands in for the first n tokens
    first: int = 0  # the entry that counts as position 0


@dataclass(frozen=True)
class Inputs:
    """What a model needs for one forward pass."""

    ids: Tensor  # [T] always inside the vocabulary
    rows: AttentionMetadata
    embedded: Embedded = ()


def overlay(embeddings: Tensor, embedded: Embedded) -> None:
    for begin, rows in embedded:
        embeddings[begin : begin + len(rows)] = rows


def lay_out(segments: Sequence[Segment], requests: int = 0, rows: int = 0) -> tuple[Tensor, Tensor, Embedded]:
    """Build `AttentionMetadata.segments` and the ids on the host, padded to at least `requests` and `rows`."""
    table = []
    ids: list[int] = []
    embedded = []
    for one in segments:
        table.append([len(ids), len(one.tokens) + one.nodes, one.slot, one.start, len(one.tokens), one.first])
        if one.embeds is not None:
            embedded.append((len(ids), one.embeds))
        ids += [*one.tokens, *[0] * one.nodes]
    table[-1][SIZE] += max(rows - len(ids), 0)
    ids += [0] * (rows - len(ids))
    table += [[len(ids), 0, 0, 0, 0, 0]] * (requests - len(table))
    return integers(table), integers(ids), tuple(embedded)


class InputBuffers:
    """The device buffers behind a pass's `AttentionMetadata`. Each pass overwrites the last one's rows."""

    def __init__(self, max_rows: int, tree_width: int, blocks: BlockTable, kernels: Kernels) -> None:
        self._table = blocks.table
        self._kernels = kernels
        self._columns = zeros((6, max_rows), torch.int64, kernels.device)
        self._tree = zeros((max_rows, tree_width), torch.bool, kernels.device)

    def place(
        self, segments: Tensor, count: int, nodes: DraftTensors | None, skip: int = 0, ids: Tensor | None = None
    ) -> AttentionMetadata:
        assert count <= len(self._tree), "the pass is larger than its buffers"
        slots, positions, entries, first, seen, ends = self._columns[:, :count].unbind()
        tree = self._tree[:count]
        branching = nodes is not None and nodes.parents is not None
        assert not (nodes and nodes.parents is not None and nodes.parents.shape[1] > tree.shape[1]), "too wide a tree"
        rows = AttentionMetadata(segments, slots, positions, entries, first, seen, ends, tree, self._table, branching)
        self._kernels.prepare(rows, nodes, skip, ids)
        return rows

    def fill(self, segments: Sequence[Segment], nodes: DraftTensors | None = None) -> Inputs:
        table, ids, embedded = lay_out(segments)
        table, ids = upload(table, self._kernels.device), upload(ids, self._kernels.device)
        return Inputs(ids, self.place(table, len(ids), nodes and on_device(nodes, ids.device), ids=ids), embedded)
