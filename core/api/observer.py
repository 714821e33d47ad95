"""What the target has committed, as proposers and observers are shown it."""

from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from forerun.core.api.outputs import RequestOutput
from forerun.core.api.plugin import Plugin

Likeliest: TypeAlias = tuple[tuple[int, float], ...]  # the target's best next tokens with their raw probabilities


@dataclass(frozen=True)
class Round:
    """One decode pass of one completion."""

    position: int  # of the committed token that the draft follows, prompt included
    draft: tuple[int, ...]
    parents: tuple[int, ...]  # each node's parent; -1 is the committed token
    path: tuple[int, ...]  # the nodes that were emitted
    logits: Tensor | None  # [1 + nodes, V] raw: after the committed token, then after each node; only if needed
    likeliest: tuple[Likeliest, ...] | None = None  # for the same rows, best first; if needed, and not while idle


@dataclass(frozen=True)
class Span:
    """Consecutive committed positions of one completion, all of which the target has run."""

    request_id: str
    choice: int
    slot: int
    start: int
    tokens: tuple[int | None, ...]  # None where the prompt was given as embeddings
    next_token: int | None  # at the position after the last: the next prompt token, or the newest sample
    hidden: Tensor | None  # [len(tokens), taps * hidden_size], if taps were asked for
    round: Round | None  # the decode pass that ended the span; None in a prompt

    @property
    def new_tokens(self) -> list[int]:
        """The ids that no earlier span held. Joined, they are the completion's tokens so far, prompt included."""
        return [token for token in (*self.tokens[min(self.start, 1) :], self.next_token) if token is not None]


@dataclass(frozen=True)
class Observation:
    """What the target has committed in one step."""

    spans: tuple[Span, ...]  # at most one for each completion


class Observer(Plugin):
    """Watches every request without changing any. An observer that raises is dropped."""

    taps: tuple[int, ...] = ()  # as in `Needs`

    def observe(self, observation: Observation) -> None:
        """Receive each committed position once and in order, even if a preemption computes it again."""

    def finish(self, result: RequestOutput) -> None:
        """Receive each request's final result."""
