"""The acceptor protocol. A draft's *rows* are the last committed token, then its N nodes: row r predicts r's child."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from forerun.core.api.plugin import Checkable
from forerun.core.api.proposer import Draft
from forerun.core.api.randomness import Stream, substream
from forerun.kernels.interface import DraftTensors, Kernels, Noise
from forerun.kernels.noise import uniform


@dataclass(frozen=True)
class Verdict:
    """The nodes to keep, and the token after them."""

    lengths: Tensor  # [B] int64 accepted nodes
    next_tokens: Tensor  # [B] int64
    path: Tensor | None = None  # [B, N] int64 nodes from the root down; None takes nodes 0, 1, 2 ..., as in a chain


@dataclass(frozen=True)
class Verification:
    """The target's view of the requests that have a draft. Treat its tensors as read-only.

    A draft may be empty, as padding is. An empty draft emits the target's pick, whatever the verdict.
    """

    draft: Draft  # its padding is token 0
    picks: Tensor  # [B, N + 1] the token that plain decoding would emit after each row
    greedy: Tensor  # [B] bool: the request is at temperature 0
    _nodes: DraftTensors
    _logits: Tensor
    _rows: Tensor
    _noise: Callable[[int], Noise]
    _kernels: Kernels

    @cached_property
    def logits(self) -> Tensor:
        """[B, N + 1, V] float32, after every processor, temperature and cut. Gathered on first use."""
        return self._logits[self._rows]

    def uniform(self) -> Tensor:
        """[B, N] numbers in (0, 1), fixed by each request's seed and position and independent of every other draw."""
        return uniform(self._noise(Stream.ACCEPT), self.draft.tokens.shape[1])

    def sample(self, logits: Tensor, draw: int = 0) -> Tensor:
        """Draw [B] tokens from [B, V] logits. For further independent draws in one step, pass another `draw`."""
        noise = self._noise(substream(Stream.RESIDUAL, draw))
        if logits.ndim != 2 or len(logits) != len(self.greedy):
            raise ValueError(f"sample() takes one row of logits for each request, not {list(logits.shape)}")
        logits = logits.to(self.picks.device, torch.float32).contiguous()
        return self._kernels.sample(logits, torch.zeros_like(self.greedy), noise)[0]

    def follow_picks(self) -> Verdict:
        """Accept for as long as the draft, chain or tree, equals the target's picks."""
        path, lengths, next_tokens = self._kernels.verify_tree(self._nodes, self.picks)
        return Verdict(lengths, next_tokens, path)

    def ratio_test(self, block: bool = False) -> tuple[Tensor, Tensor]:
        """Keep each token of a sampled chain with probability min(1, p / q), or with `block` test each prefix whole.

        The draws are those of `uniform`. Returns the number kept [B], and the residual distribution's logits [B, V].
        """
        if (probs := self.draft.probs) is None:
            raise ValueError("ratio_test() needs a draft with probs")
        return self._kernels.ratio_test(self._nodes, probs, self._logits, self._rows, self._noise(Stream.ACCEPT), block)

    def draw_lengths(self, rates: Tensor) -> Tensor:
        """Draw [B] lengths within the drafts, each above i with probability `rates[i]`. The rates must not increase."""
        rates = rates.to(self.picks.device, torch.float32).flatten().contiguous()
        return self._kernels.draw_lengths(self._nodes.lengths, rates, self._noise(Stream.ACCEPT))


class Acceptor(Checkable):
    """Decides how much of each draft to keep. Its faults fail the requests that it was verifying."""

    lossless: bool = False  # the output has exactly the target's distribution
    trees: bool = False  # it can verify drafts that branch
    # The acceptor emits only the target's picks, so a seed fixes the text whatever is drafted. A sampling proposer
    # then shares the target's noise, so that similar distributions give the same token.
    follows_picks: bool = False
    follows_unsampled: bool = False  # it follows the picks at least for drafts without `probs`
    capturable: bool = False  # `accept` keeps the rules of a `TensorProposer`, so a CUDA graph can replay it

    def accept(self, verification: Verification) -> Verdict:
        raise NotImplementedError(f"{type(self).__name__} must define accept()")
