"""Writes results in OpenAI's forms. A whole reply is the same as a stream with one piece for each choice."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from forerun.core.api.outputs import CompletionOutput, FinishReason, RequestOutput, TokenLogprobs
from forerun.core.api.params import SamplingParams
from forerun.frontends.server.bodies import ChatBody, CompletionBody
from forerun.frontends.server.reply_size import ReplySize
from forerun.frontends.server.vocabulary import TextOffsets, Vocabulary

Json: TypeAlias = dict[str, Any]  # logprobs stand in it as functions, which `wire.encode` calls when it gets there
_LEAST = -9999.0  # JSON has no minus infinity


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST else _LEAST


def _best(row: TokenLogprobs, count: int) -> list[int]:
    return sorted(row, key=lambda token: -row[token].logprob)[: None if count == -1 else count]


@dataclass
class _Choice:
    """What one choice has gained since its last piece was sent."""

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


class Reply(ABC):
    """Turns the engine's results for one request into a whole JSON reply, or into a stream's chunks."""

    _prefix: str  # of the reply's id
    _kinds: tuple[str, str]  # the "object" of a whole reply, and of a chunk

    def __init__(
        self, body: ChatBody | CompletionBody, params: SamplingParams, name: str, model: str, vocabulary: Vocabulary
    ) -> None:
        self._body, self._params, self._vocabulary = body, params, vocabulary
        kind = self._kinds[body.stream]
        self._head = {"id": f"{self._prefix}-{name}", "object": kind, "created": int(time.time()), "model": model}
        self._first: dict[int, RequestOutput] = {}  # by prompt; only the first result has the prompt's logprobs
        self._latest: dict[int, RequestOutput] = {}
        self._choices = [_Choice() for _ in range(body.prompt_count() * body.n)]
        self._silent = body.token_limit() == 0  # the engine wrote a token, as it must, but none was asked for
        self._open = body.prompt_count()
        self.size = ReplySize(body, self._echoed)

    @abstractmethod
    def _echoed(self, text: str | None, ids: list[int]) -> str:
        """Return what each choice of a prompt begins with, if the request asks for an echo."""

    @abstractmethod
    def _piece(self, first: RequestOutput, choice: _Choice) -> Json:
        """Return the fields of a choice that hold what has not been sent yet."""

    def _about_prompt(self) -> Json:
        """Return what a whole reply, or a stream's first chunk, holds beside its choices."""
        return {}

    def add(self, number: int, result: RequestOutput) -> None:
        """Take in what is new for prompt `number`."""
        self._first.setdefault(number, result)
        self._latest[number] = result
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
        piece |= {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        piece |= {"token_ids": choice.tokens} if self._body.return_token_ids else {}
        choice.mark_sent()
        return piece

    def _due(self, choice: _Choice) -> bool:
        shown = bool(choice.text or choice.rows or self._body.return_token_ids)
        enough = len(choice.tokens) >= (self._body.stream_interval if choice.begun else 1)
        return not choice.ended and bool(choice.finish_reason or (shown and enough))

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._vocabulary.text_of(token)

    def _prompt_row(self, row: TokenLogprobs) -> Json:
        most, own = self._body.prompt_logprobs or 0, next(iter(row))
        return {
            str(token): {"logprob": _finite(one.logprob), "rank": one.rank, "decoded_token": one.decoded_token}
            for token, one in row.items()
            if token == own or most == -1 or one.rank <= most
        }

    def _prompt_fields(self, first: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": first.prompt_token_ids} if self._body.return_token_ids else {}
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [row and partial(self._prompt_row, row) for row in first.prompt_logprobs or ()]
        return fields

    def _usage(self) -> Json:
        results = self._latest.values()
        prompt = sum(one.metrics.num_prompt_tokens for one in results)
        written = 0 if self._silent else sum(one.metrics.num_generation_tokens for one in results)
        details = {"cached_tokens": sum(one.num_cached_tokens for one in results)}
        counts = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        return counts | {"prompt_tokens_details": details}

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

    def _indices(self, number: int) -> range:
        return range(number * self._body.n, (number + 1) * self._body.n)

    def unsent_bytes(self, number: int) -> int:
        """Estimate how much there is to write for prompt `number`."""
        choices = [self._choices[index] for index in self._indices(number)]
        prompt = 0 if all(choice.begun for choice in choices) else self.size.per_prompt[number]
        return prompt + sum(len(choice.tokens) for choice in choices) * max(self.size.per_token, 1)

    def whole(self) -> Json:
        choices = [self._take(index) for index in range(len(self._choices))]
        return self._head | {"choices": choices, "usage": self._usage()} | self._speculation() | self._about_prompt()

    def chunks(self, number: int) -> list[Json]:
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
        return chunks


class ChatReply(Reply):
    """The reply to a chat request."""

    _prefix = "chatcmpl"
    _kinds = ("chat.completion", "chat.completion.chunk")
    _body: ChatBody

    def _echoed(self, text: str | None, ids: list[int]) -> str:
        return self._body.echoed()

    def _entry(self, row: TokenLogprobs, token: int) -> Json:
        data = self._vocabulary.bytes_of(token)
        return {"token": self._name(token), "logprob": _finite(row[token].logprob), "bytes": list(data)}

    def _row(self, row: TokenLogprobs, token: int) -> Json:
        best = [self._entry(row, one) for one in _best(row, self._body.top_logprobs)]
        return self._entry(row, token) | {"top_logprobs": best}

    def _piece(self, first: RequestOutput, choice: _Choice) -> Json:
        text = "".join(choice.text)
        message = {"content": text} if choice.begun else {"role": "assistant", "content": self._body.echoed() + text}
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": [partial(self._row, *pair) for pair in zip(choice.rows, choice.tokens, strict=True)]}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _about_prompt(self) -> Json:
        text = {"prompt_text": self._first[0].prompt} if self._body.return_prompt_text else {}
        return self._prompt_fields(self._first[0]) | text


class CompletionReply(Reply):
    """The reply to a completion request."""

    _prefix = "cmpl"
    _kinds = ("text_completion", "text_completion")
    _body: CompletionBody

    def _echoed(self, text: str | None, ids: list[int]) -> str:
        if text and not self._body.truncate_prompt_tokens:
            return text
        return b"".join(map(self._vocabulary.bytes_of, ids)).decode(errors="replace")

    def _row(self, row: TokenLogprobs, token: int) -> Json:
        shown = [*_best(row, self._body.logprobs or 0), token]
        named: Json = {}
        for one in shown:  # of two tokens with one text, the likelier stands
            named.setdefault(self._name(one), _finite(row[one].logprob))
        return named

    def _logprobs(
        self, tokens: Sequence[int], rows: Sequence[TokenLogprobs | None], offsets: Callable[[], list[int]]
    ) -> Json:
        pairs = list(zip(tokens, rows, strict=True))
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [row and _finite(row[token].logprob) for token, row in pairs],
            "top_logprobs": [row and partial(self._row, row, token) for token, row in pairs],
            "text_offset": offsets(),
        }

    def _piece(self, first: RequestOutput, choice: _Choice) -> Json:
        text, tokens = "".join(choice.text), choice.tokens
        rows: Sequence[TokenLogprobs | None] = choice.rows
        prompt, said = first.prompt_token_ids or [], None
        if self._body.echo and not choice.begun:
            said = self._echoed(first.prompt, prompt)
            text, tokens, rows = said + text, prompt + tokens, [*(first.prompt_logprobs or ()), *rows]
        piece: Json = {"text": text, "logprobs": None}
        if self._body.logprobs is not None:
            offsets = choice.offsets = choice.offsets or TextOffsets(self._vocabulary, prompt, self._params)
            piece["logprobs"] = partial(self._logprobs, tokens, rows, partial(offsets.advance, choice.tokens, said))
        return piece if choice.begun else piece | self._prompt_fields(first)
