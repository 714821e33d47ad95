"""The routes that clients call."""

import time
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.responses import Response

from forerun.core.errors import unknown
from forerun.frontends.server import wire
from forerun.frontends.server.bodies import ChatBody, CompletionBody, HeadBody
from forerun.frontends.server.service import Service

_PROBLEMS = 4  # the most that one error message lists


def _invalid(request: Request, error: RequestValidationError) -> wire.Refusal:
    path = request.url.path
    fields = (ChatBody if "chat" in path else HeadBody if "head" in path else CompletionBody).model_fields
    said = []
    param = None
    for problem in error.errors()[:_PROBLEMS]:
        place = ".".join(map(str, problem["loc"][1:]))[:100]
        message = str(problem["ctx"]["error"]) if problem["type"] == "value_error" else problem["msg"]
        if problem["type"] == "json_invalid" or isinstance(problem.get("input"), bytes):
            return wire.Refusal(400, "the body must be valid JSON, sent with Content-Type: application/json")
        if problem["type"] == "extra_forbidden" and "." not in place:
            message = unknown("field", place, fields)
        said.append(f"{place}: {message}" if place else message)
        param = param or place.partition(".")[0] or None
    return wire.Refusal(400, "; ".join(said), param)


def add_api_routes(app: FastAPI, service: Service) -> None:
    started = int(time.time())

    async def refuse(request: Request, error: Exception) -> Response:
        return wire.error_response(_invalid(request, error) if isinstance(error, RequestValidationError) else error)

    for kind in (*wire.EXPECTED, RequestValidationError):
        app.add_exception_handler(kind, refuse)

    def card() -> dict[str, Any]:
        sizes = {"max_model_len": service.engine.max_model_len}
        return {"id": service.name, "object": "model", "created": started, "owned_by": "forerun", **sizes}

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return service.answer(body)

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        return service.answer(body)

    @app.post("/v1/replace_head", include_in_schema=service.options.heads_dir is not None)
    async def replace_head(body: HeadBody) -> Response:
        await service.replace_head(body)
        return wire.json_response({"head": body.head})

    @app.get("/v1/models")
    async def models() -> Response:
        return wire.json_response({"object": "list", "data": [card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.require_model(name)
        return wire.json_response(card())
