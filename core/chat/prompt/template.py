"""One chat template, and what it can show. That is found by trying it, as templates do not say."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from forerun.core.chat.prompt.conversation import REASONING_KEYS, Message
from forerun.core.errors import RequestError, describe

# Texts that a template has no reason to change, or to hold itself.
FIRST, SECOND, THIRD = "20461", "73058", "91627"
NAME, ID = "probe_4417", "a1b2c3d4e"
ARGUMENTS = {"key": SECOND}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": _PARAMETERS}}]


def said(role: str, content: str = FIRST, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def _called(*values: str, id: str = ID, content: str = "", **more: Any) -> list[Message]:
    """A question, a call for each of `values`, and their results."""
    calls = [{"id": id, "type": "function", "function": {"name": NAME, "arguments": {"key": one}}} for one in values]
    results = [said("tool", "0", tool_call_id=id, name=NAME) for _ in values]
    return [said("user"), said("assistant", content, tool_calls=calls, **more), *results]


class ChatTemplate:
    """Renders messages with the tokenizer's template, or with `source` in its place."""

    def __init__(self, tokenizer: Any, source: str | None) -> None:
        self._tokenizer, self._given = tokenizer, {} if source is None else {"chat_template": source}
        if source is None and not tokenizer.chat_template:
            raise RequestError("this model has no chat template; pass plain text (generate, or --raw on the CLI)")
        own = tokenizer.chat_template
        own = own if isinstance(own, dict) else {"default": own}
        self.source = "".join(own.values()) if source is None else str(own.get(source) or source)

    def _render(self, messages: Sequence[Message], options: Mapping[str, Any], as_parts: bool) -> str:
        if as_parts:
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        options = {"add_generation_prompt": True, **self._given, **options}
        return self._tokenizer.apply_chat_template(list(messages), tokenize=False, **options)

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        try:
            return self._render(messages, options, self._needs_parts)
        except Exception as error:  # a template is a program, and refuses in its own ways
            raise RequestError(f"the chat template refused these messages ({describe(error)})") from error

    def _tried(self, messages: Sequence[Message], as_parts: bool | None = None, **options: Any) -> str:
        try:
            return self._render(messages, options, self._needs_parts if as_parts is None else as_parts)
        except Exception:
            return ""

    @cached_property
    def _needs_parts(self) -> bool:
        """A processor's template may show a message's content only if that is a list of parts."""
        return FIRST not in self._tried([said("user")], False) and FIRST in self._tried([said("user")], True)

    @cached_property
    def first_prompt(self) -> str:
        return self._tried([said("user")])

    def _lacks(self, messages: Sequence[Message], text: str = SECOND) -> bool:
        """Whether it refuses these messages or leaves `text` out, though it can show a simpler conversation."""
        return text not in self._tried(messages) and bool(self.first_prompt)

    @cached_property
    def lacks_system(self) -> bool:
        return self._lacks([said("system", SECOND), said("user")])

    @cached_property
    def lacks_late_system(self) -> bool:
        late = [said("system", THIRD), said("user"), said("assistant"), said("system", SECOND), said("user")]
        return self._lacks(late) or self._lacks(late, THIRD)

    @cached_property
    def loses_system_after_result(self) -> bool:
        return self.shows_results and THIRD not in self._tried([said("system", THIRD), *_called(SECOND)], tools=TOOLS)

    @cached_property
    def lacks_second_system(self) -> bool:
        both = [said("system", THIRD), said("system", SECOND), said("user")]
        return self._lacks(both) or self._lacks(both, THIRD)

    @cached_property
    def must_alternate(self) -> bool:
        return self._lacks([said("user"), said("user", SECOND)])

    @cached_property
    def shows_tools(self) -> bool:
        return NAME in self._tried([said("user")], tools=TOOLS)

    @cached_property
    def needs_descriptions(self) -> bool:
        return NAME not in self._tried([said("user")], tools=[{"type": "function", "function": {"name": NAME}}])

    @cached_property
    def written_call(self) -> str:
        """A conversation's text from its question on, with a call of `NAME` with `ARGUMENTS`. It may be empty."""
        text = self._tried(_called(SECOND), tools=TOOLS).rpartition(FIRST)[2]
        return text if SECOND in text else ""

    @cached_property
    def shows_results(self) -> bool:
        *before, result = _called(SECOND)
        return THIRD in self._tried([*before, result | {"content": THIRD}], tools=TOOLS)

    @cached_property
    def takes_several_calls(self) -> bool:
        return THIRD in self._tried(_called(SECOND, THIRD), tools=TOOLS)

    @cached_property
    def takes_any_id(self) -> bool:
        return bool(self._tried(_called(SECOND, id=f"call_{ID}"), tools=TOOLS))

    @cached_property
    def takes_text_with_reasoning(self) -> bool:
        """Whether a message with a call may have both."""
        return bool(self._tried(_called(SECOND, content=THIRD, **dict.fromkeys(REASONING_KEYS, THIRD)), tools=TOOLS))

    @cached_property
    def takes_user_after_result(self) -> bool:
        return THIRD in self._tried([*_called(SECOND), said("user", THIRD)], tools=TOOLS)
