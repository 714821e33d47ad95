"""The tools of one request, and which of them the model may or must call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from forerun.core.api.structured import check_nesting
from forerun.core.chat.formats import NAME
from forerun.core.chat.sets import is_set
from forerun.core.errors import RequestError, describe
from forerun.core.logits.subschemas import every_part

MOST_TOOLS = 1024
_SHAPE = '{"type": "function", "function": {"name": ..., "parameters": a JSON Schema}}'


@dataclass(frozen=True)
class Tool:
    """A function that the model can call."""

    name: str
    parameters: dict[str, Any]
    strict: bool  # whether its arguments are held to `parameters`

    @cached_property
    def has_sets(self) -> bool:
        """Whether repeats must be taken out of its arguments."""
        return self.strict and any(map(is_set, every_part(self.parameters)))


@dataclass(frozen=True)
class Tools:
    """What a request says about tools."""

    shown: list[dict[str, Any]] = field(default_factory=list)  # as the chat template gets them
    callable: dict[str, Tool] = field(default_factory=dict)
    required: bool = False
    parallel: bool = True


def _function(tool: Any, where: str) -> dict[str, Any]:
    if callable(tool):
        from transformers.utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        except Exception as error:
            raise RequestError(f"{where} needs type hints and a docstring with Args ({describe(error)})") from None
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        raise RequestError(f"{where} must be a Python function, or {_SHAPE}")
    function = {key: value for key, value in function.items() if value is not None and key != "type"}
    if not (isinstance(name := function.get("name"), str) and re.fullmatch(NAME, name)):
        raise RequestError(f"{where} has the name {name!r:.80}; use at most 128 letters, digits and _ . : / -")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f"the parameters of the tool {name!r} must be a JSON Schema with the type 'object'")
    try:
        check_nesting(parameters)
    except ValueError as error:
        raise RequestError(f"the tool {name!r} cannot be used: {error}") from None
    return function


def _name_in(choice: Any) -> Any:
    named = choice.get("function", choice) if isinstance(choice, Mapping) else None
    return named.get("name") if isinstance(named, Mapping) else choice


def _chosen(choice: Any, names: list[str]) -> tuple[list[Any], str]:
    """Return the names that may be called, and "auto", "required" or "one"."""
    if choice in (None, "auto", "required", "none"):
        return [] if choice == "none" else names, "required" if choice == "required" else "auto"
    if isinstance(choice, Mapping) and isinstance(allowed := choice.get("allowed_tools"), Mapping):
        if allowed.get("mode") not in ("auto", "required") or not isinstance(allowed.get("tools"), list):
            raise RequestError("'allowed_tools' needs the 'mode' auto or required, and a list of 'tools'")
        return [_name_in(one) for one in allowed["tools"]], allowed["mode"]
    return [_name_in(choice)], "one"


def read_tools(tools: Any = None, choice: Any = None, parallel: bool = True) -> Tools:
    """Check `tools`, `tool_choice` and `parallel_tool_calls`, which have the forms of OpenAI's chat completions."""
    if not isinstance(tools := tools or [], list | tuple) or len(tools) > MOST_TOOLS:
        raise RequestError(f"tools must be a list of at most {MOST_TOOLS}, each {_SHAPE}")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = _function(tool, f"tool {index}")
        if functions.setdefault(function["name"], function) != function:
            raise RequestError(f"two different tools are named {function['name']!r}; rename one")
    names, mode = _chosen(choice, list(functions))
    for name in names:
        if not isinstance(name, str) or name not in functions:
            problem = f"tool_choice names {name!r:.80}, which is not among the tools"
            raise RequestError(f"{problem}; give auto, none, required or a tool's name")
    if (required := mode != "auto") and not names:
        raise RequestError("tool_choice requires a call, and there is no tool to call; give tools, or drop it")

    def tool_named(name: str) -> Tool:
        parameters = functions[name].get("parameters") or {"properties": {}}
        return Tool(name, parameters, required or bool(functions[name].get("strict")))

    shown = [{"type": "function", "function": function} for function in functions.values()]
    return Tools(shown, {name: tool_named(name) for name in names}, required, parallel and mode != "one")
