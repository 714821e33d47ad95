"""The checks that every request passes before its body is parsed, and the answer to an unexpected error."""

import asyncio
import os
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.frontends.server.logs import log_failure, route_of
from forerun.frontends.server.options import ServerOptions
from forerun.frontends.server.wire import Refusal, error_response

_SILENT_SECONDS = 30
_OPEN = ("/health", "/ping", "/version", "/metrics", "/openapi.json")  # the routes that need no key


class Guard:
    """Middleware that checks the key, and the body's size, before any of the body is parsed."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self.app, self.options = app, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        if self.options.api_key and route_of(scope) not in _OPEN:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            sent = [
                one.encode("latin-1").strip()
                for one in (key * (scheme.lower() == "bearer"), headers.get("x-api-key", ""))
            ]
            if not sum(
                secrets.compare_digest(one, os.fsencode(right)) for one in sent for right in self.options.api_key
            ):
                message = "the API key is missing or wrong; send it as a bearer token, or as x-api-key"
                return await error_response(Refusal(401, message, code="invalid_api_key"), scope)(scope, receive, send)
        limit = self.options.body_limit
        too_large = Refusal(413, f"the request is larger than {limit} bytes; send less")
        if (declared := headers.get("content-length", "")).isdecimal() and int(declared) > limit:
            return await error_response(too_large, scope)(scope, receive, send)
        size = 0
        arriving = True

        async def counted() -> Message:
            nonlocal size, arriving
            try:
                async with asyncio.timeout(_SILENT_SECONDS if arriving else None):
                    message = await receive()
            except TimeoutError:
                raise Refusal(408, f"no more of the body came for {_SILENT_SECONDS} seconds; send it again") from None
            arriving = message.get("more_body", False)
            if (size := size + len(message.get("body", b""))) > limit:
                raise too_large
            return message

        return await self.app(scope, counted, send)


class Rescue:
    """Middleware that logs an unexpected error under the request's id, and answers it with a 500 in OpenAI's shape."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        begun = False

        async def noting(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            return await self.app(scope, receive, noting)
        except Exception as error:
            log_failure(scope, error)
            if not begun:  # otherwise the connection is cut, which tells the client
                message = f"the server has failed; its log has the cause, under {scope['state']['request_id']}"
                await error_response(Refusal(500, message), scope)(scope, receive, send)
