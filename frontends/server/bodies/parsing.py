"""From a request's bytes to its checked body, or to a short refusal."""

import json
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from forerun.frontends.server.bodies.generation import ChatBody
from forerun.frontends.server.bodies.translated import Translated
from forerun.frontends.server.options import ServerOptions
from forerun.frontends.server.wire import Refusal

_Body = TypeVar("_Body", bound=BaseModel)
_PROBLEMS = 4  # the most that one error message lists
_MOST_VALUES, _MOST_CONTAINERS = 1 << 21, 1 << 18
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

NOT_JSON = "the body must be valid JSON, sent with Content-Type: application/json"


def _crowded(data: bytes) -> bool:
    return data.count(b",") > _MOST_VALUES or data.count(b"[") + data.count(b"{") > _MOST_CONTAINERS


def _load(data: bytes) -> Any:
    # Three bytes can become a list of sixty, and no other thread runs while JSON is read.
    if _crowded(data) and _crowded(_STRING.sub(b"", data, _MOST_CONTAINERS)):
        limits = f"{_MOST_VALUES} values, or {_MOST_CONTAINERS} lists and objects"
        raise Refusal(400, f"the body holds more than {limits}; send less")
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise Refusal(400, NOT_JSON) from None


def _refusal(error: ValidationError) -> Refusal:
    said, params, codes = [], [], []
    for problem in error.errors(include_url=False, include_input=False)[:_PROBLEMS]:
        path = [str(step)[:80] for step in problem["loc"] if not str(step).startswith("<")]
        raised = problem["ctx"]["error"] if problem["type"] == "value_error" else None
        message = "it must be a JSON object" if problem["type"] == "model_type" else str(raised or problem["msg"])
        said.append(f"{'.'.join(path)}: {message}" if path else message)
        params.append(path[0] if path else getattr(raised, "name", None))
        codes.append(getattr(raised, "code", None))
    return Refusal(400, "; ".join(said), params[0], codes[0])


def parse(kind: type[_Body], data: bytes) -> _Body:
    try:
        return kind.model_validate(_load(data))
    except ValidationError as error:
        raise _refusal(error) from None


def translate(body: Translated, options: ServerOptions) -> ChatBody:
    try:
        return body.as_chat(options)
    except ValidationError as error:
        raise _refusal(error) from None
