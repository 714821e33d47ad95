"""A mixture of experts: routing, products by expert, and the weighted sum.

A product is launched for the most tiles that its rows could need, and the programs that have none end at once. As in
`quantised`, the weights are the left operand, a tile has at least 64 outputs, and no sum is split between programs.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels import routing
from forerun.kernels.interface import Activation, ExpertMatrices, Matrix, QuantisedMatrix, Stack, cdiv, strided
from forerun.kernels.routing import Clamp, Router, Routes, most_tiles
from forerun.kernels.triton.common import INF, Pointer, Value, await_inputs, kernel, program, span, start_next
from forerun.kernels.triton.layers import activate
from forerun.kernels.triton.linear import Tile
from forerun.kernels.triton.widening import CHUNK, arguments, widen

_SIGMOID_EPS = tl.constexpr(routing.SIGMOID_EPS)
_PICKS = tl.constexpr(512)  # that are sorted at a time
_COLUMNS = 512  # of an element-wise program


def choose_height(routes: Routes, experts: int, itemsize: int) -> int:
    """The places in a tile, which suit the mean number of an expert's rows."""
    return 16 if itemsize == 4 or routes.places.numel() <= 16 * experts else 64


def choose_tile(height: int, bits: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(height, 64, 128, 8, 2)
    if height > 16:
        return Tile(height, 128, 128, 8, 3)
    return Tile(height, 64, 256, 4, 3) if bits < 8 else Tile(height, 64, 128, 4, 4)


def route(logits: Tensor, router: Router, seen: Tensor, routes: Routes, itemsize: int) -> None:
    count, (rows, top_k) = logits.shape[1], routes.experts.shape
    _pick_experts[(rows,)](
        *(*strided(logits), router.bias, router.scales, seen, routes.experts, routes.weights, routes.places),
        *(router.sigmoid, router.renormalise, count, span(count, 32), top_k, span(top_k, 2)),
        num_warps=1,
    )
    sizes = (rows * top_k, choose_height(routes, count, itemsize), top_k, span(count, 32))
    _group_picks[(count,)](routes.experts, routes.places, routes.rows, routes.tiles, *sizes)


@kernel("seen")
def _pick_experts(
    logits: Pointer, stride: Value, bias: Pointer, scales: Pointer, seen: Pointer,
    experts: Pointer, weights: Pointer, places: Pointer, SIGMOID: tl.constexpr, RENORMALISE: tl.constexpr,
    COUNT: tl.constexpr, SPAN: tl.constexpr, TOP_K: tl.constexpr, K_SPAN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    start_next(EARLY)
    await_inputs(EARLY)
    row, e, k = program(0), tl.arange(0, SPAN), tl.arange(0, K_SPAN)
    free = e < COUNT
    keys = tl.load(logits + row * stride + e, free, -INF)
    if SIGMOID:
        scores = activate(keys, "sigmoid")
        keys = scores
    else:
        scores = tl.exp(keys - tl.max(keys, 0))
        scores /= tl.sum(scores, 0)
    if bias is not None:
        keys = scores + tl.load(bias + e, free, 0.0)
    keys = tl.where(keys > -INF, keys, -INF)
    picked, shares, total = tl.zeros([K_SPAN], tl.int32), tl.zeros([K_SPAN], tl.float32), 0.0
    for turn in tl.static_range(TOP_K):
        best = tl.max(tl.where(free, keys, -INF), 0)
        expert = tl.min(tl.where(free & (keys == best), e, SPAN), 0)
        score = tl.sum(tl.where(e == expert, scores, 0.0), 0)
        picked, shares = tl.where(k == turn, expert, picked), tl.where(k == turn, score, shares)
        free &= e != expert
        total += score
    if RENORMALISE:
        shares /= total + _SIGMOID_EPS if SIGMOID else total
    if scales is not None:
        shares *= tl.load(scales + picked)
    tl.store(experts + row * TOP_K + k, tl.where(tl.load(seen + row) > 0, picked, -1), k < TOP_K)
    tl.store(weights + row * TOP_K + k, shares, k < TOP_K)
    tl.store(places + row * TOP_K + k, -1, k < TOP_K)


@kernel("picks", "height")
def _group_picks(
    experts: Pointer, places: Pointer, rows: Pointer, tiles: Pointer, picks: Value, height: Value,
    TOP_K: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A program places one expert's picks. Each counts those of all the experts, so that none waits for another."""
    start_next(EARLY)
    await_inputs(EARLY)
    own, e, i = tl.program_id(0), tl.arange(0, SPAN), tl.arange(0, _PICKS)
    sizes = tl.zeros([SPAN], tl.int32)
    for done in range(0, picks, _PICKS):
        picked = tl.load(experts + done + i, done + i < picks, -1).to(tl.int32)
        sizes += tl.histogram(tl.maximum(picked, 0), SPAN, picked >= 0)
    if own == 0:
        tl.store(tiles, tl.sum(tl.cdiv(sizes, height), 0))
    size, before = tl.sum(tl.where(e == own, sizes, 0), 0), tl.where(e < own, sizes, 0)
    if size > 0:
        start, first_tile = tl.sum(before, 0), tl.sum(tl.cdiv(before, height), 0)
        for part in range(tl.cdiv(size, height)):
            tile = tiles + 1 + 3 * (first_tile + part)
            tl.store(tile, own)
            tl.store(tile + 1, start + part * height)
            tl.store(tile + 2, tl.minimum(size - part * height, height))
        for done in range(0, picks, _PICKS):
            mine = (tl.load(experts + done + i, done + i < picks, -1) == own).to(tl.int32)
            place = start + tl.cumsum(mine, 0) - 1
            tl.store(places + done + i, place, mine > 0)
            tl.store(rows + place, (done + i) // TOP_K, mine > 0)
            start += tl.sum(mine, 0)


def joined(stack: Stack, experts: int) -> Stack:
    """Join a stack's matrices into one, whose `outputs` are still one expert's. The table has each expert's index."""
    members: list[Any] = list(stack.matrices.values())

    def join(parts: list[Any], *names: str) -> dict[str, Tensor]:
        held = (name for name in names if getattr(parts[0], name) is not None)
        return {name: torch.cat([getattr(one, name) for one in parts]) for name in held}

    fields: dict[str, Any] = join(members, "data", "bias")
    if isinstance(members[0], QuantisedMatrix):
        groups = [one.groups for one in members]
        tables = join(groups, "scales", "mins", "super_scales", "order")
        fields["groups"] = replace(groups[0], codes=fields["data"], **tables)
    whole = replace(members[0], **fields)
    index = {expert: place for place, expert in enumerate(stack.matrices)}
    table = torch.tensor([index.get(expert, -1) for expert in range(experts)], device=whole.data.device)
    return Stack(stack.start, dict.fromkeys(index, whole), None if len(index) == experts else table)


def expert_linear(
    x: Tensor, by_row: bool, matrices: ExpertMatrices, routes: Routes, gating: Activation | Clamp | None, out: Tensor
) -> None:
    """With `gating`, each stack must have all of the outputs."""
    height = choose_height(routes, matrices.count, x.itemsize)
    gate = ("clamp", *map(float, gating)) if isinstance(gating, Clamp) else (gating, 0.0, 0.0)
    for stack in matrices.stacks:
        matrix: Matrix = next(iter(stack.matrices.values()))
        if isinstance(matrix, QuantisedMatrix):
            bits, order, weights = matrix.coding.bits, matrix.groups.order, arguments(matrix)
        else:
            bits, order, weights = 16, None, (matrix.data, None, None, None, matrix.inputs, None)
        tile = choose_tile(height, bits, x.itemsize)
        _expert_linear[cdiv(matrix.outputs, tile.outputs), most_tiles(routes, matrices.count, height)](
            *(*strided(x), routes.rows if by_row else None, routes.tiles, stack.table, order, matrix.bias),
            *(*strided(out[:, stack.start :]), matrix.outputs // (2 if gating else 1), *weights, *gate),
            *(tile.rows, tile.outputs, tile.inputs // CHUNK.value, tile.stages),
            num_warps=tile.warps,
        )


@triton.jit
def _clamped(gate: Value, up: Value, limit: Value, alpha: Value) -> Value:
    gate = tl.where(gate > limit, limit, gate)  # unlike `minimum`, this keeps NaN
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate / (1 + tl.exp(-alpha * gate)) * (up + 1)


@kernel(fused=False)
def _expert_linear(
    x: Pointer, x_stride: Value, rows: Pointer, tiles: Pointer, table: Pointer, order: Pointer, bias: Pointer,
    out: Pointer, out_stride: Value, width: Value,
    codes: Pointer, scales: Pointer, mins: Pointer, supers: Pointer, inputs: Value, FORMAT: tl.constexpr,
    GATING: tl.constexpr, limit: Value, alpha: Value,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, CHUNKS: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Without `scales`, `codes` are plain weights. With GATING, a tile has 8 gates and then their 8 values, in turn."""
    COLUMNS: tl.constexpr = OUTPUTS if GATING is None else OUTPUTS // 2
    await_inputs(EARLY)
    if tl.program_id(1) >= tl.load(tiles):
        return
    tile = tiles + 1 + 3 * program(1)
    expert = tl.load(tile)
    if table is not None:
        expert = tl.load(table + expert)
        if expert < 0:
            return
    left, o, i = tl.program_id(0) * COLUMNS, tl.arange(0, OUTPUTS), tl.arange(0, CHUNKS * CHUNK)[None, :]
    place, live = tl.load(tile + 1) + tl.arange(0, ROWS), tl.arange(0, ROWS) < tl.load(tile + 2)
    if GATING is None:
        output = expert * width + tl.minimum(left + o, width - 1)
    else:
        output = (2 * expert + o // 8 % 2) * width + tl.minimum(left + o // 16 * 8 + o % 8, width - 1)
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    if bias is not None:
        sums += tl.load(bias + output).to(tl.float32)[:, None]
    row = place if rows is None else tl.load(rows + place, live, 0)
    x, chunks = x + row[:, None] * x_stride, tl.cdiv(inputs, CHUNK)
    # Unless it sees that the loop has a turn, Hopper's assembler makes each product wait for the one before.
    for chunk in tl.range(0, tl.maximum(chunks, 1), CHUNKS, num_stages=STAGES):
        column = chunk * CHUNK + i
        source = column if order is None else tl.load(order + expert * inputs + column, column < inputs, 0)
        values = tl.load(x + source, live[:, None] & (column < inputs), 0.0)
        if scales is None:
            weights = tl.load(codes + output[:, None] * inputs + column, column < inputs, 0.0)
        else:
            weights = widen(codes, scales, mins, supers, output, chunk, chunks, CHUNKS, FORMAT, values.dtype)
        sums = tl.dot(weights, values.T, sums, input_precision="ieee")
    start_next(EARLY)
    if GATING is not None:
        gate, up = sums.reshape(OUTPUTS // 16, 2, 8, ROWS).permute(0, 2, 3, 1).split()
        gated = _clamped(gate, up, limit, alpha) if GATING == "clamp" else activate(gate, GATING) * up
        sums = gated.reshape(COLUMNS, ROWS)
    own = left + tl.arange(0, COLUMNS)[:, None]
    tl.store(out + place[None, :] * out_stride + own, sums, live[None, :] & (own < width))


def clamped_swiglu(x: Tensor, clamp: Clamp, out: Tensor) -> None:
    width = out.shape[1]
    _clamped_swiglu[len(x), cdiv(width, _COLUMNS)](*strided(x), *strided(out), *map(float, clamp), width, _COLUMNS)


@kernel(fused=False)
def _clamped_swiglu(
    x: Pointer, x_stride: Value, out: Pointer, out_stride: Value, limit: Value, alpha: Value, width: Value,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, i = program(0), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    gate = tl.load(x + row * x_stride + i, i < width, 0.0).to(tl.float32)
    up = tl.load(x + row * x_stride + width + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + i, _clamped(gate, up, limit, alpha), i < width)


def combine_experts(results: Tensor, routes: Routes, shared: Tensor | None, gate: Tensor | None, out: Tensor) -> None:
    rows, width = out.shape
    _combine_experts[rows, cdiv(width, _COLUMNS)](
        *(*strided(results), routes.places, routes.weights, *strided(shared), *strided(gate), *strided(out)),
        *(width, routes.places.shape[1], _COLUMNS),
    )


@kernel(fused=False)
def _combine_experts(
    results: Pointer, stride: Value, places: Pointer, weights: Pointer, shared: Pointer, shared_stride: Value,
    gate: Pointer, gate_stride: Value, out: Pointer, out_stride: Value, width: Value,
    TOP_K: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    start_next(EARLY)
    await_inputs(EARLY)
    row, i = program(0), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total = tl.zeros([SPAN], tl.float32)
    for k in tl.static_range(TOP_K):
        place = tl.load(places + row * TOP_K + k)
        result = tl.load(results + place * stride + i, i < tl.where(place >= 0, width, 0), 0.0).to(tl.float32)
        total += tl.load(weights + row * TOP_K + k, place >= 0, 0.0) * result
    if shared is not None:
        opening = activate(tl.load(gate + row * gate_stride), "sigmoid")
        total += opening * tl.load(shared + row * shared_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + i, total, i < width)
