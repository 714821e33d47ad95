"""The register tile under every matrix product: a few rows against panels of 16 outputs.

Each output is one chain of multiply-adds in input order, whatever the tile's shape. That is why a row's result does not
depend, by one bit, on the rows that are computed beside it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from forerun.kernels.cpu.machine import HAS_AVX512, HAS_HALF, LANES, TILE_ROWS, WIDE_TILE_ROWS
from forerun.kernels.cpu.native import I32, I64, Pointer, emit_prefetch, kernel
from forerun.kernels.cpu.vector import FLOATS, VECTOR, WORDS, constant, emit_fma, spread

_PAIRS = ir.VectorType(I32, LANES // 2)
_CACHE_LINE = 64
PAGES_AHEAD = 4


def _read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=2)


def _widen_float32(builder: Any, address: Any) -> Any:
    return _read(builder, address, FLOATS)


def _widen_bfloat16(builder: Any, address: Any) -> Any:
    """Word i holds outputs i and i + 8, so a shift and a mask widen all 16 without moving any across lanes."""
    pairs = _read(builder, address, _PAIRS)
    low, high = builder.shl(pairs, constant(_PAIRS, 16)), builder.and_(pairs, constant(_PAIRS, -0x10000))
    return builder.bitcast(builder.shuffle_vector(low, high, ir.Constant(WORDS, list(range(LANES)))), FLOATS)


def _widen_float16(builder: Any, address: Any) -> Any:
    if HAS_HALF:
        return builder.fpext(_read(builder, address, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Sign extension and a mask put the sign, exponent and fraction in place; the product corrects the exponent's bias.
    bits = builder.sext(_read(builder, address, ir.VectorType(ir.IntType(16), LANES)), WORDS)
    bits = builder.and_(builder.shl(bits, constant(WORDS, 13)), constant(WORDS, 0x8FFFFFFF - 2**32))
    return builder.fmul(builder.bitcast(bits, FLOATS), constant(FLOATS, 2.0**112))


def _in_order(builder: Any, value: Any) -> Any:
    """Make LLVM finish `value` before it starts any later load. No instruction is emitted.

    For AVX-512, LLVM otherwise loads all of an unrolled loop's inputs first, and spills the sums to make room for them.
    """
    if not HAS_AVX512:
        return value
    return builder.asm(ir.FunctionType(FLOATS, [FLOATS]), "", "=v,0,~{memory}", [value], side_effect=True)


def _emit_tile(builder: Any, widen: Callable[..., Any], size: int, rows: int, panels: int, a: list[Any]) -> None:
    x, x_stride, depth, weights, step, gap, start, start_stride, out, out_stride, *rest = a
    ahead, ahead_step, ahead_gap, table, pages, page_bytes, last_page = rest

    def offset(base: Any, index: Any, stride: Any) -> Any:
        return builder.add(base, builder.mul(index, stride))

    def cell(pointer: Any, stride: Any, row: int, panel: int) -> Any:
        return builder.bitcast(
            builder.gep(pointer, [offset(I64(panel * LANES), I64(row), stride)]), FLOATS.as_pointer()
        )

    sums = {(row, panel): cgutils.alloca_once(builder, FLOATS) for row in range(rows) for panel in range(panels)}
    for place, total in sums.items():
        builder.store(builder.load(cell(start, start_stride, *place), align=4), total)

    def accumulate(x: Any, weights: Any, k: Any) -> None:
        wide = [widen(builder, offset(offset(weights, I64(panel), gap), k, step)) for panel in range(panels)]
        for row in range(rows):
            value = spread(builder, builder.load(builder.gep(x, [offset(k, I64(row), x_stride)])))
            for panel in range(panels):
                total = sums[row, panel]
                builder.store(emit_fma(builder, value, wide[panel], builder.load(total)), total)
        for total in sums.values():
            builder.store(_in_order(builder, builder.load(total)), total)

    per_line = _CACHE_LINE // (LANES * size)
    lines = builder.sdiv(depth, I64(per_line))
    with cgutils.for_range(builder, pages) as page:
        later = builder.add(page.index, I64(PAGES_AHEAD))
        later = builder.select(builder.icmp_signed("<", later, last_page), later, last_page)
        own, fetched = (
            offset(base, builder.load(builder.gep(table, [index])), page_bytes)
            for base, index in ((weights, page.index), (ahead, later))
        )
        inputs = builder.gep(x, [builder.mul(page.index, depth)])
        with cgutils.for_range(builder, lines) as loop:
            for panel in range(panels):
                emit_prefetch(builder, offset(offset(fetched, I64(panel), ahead_gap), loop.index, ahead_step))
            for k in range(per_line):
                accumulate(inputs, own, offset(I64(k), loop.index, I64(per_line)))
        if per_line > 1:
            with cgutils.for_range(builder, depth, start=builder.mul(lines, I64(per_line))) as loop:
                accumulate(inputs, own, loop.index)
    for place, total in sums.items():
        builder.store(builder.load(total), cell(out, out_stride, *place), align=4)


def _tile_for(widen: Callable[..., Any], size: int) -> Callable[..., None]:
    shapes = [(rows, 1) for rows in range(1, TILE_ROWS + 1)] + [(rows, 2) for rows in range(1, WIDE_TILE_ROWS + 1)]

    def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        rows, panels, *rest = cgutils.unpack_tuple(builder, packed[0])
        done = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.add(rows, rows), panels), done)
        for shape in shapes:
            block = builder.append_basic_block()
            switch.add_case(I64(2 * shape[0] + shape[1]), block)
            builder.position_at_end(block)
            _emit_tile(builder, widen, size, *shape, rest)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    inline = intrinsic(lambda _, arguments: (types.none(arguments), emit))

    @kernel
    def tile(job: Pointer) -> None:
        inline(job)

    return tile


# Each takes one tuple, and computes out[r, :] = start[r, :] + sum over k < depth of x[r, k] * weights[k, :]:
#   rows, panels          the tile's shape
#   x, x_stride, depth    float32 inputs
#   weights, step, gap    an address, then the bytes from one k to the next and from one panel to the next
#   start, start_stride   the sums' first terms
#   out, out_stride
#   ahead, ahead_step     an address to prefetch, and how far it moves for each cache line of a panel
#   ahead_gap             and from one panel to the next
#   table, pages          the sum goes on through so many pages of `depth` inputs each
#   page_bytes            `weights` moves by this times a page's entry of `table`, and `ahead` by a later page's entry
#   last_page             the last entry that may be read
tile_float32 = _tile_for(_widen_float32, 4)
tile_bfloat16 = _tile_for(_widen_bfloat16, 2)
tile_float16 = _tile_for(_widen_float16, 2)


def _reader_for(widen: Callable[..., Any]) -> Callable[[int], Any]:
    return intrinsic(lambda _, address: (VECTOR(types.int64), lambda _, builder, __, a: widen(builder, a[0])))


# The 16 weights at an address, as a vector.
read_float32, read_bfloat16, read_float16 = map(_reader_for, (_widen_float32, _widen_bfloat16, _widen_float16))


@intrinsic
def write_float16(_: Any, address: Any, lanes: Any) -> Any:
    """Store a vector as float16, with numbers that are too large as the largest. Only if HAS_HALF."""

    def emit(context: Any, builder: Any, _: Any, a: Any) -> Any:
        lanes, kind = a[1], ir.VectorType(ir.HalfType(), LANES)
        for order, bound in ((">", constant(FLOATS, 65504.0)), ("<", constant(FLOATS, -65504.0))):
            lanes = builder.select(builder.fcmp_ordered(order, lanes, bound), bound, lanes)
        if HAS_HALF:
            builder.store(builder.fptrunc(lanes, kind), builder.inttoptr(a[0], kind.as_pointer()), align=2)
        return context.get_dummy_value()

    return types.none(types.int64, VECTOR), emit
