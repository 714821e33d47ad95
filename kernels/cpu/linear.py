"""Matrix products on weights that are widened only in registers, packed so that they stream from memory in order."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.kernels.cpu import tile
from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.machine import LANES, TILE_ROWS, WIDE_TILE_ROWS
from forerun.kernels.cpu.native import Pointer, at, floats, halves, ints, kernel, unpack
from forerun.kernels.cpu.vector import full, load, store
from forerun.kernels.interface import Matrix, cdiv, strided

_FLOAT32, _BFLOAT16, _FLOAT16 = range(3)
KINDS = {torch.float32: _FLOAT32, torch.bfloat16: _BFLOAT16, torch.float16: _FLOAT16}
_PAIR = 2 * LANES  # outputs in a task
BAND = 16 * TILE_ROWS  # rows in a task: few enough to stay in cache while the weights stream past
_PREFETCH_BYTES = 2048
_PACKED_INPUTS = 256  # at a time, so that their part of a panel stays in cache


def packed_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
    return cdiv(outputs, _PAIR) * 2, inputs, LANES


def as_matrix(weight: Tensor, bias: Tensor | None, data: Tensor) -> Matrix:
    if bias is not None:
        bias = functional.pad(bias.float(), (0, len(data) * LANES - len(weight))).clone()
    return Matrix(data, bias, weight.shape[0], weight.shape[1])


def pack(weight: Tensor, data: Tensor) -> Job:
    """Copy `weight` into `data` in panels of 16 outputs. `data` must be zeros of `packed_shape`."""
    return Job(pack_task, cdiv(len(weight), LANES), (weight.contiguous(), KINDS[weight.dtype], *weight.shape, data))


@kernel
def _transpose(source: Pointer, target: Pointer, panel: int, outputs: int, inputs: int, paired: bool) -> None:
    source, target = at(source, panel * LANES * inputs), at(target, panel * LANES * inputs)
    for start in range(0, inputs, _PACKED_INPUTS):
        for row in range(min(LANES, outputs - panel * LANES)):
            lane = row % (LANES // 2) * 2 + row // (LANES // 2) if paired else row  # as the tile widens bfloat16
            for k in range(start, min(start + _PACKED_INPUTS, inputs)):
                target[k * LANES + lane] = source[row * inputs + k]


@kernel
def pack_task(arguments: Pointer, panel: int, scratch: Pointer) -> None:
    weight, kind, outputs, inputs, data = unpack(arguments, 5)
    if kind == _FLOAT32:
        _transpose(floats(weight), floats(data), panel, outputs, inputs, kind == _BFLOAT16)
    else:
        _transpose(halves(weight), halves(data), panel, outputs, inputs, kind == _BFLOAT16)


@kernel
def _step_bytes(kind: int) -> int:
    """The bytes that one input's weights take in a panel."""
    return LANES * (4 if kind == _FLOAT32 else 2)


def linear(x: Tensor, matrix: Matrix, out: Tensor) -> Job:
    tasks = cdiv(matrix.outputs, _PAIR) * cdiv(len(x), BAND)
    weights = (matrix.data, KINDS[matrix.data.dtype], matrix.bias, matrix.outputs, matrix.inputs)
    return Job(linear_task, tasks, (*strided(x), len(x), *weights, *strided(out)), (TILE_ROWS + 1) * _PAIR)


@kernel
def linear_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    x, x_stride, count, data, kind, bias, outputs, inputs, out, out_stride = unpack(arguments, 10)
    pairs = (outputs + _PAIR - 1) // _PAIR
    first_row = task // pairs * BAND
    count = min(BAND, count - first_row)
    step = _step_bytes(kind)
    panel_bytes = inputs * step
    zeros, edge = scratch, at(scratch, _PAIR)
    for i in range(0, _PAIR, LANES):
        store(zeros, i, _PAIR, full(0.0))

    tiles = (count + TILE_ROWS - 1) // TILE_ROWS
    # Few rows make too few independent sums to hide the latency of a multiply-add, so they take two panels at once.
    panels = 2 if (count + tiles - 1) // tiles <= WIDE_TILE_ROWS else 1
    for panel in range(task % pairs * 2, task % pairs * 2 + 2, panels):
        weights, column = data + panel * panel_bytes, panel * LANES
        start = at(floats(bias), column) if bias else zeros
        width = min(panels * LANES, outputs - column)
        for part in range(tiles):
            row = part * count // tiles
            rows = (part + 1) * count // tiles - row
            source = at(floats(x), (first_row + row) * x_stride)
            target = at(floats(out), (first_row + row) * out_stride + column)
            sums, stride = (target, out_stride) if width == panels * LANES else (edge, _PAIR)
            # Several tiles reread one panel from cache; each fetches its share of the next, so memory never idles.
            ahead = weights + (_PREFETCH_BYTES if tiles == 1 else panels * panel_bytes + part * panel_bytes // tiles)
            job = (rows, panels, source, x_stride, inputs, weights, step, panel_bytes, start, 0 * rows, sums, stride)
            one_page = (arguments, 1 + 0 * rows, 0 * rows, 0 * rows)  # numba would compile a tile again for literals
            job_ahead = job + (ahead, (64 + tiles - 1) // tiles, panel_bytes) + one_page  # noqa: RUF005 (for numba)
            if kind == _BFLOAT16:
                tile.tile_bfloat16(job_ahead)
            elif kind == _FLOAT16:
                tile.tile_float16(job_ahead)
            else:
                tile.tile_float32(job_ahead)
            if width < panels * LANES:
                for r in range(rows):
                    for i in range(0, width, LANES):
                        store(at(target, r * out_stride), i, width, load(at(sums, r * stride), i, width, 0.0))


def lookup(matrix: Matrix, ids: Tensor, out: Tensor) -> Job:
    arguments = (matrix.data, KINDS[matrix.data.dtype], matrix.inputs, ids, *strided(out))
    return Job(lookup_task, len(ids), arguments, LANES)


@kernel
def lookup_task(arguments: Pointer, row: int, scratch: Pointer) -> None:
    data, kind, inputs, ids, out, out_stride = unpack(arguments, 6)
    token = ints(ids)[row]
    step = _step_bytes(kind)
    for k in range(inputs):
        address = data + (token // LANES * inputs + k) * step
        if kind == _BFLOAT16:
            lanes = tile.read_bfloat16(address)
        elif kind == _FLOAT16:
            lanes = tile.read_float16(address)
        else:
            lanes = tile.read_float32(address)
        store(scratch, 0, LANES, lanes)
        floats(out)[row * out_stride + k] = scratch[token % LANES]
