"""What the replies of all routes share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from forerun.core.api.outputs import RequestOutput
from forerun.core.chat.reply.reader import ReplyReader
from forerun.core.chat.turn import Turn
from forerun.core.scheduler.request import Request
from forerun.frontends.server.bodies import ChatBody, CompletionBody
from forerun.frontends.server.replies.size import ReplySize
from forerun.frontends.server.vocabulary import Vocabulary

Json: TypeAlias = dict[str, Any]  # logprobs stand in it as functions, which `wire.encode` calls when it gets there


class Counts(NamedTuple):
    """A request's tokens so far."""

    prompt: int
    cached: int  # of the prompt's
    written: int
    reasoning: int  # of the written


class Reply(ABC):
    """Turns the engine's results for one request into a whole JSON reply, or into a stream's events."""

    ending = b""  # of a stream

    def __init__(self, body: ChatBody | CompletionBody, name: str, model: str, vocabulary: Vocabulary) -> None:
        self._body, self._id, self._model, self._vocabulary = body, name, model, vocabulary
        self._created = int(time.time())
        self._latest: dict[int, RequestOutput] = {}  # by prompt
        self._readers: list[ReplyReader] = []  # for each choice of a chat
        self.size = ReplySize(body, self._echoed)

    def begin(self, requests: Sequence[Request], turn: Turn | None) -> None:
        """Take note of the prepared prompts, before any of them runs."""
        self._params, self._prompt_tokens = requests[0].params, sum(one.prompt_length for one in requests)
        if turn and isinstance(body := self._body, ChatBody):
            options = (requests[0].prompt_ids or [], body.stream, body.reasoning_format != "none")
            self._readers = [turn.reader(*options) for _ in range(body.n)]

    def _echoed(self, text: str | None, ids: list[int]) -> str:
        """Return what each choice of a prompt begins with, if the request asks for an echo."""
        return ""

    def add(self, number: int, result: RequestOutput) -> None:
        """Take in what is new for prompt `number`."""
        self._latest[number] = result
        for reader, output in zip(self._readers, result.outputs if self._readers else (), strict=True):
            reader.add(output)

    def _counts(self) -> Counts:
        results = self._latest.values()
        cached, written = (
            sum(one.num_cached_tokens for one in results),
            sum(one.metrics.num_generation_tokens for one in results),
        )
        prompt = sum(one.metrics.num_prompt_tokens for one in results) or self._prompt_tokens
        return Counts(prompt, cached, written, sum(one.message.reasoning_tokens for one in self._readers))

    def _speculation(self) -> Json:
        """The draft counts, under the names that vLLM's clients look for and under llama.cpp's."""
        counts = [result.speculation for result in self._latest.values()]
        drafts = sum(one.drafts for one in counts)
        drafted = sum(one.drafted for one in counts)
        accepted = sum(one.accepted for one in counts)
        figures = {
            "num_spec_steps": drafts,
            "num_draft_tokens": drafted,
            "num_accepted_draft_tokens": accepted,
            "mean_acceptance_length": 1 + accepted / max(drafts, 1),
            "draft_acceptance_rate": accepted / max(drafted, 1),
            "target_passes": sum(one.target_passes for one in counts),
            "lossless": all(one.lossless for one in counts),
        }
        timings = {"draft_n": drafted, "draft_n_accepted": accepted}
        return {"metrics": {"speculative_decoding": figures}, "timings": timings}

    def unsent_bytes(self, number: int) -> int:
        """Estimate how much there is to write for prompt `number`, beside its text."""
        return 0

    @abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> bytes:
        """Return the events that need not wait for the first token."""
        return b""

    @abstractmethod
    def events(self, number: int) -> bytes:
        """Return the events that are due for prompt `number`."""

    def ping(self) -> bytes:
        """Return an event that only shows that the stream is alive, if the API has one."""
        return b""

    @abstractmethod
    def failure(self, error: Exception) -> bytes:
        """Return the events that report an error in a stream that has begun."""
