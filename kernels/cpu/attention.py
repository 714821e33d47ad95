"""Paged attention. A query adds up its keys in the order of their positions, wherever they lie in the cache.

A task takes a few queries of one KV head. The register tile lets one request's queries share each page that is read.
When that would leave threads idle, one job splits the keys to score them, and another splits the values' columns to
add them up. Neither split changes the order of any sum.
"""

from collections.abc import Callable
from typing import Any

import torch
from numba import float32
from torch import Tensor

from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.machine import LANES, TILE_ROWS, WIDE_TILE_ROWS
from forerun.kernels.cpu.native import Pointer, address_of, as_float, at, flags, floats, ints, kernel, unpack
from forerun.kernels.cpu.tile import PAGES_AHEAD, read_float16, read_float32, tile_float16, tile_float32
from forerun.kernels.cpu.vector import INF, exp, exponentiate, fma, full, if_less, lane_max, largest, load, store
from forerun.kernels.interface import BLOCK, AttentionMetadata, KVLayer, Scoring, cdiv, strided

_NO_WINDOW = 2**40
_HEADER = 2 * LANES + 8 * TILE_ROWS  # scratch for a row of zeros, then each query's range of keys and softmax sum
_WHOLE, _SCORE, _ADD = range(3)  # what a job does
_COLUMNS = 2 * LANES  # the fewest of the values' columns that a task takes: a cache line of float16
_FEWEST_TASKS_PER_THREAD = 2


def paged_attention(
    queries: Tensor,
    layer: KVLayer,
    rows: AttentionMetadata,
    scoring: Scoring,
    out: Tensor,
    workspace: Callable[[int], Tensor],
) -> list[Job]:
    count, query_heads, key_dim = queries.shape
    _, heads, _, padded_dim = layer.values.shape
    group = query_heads // heads
    tensors = (queries, queries.stride(0), queries.stride(1), out, out.stride(0), out.stride(1))
    sizes = (count, group, key_dim, out.shape[2], padded_dim)
    cache = (*strided(layer.keys), *strided(layer.values), *strided(rows.block_table))
    masks = (rows.slots, rows.entries, rows.first, rows.seen, rows.tree, rows.tree.shape[1])
    rule = (float(scoring.scale), scoring.window or _NO_WINDOW, float(scoring.softcap or 0), scoring.sinks)
    pitch = (rows.block_table.stride(0) + 1) * BLOCK
    scratch = _HEADER + TILE_ROWS * (key_dim + padded_dim + pitch)

    def job(phase: int, tile: int, parts: int, scores: Tensor | None) -> Job:
        arguments = (*tensors, *sizes, *cache, *masks, *rule, layer.keys.itemsize, phase, tile, parts, scores)
        return Job(paged_attention_task, heads * cdiv(count * group, tile) * parts, arguments, scratch)

    wanted, tasks = _FEWEST_TASKS_PER_THREAD * torch.get_num_threads(), heads * cdiv(count * group, TILE_ROWS)
    if not 0 < tasks < wanted or torch.get_num_threads() == 1:
        return [job(_WHOLE, TILE_ROWS, 1, None)]
    scores, parts = workspace(4 * count * query_heads * pitch), cdiv(wanted, tasks)
    columns = min(parts, cdiv(padded_dim, _COLUMNS))
    fewer_queries = min(TILE_ROWS, cdiv(count * query_heads * columns, wanted))
    return [job(_SCORE, TILE_ROWS, parts, scores), job(_ADD, fewer_queries, columns, scores)]


@kernel
def _softmax(scores: Pointer, start: int, end: int, softcap: Any, sink: Any) -> Any:
    """Turn scores[start:end] into unnormalised weights, and return their sum."""
    if softcap:
        for i in range(start, end, LANES):
            doubled = load(scores, i, end, 0.0) * (float32(2) / softcap)
            store(scores, i, end, (1.0 - 2.0 / (exp(if_less(80.0, doubled, 80.0, doubled)) + 1.0)) * softcap)
    peak = max(largest(scores, start, end), sink)
    return exponentiate(scores, start, end, peak, scores) + lane_max(exp(sink - peak))


@kernel
def _tile(size: int, job: Any) -> None:
    if size == 4:
        tile_float32(job)
    else:
        tile_float16(job)


@kernel
def _add_value(sums: Pointer, weight: Any, entry: int, values: Any) -> None:
    pages, page_bytes, table, dim, size, left, right = values
    line = pages + table[entry // BLOCK] * page_bytes + entry % BLOCK * dim * size
    for i in range(left, right, LANES):
        value = read_float32(line + 4 * i) if size == 4 else read_float16(line + 2 * i)
        store(sums, i, dim, fma(weight, value, load(sums, i, dim, 0.0)))


@kernel
def _add_shared_values(sums: Pointer, count: int, weights: Pointer, pitch: int, start: int, end: int, v: Any) -> None:
    """`_add_value` for entries start..end, for `count` queries at once, and a few pages at a time."""
    pages, page_bytes, table, dim, size, left, right = v
    panels = 2 if count <= WIDE_TILE_ROWS and (right - left) % (2 * LANES) == 0 else 1
    while start < end:
        block = start // BLOCK
        depth = min(end, (block + 1) * BLOCK) - start
        whole = min((end - start) // BLOCK, PAGES_AHEAD) if depth == BLOCK else 1
        lines, paging = (
            pages + start % BLOCK * dim * size,
            (at(table, block), whole, page_bytes, (end - 1) // BLOCK - block),
        )
        for i in range(left, right, panels * LANES):
            part = at(sums, i)
            job = (count, panels, at(weights, start), pitch, depth, lines + size * i, size * dim, size * LANES)
            ahead = (pages + size * BLOCK * i, 64 * panels, 64 + 0 * i)  # each pass fetches its share of later pages
            _tile(size, job + (part, dim, part, dim) + ahead + paging)  # noqa: RUF005 (numba cannot unpack into a tuple)
        start += depth * whole


@kernel
def _score(queries: Any, keys: Any, start: int, end: int, scores: Pointer, pitch: int, then: int) -> None:
    """Score the keys in blocks start..end. The last of them fetch the first values, whose pages begin at `then`."""
    scaled, count, dim, zeros = queries
    pages, page_bytes, table, size = keys
    block, none = start, 0 * start
    while block < end:
        panels = 2 if count <= WIDE_TILE_ROWS and block + 1 < end else 1
        gap = (table[block + panels - 1] - table[block]) * page_bytes
        later, base = (block + 2, pages) if block + 2 < end else (min(start + block + 2 - end, end - 1), then)
        ahead = (
            base + table[later] * page_bytes,
            64 + none,
            (table[min(later + 1, end - 1)] - table[later]) * page_bytes,
        )
        job = (count, panels, scaled, dim, dim, pages + table[block] * page_bytes, size * BLOCK, gap, zeros, none)
        _tile(size, job + (at(scores, block * BLOCK), pitch) + ahead + (table, 1 + none, none, none))  # noqa: RUF005
        block += panels


@kernel
def _attend_one_request(arguments: Pointer, head: int, begin: int, count: int, part: int, scratch: Pointer) -> None:
    """Attend from `count` queries of one request. Queries are numbered by row, then within the KV head's group."""
    queries, q_row, q_head, out, out_row, out_head, _, group, key_dim, value_dim, padded_dim = unpack(arguments, 11)
    key_pages, key_stride, value_pages, value_stride, block_table, table_stride = unpack(at(arguments, 11), 6)
    slots, entries, first, seen, tree, width, scale, window, softcap, sinks = unpack(at(arguments, 17), 10)
    table = at(ints(block_table), ints(slots)[begin // group] * table_stride)
    size, phase, _, parts, shared_scores = unpack(at(arguments, 27), 5)
    spans = (padded_dim + _COLUMNS - 1) // _COLUMNS
    left, right = part * spans // parts * _COLUMNS, min((part + 1) * spans // parts * _COLUMNS, padded_dim)
    values = (value_pages + size * head * BLOCK * padded_dim, size * value_stride, table, padded_dim, size, left, right)
    pitch = (table_stride + 1) * BLOCK
    zeros = scratch
    lows = ints(address_of(at(scratch, 2 * LANES)))
    highs = at(lows, TILE_ROWS)
    totals = floats(address_of(at(highs, TILE_ROWS)))
    sums = at(scratch, _HEADER)
    scores = at(sums, TILE_ROWS * padded_dim)
    scaled = at(scores, TILE_ROWS * pitch)
    for i in range(0, 2 * LANES, LANES):
        store(zeros, i, 2 * LANES, full(0.0))

    # Each query's keys are lows[q]..highs[q], counting its ancestors in a tree as if they followed one another.
    lowest, reach = _NO_WINDOW, 0  # the entries that any query sees
    shared_start, shared_end = 0, _NO_WINDOW  # the entries that every query sees
    for q in range(count):
        row, query_head = (begin + q) // group, head * group + (begin + q) % group
        source = at(floats(queries), row * q_row + query_head * q_head)
        for i in range(0, key_dim, LANES):
            store(at(scaled, q * key_dim), i, key_dim, load(source, i, key_dim, 0.0) * as_float(scale))
        for i in range(0, padded_dim, LANES):
            store(at(sums, q * padded_dim), i, padded_dim, full(0.0))
        keys = linear_keys = ints(seen)[row]
        reach = max(reach, keys)
        for j in range(width):
            if flags(tree)[row * width + j]:
                keys, reach = keys + 1, max(reach, linear_keys + j + 1)
        own = min(ints(entries)[row], keys - 1)
        lows[q], highs[q] = max(ints(first)[row], own - window + 1), min(keys, own + window)
        lowest, shared_start = min(lowest, lows[q]), max(shared_start, lows[q])
        shared_end = min(shared_end, min(highs[q], linear_keys))
    shared_end = max(shared_end, shared_start)

    start, end = lowest // BLOCK, (reach + BLOCK - 1) // BLOCK
    kept = at(floats(shared_scores), (head * arguments[6] * group + begin) * pitch)
    head_keys = (key_pages + size * head * key_dim * BLOCK, size * key_stride, table, size)
    if phase == _SCORE:
        start, end = start + part * (end - start) // parts, start + (part + 1) * (end - start) // parts
    if phase != _ADD:
        _score((scaled, count, key_dim, zeros), head_keys, start, end, kept if phase else scores, pitch, values[0])
    if phase == _SCORE:
        return
    for q in range(count if phase == _ADD else 0):
        for i in range(q * pitch + start * BLOCK, q * pitch + end * BLOCK, LANES):
            store(scores, i, i + LANES, load(kept, i, i + LANES, 0.0))

    for q in range(count):
        row, query_head = (begin + q) // group, head * group + (begin + q) % group
        weights = at(scores, q * pitch)
        keys = linear_keys = ints(seen)[row]
        for j in range(width):
            if flags(tree)[row * width + j]:
                weights[keys] = weights[linear_keys + j]
                keys += 1
        sink = floats(sinks)[query_head] if sinks else float32(-INF)
        totals[q] = _softmax(weights, lows[q], highs[q], as_float(softcap), sink) if keys else float32(1)
        for key in range(lows[q], min(shared_start, min(highs[q], linear_keys))):
            _add_value(at(sums, q * padded_dim), weights[key], key, values)

    _add_shared_values(sums, count, scores, pitch, shared_start, shared_end, values)

    for q in range(count):
        row, query_head = (begin + q) // group, head * group + (begin + q) % group
        weights, result = at(scores, q * pitch), at(sums, q * padded_dim)
        linear_keys = ints(seen)[row]
        for key in range(shared_end, min(highs[q], linear_keys)):
            _add_value(result, weights[key], key, values)
        key = linear_keys
        for j in range(width):
            if flags(tree)[row * width + j]:
                if key >= lows[q]:
                    _add_value(result, weights[key], linear_keys + j, values)
                key += 1
        target = at(floats(out), row * out_row + query_head * out_head)
        for i in range(left, min(right, value_dim), LANES):
            store(target, i, value_dim, load(result, i, value_dim, 0.0) / totals[q])


@kernel
def paged_attention_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    count, group, slots = arguments[6], arguments[7], ints(arguments[17])
    tile, parts = arguments[29], arguments[30]
    tiles = (count * group + tile - 1) // tile
    task, part = task // parts, task % parts
    begin = task % tiles * tile
    end = min(begin + tile, count * group)
    while begin < end:
        run = 1
        while begin + run < end and slots[(begin + run) // group] == slots[begin // group]:
            run += 1
        _attend_one_request(arguments, task // tiles, begin, run, part, scratch)
        begin += run
