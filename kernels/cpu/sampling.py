"""Operations on rows of logits, one task to a row. None of them sorts."""

import math
from typing import Any

from numba import float32
from torch import Tensor

from forerun.kernels.cpu import vector
from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.machine import LANES
from forerun.kernels.cpu.native import Pointer, as_float, at, flags, floats, ints, kernel, unpack
from forerun.kernels.cpu.vector import INF, exponentiate, full, if_less, lane_max, lane_sum, largest, load, mix, store
from forerun.kernels.interface import DraftTensors, Noise, noise_keys, strided
from forerun.kernels.noise import BELOW_ONE

_INF_BITS = 0x7F800000


@kernel
def _weight_from(x: Pointer, weights: Pointer, weighted: bool, size: int, floor: Any) -> Any:
    """Add up the `weights` of the values that are at least `floor`, or count those values if not `weighted`."""
    total = full(0.0)
    for i in range(0, size, LANES):
        lanes = load(weights, i, size, 0.0) if weighted else full(1.0)
        total = total + if_less(load(x, i, size, -INF), floor, 0.0, lanes)
    return lane_sum(total)


@kernel
def _nth_float(index: int) -> Any:
    """Return the float at `index` when all floats are in ascending order, with 0.0 at index 0."""
    return as_float(index if index >= 0 else -index | 0x80000000)


@kernel
def _highest_floor(x: Pointer, weights: Pointer, weighted: bool, size: int, wanted: Any) -> Any:
    """The highest floor that keeps at least the `wanted` weight, by bisection over all floats."""
    low, high = -_INF_BITS, _INF_BITS
    while high - low > 1:
        middle = (low + high) >> 1
        if _weight_from(x, weights, weighted, size, _nth_float(middle)) >= wanted:
            low = middle
        else:
            high = middle
    return _nth_float(low)


@kernel
def _drop_below(x: Pointer, size: int, floor: Any) -> None:
    for i in range(0, size, LANES):
        lanes = load(x, i, size, 0.0)
        store(x, i, size, if_less(lanes, floor, -INF, lanes))


def filter_logits(logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Job:
    cuts = (cut.contiguous() for cut in (temperature, min_p, top_k, top_p))
    return Job(filter_logits_task, len(logits), (*strided(logits), logits.shape[1], *cuts), logits.shape[1])


@kernel
def filter_logits_task(arguments: Pointer, row: int, scratch: Pointer) -> None:
    logits, stride, size, temperature, min_p, top_k, top_p = unpack(arguments, 7)
    x = at(floats(logits), row * stride)
    for i in range(0, size, LANES):
        store(x, i, size, load(x, i, size, 0.0) / floats(temperature)[row])
    peak = largest(x, 0 * size, size)
    if not math.isfinite(peak):
        return
    if floats(min_p)[row] > 0:
        _drop_below(x, size, peak + math.log(floats(min_p)[row]))
    if 0 < ints(top_k)[row] < size:
        _drop_below(x, size, _highest_floor(x, scratch, False, size, float32(ints(top_k)[row])))
    if floats(top_p)[row] < 1:
        wanted = exponentiate(x, 0 * size, size, peak, scratch) * floats(top_p)[row]
        _drop_below(x, size, min(peak, _highest_floor(x, scratch, True, size, wanted)))


def sample(logits: Tensor, greedy: Tensor, noise: Noise, tokens: Tensor, valid: Tensor) -> Job:
    arguments = (*strided(logits), logits.shape[1], greedy, *noise_keys(noise), tokens, valid)
    return Job(sample_task, len(logits), arguments, logits.shape[1])


@kernel
def _add_gumbel(x: Pointer, size: int, seed: int, position: int, stream: int, out: Pointer) -> None:
    offset = mix(mix(seed + mix(stream)) ^ position)
    mask = mix(mix((seed >> 32) + position) ^ offset)
    for i in range(0, size, LANES):
        uniform = (vector.hash_lanes(offset + i, mask) + 0.5) * 2.0**-31
        uniform = if_less(uniform, BELOW_ONE, uniform, BELOW_ONE)
        # -log1p(-uniform): the last factor undoes the rounding of `rest`.
        rest = 1.0 - uniform
        exponential = if_less(rest, 1.0, vector.log(rest) * (uniform / (rest - 1.0)), uniform)
        store(out, i, size, load(x, i, size, 0.0) - vector.log(exponential))


@kernel
def sample_task(arguments: Pointer, row: int, scratch: Pointer) -> None:
    logits, stride, size, greedy, seeds, positions, streams, tokens, valid = unpack(arguments, 9)
    x = at(floats(logits), row * stride)
    if not flags(greedy)[row]:
        _add_gumbel(x, size, ints(seeds)[row], ints(positions)[row], ints(streams)[row], scratch)
        x = scratch
    best = full(-INF)
    for i in range(0, size, LANES):
        lanes = load(x, i, size, -INF)
        best = vector.larger(best, if_less(lanes, INF, lanes, INF))  # NaN counts as +inf
    peak = lane_max(best)
    flags(valid)[row] = math.isfinite(peak)
    token = 0
    if math.isfinite(peak):
        while lane_max(load(x, token, size, -INF)) != peak:
            token += LANES
        while x[token] != peak:
            token += 1
    ints(tokens)[row] = token


def score(logits: Tensor, tokens: Tensor, normalisers: Tensor, ranks: Tensor) -> Job:
    arguments = (*strided(logits), logits.shape[1], tokens, normalisers, ranks)
    return Job(score_task, len(logits), arguments, logits.shape[1])


@kernel
def score_task(arguments: Pointer, row: int, scratch: Pointer) -> None:
    logits, stride, size, tokens, normalisers, ranks = unpack(arguments, 6)
    x = at(floats(logits), row * stride)
    peak = largest(x, 0 * size, size)
    floats(normalisers)[row] = peak + math.log(exponentiate(x, 0 * size, size, peak, scratch))
    ints(ranks)[row] = min(size, int(_weight_from(x, scratch, False, size, x[ints(tokens)[row]])))


def top(logits: Tensor, tokens: Tensor, probs: Tensor) -> Job:
    arguments = (*strided(logits), logits.shape[1], tokens.shape[1], tokens, probs)
    return Job(top_task, len(logits), arguments, logits.shape[1])


@kernel
def top_task(arguments: Pointer, row: int, weights: Pointer) -> None:
    logits, stride, size, count, all_tokens, all_probs = unpack(arguments, 6)
    x = at(floats(logits), row * stride)
    tokens, best = at(ints(all_tokens), row * count), at(floats(all_probs), row * count)
    for place in range(count):
        tokens[place], best[place] = place, -1
    total = exponentiate(x, 0 * size, size, largest(x, 0 * size, size), weights)
    for start in range(0, size, LANES):
        if lane_max(load(weights, start, size, -1.0)) > best[count - 1]:
            for token in range(start, min(start + LANES, size)):
                place = count
                while place and weights[token] > best[place - 1]:
                    place -= 1
                    if place + 1 < count:
                        tokens[place + 1], best[place + 1] = tokens[place], best[place]
                if place < count:
                    tokens[place], best[place] = token, weights[token]
    for place in range(count):
        best[place] = best[place] / total if total >= 1 else 0


def verify_tree(nodes: DraftTensors, picks: Tensor, results: tuple[Tensor, Tensor, Tensor]) -> Job:
    draft = (*strided(nodes.tokens), *strided(nodes.parents), nodes.lengths)
    return Job(verify_tree_task, len(picks), (*draft, *strided(picks), picks.shape[1] - 1, *results), picks.shape[1])


@kernel
def verify_tree_task(arguments: Pointer, request: int, depths: Pointer) -> None:
    all_tokens, token_stride, all_parents, parent_stride, lengths = unpack(arguments, 5)
    all_picks, pick_stride, width, paths, accepted, next_tokens = unpack(at(arguments, 5), 6)
    tokens, parents = at(ints(all_tokens), request * token_stride), at(ints(all_parents), request * parent_stride)
    picks, path = at(ints(all_picks), request * pick_stride), at(ints(paths), request * width)
    depths[0] = 0  # by row, the root first; -1 where the row is not reached
    end = 0
    for node in range(width):
        above = parents[node] + 1 if all_parents else node
        path[node] = 0
        depths[node + 1] = -1
        if node < ints(lengths)[request] and depths[above] >= 0 and tokens[node] == picks[above]:
            depths[node + 1] = depths[above] + 1
            if depths[node + 1] > depths[end]:
                end = node + 1
    ints(accepted)[request], ints(next_tokens)[request] = depths[end], picks[end]
    while end:
        path[int(depths[end]) - 1] = end - 1
        end = parents[end - 1] + 1 if all_parents else end - 1
