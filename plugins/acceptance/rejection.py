"""The `rejection` acceptor. p is the target's distribution and q the draft's."""

from typing import Any

import torch
from pydantic import BaseModel, Field

import forerun


class Rejection(forerun.Acceptor):
    """Speculative sampling: the ratio test, then a draw from what is left of the target's distribution."""

    class Options(BaseModel):
        """The options of the `rejection` acceptor."""

        block_verification: bool = Field(default=False, description="Test each prefix as a whole, which accepts more.")

    lossless = follows_unsampled = capturable = True

    @classmethod
    def options_to_check(cls, setup: forerun.CheckSetup) -> list[dict[str, Any]]:
        return [{}, {"block_verification": True}]

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self.trees = not self.options.block_verification

    def accept(self, verification: forerun.Verification) -> forerun.Verdict:
        # A draft that was not sampled is a point mass. Following the target's own draw then accepts a token with
        # probability p and otherwise yields the residual, which is the same test without touching the vocabulary.
        followed = verification.follow_picks()
        draft, picks = verification.draft, verification.picks
        if draft.probs is None:
            return followed
        lengths, residual = verification.ratio_test(self.options.block_verification)
        # Rounding can empty the residual where p and q are alike; p is then the right distribution.
        recovers = (lengths < draft.lengths) & residual.amax(1).isfinite()
        next_tokens = torch.where(recovers, verification.sample(residual), picks.gather(1, lengths[:, None])[:, 0])

        follows = verification.greedy
        nodes = torch.arange(draft.tokens.shape[1], device=picks.device)
        if draft.parents is not None:  # trees in a batch with sampled chains
            follows = follows | ((draft.parents != nodes - 1) & (nodes < draft.lengths[:, None])).any(1)
        assert followed.path is not None
        return forerun.Verdict(
            torch.where(follows, followed.lengths, lengths),
            torch.where(follows, followed.next_tokens, next_tokens),
            torch.where(follows[:, None], followed.path, nodes),
        )
