"""Turns the words that `packing` made into weights, in registers.

Between a load and the weights there are only constants, elementwise operations, joins and changes of shape. Triton can
then give each thread the very words that its tensor core needs. An index or a scalar argument on the way would send
every weight through shared memory, and so would a load of less than 16 bits.
"""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from forerun.kernels.interface import QuantisedMatrix
from forerun.kernels.quantised import SUPER_GROUP
from forerun.kernels.triton import packing
from forerun.kernels.triton.common import Pointer, Value

CHUNK = tl.constexpr(packing.CHUNK)
_SUPER_GROUP = tl.constexpr(SUPER_GROUP)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Format(NamedTuple):
    """What is compiled in, besides the types of the scales and minimums."""

    bits: int
    fp8: bool
    levels: int  # each level plus 128 in a byte, from the low end; or 0
    zero: int
    group: int


@cache
def _table(levels: tuple[int, ...] | None) -> int:
    return int.from_bytes(bytes(level + 128 for level in levels or ()), "little")


def arguments(matrix: QuantisedMatrix) -> tuple[Any, ...]:
    """A kernel's `codes`, `scales`, `mins`, `supers`, `inputs` and `FORMAT`."""
    coding, groups = matrix.coding, matrix.groups
    form = Format(coding.bits, coding.fp8, _table(coding.levels), coding.zero, groups.group)
    return matrix.data, groups.scales, groups.mins, groups.super_scales, matrix.inputs, form


@triton.jit
def _pick_bytes(low: Value, high: Value, places: Value) -> Value:
    """Four of the eight bytes of two words, as the low four nibbles of `places` name them. Each must be below 8."""
    if _INTERPRETED:
        both, picked = high.to(tl.uint64) << 32 | low.to(tl.uint64), tl.zeros_like(low)
        for i in tl.static_range(4):
            picked |= (both >> (places >> 4 * i & 7) * 8 & 255).to(tl.uint32) << 8 * i
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, places], tl.uint32, True, 1
        )
    return picked


@triton.jit
def _constant(like: Value, WORD: tl.constexpr) -> Value:
    return tl.full(like.shape, WORD & 0xFFFFFFFF, tl.uint32)


@triton.jit
def _insert(words: Value, MASK: tl.constexpr, others: Value) -> Value:
    """The bits of `words` under a mask, and elsewhere those of `others`. Left alone, the compiler takes two steps."""
    if _INTERPRETED:
        mixed = words & MASK | others & (MASK ^ 0xFFFFFFFF)
    else:
        operands = (words, _constant(words, MASK), others)
        mixed = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xE2;", "=r,r,r,r", operands, tl.uint32, True, 1)
    return mixed


@triton.jit
def _fma(a: Value, b: Value, c: Value) -> Value:
    """a * b + c, rounded once. Left to pair up 16-bit numbers itself, the compiler may swap them back and forth."""
    b, c = b.broadcast_to(a.shape), c.broadcast_to(a.shape)
    if _INTERPRETED:
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(a.dtype)
    elif a.dtype == tl.float32:
        result = tl.fma(a, b, c)
    else:
        CODE: tl.constexpr = (
            "fma.rn.f16x2 $0, $1, $2, $3;" if a.dtype == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
        )
        result = tl.inline_asm_elementwise(CODE, "=r,r,r,r", (a, b, c), a.dtype, True, 2)
    return result


@triton.jit
def _byte(words: Value, PLACE: tl.constexpr, ZERO: tl.constexpr) -> Value:
    """A byte less ZERO, in float32. Set under the exponent of 2 ** 23, an integer needs no slow conversion."""
    raised = _pick_bytes(_constant(words, 0x4B000000), words, _constant(words, 0x3004 + PLACE))
    return raised.to(tl.float32, bitcast=True) - (8388608.0 + ZERO)


@triton.jit
def _halves(words: Value, DTYPE: tl.constexpr) -> Value:
    """The two 16-bit numbers of each word, along a new axis."""
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@triton.jit
def _look_up(nibbles: Value, TABLE: tl.constexpr) -> Value:
    """The table's bytes for the low four nibbles of each word."""
    places = nibbles & 0x7777
    first = _pick_bytes(_constant(nibbles, TABLE), _constant(nibbles, TABLE >> 32), places)
    second = _pick_bytes(_constant(nibbles, TABLE >> 64), _constant(nibbles, TABLE >> 96), places)
    return _pick_bytes(first, second, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def _pair(first: Value, second: Value, PAIR: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> Value:
    """The levels, less the zero, of one of the four pairs that two words hold. `_levels` says how they hold them."""
    words = first if PAIR < 2 else second
    if FORMAT.fp8:  # as float16, which gives 1 / 256 of the value, since Ampere cannot convert FP8
        words = words if PAIR % 2 else words << 8
        levels = _halves(words & 0x80008000 | words >> 1 & 0x3F803F80, tl.float16).to(DTYPE)
    elif FORMAT.bits == 8:
        levels = tl.join(_byte(words, PAIR % 2, FORMAT.zero), _byte(words, PAIR % 2 + 2, FORMAT.zero))
    elif FORMAT.levels != 0:
        levels = tl.join(_byte(first, PAIR, 128 + FORMAT.zero), _byte(second, PAIR, 128 + FORMAT.zero))
    else:  # as in `_byte`, but for both at once, under the exponent of 128 in bfloat16 or of 1024 in float16
        BRAIN: tl.constexpr = tl.bfloat16 == DTYPE
        HIGH: tl.constexpr = FORMAT.bits - 4
        above = _constant(first, 0x43004300 if BRAIN else 0x64006400)
        if HIGH > 0:
            high = second << 4 - HIGH * PAIR if HIGH * PAIR < 4 else second >> HIGH * PAIR - 4
            above = _insert(high, ((1 << HIGH) - 1) * 0x00100010, above)
        raised = _halves(_insert(first >> 4 * PAIR, 0x000F000F, above), tl.bfloat16 if BRAIN else tl.float16)
        less = tl.full(raised.shape, (-128 if BRAIN else -1024) - FORMAT.zero, DTYPE)
        levels = _fma(raised.to(DTYPE), tl.full(raised.shape, 1, DTYPE), less)
    return levels


@triton.jit
def _words(rows: Pointer, chunk: Value, chunks: Value, CHUNKS: tl.constexpr, EACH: tl.constexpr) -> Value:
    """Load some chunks' words from rows that have EACH for a chunk. Past a row's end they are 0."""
    word = tl.arange(0, CHUNKS * EACH)[None, :]
    return tl.load(rows[:, None] + word + chunk * EACH, word < (chunks - chunk) * EACH, 0).to(tl.uint32)


@triton.jit
def _levels(
    codes: Pointer, output: Value, chunk: Value, chunks: Value,
    CHUNKS: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr,
) -> Value:  # fmt: skip
    """Two words hold four pairs: two in each, or their low and their high bits, or a level of every pair in each."""
    OUTPUTS: tl.constexpr = output.shape[0]
    rows = codes + output * (chunks * (4 * FORMAT.bits))
    if FORMAT.bits == 8:
        first, second = _words(rows, chunk, chunks, CHUNKS, 32).reshape(OUTPUTS, CHUNKS * 16, 2).split()
    else:
        first = _words(rows, chunk, chunks, CHUNKS, 16)
        second = first
    if FORMAT.bits == 5:
        second = _words((rows + chunks * 16).to(tl.pointer_type(tl.uint16)), chunk, chunks, CHUNKS, 8)
        second |= second << 8
        second = tl.join(second, second >> 4).reshape(first.shape)
    if FORMAT.bits == 6:
        second = _words(rows + chunks * 16, chunk, chunks, CHUNKS, 8)
        second = tl.join(second, second >> 8).reshape(first.shape)
    if FORMAT.levels != 0:
        first, second = _look_up(first, FORMAT.levels), _look_up(first >> 16, FORMAT.levels)
    even = tl.join(_pair(first, second, 0, FORMAT, DTYPE), _pair(first, second, 2, FORMAT, DTYPE))
    odd = tl.join(_pair(first, second, 1, FORMAT, DTYPE), _pair(first, second, 3, FORMAT, DTYPE))
    levels = tl.join(even, odd).reshape(OUTPUTS, CHUNKS, 4, 2, 2, 2, 4)  # with the axes that `packing` lists
    return levels.permute(0, 1, 4, 6, 3, 2, 5)


@triton.jit
def _wide_groups(
    table: Pointer, output: Value, chunk: Value, chunks: Value, CHUNKS: tl.constexpr, GROUP: tl.constexpr
) -> Value:
    """Load the word that each chunk shares with the others of its group."""
    SPAN: tl.constexpr = GROUP // CHUNK
    own = chunk + tl.arange(0, CHUNKS)[None, :]
    words = table.to(tl.pointer_type(tl.int32)) + output[:, None] * tl.cdiv(chunks, SPAN) + own // SPAN
    return tl.load(words, own < chunks, 0).to(tl.uint32, bitcast=True)


@triton.jit
def _groups(
    table: Pointer, output: Value, chunk: Value, chunks: Value, CHUNKS: tl.constexpr, GROUP: tl.constexpr
) -> Value:
    """The scales or the minimums in float32, as [outputs, chunks, groups in a chunk]."""
    DTYPE: tl.constexpr = table.dtype.element_ty
    COUNT: tl.constexpr = (CHUNK + GROUP - 1) // GROUP
    if GROUP > CHUNK:
        words = _wide_groups(table, output, chunk, chunks, CHUNKS, GROUP)
    else:
        EACH: tl.constexpr = COUNT * DTYPE.primitive_bitwidth // 32
        words = _words(table.to(tl.pointer_type(tl.int32)) + output * (chunks * EACH), chunk, chunks, CHUNKS, EACH)
    if tl.int8 == DTYPE:
        words ^= 0x80808080
        even, odd = (
            tl.join(_byte(words, 0, 128), _byte(words, 2, 128)),
            tl.join(_byte(words, 1, 128), _byte(words, 3, 128)),
        )
        values = tl.join(even, odd)
    elif tl.uint8 == DTYPE:  # an exponent alone; the least is a subnormal number
        exponents = tl.join(tl.join(words << 23, words << 7), tl.join(words << 15, words >> 1)) & 0x7F800000
        values = tl.maximum(exponents, 0x00400000).to(tl.float32, bitcast=True)
    elif tl.float32 == DTYPE:
        values = words.to(DTYPE, bitcast=True)
    else:
        values = _halves(words, DTYPE).to(tl.float32)
    return values.reshape(output.shape[0], CHUNKS, COUNT)


@triton.jit
def widen(
    codes: Pointer, scales: Pointer, mins: Pointer, supers: Pointer, output: Value, chunk: Value, chunks: Value,
    CHUNKS: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr,
) -> Value:  # fmt: skip
    """The weights of the rows `output` in CHUNKS chunks from `chunk` on, as DTYPE.

    Integer codes of up to 6 bits are scaled in DTYPE itself, two to an instruction, so their scales and minimums are
    first rounded to it. The others are scaled in float32 and rounded once.
    """
    SUMS: tl.constexpr = DTYPE if FORMAT.bits < 8 and FORMAT.levels == 0 else tl.float32
    scale = _groups(scales, output, chunk, chunks, CHUNKS, FORMAT.group)
    if supers is not None:
        both = _halves(_wide_groups(supers, output, chunk, chunks, CHUNKS, _SUPER_GROUP), tl.float16).to(tl.float32)
        super_scale, super_min = both.split()
        scale *= super_scale[:, :, None]
    if FORMAT.fp8:
        scale *= 256.0
    levels = _levels(codes, output, chunk, chunks, CHUNKS, FORMAT, SUMS)
    levels = levels.reshape(output.shape[0], CHUNKS, scale.shape[2], CHUNK // scale.shape[2])
    if mins is None:
        minimum = tl.zeros_like(scale)
    else:
        minimum = _groups(mins, output, chunk, chunks, CHUNKS, FORMAT.group)
        if supers is not None:
            minimum *= super_min[:, :, None]
    weights = _fma(levels, scale.to(SUMS)[:, :, :, None], minimum.to(SUMS)[:, :, :, None])
    return weights.to(DTYPE).reshape(output.shape[0], CHUNKS * CHUNK)
