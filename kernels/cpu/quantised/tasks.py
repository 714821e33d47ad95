"""The code of the four tasks for one coding: packing, looking up, rounding activations and multiplying.

Activations are rounded to 8 bits for each row and block. Their products with a block's weights are summed exactly, as
integers, and those sums are scaled and added in the order of the blocks. So no row depends on another, by one bit.

Rounded rows go in *bands*, each as [blocks, rows] *records*. A record is a block's 32 bytes, their scale, and for each
group of weights in the block a multiple of the inputs' sum, which accounts for the weights' zero or minimum.
"""

import itertools
from functools import partial
from typing import Any

from llvmlite import ir

from forerun.kernels.cpu.quantised.emitter import F32, I8, I32, I64, Emitter, vector
from forerun.kernels.cpu.quantised.layout import FP8_SHORTFALL, PANEL, PLANE_BYTES, QUADS, Groups, Layout
from forerun.kernels.cpu.quantised.products import LARGEST_ACTIVATION, DotProduct, choose
from forerun.kernels.quantised import QUANT_BLOCK, Coding

ROUNDED_BLOCKS = 8  # in a task
_PREFETCH_BYTES = 6144
_FP8_INPUTS = 8  # whose widened weights stay in registers
_LEAST_PEAK = 0x0D800000  # the bits of 2 ** -100, whose reciprocal cannot overflow


def _halves(coding: Coding) -> int:
    """The groups in a block."""
    return 2 if coding.group < QUANT_BLOCK else 1


def record_bytes(coding: Coding) -> int:
    return 4 * QUANT_BLOCK if coding.fp8 else QUANT_BLOCK + 4 + 4 * _halves(coding)


def pack(e: Emitter, layout: Layout) -> None:
    """A task is a panel."""
    codes, outputs, blocks, data = e.arguments(4)
    first = e.by(e.mul, e.task, PANEL)
    with e.loop(e.least(I64(PANEL), e.sub(outputs, first))) as lane, e.loop(blocks) as block:
        source = e.offset(codes, e.offset(block, e.add(first, lane), blocks), QUANT_BLOCK)
        layout.write_block(e, source, e.offset(data, e.offset(block, e.task, blocks), layout.block_bytes), lane)


def lookup(e: Emitter, layout: Layout) -> None:
    """A task is a row."""
    data, blocks, *tables, ids, out, out_stride = e.arguments(9)
    token = e.read(e.offset(ids, e.task, 8), I64)
    panel, lane = e.by(e.udiv, token, PANEL), e.by(e.urem, token, PANEL)
    scales, *mins = Groups.of(e, layout, panel, e.by(e.mul, blocks, QUANT_BLOCK), tables)
    with e.loop(blocks) as block:
        codes = e.offset(data, e.offset(block, panel, blocks), layout.block_bytes)
        target = e.offset(e.offset(out, e.mul(e.task, out_stride), 4), block, 4 * QUANT_BLOCK)
        for k in range(0, QUANT_BLOCK, count := 1 if layout.coding.fp8 else 4):
            if layout.coding.fp8:
                levels = e.by(e.fmul, layout.read_fp8(e, codes, lane, 1, k), FP8_SHORTFALL)
            else:
                widen = e.sitofp if layout.largest is None else e.uitofp
                levels = e.by(e.fsub, widen(layout.read_quad(e, codes, lane, 1, k // 4), vector(F32, 4)), layout.zero)
            scale, *minimum = (e.pick(one.read(block, k // 16, lane, 1), [0] * count) for one in (scales, *mins))
            weights = e.fmul(levels, scale)
            e.write(e.offset(target, 4 * k), e.fadd(weights, *minimum) if minimum else weights)


def _band(e: Emitter, layout: Layout, index: Any, records: Any, count: Any, height: Any, blocks: Any) -> list[Any]:
    """A band's first row, its number of rows, and its records."""
    first = e.mul(index, height)
    start = e.offset(records, e.mul(first, blocks), record_bytes(layout.coding))
    return [first, e.least(height, e.sub(count, first)), start]


def _write_record(e: Emitter, layout: Layout, values: Any, record: Any) -> None:
    # The largest size is found among the bits, where NaN is above every number, so a NaN reaches the outputs.
    sizes = e.by(e.and_, e.recast(values, I32), 0x7FFFFFFF)
    peak = e.intrinsic(f"llvm.vector.reduce.smax.v{QUANT_BLOCK}i32", I32, sizes)
    peak = e.bitcast(e.intrinsic("llvm.smax.i32", I32, peak, I32(_LEAST_PEAK)), F32)
    scale = e.by(e.fdiv, peak, LARGEST_ACTIVATION)
    scaled = e.fmul(values, e.repeat(e.fdiv(F32(LARGEST_ACTIVATION), peak), QUANT_BLOCK))
    # Adding 1.5 * 2 ** 23 rounds to the nearest integer, and leaves it in the low bits.
    whole = e.by(e.sub, e.recast(e.by(e.fadd, scaled, 1.5 * 2**23), I32), 0x4B400000)
    e.write(record, e.trunc(whole, vector(I8, QUANT_BLOCK)))
    e.write(e.offset(record, QUANT_BLOCK), scale)
    size = QUANT_BLOCK // _halves(layout.coding)
    for half in range(_halves(layout.coding)):
        part = e.pick(whole, range(half * size, (half + 1) * size))
        total = e.intrinsic(f"llvm.vector.reduce.add.v{size}i32", I32, part)
        total = total if layout.coding.mins else e.by(e.mul, total, -layout.zero)
        e.write(e.offset(record, QUANT_BLOCK + 4 + 4 * half), e.fmul(e.sitofp(total, F32), scale))


def round_rows(e: Emitter, layout: Layout) -> None:
    """A task is a few blocks of a band, so that threads seldom write to one cache line. FP8's inputs stay floats."""
    x, x_stride, order, *banding = e.arguments(7)
    blocks = banding[-1]
    spans = e.by(e.udiv, e.offset(blocks, ROUNDED_BLOCKS - 1), ROUNDED_BLOCKS)
    first, rows, records = _band(e, layout, e.udiv(e.task, spans), *banding)
    start = e.by(e.mul, e.urem(e.task, spans), ROUNDED_BLOCKS)
    with e.loop(rows) as row, e.loop(e.least(e.offset(start, ROUNDED_BLOCKS), blocks), start) as block:
        source = e.offset(x, e.mul(e.add(first, row), x_stride), 4)
        with e.if_then(ordered := e.icmp_signed("!=", order, I64(0))), e.loop(I64(QUANT_BLOCK)) as k:
            place = e.read(e.offset(order, e.offset(k, block, QUANT_BLOCK), 8), I64)
            e.write(e.offset(e.scratch, k, 4), e.read(e.offset(source, place, 4), F32))
        values = e.read(e.select(ordered, e.scratch, e.offset(source, block, 4 * QUANT_BLOCK)), F32, QUANT_BLOCK)
        record = e.offset(records, e.offset(row, block, rows), record_bytes(layout.coding))
        if layout.coding.fp8:
            e.write(record, values)
        else:
            _write_record(e, layout, values, record)


def _add_integers(
    e: Emitter, layout: Layout, dot: DotProduct, codes: Any, groups: Any, records: Any, sums: list[Any]
) -> None:
    """Add one block's products for a tile's rows, which share the unpacking, to their `sums`, as in the scratch."""
    target, width, halves = layout.target, layout.target.width, _halves(layout.coding)
    lanes, size, rows = range(0, PANEL, width), record_bytes(layout.coding), len(sums) * width // PANEL
    for half in range(halves):
        totals = dict.fromkeys(itertools.product(range(rows), lanes))
        for first in range(half * QUADS // halves, (half + 1) * QUADS // halves, dot.step):
            quads = range(first, first + dot.step)
            weights = {
                at: [dot.prepare(e, layout.read_quad(e, codes, I64(at), width, q)) for q in quads] for at in lanes
            }
            for row in range(rows):
                inputs = [e.recast(e.spread(e.offset(records, row * size + 4 * q), I32, width), I8) for q in quads]
                for lane in lanes:
                    totals[row, lane] = target.in_order(e, dot.add(e, totals[row, lane], weights[lane], inputs))
        for lane in lanes:
            scale, *minimum = (read(half, I64(lane), width) for read in groups)
            if minimum and layout.zero:
                minimum = [e.fsub(*minimum, e.by(e.fmul, scale, layout.zero))]
            for row in range(rows):
                step, summed = (
                    e.spread(e.offset(records, row * size + QUANT_BLOCK + at), F32, width) for at in (0, 4 + 4 * half)
                )
                exact = e.sitofp(dot.finish(e, totals[row, lane]), scale.type)
                index = (row * PANEL + lane) // width
                product = target.fma(e, exact, step, summed) if layout.zero and not minimum else e.fmul(exact, step)
                total = target.fma(e, product, scale, sums[index])
                sums[index] = target.fma(e, summed, minimum[0], total) if minimum else total


def _add_floats(e: Emitter, layout: Layout, codes: Any, groups: Any, records: Any, rows: Any) -> None:
    """`_add_integers` for FP8. A few inputs' weights are widened once for all rows."""
    target, width = layout.target, layout.target.width
    for lane, start in itertools.product(range(0, PANEL, width), range(0, QUANT_BLOCK, _FP8_INPUTS)):
        scale = e.by(e.fmul, groups[0](0, I64(lane), width), FP8_SHORTFALL)
        weights = {k: layout.read_fp8(e, codes, I64(lane), width, k) for k in range(start, start + _FP8_INPUTS)}
        with e.loop(rows) as row:
            record, part = e.offset(records, row, record_bytes(layout.coding)), None
            for k, weight in weights.items():
                value = e.spread(e.offset(record, 4 * k), F32, width)
                part = e.fmul(value, weight) if part is None else target.fma(e, value, weight, part)
            place = e.offset(e.offset(e.scratch, 4 * lane), row, 4 * PANEL)
            e.write(place, target.fma(e, part, scale, e.read(place, F32, width)))


def _add_panel(
    e: Emitter, layout: Layout, data: Any, groups: list[Groups], records: Any, rows: Any, blocks: Any
) -> None:
    """Add a panel's products to a band's sums. Each tile of rows runs through all the blocks in a loop of its own."""
    size, width = record_bytes(layout.coding), layout.target.width
    stride = e.by(e.mul, rows, size)

    def reach(block: Any, own: Any) -> tuple[Any, Any, Any]:
        """Return a block's codes, the readers of its groups, and its records. A later block is sent for."""
        codes = e.offset(data, block, layout.block_bytes)
        for plane in range(layout.coding.bits):
            e.prefetch(e.offset(codes, _PREFETCH_BYTES + plane * PLANE_BYTES))
        for one in groups:
            one.prefetch(block, _PREFETCH_BYTES // layout.block_bytes)
        return codes, [partial(one.read, block) for one in groups], e.offset(own, block, stride)

    if layout.coding.fp8:
        with e.loop(blocks) as block:
            _add_floats(e, layout, *reach(block, records), rows)
        return
    dot = choose(layout.target, layout.largest, QUADS // _halves(layout.coding))
    with e.loop(tiles := e.by(e.udiv, e.offset(rows, dot.rows - 1), dot.rows)) as tile:
        first, end = (e.udiv(e.mul(one, rows), tiles) for one in (tile, e.offset(tile, 1)))
        own, stored = e.offset(records, first, size), e.offset(e.scratch, first, 4 * PANEL)
        for count in e.cases(e.sub(end, first), range(1, dot.rows + 1)):
            places = [e.offset(stored, at, 4) for at in range(0, count * PANEL, width)]
            sums = [e.read(place, F32, width) for place in places]
            with e.loop(blocks, carried=sums) as block:
                _add_integers(e, layout, dot, *reach(block, own), sums)
            for place, total in zip(places, sums, strict=True):
                e.write(place, total)


def multiply(e: Emitter, layout: Layout) -> None:
    """A task is a panel and a band. Its sums are kept in the scratch, as [rows, 16]."""
    data, *tables, bias, outputs, out, out_stride, all_records, count, height, blocks = e.arguments(13)
    panels = e.by(e.udiv, e.offset(outputs, PANEL - 1), PANEL)
    panel = e.urem(e.task, panels)
    first, rows, records = _band(e, layout, e.udiv(e.task, panels), all_records, count, height, blocks)
    groups = Groups.of(e, layout, panel, e.by(e.mul, blocks, QUANT_BLOCK), tables)
    e.write(e.scratch, ir.Constant(vector(F32, PANEL), None))
    biases = e.select(e.icmp_signed("!=", bias, I64(0)), e.offset(bias, panel, 4 * PANEL), e.scratch)
    biases = e.read(biases, F32, PANEL)
    with e.loop(rows) as row:
        e.write(e.offset(e.scratch, row, 4 * PANEL), biases)

    _add_panel(e, layout, e.offset(data, e.mul(panel, blocks), layout.block_bytes), groups, records, rows, blocks)

    width = e.offset(outputs, panel, -PANEL)
    with e.loop(rows) as row:
        sums = e.offset(e.scratch, row, 4 * PANEL)
        line = e.offset(e.offset(out, e.mul(e.add(first, row), out_stride), 4), panel, 4 * PANEL)
        with e.if_else(e.icmp_signed(">=", width, I64(PANEL)), likely=True) as (whole, part):
            with whole:
                e.write(line, e.read(sums, F32, PANEL))
            with part, e.loop(width) as lane:
                e.write(e.offset(line, lane, 4), e.read(e.offset(sums, lane, 4), F32))


def build(layout: Layout) -> ir.Module:
    module = ir.Module()
    module.triple = layout.target.triple
    for task in (pack, lookup, round_rows, multiply):
        task(emitter := Emitter(module, task.__name__), layout)
        emitter.ret_void()
    return module
