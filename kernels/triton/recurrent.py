"""Gated DeltaNet and short convolutions. One compiled loop serves a prompt's rows, nodes and replays, so bits agree.

A program keeps some columns of one head's state in registers, and walks one path. A tree's leaves are walked side by
side, each from the folded state; a row on several paths is written several times, with the same bits.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.interface import AttentionMetadata, cdiv, strided
from forerun.kernels.recurrent import L2_EPS, Convolution, DeltaRule, StateLayer
from forerun.kernels.triton.common import Pointer, Value, kernel, program, span
from forerun.kernels.triton.layout import COLUMNS, COUNT, ENTRY, FIRST, ROW, SIZE, SLOT

_STATE_COLUMNS = 32  # in one program
_CHANNELS = 1024  # in one program of a convolution or a copy
_VARYING = ("ring_rows", "no_slot", "slots", "entries")
_L2_EPS = tl.constexpr(L2_EPS)


def _sources(x: Tensor, layer: StateLayer) -> tuple[Any, ...]:
    return *strided(x), layer.ring, layer.ring.shape[1], layer.ring.stride(1), len(layer.folded)


def _masks(rows: AttentionMetadata) -> tuple[Tensor, int]:
    """Without trees, a stand-in of the same type, so that every pass runs the same compiled kernel."""
    return (
        (rows.tree, rows.tree.shape[1])
        if rows.branching and rows.tree.numel()
        else (rows.seen.view(rows.tree.dtype), 0)
    )


@triton.jit
def _silu(x: Value) -> Value:
    return x * tl.sigmoid(x)


@triton.jit
def _softplus(x: Value) -> Value:
    small = tl.exp(tl.minimum(x, 20.0))
    kept = (1 + small) - 1  # the ratio below makes up for what this sum rounds away
    return tl.where(x > 20, x, tl.where(kept == 0, small, tl.log(1 + small) * (small / tl.where(kept == 0, 1.0, kept))))


@triton.jit
def _read(x: Pointer, ring: Pointer, in_pass: Value, in_ring: Value, channels: Value, wanted: Value) -> Value:
    """Load channels of some entries' inputs, each from the pass or from the ring, or else zeros."""
    recent, earlier = tl.load(x + channels, in_pass & wanted, 0.0), tl.load(ring + channels, in_ring & wanted, 0.0)
    return tl.where(in_pass, recent, earlier).to(tl.float32)


def gated_delta(
    x: Tensor, gates: Tensor, rule: DeltaRule, layer: StateLayer, rows: AttentionMetadata, out: Tensor
) -> None:
    tree, width = _masks(rows)
    states = (*strided(layer.states), layer.states.stride(1), *strided(layer.folded), layer.unfolded)
    paths = (rows.segments, rows.slots, rows.entries, rows.seen, rows.ends, tree, width)
    arguments = (*_sources(x, layer), *states, *paths, rule.taps, rule.rates, rule.dt_bias, *strided(out))
    columns, length = min(span(rule.value_dim), _STATE_COLUMNS), len(rule.taps)
    sizes = (rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim, length)
    spans = (span(rule.key_dim), columns, span(length, 2))
    grid = (len(rows.segments), rule.value_heads * cdiv(rule.value_dim, columns))
    # A tree's leaves read the state that folding writes, so they wait for a launch of their own.
    _walk[(*grid, 1)](*arguments, 0, *sizes, *spans)
    if width:
        _walk[(*grid, min(width, len(x)))](*arguments, 1, *sizes, *spans)
    _gate[len(x), rule.value_heads](
        *strided(out), *strided(gates), rows.slots, len(layer.folded), rule.norm, rule.eps, rule.value_dim,
        span(rule.value_dim),
    )  # fmt: skip


@kernel(*_VARYING, "folded", "unfolded", "segments", "seens", "ends", "tree", "width", "leaves", fused=False)
def _walk(
    x: Pointer, x_stride: Value, ring: Pointer, ring_rows: Value, ring_stride: Value, no_slot: Value,
    states: Pointer, state_stride: Value, head_stride: Value, folded: Pointer, folded_stride: Value, unfolded: Value,
    segments: Pointer, slots: Pointer, entries: Pointer, seens: Pointer, ends: Pointer, tree: Pointer, width: Value,
    taps: Pointer, rates: Pointer, dt_bias: Pointer, out: Pointer, out_stride: Value, leaves: Value,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LENGTH: tl.constexpr,
    KEY_SPAN: tl.constexpr, SPAN: tl.constexpr, LENGTH_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Fold, and walk a segment's committed rows and any chain; or else walk to one of its tree's `leaves`."""
    segment = segments + program(0) * COLUMNS
    begin, size, slot = tl.load(segment + ROW), tl.load(segment + SIZE), tl.load(segment + SLOT)
    start, count, first = tl.load(segment + ENTRY), tl.load(segment + COUNT), tl.load(segment + FIRST)
    if tl.load(slots + begin, size > 0, no_slot) == no_slot:
        return
    base = tl.load(entries + begin)
    end = begin + tl.minimum(size, tl.load(ends + begin) - base)
    reached = tl.where(start == first, first, tl.load(folded + slot * folded_stride))
    folds_to = tl.where(count > 0, start + tl.maximum(count - unfolded, 0), reached)
    row, seen = end - 1, tl.load(seens + end - 1)
    stop = seen
    if leaves != 0:
        row, reached = begin + count + program(2), folds_to
        stop = tl.load(entries + row, row < end, -1) + 1
        is_leaf = stop > seen
        for later in range(row + 1, end):
            is_leaf = is_leaf & (tl.load(tree + later * width + stop - 1 - seen, stop > seen, 0) == 0)
        if not is_leaf:
            return

    PARTS: tl.constexpr = (VALUE_DIM + SPAN - 1) // SPAN
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head = program(1) // PARTS
    dims, columns = tl.arange(0, KEY_SPAN), program(1) % PARTS * SPAN + tl.arange(0, SPAN)
    has_dim, has_column = dims[None, :] < KEY_DIM, columns[None, :] < VALUE_DIM
    queries = head // (HEADS // KEY_HEADS) * KEY_DIM + dims[None, :]
    keys, values = queries + KEY_HEADS * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns[None, :]
    ages = tl.arange(0, LENGTH_SPAN)
    has_tap, weights = ages[:, None] < LENGTH, taps + (LENGTH - 1 - ages[:, None]) * CHANNELS
    query_taps = tl.load(weights + queries, has_tap & has_dim, 0.0)
    key_taps = tl.load(weights + keys, has_tap & has_dim, 0.0)
    value_taps = tl.load(weights + values, has_tap & has_column, 0.0)
    rate, bias = tl.load(rates + head), tl.load(dt_bias + head)
    stored = states + slot * state_stride + head * head_stride + columns[:, None] * KEY_DIM + dims[None, :]
    inside = (columns[:, None] < VALUE_DIM) & has_dim
    state = tl.where(reached == first, 0.0, tl.load(stored, inside, 0.0))  # transposed, so sums run along its rows
    ring += slot * ring_rows * ring_stride
    x += (begin - base) * x_stride
    window = reached - 1 - ages  # the last entries on the path, newest first
    for entry in range(reached, stop):
        if (entry < seen) | (tl.load(tree + row * width + entry - seen, entry >= seen, 0) != 0):
            older = tl.sum(tl.where(ages[:, None] == ages[None, :] + 1, window[None, :], 0), 1)
            window = tl.where(ages == 0, entry, older)
            past = window[:, None]
            in_pass, in_ring = has_tap & (past >= base), has_tap & (past < base) & (past >= first)
            recent, earlier = x + past * x_stride, ring + tl.maximum(past, 0) % ring_rows * ring_stride
            q = _silu(tl.sum(_read(recent, earlier, in_pass, in_ring, queries, has_dim) * query_taps, 0))
            k = _silu(tl.sum(_read(recent, earlier, in_pass, in_ring, keys, has_dim) * key_taps, 0))
            v = _silu(tl.sum(_read(recent, earlier, in_pass, in_ring, values, has_column) * value_taps, 0))
            q *= tl.rsqrt((tl.sum(q * q, 0) + _L2_EPS) * KEY_DIM)
            k *= tl.rsqrt(tl.sum(k * k, 0) + _L2_EPS)
            own, kept = x + entry * x_stride, ring + entry % ring_rows * ring_stride
            b = _read(own, kept, entry >= base, entry < base, CHANNELS + head, head >= 0)
            a = _read(own, kept, entry >= base, entry < base, CHANNELS + HEADS + head, head >= 0)
            state *= tl.exp(rate * _softplus(a + bias))
            state += (tl.sigmoid(b) * (v - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]
            result = tl.sum(state * q[None, :], 1)
            if entry >= base:
                tl.store(
                    out + (begin + entry - base) * out_stride + head * VALUE_DIM + columns, result, columns < VALUE_DIM
                )
            if entry + 1 == folds_to:
                tl.store(stored, state, inside)


@kernel("slots", "no_slot", fused=False)
def _gate(
    out: Pointer, out_stride: Value, gates: Pointer, gate_stride: Value, slots: Pointer, no_slot: Value,
    norm: Pointer, eps: Value, DIM: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, i = program(0), tl.arange(0, SPAN)
    place, live = out + row * out_stride + program(1) * DIM + i, i < tl.where(tl.load(slots + row) == no_slot, 0, DIM)
    result = tl.load(place, live, 0.0).to(tl.float32)
    gate = tl.load(gates + row * gate_stride + program(1) * DIM + i, live, 0.0).to(tl.float32)
    normed = result * tl.rsqrt(tl.sum(result * result, 0) / DIM + eps) * tl.load(norm + i, i < DIM, 0.0)
    tl.store(place, normed * _silu(gate), i < DIM)


def short_convolution(
    x: Tensor, gates: Tensor, convolution: Convolution, layer: StateLayer, rows: AttentionMetadata, out: Tensor
) -> None:
    length, channels = convolution.taps.shape
    paths = (rows.slots, rows.entries, rows.first, rows.seen, *_masks(rows))
    rest = (convolution.taps, convolution.bias, *strided(gates), *strided(out))
    sizes = (length, channels, min(span(channels), _CHANNELS), span(rows.tree.shape[1]))
    _convolve[len(x), cdiv(channels, _CHANNELS)](*_sources(x, layer), *paths, *rest, *sizes)


@kernel(*_VARYING, "firsts", "seens", "tree", "width", fused=False)
def _convolve(
    x: Pointer, x_stride: Value, ring: Pointer, ring_rows: Value, ring_stride: Value, no_slot: Value,
    slots: Pointer, entries: Pointer, firsts: Pointer, seens: Pointer, tree: Pointer, width: Value,
    taps: Pointer, bias: Pointer, gates: Pointer, gate_stride: Value, out: Pointer, out_stride: Value,
    LENGTH: tl.constexpr, CHANNELS: tl.constexpr, SPAN: tl.constexpr, WIDTH_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, i = program(0), program(1) * SPAN + tl.arange(0, SPAN)
    slot, own, seen = tl.load(slots + row), tl.load(entries + row), tl.load(seens + row)
    live, first = i < tl.where(slot == no_slot, 0, CHANNELS), tl.load(firsts + row)
    nodes = tl.arange(0, WIDTH_SPAN)
    on_path = tl.load(tree + row * width + nodes, nodes < width, 0) != 0
    total, entry = tl.zeros([SPAN], tl.float32), own
    if bias is not None:
        total = tl.load(bias + i, live, 0.0)
    for age in tl.static_range(LENGTH):
        other = row + entry - own
        if entry >= first:
            inputs = ring + (slot * ring_rows + entry % ring_rows) * ring_stride
            if tl.load(slots + other, other >= 0, -1) == slot:
                inputs = x + other * x_stride
            left, right = tl.load(inputs + i, live, 0.0), tl.load(inputs + CHANNELS + i, live, 0.0)
            weights = tl.load(taps + (LENGTH - 1 - age) * CHANNELS + i, live, 0.0)
            total += left.to(tl.float32) * right.to(tl.float32) * weights
        entry = tl.max(tl.where(on_path & (seen + nodes < entry), seen + nodes, tl.minimum(entry, seen) - 1), 0)
    gate = tl.load(gates + row * gate_stride + i, live, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + i, total * gate, i < CHANNELS)


def store_inputs(x: Tensor, layer: StateLayer, rows: AttentionMetadata) -> None:
    paths = (rows.segments, rows.slots, rows.entries, rows.ends)
    grid = (len(rows.segments), cdiv(x.shape[1], _CHANNELS))
    _store_inputs[grid](*_sources(x, layer), *strided(layer.folded), layer.unfolded, *paths, x.shape[1], _CHANNELS)


@kernel(*_VARYING, "folded", "unfolded", "segments", "ends")
def _store_inputs(
    x: Pointer, x_stride: Value, ring: Pointer, ring_rows: Value, ring_stride: Value, no_slot: Value,
    folded: Pointer, folded_stride: Value, unfolded: Value,
    segments: Pointer, slots: Pointer, entries: Pointer, ends: Pointer, channels: Value, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    segment, i = segments + program(0) * COLUMNS, program(1) * SPAN + tl.arange(0, SPAN)
    begin, size, count = tl.load(segment + ROW), tl.load(segment + SIZE), tl.load(segment + COUNT)
    slot = tl.load(slots + begin, size > 0, no_slot)
    if slot == no_slot:
        return
    base = tl.load(entries + begin)
    live = tl.minimum(size, tl.load(ends + begin) - base)
    for index in range(tl.maximum(live - ring_rows, 0), live):
        inputs = tl.load(x + (begin + index) * x_stride + i, i < channels)
        tl.store(ring + (slot * ring_rows + (base + index) % ring_rows) * ring_stride + i, inputs, i < channels)
    tl.store(folded + slot * folded_stride, base + tl.maximum(count - unfolded, 0), (count > 0) & (program(1) == 0))


def copy_accepted_inputs(ring: Tensor, segments: Tensor, path: Tensor, lengths: Tensor) -> None:
    grid = (len(path), cdiv(ring.shape[2], _CHANNELS))
    _copy_accepted_inputs[grid](ring, *ring.shape[1:], segments, *strided(path), lengths, _CHANNELS)


@kernel("ring_rows", "path_stride")
def _copy_accepted_inputs(
    ring: Pointer, ring_rows: Value, channels: Value,
    segments: Pointer, path: Pointer, path_stride: Value, lengths: Pointer, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    request, i = program(0), program(1) * SPAN + tl.arange(0, SPAN)
    segment = segments + request * COLUMNS
    own = ring + tl.load(segment + SLOT) * ring_rows * channels + i
    base = tl.load(segment + ENTRY) + tl.load(segment + COUNT)
    for depth in range(tl.load(lengths + request)):
        node = tl.load(path + request * path_stride + depth)
        if node != depth:
            moved = tl.load(own + (base + node) % ring_rows * channels, i < channels)
            tl.store(own + (base + depth) % ring_rows * channels, moved, i < channels)
