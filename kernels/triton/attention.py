"""Paged attention for prompts, decoding and trees alike.

A program takes a tile of one request's queries for one KV head, so that they share each key that is read. When the
tiles are too few to fill the GPU, each tile's keys are split among several programs, and a second kernel merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.interface import AttentionMetadata, KVLayer, Scoring, cdiv, strided
from forerun.kernels.triton.common import INF, Pointer, Value, finite_or_zero, kernel, program, span
from forerun.kernels.triton.layout import BLOCK, COLUMNS, ROW, SIZE, SLOT

_MOST_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 4
_STAGE_BYTES = 32 << 10  # of keys and values in one turn of the loop
_FAR = tl.constexpr(2**30)


def paged_attention(
    queries: Tensor, layer: KVLayer, rows: AttentionMetadata, scoring: Scoring, out: Tensor, processors: int
) -> None:
    count, query_heads, key_dim = queries.shape
    heads = layer.keys.shape[1]
    group = query_heads // heads
    requests = len(rows.segments)
    width = rows.tree.shape[1]
    key_span, value_span = span(key_dim), span(out.shape[2])
    affordable = span(_STAGE_BYTES // (2 * max(key_span, value_span) * queries.itemsize))
    keys_at_once = min(64 if queries.itemsize == 2 else 16, affordable)  # float32 products are summed in registers
    tile = max(span(group), 16 if cdiv(count, requests) * group <= 16 else keys_at_once)
    busy = max(requests, cdiv(count, tile // group)) * heads
    blocks = cdiv(rows.block_table.shape[1] * BLOCK.value, keys_at_once)
    splits = max(1, min(_PROGRAMS_PER_PROCESSOR * processors // busy, blocks, _MOST_SPLITS))
    sums = weights = None
    if splits > 1:
        sums = out.new_empty(count, query_heads, splits, value_span, dtype=torch.float32)
        weights = sums.new_empty(count, query_heads, splits, 2)
    result = (scoring.sinks, sums, weights, out, out.stride(0), out.stride(1), out.shape[2], value_span)
    _paged_attention[count // (tile // group) + requests, heads, splits](
        *(queries, queries.stride(0), queries.stride(1)),
        *(*strided(layer.keys), *strided(layer.values), *strided(rows.block_table)),
        *(rows.segments, requests, rows.entries, rows.first, rows.seen, rows.tree if width else None),
        *(scoring.scale, scoring.softcap, scoring.window),
        *result,
        *(group, key_dim, key_span, layer.values.shape[3], width, span(width), tile, keys_at_once),
        num_warps=8 if width and tile * value_span >= 8192 else 4,  # or a tree's mask spills registers
        num_stages=3,
    )
    if splits > 1:
        _merge_splits[count, query_heads](*result, splits, _MOST_SPLITS)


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
def _key_range(
    row: Value, live: Value, entries: Pointer, firsts: Pointer, seen: Value, tree: Pointer, window: Value,
    WIDTH: tl.constexpr, WIDTH_SPAN: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """Each query sees only the entries `low <= e < high`, and from `seen` on only those in its tree mask."""
    low, high = tl.load(firsts + row, live, 0).to(tl.int32), seen
    keys = seen
    if tree is not None:
        j = tl.arange(0, WIDTH_SPAN)[None, :]
        ancestors = tl.load(tree + row[:, None] * WIDTH + j, live[:, None] & (j < WIDTH), 0).to(tl.int32)
        high, keys = seen + tl.max(ancestors * (j + 1), 1), seen + tl.sum(ancestors, 1)
    if window is not None:
        own = tl.minimum(tl.load(entries + row, live, 0).to(tl.int32), keys - 1)
        oldest = own - window + 1
        if tree is not None:  # a node's ancestors are not adjacent in the cache, so count them
            passed = tl.sum((tl.cumsum(ancestors, 1) <= (oldest - seen)[:, None]).to(tl.int32), 1)
            oldest = tl.where(oldest >= seen, seen + passed, oldest)
        low, high = tl.maximum(low, oldest), tl.where(own + window < keys, own + window, high)
    return low, high


@triton.jit
def _divide(sums: Value, peak: Value, total: Value, sinks: Pointer, head: Value) -> Value:
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        top = tl.maximum(peak, sink)
        sums, total = sums * tl.exp(peak - top), total * tl.exp(peak - top) + tl.exp(sink - top)
    return sums / tl.where(total == 0, 1.0, total)


@kernel("table_stride", "requests")
def _paged_attention(
    queries: Pointer, q_row: Value, q_head: Value,
    keys: Pointer, key_stride: Value, values: Pointer, value_stride: Value, table: Pointer, table_stride: Value,
    segments: Pointer, requests: Value, entries: Pointer, firsts: Pointer, seens: Pointer, tree: Pointer,
    scale: Value, softcap: Value, window: Value,
    sinks: Pointer, split_sums: Pointer, split_weights: Pointer, out: Pointer, out_row: Value, out_head: Value,
    VALUE_DIM: tl.constexpr, VALUE_SPAN: tl.constexpr,
    GROUP: tl.constexpr, KEY_DIM: tl.constexpr, KEY_SPAN: tl.constexpr, PADDED_DIM: tl.constexpr,
    WIDTH: tl.constexpr, WIDTH_SPAN: tl.constexpr, TILE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = TILE // GROUP
    tile, head, split, splits = program(0), program(1), tl.program_id(2), tl.num_programs(2)
    request = _request_of(segments, requests, tile, ROWS)
    segment = segments + request * COLUMNS
    begin, size = tl.load(segment + ROW), tl.load(segment + SIZE)
    skipped = (tile - begin // ROWS - request) * ROWS
    if skipped >= size:
        return
    q, n, d, v = tl.arange(0, TILE), tl.arange(0, KEYS), tl.arange(0, KEY_SPAN), tl.arange(0, VALUE_SPAN)
    row, query_head = begin + skipped + q // GROUP, head * GROUP + q % GROUP
    live = (q < ROWS * GROUP) & (row < begin + size)
    source = queries + (row * q_row + query_head * q_head)[:, None] + d[None, :]
    query = tl.load(source, live[:, None] & (d < KEY_DIM)[None, :], 0.0)
    seen = tl.load(seens + row, live, 0).to(tl.int32)
    low, high = _key_range(row, live, entries, firsts, seen, tree, window, WIDTH, WIDTH_SPAN)
    reach = tl.max(high, 0)
    lowest, shared = tl.min(tl.where(seen > 0, low, reach), 0), tl.min(tl.where(seen > 0, seen, _FAR), 0)
    last = tl.cdiv(reach, KEYS)
    share = tl.cdiv(last - lowest // KEYS, splits)
    start = lowest // KEYS + split * share

    pages = table + tl.load(segment + SLOT) * table_stride
    keys, values = keys + head * KEY_DIM * BLOCK, values + head * BLOCK * PADDED_DIM
    peak, total = tl.full([TILE], -INF, tl.float32), tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, VALUE_SPAN], tl.float32)
    for block in range(start, tl.minimum(start + share, last)):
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
        scores = tl.dot(query, key, input_precision="ieee") * scale
        if softcap is not None:
            scores = (1 - 2 / (tl.exp(scores * (2 / softcap)) + 1)) * softcap
        scores = tl.where((e[None, :] >= low[:, None]) & (e[None, :] < high[:, None]), scores, -INF)
        if tree is not None:  # noqa: SIM102 (this test is made when compiling, and the next when running)
            if (block + 1) * KEYS > shared:
                j = e[None, :] - seen[:, None]
                allowed = tl.load(tree + row[:, None] * WIDTH + j, (j >= 0) & (e[None, :] < high[:, None]), 1)
                scores = tl.where(allowed != 0, scores, -INF)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - finite_or_zero(higher)[:, None]), tl.exp(peak - finite_or_zero(higher))
        sums = tl.dot(weights.to(value.dtype), value, sums * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)

    if split_sums is not None:
        part = (row * tl.num_programs(1) * GROUP + query_head) * splits + split
        tl.store(split_sums + part[:, None] * VALUE_SPAN + v[None, :], sums, live[:, None] & (total != 0)[:, None])
        tl.store(split_weights + part * 2, peak, live)
        tl.store(split_weights + part * 2 + 1, total, live)
    else:
        result = _divide(sums, peak[:, None], total[:, None], sinks, query_head[:, None])
        target = out + (row * out_row + query_head * out_head)[:, None] + v[None, :]
        tl.store(target, result, live[:, None] & (v < VALUE_DIM)[None, :])


@kernel("splits")
def _merge_splits(
    sinks: Pointer, split_sums: Pointer, split_weights: Pointer, out: Pointer, out_row: Value, out_head: Value,
    VALUE_DIM: tl.constexpr, VALUE_SPAN: tl.constexpr, splits: Value, MOST_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row, head = program(0), program(1)
    split, v = tl.arange(0, MOST_SPLITS), tl.arange(0, VALUE_SPAN)
    part = (row * tl.num_programs(1) + head) * splits + split
    peaks = tl.load(split_weights + part * 2, split < splits, -INF)
    totals = tl.load(split_weights + part * 2 + 1, split < splits, 0.0)
    sums = tl.load(split_sums + part[:, None] * VALUE_SPAN + v[None, :], (totals != 0)[:, None], 0.0)
    peak = tl.max(peaks, 0)
    fades = tl.exp(peaks - finite_or_zero(peak))
    result = _divide(tl.sum(sums * fades[:, None], 0), peak, tl.sum(totals * fades, 0), sinks, head)
    tl.store(out + row * out_row + head * out_head + v, result, v < VALUE_DIM)
