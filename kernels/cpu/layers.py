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
from forerun.kernels.interface import (
    ACTIVATIONS,
    BLOCK,
    Activation,
    AttentionMetadata,
    KVLayer,
    Norm,
    Rotary,
    by_head,
    cdiv,
    head_norms,
    strided,
)

_SPAN = 2048  # outputs in a task
_GELU, _SIGMOID = ACTIVATIONS.index("gelu"), ACTIVATIONS.index("sigmoid")
_SOFT_CAP = len(ACTIVATIONS)


@kernel
def _rms_norm(x: Pointer, width: int, weight: Pointer, eps: Any, out: Pointer) -> None:
    squares = full(0.0)
    for i in range(0, width, LANES):
        lanes = load(x, i, width, 0.0)
        squares = fma(lanes, lanes, squares)
    scale = float32(1) / math.sqrt(lane_sum(squares) / float32(width) + eps)
    for i in range(0, width, LANES):
        store(out, i, width, load(x, i, width, 0.0) * scale * load(weight, i, width, 0.0))


def add_rms_norm(x: Tensor, delta: Tensor | None, norm: Norm, total: Tensor, out: Tensor, scale: float = 1.0) -> Job:
    arguments = (*strided(x), *strided(delta), x.shape[1], norm.weight, float(norm.eps), *strided(total), *strided(out))
    return Job(add_rms_norm_task, len(x), (*arguments, float(scale)))


@kernel
def add_rms_norm_task(arguments: Pointer, row: int, scratch: Pointer) -> None:
    x, x_stride, delta, delta_stride, width, weight, eps, total, total_stride, out, out_stride = unpack(arguments, 11)
    sums = at(floats(total), row * total_stride)
    for i in range(0, width, LANES):
        lanes = load(at(floats(x), row * x_stride), i, width, 0.0)
        if delta:
            lanes = lanes + load(at(floats(delta), row * delta_stride), i, width, 0.0)
        store(sums, i, width, lanes * as_float(arguments[11]))
    _rms_norm(sums, width, floats(weight), as_float(eps), at(floats(out), row * out_stride))


def _elementwise(function: int, x: Tensor, values: Tensor | None, out: Tensor, cap: float = 0.0) -> Job:
    heads, width = x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    arguments = (*by_head(x, values, out), len(x), heads, width, function, cap)
    return Job(elementwise_task, len(x) * cdiv(width, _SPAN), arguments)


def activate_and_mul(gates: Tensor, values: Tensor, activation: Activation, out: Tensor) -> Job:
    return _elementwise(ACTIVATIONS.index(activation), gates, values, out)


def soft_cap(logits: Tensor, cap: float) -> Job:
    return _elementwise(_SOFT_CAP, logits, None, logits, float(cap))


@kernel
def activate(x: Any, activation: int) -> Any:
    """Apply `ACTIVATIONS[activation]` to a vector. GELU's (1 + tanh(y)) / 2 is the sigmoid of 2y."""
    inner = x * (1.5957691216057308 + 0.07135481627260025 * x * x) if activation == _GELU else x
    return (full(1.0) if activation == _SIGMOID else x) / (1.0 + exp(if_less(inner, -80.0, 80.0, 0.0 - inner)))


@kernel
def elementwise_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    x, x_row, x_head, values, v_row, v_head, out, out_row, out_head, count, heads, width, function = unpack(
        arguments, 13
    )
    row, start, cap = task % count, task // count * _SPAN, as_float(arguments[13])
    for head in range(heads):
        for i in range(start, min(start + _SPAN, width), LANES):
            lanes = load(at(floats(x), row * x_row + head * x_head), i, width, 0.0)
            if function == _SOFT_CAP:
                lanes = (2.0 * activate(lanes * (float32(2) / cap), _SIGMOID) - 1.0) * cap
            else:
                lanes = activate(lanes, function) * load(at(floats(values), row * v_row + head * v_head), i, width, 0.0)
            store(at(floats(out), row * out_row + head * out_head), i, width, lanes)


def rotate_and_store(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    rotary: Rotary | None,
    layer: KVLayer,
    rows: AttentionMetadata,
) -> Job:
    count, heads, padded_dim = len(query), layer.keys.shape[1], layer.values.shape[3]
    sizes = (query.shape[1] // heads, query.shape[2], 0 if value is None else value.shape[2], padded_dim)
    rotation = (*strided(rotary.table if rotary else None), *head_norms(rotary))
    cache = (*strided(layer.keys), *strided(layer.values))
    places = (rows.slots, rows.positions, rows.entries, *strided(rows.block_table))
    arguments = (*by_head(query, key, value), *sizes, *rotation, *cache, *places, count, layer.keys.itemsize)
    return Job(rotate_and_store_task, count * heads, arguments, LANES + padded_dim)


@kernel
def _rotate(head: Pointer, dim: int, angles: Pointer, half: int, weight: int, eps: int) -> None:
    if weight:
        _rms_norm(head, dim, floats(weight), as_float(eps), head)
    for i in range(0, half, LANES):
        low, high = load(head, i, half, 0.0), load(at(head, half), i, half, 0.0)
        cos, sin = load(angles, i, half, 0.0), load(at(angles, half), i, half, 0.0)
        store(head, i, half, low * cos - high * sin)
        store(at(head, half), i, half, high * cos + low * sin)


@kernel
def rotate_and_store_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    queries, q_row, q_head, keys, k_row, k_head, values, v_row, v_head = unpack(arguments, 9)
    group, key_dim, value_dim, padded_dim, table, turned = unpack(at(arguments, 9), 6)
    q_norm, q_eps, k_norm, k_eps, v_norm, v_eps = unpack(at(arguments, 15), 6)
    key_pages, key_stride, value_pages, value_stride = unpack(at(arguments, 21), 4)
    slots, positions, entries, block_table, table_stride, count, size = unpack(at(arguments, 25), 7)
    # Consecutive rows share the cache lines of a transposed page, so a thread's tasks keep to one head.
    head, row = task // count, task % count
    angles, half = at(floats(table), ints(positions)[row] * turned), turned // 2
    for query_head in range(head * group, (head + 1) * group):
        _rotate(at(floats(queries), row * q_row + query_head * q_head), key_dim, angles, half, q_norm, q_eps)
    if not keys:
        return
    key, given = at(floats(keys), row * k_row + head * k_head), at(floats(values), row * v_row + head * v_head)
    value = at(scratch, LANES)  # a copy, as it may be the key
    for i in range(0, value_dim, LANES):
        store(value, i, value_dim, load(given, i, value_dim, 0.0))
    if v_norm:
        _rms_norm(value, value_dim, floats(v_norm), as_float(v_eps), value)
    _rotate(key, key_dim, angles, half, k_norm, k_eps)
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
