"""The acceptor protocol. A draft's *rows* are the last committed token, then its N nodes: row r predicts r's child."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from forerun.core.protocol.plugin import Plugin
from forerun.core.protocol.proposer import Draft
from forerun.core.randomness import Stream, substream
from forerun.kernels.interface import Kernels, Noise
from forerun.kernels.noise import uniform


@dataclass(frozen=True)
class Verdict:
    """The nodes to keep, and the token after them."""

    lengths: Tensor  # [B] int64 accepted nodes
    next_tokens: Tensor  # [B] int64
    path: Tensor | None = None  # [B, N] int64 nodes from the root down; None takes nodes 0, 1, 2 ..., as in a chain


@dataclass(frozen=True)
class Verification:
    """The target's view of the requests that have a draft. Its tensors are the acceptor's own."""

    draft: Draft  # its padding is token 0
    picks: Tensor  # [B, N + 1] the token that plain decoding would emit after each row
    greedy: Tensor  # [B] bool: the request is at temperature 0
    _logits: Callable[[], Tensor]
    _noise: Callable[[int], Noise]
    _kernels: Kernels

    @cached_property
    def logits(self) -> Tensor:
        """[B, N + 1, V] float32, after every processor, temperature and cut. Gathered on first use."""
        return self._logits()

    def uniform(self) -> Tensor:
        """[B, N] numbers in (0, 1), fixed by each request's seed and position and independent of every other draw."""
        return uniform(self._noise(Stream.ACCEPT), self.draft.tokens.shape[1])

    def sample(self, logits: Tensor, draw: int = 0) -> Tensor:
        """[B] draws from [B, V] logits, independent of all others. Number them to make several in one step."""
        noise = self._noise(substream(Stream.RESIDUAL, draw))
        if logits.ndim != 2 or len(logits) != len(self.greedy):
            raise ValueError(f"sample() takes one row of logits for each request, not {list(logits.shape)}")
        return self._kernels.pick(logits.to(self.picks.device, torch.float32).contiguous(), self.greedy & False, noise)[
            0
        ]

    def follow_picks(self) -> Verdict:
        """Accept for as long as the draft, chain or tree, equals the target's picks."""
        tokens, parents = self.draft.tokens, self.draft.parents
        if parents is None:
            parents = torch.arange(-1, tokens.shape[1] - 1, device=tokens.device).expand_as(tokens)
        path, lengths, next_tokens = self._kernels.follow(tokens, parents, self.draft.lengths, self.picks)
        return Verdict(lengths, next_tokens, path)


class Acceptor(Plugin):
    """Decides how much of each draft to keep. Its faults fail the requests that it was judging."""

    lossless: bool = False  # the output has exactly the target's distribution
    trees: bool = False  # it can judge drafts that branch
    # It emits the target's picks and nothing else, so a seed fixes the text whatever is drafted. A sampling proposer
    # then shares the target's noise, so that similar distributions give the same token.
    follows_picks: bool = False

    def accept(self, verification: Verification) -> Verdict:
        raise NotImplementedError(f"{type(self).__name__} must define accept()")
