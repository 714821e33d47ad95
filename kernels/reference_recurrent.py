"""The recurrent operations in plain PyTorch. Each row is worked out by itself, from the entries on its path."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from forerun.kernels.interface import AttentionMetadata
from forerun.kernels.recurrent import L2_EPS, Convolution, DeltaRule, StateLayer


@dataclass(frozen=True)
class _Request:
    """One segment that is not padding."""

    slot: int
    entry: int
    count: int
    first: int
    rows: dict[int, int]  # by entry
    x: Tensor
    layer: StateLayer

    def inputs(self, entry: int) -> Tensor:
        if entry < self.first:
            return torch.zeros_like(self.x[0], dtype=torch.float32)
        ring = self.layer.ring[self.slot, :, : self.x.shape[1]]
        return (self.x[self.rows[entry]] if entry in self.rows else ring[entry % len(ring)]).float()

    def window(self, seen: int, nodes: Sequence[int], length: int) -> Tensor:
        """The inputs of the last entries on a path: those below `seen`, and then the `nodes`."""
        return torch.stack([self.inputs(entry) for entry in [*range(seen - length, seen), *nodes][-length:]])

    @property
    def folds_to(self) -> int:
        return self.entry + max(self.count - self.layer.unfolded, 0)


def _requests(x: Tensor, layer: StateLayer, rows: AttentionMetadata) -> Iterator[_Request]:
    slots, entries = rows.slots.tolist(), rows.entries.tolist()
    for begin, size, slot, entry, count, first in rows.segments.tolist():
        if live := {entries[row]: row for row in range(begin, begin + size) if slots[row] < len(layer.folded)}:
            yield _Request(slot, entry, count, first, live, x, layer)


def _path(rows: AttentionMetadata, row: int) -> tuple[int, list[int]]:
    seen = int(rows.seen[row])
    return seen, (rows.tree[row].nonzero()[:, 0] + seen).tolist()


def _step(state: Tensor, window: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor]:
    """Return the next state, and the row's result."""
    channels, keys = rule.taps.shape[1], rule.key_heads * rule.key_dim
    q, k, v = functional.silu((window[:, :channels] * rule.taps).sum(0)).split([keys, keys, channels - 2 * keys])
    q, k = (x.view(rule.key_heads, -1, 1).repeat_interleave(rule.value_heads // rule.key_heads, 0) for x in (q, k))
    q, k = (x * (x.square().sum(1, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
    b, a = window[-1, channels:].chunk(2)
    state = state * (rule.rates * functional.softplus(a + rule.dt_bias)).exp()[:, None, None]
    state = state + k * (b.sigmoid()[:, None] * (v.view(rule.value_heads, -1) - (k * state).sum(1)))[:, None]
    return state, (q * rule.key_dim**-0.5 * state).sum(1)


def gated_delta(
    x: Tensor, gates: Tensor, rule: DeltaRule, layer: StateLayer, rows: AttentionMetadata, out: Tensor
) -> None:
    out.zero_()
    for one in _requests(x, layer, rows):
        stored = layer.states[one.slot, : rule.value_heads, : rule.key_dim * rule.value_dim]
        stored = stored.unflatten(1, (rule.key_dim, -1))
        if (reached := one.first if one.entry == one.first else int(layer.folded[one.slot])) == one.first:
            stored.zero_()
        state = stored.clone()
        for row in one.rows.values():
            seen, nodes = _path(rows, row)
            while reached < seen:
                reached += 1
                state, result = _step(state, one.window(reached, [], len(rule.taps)), rule)
                if one.count and reached == one.folds_to:
                    stored.copy_(state)
            branch = state
            for depth in range(len(nodes)):
                branch, result = _step(branch, one.window(seen, nodes[: depth + 1], len(rule.taps)), rule)
            normed = result * (result.square().mean(1, keepdim=True) + rule.eps).rsqrt() * rule.norm
            out[row] = normed.flatten() * functional.silu(gates[row].float())


def short_convolution(
    x: Tensor, gates: Tensor, convolution: Convolution, layer: StateLayer, rows: AttentionMetadata, out: Tensor
) -> None:
    out.zero_()
    for one in _requests(x, layer, rows):
        for row in one.rows.values():
            left, right = one.window(*_path(rows, row), len(convolution.taps)).chunk(2, 1)
            total = (left * right * convolution.taps).sum(0)
            out[row] = gates[row] * (total if convolution.bias is None else total + convolution.bias)


def store_inputs(x: Tensor, layer: StateLayer, rows: AttentionMetadata) -> None:
    for one in _requests(x, layer, rows):
        for entry, row in one.rows.items():
            layer.ring[one.slot, entry % layer.ring.shape[1], : x.shape[1]] = x[row]
        if one.count:
            layer.folded[one.slot] = one.folds_to


def copy_accepted_inputs(ring: Tensor, segments: Tensor, path: Tensor, lengths: Tensor) -> None:
    for (_, _, slot, entry, count, _), nodes, length in zip(segments.tolist(), path, lengths.tolist(), strict=False):
        for depth, node in enumerate(nodes[:length].tolist()):
            ring[slot, (entry + count + depth) % ring.shape[1]] = ring[slot, (entry + count + node) % ring.shape[1]]
