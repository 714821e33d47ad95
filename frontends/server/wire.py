"""The HTTP beneath the routes: errors in OpenAI's shape, the guards on every request, and clients that leave."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.core.errors import EngineDeadError, RequestError
from forerun.frontends.server.options import ServerOptions

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_SILENT_SECONDS = 30
_OPEN = ("/health", "/metrics")


class Refusal(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status))
        self.param, self.code = param, code


EXPECTED = (HTTPException, RequestError, EngineDeadError)


def _status(error: Exception) -> int:
    return error.status_code if isinstance(error, HTTPException) else 400 if isinstance(error, RequestError) else 503


def _error(error: Exception) -> dict[str, Any]:
    kind = _TYPES.get(status := _status(error), "invalid_request_error" if status < 500 else "server_error")
    message = error.detail if isinstance(error, HTTPException) else str(error)
    return {
        "error": {"message": message, "type": kind, **{key: getattr(error, key, None) for key in ("param", "code")}}
    }


def _encode(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()  # as ASCII, which a lone surrogate cannot break


def json_response(content: Any) -> Response:
    return Response(_encode(content), media_type="application/json")


def error_response(error: Exception) -> Response:
    return Response(_encode(_error(error)), _status(error), getattr(error, "headers", None), "application/json")


class Guard:
    """Middleware that checks the key, and the body's size, before any of the body is parsed."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._key, self._limit = app, options.api_key, options.body_limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, size, arriving = Headers(scope=scope), 0, True
        too_large = Refusal(413, f"the request is larger than {self._limit} bytes; send less")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._key and scope["path"] not in _OPEN:
            right = secrets.compare_digest(key.strip().encode("latin-1"), self._key.encode())
            if scheme.lower() != "bearer" or not right:
                refusal = Refusal(
                    401, "the API key is missing or wrong; send it as a bearer token", code="invalid_api_key"
                )
                return await error_response(refusal)(scope, receive, send)
        if (declared := headers.get("content-length", "")).isdecimal() and int(declared) > self._limit:
            return await error_response(too_large)(scope, receive, send)

        async def counted() -> Message:
            nonlocal size, arriving
            try:
                async with asyncio.timeout(_SILENT_SECONDS if arriving else None):
                    message = await receive()
            except TimeoutError:
                raise Refusal(408, f"no more of the body came for {_SILENT_SECONDS} seconds; send it again") from None
            arriving = message.get("more_body", False)
            if (size := size + len(message.get("body", b""))) > self._limit:
                raise too_large
            return message

        return await self._app(scope, counted, send)


class Answer(Response):
    """Does a request's work for only as long as its client is there."""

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


def _events(chunks: list[Any]) -> bytes:
    return b"".join(b"data: " + _encode(chunk) + b"\n\n" for chunk in chunks)


def streamed(batches: AsyncGenerator[list[Any], None]) -> Answer:
    """The status waits for the first batch of chunks, so that a request which is refused gets its 4xx."""

    async def work(scope: Scope, receive: Receive, send: Send) -> None:
        begun, ending = False, b""
        try:
            async with aclosing(batches):
                async for chunks in batches:
                    if not begun:
                        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
                        await send({"type": "http.response.start", "status": 200, "headers": headers})
                        begun = True
                    if chunks:
                        await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})
        except EXPECTED as error:
            if not begun:
                return await error_response(error)(scope, receive, send)
            ending = _events([_error(error)])
        return await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

    return Answer(work)


def whole(make: Callable[[], Awaitable[Any]]) -> Answer:
    async def work(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(await make())
        except EXPECTED as error:
            response = error_response(error)
        await response(scope, receive, send)

    return Answer(work)
