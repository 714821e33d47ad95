"""Finds out from a model's chat template and tokenizer which formats it writes."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from forerun.core.chat.formats import CALL_FORMATS, REASONING_FORMATS, CallFormat, ReasoningFormat
from forerun.core.chat.prompt import template as probe
from forerun.core.chat.prompt.template import ChatTemplate
from forerun.core.chat.reply.parser import ReplyParser, Syntax
from forerun.core.chat.tools import read_tools


def _reads_its_call(form: CallFormat, template: ChatTemplate) -> bool:
    syntax, text = Syntax(form, None, {}), template.written_call
    for found in syntax.compile(form.opening).finditer(text):
        if form.only_first and not regex.search(r"assistant\W{0,4}(?:\w+\|>\s*)?\Z", text[: found.start()]):
            continue
        (parser := ReplyParser(syntax, read_tools(probe.TOOLS), reasoning=False)).feed(text[found.start() :], True)
        if any(json.loads(call.text) == probe.ARGUMENTS for call in parser.message.calls):
            return True
    return False


def _described(response_template: Any, tokens: Mapping[str, int]) -> CallFormat | None:
    """Return the format that a tokenizer's own `response_template` describes."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        field = load_response_template(response_template).fields["tool_calls"]
        patterns = [field.open_re.pattern, field.close_re.pattern if field.close_re else r"\Z"]
    except (ValueError, KeyError, AttributeError):
        return None
    text = json.dumps(response_template["fields"]["tool_calls"], ensure_ascii=False).replace("\\", "")
    markers = tuple(name for name in tokens if name in text and not name[0].isalnum() and name.strip())
    for name in markers:
        escaped = "".join(rf"\\?{regex.escape(character)}" for character in name)
        patterns = [regex.sub(escaped, name.replace("\\", r"\\"), pattern) for pattern in patterns]
    only_calls = {"start_anchor_pattern": r"\A", "fields": {"tool_calls": response_template["fields"]["tool_calls"]}}
    return CallFormat("hf", markers, patterns[0], patterns[1], "unknown", template=only_calls)


def call_format(name: str, template: ChatTemplate, tokenizer: Any, tokens: Mapping[str, int]) -> CallFormat | None:
    """Return the format that `tool_call_parser` names, or else the model's own if that is one that is known."""
    named = [form for form in CALL_FORMATS if form.parser == name]
    described = None if named else _described(getattr(tokenizer, "response_template", None), tokens)
    if name == "hf" and described:
        return described
    if not (named or template.shows_tools):
        return None
    if template.written_call:
        fitting = (form for form in named or CALL_FORMATS if _reads_its_call(form, template))
    else:
        fitting = (
            form for form in named or CALL_FORMATS if form.markers[0] in tokens or form.markers[0] in template.source
        )
    return next(fitting, named[0] if named else described)


def reasoning_format(name: str, template: ChatTemplate) -> ReasoningFormat | None:
    """Return the format that `reasoning_parser` names, or the one whose markers the template mentions."""
    if name != "auto":
        return REASONING_FORMATS.get(name)
    mentioned = (one for one in REASONING_FORMATS.values() if one.opening in template.source)
    return next(mentioned, REASONING_FORMATS["qwen3"] if "</think>" in template.source else None)
