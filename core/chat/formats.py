"""How each family of models writes its tool calls and its reasoning."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

NAME = r"[\w.:/-]{1,128}"  # of a tool
BARE_KEY = r"[\w$@.-]{1,256}"  # of an argument, as Gemma writes it
XML_KEY = r"[^>\n]{1,256}"
SPACE = r"\s{0,256}"
_NAMED = f"(?P<name>{NAME})"


@dataclass(frozen=True)
class CallFormat:
    """One way to write calls. The patterns say what is read, and the texts what a grammar makes the model write.

    A marker stands in a pattern as it is, unescaped. Where the tokenizer has a token for it, only that token counts.
    """

    parser: str  # the value of `tool_call_parser` that chooses it
    markers: tuple[str, ...]
    opening: str  # a pattern; without a group `name`, a JSON object with the name follows, or a list of them
    closing: str  # a pattern
    arguments: Literal["json", "xml", "gemma", "python", "unknown"]
    # The calls are written as: start, lead, (head, arguments, tail) for each with `between` them, end.
    start: str = ""
    lead: str = ""
    head: str = ""  # NAME stands for the tool's
    tail: str = ""
    between: str | None = None  # None if a reply has one call at most
    end: str = ""
    only_first: bool = False  # a call needs no marker, so it counts only where the answer begins
    template: dict[str, Any] | None = field(default=None, compare=False)  # for transformers to read the calls with


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    markers: tuple[str, ...]
    opening: str
    closing: str
    after: str = ""  # what the model writes between that and its answer
    # gpt-oss writes a header before each part of its reply. These are the patterns of the one that may stand before
    # `opening` and of those that are left out of the text, and the header of an answer.
    header: str = ""
    silent: str = ""
    answer: str = ""


_JSON_HEAD = '{"name": "NAME", "arguments": '
_HERMES = CallFormat(
    "hermes",
    ("<tool_call>", "</tool_call>"),
    opening="<tool_call>",
    closing="</tool_call>",
    arguments="json",
    start="<tool_call>",
    head="\n" + _JSON_HEAD,
    tail="}\n</tool_call>",
    between="\n<tool_call>",
)
# SmolLM2 was trained on this one. A model whose chat template has no tools is asked to write it.
LISTED = replace(_HERMES, lead="[", head=_JSON_HEAD, tail="}", between=", ", end="]</tool_call>")

_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_ROLE = "(?:<|start|>assistant)?"
_TYPE = " ?(?:<|constrain|>)? ?(?:json|code)?<|message|>"
_CHANNEL = "<|channel|>(?:commentary|analysis)"
_PYTHON_MARKERS = ("<|tool_call_start|>", "<|tool_call_end|>")
GEMMA_QUOTE = '<|"|>'

# A model gets the first that can read a call as its chat template writes it.
CALL_FORMATS = (
    _HERMES,
    replace(
        _HERMES,
        parser="qwen3_coder",
        opening=f"<tool_call>{SPACE}<function={_NAMED}>",
        closing=f"</function>(?:{SPACE}</tool_call>|{SPACE}\\Z)",
        arguments="xml",
        head="\n<function=NAME>\n",
        tail="</function>\n</tool_call>",
    ),
    CallFormat(
        "mistral",
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        opening=f"[TOOL_CALLS] ?{_NAMED}(?:[CALL_ID]{NAME})?[ARGS]",
        closing="",
        arguments="json",
        start="[TOOL_CALLS]",
        head="NAME[ARGS]",
        between="[TOOL_CALLS]",
    ),
    replace(
        LISTED,
        parser="mistral",
        markers=("[TOOL_CALLS]",),
        opening="[TOOL_CALLS]",
        closing="",
        start="[TOOL_CALLS]",
        end="]",
    ),
    CallFormat(
        "gemma4",
        ("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
        opening=f"<|tool_call>call:{_NAMED}(?= ?\\{{)",
        closing="<tool_call|>",
        arguments="gemma",
        start="<|tool_call>",
        head="call:NAME",
        tail="<tool_call|>",
        between="<|tool_call>",
    ),
    CallFormat(
        "openai",
        _HARMONY_MARKERS,
        opening=rf"{_ROLE}(?: to=functions\.{_NAMED}{_CHANNEL}|{_CHANNEL} to=functions\.{_NAMED}){_TYPE}",
        closing="",
        arguments="json",
        head="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    ),
    CallFormat(
        "lfm2",
        _PYTHON_MARKERS,
        opening="<|tool_call_start|>",
        closing="<|tool_call_end|>",
        arguments="python",
        start="<|tool_call_start|>",
        lead="[",
        head="NAME(",
        tail=")",
        between=", ",
        end="]<|tool_call_end|>",
        template={
            "start_anchor": "<|im_start|>assistant\n",
            "fields": {
                "tool_calls": dict(zip(("open", "close"), _PYTHON_MARKERS, strict=True))
                | {"content": "python-call-list"}
            },
        },
    ),
    CallFormat(
        "llama3_json",
        ("<|python_tag|>",),
        opening=f'(?:<|python_tag|>)?(?={SPACE}\\{{{SPACE}"(?:name|type)")',
        closing="[;,]?",
        arguments="json",
        start="<|python_tag|>",
        head='{"name": "NAME", "parameters": ',
        tail="}",
        only_first=True,
    ),
)

REASONING_FORMATS = {
    "openai_gptoss": ReasoningFormat(
        _HARMONY_MARKERS,
        "<|channel|>analysis<|message|>",
        "<|end|>",
        after="<|start|>assistant",
        header=_ROLE,
        silent=f"{_ROLE}<|channel|>(?:final|commentary){_TYPE}|<|end|>",
        answer="<|channel|>final<|message|>",
    ),
    "gemma4": ReasoningFormat(("<|channel>", "<channel|>"), "<|channel>thought", "<channel|>"),
    "mistral": ReasoningFormat(("[THINK]", "[/THINK]"), "[THINK]", "[/THINK]"),
    "qwen3": ReasoningFormat(("<think>", "</think>"), "<think>", "</think>", after="\n\n"),
}


def effort_options(effort: str | None) -> dict[str, Any]:
    """Return the variables by which chat templates learn how much to reason."""
    return {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
