"""The HTTP beneath the routes: errors in OpenAI's shape, and clients that leave."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, Protocol

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.core.errors import ContextLengthError, EngineDeadError, RequestError
from forerun.frontends.server.logs import route_of

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_MESSAGE_CHARACTERS = 2000
_PING_SECONDS = 10
ANTHROPIC_ROUTE = "/v1/messages"
EXPECTED = (HTTPException, RequestError, EngineDeadError)  # the errors that are answered in OpenAI's shape


class Refusal(HTTPException):
    """An HTTP error, with the `param` and `code` of OpenAI's error object."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status))
        self.param, self.code = param, code


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return 400 if isinstance(error, RequestError) else 503 if isinstance(error, EngineDeadError) else 500


def error_body(error: Exception, route: str = "") -> dict[str, Any]:
    """Return an error in OpenAI's shape or, for their routes, in Anthropic's."""
    kind = _TYPES.get(status := status_of(error), "invalid_request_error" if status < 500 else "server_error")
    message = error.detail if isinstance(error, HTTPException) else str(error)
    if route.startswith(ANTHROPIC_ROUTE):
        kind = "api_error" if status >= 500 else "request_too_large" if status == 413 else kind
        # Claude Code shortens its conversation when it reads these words.
        lead = "prompt is too long: " if getattr(error, "code", None) == ContextLengthError.code else ""
        return {"type": "error", "error": {"type": kind, "message": lead + message[:_MESSAGE_CHARACTERS]}}
    details = {key: getattr(error, key, None) for key in ("param", "code")}
    return {"error": {"message": message[:_MESSAGE_CHARACTERS], "type": kind, **details}}


def encode(content: Any) -> bytes:
    """Write JSON as ASCII, which a lone surrogate cannot break.

    A function in `content` stands for what it returns. Each such part exists only while it is written, and other
    threads can run in between, which they cannot while the encoder goes through plain data.
    """
    return json.dumps(content, separators=(",", ":"), default=lambda part: part()).encode()


def json_response(content: Any) -> Response:
    return Response(encode(content), media_type="application/json")


def error_response(error: Exception, scope: Scope) -> Response:
    return Response(
        encode(error_body(error, route_of(scope))),
        status_of(error),
        getattr(error, "headers", None),
        "application/json",
    )


class Answer(Response):
    """A response that does its request's work, and cancels it if the client leaves. The app's handlers get errors."""

    def __init__(self, work: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.ensure_future(self._work(scope, receive, send)), asyncio.ensure_future(watch())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not tasks[0].cancelled():
            tasks[0].result()


def events(chunks: list[Any]) -> bytes:
    return b"".join(b"data: " + encode(chunk) + b"\n\n" for chunk in chunks)


def named_events(chunks: list[dict[str, Any]]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), encode(chunk)) for chunk in chunks)


class Stream(Protocol):
    """What an API sends beside its results."""

    ending: bytes

    def ping(self) -> bytes: ...

    def failure(self, error: Exception) -> bytes: ...


def streamed(batches: AsyncGenerator[bytes], stream: Stream) -> Answer:
    """Send server-sent events. The status waits for the first batch, so that a refused request gets its 4xx."""

    async def work(scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes) -> None:
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(_PING_SECONDS)
                await write(stream.ping())

        pings: asyncio.Task[None] | None = None
        ending = b""
        try:
            async with aclosing(batches):
                async for batch in batches:
                    if not pings:
                        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
                        await send({"type": "http.response.start", "status": 200, "headers": headers})
                        pings = asyncio.ensure_future(keep_alive())
                    await write(batch)
        except EXPECTED as error:
            if not pings:
                raise
            ending = stream.failure(error)
        finally:
            if pings:
                pings.cancel()
        await send({"type": "http.response.body", "body": ending + stream.ending})

    return Answer(work)


def whole(batches: AsyncGenerator[bytes]) -> Answer:
    async def work(scope: Scope, receive: Receive, send: Send) -> None:
        [reply] = [batch async for batch in batches]
        await Response(reply, media_type="application/json")(scope, receive, send)

    return Answer(work)
