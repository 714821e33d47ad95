"""The checks that every request passes before its body is parsed."""

import asyncio
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.frontends.server.options import ServerOptions
from forerun.frontends.server.wire import Refusal, error_response

_SILENT_SECONDS = 30
_OPEN = ("/health", "/metrics")  # the routes that need no key


class Guard:
    """Middleware that checks the key, and the body's size, before any of the body is parsed."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self.app, self.options = app, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        if self.options.api_key and scope["path"] not in _OPEN:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(key.strip().encode("latin-1"), self.options.api_key.encode())
            if scheme.lower() != "bearer" or not right:
                message = "the API key is missing or wrong; send it as a bearer token"
                return await error_response(Refusal(401, message, code="invalid_api_key"))(scope, receive, send)
        limit = self.options.body_limit
        too_large = Refusal(413, f"the request is larger than {limit} bytes; send less")
        if (declared := headers.get("content-length", "")).isdecimal() and int(declared) > limit:
            return await error_response(too_large)(scope, receive, send)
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
