"""A mixture of experts: routing, products by expert, and the weighted sum.

A recorded job has a fixed number of tasks, but the work depends on the routes. So the work is counted in *units*, each
of which is one task of a dense product on one tile, and every task takes an equal share of the units that there are.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from numba import float32
from torch import Tensor

from forerun.kernels.cpu import linear, quantised
from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.layers import activate
from forerun.kernels.cpu.linear import linear_task
from forerun.kernels.cpu.machine import LANES
from forerun.kernels.cpu.native import Pointer, address_of, as_float, at, call_task, floats, ints, kernel, unpack
from forerun.kernels.cpu.vector import INF, exponentiate, fma, full, if_less, largest, load, store
from forerun.kernels.interface import ACTIVATIONS, ExpertMatrices, QuantisedMatrix, Stack, cdiv, strided
from forerun.kernels.quantised import QUANT_BLOCK
from forerun.kernels.routing import SIGMOID_EPS, Clamp, Router, Routes, most_tiles

_HEIGHT = min(96, linear.BAND)  # of a tile
_TASK_WEIGHTS = 1 << 16  # about so many to a task, as claiming one takes time
_FLOATS, _ROUND, _MULTIPLY = range(3)
_POINTERS = 7  # in an expert's row of a stack's table
_OWN_SCRATCH = 32  # floats that hold the arguments of a unit
_CACHE_LINE = 64
_SIGMOID = ACTIVATIONS.index("sigmoid")


@kernel
def _sigmoid(x: Any) -> Any:
    return activate(x, _SIGMOID)


def route(logits: Tensor, router: Router, seen: Tensor, routes: Routes) -> list[Job]:
    count, (rows, top_k) = logits.shape[1], routes.experts.shape
    scoring = (int(router.sigmoid), int(router.renormalise), router.bias, router.scales)
    return [
        Job(
            pick_task, rows, (*strided(logits), count, top_k, *scoring, seen, routes.experts, routes.weights), 2 * count
        ),
        Job(group_task, 1, (rows, count, top_k, routes.experts, routes.places, routes.rows, routes.tiles), 2 * count),
    ]


@kernel
def pick_task(arguments: Pointer, row: int, scratch: Pointer) -> None:
    table, stride, count, top_k, sigmoid, renormalise, bias, scales, seen, all_experts, all_weights = unpack(
        arguments, 11
    )
    logits, scores, keys = at(floats(table), row * stride), scratch, at(scratch, count)
    experts, weights = at(ints(all_experts), row * top_k), at(floats(all_weights), row * top_k)
    total = float32(1) if sigmoid else exponentiate(logits, 0, count, largest(logits, 0, count), scores)
    for i in range(0, count, LANES):
        key = load(logits, i, count, 0.0)
        score = _sigmoid(key) if sigmoid else load(scores, i, count, 0.0) / total
        key = score + load(floats(bias), i, count, 0.0) if bias else score if sigmoid else key
        store(scores, i, count, score)
        store(keys, i, count, if_less(-INF, key, key, -INF))
    total = float32(0)
    for k in range(top_k):
        best, expert = largest(keys, 0, count), 0
        while keys[expert] != best:
            expert += 1
        keys[expert] = math.nan  # which equals nothing, so it is not picked again
        experts[k], weights[k] = expert, scores[expert]
        total += scores[expert]
    for k in range(top_k):
        if renormalise:
            weights[k] /= total + float32(SIGMOID_EPS * sigmoid)
        if scales:
            weights[k] *= floats(scales)[experts[k]]
        if not ints(seen)[row]:
            experts[k] = -1


@kernel
def group_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """A counting sort, which also cuts each expert's places into tiles of even size."""
    row_count, count, top_k, experts, places, rows, tiles = unpack(arguments, 7)
    following = ints(address_of(scratch))
    for expert in range(count):
        following[expert] = 0
    for pick in range(row_count * top_k):
        if ints(experts)[pick] >= 0:
            following[ints(experts)[pick]] += 1
    start = made = 0
    for expert in range(count):
        size, following[expert] = following[expert], start
        for left in range((size + _HEIGHT - 1) // _HEIGHT, 0, -1):
            tile = at(ints(tiles), 1 + 3 * made)
            tile[0], tile[1], tile[2] = expert, start, size // left
            start, size, made = start + tile[2], size - tile[2], made + 1
    ints(tiles)[0] = made
    for pick in range(row_count * top_k):
        expert, place = ints(experts)[pick], -1
        if expert >= 0:
            place = following[expert]
            following[expert], ints(rows)[place] = place + 1, pick // top_k
        ints(places)[pick] = place


def with_table(stack: Stack, experts: int) -> Stack:
    """Give a stack the addresses of each expert's tensors, which are 0 for an expert that is not in it."""
    table = [[0] * _POINTERS] * experts
    for expert, matrix in stack.matrices.items():
        groups = (*quantised.tables(matrix), matrix.groups.order) if isinstance(matrix, QuantisedMatrix) else [None] * 5
        table[expert] = [0 if one is None else one.data_ptr() for one in (matrix.data, matrix.bias, *groups)]
    return replace(stack, table=torch.tensor(table, dtype=torch.int64, device="cpu"))


def expert_linear(
    x: Tensor, by_row: bool, matrices: ExpertMatrices, routes: Routes, out: Tensor, workspace: Callable[[int], Tensor]
) -> list[Job]:
    """`workspace(bytes)` takes the rounded rows, and before them any copy of `x` in the order of the places."""
    (rows, top_k), inputs = routes.places.shape, x.shape[1]
    firsts = [next(iter(stack.matrices.values())) for stack in matrices.stacks]
    row_bytes = max(quantised.row_bytes(one) if isinstance(one, QuantisedMatrix) else 0 for one in firsts)
    copy_bytes = cdiv(len(out) * inputs * 4 * by_row, _CACHE_LINE) * _CACHE_LINE
    space, jobs = workspace(copy_bytes + len(out) * row_bytes), []
    if by_row:
        jobs.append(Job(spread_task, rows, (*strided(x), inputs, top_k, routes.places, space)))
    source = (space, inputs) if by_row else strided(x)
    tiles = most_tiles(routes, matrices.count, _HEIGHT)
    for stack, first in zip(matrices.stacks, firsts, strict=True):
        if isinstance(first, QuantisedMatrix):  # a dense product's jobs tell what a tile's units are
            dense = quantised.linear(x[:1], first, out, lambda _: space)
            stages: list[tuple[int, Any]] = [(_ROUND, dense[0].function), (_MULTIPLY, dense[1].function)]
            weights = [inputs * _HEIGHT, inputs * first.outputs]
        else:
            dense = [linear.linear(x[:1], first, out)]
            stages, weights = [(_FLOATS, linear.KINDS[first.data.dtype])], [inputs * first.outputs]
        shared = (routes.tiles, stack.table, *source, first.outputs, inputs, *strided(out[:, stack.start :]))
        for job, stage, size in zip(dense, stages, weights, strict=True):
            tasks = tiles * min(job.tasks, cdiv(size, _TASK_WEIGHTS))
            arguments = (*shared, space[copy_bytes:], row_bytes, *stage, job.tasks, tasks)
            jobs.append(Job(tiles_task, tasks, arguments, _OWN_SCRATCH + job.scratch + _HEIGHT * LANES))
    return jobs


@kernel
def spread_task(arguments: Pointer, row: int, scratch: Pointer) -> None:
    x, x_stride, width, top_k, places, out = unpack(arguments, 6)
    for pick in range(row * top_k, (row + 1) * top_k):
        place = ints(places)[pick]
        if place >= 0:
            for i in range(0, width, LANES):
                store(at(floats(out), place * width), i, width, load(at(floats(x), row * x_stride), i, width, 0.0))


@kernel
def _put(words: Pointer, values: Any) -> None:
    for index in range(len(values)):
        words[index] = values[index]


@kernel
def tiles_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    """`code` is the kind of float, or the address of the quantised task. A tile has `each` units."""
    tiles, table, x, x_stride, outputs, inputs, out, out_stride = unpack(arguments, 8)
    all_records, row_bytes, stage, code, each, tasks = unpack(at(arguments, 8), 6)
    units, words, rest = ints(tiles)[0] * each, ints(address_of(scratch)), at(scratch, _OWN_SCRATCH)
    for unit in range(task * units // tasks, (task + 1) * units // tasks):
        expert, first, rows = unpack(at(ints(tiles), 1 + 3 * (unit // each)), 3)
        data, bias, scales, mins, super_scales, super_mins, order = unpack(at(ints(table), expert * _POINTERS), 7)
        if not data:
            continue
        source, target, records = (
            x + 4 * first * x_stride,
            out + 4 * first * out_stride,
            all_records + first * row_bytes,
        )
        if stage == _FLOATS:
            _put(words, (source, x_stride, rows, data, code, bias, outputs, inputs, target, out_stride))
            linear_task(words, unit % each, rest)
            continue
        band = (records, rows, rows, inputs // QUANT_BLOCK)
        if stage == _ROUND:
            _put(words, (source, x_stride, order) + band)  # noqa: RUF005 (for numba)
        else:
            _put(words, (data, scales, mins, super_scales, super_mins, bias, outputs, target, out_stride) + band)  # noqa: RUF005
        call_task(code, words, unit % each, rest)


def clamped_swiglu(x: Tensor, clamp: Clamp, out: Tensor) -> Job:
    return Job(clamped_swiglu_task, len(x), (*strided(x), *strided(out), out.shape[1], *map(float, clamp)))


@kernel
def clamped_swiglu_task(arguments: Pointer, row: int, scratch: Pointer) -> None:
    x, x_stride, out, out_stride, width = unpack(arguments, 5)
    gates, limit, alpha = at(floats(x), row * x_stride), as_float(arguments[5]), as_float(arguments[6])
    for i in range(0, width, LANES):
        gate, up = load(gates, i, width, 0.0), load(at(gates, width), i, width, 0.0)
        gate, up = if_less(limit, gate, limit, gate), if_less(limit, up, limit, if_less(up, -limit, -limit, up))
        store(at(floats(out), row * out_stride), i, width, gate * _sigmoid(alpha * gate) * (up + 1.0))


def combine_experts(results: Tensor, routes: Routes, shared: Tensor | None, gate: Tensor | None, out: Tensor) -> Job:
    picks = (routes.places.shape[1], routes.places, routes.weights)
    arguments = (*strided(results), *picks, *strided(shared), *strided(gate), *strided(out), out.shape[1])
    return Job(combine_task, len(out), arguments)


@kernel
def combine_task(arguments: Pointer, row: int, scratch: Pointer) -> None:
    results, stride, top_k, places, weights = unpack(arguments, 5)
    shared, shared_stride, gate, gate_stride, out, out_stride, width = unpack(at(arguments, 5), 7)
    opening = _sigmoid(full(floats(gate)[row * gate_stride])) if shared else full(0.0)
    for i in range(0, width, LANES):
        total = full(0.0)
        for pick in range(row * top_k, (row + 1) * top_k):
            place = ints(places)[pick]
            if place >= 0:
                total = fma(floats(weights)[pick], load(at(floats(results), place * stride), i, width, 0.0), total)
        if shared:
            total = fma(opening, load(at(floats(shared), row * shared_stride), i, width, 0.0), total)
        store(at(floats(out), row * out_stride), i, width, total)


TASKS = (pick_task, group_task, spread_task, tiles_task, clamped_swiglu_task, combine_task)


@kernel
def run_task(function: int, arguments: Pointer, task: int, scratch: Pointer) -> None:
    # In the order of TASKS.
    if function == 0:
        pick_task(arguments, task, scratch)
    elif function == 1:
        group_task(arguments, task, scratch)
    elif function == 2:
        spread_task(arguments, task, scratch)
    elif function == 3:
        tiles_task(arguments, task, scratch)
    elif function == 4:
        clamped_swiglu_task(arguments, task, scratch)
    elif function == 5:
        combine_task(arguments, task, scratch)
