"""Writes calls as a model would, for a chat template that does not."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.core.chat.formats import GEMMA_QUOTE, CallFormat


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _in_gemmas_way(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_in_gemmas_way(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_in_gemmas_way, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else as_json(value)


def _arguments(form: CallFormat, arguments: Any) -> str:
    if form.arguments == "xml":
        values = {key: value if isinstance(value, str) else as_json(value) for key, value in arguments.items()}
        return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    if form.arguments == "python":
        return ", ".join(f"{key}={as_json(value)}" for key, value in arguments.items())
    return _in_gemmas_way(arguments) if form.arguments == "gemma" else as_json(arguments)


def written_calls(form: CallFormat, calls: Sequence[Mapping[str, Any]]) -> str:
    """Each call has a name and a table of arguments."""
    each = (form.head.replace("NAME", one["name"]) + _arguments(form, one["arguments"]) + form.tail for one in calls)
    return ("" if form.only_first else form.start) + form.lead + (form.between or "\n").join(each) + form.end
