"""The protocol for proposers that are neural networks. The core batches, pads and captures their passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from forerun.core.api.plugin import Model
from forerun.core.api.proposer import Draft, Proposer
from forerun.core.attention.buffers import Places


@dataclass(frozen=True)
class Reading:
    """T rows of committed text, from several requests. Some may be padding, whose KV goes to a scratch page.

    With taps, a row is a position that the target has run, and its token is the one that *follows* it. Without, a row
    is a token, up to the newest; a prompt of embeddings has no such rows.
    """

    tokens: Tensor  # [T] int64
    hidden: Tensor | None  # [T, taps * hidden_size]
    places: Places
    last: Tensor  # [B] each request's last row; empty if no draft follows
    _overlay: Callable[[Tensor], None]

    def overlay(self, embeddings: Tensor) -> Tensor:
        """Write prompt embeddings over their rows of `embeddings` [T, n]; zeros without `Needs.prompt_embeds`."""
        self._overlay(embeddings)
        return embeddings


@dataclass(frozen=True)
class Frontier:
    """A call for the drafts of B requests, all of whose rows have been read. Some may be padding, with a limit of 0."""

    slots: Tensor  # [B] int64; `max_num_seqs` for padding
    last_tokens: Tensor  # [B] int64
    limits: Tensor  # [B] int64 most nodes for each request
    width: int  # at least the greatest limit
    _place: Callable[[int, int, Tensor | None], Places]
    _sample: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    _promising: Callable[[Tensor], bool]
    _run_next: Callable[[Model, int, Sequence[tuple[int, float]]], Tensor]

    def place(self, start: int, count: int = 1, parents: Tensor | None = None) -> Places:
        """Places for [B * count] rows: each request's temporary rows from `start` on, which follow those it has read.

        They form a chain, or else the tree that `parents` [B, start + count] gives. A request has room for its limit
        plus `Needs.lookahead` of them, and any more are padding. Each call overwrites the places of the last.
        """
        return self._place(start, count, parents)

    def run_next(self, model: Model, token: int, guesses: Sequence[tuple[int, float]] = ()) -> Tensor:
        """Return the logits [V] after a lone request's last token, then after each that you draft, in the target's KV.

        A pass also runs what may follow: your `guesses`, as a chain of tokens with their chances, and those of the
        engine's other proposers. A token that was guessed needs no pass. Use this or `place` for a draft, not both.
        """
        return self._run_next(model, token, guesses)

    def sample(self, logits: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """As `Proposal.sample`, for [B, V] logits."""
        return self._sample(logits, depth)

    def promising(self, confidence: Tensor) -> bool:
        """Whether chains with this `confidence` [B, nodes so far] are worth another node. Always True on a GPU."""
        return self._promising(confidence)


class TensorProposer(Proposer):
    """A proposer that runs on the device alone. Define `read` and `draft` instead of `propose`.

    Both may use `Needs.kv_layers`. CUDA graphs record them and replay them without Python, so they must not read a
    tensor's values, make one from host data, or depend on anything that changes between calls but tensors' contents.
    """

    capturable: bool = True  # if False, `read` and `draft` always run as Python

    def read(self, reading: Reading) -> Any:
        """Take in committed rows, in order, though some may come twice. Returns whatever `draft` needs of them."""

    def draft(self, frontier: Frontier, state: Any) -> Draft:
        """Draft for each request. `state` is what `read` has just returned."""
        raise NotImplementedError(f"{type(self).__name__} must define draft()")
