"""Reshapes a conversation into one that its chat template can show whole.

No change here reaches back from a later message to an earlier turn, so a prompt still begins as the one before it did.
"""

import hashlib
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from forerun.core.chat.formats import CallFormat
from forerun.core.chat.prompt.conversation import REASONING_KEYS, Message
from forerun.core.chat.prompt.template import ChatTemplate, said
from forerun.core.chat.prompt.writing import as_json, written_calls

# For a template without tools. SmolLM2 takes any other tag here, such as <tool_response>, for one that it should write.
_INSTRUCTIONS = """You can call functions to answer the user.

You have access to the following tools:
<tools>{tools}</tools>

To call functions, your reply must have this format, and no other text:
{example}
If no function is needed, answer the user in plain words."""
_RESULT = "The function {name} returned:\n{content}"
# Without this, it mostly repeats its call.
_GO_ON = "Now write your answer in plain words, unless you still need a different function."
_NO_CALL = "Answer in plain words, and call no function."


def _joined(*texts: Any) -> str:
    return "\n\n".join(str(text) for text in texts if text)


def describing_tools(messages: list[Message], tools: list[Message], form: CallFormat) -> list[Message]:
    """Put the tools in the system message, for a template that has no place for them."""
    example = written_calls(form, [{"name": "tool_name", "arguments": {"parameter": "value"}}])
    text = _INSTRUCTIONS.format(tools=as_json(tools), example=example)
    if messages[0]["role"] != "system":
        return [said("system", text), *messages]
    return [messages[0] | {"content": _joined(messages[0]["content"], text)}, *messages[1:]]


def forbidding_calls(messages: list[Message]) -> list[Message]:
    """Say so after the last message. A model that is only kept from a marker of plain text writes one much like it."""
    *before, last = messages
    if last["role"] == "assistant":
        return messages
    return [*before, last | {"content": _joined(str(last["content"]).removesuffix(f"\n\n{_GO_ON}"), _NO_CALL)}]


def _calls_as_text(messages: list[Message], form: CallFormat) -> Iterator[Message]:
    for message in messages:
        if calls := message.get("tool_calls"):
            written = written_calls(form, [call["function"] for call in calls])
            message = {key: message[key] for key in message if key != "tool_calls"}
            message["content"] = "\n".join(filter(None, (str(message["content"]), written)))
        yield message


def _results_as_text(messages: list[Message]) -> Iterator[Message]:
    for is_result, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            results = (_RESULT.format(name=one.get("name", "call"), content=one["content"]) for one in group)
            yield said("user", _joined(*results, _GO_ON))
        else:
            yield from group


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Let each result follow its own call. The results are already in the order of the calls."""
    waiting: list[Message] = []
    answered = True
    for message in messages:
        if message["role"] == "tool":
            yield from [waiting.pop()] if answered and waiting else ()
            answered = True
        else:
            yield from reversed(waiting)
            first, *others = message.get("tool_calls") or [None]
            waiting, answered = [said("assistant", "", tool_calls=[call]) for call in reversed(others)], False
            message = message | {"tool_calls": [first]} if others else message
        yield message
    yield from reversed(waiting)


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(id: Any) -> str:
        return id if len(id := str(id)) == 9 else hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _with_text_as_reasoning(message: Message) -> Message:
    if not (message.get("tool_calls") and message["content"] and message.get("reasoning")):
        return message
    return message | {"content": ""} | dict.fromkeys(REASONING_KEYS, _joined(message["reasoning"], message["content"]))


def _merged(messages: list[Message], joins: Callable[[Message, Message], bool]) -> list[Message]:
    """Add each message's text to the one before it, where `joins` says so of the two."""
    groups: list[list[Message]] = []
    for message in messages:
        if groups and joins(groups[-1][0], message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [one[0] | {"content": _joined(*(each["content"] for each in one))} if one[1:] else one[0] for one in groups]


def _with_roles_it_has(messages: list[Message], template: ChatTemplate) -> list[Message]:
    roles = [message["role"] for message in messages]
    leading = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    if leading > 1 and template.lacks_second_system:
        messages, leading = [*_merged(messages[:leading], lambda *_: True), *messages[leading:]], 1
    late = "system" in roles[leading:] and template.lacks_late_system
    first = leading and (template.lacks_system or (roles[-1] == "tool" and template.loses_system_after_result))
    start = 0 if first else leading if late else len(messages)
    return messages[:start] + [one | {"role": "user"} if one["role"] == "system" else one for one in messages[start:]]


def fitted(messages: list[Message], template: ChatTemplate, form: CallFormat, is_own: bool) -> list[Message]:
    """`is_own` says that `form` is the template's own, so that it may write the calls itself."""
    messages = _with_roles_it_has(messages, template)
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        if not (is_own and template.written_call):
            messages = list(_calls_as_text(messages, form))
        else:
            messages = messages if template.takes_several_calls else list(_one_call_at_a_time(messages))
            messages = messages if template.takes_any_id else list(map(_with_short_ids, messages))
            messages = messages if template.takes_text_with_reasoning else list(map(_with_text_as_reasoning, messages))
        if not (is_own and template.shows_results):
            messages = list(_results_as_text(messages))
        elif not template.takes_user_after_result:
            messages = _merged(messages, lambda one, other: (one["role"], other["role"]) == ("tool", "user"))

    def repeats(one: Message, other: Message) -> bool:
        is_text = one["role"] != "tool" and "tool_calls" not in one | other
        return is_text and one["role"] == other["role"] and template.must_alternate

    return _merged(messages, repeats)
