"""Where rows lie in the KV cache: a pass's inputs and masks, and the copy of an accepted path's keys and values."""

import triton.language as tl
from torch import Tensor

from forerun.kernels.interface import AttentionMetadata, DraftTensors, Pages, cdiv, strided
from forerun.kernels.triton.common import Pointer, Value, kernel, program, span
from forerun.kernels.triton.layout import BLOCK, COLUMNS, COUNT, ENTRY, FIRST, ROW, SIZE, SLOT

_ROWS = 32  # how many rows `_prepare` fills in at once
_NUMBERS = 2048  # how many of a cache entry's numbers one program copies


def prepare(rows: AttentionMetadata, nodes: DraftTensors | None, skip: int, ids: Tensor | None) -> None:
    lengths, tokens, parents = (nodes.lengths, nodes.tokens, nodes.parents) if nodes else (None, None, None)
    draft = (lengths, *strided(tokens), *strided(parents), skip)
    columns = (rows.slots, rows.positions, rows.entries, rows.first, rows.seen, rows.ends)
    width = rows.tree.shape[1]
    rest = (ids, rows.tree if width else None, len(rows.block_table) - 1, width, span(width))
    _prepare[(len(rows.segments),)](rows.segments, *draft, *columns, *rest, _ROWS)


@kernel("lengths", "tokens", "token_stride", "parents", "parent_stride", "skip")
def _prepare(
    segments: Pointer, lengths: Pointer, tokens: Pointer, token_stride: Value,
    parents: Pointer, parent_stride: Value, skip: Value,
    slots: Pointer, positions: Pointer, entries: Pointer, firsts: Pointer, seens: Pointer, ends: Pointer,
    ids: Pointer, tree: Pointer, no_slot: Value, WIDTH: tl.constexpr, WIDTH_SPAN: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    request = program(0)
    segment = segments + request * COLUMNS
    begin, size, slot = tl.load(segment + ROW), tl.load(segment + SIZE), tl.load(segment + SLOT)
    entry, count, first = tl.load(segment + ENTRY), tl.load(segment + COUNT), tl.load(segment + FIRST)
    length = count * 0
    if lengths is not None:
        length = tl.load(lengths + request)
    for done in range(0, size, ROWS):
        index = done + tl.arange(0, ROWS)
        row = begin + index
        live = index < size
        node = skip + index - count
        drafted = live & (index >= count) & (node < length)
        own = tl.where(drafted, entry + count + node, entry + index)
        position, seen = own - first, own + 1
        if tree is not None:
            columns = tl.arange(0, WIDTH_SPAN)[None, :]
            ancestors = tl.zeros([ROWS, WIDTH_SPAN], tl.int32)
            if parents is not None:
                above = tl.where(drafted, node, -1)
                while tl.max(above, 0) >= 0:
                    ancestors = tl.where(columns == above[:, None], 1, ancestors)
                    above = tl.load(parents + request * parent_stride + above, above >= 0, -1)
                seen = tl.where(drafted, entry + count, seen)
                position = seen - first - 1 + tl.sum(ancestors, 1)
            tl.store(tree + row[:, None] * WIDTH + columns, ancestors != 0, live[:, None] & (columns < WIDTH))
        if ids is not None:
            token = tl.zeros([ROWS], tl.int64)
            if tokens is not None:
                token = tl.load(tokens + request * token_stride + node, drafted, 0)
            tl.store(ids + row, token, live & (index >= count))
        valid = drafted | (index < count)
        tl.store(slots + row, tl.where(valid, slot, no_slot), live)
        tl.store(positions + row, tl.where(valid, position, 0), live)
        tl.store(entries + row, tl.where(valid, own, 0), live)
        tl.store(firsts + row, tl.where(valid, first, 0), live)
        tl.store(seens + row, tl.where(valid, seen, 0), live)
        tl.store(ends + row, tl.where(valid, entry + count + length, 0), live)


def copy_accepted_kv(pages: Pages, segments: Tensor, path: Tensor, lengths: Tensor) -> None:
    cache = (*strided(pages.data), pages.starts, pages.steps, len(pages.starts), *strided(pages.block_table))
    _copy_accepted_kv[len(path), cdiv(len(pages.starts), _NUMBERS)](*cache, segments, *strided(path), lengths, _NUMBERS)


@kernel("table_stride", "path_stride")
def _copy_accepted_kv(
    data: Pointer, stride: Value, starts: Pointer, steps: Pointer, numbers: Value, table: Pointer, table_stride: Value,
    segments: Pointer, path: Pointer, path_stride: Value, lengths: Pointer, NUMBERS: tl.constexpr,
) -> None:  # fmt: skip
    request, i = program(0), program(1) * NUMBERS + tl.arange(0, NUMBERS)
    segment = segments + request * COLUMNS
    pages = table + tl.load(segment + SLOT) * table_stride
    base = tl.load(segment + ENTRY) + tl.load(segment + COUNT)
    # A path's nodes ascend, so no entry is overwritten before it has been read.
    for depth in range(tl.load(lengths + request)):
        old, new = base + tl.load(path + request * path_stride + depth), base + depth
        if old != new:
            start, step = data + tl.load(starts + i, i < numbers, 0), tl.load(steps + i, i < numbers, 0)
            moved = tl.load(start + tl.load(pages + old // BLOCK) * stride + old % BLOCK * step, i < numbers)
            tl.store(start + tl.load(pages + new // BLOCK) * stride + new % BLOCK * step, moved, i < numbers)
