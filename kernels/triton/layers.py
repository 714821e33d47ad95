"""The row-wise parts of a layer: the norm with its residual, the gated activation, and rotation with the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.interface import (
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
from forerun.kernels.triton.common import INF, Pointer, Value, await_inputs, kernel, program, span, start_next
from forerun.kernels.triton.layout import BLOCK

_ACTIVATIONS = 1024  # outputs that one program of an element-wise kernel computes
_ROTATED_HEADS = 32  # query heads that one program rotates


@triton.jit
def _scaled(x: Value, scale: Value, weight: Value) -> Value:
    """Return x * scale * weight, rounded where transformers rounds: once before the weight, and once after."""
    return ((x * scale).to(weight.dtype).to(tl.float32) * weight.to(tl.float32)).to(weight.dtype)


def add_rms_norm(x: Tensor, delta: Tensor | None, norm: Norm, total: Tensor, out: Tensor, scale: float = 1.0) -> None:
    tables = (*strided(x), *strided(delta), *strided(total), *strided(out))
    width = x.shape[1]
    factors = (None if scale == 1 else scale, norm.weight, norm.eps)
    _add_rms_norm[(len(x),)](*tables, *factors, width, span(width), num_warps=8 if width > 2048 else 4)


@kernel()
def _add_rms_norm(
    x: Pointer, x_stride: Value, delta: Pointer, delta_stride: Value,
    total: Pointer, total_stride: Value, out: Pointer, out_stride: Value,
    scale: Value, weight: Pointer, eps: Value, WIDTH: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    start_next(EARLY)
    row, i = program(0), tl.arange(0, SPAN)
    weights = tl.load(weight + i, i < WIDTH, 0.0)
    await_inputs(EARLY)
    values = tl.load(x + row * x_stride + i, i < WIDTH, 0.0)
    if delta is not None:
        added = tl.load(delta + row * delta_stride + i, i < WIDTH, 0.0)
        values = (values.to(tl.float32) + added.to(tl.float32)).to(values.dtype)
    if scale is not None:
        values = (values.to(tl.float32) * scale).to(values.dtype)
    wide = values.to(tl.float32)
    normed = _scaled(wide, tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + eps), weights)
    tl.debug_barrier()  # `total` may be `x`, which every thread must have read
    tl.store(total + row * total_stride + i, values, i < WIDTH)
    tl.store(out + row * out_stride + i, normed, i < WIDTH)


def activate_and_mul(gates: Tensor, values: Tensor, activation: Activation, out: Tensor) -> None:
    width = out.shape[1:].numel()
    sizes = (width, out.shape[-1], _ACTIVATIONS)
    _activate_and_mul[len(out), cdiv(width, _ACTIVATIONS)](*by_head(gates, values, out), activation, *sizes)


@triton.jit
def activate(x: Value, ACTIVATION: tl.constexpr) -> Value:
    """Apply an `Activation` to float32 values. GELU's (1 + tanh(y)) / 2 is the sigmoid of 2y."""
    if ACTIVATION == "gelu":
        x = x / (1 + tl.exp(-x * (1.5957691216057308 + 0.07135481627260025 * x * x)))
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    else:
        x = x / (1 + tl.exp(-x))
    return x


@kernel()
def _activate_and_mul(
    gates: Pointer, g_row: Value, g_head: Value, values: Pointer, v_row: Value, v_head: Value,
    out: Pointer, out_row: Value, out_head: Value,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, i = program(0), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    head, j = i // DIM, i % DIM
    gate = tl.load(gates + row * g_row + head * g_head + j, i < WIDTH, 0.0).to(tl.float32)
    value = tl.load(values + row * v_row + head * v_head + j, i < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * out_row + head * out_head + j, activate(gate, ACTIVATION) * value, i < WIDTH)


def soft_cap(logits: Tensor, cap: float) -> None:
    width = logits.shape[1]
    if len(logits):
        _soft_cap[len(logits), cdiv(width, _ACTIVATIONS)](*strided(logits), float(cap), width, _ACTIVATIONS)


@kernel()
def _soft_cap(logits: Pointer, stride: Value, cap: Value, width: Value, SPAN: tl.constexpr) -> None:
    i = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    places = logits + program(0) * stride + i
    tl.store(places, (2 * activate(tl.load(places, i < width, 0.0) * (2 / cap), "sigmoid") - 1) * cap, i < width)


def rotate_and_store(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    rotary: Rotary | None,
    layer: KVLayer,
    rows: AttentionMetadata,
) -> None:
    count, query_heads, key_dim = query.shape
    heads = layer.keys.shape[1]
    group, value_dim = query_heads // heads, 1 if value is None else value.shape[2]
    angles, turned = (rotary.table, rotary.table.shape[1]) if rotary else (None, 0)
    cache = (*strided(layer.keys), *strided(layer.values), *strided(rows.block_table))
    key_sizes = (key_dim, turned // 2, span(cdiv(key_dim, 2)))
    sizes = (group, span(group, 1), *key_sizes, value_dim, span(layer.values.shape[3]), layer.values.shape[3])
    at_once = min(8, cdiv(_ROTATED_HEADS * 128 // span(key_dim, 128), span(group, 1)))
    places = (rows.slots, rows.positions, rows.entries, count, at_once)
    sources = (*by_head(query, key, value), angles, *head_norms(rotary))
    _rotate_and_store[cdiv(count, at_once), heads](*sources, *cache, *places, *sizes)


@triton.jit
def _halves(DIM: tl.constexpr, PAIRS: tl.constexpr, SPAN: tl.constexpr) -> tuple[Value, Value]:
    """A head's places as two halves [1, SPAN] that begin with the pairs that turn. Spare lanes lie past its end."""
    HALF: tl.constexpr = (DIM + 1) // 2
    i = tl.arange(0, SPAN)[None, :]
    if DIM == 2 * PAIRS:  # the compiler reads in wide words only places that it sees to be adjacent
        low, high = i + i // HALF * DIM, HALF + i
    else:
        low, high = tl.where(i < PAIRS, i, PAIRS + i) + i // HALF * DIM, tl.where(i < PAIRS, PAIRS + i, HALF + i)
    return low, high


@triton.jit
def _rotated_halves(
    heads: Pointer, wanted: Value, table: Pointer, positions: Pointer, weight: Pointer, eps: Value,
    DIM: tl.constexpr, PAIRS: tl.constexpr, SPAN: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """Both halves of each of `heads` [n, 1], normed and rotated, in float32."""
    lows, highs = _halves(DIM, PAIRS, SPAN)
    low = tl.load(heads + lows, wanted & (lows < DIM), 0.0).to(tl.float32)
    high = tl.load(heads + highs, wanted & (highs < DIM), 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / DIM + eps)
        low = _scaled(low, scale, tl.load(weight + lows, lows < DIM, 0.0)).to(tl.float32)
        high = _scaled(high, scale, tl.load(weight + highs, highs < DIM, 0.0)).to(tl.float32)
    if table is not None:
        i = tl.arange(0, SPAN)[None, :]
        angles = table + tl.load(positions, wanted, 0) * (2 * PAIRS) + i
        cos, sin = tl.load(angles, i < PAIRS, 1.0), tl.load(angles + PAIRS, i < PAIRS, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    return low, high


@kernel("table_stride", "count", fused=False)
def _rotate_and_store(
    queries: Pointer, q_row: Value, q_head: Value,
    keys: Pointer, k_row: Value, k_head: Value,
    values: Pointer, v_row: Value, v_head: Value,
    angles: Pointer, q_norm: Pointer, q_eps: Value, k_norm: Pointer, k_eps: Value, v_norm: Pointer, v_eps: Value,
    key_pages: Pointer, key_stride: Value, value_pages: Pointer, value_stride: Value,
    table: Pointer, table_stride: Value, slots: Pointer, positions: Pointer, entries: Pointer, count: Value,
    ROWS: tl.constexpr, GROUP: tl.constexpr, GROUP_SPAN: tl.constexpr,
    KEY_DIM: tl.constexpr, PAIRS: tl.constexpr, HALF_SPAN: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUE_SPAN: tl.constexpr, PADDED_DIM: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    start_next(EARLY)
    await_inputs(EARLY)
    head = program(1)
    lows, highs = _halves(KEY_DIM, PAIRS, HALF_SPAN)
    if keys is not None:
        row, j = program(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, VALUE_SPAN)[None, :]
        live = row < count
        key = keys + row * k_row + head * k_head
        low, high = _rotated_halves(key, live, angles, positions + row, k_norm, k_eps, KEY_DIM, PAIRS, HALF_SPAN)
        entry = tl.load(entries + row, live, 0)
        page = tl.load(table + tl.load(slots + row, live, 0) * table_stride + entry // BLOCK)
        value = tl.load(values + row * v_row + head * v_head + j, live & (j < VALUE_DIM), 0.0).to(tl.float32)
        if v_norm is not None:
            scale = tl.rsqrt(tl.sum(value * value, 1)[:, None] / VALUE_DIM + v_eps)
            value = _scaled(value, scale, tl.load(v_norm + j, j < VALUE_DIM, 0.0)).to(tl.float32)

        # A weight of 0 does not silence a NaN value, so a bad value is carried by its key, whose score a mask can drop.
        finite = tl.abs(value) < INF
        low = tl.where(tl.min(finite.to(tl.int32), 1)[:, None] == 1, low, float("nan"))
        line = value_pages + page * value_stride + (head * BLOCK + entry % BLOCK) * PADDED_DIM
        tl.store(line + j, tl.where(finite, value, 0.0), live & (j < PADDED_DIM))
        column = key_pages + page * key_stride + head * KEY_DIM * BLOCK + entry % BLOCK
        tl.store(column + lows * BLOCK, low, live & (lows < KEY_DIM))
        tl.store(column + highs * BLOCK, high, live & (highs < KEY_DIM))

    if angles is not None:
        q = tl.arange(0, ROWS * GROUP_SPAN)[:, None]
        owner, in_group = program(0) * ROWS + q // GROUP_SPAN, q % GROUP_SPAN
        query = queries + owner * q_row + (head * GROUP + in_group) * q_head
        wanted = (owner < count) & (in_group < GROUP)
        turned = _rotated_halves(query, wanted, angles, positions + owner, q_norm, q_eps, KEY_DIM, PAIRS, HALF_SPAN)
        tl.debug_barrier()  # they are rotated in place
        tl.store(query + lows, turned[0], wanted & (lows < KEY_DIM))
        tl.store(query + highs, turned[1], wanted & (highs < KEY_DIM))
