"""A head's output layer, over the target's vocabulary or a part of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from forerun.kernels.interface import Kernels

_FEW = 16  # the most tokens for which the kernels' search is the quicker one


class _Frontier(Protocol):
    """The one method that is needed of a `forerun.Frontier`."""

    def sample(self, logits: Tensor, depth: int) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class HeadOutput:
    """A head's output layer, made by `HeadLoader.output`. Logits are over the draft vocabulary, tokens the target's."""

    _project: Callable[[Tensor], Tensor]
    _ids: Tensor | None  # the target's id for each of the draft vocabulary's, if that is smaller
    _vocab_size: int
    _kernels: Kernels

    def logits(self, hidden: Tensor) -> Tensor:
        """Project normed states [..., hidden_size] to float32 logits."""
        return self._project(hidden).float()

    def tokens(self, indices: Tensor) -> Tensor:
        """The target's ids for indices into the logits."""
        return indices if self._ids is None else self._ids[indices]

    def best(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The most likely tokens, and their probabilities, for `Draft.confidence`."""
        if self._kernels.capturable:  # on a GPU, PyTorch would reduce each long row on one processor
            indices, chances = self.top(logits, 1)
            return self.tokens(indices[..., 0]), chances[..., 0]
        peak, indices = logits.max(-1)
        return self.tokens(indices), (peak - logits.logsumexp(-1)).exp()

    def top(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The indices [..., count] of the greatest logits, best first, and their probabilities."""
        rows, shape = logits.float().reshape(-1, logits.shape[-1]).contiguous(), (*logits.shape[:-1], count)
        indices, chances = self._kernels.top(rows, count) if count <= _FEW else Kernels.top(self._kernels, rows, count)
        return indices.view(shape), chances.view(shape)

    def sample(
        self, frontier: _Frontier, logits: Tensor, depth: int, among: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`frontier.sample`, for [B, draft vocabulary] logits, or for the [B, k] logits at the indices `among`."""
        if (ids := self._ids if among is None else self.tokens(among)) is not None:
            whole = logits.new_full((len(logits), self._vocab_size), -torch.inf)
            logits = whole.scatter_(1, ids.expand_as(logits), logits)
        return frontier.sample(logits, depth)
