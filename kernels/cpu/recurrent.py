"""Gated DeltaNet and short convolutions. A row goes through the same code as a prompt's, as a node and when replayed.

A head's state is stored in blocks of 16 columns, [value_dim / 16, key_dim, 16]. No column depends on another, so a
block stays in the nearest cache between the two sweeps that a row makes over it.
"""

import math
from typing import Any

from numba import float32
from torch import Tensor

from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.layers import activate
from forerun.kernels.cpu.machine import LANES
from forerun.kernels.cpu.native import Pointer, address_of, as_float, at, flags, floats, ints, kernel, unpack
from forerun.kernels.cpu.vector import Vector, fma, full, lane_sum, load, store
from forerun.kernels.interface import ACTIVATIONS, COLUMNS, AttentionMetadata, cdiv, strided
from forerun.kernels.recurrent import L2_EPS, Convolution, DeltaRule, StateLayer

_CHANNELS = 1024  # in a task of a convolution
_COPIED = 16384  # numbers of each accepted row that one task copies
_FORGOTTEN = -50.0  # a decay with a lower logarithm is 0, which keeps out slow subnormals
_UNUSED = -2  # in place of the parent of a node that is on no path of this pass
_SILU = ACTIVATIONS.index("silu")
_SHARED = 16  # arguments that `_shared` gives


def _shared(x: Tensor, layer: StateLayer, rows: AttentionMetadata) -> tuple[Tensor | int | None, ...]:
    ring = (layer.ring, layer.ring.shape[1], layer.ring.stride(1))
    paths = (rows.seen, rows.tree, rows.tree.shape[1], len(layer.folded), rows.first)
    return *strided(x), *ring, rows.slots, rows.entries, *paths, rows.segments, *strided(layer.folded), layer.unfolded


@kernel
def _inputs(arguments: Pointer, row: int, entry: int) -> int:
    """The address of the inputs of an entry of `row`'s request: in the pass, or in the ring. 0 before its first."""
    x, x_stride, ring, length, stride, slots, entries, _, _, _, _, firsts = unpack(arguments, 12)
    if entry < ints(firsts)[row]:
        return 0
    slot, other = ints(slots)[row], row + entry - ints(entries)[row]
    if other >= 0 and ints(slots)[other] == slot:
        return x + 4 * other * x_stride
    return ring + 4 * (slot * length + entry % length) * stride


@kernel
def _get(pointer: Pointer, index: int) -> Vector:
    return load(at(pointer, index), 0, LANES, 0.0)


@kernel
def _put(pointer: Pointer, index: int, lanes: Vector) -> None:
    store(at(pointer, index), 0, LANES, lanes)


@kernel
def _silu(x: Vector) -> Vector:
    return activate(x, _SILU)


@kernel
def _convolve(window: Pointer, taps: Any, start: int, dim: int, out: Pointer) -> Any:
    """Fill `out` with SiLU of the convolution of `dim` channels, padded with zeros. Return the sum of its squares."""
    weights, length, channels = taps
    squares = full(0.0)
    for i in range(0, dim, LANES):
        total = full(0.0)
        for tap in range(length):
            if window[tap]:
                weight = load(at(floats(weights), tap * channels + start), i, dim, 0.0)
                total = fma(load(at(floats(window[tap]), start), i, dim, 0.0), weight, total)
        total = _silu(total)
        _put(out, i, total)
        squares = fma(total, total, squares)
    return lane_sum(squares)


@kernel
def _scale(x: Pointer, dim: int, factor: Any) -> None:
    for i in range(0, dim, LANES):
        _put(x, i, _get(x, i) * factor)


@kernel
def _update(source: Pointer, target: Pointer, pitch: int, row: Any, key_dim: int, value_dim: int) -> None:
    """One step of the delta rule. The result replaces `v`. With a `pitch` of 0, the next state is not kept."""
    q, k, v, decay, beta = row
    for column in range(0, value_dim, LANES):
        old, new = at(source, column * key_dim), at(target, column // LANES * key_dim * pitch)
        a = b = c = d = full(0.0)  # four sums, so that none waits for the last
        for i in range(0, key_dim, 4):
            a, b = fma(_get(old, i * LANES), k[i], a), fma(_get(old, (i + 1) * LANES), k[i + 1], b)
            c, d = fma(_get(old, (i + 2) * LANES), k[i + 2], c), fma(_get(old, (i + 3) * LANES), k[i + 3], d)
        change = (_get(v, column) - ((a + b) + (c + d)) * decay) * beta
        a = b = c = d = full(0.0)
        for i in range(0, key_dim, 4):
            for j in range(4):
                lanes = fma(change, k[i + j], _get(old, (i + j) * LANES) * decay)
                _put(new, (i + j) * pitch, lanes)
                a, b, c, d = b, c, d, fma(lanes, q[i + j], a)
        _put(v, column, (a + b) + (c + d))


def gated_delta(
    x: Tensor, gates: Tensor, rule: DeltaRule, layer: StateLayer, rows: AttentionMetadata, out: Tensor
) -> Job:
    sizes = (rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim)
    weights = (rule.taps, *rule.taps.shape, rule.rates, rule.dt_bias, rule.norm, float(rule.eps))
    arguments = (*_shared(x, layer, rows), *sizes, *weights, *strided(layer.states), *strided(gates), *strided(out))
    key_dim, value_dim = (cdiv(dim, LANES) * LANES for dim in sizes[2:])
    nodes = rows.tree.shape[1] + 1
    scratch = 2 * key_dim + value_dim + LANES + nodes * key_dim * value_dim + 2 * (3 * nodes + len(rule.taps))
    return Job(gated_delta_task, len(rows.segments) * rule.value_heads, arguments, scratch)


@kernel
def _find_parents(arguments: Pointer, begin: int, end: int, parents: Pointer, last_children: Pointer) -> None:
    """From the masks of some rows: each node's parent, and the last child of the root and then of each node, or -1."""
    tree, width = arguments[8], arguments[9]
    for node in range(width + 1):
        parents[node], last_children[node] = _UNUSED, -1
    for row in range(begin, end):
        above = -1
        for node in range(width):
            if flags(tree)[row * width + node]:
                parents[node], last_children[above + 1] = above, max(last_children[above + 1], node)
                above = node


@kernel
def _prepare_row(arguments: Pointer, head: int, window: Pointer, q: Pointer, k: Pointer, v: Pointer) -> Any:
    key_heads, heads, key_dim, value_dim, weights, length, channels, rates, dt_bias = unpack(at(arguments, _SHARED), 9)
    taps, start = (weights, length, channels), head // (heads // key_heads) * key_dim
    one, eps = float32(1), float32(L2_EPS)
    _scale(q, key_dim, one / math.sqrt((_convolve(window, taps, start, key_dim, q) + eps) * float32(key_dim)))
    _scale(k, key_dim, one / math.sqrt(_convolve(window, taps, key_heads * key_dim + start, key_dim, k) + eps))
    _convolve(window, taps, 2 * key_heads * key_dim + head * value_dim, value_dim, v)
    own = at(floats(window[length - 1]), channels + head)
    a = own[heads] + floats(dt_bias)[head]
    exponent = floats(rates)[head] * (a if a > 20 else math.log1p(math.exp(a)))
    return q, k, v, float32(0) if exponent < _FORGOTTEN else math.exp(exponent), one / (one + math.exp(-own[0]))


@kernel
def _write_result(arguments: Pointer, row: int, head: int, result: Pointer) -> None:
    dim = arguments[_SHARED + 3]
    norm, eps, _, _, gates, gate_stride, out, out_stride = unpack(at(arguments, _SHARED + 9), 8)
    squares = full(0.0)
    for i in range(0, dim, LANES):
        squares = fma(_get(result, i), _get(result, i), squares)
    scale = float32(1) / math.sqrt(lane_sum(squares) / float32(dim) + as_float(eps))
    for i in range(0, dim, LANES):
        gate = _silu(load(at(floats(gates), row * gate_stride + head * dim), i, dim, 0.0))
        normed = _get(result, i) * scale * load(floats(norm), i, dim, 0.0)
        store(at(floats(out), row * out_stride + head * dim), i, dim, normed * gate)


@kernel
def gated_delta_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    slots, entries, seen, _, width, no_slot, _, segments, folded, folded_stride, unfolded = unpack(at(arguments, 5), 11)
    _, heads, key_dim, value_dim, _, length = unpack(at(arguments, _SHARED), 6)
    states, state_stride, _, _, out, out_stride = unpack(at(arguments, _SHARED + 11), 6)
    head = task % heads
    begin, size, slot, start, count, first = unpack(at(ints(segments), task // heads * COLUMNS), 6)
    end = begin + size
    while end > begin and ints(slots)[end - 1] == no_slot:
        end -= 1
        for i in range(0, value_dim, LANES):
            store(at(floats(out), end * out_stride + head * value_dim), i, value_dim, full(0.0))
    if end == begin:
        return

    key_dim, value_dim = (key_dim + LANES - 1) // LANES * LANES, (value_dim + LANES - 1) // LANES * LANES
    numbers = key_dim * value_dim
    q, k, v, nowhere = scratch, at(scratch, key_dim), at(scratch, 2 * key_dim), at(scratch, 2 * key_dim + value_dim)
    free = address_of(at(nowhere, LANES))
    parents = ints(free + 4 * (width + 1) * numbers)
    last_children, homes, window = at(parents, width + 1), at(parents, 2 * width + 2), at(parents, 3 * width + 3)
    state = stored = states + 4 * (slot * state_stride + head * numbers)
    reached = first if start == first else ints(folded)[slot * folded_stride]
    for i in range(0, numbers if reached == first else 0, LANES):
        _put(floats(stored), i, full(0.0))
    folds_to = start + max(count - unfolded, 0) if count else reached
    base, last = ints(entries)[begin], ints(entries)[end - 1]
    nodes_start = last + 1  # a chain's nodes are walked as committed rows are
    if ints(seen)[end - 1] <= last:
        nodes_start = start + count
        _find_parents(arguments, begin + count, end, parents, last_children)

    for entry in range(reached, last + 1):
        node, has_children, overwrites = entry - nodes_start, entry < last, True
        if node >= 0:
            if node == 0:
                homes[0] = state
            if parents[node] == _UNUSED:
                continue
            state = homes[parents[node] + 1]
            has_children, overwrites = last_children[node + 1] >= 0, last_children[parents[node] + 1] == node
        above = entry
        for tap in range(length - 1, -1, -1):
            window[tap] = _inputs(arguments, begin, above)
            above = nodes_start + parents[above - nodes_start] if above >= nodes_start else above - 1
        target, pitch = state, LANES
        if entry >= folds_to and not has_children:
            target, pitch = address_of(nowhere), 0
        elif entry >= folds_to and (state == stored or not overwrites):
            target, free = free, free + 4 * numbers
        _update(
            floats(state), floats(target), pitch, _prepare_row(arguments, head, window, q, k, v), key_dim, value_dim
        )
        state = target
        if node >= 0:
            homes[node + 1] = state
        if entry >= base:
            _write_result(arguments, begin + entry - base, head, v)


def short_convolution(
    x: Tensor, gates: Tensor, convolution: Convolution, layer: StateLayer, rows: AttentionMetadata, out: Tensor
) -> Job:
    length, channels = convolution.taps.shape
    weights = (convolution.taps, length, channels, convolution.bias)
    arguments = (*_shared(x, layer, rows), *weights, *strided(gates), *strided(out))
    return Job(short_convolution_task, len(x) * cdiv(channels, _CHANNELS), arguments, 2 * length)


@kernel
def short_convolution_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    slots, _, seens, tree, width, no_slot = unpack(at(arguments, 5), 6)
    taps, length, channels, bias, gates, gate_stride, out, out_stride = unpack(at(arguments, _SHARED), 8)
    parts = (channels + _CHANNELS - 1) // _CHANNELS
    row, start = task // parts, task % parts * _CHANNELS
    live, window, seen = ints(slots)[row] != no_slot, ints(address_of(scratch)), ints(seens)[row]
    above = width  # counted from `seen`
    for tap in range(length - 1, -1, -1):
        above -= 1
        while above >= 0 and not flags(tree)[row * width + above]:
            above -= 1
        window[tap] = _inputs(arguments, row, seen + above) if live else 0
    for i in range(start, min(start + _CHANNELS, channels), LANES):
        total = load(floats(bias), i, channels, 0.0) if bias else full(0.0)
        for tap in range(length):
            if window[tap]:
                left = floats(window[tap])
                product = load(left, i, channels, 0.0) * load(at(left, channels), i, channels, 0.0)
                total = fma(product, load(at(floats(taps), tap * channels), i, channels, 0.0), total)
        total = total * load(at(floats(gates), row * gate_stride), i, channels, 0.0) if live else full(0.0)
        store(at(floats(out), row * out_stride), i, channels, total)


@kernel
def _copy(source: int, target: int, start: int, end: int) -> None:
    for i in range(start, end, LANES):
        store(floats(target), i, end, load(floats(source), i, end, 0.0))


def store_inputs(x: Tensor, layer: StateLayer, rows: AttentionMetadata) -> Job:
    return Job(store_inputs_task, len(rows.segments), (*_shared(x, layer, rows), x.shape[1]))


@kernel
def store_inputs_task(arguments: Pointer, request: int, scratch: Pointer) -> None:
    x, x_stride, ring, length, stride, slots, entries, _, _, _, no_slot = unpack(arguments, 11)
    segments, folded, folded_stride, unfolded, channels = unpack(at(arguments, 12), 5)
    begin, size, slot, start, count = unpack(at(ints(segments), request * COLUMNS), 5)
    end = begin + size
    while end > begin and ints(slots)[end - 1] == no_slot:
        end -= 1
    for row in range(max(begin, end - length), end):
        _copy(x + 4 * row * x_stride, ring + 4 * (slot * length + ints(entries)[row] % length) * stride, 0, channels)
    if count and end > begin:
        ints(folded)[slot * folded_stride] = start + max(count - unfolded, 0)


def copy_accepted_inputs(ring: Tensor, segments: Tensor, path: Tensor, lengths: Tensor) -> Job:
    arguments = (ring, *ring.shape[1:], segments, *strided(path), lengths.contiguous())
    return Job(copy_accepted_inputs_task, len(path) * cdiv(ring.shape[2], _COPIED), arguments)


@kernel
def copy_accepted_inputs_task(arguments: Pointer, task: int, scratch: Pointer) -> None:
    ring, length, channels, segments, path, width, lengths = unpack(arguments, 7)
    parts = (channels + _COPIED - 1) // _COPIED
    request, begin = task // parts, task % parts * _COPIED
    _, _, slot, start, count = unpack(at(ints(segments), request * COLUMNS), 5)
    for depth in range(ints(lengths)[request]):
        node = ints(path)[request * width + depth]
        if node != depth:
            source = ring + 4 * (slot * length + (start + count + node) % length) * channels
            target = ring + 4 * (slot * length + (start + count + depth) % length) * channels
            _copy(source, target, begin, min(begin + _COPIED, channels))
