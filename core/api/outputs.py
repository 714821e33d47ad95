"""What an engine returns. Each result is a snapshot: later steps do not change it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]


class Deferred(NamedTuple):
    """Stands for a field whose value is a slice of a list that is only ever appended to.

    To copy every field at every step would take quadratic time, so a field is copied only if it is read.
    """

    source: list[Any]
    start: int
    end: int
    convert: Callable[[list[Any]], Any] | None = None

    def value(self) -> Any:
        items = self.source[self.start : self.end]
        return self.convert(items) if self.convert else items


class CopiesOnRead:
    """A dataclass's base that swaps a `Deferred` field for its value before anyone can see it."""

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattribute__(self, name: str) -> Any:
            fields = object.__getattribute__(self, "__dict__")
            for key in fields if name == "__dict__" else (name,):
                if type(held := fields.get(key)) is Deferred:
                    fields[key] = held.value()
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True)
class Logprob:
    """One token's log probability and rank at one position."""

    logprob: float  # a logit, in the two logits modes
    rank: int  # from 1
    decoded_token: str | None  # None without a tokenizer


TokenLogprobs: TypeAlias = dict[int, Logprob]  # the token itself first, then the most likely tokens


@dataclass(frozen=True)
class CompletionOutput(CopiesOnRead):
    """One of a request's completions, as far as it has been generated."""

    index: int
    text: str  # only ever grows, so a stream prints what is new
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None  # one for each of `token_ids`
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or stop token that ended it
    # For each of `token_ids`, the proposer that supplied it, or None for the model's own. Equality ignores it.
    drafted_by: list[str | None] = field(compare=False)
    # From `LLM.chat`: the text as an assistant's message, with its `content`, `reasoning` and `tool_calls` apart.
    message: dict[str, Any] | None = field(default=None, compare=False)
    reasoning_tokens: int = 0  # of `token_ids`, from `LLM.chat`


@dataclass(frozen=True)
class ProposerCounts:
    """What became of one proposer's drafts, whichever others drafted the same tokens."""

    accepted: int = 0  # emitted tokens that it had drafted, even if the pass had no row for them
    rejected: int = 0  # tokens of its drafts that were verified, and not emitted


@dataclass(frozen=True)
class SpeculationStats:
    """Counts over decode passes, with or without a draft. A completion's first token comes from its prompt's pass."""

    target_passes: int
    drafts: int  # the passes that had a draft
    emitted: int
    drafted: int
    accepted: int  # drafted tokens that were emitted
    drafted_per_position: list[int]  # by depth below the last committed token
    accepted_per_position: list[int]
    accepted_by: dict[str, int]  # by proposer; a token that several drafted counts for the most confident
    proposer_faults: int
    lossless: bool  # if False, the text is not the model's own
    by_proposer: dict[str, ProposerCounts] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"by_proposer": {}} | state)  # a pickle from an earlier release lacks it

    def of(self, proposer: str) -> ProposerCounts:
        """One proposer's counts, which are 0 if it has not drafted."""
        return self.by_proposer.get(proposer, ProposerCounts())

    @property
    def tokens_per_pass(self) -> float:
        """The mean number of tokens that a pass emits, which is 1 in plain decoding."""
        return self.emitted / self.target_passes if self.target_passes else 1.0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0


@dataclass(frozen=True)
class RequestStateStats:
    """A request's token counts so far, and its times by `time.monotonic`. A time that has yet to come is 0."""

    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    num_prompt_tokens: int = 0
    num_generation_tokens: int = 0  # of all of its completions


@dataclass(frozen=True)
class RequestOutput(CopiesOnRead):
    """A request's prompt and its completions so far."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] | None  # None for a prompt of embeddings
    prompt_logprobs: list[TokenLogprobs | None] | None  # None for the first token, which nothing predicts
    outputs: list[CompletionOutput]
    speculation: SpeculationStats
    finished: bool
    error: str | None  # why it finished with "error"
    error_is_own: bool  # the request's own parameters or processors caused the error, not the model or a plugin
    num_cached_tokens: int  # prompt tokens that the model did not have to run
    metrics: RequestStateStats = field(default=RequestStateStats(), compare=False)


@dataclass(frozen=True)
class EngineStats:
    """An engine's running totals and its current load."""

    speculation: SpeculationStats  # of all requests so far
    acceptor_faults: int
    observer_faults: int
    preemptions: int
    running: int  # completions
    waiting: int
    kv_tokens_used: int  # in whole pages
    kv_tokens_total: int
    kv_bytes_per_token: int  # the cache's bytes over `kv_tokens_total`
    # Summed over all steps: schedule, draft, prefill (passes that held a prompt), verify (all others) and commit.
    # They are the host's seconds, so a GPU's work counts in the phase that waits for it.
    phase_seconds: dict[str, float]
    prompt_tokens: int = 0  # read or found in the prefix cache, once for each request
    generation_tokens: int = 0
    prefix_cache_queries: int = 0  # prompt tokens that were looked up
    prefix_cache_hits: int = 0  # those that were found
    window_tokens_used: int = 0  # in the pages of the layers that free what their sliding window has passed
    window_tokens_total: int = 0
