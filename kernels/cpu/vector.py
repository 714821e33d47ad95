"""A numba type of 16 float32 lanes, with arithmetic whose every rounding is fixed. Scalars fill every lane."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from forerun.kernels.cpu.machine import HAS_FMA, LANES
from forerun.kernels.cpu.native import F32, I32, I64, Pointer, call, kernel
from forerun.kernels.noise import MIX_LAST_SHIFT, MIX_ROUNDS

Vector: TypeAlias = Any
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
INF = math.inf
_LN2_HIGH = 355 / 512  # few enough bits that a whole multiple of it is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


class _VectorType(types.Type):
    """numba's type for a vector of 16 float32 lanes."""

    def __init__(self) -> None:
        super().__init__("forerun.Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Tells numba to hold that type as an LLVM vector."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR = _VectorType()


def constant(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def spread(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, I32(0)), blank, constant(WORDS, 0))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if HAS_FMA:
        return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, [a, b, c])
    return builder.fadd(builder.fmul(a, b), c)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == VECTOR else spread(builder, context.cast(builder, value, kind, types.float32))


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [_as_vector(context, builder, *pair) for pair in zip(values, signature.args, strict=True)]
        return emit(builder, *vectors)

    return lower


def _define(symbol: Any, emit: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda a, b: VECTOR if VECTOR in (a, b) else None)
    for kinds in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(symbol, *kinds)(_lanewise(emit))


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)


def _emit_larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


@intrinsic
def full(_: Any, value: Any) -> Any:
    return VECTOR(value), _lanewise(lambda _, lanes: lanes)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded as the register tile rounds it."""
    return VECTOR(a, b, c), _lanewise(emit_fma)


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """The larger of each pair; `a` where either is NaN."""
    return VECTOR(a, b), _lanewise(_emit_larger)


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return VECTOR(a, b, then, otherwise), _lanewise(emit)


def _fold(combine: Callable[..., Any]) -> Callable[[Vector], Any]:
    def emit(_: Any, builder: Any, __: Any, a: Any) -> Any:
        lanes, width = a[0], LANES
        while width := width // 2:
            partners = ir.Constant(WORDS, [lane ^ width for lane in range(LANES)])
            lanes = combine(builder, lanes, builder.shuffle_vector(lanes, lanes, partners))
        return builder.extract_element(lanes, I32(0))

    return intrinsic(lambda _, lanes: (types.float32(VECTOR), emit))


lane_sum, lane_max = _fold(ir.IRBuilder.fadd), _fold(_emit_larger)


def _place(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), FLOATS.as_pointer())


@intrinsic
def load(_: Any, pointer: Any, index: Any, end: Any, fill: Any) -> Any:
    """pointer[index : index + 16], with `fill` in the lanes at or past `end`, which are not read."""

    def emit(_: Any, builder: Any, __: Any, a: Any) -> Any:
        pointer, index, end, fill = a
        result, spill = cgutils.alloca_once(builder, FLOATS), cgutils.alloca_once(builder, FLOATS)
        count = builder.sub(end, index)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(_place(builder, pointer, index), align=4), result)
            with part:
                builder.store(spread(builder, fill), spill)
                cgutils.raw_memcpy(builder, spill, _place(builder, pointer, index), count, 4)
                builder.store(builder.load(spill), result)
        return builder.load(result)

    return VECTOR(pointer, types.int64, types.int64, types.float32), emit


@intrinsic
def store(_: Any, pointer: Any, index: Any, end: Any, lanes: Any) -> Any:
    """pointer[index : index + 16] = lanes, leaving alone what lies at or past `end`."""

    def emit(context: Any, builder: Any, _: Any, a: Any) -> Any:
        pointer, index, end, lanes = a
        spill, count = cgutils.alloca_once(builder, FLOATS), builder.sub(end, index)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(lanes, _place(builder, pointer, index), align=4)
            with part:
                builder.store(lanes, spill)
                cgutils.raw_memcpy(builder, _place(builder, pointer, index), spill, count, 4)
        return context.get_dummy_value()

    return types.none(pointer, types.int64, types.int64, VECTOR), emit


def _emit_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    result = constant(FLOATS, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = emit_fma(builder, result, x, constant(FLOATS, coefficient))
    return result


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """e ** x to about one rounding, for x up to 88. It is 0 below -80, which keeps out slow subnormals."""

    def emit(builder: Any, x: Any) -> Any:
        # Adding 1.5 * 2 ** 23 rounds to an integer and leaves it in the low bits, here with the exponent's bias.
        shifter = constant(FLOATS, 1.5 * 2**23 + 127)
        shifted = emit_fma(builder, x, constant(FLOATS, 1 / math.log(2)), shifter)
        power = builder.fsub(shifted, shifter)
        rest = emit_fma(builder, power, constant(FLOATS, -_LN2_HIGH), x)
        rest = emit_fma(builder, power, constant(FLOATS, -_LN2_LOW), rest)
        series = _emit_polynomial(builder, rest, [1 / math.factorial(n) for n in range(8)])
        scale = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), constant(WORDS, 23)), FLOATS)
        tiny = builder.fcmp_ordered("<", x, constant(FLOATS, -80.0))
        return builder.select(tiny, constant(FLOATS, 0.0), builder.fmul(series, scale))

    return VECTOR(x), _lanewise(emit)


@intrinsic
def log(_: Any, x: Any) -> Any:
    """The natural logarithm of positive, normal numbers."""

    def emit(builder: Any, x: Any) -> Any:
        # x = m * 2 ** power with m within a factor sqrt(2) of 1, and log(m) = 2 * atanh((m - 1) / (m + 1)).
        bits = builder.bitcast(x, WORDS)
        one, root_half = constant(FLOATS, 1.0), constant(WORDS, 0x3F3504F3)
        power = builder.ashr(builder.sub(bits, root_half), constant(WORDS, 23))
        m = builder.bitcast(builder.sub(bits, builder.shl(power, constant(WORDS, 23))), FLOATS)
        ratio = builder.fdiv(builder.fsub(m, one), builder.fadd(m, one))
        series = _emit_polynomial(builder, builder.fmul(ratio, ratio), [2 / n for n in range(1, 10, 2)])
        whole = builder.sitofp(power, FLOATS)
        return emit_fma(builder, whole, constant(FLOATS, math.log(2)), builder.fmul(ratio, series))

    return VECTOR(x), _lanewise(emit)


def _emit_mix(builder: Any, word: Any) -> Any:
    def same(value: int) -> Any:
        return constant(WORDS, value) if word.type == WORDS else I32(value)

    for shift, factor in MIX_ROUNDS:
        word = builder.mul(builder.xor(word, builder.lshr(word, same(shift))), same(factor))
    return builder.xor(word, builder.lshr(word, same(MIX_LAST_SHIFT)))


@intrinsic
def mix(_: Any, word: Any) -> Any:
    """Hash a word's low 32 bits, as `forerun.kernels.noise` does."""

    def emit(_: Any, builder: Any, __: Any, a: Any) -> Any:
        return builder.zext(_emit_mix(builder, builder.trunc(a[0], I32)), I64)

    return types.int64(types.int64), emit


@intrinsic
def hash_lanes(_: Any, first: Any, mask: Any) -> Any:
    """mix(mix(first + lane) ^ mask) >> 1 in each lane."""

    def emit(_: Any, builder: Any, __: Any, a: Any) -> Any:
        first, mask = (spread(builder, builder.trunc(word, I32)) for word in a)
        words = _emit_mix(builder, builder.add(first, ir.Constant(WORDS, list(range(LANES)))))
        words = _emit_mix(builder, builder.xor(words, mask))
        return builder.sitofp(builder.lshr(words, constant(WORDS, 1)), FLOATS)

    return VECTOR(types.int64, types.int64), emit


@kernel
def largest(x: Pointer, start: int, end: int) -> Any:
    """The largest of x[start:end], ignoring NaN."""
    best = full(-INF)
    for i in range(start, end, LANES):
        best = larger(best, load(x, i, end, -INF))
    return lane_max(best)


@kernel
def exponentiate(x: Pointer, start: int, end: int, peak: Any, out: Pointer) -> Any:
    """out[start:end] = exp(x[start:end] - peak), and its sum, in an order fixed by `start` and `end` alone."""
    total = full(0.0)
    for i in range(start, end, LANES):
        weights = exp(load(x, i, end, -INF) - peak)
        store(out, i, end, weights)
        total = total + weights
    return lane_sum(total)
