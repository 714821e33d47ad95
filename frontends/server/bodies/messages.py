"""A conversation, and the options of the chat template that makes a prompt of it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from forerun.core.errors import ContextLengthError
from forerun.frontends.server.bodies.foreign import NO_TOOLS, ONLY_TEXT
from forerun.frontends.server.bodies.table import (
    AS_LIST,
    AS_ONE,
    BY_SHAPE,
    FieldError,
    Foreign,
    Items,
    Table,
    Unsupported,
)

_MOST_PIECES = 32_768  # messages, and the parts of their content
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_LABELS = frozenset({"annotations", "cache_control", "id", "index"})  # that clients put on a message or a part

# transformers would read these as its own arguments, and not pass them to the template.
_NOT_FOR_TEMPLATES = {"chat_template", "tools", "documents", "tokenize", "tokenizer_kwargs", "padding", "truncation"}
_NOT_FOR_TEMPLATES |= {"max_length", "return_dict", "return_tensors", "return_assistant_tokens_mask"}
_NOT_FOR_TEMPLATES |= {"sanitize_control_tokens", "self", "conversation", "conversations", "messages"}


class _TextPart(Table):
    """One piece of a message's content."""

    foreign = Foreign({"refusal": "text"}, _LABELS | {"extras", "prompt_cache_breakpoint"})

    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str

    @classmethod
    def _respelt(cls, table: dict[str, Any]) -> dict[str, Any]:
        if (kind := table.get("type", "text")) not in _TEXT_TYPES:
            raise ValueError(f"content of type {kind!r:.40} is not supported; send only text")
        return table


class _Message(Table):
    """One chat message, of text only."""

    foreign = Foreign(
        synonyms={"reasoning_content": "reasoning"},
        harmless=_LABELS | {"parsed", "provider_specific_fields", "type"},
        unsupported={
            **dict.fromkeys(("tool_calls", "tool_call_id", "function_call", "tools"), Unsupported(NO_TOOLS, ([], ""))),
            **dict.fromkeys(("audio", "images"), Unsupported(ONLY_TEXT, ([],))),
        },
    )

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Annotated[str, AS_ONE] | Annotated[Items[_TextPart], AS_LIST], BY_SHAPE]
    name: str | None = None
    refusal: str = ""
    reasoning: str | None = None

    @classmethod
    def _respelt(cls, table: dict[str, Any]) -> dict[str, Any]:
        if table.get("role") in ("tool", "function"):
            raise ValueError("tools are not supported; leave out their messages")
        return table | {"content": ""} if table.get("role") == "assistant" and table.get("content") is None else table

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
        extras = {"name": self.name, "reasoning": self.reasoning, "reasoning_content": self.reasoning}
        return said | {key: value for key, value in extras.items() if value is not None}


Messages = Annotated[Items[_Message], Field(min_length=1)]


class Conversation(Table):
    """The fields that go to the model's chat template."""

    messages: Messages
    add_generation_prompt: StrictBool | None = None
    continue_final_message: StrictBool = False
    chat_template_kwargs: dict[str, Any] = {}
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    @field_validator("messages", mode="before")
    @classmethod
    def _not_too_many(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            contents = (message.get("content") for message in messages if isinstance(message, dict))
            if len(messages) + sum(len(parts) for parts in contents if isinstance(parts, list)) > _MOST_PIECES:
                raise ContextLengthError(f"there are more than {_MOST_PIECES} messages and parts; send fewer")
        return messages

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

    def template_options(self) -> dict[str, Any]:
        opening = not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt
        options: dict[str, Any] = {"add_generation_prompt": opening}
        options |= {"continue_final_message": self.continue_final_message}
        options |= {"documents": self.documents} if self.documents else {}
        if effort := self.reasoning_effort:
            options |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return options | self.chat_template_kwargs
