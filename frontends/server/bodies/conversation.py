"""A conversation, and the options of the chat template that makes a prompt of it."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, StrictBool, field_validator, model_validator

from forerun.core.chat.formats import effort_options
from forerun.core.chat.tools import MOST_TOOLS, Tools, read_tools
from forerun.core.errors import ContextLengthError
from forerun.frontends.server.bodies.foreign import ONLY_CHAT_TOOLS, ONLY_TEXT
from forerun.frontends.server.bodies.table import (
    AS_LIST,
    AS_ONE,
    BY_SHAPE,
    FieldError,
    Foreign,
    Items,
    Label,
    Table,
    Unsupported,
)

_MOST_PIECES = 32_768  # messages, and the parts of their content
_TextType = Literal["text", "input_text", "output_text", "refusal"]
# What clients put on a message or a part.
_LABELS = frozenset({"annotations", "cache_control", "citations", "id", "index", "logprobs", "parsed"})

# transformers would read these as its own arguments, and not pass them to the template.
_NOT_FOR_TEMPLATES = {"chat_template", "tools", "documents", "tokenize", "tokenizer_kwargs", "padding", "truncation"}
_NOT_FOR_TEMPLATES |= {"max_length", "return_dict", "return_tensors", "return_assistant_tokens_mask"}
_NOT_FOR_TEMPLATES |= {"sanitize_control_tokens", "self", "conversation", "conversations", "messages"}


class TextPart(Table):
    """One piece of a message's content."""

    foreign = Foreign({"refusal": "text"}, _LABELS | {"extras", "prompt_cache_breakpoint"})

    type: _TextType
    text: str

    @classmethod
    def _respelt(cls, table: dict[str, Any]) -> dict[str, Any]:
        if (kind := table.get("type", "text")) not in get_args(_TextType):
            raise ValueError(f"content of type {kind!r:.40} is not supported; send only text")
        return table


class _Called(Table):
    """The function of a call that was made."""

    foreign = Foreign(harmless=frozenset({"parsed_arguments"}))

    name: Label
    arguments: str | dict[str, Any] = ""


class _ToolCall(Table):
    """A call in an assistant's message."""

    foreign = Foreign(
        harmless=_LABELS | {"extra_content", "provider_specific_fields"},
        unsupported={"custom": Unsupported("a chat's tools are functions")},
    )

    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class _Message(Table):
    """One chat message, of text only."""

    foreign = Foreign(
        synonyms={"reasoning_content": "reasoning"},
        harmless=_LABELS | {"provider_specific_fields", "type"},
        unsupported={
            **dict.fromkeys(("function_call", "tools"), Unsupported(ONLY_CHAT_TOOLS, ([], ""))),
            **dict.fromkeys(("audio", "images"), Unsupported(ONLY_TEXT, ([],))),
        },
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Annotated[str, AS_ONE] | Annotated[Items[TextPart], AS_LIST], BY_SHAPE]
    name: str | None = None
    refusal: str = ""
    reasoning: str | None = None
    tool_calls: Items[_ToolCall] = []
    tool_call_id: str = ""

    @classmethod
    def _respelt(cls, table: dict[str, Any]) -> dict[str, Any]:
        if (role := table.get("role")) == "function":
            raise ValueError("the role 'function' is not supported; send a call's result with the role 'tool'")
        table = {key: value for key, value in table.items() if value != "" or key == "content"}
        return table | {"content": ""} if role in ("assistant", "tool") and table.get("content") is None else table

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        """LangChain lets a plain string stand for a part."""
        if not isinstance(content, list):
            return content
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]

    @property
    def text(self) -> str:
        """All that was said, a refusal included."""
        parts = [self.content] if isinstance(self.content, str) else [part.text for part in self.content]
        return "\n".join([*filter(None, parts), self.refusal] if self.refusal else parts)

    def for_template(self) -> dict[str, Any]:
        said = {"role": "system" if self.role == "developer" else self.role, "content": self.text}
        extras: dict[str, Any] = {"name": self.name, "reasoning": self.reasoning, "tool_call_id": self.tool_call_id}
        extras["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return said | {key: value for key, value in extras.items() if value}


def _not_too_many(messages: Any) -> Any:
    if isinstance(messages, list):
        inner = (one for message in messages if isinstance(message, dict) for one in message.values())
        if len(messages) + sum(len(parts) for parts in inner if isinstance(parts, list)) > _MOST_PIECES:
            raise ContextLengthError(f"there are more than {_MOST_PIECES} messages and parts; send fewer")
    return messages


NOT_TOO_MANY = BeforeValidator(_not_too_many)
Messages = Annotated[Items[_Message], Field(min_length=1), NOT_TOO_MANY]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Conversation(Table):
    """The fields that go to the model's chat template."""

    messages: Messages
    add_generation_prompt: StrictBool | None = None
    continue_final_message: StrictBool = False
    chat_template_kwargs: dict[str, Any] = {}
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: Effort | None = None
    tools: Annotated[Items[dict[str, Any]], Field(max_length=MOST_TOOLS)] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: StrictBool = True

    @model_validator(mode="after")
    def _template_options(self) -> Self:
        for key in self.chat_template_kwargs.keys() & _NOT_FOR_TEMPLATES:
            message = f"{key!r} is not supported in 'chat_template_kwargs'; leave it out"
            raise FieldError("chat_template_kwargs", message)
        if self.add_generation_prompt and self.continue_final_message:
            message = "'add_generation_prompt' opens a new message, and 'continue_final_message' does not; drop one"
            raise FieldError("continue_final_message", message)
        return self

    def conversation(self) -> list[dict[str, Any]]:
        return [message.for_template() for message in self.messages]

    def offered(self) -> Tools:
        return read_tools(self.tools, self.tool_choice, self.parallel_tool_calls)

    def template_options(self) -> dict[str, Any]:
        opening = not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt
        options: dict[str, Any] = {"add_generation_prompt": opening}
        options |= {"continue_final_message": self.continue_final_message}
        options |= {"documents": self.documents} if self.documents else {}
        return options | effort_options(self.reasoning_effort) | self.chat_template_kwargs
