"""Decides how much of each draft is accepted: by the target's picks, by the ratio test, or at set rates."""

import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.interface import DraftTensors, Noise, noise_keys, strided
from forerun.kernels.triton.common import Pointer, Value, kernel, program, span
from forerun.kernels.triton.sampling import NOISE_ARGUMENTS, chunking, score, uniform

_DRAFT_ARGUMENTS = ["lengths", "tokens", "token_stride"]


def verify_tree(nodes: DraftTensors, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count, rows = picks.shape
    results = (picks.new_empty(count, rows - 1), picks.new_empty(count), picks.new_empty(count))
    draft = (nodes.lengths, *strided(nodes.tokens), *strided(nodes.parents))
    _verify_tree[(count,)](*draft, *strided(picks), *results, rows - 1, span(rows, 32), num_warps=1)
    return results


@triton.jit
def _element(values: Value, indices: Value, index: Value) -> Value:
    return tl.sum(tl.where(indices == index, values, 0), 0)


@kernel(*_DRAFT_ARGUMENTS, "parents", "parent_stride", "picks", "pick_stride", "width")
def _verify_tree(
    lengths: Pointer, tokens: Pointer, token_stride: Value, parents: Pointer, parent_stride: Value,
    picks: Pointer, pick_stride: Value, paths: Pointer, accepted: Pointer, next_tokens: Pointer,
    width: Value, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    request, rows = program(0), tl.arange(0, SPAN)  # row 0 is the root, and row n + 1 is node n
    length = tl.load(lengths + request).to(tl.int32)
    picks += request * pick_stride
    is_node = (rows > 0) & (rows <= length)
    above = rows - 1
    if parents is not None:
        above = tl.load(parents + request * parent_stride + rows - 1, is_node, 0).to(tl.int32) + 1
    matches = tl.load(tokens + request * token_stride + rows - 1, is_node, -1) == tl.load(picks + above, is_node, 0)
    depths = tl.where(rows == 0, 0, -1)  # -1 where a row is not reached
    for row in range(1, length + 1):
        depth = _element(depths, rows, _element(above, rows, row))
        depths = tl.where((rows == row) & matches & (depth >= 0), depth + 1, depths)
    deepest = tl.max(depths, 0)
    end = tl.min(tl.where(depths == deepest, rows, SPAN), 0)
    tl.store(accepted + request, deepest)
    tl.store(next_tokens + request, tl.load(picks + end))
    path = tl.zeros([SPAN], tl.int32)
    for climbed in range(deepest):
        path = tl.where(rows == deepest - 1 - climbed, end - 1, path)
        end = _element(above, rows, end)
    tl.store(paths + request * width + rows, path, rows < width)


def ratio_test(
    nodes: DraftTensors, probs: Tensor, logits: Tensor, rows: Tensor, noise: Noise, block: bool
) -> tuple[Tensor, Tensor]:
    count, width, size = probs.shape
    chunk, chunks = chunking(logits)
    normalisers, _ = score(logits, rows.new_zeros(len(logits)))
    both = (*strided(logits), normalisers, *strided(rows), probs, probs.stride(0), probs.stride(1), nodes.lengths)
    weights = logits.new_empty(count, width + 1)
    accepted, residual = rows.new_empty(count), logits.new_empty(count, size)
    _prefix_weights[(count,)](*both, *strided(nodes.tokens), weights, width, block, num_warps=1)
    rests = logits.new_empty(count, width, chunks) if block else None
    if block:
        _residual[count, chunks, width](*both, weights, width, None, rests, block, size, chunk, num_warps=8)
    draws = (*noise_keys(noise), accepted, width, span(width, 32), chunks, span(chunks))
    _accepted_length[(count,)](nodes.lengths, weights, rests, *draws)
    _residual[count, chunks](*both, weights, width, accepted, residual, block, size, chunk, num_warps=8)
    return accepted, residual


@kernel(*_DRAFT_ARGUMENTS, "row_stride", "width")
def _prefix_weights(
    logits: Pointer, stride: Value, normalisers: Pointer, rows: Pointer, row_stride: Value,
    probs: Pointer, request_stride: Value, node_stride: Value, lengths: Pointer,
    tokens: Pointer, token_stride: Value, weights: Pointer, width: Value, BY_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Weigh each prefix, the empty one first: its last token's p / q, times the previous weight if BY_BLOCK."""
    request = program(0)
    weight = tl.full([], 1.0, tl.float32)
    weights += request * (width + 1)
    tl.store(weights, weight)
    for node in range(tl.load(lengths + request)):
        row, token = tl.load(rows + request * row_stride + node), tl.load(tokens + request * token_stride + node)
        p = tl.exp(tl.load(logits + row * stride + token) - tl.load(normalisers + row))
        ratio = p / tl.load(probs + request * request_stride + node * node_stride + token)
        weight = weight * ratio if BY_BLOCK else ratio
        weight = tl.where(weight > 1, 1.0, weight)
        tl.store(weights + node + 1, weight)


@kernel("lengths", "row_stride", "width")
def _residual(
    logits: Pointer, stride: Value, normalisers: Pointer, rows: Pointer, row_stride: Value,
    probs: Pointer, request_stride: Value, node_stride: Value, lengths: Pointer,
    weights: Pointer, width: Value, accepted: Pointer, out: Pointer,
    BY_BLOCK: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Store a chunk of max(weight * p - q, 0): its log after the `accepted` prefix, or else its sum after each."""
    request, ids = program(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    length = tl.load(lengths + request)
    prefix = program(2) + 1 if accepted is None else tl.load(accepted + request)
    if prefix > length:
        return
    row = tl.load(rows + request * row_stride + prefix)
    p = tl.exp(tl.load(logits + row * stride + ids, ids < SIZE, 0.0) - tl.load(normalisers + row))
    drafted = tl.where(prefix < length, SIZE, 0)  # past the draft, q is 0
    q = tl.load(probs + request * request_stride + prefix * node_stride + ids, ids < drafted, 0.0)
    if BY_BLOCK:
        p *= tl.load(weights + request * (width + 1) + prefix)
    left = tl.where((p < q) | (ids >= SIZE), 0.0, p - q)
    if accepted is None:
        tl.store(out + (request * width + prefix - 1) * tl.num_programs(1) + tl.program_id(1), tl.sum(left, 0))
    else:
        tl.store(out + request * SIZE + ids, tl.log(left), ids < SIZE)


@kernel("lengths", *NOISE_ARGUMENTS, "width")
def _accepted_length(
    lengths: Pointer, weights: Pointer, rests: Pointer, seeds: Pointer, positions: Pointer, streams: Pointer,
    accepted: Pointer, width: Value, SPAN: tl.constexpr, CHUNKS: tl.constexpr, CHUNK_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    request, nodes = program(0), tl.arange(0, SPAN)
    length = tl.load(lengths + request)
    draws = uniform(seeds, positions, streams, request, nodes)
    weight = tl.load(weights + request * (width + 1) + nodes + 1, nodes < length, 0.0)
    if rests is None:
        tl.store(accepted + request, tl.min(tl.where(draws < weight, length, nodes), 0))
    else:
        i = tl.arange(0, CHUNK_SPAN)[None, :]
        parts = rests + (request * width + nodes[:, None]) * CHUNKS + i
        rest = tl.sum(tl.load(parts, (nodes[:, None] < length) & (i < CHUNKS), 0.0), 1)
        passes = (weight == 1) | (draws < rest / (rest + (1 - weight)))
        tl.store(accepted + request, tl.max(tl.where(passes, nodes + 1, 0), 0))


def draw_lengths(lengths: Tensor, rates: Tensor, noise: Noise) -> Tensor:
    drawn = lengths.new_empty(len(lengths))
    _draw_lengths[(len(lengths),)](lengths, rates, *noise_keys(noise), drawn, len(rates), span(len(rates)), num_warps=1)
    return drawn


@kernel("lengths", *NOISE_ARGUMENTS)
def _draw_lengths(
    lengths: Pointer, rates: Pointer, seeds: Pointer, positions: Pointer, streams: Pointer, drawn: Pointer,
    RATES: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    request, i = program(0), tl.arange(0, SPAN)
    passes = uniform(seeds, positions, streams, request, i * 0) < tl.load(rates + i, i < RATES, 0.0)
    tl.store(drawn + request, tl.minimum(tl.sum(passes.to(tl.int64), 0), tl.load(lengths + request)))
