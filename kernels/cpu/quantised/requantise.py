"""The task that rounds a packed matrix of floats to 4 bits, for a drafter.

Levels lie closer together near 0, where most weights are. Each block tries a few scales, and keeps the one with the
least squared error, in which each input counts by its importance. Both layouts have panels of 16 outputs, so a vector
holds one input's weights for a whole panel.
"""

from functools import reduce
from typing import Any

import torch
from llvmlite import ir

from forerun.kernels.cpu.quantised.emitter import F32, I16, I32, I64, Emitter, vector
from forerun.kernels.cpu.quantised.layout import PANEL, PLANE_BYTES, QUADS
from forerun.kernels.cpu.quantised.target import Target
from forerun.kernels.quantised import QUANT_BLOCK, Coding

# Step u, from -8 to 7, has the level u * (_LINEAR + _CURVED * |u|). They span less than 128, which suits AVX2.
_LINEAR, _CURVED = 5.0, 0.36
_LEVELS = tuple(round(step * (_LINEAR + _CURVED * abs(step))) for step in range(-8, 8))
_INVERSE = (0.190385, -0.00157189, 9.03191e-06)  # a fit: a level y is at step y * (a + b * |y| + c * y * y)
_PEAK_LEVELS = (-57.0, -61.0, -65.0, -70.0, 56.0)  # that are tried for a block's largest weight
_WHOLE = 1.5 * 2**23  # adding it rounds to an integer, which is left in the low bits
_FLOATS, _WORDS, _VECTOR_BYTES = vector(F32, PANEL), vector(I32, PANEL), 4 * PANEL

CODING = Coding(4, False, _LEVELS, 0, QUANT_BLOCK, torch.bfloat16, None, False)
SCRATCH = (QUANT_BLOCK + 3 + len(_PEAK_LEVELS)) * PANEL


def _widened(e: Emitter, target: Target, address: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.float32:
        return e.read(address, F32, PANEL)
    stored = e.read(address, I16, PANEL)
    if dtype == torch.float16:
        return target.from_halves(e, stored)
    in_order = e.pick(stored, [*range(0, PANEL, 2), *range(1, PANEL, 2)])  # word i holds outputs i and i + 8
    return e.recast(e.by(e.shl, e.zext(in_order, _WORDS), 16), F32)


def _size(e: Emitter, values: Any) -> Any:
    return e.recast(e.by(e.and_, e.recast(values, I32), 0x7FFFFFFF), F32)


def _all(value: float) -> Any:
    return ir.Constant(_FLOATS, [value] * PANEL)


def _nearest_step(e: Emitter, target: Target, levels: Any) -> Any:
    """Return the step that is nearest to each level, plus `_WHOLE`. NaN takes the first."""
    size = _size(e, levels)
    factor = reduce(lambda total, term: target.fma(e, total, size, term), map(_all, reversed(_INVERSE)))
    step = e.fmul(levels, factor)
    step = e.select(e.fcmp_ordered(">", step, _all(-8.0)), step, _all(-8.0))
    return e.by(e.fadd, e.select(e.fcmp_ordered("<", step, _all(7.0)), step, _all(7.0)), _WHOLE)


def _requantise(e: Emitter, target: Target, dtype: torch.dtype) -> None:
    """A task is a panel."""
    source, importance, blocks, codes, scales = e.arguments(5)
    slots = [e.offset(e.scratch, index, _VECTOR_BYTES) for index in range(SCRATCH // PANEL)]
    weights, best, tried = slots[:QUANT_BLOCK], slots[QUANT_BLOCK:][:3], slots[QUANT_BLOCK + 3 :]
    with e.loop(blocks) as block:
        number, peak = e.offset(block, e.task, blocks), _all(0.0)
        for k, slot in enumerate(weights):
            address = e.offset(source, e.offset(I64(k), number, QUANT_BLOCK), PANEL * dtype.itemsize)
            e.write(slot, weight := _widened(e, target, address, dtype))
            peak = e.select(e.fcmp_ordered(">", _size(e, weight), _size(e, peak)), weight, peak)
        for slot, level in zip(tried, _PEAK_LEVELS, strict=True):
            e.write(slot, e.fdiv(_all(level), peak))
        for slot in best:  # its gain, its factor from weights to levels, and its scale
            e.write(slot, _all(0.0))

        with e.loop(I64(len(tried))) as trial:
            factor, cross, square = e.read(e.offset(tried[0], trial, _VECTOR_BYTES), F32, PANEL), _all(0.0), _all(0.0)
            for k, slot in enumerate(weights):
                weight = e.read(slot, F32, PANEL)
                step = e.by(e.fsub, _nearest_step(e, target, e.fmul(weight, factor)), _WHOLE)
                level = e.fmul(step, target.fma(e, _size(e, step), _all(_CURVED), _all(_LINEAR)))
                counted = e.fmul(
                    level, e.spread(e.offset(importance, e.offset(I64(k), block, QUANT_BLOCK), 4), F32, PANEL)
                )
                cross, square = target.fma(e, counted, weight, cross), target.fma(e, counted, level, square)
            gain = e.fmul(cross, scale := e.fdiv(cross, square))  # what the best scale takes off the squared error
            better = e.fcmp_ordered(">", gain, e.read(best[0], F32, PANEL))
            for slot, value in zip(best, (gain, factor, scale), strict=True):
                e.write(slot, e.select(better, value, e.read(slot, F32, PANEL)))

        factor, scale = (e.read(slot, F32, PANEL) for slot in best[1:])
        rounded = e.trunc(e.by(e.lshr, e.by(e.add, e.recast(scale, I32), 0x8000), 16), vector(I16, PANEL))
        e.write(e.offset(scales, number, 2 * PANEL), rounded)
        for plane in range(CODING.bits):
            fields = []
            for k in (4 * quad + byte for quad in (plane, plane + QUADS // 2) for byte in range(4)):
                step = _nearest_step(e, target, e.fmul(e.read(weights[k], F32, PANEL), factor))
                code = e.by(e.and_, e.by(e.add, e.recast(step, I32), 8), 15)
                fields.append(e.by(e.shl, code, 8 * (k % 4) + 4 * (k >= QUANT_BLOCK // 2)))
            e.write(e.offset(codes, e.offset(I64(plane), number, CODING.bits), PLANE_BYTES), reduce(e.or_, fields))


def build(target: Target, dtype: torch.dtype) -> ir.Module:
    module = ir.Module()
    module.triple = target.triple
    _requantise(emitter := Emitter(module, "requantise"), target, dtype)
    emitter.ret_void()
    return module
