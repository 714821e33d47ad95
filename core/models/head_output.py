"""A head's output layer, over the target's vocabulary or a part of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from forerun.kernels.interface import Kernels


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
            indices, chances = self._kernels.top(logits.float().reshape(-1, logits.shape[-1]).contiguous(), 1)
            return self.tokens(indices.view(logits.shape[:-1])), chances.view(logits.shape[:-1])
        peak, indices = logits.max(-1)
        return self.tokens(indices), (peak - logits.logsumexp(-1)).exp()

    def sample(self, frontier: _Frontier, logits: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """`frontier.sample`, for [B, draft vocabulary] logits."""
        if self._ids is not None:
            logits = logits.new_full((len(logits), self._vocab_size), -torch.inf).index_copy_(1, self._ids, logits)
        return frontier.sample(logits, depth)
