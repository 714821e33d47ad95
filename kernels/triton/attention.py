"""Paged attention for prompts, decoding and trees alike, in the order that `softmax` fixes.

A program takes a tile of one request's queries for one KV head, so that they share each key that is read. When the
tiles are too few to fill the GPU, their runs of keys are split among several programs, and a second kernel merges the
parts. That kernel also finishes a tree's nodes: it gathers a node's ancestors to the places in their block that they
would have in plain decoding.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.interface import AttentionMetadata, KVLayer, Scoring, cdiv, strided
from forerun.kernels.triton.common import Pointer, Value, await_inputs, kernel, program, span, start_next
from forerun.kernels.triton.layout import BLOCK, COLUMNS, ROW, SIZE, SLOT
from forerun.kernels.triton.softmax import (
    add_block,
    divide,
    empty_part,
    load_part,
    merge,
    run_of,
    runs_in,
    start_of,
    store_part,
)

_PROGRAMS_PER_PROCESSOR = 2
_STAGE_BYTES = 32 << 10  # of keys and values in one block
_PART_BYTES = 128 << 20  # the most memory for the parts of split keys
_FAR = tl.constexpr(2**30)


class Launch(NamedTuple):
    """How a pass's attention is spread over programs. It changes no bit of the result."""

    tile: int  # queries in a program: some rows, with every query head of one KV head
    splits: int  # programs that share a tile's keys
    warps: int = 4
    stages: int = 3


def block_length(key_dim: int, value_dim: int, itemsize: int) -> int:
    """The keys in a block. Unlike a launch this sets the order of the sums, so it follows the model alone."""
    affordable = span(_STAGE_BYTES // (2 * span(max(key_dim, value_dim)) * itemsize))
    return min(64 if itemsize == 2 else 16, affordable)  # float32 products are summed in registers


def choose_launch(count: int, requests: int, heads: int, group: int, keys_at_once: int, processors: int) -> Launch:
    tile = max(span(group), 16 if cdiv(count, requests) * group <= 16 else keys_at_once)
    busy = max(requests, cdiv(count, tile // group)) * heads
    return Launch(tile, max(1, _PROGRAMS_PER_PROCESSOR * processors // busy))


def paged_attention(
    queries: Tensor, layer: KVLayer, rows: AttentionMetadata, scoring: Scoring, out: Tensor, processors: int
) -> None:
    count, query_heads, key_dim = queries.shape
    heads = layer.keys.shape[1]
    group = query_heads // heads
    requests = len(rows.segments)
    width = rows.tree.shape[1] * rows.branching
    key_span, value_span = span(key_dim), span(out.shape[2])
    keys_at_once = block_length(key_dim, out.shape[2], queries.itemsize)
    launch = choose_launch(count, requests, heads, group, keys_at_once, processors)
    runs = runs_in(cdiv(rows.block_table.shape[1] * BLOCK.value, keys_at_once))
    line = value_span + 16
    splits = min(launch.splits, runs) if count * query_heads * runs * line * 4 <= _PART_BYTES else 1
    kept = runs if splits > 1 else 2 * bool(width)  # parts for each query
    parts = out.new_empty(count, query_heads, kept, line, dtype=torch.float32) if kept else None
    shared = (
        *(queries, queries.stride(0), queries.stride(1)),
        *(*strided(layer.keys), *strided(layer.values), *strided(rows.block_table)),
        *(rows.entries, rows.first, rows.seen, rows.tree if width else None),
        *(scoring.scale, scoring.softcap, scoring.window, scoring.sinks),
        *(parts, kept, out, out.stride(0), out.stride(1)),
    )
    head_sizes = (group, key_dim, key_span, out.shape[2], value_span, layer.values.shape[3])
    sizes = (*head_sizes, width, span(width), keys_at_once, splits > 1)
    _attend[count // (launch.tile // group) + requests, heads, splits](
        *shared, rows.segments, requests, *sizes, launch.tile, num_warps=launch.warps, num_stages=launch.stages
    )
    if kept:
        _finish[count, heads](*shared, rows.slots, *sizes, span(group, 16 if width else 1), num_stages=1)


@triton.jit
def _request_of(segments: Pointer, requests: Value, tile: Value, ROWS: tl.constexpr) -> Value:
    """Find a tile's request. Request s has the tiles from `ROW // ROWS + s` on: enough, however its rows fall."""
    before = tl.zeros([128], tl.int32)
    for base in range(0, requests, 128):
        s = base + tl.arange(0, 128)
        begins = tl.load(segments + s * COLUMNS + ROW, s < requests, 0)
        before += ((begins // ROWS + s <= tile) & (s < requests)).to(tl.int32)
    return tl.sum(before, 0).to(tl.int64) - 1


@triton.jit
def _key_range(row: Value, live: Value, entries: Pointer, firsts: Pointer, keys: Value, window: Value) -> Value:
    """A row sees `low <= e < high` of its `keys`, which are counted as if a node's ancestors were adjacent."""
    low, high = tl.load(firsts + row, live, 0).to(tl.int32), keys
    if window is not None:
        own = tl.minimum(tl.load(entries + row, live, 0).to(tl.int32), keys - 1)
        low, high = tl.maximum(low, own - window + 1), tl.minimum(keys, own + window)
    return low, high


@kernel("table_stride", "kept", "requests", fused=False)
def _attend(
    queries: Pointer, q_row: Value, q_head: Value,
    keys: Pointer, key_stride: Value, values: Pointer, value_stride: Value, table: Pointer, table_stride: Value,
    entries: Pointer, firsts: Pointer, seens: Pointer, tree: Pointer,
    scale: Value, softcap: Value, window: Value, sinks: Pointer,
    parts: Pointer, kept: Value, out: Pointer, out_row: Value, out_head: Value, segments: Pointer, requests: Value,
    GROUP: tl.constexpr, KEY_DIM: tl.constexpr, KEY_SPAN: tl.constexpr, VALUE_DIM: tl.constexpr,
    VALUE_SPAN: tl.constexpr, PADDED_DIM: tl.constexpr, WIDTH: tl.constexpr, WIDTH_SPAN: tl.constexpr,
    KEYS: tl.constexpr, SPLIT: tl.constexpr, TILE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Sum a tile's keys. If SPLIT, store a part for each run; otherwise the results, or two parts for a tree's node."""
    start_next(EARLY)
    await_inputs(EARLY)
    ROWS: tl.constexpr = TILE // GROUP
    tile, head = program(0), program(1)
    request = _request_of(segments, requests, tile, ROWS)
    segment = segments + request * COLUMNS
    begin, size, slot = tl.load(segment + ROW), tl.load(segment + SIZE), tl.load(segment + SLOT)
    skipped = (tile - begin // ROWS - request) * ROWS
    if skipped >= size:
        return
    q, n, d, v = tl.arange(0, TILE), tl.arange(0, KEYS), tl.arange(0, KEY_SPAN), tl.arange(0, VALUE_SPAN)
    row, query_head = begin + skipped + q // GROUP, head * GROUP + q % GROUP
    live = (q < ROWS * GROUP) & (row < begin + size)
    source = queries + (row * q_row + query_head * q_head)[:, None] + d[None, :]
    query = tl.load(source, live[:, None] & (d < KEY_DIM)[None, :], 0.0)
    seen = tl.load(seens + row, live, 0).to(tl.int32)
    depth = tl.zeros([TILE], tl.int32)
    if tree is not None:
        j = tl.arange(0, WIDTH_SPAN)[None, :]
        depth = tl.sum(tl.load(tree + row[:, None] * WIDTH + j, live[:, None] & (j < WIDTH), 0).to(tl.int32), 1)
    low, high = _key_range(row, live, entries, firsts, seen + depth, window)
    high = tl.where(depth > 0, tl.minimum(high, seen // KEYS * KEYS), high)  # `_finish` takes a node's other blocks
    lowest, reach = tl.min(tl.where(high > low, low, _FAR), 0), tl.max(tl.where(high > low, high, 0), 0)
    start, end = lowest // KEYS, tl.cdiv(reach, KEYS)
    if tree is not None:  # `_finish` goes on from the part of the run that holds that block, so there must be one
        block_left = tl.max(tl.where(depth > 0, seen // KEYS, -1), 0)
        start, end = tl.where(block_left < 0, start, tl.minimum(start, block_left)), tl.maximum(end, block_left + 1)
    if SPLIT:  # each program takes the runs that begin in its share of the blocks
        split, share = tl.program_id(2), tl.cdiv(tl.maximum(end - start, 1), tl.num_programs(2))
        end = tl.minimum(end, start_of(run_of(start + (split + 1) * share - 1) + 1))
        start = tl.where(split == 0, start, start_of(run_of(tl.maximum(start + split * share - 1, 0)) + 1))

    pages = table + slot * table_stride
    keys, values = keys + head * KEY_DIM * BLOCK, values + head * BLOCK * PADDED_DIM
    first_part = (row * tl.num_programs(1) * GROUP + query_head) * kept
    peak, total, sums = empty_part(TILE, VALUE_SPAN)
    past_peak, past_total, past_sums = empty_part(TILE, VALUE_SPAN)
    for block in range(start, end):
        e, nth_page = block * KEYS + n, block * (KEYS // BLOCK) + n // BLOCK
        page = tl.load(pages + nth_page, nth_page < tl.cdiv(reach, BLOCK), 0)
        # Keys are read by whole pages, which keeps the loads wide. A stale key is harmless, but a stale value is not.
        key = keys + ((page * key_stride + n % BLOCK)[None, :] + d[:, None] * BLOCK)
        value = values + ((page * value_stride + n % BLOCK * PADDED_DIM)[:, None] + v[None, :])
        # The compiler cannot see through the block table that they come in runs of 16, and would load them singly.
        key = tl.max_contiguous(tl.multiple_of(key, [16, 16]), [1, 16])
        value = tl.max_contiguous(tl.multiple_of(value, [16, 16]), [1, 16])
        written = ((e >= lowest) & (e < reach))[:, None] & (v < PADDED_DIM)[None, :]
        key, value = tl.load(key, (d < KEY_DIM)[:, None], 0.0), tl.load(value, written, 0.0)
        visible = (e[None, :] >= low[:, None]) & (e[None, :] < high[:, None])
        peak, total, sums = add_block(peak, total, sums, query, key, value, visible, scale, softcap)
        if (block + 1 < end) & (run_of(block + 1) != run_of(block)):
            if SPLIT:
                store_part(parts, first_part + run_of(block), live, peak, total, sums)
            else:
                past_peak, past_total, past_sums = merge(past_peak, past_total, past_sums, peak, total, sums)
            peak, total, sums = empty_part(TILE, VALUE_SPAN)

    if SPLIT:
        if start < end:
            store_part(parts, first_part + run_of(end - 1), live, peak, total, sums)
    else:
        if tree is not None:
            store_part(parts, first_part, depth > 0, past_peak, past_total, past_sums)
            store_part(parts, first_part + 1, depth > 0, peak, total, sums)
        peak, total, sums = merge(past_peak, past_total, past_sums, peak, total, sums)
        target = out + (row * out_row + query_head * out_head)[:, None] + v[None, :]
        tl.store(target, divide(peak, total, sums, sinks, query_head, live), live[:, None] & (v < VALUE_DIM)[None, :])


@kernel("table_stride", "kept", fused=False)
def _finish(
    queries: Pointer, q_row: Value, q_head: Value,
    keys: Pointer, key_stride: Value, values: Pointer, value_stride: Value, table: Pointer, table_stride: Value,
    entries: Pointer, firsts: Pointer, seens: Pointer, tree: Pointer,
    scale: Value, softcap: Value, window: Value, sinks: Pointer,
    parts: Pointer, kept: Value, out: Pointer, out_row: Value, out_head: Value, slots: Pointer,
    GROUP: tl.constexpr, KEY_DIM: tl.constexpr, KEY_SPAN: tl.constexpr, VALUE_DIM: tl.constexpr,
    VALUE_SPAN: tl.constexpr, PADDED_DIM: tl.constexpr, WIDTH: tl.constexpr, WIDTH_SPAN: tl.constexpr,
    KEYS: tl.constexpr, SPLIT: tl.constexpr, TILE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Merge one row's parts for one KV head and, if it is a tree's node, add the blocks that hold its ancestors."""
    start_next(EARLY)
    await_inputs(EARLY)
    row, head = program(0), program(1)
    q, n, d, v = tl.arange(0, TILE), tl.arange(0, KEYS), tl.arange(0, KEY_SPAN), tl.arange(0, VALUE_SPAN)
    query_head, live = head * GROUP + q, q < GROUP
    seen = tl.load(seens + row).to(tl.int32)
    depth = seen * 0
    if tree is not None:
        j = tl.arange(0, WIDTH_SPAN)
        ancestors = tl.load(tree + row * WIDTH + j, j < WIDTH, 0).to(tl.int32)
        depth, pages = tl.sum(ancestors, 0), table + tl.load(slots + row) * table_stride
    if not SPLIT:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if depth == 0:
            return
    low, high = _key_range(row, row >= 0, entries, firsts, seen + depth, window)
    block_left = tl.where(depth > 0, seen, tl.maximum(high - 1, 0)) // KEYS
    first, last = (run_of(low // KEYS), run_of(block_left)) if SPLIT else (seen * 0, seen * 0 + 1)
    first_part, stored = (row * tl.num_programs(1) * GROUP + query_head) * kept, q < tl.where(high > low, GROUP, 0)
    peak, total, sums = load_part(parts, first_part + last, stored, VALUE_SPAN)
    past_peak, past_total, past_sums = empty_part(TILE, VALUE_SPAN)
    for base in range(first, last, 4):
        for run in tl.static_range(4):  # so that four loads are under way at once
            part = load_part(parts, first_part + base + run, stored & (q * 0 + base + run < last), VALUE_SPAN)
            past_peak, past_total, past_sums = merge(past_peak, past_total, past_sums, part[0], part[1], part[2])

    if tree is not None:
        source = queries + (row * q_row + query_head * q_head)[:, None] + d[None, :]
        query, counted = tl.load(source, live[:, None] & (d < KEY_DIM)[None, :], 0.0), tl.cumsum(ancestors, 0)
        for block in range(block_left, tl.where(depth > 0, tl.cdiv(high, KEYS), 0)):
            if (block > block_left) & (run_of(block) != run_of(block - 1)):
                past_peak, past_total, past_sums = merge(past_peak, past_total, past_sums, peak, total, sums)
                peak, total, sums = empty_part(TILE, VALUE_SPAN)
            e = block * KEYS + n
            visible = (e >= low) & (e < high)
            e = tl.where(e < seen, e, seen + tl.sum((counted[None, :] <= (e - seen)[:, None]).to(tl.int32), 1))
            page = tl.load(pages + e // BLOCK, visible, 0)
            key = keys + (page * key_stride + head * KEY_DIM * BLOCK + e % BLOCK)[None, :] + d[:, None] * BLOCK
            value = values + (page * value_stride + (head * BLOCK + e % BLOCK) * PADDED_DIM)[:, None] + v[None, :]
            key = tl.load(key, (d < KEY_DIM)[:, None] & visible[None, :], 0.0)
            value = tl.load(value, visible[:, None] & (v < PADDED_DIM)[None, :], 0.0)
            peak, total, sums = add_block(peak, total, sums, query, key, value, visible[None, :], scale, softcap)

    peak, total, sums = merge(past_peak, past_total, past_sums, peak, total, sums)
    target = out + (row * out_row + query_head * out_head)[:, None] + v[None, :]
    tl.store(target, divide(peak, total, sums, sinks, query_head, live), live[:, None] & (v < VALUE_DIM)[None, :])
