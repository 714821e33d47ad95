"""The operations between a decoder's matrix products: norms, the gated activation, rotation and the KV write."""

import math
from typing import Any

from numba import float32
from torch import Tensor

from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.machine import LANES
from forerun.kernels.cpu.native import Pointer, address_of, as_float, at, floats, halves, ints, kernel, unpack
from forerun.kernels.cpu.tile import write_float16
from forerun.kernels.cpu.vector import exp, fma, full, if_less, lane_sum, load, store
from forerun.kernels.interface import BLOCK, AttentionMetadata, KVLayer, Norm, Rotary, cdiv, strided

_SILU_SPAN = 2048  # outputs in a task


@kernel
def _rms_norm(x: Pointer, width: int, weight: Pointer, eps: Any, out: Pointer) -> None:
    squares = full(0.0)
    for i in range(0, width, LANES):
        lanes = load(x, i, width, 0.0)
        squares = fma(lanes, lanes, squares)
    scale = float32(1) / math.sqrt(lane_sum(squares) / float32(width) + eps)
    for i in range(0, width, LANES):
        store(out, i, width, load(x, i, width, 0.0) * scale * load(weight, i, width, 0.0))


def add_rms_norm(x: Tensor, delta: Tensor | None, norm: Norm, total: Tensor, out: Tensor) -> Job:
    arguments = (*strided(x), *strided(delta), x.shape[1], norm.weight, float(norm.eps), *strided(total), *strided(out))
    return Job(add_rms_norm_task, len(x), arguments)


@kernel
def add_rms_norm_task(arguments: Pointer, row: int, scratch: Pointer) -> None:
    x, x_stride, delta, delta_stride, width, weight, eps, total, total_stride, out, out_stride = unpack(arguments, 11)
    sums = at(floats(total), row * total_stride)
    for i in range(0, width, LANES):
        lanes = load(at(floats(x), row * x_stride), i, width, 0.0)
        if delta:
            lanes = lanes + load(at(floats(delta), row * delta_stride), i, width, 0.0)
        store(sums, i, width, lanes)
    _rms_norm(sums, width, floats(weight), as_float(eps), at(floats(out), row * out_stride))


def silu_and_mul(x: Tensor, out: Tensor) -> Job:
    tasks = len(x) * cdiv(out.shape[1], _SILU_SPAN)
    return Job(silu_and_mul_task, tasks, (*strided(x), len(x), out.shape[1], *strided(out)))


@kernel
def silu_and_mul_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    x, x_stride, count, width, out, out_stride = unpack(arguments, 6)
    row, start = task % count, task // count * _SILU_SPAN
    gates = at(floats(x), row * x_stride)
    for i in range(start, min(start + _SILU_SPAN, width), LANES):
        gate = load(gates, i, width, 0.0)
        silu = gate / (1.0 + exp(if_less(gate, -80.0, 80.0, 0.0 - gate)))
        store(at(floats(out), row * out_stride), i, width, silu * load(at(gates, width), i, width, 0.0))


def rotate_and_store(
    query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None, layer: KVLayer, rows: AttentionMetadata
) -> Job:
    sources = [word for x in (query, key, value) for word in (x, x.stride(0), x.stride(1))]
    sizes = (query.shape[1] // key.shape[1], key.shape[2], value.shape[2], layer.values.shape[3])
    norms = (rotary.query_norm, rotary.key_norm) if rotary else (None, None)
    rotation = [word for norm in norms for word in ((norm.weight, float(norm.eps)) if norm else (None, 0.0))]
    cache = (*strided(layer.keys), *strided(layer.values))
    places = (rows.slots, rows.positions, rows.entries, *strided(rows.block_table))
    arguments = (
        *sources,
        *sizes,
        rotary.table if rotary else None,
        *rotation,
        *cache,
        *places,
        len(key),
        layer.keys.itemsize,
    )
    return Job(rotate_and_store_task, len(key) * key.shape[1], arguments, LANES)


@kernel
def _rotate(head: Pointer, dim: int, angles: Pointer, weight: int, eps: int) -> None:
    if weight:
        _rms_norm(head, dim, floats(weight), as_float(eps), head)
    half = dim // 2
    for i in range(0, half, LANES):
        low, high = load(head, i, half, 0.0), load(at(head, half), i, half, 0.0)
        cos, sin = load(angles, i, half, 0.0), load(at(angles, half), i, half, 0.0)
        store(head, i, half, low * cos - high * sin)
        store(at(head, half), i, half, high * cos + low * sin)


@kernel
def rotate_and_store_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    queries, q_row, q_head, keys, k_row, k_head, values, v_row, v_head = unpack(arguments, 9)
    group, key_dim, value_dim, padded_dim, table, q_norm, q_eps, k_norm, k_eps = unpack(at(arguments, 9), 9)
    key_pages, key_stride, value_pages, value_stride = unpack(at(arguments, 18), 4)
    slots, positions, entries, block_table, table_stride, count, size = unpack(at(arguments, 22), 7)
    # Consecutive rows share the cache lines of a transposed page, so a thread's tasks keep to one head.
    head, row = task // count, task % count
    key, value = at(floats(keys), row * k_row + head * k_head), at(floats(values), row * v_row + head * v_head)
    if table:
        angles = at(floats(table), ints(positions)[row] * key_dim)
        _rotate(key, key_dim, angles, k_norm, k_eps)
        for query_head in range(head * group, (head + 1) * group):
            _rotate(at(floats(queries), row * q_row + query_head * q_head), key_dim, angles, q_norm, q_eps)
    entry = ints(entries)[row]
    page = ints(block_table)[ints(slots)[row] * table_stride + entry // BLOCK]
    column = key_pages + size * (page * key_stride + head * key_dim * BLOCK + entry % BLOCK)
    line = value_pages + size * (page * value_stride + (head * BLOCK + entry % BLOCK) * padded_dim)
    if size == 4:
        for d in range(key_dim):
            floats(column)[d * BLOCK] = key[d]
        for i in range(0, value_dim, LANES):
            store(floats(line), i, padded_dim, load(value, i, value_dim, 0.0))
        return
    for i in range(0, key_dim, LANES):
        write_float16(address_of(scratch), load(key, i, key_dim, 0.0))
        for d in range(i, min(i + LANES, key_dim)):
            halves(column)[d * BLOCK] = halves(address_of(scratch))[d - i]
    for i in range(0, value_dim, LANES):
        write_float16(line + 2 * i, load(value, i, value_dim, 0.0))
