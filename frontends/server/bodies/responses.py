"""The body of a request to OpenAI's Responses API."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, StrictBool, StrictInt, Tag, model_validator

from forerun.core.chat.tools import MOST_TOOLS
from forerun.core.errors import RequestError
from forerun.frontends.server.bodies.conversation import NOT_TOO_MANY, Effort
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
from forerun.frontends.server.bodies.translated import (
    LABELLED,
    Json,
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

_NOT_STORED = "nothing is stored, so 'input' must hold the whole conversation"
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Tool(Table):
    """A function, a custom tool that takes one text, a namespace of those, or a tool that a server would run."""

    foreign = LABELLED

    type: Label
    name: Label = ""
    description: str | None = None
    parameters: Json | None = None
    strict: StrictBool = False
    format: Json = {}
    tools: Annotated[Items["_Tool"], Field(max_length=MOST_TOOLS)] = []

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise ValueError("a tool needs its 'name' beside its 'type', and not inside a 'function'")
        return self

    def as_function(self, name: str) -> Json:
        if self.type == "function":
            return function(name, self.description, self.parameters, self.strict)
        grammar = self.format.get("definition")
        rule = f"\nThe input must match this {self.format.get('syntax')} grammar:\n{grammar}" if grammar else ""
        return function(name, (self.description or "") + rule, _ONE_STRING, False)


class Named(NamedTuple):
    """A tool, under the name that its client knows."""

    tool: _Tool
    namespace: str | None


def _full_name(namespace: Any, name: Any) -> str:
    return f"{namespace}__{name}" if namespace and namespace != "functions" else str(name)


class _Message(Table):
    """What someone said."""

    foreign = LABELLED

    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class _Thought(Table):
    """A piece of reasoning."""

    foreign = LABELLED

    text: str


class _Reasoning(Table):
    """Reasoning that is sent back."""

    foreign = LABELLED

    content: Items[_Thought] = []
    summary: Items[_Thought] = []
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        given = "".join(one.text for one in self.content) or unpacked(self.encrypted_content)
        return given or "\n".join(one.text for one in self.summary)


class _Call(Table):
    """A call that is sent back. That of a custom tool has an `input`."""

    foreign = LABELLED

    call_id: str
    name: Label
    namespace: Label | None = None
    arguments: str = ""
    input: str | None = None


class _Output(Table):
    """A call's result."""

    foreign = LABELLED

    call_id: str
    output: Texts = ""


class _MoreTools(Table):
    """Tools that come as an item."""

    foreign = LABELLED

    tools: Annotated[Items[_Tool], Field(max_length=MOST_TOOLS)]


_KINDS = {"message": "message", "reasoning": "reasoning", "additional_tools": "tools"}
_KINDS |= {"function_call": "call", "custom_tool_call": "call"}
_KINDS |= {"function_call_output": "output", "custom_tool_call_output": "output"}
_Item: TypeAlias = Annotated[
    Annotated[_Message, Tag("<message>")]
    | Annotated[_Reasoning, Tag("<reasoning>")]
    | Annotated[_Call, Tag("<call>")]
    | Annotated[_Output, Tag("<output>")]
    | Annotated[_MoreTools, Tag("<tools>")],
    by_type(
        _KINDS,
        lambda item: item.get("type") or ("message" if "role" in item else None),
        f"this type of item is not supported, nor a reference to a stored one; send one of {', '.join(_KINDS)}",
    ),
]


class _Format(Table):
    """The form of the answer."""

    type: Literal["text", "json_object", "json_schema"]
    name: Label | None = None
    description: str | None = None
    strict: StrictBool | None = None  # the schema is always enforced
    body: Json | None = Field(default=None, alias="schema")


class _TextOptions(Table):
    """How the answer is written."""

    foreign = Foreign(harmless=frozenset({"verbosity"}))

    format: _Format | None = None


class _ReasoningOptions(Table):
    """How much the model reasons. Its reasoning is given whole, and never summed up."""

    foreign = Foreign(
        harmless=frozenset({"summary", "generate_summary", "context"}),
        unsupported={"mode": Unsupported("the model reasons in one way", ("standard",))},
    )

    effort: Effort | None = None


class ResponsesBody(Translated):
    """A request to /v1/responses."""

    foreign = foreign_to(
        """access_programs client_metadata context_management image max_tool_calls storage_routing stream_options
        truncation""",
        {
            **dict.fromkeys(("previous_response_id", "conversation", "prompt"), Unsupported(_NOT_STORED)),
            **dict.fromkeys(("background", "background_options"), Unsupported(_NOT_STORED, (False,))),
            "top_logprobs": Unsupported("only /v1/chat/completions gives logprobs", (0,)),
        },
    )

    input: Annotated[Annotated[str, AS_ONE] | Annotated[Items[_Item], AS_LIST], BY_SHAPE, NOT_TOO_MANY]
    instructions: str | None = None
    max_output_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    tools: Annotated[Items[_Tool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: StrictBool = True
    reasoning: _ReasoningOptions | None = None
    text: _TextOptions | None = None
    include: Items[Label] = []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.instructions and all(isinstance(item, _MoreTools) for item in self._items):
            raise FieldError("input", "'input' needs at least 1 item beside tools; give a message")
        if "message.output_text.logprobs" in self.include:
            raise FieldError("include", "logprobs are not supported here; use /v1/chat/completions")
        return self

    @property
    def _items(self) -> list[Any]:
        return [_Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @cached_property
    def named(self) -> dict[str, Named]:
        """The tools that the model is offered, by the names that it is given for them."""
        given = self.tools + [tool for item in self._items if isinstance(item, _MoreTools) for tool in item.tools]
        each = [
            Named(one, tool.name) if tool.tools else Named(tool, None) for tool in given for one in tool.tools or [tool]
        ]
        named: dict[str, Named] = {}
        for one in (one for one in each if one.tool.type in ("function", "custom")):
            if named.setdefault(name := _full_name(one.namespace, one.tool.name), one) != one:
                raise RequestError(f"two different tools are named {name!r:.80}; rename one")
        return named

    def _choice(self) -> Any:
        def chosen(one: Any) -> Json:
            if not isinstance(one, dict) or one.get("type") not in ("function", "custom"):
                raise RequestError("this tool_choice is not supported, as the server runs no tools; choose a function")
            return {"name": _full_name(one.get("namespace"), one.get("name"))}

        if isinstance(choice := self.tool_choice, str):
            return choice
        if choice.get("type") == "allowed_tools" and isinstance(tools := choice.get("tools"), list):
            return {"allowed_tools": {"mode": choice.get("mode", "auto"), "tools": list(map(chosen, tools))}}
        return chosen(choice)

    def _turns(self) -> Iterator[Json]:
        """An assistant's message is made of its reasoning, text and calls, which come as separate items."""
        if self.instructions:
            yield {"role": "system", "content": self.instructions}
        reasoning, texts, calls = list[str](), list[str](), list[Json]()
        for item in [*(item for item in self._items if not isinstance(item, _MoreTools)), None]:
            is_own = isinstance(item, _Reasoning | _Call) or (isinstance(item, _Message) and item.role == "assistant")
            if not is_own and (reasoning or texts or calls):
                yield {
                    "role": "assistant",
                    "content": "".join(texts),
                    "reasoning": "".join(reasoning),
                    "tool_calls": calls,
                }
                reasoning, texts, calls = [], [], []
            if isinstance(item, _Reasoning):
                reasoning.append(item.text)
            elif isinstance(item, _Call):
                arguments = item.arguments if item.input is None else {"input": item.input}
                calls.append(call(item.call_id, _full_name(item.namespace, item.name), arguments))
            elif isinstance(item, _Output):
                yield {"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)}
            elif item and is_own:
                texts.append("\n" * bool(texts and not calls) + joined(item.content))
            elif item:
                yield {"role": item.role, "content": joined(item.content)}

    def _chat_fields(self, options: ServerOptions) -> Json:
        form = self.text and self.text.format
        schema = {"json_schema": {"schema": form.body}} if form and form.type == "json_schema" else {}
        return {
            "messages": list(self._turns()),
            "tools": [one.tool.as_function(name) for name, one in self.named.items()],
            "tool_choice": self._choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "response_format": form and {"type": form.type, **schema},
            "max_tokens": self.max_output_tokens,
        }
