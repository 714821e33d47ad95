"""Matrix products in which each output is one sum over the inputs, from the first to the last.

No sum is ever split between programs, so the tile, the number of rows and the number of outputs change no bit.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from forerun.kernels.interface import Matrix, cdiv, strided
from forerun.kernels.triton.common import Pointer, Value, await_inputs, kernel, span, start_next

_BAND = tl.constexpr(8)  # tiles of rows that go through the weights together, and so share them in the L2 cache


class Tile(NamedTuple):
    """What one program computes, and how."""

    rows: int
    outputs: int
    inputs: int  # in one turn of its loop
    warps: int
    stages: int


def choose_tile(rows: int, outputs: int, itemsize: int, processors: int) -> Tile:
    """Few rows need enough programs to keep every processor reading weights, and many rows need large tiles."""
    if itemsize == 4:
        return Tile(16 if rows <= 16 else 32, 64, 32, 4, 2)
    if rows <= 32:
        return Tile(span(rows), 32, 256, 4, 4) if outputs < 64 * processors else Tile(span(rows), 64, 128, 4, 4)
    return Tile(64, 64, 128, 4, 4) if rows <= 128 else Tile(128, 128, 64, 8, 4)


def linear(x: Tensor, matrix: Matrix, out: Tensor, gated: bool, processors: int) -> None:
    rows, width = out.shape
    tile = choose_tile(rows, matrix.outputs, x.itemsize, processors)
    if rows:
        _linear[(cdiv(rows, tile.rows) * cdiv(width, tile.outputs // (1 + gated)),)](
            *(*strided(x), matrix.data, matrix.bias, *strided(out), rows, width, matrix.inputs),
            *(matrix.inputs % tile.inputs == 0, gated, tile.rows, tile.outputs, tile.inputs),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


@kernel("rows", fused=False)
def _linear(
    x: Pointer, x_stride: Value, weight: Pointer, bias: Pointer, out: Pointer, out_stride: Value,
    rows: Value, width: Value, inputs: Value, EVEN: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """If GATED, half of a tile's outputs are gates, and the other half are the values that they let through."""
    COLUMNS: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    per_band = _BAND * tl.cdiv(width, COLUMNS)
    band, in_band = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * _BAND, _BAND)
    top, left = (band * _BAND + in_band % height) * ROWS, in_band // height * COLUMNS
    row, o, i = top.to(tl.int64) + tl.arange(0, ROWS), tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)[None, :]
    output = (tl.minimum(left + o % COLUMNS, width - 1) + o // COLUMNS * width).to(tl.int64)
    await_inputs(EARLY)
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    if bias is not None:
        sums += tl.load(bias + output).to(tl.float32)[None, :]
    x, weight = x + row[:, None] * x_stride + i, weight + output[:, None] * inputs + i
    # Unless it sees that the loop has a turn, Hopper's assembler makes each product wait for the one before.
    for done in range(0, tl.maximum(inputs, 1), INPUTS):
        if EVEN:
            a, b = tl.load(x + done, (row < rows)[:, None], 0.0), tl.load(weight + done)
        else:
            a = tl.load(x + done, (row < rows)[:, None] & (i < inputs - done), 0.0)
            b = tl.load(weight + done, i < inputs - done, 0.0)
        sums = tl.dot(a, b.T, sums, input_precision="ieee")
    start_next(EARLY)
    if GATED:
        gate, up = sums.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        sums = gate / (1 + tl.exp(-gate)) * up
    column = left + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + row[:, None] * out_stride + column, sums, (row < rows)[:, None] & (column < width))
