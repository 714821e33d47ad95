"""The order in which attention sums a row's keys, which depends on nothing but their positions.

Keys go in blocks, and blocks in runs: of two at first, and from the 16th block on, of an eighth of the last power of
two. A run is summed from nothing, block after block, into a *part*: a peak, a total weight and weighted sums of values.
The parts are then merged in order. So any program can take any runs, and a block or a part that holds none of a row's
keys changes no bit of it.
"""

import math

import triton
import triton.language as tl

from forerun.kernels.triton.common import INF, Pointer, Value, finite_or_zero

_LOG2_E = tl.constexpr(math.log2(math.e))


def runs_in(blocks: int) -> int:
    """The number of runs that hold so many blocks: one more than `run_of` the last."""
    shift = max((blocks - 1).bit_length() - 4, 1)
    return ((blocks - 1) >> shift) + 8 * (shift - 1) + 1


@triton.jit
def run_of(block: Value) -> Value:
    # A float's exponent and its three leading bits count eighths of each power of two.
    eighths = (tl.cast(block, tl.float32).to(tl.int32, bitcast=True) >> 20) - 130 * 8
    return tl.where(block < 16, block // 2, eighths)


@triton.jit
def start_of(run: Value) -> Value:
    return tl.where(run < 8, 2 * run, (8 + run % 8) << (run // 8))


@triton.jit
def empty_part(TILE: tl.constexpr, VALUE_SPAN: tl.constexpr) -> tuple[Value, Value, Value]:
    return tl.full([TILE], -INF, tl.float32), tl.zeros([TILE], tl.float32), tl.zeros([TILE, VALUE_SPAN], tl.float32)


@triton.jit
def add_block(
    peak: Value, total: Value, sums: Value,
    query: Value, key: Value, value: Value, visible: Value, scale: Value, softcap: Value,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Add a block of keys to a part. Peaks are in units of log 2."""
    scores = tl.dot(query, key, input_precision="ieee")
    if softcap is not None:
        scores = (1 - 2 / (tl.exp(scores * (2 * scale / softcap)) + 1)) * (softcap * _LOG2_E)
    else:
        scores *= scale * _LOG2_E
    scores = tl.where(visible, scores, -INF)
    higher = tl.maximum(peak, tl.max(scores, 1))
    fade = tl.exp2(peak - finite_or_zero(higher))
    weights = tl.exp2(scores - finite_or_zero(higher)[:, None]).to(value.dtype)
    # The order of `tl.sum` follows the shape of the tile, and that of a product with ones does not.
    added = tl.max(tl.dot(weights, tl.full([value.shape[0], 16], 1, value.dtype), input_precision="ieee"), 1)
    return higher, total * fade + added, tl.dot(weights, value, sums * fade[:, None], input_precision="ieee")


@triton.jit
def merge(
    peak: Value, total: Value, sums: Value, next_peak: Value, next_total: Value, next_sums: Value
) -> tuple[Value, Value, Value]:
    higher = tl.maximum(peak, next_peak)
    fade, next_fade = tl.exp2(peak - finite_or_zero(higher)), tl.exp2(next_peak - finite_or_zero(higher))
    return higher, total * fade + next_total * next_fade, sums * fade[:, None] + next_sums * next_fade[:, None]


@triton.jit
def divide(peak: Value, total: Value, sums: Value, sinks: Pointer, heads: Value, live: Value) -> Value:
    """Turn the part that holds all of a row's keys into its result."""
    if sinks is not None:
        sink = tl.load(sinks + heads, live, 0.0).to(tl.float32) * _LOG2_E
        peak, total, sums = merge(peak, total, sums, sink, tl.full(sink.shape, 1, tl.float32), tl.zeros_like(sums))
    return sums / tl.where(total == 0, 1.0, total)[:, None]


@triton.jit
def store_part(parts: Pointer, index: Value, live: Value, peak: Value, total: Value, sums: Value) -> None:
    """`parts` has a line for each index: the sums, the peak, the total, and padding that keeps lines aligned."""
    SPAN: tl.constexpr = sums.shape[1]
    line = parts + index * (SPAN + 16)
    tl.store(line[:, None] + tl.arange(0, SPAN)[None, :], sums, live[:, None])
    tl.store(line + SPAN, peak, live)
    tl.store(line + SPAN + 1, total, live)


@triton.jit
def load_part(parts: Pointer, index: Value, live: Value, SPAN: tl.constexpr) -> tuple[Value, Value, Value]:
    line = parts + index * (SPAN + 16)
    sums = tl.load(line[:, None] + tl.arange(0, SPAN)[None, :], live[:, None], 0.0)
    return tl.load(line + SPAN, live, -INF), tl.load(line + SPAN + 1, live, 0.0), sums
