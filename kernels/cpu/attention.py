"""Paged attention. A query adds up its keys in the order of their positions, wherever they lie in the cache.

A task takes a few queries of one KV head. The register tile lets one request's queries share each page that is read.
"""

from typing import Any

from numba import float32
from torch import Tensor

from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.machine import LANES, TILE_ROWS, WIDE_TILE_ROWS
from forerun.kernels.cpu.native import Pointer, address_of, as_float, at, flags, floats, ints, kernel, unpack
from forerun.kernels.cpu.tile import tile_float32
from forerun.kernels.cpu.vector import INF, exp, exponentiate, fma, full, if_less, lane_max, largest, load, store
from forerun.kernels.interface import BLOCK, AttentionMetadata, KVLayer, Scoring, cdiv, strided

_NO_WINDOW = 2**40
_HEADER = 2 * LANES + 8 * TILE_ROWS  # scratch for a row of zeros, then each query's range of keys and softmax sum


def paged_attention(queries: Tensor, layer: KVLayer, rows: AttentionMetadata, scoring: Scoring, out: Tensor) -> Job:
    count, query_heads, key_dim = queries.shape
    _, heads, _, padded_dim = layer.values.shape
    group = query_heads // heads
    tensors = (queries, queries.stride(0), queries.stride(1), out, out.stride(0), out.stride(1))
    sizes = (count, group, key_dim, out.shape[2], padded_dim)
    cache = (*strided(layer.keys), *strided(layer.values), *strided(rows.block_table))
    masks = (rows.slots, rows.entries, rows.first, rows.seen, rows.tree, rows.tree.shape[1])
    rule = (float(scoring.scale), scoring.window or _NO_WINDOW, float(scoring.softcap or 0), scoring.sinks)
    tasks = heads * cdiv(count * group, TILE_ROWS)
    scratch = _HEADER + TILE_ROWS * (key_dim + padded_dim + (rows.block_table.stride(0) + 1) * BLOCK)
    return Job(paged_attention_task, tasks, (*tensors, *sizes, *cache, *masks, *rule), scratch)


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
def _add_value(sums: Pointer, weight: Any, entry: int, values: Any) -> None:
    pages, stride, table, dim = values
    line = at(pages, table[entry // BLOCK] * stride + entry % BLOCK * dim)
    for i in range(0, dim, LANES):
        store(sums, i, dim, fma(weight, load(line, i, dim, 0.0), load(sums, i, dim, 0.0)))


@kernel
def _add_shared_values(sums: Pointer, count: int, weights: Pointer, pitch: int, start: int, end: int, v: Any) -> None:
    """`_add_value` for entries start..end, for `count` queries at once."""
    pages, stride, table, dim = v
    panels = 2 if count <= WIDE_TILE_ROWS and dim % (2 * LANES) == 0 else 1
    while start < end:
        depth = min(end, (start // BLOCK + 1) * BLOCK) - start
        lines = address_of(at(pages, table[start // BLOCK] * stride + start % BLOCK * dim))
        following = address_of(at(pages, table[min(start + BLOCK, end - 1) // BLOCK] * stride))
        for i in range(0, dim, panels * LANES):
            part, x, ahead = at(sums, i), at(weights, start), following + 4 * BLOCK * i
            tile_float32(
                (count, panels, x, pitch, depth, lines + 4 * i, 4 * dim, 64, part, dim, part, dim, ahead, 64 * panels)
            )
        start += depth


@kernel
def _attend_one_request(arguments: Pointer, head: int, begin: int, count: int, scratch: Pointer) -> None:
    """Attend from `count` queries of one request. Queries are numbered by row, then within the KV head's group."""
    queries, q_row, q_head, out, out_row, out_head, _, group, key_dim, value_dim, padded_dim = unpack(arguments, 11)
    key_pages, key_stride, value_pages, value_stride, block_table, table_stride = unpack(at(arguments, 11), 6)
    slots, entries, first, seen, tree, width, scale, window, softcap, sinks = unpack(at(arguments, 17), 10)
    table = at(ints(block_table), ints(slots)[begin // group] * table_stride)
    values = (at(floats(value_pages), head * BLOCK * padded_dim), value_stride, table, padded_dim)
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

    head_keys = key_pages + 4 * head * key_dim * BLOCK
    last = (reach - 1) // BLOCK
    for block in range(lowest // BLOCK, last + 1):
        page = head_keys + 4 * table[block] * key_stride
        ahead = head_keys + 4 * table[min(block + 1, last)] * key_stride
        part = at(scores, block * BLOCK)
        tile_float32((count, 1, scaled, key_dim, key_dim, page, 4 * BLOCK, 0, zeros, 0, part, pitch, ahead, 64))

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
        for i in range(0, value_dim, LANES):
            store(target, i, value_dim, load(result, i, value_dim, 0.0) / totals[q])


@kernel
def paged_attention_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    count, group, slots = arguments[6], arguments[7], ints(arguments[17])
    tiles = (count * group + TILE_ROWS - 1) // TILE_ROWS
    begin = task % tiles * TILE_ROWS
    end = min(begin + TILE_ROWS, count * group)
    while begin < end:
        run = 1
        while begin + run < end and slots[(begin + run) // group] == slots[begin // group]:
            run += 1
        _attend_one_request(arguments, task // tiles, begin, run, scratch)
        begin += run
