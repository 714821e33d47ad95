"""The routes that clients call."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from functools import partial
from typing import Any, get_type_hints

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from forerun.frontends.server import wire
from forerun.frontends.server.bodies import ChatBody, CompletionBody, DetokenizeBody, HeadBody, TokenizeBody
from forerun.frontends.server.bodies.defaults import with_defaults
from forerun.frontends.server.bodies.messages import MessagesBody
from forerun.frontends.server.bodies.parsing import NOT_JSON, parse, translate
from forerun.frontends.server.bodies.responses import ResponsesBody
from forerun.frontends.server.bodies.translated import Translated
from forerun.frontends.server.replies.chat import ChatReply
from forerun.frontends.server.replies.completions import CompletionReply
from forerun.frontends.server.replies.messages import MessagesReply
from forerun.frontends.server.replies.responses import ResponsesReply
from forerun.frontends.server.service import Arrival, Service

# Large bodies take turns to be parsed and prepared, so that small ones always find a free thread.
_LARGE_BYTES, _LARGE_AT_ONCE = 1 << 16, 3


async def _read(request: Request) -> bytes:
    # A web page can post text or a form to any address, but JSON only to an origin that allows it.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not (media_type.startswith("application/") and media_type.endswith(("/json", "+json"))):
        raise wire.Refusal(400, NOT_JSON)
    try:
        return await request.body()
    except ClientDisconnect:
        raise wire.Refusal(400, "the connection closed before the body ended; send it again") from None


class _PostRoute(APIRoute):
    """A route whose body is parsed on a thread. FastAPI would do that on the event loop, and keep every error."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        kind = get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            request.state.arrived = time.monotonic()
            with request.app.state.service.metrics.counting_failures():
                data = await _read(request)
                request.state.turn = request.app.state.large if len(data) > _LARGE_BYTES else nullcontext()
                async with request.state.turn:
                    body = await asyncio.to_thread(parse, kind, data)
                return await self.endpoint(with_defaults(body, request.app.state.service.options), request)

        return handle


def _arrival(body: ChatBody | CompletionBody, request: Request) -> Arrival:
    name = request.state.request_id
    shown = name if "x-request-id" in request.headers else body.request_id or name
    return Arrival(name, shown, request.state.arrived, request.state.turn)


def add_api_routes(app: FastAPI, service: Service) -> None:
    started = int(time.time())
    app.state.service, app.state.large = service, asyncio.Semaphore(_LARGE_AT_ONCE)

    async def refuse(request: Request, error: Exception) -> Response:
        return wire.error_response(error, request.scope)

    for kind in wire.EXPECTED:
        app.add_exception_handler(kind, refuse)

    def post(path: str, shown: bool = True) -> Callable[[Any], Any]:
        def add(endpoint: Any) -> Any:
            options: dict[str, Any] = {"include_in_schema": shown, "route_class_override": _PostRoute}
            app.router.add_api_route(path, endpoint, methods=["POST"], **options)
            return endpoint

        return add

    def card(name: str) -> dict[str, Any]:
        sizes = {"max_model_len": service.engine.max_model_len}
        return {"id": name, "object": "model", "created": started, "owned_by": "forerun", **sizes}

    @post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return service.answer(body, ChatReply, _arrival(body, request))

    async def as_chat(body: Translated, request: Request) -> ChatBody:
        service.require_model(body.model)
        async with request.state.turn:
            return with_defaults(await asyncio.to_thread(translate, body, service.options), service.options)

    @post("/v1/responses")
    async def responses(body: ResponsesBody, request: Request) -> Response:
        chat = await as_chat(body, request)
        return service.answer(chat, partial(ResponsesReply, body), _arrival(chat, request))

    @post("/v1/responses/input_tokens")
    async def input_tokens(body: ResponsesBody, request: Request) -> Response:
        chat, kind = await as_chat(body, request), {"object": "response.input_tokens"}
        return await service.tokenizing.respond(lambda: kind | service.tokenizing.count(chat))

    @post(wire.ANTHROPIC_ROUTE)
    async def messages(body: MessagesBody, request: Request) -> Response:
        chat = await as_chat(body, request)
        return service.answer(chat, partial(MessagesReply, body), _arrival(chat, request))

    @post(f"{wire.ANTHROPIC_ROUTE}/count_tokens")
    async def count_tokens(body: MessagesBody, request: Request) -> Response:
        return await service.tokenizing.respond(service.tokenizing.count, await as_chat(body, request))

    @post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        return service.answer(body, CompletionReply, _arrival(body, request))

    @post("/v1/replace_head", shown=service.options.heads_dir is not None)
    async def replace_head(body: HeadBody, request: Request) -> Response:
        await service.replace_head(body)
        return wire.json_response({"head": body.head})

    @post("/tokenize")
    async def tokenize(body: TokenizeBody, request: Request) -> Response:
        service.require_model(body.model)
        return await service.tokenizing.respond(service.tokenizing.tokenize, body)

    @post("/detokenize")
    async def detokenize(body: DetokenizeBody, request: Request) -> Response:
        service.require_model(body.model)
        return await service.tokenizing.respond(service.tokenizing.detokenize, body)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return await service.tokenizing.respond(service.tokenizing.info)

    @app.get("/v1/models")
    async def models() -> Response:
        return wire.json_response({"object": "list", "data": [card(name) for name in service.names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.require_model(name)
        return wire.json_response(card(name))
