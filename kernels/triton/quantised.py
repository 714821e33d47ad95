"""Products with a quantised matrix, and its rows. As in `linear`, no sum is ever split between programs.

The weights are the left operand, which is the one that Hopper's tensor cores can take from registers. Every tile has
at least 64 outputs, so that a GPU uses one kind of tensor-core instruction for all of them.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.interface import QuantisedMatrix, cdiv, strided
from forerun.kernels.triton import packing
from forerun.kernels.triton.common import Pointer, Value, await_inputs, kernel, on_hopper, program, span, start_next
from forerun.kernels.triton.linear import Tile
from forerun.kernels.triton.widening import CHUNK, arguments, widen

_BAND = tl.constexpr(8)  # tiles of rows that go through the weights together, and so share them in the L2 cache
_LOOKUP_CHUNKS = 8


@cache
def _capability(_device: int) -> int:
    return triton.runtime.driver.active.get_current_target().arch


def is_hopper() -> bool:
    """Unlike `on_hopper`, this leaves out later GPUs, as some have little shared memory."""
    return on_hopper() and _capability(triton.runtime.driver.active.get_current_device()) == 90


def choose_tile(rows: int, outputs: int, bits: int, itemsize: int, processors: int, hopper: bool) -> Tile:
    """Few rows need many bytes on their way to each processor, and many rows should share the work of widening.

    A program that has a processor to itself fetches further ahead. Except on Hopper, it must keep within 99 KB.
    """
    if itemsize == 4:
        return Tile(16, 64, 128, 8, 2)
    if rows <= 32:
        alone = cdiv(outputs, 64) <= processors
        if alone and hopper:
            return Tile(span(rows), 64, 256, 4, 5)
        if rows > 16 and not (alone or hopper):  # in a tile of 64 outputs, two warps would widen each weight
            return Tile(32, 128, 128, 4, 3)
        return Tile(span(rows), 64, 128, 4, 4 + alone) if bits == 8 else Tile(span(rows), 64, 256, 4, 3 + alone)
    if rows <= 64 or 2 * cdiv(rows, 128) * cdiv(outputs, 128) < processors:
        return Tile(64, 64, 128, 4, 4)
    return Tile(128, 128, 128, 8, 4) if hopper else Tile(64, 128, 128, 8, 3)


def linear(x: Tensor, matrix: QuantisedMatrix, out: Tensor, gated: bool, processors: int) -> None:
    rows, width = out.shape
    if not rows:
        return
    if matrix.groups.order is not None:  # gathered in the kernel, the inputs could not be fetched ahead
        x = x.index_select(1, matrix.groups.order)
    tile = choose_tile(rows, matrix.outputs, matrix.coding.bits, x.itemsize, processors, is_hopper())
    _quantised_linear[(cdiv(rows, tile.rows) * cdiv(width, tile.outputs // (1 + gated)),)](
        *(*strided(x), matrix.bias, *strided(out), rows, width, *arguments(matrix)),
        *(gated, tile.rows, tile.outputs, tile.inputs // packing.CHUNK, tile.stages),
        num_warps=tile.warps,
    )


def lookup(matrix: QuantisedMatrix, ids: Tensor, out: Tensor) -> None:
    if len(ids):
        _quantised_lookup[len(ids), cdiv(matrix.inputs, _LOOKUP_CHUNKS * packing.CHUNK)](
            ids, matrix.groups.order, *strided(out), *arguments(matrix), _LOOKUP_CHUNKS
        )


@kernel("rows", fused=False)
def _quantised_linear(
    x: Pointer, x_stride: Value, bias: Pointer, out: Pointer, out_stride: Value, rows: Value, width: Value,
    codes: Pointer, scales: Pointer, mins: Pointer, supers: Pointer, inputs: Value, FORMAT: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, CHUNKS: tl.constexpr, STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """If GATED, a tile has 8 gates and then the 8 values that they let through, in turn, so one thread has both."""
    COLUMNS: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    per_band = _BAND * tl.cdiv(width, COLUMNS)
    band, in_band = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * _BAND, _BAND)
    top, left = (band * _BAND + in_band % height) * ROWS, in_band // height * COLUMNS
    row, o, i = top.to(tl.int64) + tl.arange(0, ROWS), tl.arange(0, OUTPUTS), tl.arange(0, CHUNKS * CHUNK)[None, :]
    if GATED:
        output = (tl.minimum(left + o // 16 * 8 + o % 8, width - 1) + o // 8 % 2 * width).to(tl.int64)
    else:
        output = tl.minimum(left + o, width - 1).to(tl.int64)
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    if bias is not None:
        sums += tl.load(bias + output).to(tl.float32)[:, None]
    x, chunks = x + row[:, None] * x_stride + i, tl.cdiv(inputs, CHUNK)
    await_inputs(EARLY)
    # Unless it sees that the loop has a turn, Hopper's assembler makes each product wait for the one before.
    for chunk in tl.range(0, tl.maximum(chunks, 1), CHUNKS, num_stages=STAGES):
        values = tl.load(x + chunk * CHUNK, (row < rows)[:, None] & (i < inputs - chunk * CHUNK), 0.0)
        weights = widen(codes, scales, mins, supers, output, chunk, chunks, CHUNKS, FORMAT, values.dtype)
        sums = tl.dot(weights, values.T, sums, input_precision="ieee")
    start_next(EARLY)
    if GATED:
        gate, up = sums.reshape(OUTPUTS // 16, 2, 8, ROWS).permute(0, 2, 3, 1).split()
        sums = (gate / (1 + tl.exp(-gate)) * up).reshape(COLUMNS, ROWS)
    column = left + tl.arange(0, COLUMNS)[:, None]
    tl.store(out + row[None, :] * out_stride + column, sums, (row < rows)[None, :] & (column < width))


@kernel("ids", fused=False)
def _quantised_lookup(
    ids: Pointer, order: Pointer, out: Pointer, out_stride: Value,
    codes: Pointer, scales: Pointer, mins: Pointer, supers: Pointer, inputs: Value, FORMAT: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = program(0), tl.program_id(1) * CHUNKS
    output = tl.load(ids + row + tl.arange(0, 1))
    weights = widen(codes, scales, mins, supers, output, chunk, tl.cdiv(inputs, CHUNK), CHUNKS, FORMAT, tl.float32)
    column = chunk * CHUNK + tl.arange(0, CHUNKS * CHUNK)[None, :]
    place = column if order is None else tl.load(order + column, column < inputs)
    tl.store(out + row * out_stride + place, weights, column < inputs)
