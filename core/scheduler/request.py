"""A request and its completions, while they run."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from forerun.core.api.observer import Round, Span
from forerun.core.api.outputs import FinishReason, TokenLogprobs
from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import Admission
from forerun.core.logits.processors import Processors
from forerun.core.scheduler.counters import SpecDecodeCounters
from forerun.core.scheduler.text import OutputText

NO_SLOT = -1


class Progress(NamedTuple):
    """How far a completion has come."""

    generated: int = 0
    pieces: int = 0  # of its text
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None


@dataclass(eq=False)
class Request:
    """A prompt with its sampling parameters, and the completions that share it."""

    id: str
    params: SamplingParams
    prompt: str | None
    prompt_ids: list[int] | None
    prompt_embeds: Tensor | None
    max_tokens: int
    stop_ids: frozenset[int]
    lossless: bool
    prompt_logprobs: list[TokenLogprobs | None] | None
    completions: list["Completion"] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)  # of each completion, as of the last step
    counters: SpecDecodeCounters = field(default_factory=SpecDecodeCounters)
    error: str | None = None
    error_is_own: bool = False
    cache_salt: str | None = None
    group: object = field(default_factory=object)  # requests with the same one take their turns as if they were one
    # By label, the proposers that draft for it, each with its options and what it has prepared.
    proposers: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    cached_tokens: int | None = None  # of its prompt, when it first started
    passed: int = 0  # completions that have started ahead of it while it waited for pages
    prompt_read: int = 0  # the furthest that any completion has come
    generated: int = 0  # by all of its completions
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0

    @property
    def embedded(self) -> int:
        """How many leading positions have no ids."""
        return 0 if self.prompt_embeds is None else len(self.prompt_embeds)

    @property
    def prompt_length(self) -> int:
        return self.embedded + len(self.prompt_ids or ())

    @property
    def finished(self) -> bool:
        return all(completion.finish_reason for completion in reversed(self.completions))  # the last start last


@dataclass(eq=False)
class Completion:
    """One of a request's `n` sequences: the unit that is scheduled."""

    request: Request
    choice: int
    seed: int
    # Committed, prompt included. An embedded position holds 0, which only `span` may hide. A request's completions
    # share one list until they start.
    tokens: list[int]
    text: OutputText
    processors: Processors
    slot: int = NO_SLOT
    computed: int = 0  # positions whose KV is in the cache
    cached: dict[str, int] = field(default_factory=dict)  # rows that each proposer found in the pages it began with
    proposers_lost: int = 0  # that no longer follow it
    drafted_by: list[str | None] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.request.prompt_length

    @property
    def decoding(self) -> bool:
        """Whether all of its tokens but the newest sample have been run."""
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    @property
    def prefill_end(self) -> int:
        """Where its prefill ends. A resumed one leaves its newest sample, to meet the draft that it would have met."""
        return len(self.tokens) - (self.generated > 0)

    @property
    def scores_prompt(self) -> bool:
        """Whether it has prompt logprobs still to compute for its request."""
        scored = self.request.prompt_logprobs
        return scored is not None and self.choice == 0 and len(scored) < self.request.prompt_length

    def note_progress(self) -> None:
        ending = (self.finish_reason, self.stop_reason)
        progress = Progress(self.generated, len(self.text.pieces), self.cumulative_logprob, *ending)
        self.request.progress[self.choice] = progress

    def admission(self, proposer: str, with_embeds: bool) -> Admission:
        """Describe the completion to a proposer, with copies of whatever the proposer could change."""
        request = self.request
        options, prepared = request.proposers[proposer]
        return Admission(
            slot=self.slot,
            request_id=request.id,
            choice=self.choice,
            params=request.params.clone(),
            prompt_length=request.prompt_length,
            max_length=request.prompt_length + request.max_tokens,
            embedded=request.embedded,
            prompt_embeds=request.prompt_embeds.clone() if with_embeds and request.prompt_embeds is not None else None,
            options=options,
            prepared=prepared,
        )

    def span(self, start: int, hidden: Tensor | None, last_round: Round | None) -> Span:
        """Return the computed positions from `start`, as plugins see them."""
        without_ids = max(0, min(self.request.embedded, self.computed + 1) - start)
        known = [*[None] * without_ids, *self.tokens[start + without_ids : self.computed + 1]]
        return Span(self.request.id, self.choice, self.slot, start, tuple(known[:-1]), known[-1], hidden, last_round)
