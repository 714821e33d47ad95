"""Writes results in OpenAI's forms. A whole reply is the same as a stream with one piece for each choice."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from forerun.core.api.outputs import CompletionOutput, RequestOutput, TokenLogprobs
from forerun.frontends.server.bodies import ChatBody, CompletionBody
from forerun.frontends.server.vocabulary import TextOffsets, Vocabulary

Json: TypeAlias = dict[str, Any]
_LEAST = -9999.0  # JSON has no minus infinity


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST else _LEAST


def _best(row: TokenLogprobs, count: int) -> list[int]:
    return sorted(row, key=lambda token: -row[token].logprob)[:count]


@dataclass
class _Sent:
    """How much of one choice has been sent to the client."""

    characters: int = 0
    tokens: int = 0
    begun: bool = False
    finished: bool = False
    offsets: TextOffsets = field(default_factory=TextOffsets)


class Reply(ABC):
    """Turns the engine's results for one request into a whole JSON reply, or into a stream's chunks."""

    _prefix: str  # of the reply's id
    _kinds: tuple[str, str]  # the "object" of a whole reply, and of a chunk

    def __init__(self, body: ChatBody | CompletionBody, model: str, vocabulary: Vocabulary, lengths: list[int]) -> None:
        """`lengths` are those of the prompts that are embeddings, which come first."""
        self._body, self._vocabulary, self._lengths = body, vocabulary, lengths
        self._head = {
            "id": f"{self._prefix}-{uuid.uuid4().hex}",
            "object": self._kinds[body.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._results: dict[int, RequestOutput] = {}
        self._sent: dict[int, _Sent] = {}
        self._silent = body.max_tokens == 0  # the engine wrote a token, as it must, but none was asked for

    @abstractmethod
    def _piece(self, result: RequestOutput, output: CompletionOutput, sent: _Sent) -> Json:
        """Return the fields of a choice that hold what has not been sent yet."""

    def _choices(self, number: int, result: RequestOutput) -> Iterator[Json]:
        self._results[number] = result
        for output in result.outputs:
            sent = self._sent.setdefault(index := number * self._body.n + output.index, _Sent())
            if self._silent and output.finish_reason:
                output = CompletionOutput(output.index, "", [], output.logprobs and [], None, "length", None, [])
            grown = len(output.text) > sent.characters or len(output.logprobs or ()) > sent.tokens
            if (grown or output.finish_reason) and not sent.finished:
                reasons = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
                yield {"index": index, **self._piece(result, output, sent), **reasons}
                sent.characters, sent.tokens = len(output.text), len(output.token_ids)
                sent.begun, sent.finished = True, bool(output.finish_reason)

    def _prompt_logprobs(self, result: RequestOutput) -> Json:
        def entries(row: TokenLogprobs) -> Json:
            return {
                str(token): {"logprob": _finite(one.logprob), "rank": one.rank, "decoded_token": one.decoded_token}
                for token, one in row.items()
                if token == next(iter(row)) or one.rank <= (self._body.prompt_logprobs or 0)
            }

        if self._body.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": [row and entries(row) for row in result.prompt_logprobs or ()]}

    def _usage(self) -> Json:
        results = self._results.items()
        prompt = sum(len(one.prompt_token_ids) if one.prompt_token_ids else self._lengths[n] for n, one in results)
        written = 0 if self._silent else sum(len(output.token_ids) for _, one in results for output in one.outputs)
        details = {"cached_tokens": sum(one.num_cached_tokens for _, one in results)}
        counts = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        return counts | {"prompt_tokens_details": details}

    def _speculation(self) -> Json:
        """The draft counts, under the names that vLLM's clients look for and under llama.cpp's."""
        counts = [result.speculation for result in self._results.values()]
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

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        choices = [choice for number, result in enumerate(results) for choice in self._choices(number, result)]
        return self._head | {"choices": choices, "usage": self._usage()} | self._speculation()

    def chunks(self, number: int, result: RequestOutput, last: bool) -> list[Json]:
        """Return the chunks for a new result of prompt `number`. The `last` result's final chunk has the counts."""
        options = self._body.stream_options
        chunks: list[Json] = [self._head | {"choices": [choice]} for choice in self._choices(number, result)]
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

    def _entry(self, row: TokenLogprobs, token: int) -> Json:
        text, data = self._vocabulary.text_of(token), self._vocabulary.bytes_of(token)
        return {"token": text, "logprob": _finite(row[token].logprob), "bytes": list(data)}

    def _top_logprobs(self, row: TokenLogprobs) -> Json:
        return {"top_logprobs": [self._entry(row, token) for token in _best(row, self._body.top_logprobs)]}

    def _echo(self) -> str:
        last = self._body.messages[-1]
        if not self._body.echo or last.role != "assistant":
            return ""
        return last.content if isinstance(last.content, str) else "\n".join(part.text for part in last.content)

    def _piece(self, result: RequestOutput, output: CompletionOutput, sent: _Sent) -> Json:
        text = output.text[sent.characters :]
        message = {"content": text} if sent.begun else {"role": "assistant", "content": self._echo() + text}
        logprobs = None
        if output.logprobs is not None:
            pairs = zip(output.token_ids[sent.tokens :], output.logprobs[sent.tokens :], strict=True)
            logprobs = {"content": [self._entry(row, token) | self._top_logprobs(row) for token, row in pairs]}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        return super().whole(results) | self._prompt_logprobs(results[0])


class CompletionReply(Reply):
    """The reply to a completion request."""

    _prefix = "cmpl"
    _kinds = ("text_completion", "text_completion")
    _body: CompletionBody

    def _top_logprobs(self, row: TokenLogprobs, token: int) -> Json:
        shown = [*_best(row, self._body.logprobs or 0), token]
        return {self._vocabulary.text_of(one): _finite(row[one].logprob) for one in shown}

    def _logprobs(self, tokens: Sequence[int], rows: Sequence[TokenLogprobs | None], sent: _Sent) -> Json:
        offsets = sent.offsets.advance(self._vocabulary, tokens)
        pairs = list(zip(tokens, rows, strict=True))
        return {
            "tokens": [self._vocabulary.text_of(token) for token in tokens],
            "token_logprobs": [row and _finite(row[token].logprob) for token, row in pairs],
            "top_logprobs": [row and self._top_logprobs(row, token) for token, row in pairs],
            "text_offset": offsets,
        }

    def _piece(self, result: RequestOutput, output: CompletionOutput, sent: _Sent) -> Json:
        text, tokens = output.text[sent.characters :], output.token_ids[sent.tokens :]
        rows: list[TokenLogprobs | None] = [*(output.logprobs or [])[sent.tokens :]]
        if self._body.echo and not sent.begun:
            prompt = result.prompt_token_ids or []
            said = result.prompt or b"".join(map(self._vocabulary.bytes_of, prompt)).decode(errors="replace")
            text, tokens, rows = said + text, prompt + tokens, [*(result.prompt_logprobs or ()), *rows]
        sent.offsets.add_text(text)
        logprobs = None if self._body.logprobs is None else self._logprobs(tokens, rows, sent)
        return {"text": text, "logprobs": logprobs, **self._prompt_logprobs(result)}
