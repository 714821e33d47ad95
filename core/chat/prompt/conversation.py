"""Checks a conversation, and brings its messages into the one form that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from forerun.core.errors import RequestError
from forerun.core.loader.tokenizer import ONLY_TEXT

Message: TypeAlias = dict[str, Any]
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # templates read one or another
_MOST_DEPTH = 128  # of a call's arguments


def _as_text(content: Any) -> Any:
    """Return a message's content, joined into one string if it is a list of parts."""
    if not isinstance(content, list | tuple):
        return "" if content is None else content
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise RequestError(f"{ONLY_TEXT}; give a message's content as a string, or as parts with a 'text'")
    return "\n".join(part["text"] for part in content)


def check_depth(value: Any, what: str) -> None:
    level = [value]
    for _ in range(_MOST_DEPTH):
        if not (tables := [one for one in level if isinstance(one, Mapping | list | tuple)]):
            return
        level = [item for one in tables for item in (one.values() if isinstance(one, Mapping) else one)]
    raise RequestError(f"{what} is nested more than {_MOST_DEPTH} deep; flatten it")


def _arguments(given: Any) -> Any:
    """Templates take arguments as a table. Text that is no JSON object, as of a call that was cut off, is kept too."""
    if not isinstance(given, str):
        return given or {}
    try:
        value = json.loads(given.strip() or "{}")
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"input": given}


def _call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise RequestError("each of 'tool_calls' needs a 'function' with a 'name' and its 'arguments'")
    named = {"name": function["name"], "arguments": _arguments(function.get("arguments"))}
    return {"type": "function", "function": named} | ({"id": str(call["id"])} if call.get("id") else {})


def _message(given: Mapping[str, Any], names: dict[str, str]) -> Message:
    message = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
    message["content"] = _as_text(given.get("content"))
    if reasoning := next((given[key] for key in REASONING_KEYS if given.get(key)), None):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list | tuple) else [None])]
        names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"] if "id" in call}
    if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
        message["name"] = name
    return message


def _in_the_order_of_calls(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place tells which call a result answers."""
    places: dict[Any, int] = {}
    ranks: list[tuple[int, int]] = []
    turn = 0
    for message in messages:
        if message["role"] != "tool":
            turn, places = turn + 1, {call.get("id"): at for at, call in enumerate(message.get("tool_calls", ()))}
        ranks.append(
            (turn, places.get(str(message.get("tool_call_id")), len(places)) if message["role"] == "tool" else -1)
        )
    return [messages[index] for index in sorted(range(len(messages)), key=ranks.__getitem__)]


def read_conversation(messages: Any) -> list[Message]:
    def is_message(one: Any) -> bool:
        return isinstance(one, Mapping) and "role" in one and ("content" in one or bool(one.get("tool_calls")))

    if not (isinstance(messages, list | tuple) and messages and all(map(is_message, messages))):
        raise RequestError("a conversation is a non-empty list of messages, each with a 'role' and a 'content'")
    names: dict[str, str] = {}
    read = _in_the_order_of_calls([_message(message, names) for message in messages])
    check_depth(read, "a message")
    return read
