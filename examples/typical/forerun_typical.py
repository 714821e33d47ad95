"""Typical acceptance (Cai et al., arXiv 2401.10774): keep any drafted token that the target finds likely enough."""

import torch
from pydantic import BaseModel, Field

import forerun


class Typical(forerun.Acceptor):
    """Accepts more than a lossless rule can, so sampled text is no longer the model's own."""

    class Options(BaseModel):
        posterior_threshold: float = Field(default=0.09, gt=0, lt=1, description="A token this likely always passes.")
        posterior_alpha: float = Field(default=0.3, gt=0, description="Or this many times exp(-entropy).")

    lossless = False
    trees = True

    def accept(self, verification: forerun.Verification) -> forerun.Verdict:
        draft, picks, probs = verification.draft, verification.picks, verification.logits.softmax(2)
        count, width = draft.tokens.shape
        requests, nodes = torch.arange(count, device=picks.device), torch.arange(width, device=picks.device)
        # Row 0 follows the last committed token and row n + 1 follows node n, so a node is judged on its parent's row.
        rows = nodes.expand(count, -1) if draft.parents is None else draft.parents + 1
        entropy = -torch.xlogy(probs, probs).sum(2)
        bar = (self.options.posterior_alpha * (-entropy).exp()).clamp(max=self.options.posterior_threshold)
        likely = probs[requests[:, None], rows, draft.tokens] > bar.gather(1, rows)
        passes = torch.where(verification.greedy[:, None], draft.tokens == picks.gather(1, rows), likely)
        passes &= nodes < draft.lengths[:, None]

        # For each row: the path that leads to it, and that path's length, which is negative once a node has failed.
        paths, lengths = picks.new_zeros(count, width + 1, width), torch.zeros_like(picks)
        for node in range(width):
            above = lengths[requests, rows[:, node]]
            paths[:, node + 1] = paths[requests, rows[:, node]].scatter(1, above.clamp(min=0)[:, None], node)
            lengths[:, node + 1] = torch.where(passes[:, node] & (above >= 0), above + 1, -1)
        longest, row = lengths.max(1)
        return forerun.Verdict(longest, picks[requests, row], paths[requests, row])


@forerun.hookimpl
def register_acceptors(register: forerun.Register) -> None:
    register("typical", Typical)
