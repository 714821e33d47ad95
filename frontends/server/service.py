"""Runs a validated request through the engine."""

import asyncio
import itertools
import math
import os
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.responses import Response

from forerun.core.api.outputs import RequestOutput
from forerun.core.api.params import SamplingParams
from forerun.core.chat.turn import Turn
from forerun.core.engine.async_engine import AsyncEngine
from forerun.core.errors import ConfigError, ForerunError, RequestError
from forerun.core.scheduler.request import Request
from forerun.frontends.server import wire
from forerun.frontends.server.bodies import ChatBody, CompletionBody, HeadBody
from forerun.frontends.server.embeds import read_embeds
from forerun.frontends.server.metrics import Metrics
from forerun.frontends.server.options import ServerOptions
from forerun.frontends.server.replies.base import Reply
from forerun.frontends.server.tokenizing import Tokenizing
from forerun.frontends.server.vocabulary import Vocabulary

_QUICK_BYTES = 1 << 16  # of a reply; so much is written in a few milliseconds


@dataclass(frozen=True)
class Arrival:
    """A request's id in the log and in its reply, and when it came, by `time.monotonic`."""

    name: str
    shown_name: str
    time: float
    turn: AbstractAsyncContextManager[Any]  # held while its prompts are prepared


def _whole(reply: Reply) -> bytes:
    return wire.encode(reply.whole())


async def _written(size: int, write: Callable[..., bytes], *arguments: Any) -> bytes:
    """Write a large piece on a thread. A small one does not wait for one, as they may all be busy."""
    return write(*arguments) if size < _QUICK_BYTES else await asyncio.to_thread(write, *arguments)


async def _merged(streams: Sequence[AsyncGenerator[RequestOutput]]) -> AsyncGenerator[tuple[int, RequestOutput]]:
    """Yield the results of all streams as they come, each with its stream's number."""
    waiting = {asyncio.ensure_future(anext(stream)): number for number, stream in enumerate(streams)}
    try:
        while waiting:
            for task in (await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED))[0]:
                number, result = waiting.pop(task), task.result()
                if not result.finished:
                    waiting[asyncio.ensure_future(anext(streams[number]))] = number
                yield number, result
    finally:
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        for stream in streams:
            await stream.aclose()


class Service:
    """The work behind the routes: one engine, its limit on open completions, and its metrics."""

    def __init__(self, engine: AsyncEngine, model: str, options: ServerOptions) -> None:
        if engine.tokenizer is None:
            raise ConfigError(f"{model!r} has no tokenizer, which a server needs; name one with --tokenizer")
        self.engine, self.options = engine, options
        self.names = options.model_names(model)
        self.name = self.names[0]
        self.metrics = Metrics(self.name)
        self._vocabulary = Vocabulary(engine.tokenizer)
        self.tokenizing = Tokenizing(engine._model, engine.max_model_len, engine._engine._core.dialect)
        self._defaults = engine._model.sampling_defaults
        self._numbers = itertools.count()
        self._open = 0  # completions that are running or waiting

    def require_model(self, name: str | None) -> None:
        if name not in (None, *self.names):
            message = f"the model {name!r:.80} is not served; ask for {self.name!r}"
            raise wire.Refusal(404, message, param="model", code="model_not_found")

    @contextmanager
    def _queued(self, choices: int) -> Iterator[None]:
        if choices > (most := self.options.max_queue):
            problem = f"this server takes at most {most} completions at once"
            raise RequestError(f"{problem}; lower 'n', or send fewer prompts")
        if self._open + choices > most:
            raise wire.Refusal(429, f"the server has {self._open} of its {most} completions open; try again shortly")
        self._open += choices
        try:
            yield
        finally:
            self._open -= choices

    async def _prompts(self, body: CompletionBody) -> AsyncGenerator[dict[str, Any]]:
        """Yield the prompts one at a time, embeddings first."""
        if body.embeds() and not self.options.enable_prompt_embeds:
            message = "'prompt_embeds' is off; start the server with --enable-prompt-embeds"
            raise wire.Refusal(400, message, param="prompt_embeds")
        numbers = 0
        for text in body.embeds():
            tensor = await asyncio.to_thread(read_embeds, text)
            # A few bytes can declare a large sparse tensor. The engine refuses one past the context before it is dense.
            if tensor.ndim > 1 and (tensor.shape[-2] <= self.engine.max_model_len or body.truncate_prompt_tokens):
                numbers += math.prod(tensor.shape)
            if numbers > (most := self.options.body_limit):
                raise wire.Refusal(400, f"'prompt_embeds' holds more than {most} numbers; send less", "prompt_embeds")
            yield {"prompt_embeds": tensor}
        for prompt in body.prompts():
            yield prompt

    async def _chat_prompt(self, body: ChatBody, turn: Turn) -> AsyncGenerator[dict[str, Any]]:
        context = None if body.truncate_prompt_tokens else self.engine.max_model_len
        if context is None:
            self.tokenizing.check_length(turn.text)
        yield await asyncio.to_thread(turn.prompt, body.add_special_tokens, context)

    async def _prepare(
        self, body: ChatBody | CompletionBody, params: SamplingParams, name: str, reply: Reply
    ) -> list[Request]:
        """Check every prompt before any runs, and one by one, so that other requests get their turns."""
        requests, turn = [], None
        if isinstance(body, ChatBody):
            turn = await asyncio.to_thread(self.tokenizing.turn, body, body.thinking_token_budget)
            params, each = await asyncio.to_thread(turn.constrained, params), self._chat_prompt(body, turn)
        else:
            each = self._prompts(body)
        async with aclosing(each) as prompts:
            async for prompt in prompts:
                if body.truncate_prompt_tokens:
                    self.tokenizing.check_length(prompt.get("prompt", ""))
                unique = f"{name}-{next(self._numbers)}"  # a client may give two requests one name
                requests.append(request := await self.engine._prepare(prompt | body.prompt_options(), params, unique))
                request.group = requests[0].group
                reply.size.add(request)
        reply.size.shorten(requests)
        if most := body.soft_limit(self._defaults):
            for request in requests:
                request.max_tokens = min(request.max_tokens, max(most, body.min_tokens))
        await asyncio.to_thread(reply.begin, requests, turn)
        return requests

    async def _run(self, body: ChatBody | CompletionBody, reply: Reply, arrival: Arrival) -> AsyncGenerator[bytes]:
        """Yield a stream's events in batches as they come, or else the whole reply."""
        count = body.prompt_count()
        with self.metrics.counting_failures(), self._queued(count * body.n):
            params = await asyncio.to_thread(body.params, self._defaults)
            async with arrival.turn:
                requests = await self._prepare(body, params, arrival.name, reply)
            if body.stream and (opening := reply.opening()):
                yield opening
            streams = [self.engine._run(request) for request in requests]
            with self.metrics.following(count, body.n, arrival.time) as meters:
                async with aclosing(_merged(streams)) as results:
                    async for number, result in results:
                        meters[number].record(result)
                        if result.error:
                            raise wire.Refusal(400 if result.error_is_own else 500, result.error)
                        reply.add(number, result)
                        if body.stream:
                            yield await _written(reply.unsent_bytes(number), reply.events, number)
            if not body.stream:
                yield await _written(sum(map(reply.unsent_bytes, range(count))), _whole, reply)

    async def replace_head(self, body: HeadBody) -> None:
        if (folder := self.options.heads_dir) is None:
            raise wire.Refusal(404, "replacing the head is off; start the server with --heads-dir")
        path = os.path.realpath(folder / body.head.replace("\0", "?").encode(errors="replace").decode())
        if not (Path(path).is_relative_to(folder.resolve()) and os.path.isdir(path)):
            raise wire.Refusal(400, f"the server's --heads-dir has no folder {body.head!r:.80}; name one in it", "head")
        try:
            await self.engine.replace_head(path, method=body.method)
        except ForerunError as error:
            raise wire.Refusal(400, str(error), "head") from None

    def answer(self, body: ChatBody | CompletionBody, kind: Callable[..., Reply], arrival: Arrival) -> Response:
        """`kind` makes the reply, from the arguments of a `Reply`."""
        self.require_model(body.model)
        reply = kind(body, arrival.shown_name, self.name, self._vocabulary)
        written = self._run(body, reply, arrival)
        return wire.streamed(written, reply) if body.stream else wire.whole(written)
