"""Runs a validated request through the engine."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any

from starlette.responses import Response

from forerun.core.api.outputs import RequestOutput
from forerun.core.engine.async_engine import AsyncEngine
from forerun.core.errors import ConfigError, ForerunError, RequestError
from forerun.frontends.server import wire
from forerun.frontends.server.bodies import ChatBody, CompletionBody, HeadBody
from forerun.frontends.server.embeds import read_embeds
from forerun.frontends.server.metrics import Metrics
from forerun.frontends.server.options import ServerOptions
from forerun.frontends.server.replies import ChatReply, CompletionReply, Json, Reply
from forerun.frontends.server.vocabulary import Vocabulary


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

    async def _prompts(self, body: ChatBody | CompletionBody) -> tuple[list[Any], Reply]:
        if isinstance(body, ChatBody):
            messages = [message.for_template() for message in body.messages]
            prompt = await self.engine.chat_prompt(messages, **body.template_options())
            return [prompt], ChatReply(body, self.name, self._vocabulary, [])
        if body.embeds() and not self.options.enable_prompt_embeds:
            message = "'prompt_embeds' is off; start the server with --enable-prompt-embeds"
            raise wire.Refusal(400, message, param="prompt_embeds")
        tensors = [await asyncio.to_thread(read_embeds, text) for text in body.embeds()]
        lengths = [tensor.shape[-2] if tensor.ndim > 1 else 0 for tensor in tensors]
        prompts = [*({"prompt_embeds": tensor} for tensor in tensors), *body.prompts()]
        return prompts, CompletionReply(body, self.name, self._vocabulary, lengths)

    async def _run(self, body: ChatBody | CompletionBody) -> AsyncGenerator[list[Json]]:
        """Yield a stream's chunks in batches as they come, or else one batch that holds the whole reply."""
        count = 1 if isinstance(body, ChatBody) else len(body.prompts()) + len(body.embeds())
        with self._queued(count * body.n), self.metrics.request() as record:
            params = body.params()
            prompts, reply = await self._prompts(body)
            streams = [self.engine.generate({**prompt, "cache_salt": body.cache_salt}, params) for prompt in prompts]
            finished: dict[int, RequestOutput] = {}
            async with aclosing(_merged(streams)) as results:
                async for number, result in results:
                    record(result)
                    if result.error:
                        raise wire.Refusal(400 if result.error_is_own else 500, result.error)
                    finished |= {number: result} if result.finished else {}
                    if body.stream:
                        yield reply.chunks(number, result, last=len(finished) == count)
        if not body.stream:
            yield [reply.whole([finished[number] for number in range(count)])]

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

    def answer(self, body: ChatBody | CompletionBody) -> Response:
        self.require_model(body.model)
        return wire.streamed(self._run(body)) if body.stream else wire.whole(self._run(body))
