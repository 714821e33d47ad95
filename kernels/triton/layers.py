"""The row-wise parts of a layer: the norm with its residual, the gated activation, and rotation with the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.interface import AttentionMetadata, KVLayer, Norm, Rotary, cdiv, strided
from forerun.kernels.triton.common import INF, Pointer, Value, await_inputs, kernel, program, span, start_next
from forerun.kernels.triton.layout import BLOCK

_ACTIVATIONS = 1024  # outputs that one program of `silu_and_mul` computes
_ROTATED_HEADS = 32  # query heads that one program rotates


@triton.jit
def _scaled(x: Value, scale: Value, weight: Value) -> Value:
    """Return x * scale * weight, rounded where transformers rounds: once before the weight, and once after."""
    return ((x * scale).to(weight.dtype).to(tl.float32) * weight.to(tl.float32)).to(weight.dtype)


def add_rms_norm(x: Tensor, delta: Tensor | None, norm: Norm, total: Tensor, out: Tensor) -> None:
    tables = (*strided(x), *strided(delta), *strided(total), *strided(out))
    width = x.shape[1]
    _add_rms_norm[(len(x),)](*tables, norm.weight, norm.eps, width, span(width), num_warps=8 if width > 2048 else 4)


@kernel()
def _add_rms_norm(
    x: Pointer, x_stride: Value, delta: Pointer, delta_stride: Value,
    total: Pointer, total_stride: Value, out: Pointer, out_stride: Value,
    weight: Pointer, eps: Value, WIDTH: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    start_next(EARLY)
    row, i = program(0), tl.arange(0, SPAN)
    weights = tl.load(weight + i, i < WIDTH, 0.0)
    await_inputs(EARLY)
    values = tl.load(x + row * x_stride + i, i < WIDTH, 0.0)
    if delta is not None:
        added = tl.load(delta + row * delta_stride + i, i < WIDTH, 0.0)
        values = (values.to(tl.float32) + added.to(tl.float32)).to(values.dtype)
    wide = values.to(tl.float32)
    normed = _scaled(wide, tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + eps), weights)
    tl.debug_barrier()  # `total` may be `x`, which every thread must have read
    tl.store(total + row * total_stride + i, values, i < WIDTH)
    tl.store(out + row * out_stride + i, normed, i < WIDTH)


def silu_and_mul(x: Tensor, out: Tensor) -> None:
    _silu_and_mul[len(x), cdiv(out.shape[1], _ACTIVATIONS)](*strided(x), *strided(out), out.shape[1], _ACTIVATIONS)


@kernel()
def _silu_and_mul(
    x: Pointer, x_stride: Value, out: Pointer, out_stride: Value, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> None:
    row, i = program(0), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    gate = tl.load(x + row * x_stride + i, i < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x + row * x_stride + WIDTH + i, i < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + i, gate / (1 + tl.exp(-gate)) * up, i < WIDTH)


def rotate_and_store(
    query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None, layer: KVLayer, rows: AttentionMetadata
) -> None:
    count, heads, key_dim = key.shape
    group = query.shape[1] // heads
    value_dim = value.shape[2]
    sources = [word for x in (query, key, value) for word in (x, x.stride(0), x.stride(1))]
    norms = (rotary.query_norm, rotary.key_norm) if rotary else (None, None)
    rotation = [word for norm in norms for word in ((norm.weight, norm.eps) if norm else (None, 0.0))]
    cache = (*strided(layer.keys), *strided(layer.values), *strided(rows.block_table))
    sizes = (group, span(group, 1), key_dim, span(cdiv(key_dim, 2)), value_dim, span(value_dim), layer.values.shape[3])
    at_once = min(8, cdiv(_ROTATED_HEADS, span(group, 1)))
    places = (rows.slots, rows.positions, rows.entries, count, at_once)
    angles = rotary.table if rotary else None
    _rotate_and_store[cdiv(count, at_once), heads](*sources, angles, *rotation, *cache, *places, *sizes)


@triton.jit
def _rotated_halves(
    heads: Pointer, wanted: Value, table: Pointer, positions: Pointer, weight: Pointer, eps: Value,
    DIM: tl.constexpr, SPAN: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """Both halves of each of `heads` [n, 1], normed and rotated, in float32."""
    HALF: tl.constexpr = (DIM + 1) // 2
    i = tl.arange(0, SPAN)[None, :]
    low = tl.load(heads + i, wanted & (i < HALF), 0.0).to(tl.float32)
    high = tl.load(heads + HALF + i, wanted & (i < DIM - HALF), 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / DIM + eps)
        low = _scaled(low, scale, tl.load(weight + i, i < HALF, 0.0)).to(tl.float32)
        high = _scaled(high, scale, tl.load(weight + HALF + i, i < HALF, 0.0)).to(tl.float32)
    if table is not None:
        angles = table + tl.load(positions, wanted, 0) * DIM + i
        cos, sin = tl.load(angles, i < HALF, 0.0), tl.load(angles + HALF, i < HALF, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    return low, high


@kernel("table_stride", "count", fused=False)
def _rotate_and_store(
    queries: Pointer, q_row: Value, q_head: Value,
    keys: Pointer, k_row: Value, k_head: Value,
    values: Pointer, v_row: Value, v_head: Value,
    angles: Pointer, q_norm: Pointer, q_eps: Value, k_norm: Pointer, k_eps: Value,
    key_pages: Pointer, key_stride: Value, value_pages: Pointer, value_stride: Value,
    table: Pointer, table_stride: Value, slots: Pointer, positions: Pointer, entries: Pointer, count: Value,
    ROWS: tl.constexpr, GROUP: tl.constexpr, GROUP_SPAN: tl.constexpr, KEY_DIM: tl.constexpr, HALF_SPAN: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUE_SPAN: tl.constexpr, PADDED_DIM: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    start_next(EARLY)
    await_inputs(EARLY)
    HALF: tl.constexpr = (KEY_DIM + 1) // 2
    head = program(1)
    i, j = tl.arange(0, HALF_SPAN)[None, :], tl.arange(0, VALUE_SPAN)[None, :]
    row = program(0) * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < count
    key = keys + row * k_row + head * k_head
    low, high = _rotated_halves(key, live, angles, positions + row, k_norm, k_eps, KEY_DIM, HALF_SPAN)
    entry = tl.load(entries + row, live, 0)
    page = tl.load(table + tl.load(slots + row, live, 0) * table_stride + entry // BLOCK)

    # A weight of 0 does not silence a NaN value, so a bad value is carried by its key, whose score a mask can drop.
    value = tl.load(values + row * v_row + head * v_head + j, live & (j < VALUE_DIM), 0.0)
    finite = tl.abs(value.to(tl.float32)) < INF
    low = tl.where(tl.min(finite.to(tl.int32), 1)[:, None] == 1, low, float("nan"))
    line = value_pages + page * value_stride + (head * BLOCK + entry % BLOCK) * PADDED_DIM
    tl.store(line + j, tl.where(finite, value, 0.0), live & (j < PADDED_DIM))
    column = key_pages + page * key_stride + head * KEY_DIM * BLOCK + entry % BLOCK
    tl.store(column + i * BLOCK, low, live & (i < HALF))
    tl.store(column + (HALF + i) * BLOCK, high, live & (i < KEY_DIM - HALF))

    if angles is not None:
        q = tl.arange(0, ROWS * GROUP_SPAN)[:, None]
        owner, in_group = program(0) * ROWS + q // GROUP_SPAN, q % GROUP_SPAN
        query = queries + owner * q_row + (head * GROUP + in_group) * q_head
        wanted = (owner < count) & (in_group < GROUP)
        q_low, q_high = _rotated_halves(query, wanted, angles, positions + owner, q_norm, q_eps, KEY_DIM, HALF_SPAN)
        tl.debug_barrier()  # they are rotated in place
        tl.store(query + i, q_low, wanted & (i < HALF))
        tl.store(query + HALF + i, q_high, wanted & (i < HALF))
