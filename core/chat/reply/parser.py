"""Sorts a reply's text into reasoning, content and tool calls, with transformers' streaming response parser.

That parser only finds where each region begins, and where reasoning ends. Left to read a call itself, it would give
the arguments only at the end, close the call at a marker inside a string, strip indentation, and raise on a fault.
"""

from functools import cache
from typing import Any

import regex

from forerun.core.chat.formats import SPACE, CallFormat, ReasoningFormat
from forerun.core.chat.markers import Markers
from forerun.core.chat.reply.calls import CallReader, as_json, loaded
from forerun.core.chat.reply.cursor import Cursor, Malformed, Reading
from forerun.core.chat.reply.message import Kind, Message, Part
from forerun.core.chat.sets import without_repeats
from forerun.core.chat.tools import Tool, Tools

_NOWHERE = "(?!)"


class Syntax:
    """The patterns of a model's formats, for its tokenizer."""

    def __init__(self, calls: CallFormat | None, reasoning: ReasoningFormat | None, tokens: dict[str, int]) -> None:
        self.calls, self.reasoning = calls, reasoning
        self.markers = Markers([name for form in (calls, reasoning) if form for name in form.markers], tokens)
        self.compile = cache(lambda pattern: regex.compile(self.markers.pattern(pattern), regex.DOTALL))
        self.template = cache(self._template)

    def _template(self, place: str) -> Any:
        """Return the response template for the text from the reply's "start", a "call" or other "text" on."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        markers, reasoning = self.markers, self.reasoning
        fields: dict[str, dict[str, Any]] = {"content": {}}
        begins = _NOWHERE if place == "text" else r"\A"  # the answer
        if reasoning:
            opening, closing = markers.literal(reasoning.opening), markers.literal(reasoning.closing)
            where = markers.pattern(reasoning.header) or (rf"\A{SPACE}" if place == "start" else _NOWHERE)
            fields["reasoning"] = {"open_pattern": where + opening, "close": markers.signed(reasoning.closing)}
            fields["content"] = {"close_pattern": markers.pattern(reasoning.silent)} if reasoning.silent else {}
            begins += f"|(?<={closing})"
        if self.calls:  # the region has no end, and holds its own opening
            where = f"(?:{begins}|(?={markers.literal(self.calls.start)}))" if self.calls.only_first else ""
            opening = regex.sub(r"\(\?P<\w+>", "(?:", markers.pattern(self.calls.opening))
            fields["call"] = {"open_pattern": f"{where}(?={opening})"}
        return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


class ReplyParser:
    """Builds one reply's message. Its result does not depend on how the text is cut into pieces."""

    def __init__(self, syntax: Syntax, tools: Tools, reasoning: bool, hold: int | None = None) -> None:
        """`reasoning` says that the prompt has opened it.

        A call is given out once it is whole or, given `hold`, once its arguments have that many characters.
        """
        self.message = Message()
        self.reasons = reasoning
        self.has_reasoned = self.has_answered = False  # since the caller last cleared them
        self._syntax, self._tools, self._hold = syntax, tools, hold
        self._space: list[str] = []  # held back, as it is dropped before a call or the end of the reasoning
        self._trims = reasoning  # whether the line breaks before the next text only set it off
        self._cursor = Cursor(syntax.compile)
        self._reader: Reading[None] | None = None
        self._arguments, self._size = list[str](), 0
        self._streamed: Part | None = None
        self._calls = 0
        self._spoke = False
        if syntax.calls or syntax.reasoning:
            self._start(
                "start", syntax.markers.signed(syntax.reasoning.opening) if syntax.reasoning and reasoning else ""
            )

    def _start(self, place: str, prefix: str = "") -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._regions = ResponseParser(self._syntax.template(place), prefix=prefix)

    def feed(self, text: str, ended: bool = False) -> None:
        if not (self._syntax.calls or self._syntax.reasoning):
            self.message.add("content", text)
        else:
            self._parse(text, ended)
        if ended:
            if not (self.reasons or self._trims or self._after_call):
                self.message.add("content", "".join(self._space))
            self.message.close()

    def _parse(self, text: str, ended: bool) -> None:
        self._cursor.ended = ended
        self.has_answered |= self._reader is not None
        while True:
            if not self._reader:
                text = self._find_regions(text, ended)
            if not self._reader or (rest := self._read_calls(self._reader, text)) is None:
                break
            text = rest

    @property
    def _after_call(self) -> bool:
        return bool(self.message.parts) and self.message.parts[-1].kind == "call"

    def _find_regions(self, text: str, ended: bool) -> str:
        """Return the text that belongs to a call, if one begins."""
        call = ""
        for event in self._regions.feed(text) + (self._regions.finalize()[1] if ended else []):
            self.has_answered |= event["field"] != "reasoning"
            if event["field"] == "call":
                call += event.get("text", "")
            elif event["type"] == "region_chunk":
                self._say(event["field"], event["text"])
            elif event["field"] == "reasoning":
                self.reasons, self.has_reasoned = event["type"] == "region_open", True
                self._space, self._trims = [], True
        if call and self._syntax.calls:
            reader = CallReader(self._syntax.calls, self._cursor, self._syntax.markers.spelt, self)
            self._reader = reader.read(self._tools.shown)
        return call

    def _read_calls(self, reader: Reading[None], text: str) -> str | None:
        """Return the text after the calls, or None while they go on."""
        cursor = self._cursor
        cursor.rest += text
        try:
            next(reader)
            return None
        except StopIteration:
            self._start("call")
        except Malformed:
            if self._streamed:
                self._streamed.broken, self._streamed = True, None
                self.message.close()
            read = "".join(cursor.read)
            self._say("content", read or cursor.rest[:1])
            cursor.rest = cursor.rest[not read :]
            self._start("text")
        rest, cursor.rest, cursor.read, self._reader = cursor.rest, "", [], None
        return rest

    def _say(self, kind: Kind, text: str) -> None:
        text = self._syntax.markers.spelt(text)
        body = text.rstrip() if kind == "reasoning" or self._syntax.calls or self._trims else text
        if body:
            whole = "".join(self._space) + body
            self.message.add(kind, whole.lstrip("\r\n") if self._trims else whole)
            self._space, self._trims, self._spoke = [], False, self._spoke or kind == "content"
        self._space.append(text[len(body) :])

    def _check(self, name: str, count: int) -> Tool:
        if name not in self._tools.callable or (self._calls + count > 1 and not self._tools.parallel):
            raise Malformed
        return self._tools.callable[name]

    def begin(self, name: str) -> Tool:
        self._tool, self._arguments, self._size = self._check(name, 1), [], 0
        self.write("")
        return self._tool

    def write(self, arguments: str) -> None:
        self._arguments.append(arguments)
        self._size += len(arguments)
        if self._hold is not None and self._size >= self._hold and not self._tool.has_sets:
            # A last brace waits for the call's end, so that no client finds whole arguments in a broken call.
            text = "".join(self._arguments)
            self._arguments = ["}"] * text.endswith("}")
            self._give_out(text.removesuffix("}"))

    def _give_out(self, arguments: str) -> None:
        self._streamed = self._streamed or self.message.open("call", self._tool.name)
        self.message.add("call", arguments)

    def commit(self) -> None:
        text, root = "".join(self._arguments), self._tool.parameters
        if self._tool.has_sets and (value := loaded(text)) != (distinct := without_repeats(root, [root], value)):
            text = as_json(distinct)
        self._give_out(text)
        self.message.close()
        self._streamed, self._space, self._cursor.read = None, [], []
        self._trims = not self._spoke
        self._calls += 1

    def take_all(self, calls: list[tuple[str, str]]) -> None:
        for name, _ in calls:
            self._check(name, len(calls))
        for name, arguments in calls:
            self.begin(name)
            self.write(arguments)
            self.commit()
