"""Cuts a drafter's output layer to the common tokens and those of the request that it drafts for."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from forerun.core.models.causal_lm import as_rows, look_up, multiply
from forerun.kernels.interface import Kernels, Matrix, QuantisedMatrix

_COMMON_SHARE, _FEWEST_COMMON, _MOST_COMMON = 4, 8192, 32768  # one in so many ids is common, within these bounds
_RARE_SHARE = 8  # a request's list has at most one rare token for so many common ones, as those are kept in floats
_UNLISTED = -1e4  # as a logit; infinity would make NaN of a plugin's sums
_RECENT, _MOST_MISSED = 32, 0.25  # tokens; and the share of them that a list may have lacked, if it is to be used


@dataclass(eq=False)
class _Listed:
    """The rare tokens of one request."""

    ids: dict[int, None] = field(default_factory=dict)  # in order of arrival
    read: int = 0  # of its tokens
    missed: float = 0.0  # the recent share of them that were not yet listed when they came
    rows: dict[Hashable, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by output layer: ids and weights


class Shortlist:
    """The tokens to score while one request is drafted for. BPE numbers tokens roughly from the commonest down."""

    def __init__(self, vocab_size: int) -> None:
        self.common = min(max(vocab_size // _COMMON_SHARE, _FEWEST_COMMON), _MOST_COMMON)
        self.current: _Listed | None = None
        self._lists: WeakKeyDictionary[Hashable, _Listed] = WeakKeyDictionary()
        self._is_used = False

    def cut(self, kernels: Kernels, matrix: Matrix, in_4_bits: bool = False) -> "CutOutput | None":
        """Return None for an output layer that is too small to gain, or unusual. `in_4_bits` rounds the common rows."""
        is_reordered = isinstance(matrix, QuantisedMatrix) and matrix.groups.order is not None
        if matrix.outputs < 2 * self.common or matrix.bias is not None or is_reordered:
            return None
        self._is_used = True
        common = kernels.first_outputs(matrix, self.common)
        common = kernels.in_4_bits(common, torch.ones(matrix.inputs)) if in_4_bits else common
        return CutOutput(self, kernels, matrix, common)

    @contextmanager
    def of(self, request: Hashable, tokens: Sequence[int]) -> Iterator[None]:
        """Cut the output layers for a request, unless it is mostly in rare tokens, as some languages are."""
        if self._is_used:
            listed = self._lists.setdefault(request, _Listed())
            for token in tokens[listed.read :]:
                is_new = token >= self.common and token not in listed.ids
                listed.missed += (is_new - listed.missed) / _RECENT
                if is_new:
                    listed.ids[token] = None
            listed.read = len(tokens)
            if len(listed.ids) > (most := self.common // _RARE_SHARE):
                listed.ids, listed.rows = dict.fromkeys([*listed.ids][-most // 2 :]), {}
            self.current = listed if listed.missed <= _MOST_MISSED else None
        try:
            yield
        finally:
            self.current = None


@dataclass(frozen=True, eq=False)
class CutOutput:
    """An output layer that scores only the current shortlist, if there is one. Other tokens get no chance."""

    shortlist: Shortlist
    kernels: Kernels
    whole: Matrix
    common: Matrix

    def __call__(self, hidden: Tensor) -> Tensor:
        if not self.shortlist.current:
            return multiply(self.kernels, hidden, self.whole, torch.float32)
        rows = as_rows(self.kernels, hidden, self.whole.inputs)
        self.fill(rows, out := rows.new_empty(len(rows), self.whole.outputs))
        return out.view(*hidden.shape[:-1], self.whole.outputs)

    def fill(self, rows: Tensor, out: Tensor) -> bool:
        """Write the logits of `rows`, or else return False, as no shortlist is in force."""
        if not ((listed := self.shortlist.current) and len(rows)):
            return False
        self.kernels.linear(rows, self.common, out[:, : self.common.outputs])
        out[:, self.common.outputs :] = _UNLISTED
        ids, weights = listed.rows.get(self) or (torch.zeros(0, dtype=torch.int64), rows[:0].clone())
        if len(ids) < len(listed.ids):
            fresh = torch.tensor([*listed.ids][len(ids) :]).clamp(max=self.whole.outputs - 1)
            ids, weights = torch.cat([ids, fresh]), torch.cat([weights, look_up(self.kernels, self.whole, fresh)])
            listed.rows[self] = ids, weights
        out.index_copy_(1, ids, rows @ weights.T)
        return True
