"""The `rejection` acceptor. p is the target's distribution and q the draft's."""

import torch
from pydantic import BaseModel, Field
from torch import Tensor
from torch.nn import functional

import forerun


def _by_token(ratios: Tensor, uniform: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Keep each token with probability min(1, p / q), up to the first failure (Leviathan et al., arXiv 2211.17192)."""
    lengths = ((uniform < ratios) & valid).cumprod(1).sum(1)
    return lengths, torch.ones_like(ratios[:, 0])


def _by_block(ratios: Tensor, uniform: Tensor, valid: Tensor, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Judge every prefix as a whole, and keep the longest that passes (Sun et al., arXiv 2403.10444)."""
    weight = kept_weight = torch.ones_like(ratios[:, 0])
    lengths = torch.zeros_like(weight, dtype=torch.int64)
    for node in range(ratios.shape[1]):
        weight = (weight * ratios[:, node]).clamp(max=1)
        # Past a draft's end q is 0, so there `rest` is the weight itself, and so is the chance.
        rest = (weight[:, None] * p[:, node + 1] - q[:, node + 1]).clamp(min=0).sum(1)
        chance = torch.where(weight == 1, 1, rest / (rest + (1 - weight)))
        passes = (uniform[:, node] < chance) & valid[:, node]
        lengths, kept_weight = torch.where(passes, node + 1, lengths), torch.where(passes, weight, kept_weight)
    return lengths, kept_weight


class Rejection(forerun.Acceptor):
    """Speculative sampling: the ratio test, then a draw from what is left of the target's distribution."""

    class Options(BaseModel):
        block_verification: bool = Field(default=False, description="Judge each prefix as a whole, which accepts more.")

    lossless = True

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self.trees = not self.options.block_verification

    def accept(self, verification: forerun.Verification) -> forerun.Verdict:
        # A draft that was not sampled is a point mass. Following the target's own draw then accepts a token with
        # probability p and otherwise yields the residual, which is the same test without touching the vocabulary.
        followed, draft, picks = verification.follow_picks(), verification.draft, verification.picks
        if draft.probs is None:
            return followed
        requests, nodes = (
            torch.arange(len(picks), device=picks.device),
            torch.arange(picks.shape[1] - 1, device=picks.device),
        )
        p, q = verification.logits.softmax(2), functional.pad(draft.probs, (0, 0, 0, 1))
        ratios = (p.gather(2, draft.tokens[..., None]) / q.gather(2, draft.tokens[..., None]))[..., 0]
        valid = nodes < draft.lengths[:, None]
        test = ratios, verification.uniform(), valid
        lengths, weight = _by_block(*test, p, q) if self.options.block_verification else _by_token(*test)

        residual = (weight[:, None] * p[requests, lengths] - q[requests, lengths]).clamp(min=0)
        # Rounding can empty the residual where p and q are alike; p is then the right distribution.
        recovers = (lengths < draft.lengths) & (residual.sum(1) > 0)
        next_tokens = torch.where(recovers, verification.sample(residual.log()), picks[requests, lengths])

        follows = verification.greedy
        if draft.parents is not None:  # trees in a batch with sampled chains
            follows = follows | ((draft.parents != nodes - 1) & valid).any(1)
        assert followed.path is not None
        return forerun.Verdict(
            torch.where(follows, followed.lengths, lengths),
            torch.where(follows, followed.next_tokens, next_tokens),
            torch.where(follows[:, None], followed.path, nodes),
        )
