"""One model's way of chatting: its template, and the formats of its replies."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from forerun.core.chat import choosing
from forerun.core.chat.formats import LISTED, CallFormat
from forerun.core.chat.prompt.conversation import Message, check_depth, read_conversation
from forerun.core.chat.prompt.escaping import Escaper
from forerun.core.chat.prompt.fitting import describing_tools, fitted, forbidding_calls
from forerun.core.chat.prompt.template import ChatTemplate
from forerun.core.chat.reply.parser import Syntax
from forerun.core.chat.tools import Tools, read_tools
from forerun.core.config.settings import Settings
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.logits.reasoning import Place, Reasoning
from forerun.core.models.loaded import LoadedModel

# Only these are kept, as others may hold a model in memory.
_SETTINGS = ("tool_call_parser", "reasoning_parser", "tool_strict_level", "exclude_tools_when_tool_choice_none")
_NO_PARAMETERS = {"type": "object", "properties": {}}
_BEFORE_A_MESSAGE = 64  # characters, within which a template opens or closes the reasoning


@dataclass(frozen=True)
class Rendered:
    """A conversation as a prompt."""

    pieces: list[str]  # no token spans two of them
    start: Place  # of the reply that follows
    continues: bool  # whether that goes on from the last message

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Dialect:
    """A model's formats under one chat template."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None, settings: Settings | None = None) -> None:
        settings = settings or Settings.model_construct()
        self.tokenizer, self._template = tokenizer, ChatTemplate(tokenizer.wrapped, source)
        self._call_parser = settings.tool_call_parser
        self.strict_level, self._hides_tools = settings.tool_strict_level, settings.exclude_tools_when_tool_choice_none
        self._added = {tokenizer.piece(token): token for token in tokenizer.added}
        self._reasoning = choosing.reasoning_format(settings.reasoning_parser, self._template)
        self.syntax = lru_cache(self._syntax)

    @cached_property
    def _own_calls(self) -> CallFormat | None:
        return choosing.call_format(self._call_parser, self._template, self.tokenizer.wrapped, self._added)

    @property
    def calls(self) -> CallFormat:
        return self._own_calls or LISTED

    def _syntax(self, calls: CallFormat | None, reasons: bool) -> Syntax:
        return Syntax(calls, self._reasoning if reasons else None, self._added)

    def spelt(self, text: str) -> tuple[int, ...]:
        """Return the tokens of a text of the reasoning's format, as they are in the middle of a reply."""
        pieces = self.syntax(None, True).markers.split(text)
        runs = ([one] if isinstance(one, int) else self.tokenizer.encode_pieces(["", one], False) for one in pieces)
        return tuple(token for run in runs for token in run)

    @cached_property
    def reasoning(self) -> Reasoning | None:
        if (form := self._reasoning) is None:
            return None
        markers = frozenset(self.syntax(None, True).markers.signs)
        return Reasoning(self.tokenizer, markers, self.spelt(form.opening), self.spelt(form.closing), not form.header)

    @cached_property
    def _escape(self) -> Escaper:
        """Control tokens are the special ones, and the other added ones that the template or a format writes."""
        written = "".join([self._template.source, *self.calls.markers, *self.syntax(None, True).markers.tokens])
        names = (name for name, token in self._added.items() if token in self.tokenizer.special or name in written)
        return Escaper(
            [name for name in names if self._added[name] in self.tokenizer.special or re.match(r"[^\w\s]", name)]
        )

    def _escaped(self, message: Message, is_continued: bool) -> Message:
        """A program's own words may hold control tokens: its system message, and the start that it gives a reply."""
        escaped, content = self._escape(message), message["content"]
        if is_continued or message["role"] in ("system", "developer"):
            return escaped | {"content": content}
        form = self._reasoning
        if form and message["role"] == "assistant" and "reasoning" not in message and isinstance(content, str):
            # Reasoning that was sent back within the content keeps its markers, by which templates find it.
            before, closing, answer = content.partition(form.closing)
            opening = form.opening if before.lstrip().startswith(form.opening) else ""
            if closing and (opening or self._template.first_prompt.rstrip().endswith(form.opening)):
                reasoning = before.lstrip().removeprefix(opening)
                return escaped | {"content": opening + self._escape(reasoning) + closing + self._escape(answer)}
        return escaped

    def _start(self, text: str, continued: Any) -> Place:
        """Only the end of the prompt counts, which the template wrote, or the message that is continued."""
        if (form := self._reasoning) is None:
            return Place("answer")
        if continued is None:
            if (ending := text.rstrip()).endswith(form.opening):
                return Place("reasoning")
            return Place("answer" if ending.endswith(form.closing) else "opening")
        ending = text[-len(str(continued)) - _BEFORE_A_MESSAGE :]
        return Place("reasoning" if ending.rfind(form.opening) > ending.rfind(form.closing) else "answer")

    def _with_tools(self, messages: list[Message], tools: Tools) -> tuple[list[Message], dict[str, Any]]:
        if not tools.shown or (self._hides_tools and not tools.callable):
            return messages, {}
        check_depth(tools.shown, "a tool")
        shown = self._escape(tools.shown)
        if not (self._own_calls and self._template.shows_tools):
            return describing_tools(messages, shown, self.calls), {}
        if self._template.needs_descriptions:
            defaults = {"description": "", "parameters": _NO_PARAMETERS}
            shown = [one | {"function": one["function"] | (defaults | one["function"])} for one in shown]
        return messages, {"tools": shown}

    def render(self, conversation: Any, tools: Tools, options: Mapping[str, Any]) -> Rendered:
        """`options` go to the chat template."""
        messages, continues = read_conversation(conversation), bool(options.get("continue_final_message"))
        continued = messages[-1]["content"] if continues else None
        check_depth(options, "an option of the chat template")
        escaped = self._escape(options)  # which also checks their text
        options = {key: escaped[key] if key in ("documents", "tools") else options[key] for key in options}
        if options.get("tools") and not self._template.shows_tools:
            tools = read_tools(options.pop("tools"))
        messages = [self._escaped(one, continues and one is messages[-1]) for one in messages]
        messages, shown = self._with_tools(messages, tools)
        messages = fitted(messages, self._template, self.calls, bool(self._own_calls) or not tools.shown)
        if tools.shown and not (tools.callable or shown or self._hides_tools):
            messages = forbidding_calls(messages)
        text = self._template.render(messages, options | shown)
        return Rendered(self._escape.pieces(text), self._start(text, continued), continues)

    def token_ids(self, conversation: Any) -> list[int]:
        """Return the prompt of a conversation that has no tools or options."""
        return self.tokenizer.encode_pieces(self.render(conversation, Tools(), {}).pieces, False)


def dialects(model: LoadedModel, settings: Settings) -> Callable[[str | None], Dialect]:
    """Return a function that gives the model's dialect under a chat template, or under its own for None."""
    settings = Settings.model_construct(**{name: getattr(settings, name) for name in _SETTINGS})
    return lru_cache(8)(lambda source: Dialect(model.require_tokenizer("a chat"), source, settings))
