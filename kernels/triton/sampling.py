"""Operations on rows of logits. None sorts, and none makes a copy of a row.

`sample`, `score` and `top` cut a row into chunks, so that a batch of one still fills the GPU, and then merge them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.interface import Noise, cdiv, noise_keys, strided
from forerun.kernels.noise import BELOW_ONE, MIX_LAST_SHIFT, MIX_ROUNDS
from forerun.kernels.triton.common import INF, Pointer, Value, finite_or_zero, kernel, program, span

_CHUNK = 4096
_MIX_ROUNDS, _MIX_LAST_SHIFT = tl.constexpr(MIX_ROUNDS), tl.constexpr(MIX_LAST_SHIFT)
_BELOW_ONE = tl.constexpr(BELOW_ONE)
_NO_KEY = tl.constexpr(-(2**63) + 1)
NOISE_ARGUMENTS = ["seeds", "positions", "streams"]


def chunking(logits: Tensor) -> tuple[int, int]:
    """The length of a row's chunks, and their number."""
    chunk = min(_CHUNK, span(logits.shape[-1]))
    return chunk, cdiv(logits.shape[-1], chunk)


@triton.jit
def _mix(word: Value) -> Value:
    word = word.to(tl.uint32)
    for turn in tl.static_range(2):
        word = (word ^ (word >> _MIX_ROUNDS[turn][0])) * _MIX_ROUNDS[turn][1]
    return word ^ (word >> _MIX_LAST_SHIFT)


@triton.jit
def uniform(seeds: Pointer, positions: Pointer, streams: Pointer, row: Value, ids: Value) -> Value:
    """As `forerun.kernels.noise.uniform`, for one row."""
    seed, position = tl.load(seeds + row), tl.load(positions + row)
    offset = _mix(_mix(seed + _mix(tl.load(streams + row))) ^ position.to(tl.uint32))
    mask = _mix(_mix((seed >> 32) + position) ^ offset)
    words = _mix(_mix(ids.to(tl.uint32) + offset) ^ mask)
    return tl.minimum(((words >> 1).to(tl.float32) + 0.5) * 2.0**-31, _BELOW_ONE)


def sample(logits: Tensor, greedy: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    count, size = logits.shape
    chunk, chunks = chunking(logits)
    peaks, places = logits.new_empty(count, chunks), logits.new_empty(count, chunks, dtype=torch.int32)
    tokens, valid = noise.seeds.new_empty(count), greedy.new_empty(count)
    inputs = (*strided(logits), greedy.contiguous(), *noise_keys(noise))
    _sample_in_chunks[count, chunks](*inputs, peaks, places, size, chunk, num_warps=8)
    _sample[(count,)](peaks, places, tokens, valid, chunks, span(chunks), num_warps=1)
    return tokens, valid


@kernel("greedy_rows", *NOISE_ARGUMENTS)
def _sample_in_chunks(
    logits: Pointer, stride: Value, greedy_rows: Pointer, seeds: Pointer, positions: Pointer, streams: Pointer,
    peaks: Pointer, places: Pointer, SIZE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row, ids = program(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + row * stride + ids, ids < SIZE, -INF)
    if tl.load(greedy_rows + row) == 0:
        draws = uniform(seeds, positions, streams, row, ids)
        # -log1p(-draws): the last factor undoes the rounding of `rest`.
        rest = 1.0 - draws
        x -= tl.log(tl.where(rest < 1.0, tl.log(rest) * (draws / (rest - 1.0)), draws))
    x = tl.where(x < INF, x, INF)  # NaN counts as +inf
    peak = tl.max(x, 0)
    part = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + part, peak)
    tl.store(places + part, tl.min(tl.where(x == peak, ids, SIZE), 0))


@kernel()
def _sample(
    peaks: Pointer, places: Pointer, tokens: Pointer, valid: Pointer, CHUNKS: tl.constexpr, SPAN: tl.constexpr
) -> None:
    row, i = program(0), tl.arange(0, SPAN)
    x = tl.load(peaks + row * CHUNKS + i, i < CHUNKS, -INF)
    peak = tl.max(x, 0)
    token = tl.min(tl.load(places + row * CHUNKS + i, (i < CHUNKS) & (x == peak), 2**30), 0)
    tl.store(tokens + row, tl.where(tl.abs(peak) < INF, token, 0))
    tl.store(valid + row, tl.abs(peak) < INF)


def score(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    count, size = logits.shape
    chunk, chunks = chunking(logits)
    partial, normalisers, ranks = logits.new_empty(count, chunks, 3), logits.new_empty(count), tokens.new_empty(count)
    _score_in_chunks[count, chunks](*strided(logits), tokens.contiguous(), partial, size, chunk, num_warps=8)
    _score[(count,)](partial, normalisers, ranks, chunks, span(chunks), num_warps=1)
    return normalisers, ranks


@kernel("tokens")
def _score_in_chunks(
    logits: Pointer, stride: Value, tokens: Pointer, partial: Pointer, SIZE: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    row, ids = program(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + row * stride + ids, ids < SIZE, -INF)
    own = tl.load(logits + row * stride + tl.load(tokens + row))
    peak = tl.max(x, 0)
    part = partial + (row * tl.num_programs(1) + tl.program_id(1)) * 3
    tl.store(part, peak)
    tl.store(part + 1, tl.sum(tl.exp(x - finite_or_zero(peak)), 0))
    tl.store(part + 2, tl.sum(((x >= own) & (ids < SIZE)).to(tl.float32), 0))


@kernel()
def _score(partial: Pointer, normalisers: Pointer, ranks: Pointer, CHUNKS: tl.constexpr, SPAN: tl.constexpr) -> None:
    row, i = program(0), tl.arange(0, SPAN)
    part = partial + (row * CHUNKS + i) * 3
    peaks = tl.load(part, i < CHUNKS, -INF)
    peak = finite_or_zero(tl.max(peaks, 0))
    tl.store(normalisers + row, peak + tl.log(tl.sum(tl.load(part + 1, i < CHUNKS, 0.0) * tl.exp(peaks - peak), 0)))
    tl.store(ranks + row, tl.sum(tl.load(part + 2, i < CHUNKS, 0.0).to(tl.int32), 0))


def top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, size = logits.shape
    chunk, chunks = chunking(logits)
    tokens, probs = logits.new_empty(rows, count, dtype=torch.int64), logits.new_empty(rows, count)
    keys, weights = tokens.new_empty(rows, chunks, count), probs.new_empty(rows, chunks, 2)
    _top_in_chunks[rows, chunks](*strided(logits), keys, weights, count, size, chunk, num_warps=8)
    _top[(rows,)](keys, weights, tokens, probs, count, chunks, span(chunks), span(chunks * count))
    return tokens, probs


@triton.jit
def _in_order(bits: Value) -> Value:
    """Map a float's bits to an integer that sorts as the float does, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel()
def _top_in_chunks(
    logits: Pointer, stride: Value, keys: Pointer, weights: Pointer,
    COUNT: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """A key holds a logit in its high half and its token in its low half, so that one maximum finds both."""
    row, ids = program(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + row * stride + ids, ids < SIZE, -INF)
    part, peak = row * tl.num_programs(1) + tl.program_id(1), tl.max(x, 0)
    tl.store(weights + part * 2, peak)
    tl.store(weights + part * 2 + 1, tl.sum(tl.exp(x - finite_or_zero(peak)), 0))
    left = (_in_order(x.to(tl.int32, bitcast=True)).to(tl.int64) << 32) + (0x7FFFFFFF - ids)
    left = tl.where(ids < SIZE, left, _NO_KEY)
    for place in range(COUNT):
        best = tl.max(left, 0)
        tl.store(keys + part * COUNT + place, best)
        left = tl.where(left == best, _NO_KEY, left)


@kernel()
def _top(
    keys: Pointer, weights: Pointer, tokens: Pointer, probs: Pointer,
    COUNT: tl.constexpr, CHUNKS: tl.constexpr, CHUNK_SPAN: tl.constexpr, KEY_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, i, k = program(0), tl.arange(0, CHUNK_SPAN), tl.arange(0, KEY_SPAN)
    part = weights + (row * CHUNKS + i) * 2
    peaks = tl.load(part, i < CHUNKS, -INF)
    peak = finite_or_zero(tl.max(peaks, 0))
    total = tl.sum(tl.load(part + 1, i < CHUNKS, 0.0) * tl.exp(peaks - peak), 0)
    left = tl.load(keys + row * CHUNKS * COUNT + k, k < CHUNKS * COUNT, _NO_KEY)
    for place in range(COUNT):
        best = tl.max(left, 0)
        prob = tl.exp(_in_order((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True) - peak) / total
        tl.store(tokens + row * COUNT + place, 0x7FFFFFFF - (best & 0x7FFFFFFF))
        tl.store(probs + row * COUNT + place, tl.where(prob < INF, prob, 0.0))
        left = tl.where(left == best, _NO_KEY, left)


def filter_logits(logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    cuts = (cut.contiguous() for cut in (temperature, min_p, top_k, top_p))
    chunk = min(2 * _CHUNK, span(logits.shape[1]))
    warps = 32 if chunk > _CHUNK else 4
    _filter_logits[(len(logits),)](*strided(logits), *cuts, logits.shape[1], chunk, num_warps=warps)


@triton.jit
def _split_at(
    x: Pointer, floor: Value, peak: Value, temperature: Value,
    WEIGHTED: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Split a row's finite logits at `floor`. Return the upper part's weight (or count), and each part's edge."""
    total = tl.zeros([CHUNK], tl.float32)
    least = tl.full([CHUNK], INF, tl.float32)
    below = tl.full([CHUNK], -INF, tl.float32)
    for base in range(0, SIZE, CHUNK):
        ids = base + tl.arange(0, CHUNK)
        values = tl.load(x + ids, ids < SIZE, -INF)
        kept = (values >= floor) & (values > -INF)
        total += tl.where(kept, tl.exp((values - peak) * (1 / temperature)) if WEIGHTED else 1.0, 0.0)
        least = tl.where(kept & (values < least), values, least)
        below = tl.where((values < floor) & (values > below), values, below)
    return tl.sum(total, 0), tl.min(least, 0), tl.max(below, 0)


@triton.jit
def _raise_floor(
    x: Pointer, floor: Value, amount: Value, peak: Value, temperature: Value,
    WEIGHTED: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
) -> Value:  # fmt: skip
    """The highest floor that keeps `amount`: a share of the weight above `floor`, or else a number of logits.

    Each bound of the bisection moves on to a logit, so it takes about as many scans as halving the logits would.
    """
    weight, low, _ = _split_at(x, floor, peak, temperature, WEIGHTED, SIZE, CHUNK)
    wanted = weight * amount if WEIGHTED else amount
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where(middle > low, middle, high)
        weight, least, below = _split_at(x, middle, peak, temperature, WEIGHTED, SIZE, CHUNK)
        low, high = tl.where(weight >= wanted, least, low), tl.where(weight >= wanted, high, below)
    return low


@kernel("temperatures", "min_ps", "top_ks", "top_ps")
def _filter_logits(
    logits: Pointer, stride: Value, temperatures: Pointer, min_ps: Pointer, top_ks: Pointer, top_ps: Pointer,
    SIZE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row = program(0)
    x = logits + row * stride
    temperature = tl.load(temperatures + row)
    min_p, top_k, top_p = tl.load(min_ps + row), tl.load(top_ks + row), tl.load(top_ps + row)
    peaks = tl.full([CHUNK], -INF, tl.float32)
    for base in range(0, SIZE, CHUNK):
        peaks = tl.maximum(peaks, tl.load(x + base + tl.arange(0, CHUNK), base + tl.arange(0, CHUNK) < SIZE, -INF))
    peak = tl.max(peaks, 0)
    # Dividing by the temperature keeps the order, so the floor is found among the logits as they are.
    floor = peak + tl.log(min_p) * temperature
    if (top_k > 0) & (top_k < SIZE):
        floor = _raise_floor(x, floor, top_k.to(tl.float32), peak, temperature, False, SIZE, CHUNK)
    if top_p < 1:
        floor = _raise_floor(x, floor, top_p, peak, temperature, True, SIZE, CHUNK)
    for base in range(0, SIZE, CHUNK):
        ids = base + tl.arange(0, CHUNK)
        values = tl.load(x + ids, ids < SIZE, 0.0)
        tl.debug_barrier()  # they are changed in place
        tl.store(x + ids, tl.where(values < floor, -INF, tl.div_rn(values, temperature)), ids < SIZE)
