"""Replies with choices, in OpenAI's forms. A whole reply is the same as a stream with one piece for each choice."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import partial

from forerun.core.api.outputs import CompletionOutput, FinishReason, RequestOutput, TokenLogprobs
from forerun.frontends.server import wire
from forerun.frontends.server.bodies import ChatBody, CompletionBody
from forerun.frontends.server.replies.base import Json, Reply
from forerun.frontends.server.vocabulary import TextOffsets, Vocabulary

_LEAST = -9999.0  # JSON has no minus infinity


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST else _LEAST


def best(row: TokenLogprobs, count: int) -> list[int]:
    return sorted(row, key=lambda token: -row[token].logprob)[: None if count == -1 else count]


@dataclass
class Choice:
    """What one choice has gained since its last piece was sent."""

    index: int
    text: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    rows: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    begun: bool = False
    ended: bool = False
    offsets: TextOffsets | None = None

    def add(self, output: CompletionOutput) -> None:
        self.text += [output.text] if output.text else []
        self.tokens += output.token_ids
        self.rows += output.logprobs or ()
        self.finish_reason, self.stop_reason = output.finish_reason, output.stop_reason

    def mark_sent(self) -> None:
        self.text, self.tokens, self.rows = [], [], []
        self.begun, self.ended = True, bool(self.finish_reason)


class ChoicesReply(Reply):
    """A reply to a chat or completion request."""

    _prefix: str  # of the reply's id
    _kinds: tuple[str, str]  # the "object" of a whole reply, and of a chunk
    ending = b"data: [DONE]\n\n"

    def __init__(self, body: ChatBody | CompletionBody, name: str, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(body, name, model, vocabulary)
        kind = self._kinds[body.stream]
        self._head = {"id": f"{self._prefix}-{name}", "object": kind, "created": self._created, "model": model}
        self._first: dict[int, RequestOutput] = {}  # by prompt; only the first result has the prompt's logprobs
        self._choices = [Choice(index) for index in range(body.prompt_count() * body.n)]
        self._silent = body.token_limit() == 0  # the engine wrote a token, as it must, but none was asked for
        self._open = body.prompt_count()

    @abstractmethod
    def _piece(self, first: RequestOutput, choice: Choice) -> Json:
        """Return the fields of a choice that hold what has not been sent yet."""

    def _about_prompt(self) -> Json:
        """Return what a whole reply, or a stream's first chunk, holds beside its choices."""
        return {}

    def add(self, number: int, result: RequestOutput) -> None:
        super().add(number, result)
        self._first.setdefault(number, result)
        self._open -= result.finished
        for output in result.outputs:
            choice = self._choices[number * self._body.n + output.index]
            if not self._silent:
                choice.add(output)
            elif output.finish_reason:
                choice.finish_reason = "length"

    def _take(self, index: int) -> Json:
        choice = self._choices[index]
        piece = {"index": index, **self._piece(self._first[index // self._body.n], choice)}
        piece |= {"finish_reason": piece.get("finish_reason", choice.finish_reason), "stop_reason": choice.stop_reason}
        piece |= {"token_ids": choice.tokens} if self._body.return_token_ids else {}
        choice.mark_sent()
        return piece

    def _has_text(self, index: int) -> bool:
        return bool(self._choices[index].text)

    def _due(self, choice: Choice) -> bool:
        shown = bool(self._has_text(choice.index) or choice.rows or self._body.return_token_ids)
        enough = len(choice.tokens) >= (self._body.stream_interval if choice.begun else 1)
        return not choice.ended and bool(choice.finish_reason or (shown and enough))

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._vocabulary.text_of(token)

    def _prompt_row(self, row: TokenLogprobs) -> Json:
        most, own = self._body.prompt_logprobs or 0, next(iter(row))
        return {
            str(token): {"logprob": finite(one.logprob), "rank": one.rank, "decoded_token": one.decoded_token}
            for token, one in row.items()
            if token == own or most == -1 or one.rank <= most
        }

    def _prompt_fields(self, first: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": first.prompt_token_ids} if self._body.return_token_ids else {}
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [row and partial(self._prompt_row, row) for row in first.prompt_logprobs or ()]
        return fields

    def _usage(self) -> Json:
        usage = self._counts()
        written = 0 if self._silent else usage.written
        predicted = [one.speculation.of("prediction") for one in self._latest.values()]
        details = {
            "reasoning_tokens": usage.reasoning,
            "accepted_prediction_tokens": sum(one.accepted for one in predicted),
            "rejected_prediction_tokens": sum(one.rejected for one in predicted),
        }
        counts = {"prompt_tokens": usage.prompt, "completion_tokens": written, "total_tokens": usage.prompt + written}
        return counts | {"prompt_tokens_details": {"cached_tokens": usage.cached}, "completion_tokens_details": details}

    def _indices(self, number: int) -> range:
        return range(number * self._body.n, (number + 1) * self._body.n)

    def unsent_bytes(self, number: int) -> int:
        choices = [self._choices[index] for index in self._indices(number)]
        prompt = 0 if all(choice.begun for choice in choices) else self.size.per_prompt[number]
        return prompt + sum(len(choice.tokens) for choice in choices) * max(self.size.per_token, 1)

    def whole(self) -> Json:
        choices = [self._take(index) for index in range(len(self._choices))]
        return self._head | {"choices": choices, "usage": self._usage()} | self._speculation() | self._about_prompt()

    def events(self, number: int) -> bytes:
        """Return the chunks that are due for prompt `number`. The stream's final chunk has the counts."""
        options, last = self._body.stream_options, not self._open
        indices = self._indices(number)
        opening = not any(self._choices[index].begun for index in indices)
        chunks = [self._head | {"choices": [self._take(index)]} for index in indices if self._due(self._choices[index])]
        if opening and chunks:
            chunks[0] |= self._about_prompt()
        if options and (options.include_usage or options.continuous_usage_stats):
            usage = self._usage() if options.continuous_usage_stats else None
            chunks = [chunk | {"usage": usage} for chunk in chunks]
            chunks += [self._head | {"choices": [], "usage": self._usage()}] if last and options.include_usage else []
        if last and chunks:
            chunks[-1] |= self._speculation()
        return wire.events(chunks)

    def failure(self, error: Exception) -> bytes:
        return wire.events([wire.error_body(error)])
