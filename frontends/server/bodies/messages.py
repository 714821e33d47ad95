"""The body of a request to Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, StrictBool, StrictInt, Tag, model_validator

from forerun.core.chat.tools import MOST_TOOLS
from forerun.frontends.server.bodies.conversation import NOT_TOO_MANY, Effort
from forerun.frontends.server.bodies.generation import Phrase
from forerun.frontends.server.bodies.table import (
    AS_LIST,
    AS_ONE,
    BY_SHAPE,
    Count,
    Items,
    Label,
    Table,
    Unsupported,
)
from forerun.frontends.server.bodies.translated import (
    LABELLED,
    Json,
    Text,
    Texts,
    Translated,
    by_type,
    call,
    foreign_to,
    function,
    joined,
    unpacked,
)
from forerun.frontends.server.options import ServerOptions

# Claude Code begins its system prompt with this block, which changes and would keep the rest from the prefix cache.
_BILLING = "x-anthropic-billing-header"


class _Thinking(Table):
    """Reasoning that is sent back."""

    foreign = LABELLED

    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        return self.thinking or unpacked(self.signature)


class _ToolUse(Table):
    """A call that is sent back."""

    foreign = LABELLED

    id: str
    name: Label
    input: Json = {}


class _ToolResult(Table):
    """A call's result."""

    foreign = LABELLED

    tool_use_id: str
    content: Texts = ""
    is_error: StrictBool = False

    @classmethod
    def _respelt(cls, table: Json) -> Json:
        """A search for tools gives references to them. All tools are in the prompt already."""
        if not isinstance(parts := table.get("content"), list):
            return table
        named = [
            isinstance(one, dict) and one.get("type") == "tool_reference" and one.get("tool_name") for one in parts
        ]
        return table | {
            "content": [{"type": "text", "text": name} if name else one for name, one in zip(named, parts, strict=True)]
        }


_KINDS = {
    "text": "text",
    "thinking": "thinking",
    "redacted_thinking": "thinking",
    "tool_use": "use",
    "tool_result": "result",
}
_Block: TypeAlias = Annotated[
    Annotated[Text, Tag("<text>")]
    | Annotated[_Thinking, Tag("<thinking>")]
    | Annotated[_ToolUse, Tag("<use>")]
    | Annotated[_ToolResult, Tag("<result>")],
    by_type(
        _KINDS, lambda block: block.get("type"), f"this type of block is not supported; send only {', '.join(_KINDS)}"
    ),
]


class _Turn(Table):
    """One message."""

    foreign = LABELLED

    role: Literal["system", "user", "assistant"]
    content: Annotated[Annotated[str, AS_ONE] | Annotated[Items[_Block], AS_LIST], BY_SHAPE]

    def as_messages(self) -> Iterator[Json]:
        """Each result is a message of its own, and comes before what the user says beside it."""
        blocks = [Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results = [one for one in blocks if isinstance(one, _ToolResult)]
        for one in results:
            yield {
                "role": "tool",
                "tool_call_id": one.tool_use_id,
                "content": "Error: " * one.is_error + joined(one.content),
            }
        if len(results) < len(blocks) or not blocks:
            yield {
                "role": self.role,
                "content": joined([one for one in blocks if isinstance(one, Text)]),
                "reasoning": "\n".join(one.text for one in blocks if isinstance(one, _Thinking) and one.text),
                "tool_calls": [call(one.id, one.name, one.input) for one in blocks if isinstance(one, _ToolUse)],
            }


class _Tool(Table):
    """A client's tool or, with another `type`, one that Anthropic defines."""

    foreign = LABELLED

    type: Label = "custom"
    name: Label = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: Items[Json] = []
    strict: StrictBool = False

    def as_function(self) -> Json:
        examples = "".join(f"\nExample: {json.dumps(one, ensure_ascii=False)}" for one in self.input_examples)
        description = (self.description or "") + examples if examples else self.description
        return function(self.name, description, self.input_schema, self.strict)


class _ToolChoice(Table):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"]
    name: Label = ""
    disable_parallel_tool_use: StrictBool = False

    def as_chats(self) -> str | Json:
        return {"name": self.name} if self.type == "tool" else "required" if self.type == "any" else self.type


class _ThinkingOptions(Table):
    """Whether the model reasons, and whether that is shown."""

    foreign = LABELLED

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Count | None = None
    display: Label = "summarized"


class _Format(Table):
    """The schema of the answer."""

    type: Literal["json_schema"]
    body: Json = Field(alias="schema")


class _OutputOptions(Table):
    """How much the model reasons, and the form of its answer."""

    foreign = LABELLED

    effort: Effort | None = None
    format: _Format | None = None


class MessagesBody(Translated):
    """A request to /v1/messages, or to count its tokens."""

    foreign = foreign_to(
        "stream_options",
        dict.fromkeys(("container", "mcp_servers"), Unsupported("the server runs no tools of its own", ([],)))
        | dict.fromkeys(("thread", "resumption", "compaction"), Unsupported("nothing is stored or summed up")),
        is_open=True,
    )

    messages: Annotated[Items[_Turn], Field(min_length=1), NOT_TOO_MANY]
    system: Annotated[Texts, NOT_TOO_MANY] = ""
    max_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    stop_sequences: Annotated[Items[Phrase], Field(max_length=16)] | None = None
    tools: Annotated[Items[_Tool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions | None = None
    output_format: _Format | None = None  # the older place of `output_config.format`

    @model_validator(mode="after")
    def _stops_once(self) -> Self:
        if self.stop and self.stop_sequences:
            raise ValueError("'stop' and 'stop_sequences' are the same field; drop one")
        return self

    def _conversation(self) -> list[Json]:
        blocks = [Text(type="text", text=self.system)] if isinstance(self.system, str) else self.system
        texts = [one.text.partition("\n")[2] if one.text.startswith(_BILLING) else one.text for one in blocks]
        system = [{"role": "system", "content": "\n".join(filter(None, texts))}] if any(texts) else []
        return system + [message for turn in self.messages for message in turn.as_messages()]

    def _reasoning(self, options: ServerOptions) -> Json:
        """Here a model reasons only if asked to, by the request or by the operator."""
        effort, variables = self.output_config and self.output_config.effort, self.chat_template_kwargs
        if self.thinking and self.thinking.type in ("enabled", "adaptive"):
            budget = {} if (most := self.thinking.budget_tokens) is None else {"thinking_token_budget": most}
            return {"reasoning_effort": effort, "chat_template_kwargs": {"enable_thinking": True} | variables, **budget}
        if not self.thinking and "enable_thinking" in options.default_chat_template_kwargs:
            return {"reasoning_effort": effort}
        if (least := options.anthropic_disabled_thinking_effort) != "auto":
            return {"reasoning_effort": least}
        # A model that always reasons, such as gpt-oss, has no switch, and reads the effort.
        return {"reasoning_effort": effort or "low", "chat_template_kwargs": {"enable_thinking": False} | variables}

    def _chat_fields(self, options: ServerOptions) -> Json:
        messages, choice = self._conversation(), self.tool_choice
        last, form = messages[-1], (self.output_config and self.output_config.format) or self.output_format
        is_begun = last["role"] == "assistant" and not last["tool_calls"]
        return {
            "messages": messages[:-1] if is_begun and not last["content"] and messages[:-1] else messages,
            "continue_final_message": is_begun and bool(last["content"]),
            "tools": [tool.as_function() for tool in self.tools if tool.type == "custom"],
            "tool_choice": choice and choice.as_chats(),
            "parallel_tool_calls": not (choice and choice.disable_parallel_tool_use),
            "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.body}},
            "stop": self.stop_sequences or self.stop or None,
            "max_tokens": self.max_tokens,
            **self._reasoning(options),
        }
