"""Reads tool calls in any format as they are written, and gives their arguments as JSON."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeAlias

from forerun.core.chat import parameters
from forerun.core.chat.formats import BARE_KEY, GEMMA_QUOTE, SPACE, XML_KEY, CallFormat
from forerun.core.chat.reply.cursor import Cursor, Malformed, Reading
from forerun.core.chat.tools import Tool

_Write: TypeAlias = Callable[[str], object]
_MOST_DEPTH = 100  # of lists and objects
_SCALAR = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's template writes them
# A value may itself hold the tag that closes it.
_PARAMETER_END = f"\\n?</parameter>(?={SPACE}<(?:parameter=|/function>))"


class Receiver(Protocol):
    """Takes calls as they are read."""

    def begin(self, name: str) -> Tool:
        """Raise `Malformed` if that tool cannot be called."""

    def write(self, arguments: str) -> None: ...

    def commit(self) -> None: ...

    def take_all(self, calls: list[tuple[str, str]]) -> None:
        """Take these names and arguments, or raise `Malformed` and take none."""


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


class CallReader:
    """Reads from one opening marker to its closing one. What it has written is always the start of valid JSON."""

    def __init__(self, form: CallFormat, cursor: Cursor, spelt: Callable[[str], str], receiver: Receiver) -> None:
        """`spelt` writes out the markers in a string."""
        self._form, self._cursor, self._spelt, self._receiver = form, cursor, spelt, receiver

    def read(self, tools: list[dict[str, Any]]) -> Reading[None]:
        opening = yield from self._cursor.expect(self._form.opening)
        if self._form.template:
            yield from self._by_template(self._form.template, tools)
            return
        if not (name := opening.groupdict().get("name")):
            yield from self._named_objects()
        elif self._form.arguments == "xml":
            yield from self._parameters(self._receiver.begin(name))
        else:
            self._receiver.begin(name)
            yield from self._arguments(self._receiver.write)
        if self._form.closing:
            yield from self._cursor.match(SPACE)
            # A stop string may have taken the marker.
            yield from self._cursor.expect(self._form.closing + ("" if self._form.arguments == "xml" else r"|\Z"))
        self._receiver.commit()

    def _sign(self, signs: str) -> Reading[str]:
        """Read one of these signs if it comes next."""
        found = yield from self._cursor.match(f"{SPACE}([{signs}])")
        return found[1] if found else ""

    def _goes_on(self, closing: str) -> Reading[bool]:
        if not (sign := (yield from self._sign(f",\\{closing}"))):
            raise Malformed
        return sign == ","

    def _escaping(self, write: _Write) -> _Write:
        return lambda text: write(as_json(self._spelt(text))[1:-1])

    def _string(self, write: _Write) -> Reading[bool]:
        """Read a string if one comes next."""
        cursor = self._cursor
        yield from cursor.match(SPACE)
        if self._form.arguments == "gemma" and (yield from cursor.match(GEMMA_QUOTE)):
            write('"')
            yield from cursor.until(GEMMA_QUOTE, self._escaping(write))
        elif (yield from cursor.match('"')):
            write('"')
            while (sign := (yield from cursor.until(r'["\\\x00-\x1f]', self._escaping(write)))) != '"':
                if sign != "\\":
                    raise Malformed
                write(sign + (yield from cursor.expect(r'["\\/bfnrt]|u[0-9a-fA-F]{4}'))[0])
        else:
            return False
        write('"')
        return True

    def _text(self) -> Reading[str]:
        pieces: list[str] = []
        if not (yield from self._string(pieces.append)):
            raise Malformed
        return json.loads("".join(pieces))

    def _key(self) -> Reading[str]:
        bare = self._form.arguments == "gemma" and (yield from self._cursor.match(f"{SPACE}({BARE_KEY})"))
        key = bare[1] if bare else (yield from self._text())
        yield from self._cursor.expect(SPACE + ":")
        return key

    def _value(self, write: _Write, depth: int = 0) -> Reading[None]:
        if depth > _MOST_DEPTH:
            raise Malformed
        if opening := (yield from self._sign(r"\[{")):
            closing = "]" if opening == "[" else "}"
            write(opening)
            more = not (yield from self._sign("\\" + closing))
            while more:
                if opening == "{":
                    write(as_json((yield from self._key())) + ": ")
                yield from self._value(write, depth + 1)
                if more := (yield from self._goes_on(closing)):
                    write(", ")
            write(closing)
        elif not (yield from self._string(write)):
            word = (yield from self._cursor.expect(r"[\w.+-]{1,1000}"))[0]
            word = _PYTHON_WORDS.get(word, word) if self._form.arguments == "gemma" else word
            if not _SCALAR.fullmatch(word):
                raise Malformed
            write(word)

    def _arguments(self, write: _Write) -> Reading[None]:
        if (yield from self._cursor.match(SPACE + r"(?=\{)")):
            yield from self._value(write)
        elif isinstance(value := loaded((yield from self._text())), dict):  # some models put the JSON in a string
            write(as_json(value))
        else:
            raise Malformed

    def _named_objects(self) -> Reading[None]:
        listed = yield from self._sign(r"\[")
        yield from self._named_object()
        while listed and (yield from self._goes_on("]")):
            self._receiver.commit()
            yield from self._named_object()

    def _named_object(self) -> Reading[None]:
        """Read {"name": ..., "arguments": ...}, whose keys may come in any order."""
        yield from self._cursor.expect(SPACE + r"\{")
        named = given = False
        early: list[str] = []
        more = True
        while more:
            key = yield from self._key()
            if key == "name" and not named:
                self._receiver.begin((yield from self._text()))
                self._receiver.write("".join(early))
                named = True
            elif key in ("arguments", "parameters") and not given:
                yield from self._arguments(self._receiver.write if named else early.append)
                given = True
            elif key in ("id", "type"):
                yield from self._text()
            else:
                raise Malformed
            more = yield from self._goes_on("}")
        if not named:
            raise Malformed
        self._receiver.write("" if given else "{}")

    def _parameters(self, tool: Tool) -> Reading[None]:
        """Read Qwen's <parameter=key> tags. Only the one line break on each side of a value is not part of it."""
        cursor, write, separator = self._cursor, self._receiver.write, ""
        root = tool.parameters
        top = parameters.top(root)
        write("{")
        while found := (yield from cursor.match(rf"{SPACE}<parameter=({XML_KEY})>\n?")):
            write(f"{separator}{as_json(key := self._spelt(found[1]))}: ")
            separator, schema = ", ", parameters.of_key(top, key)
            types = parameters.types(root, schema)
            is_json = tool.strict and schema is not None and parameters.bare_values(root, schema) is None
            if is_json or not types or types - {"string", "null"}:
                pieces: list[str] = []
                yield from cursor.until(_PARAMETER_END, pieces.append)
                text = self._spelt("".join(pieces))
                write(text.strip() if is_json and loaded(text) is not Malformed else _typed(text, types))
            elif "null" in types and (yield from cursor.match(f"(?:null|None){_PARAMETER_END}")):
                write("null")
            else:
                write('"')
                yield from cursor.until(_PARAMETER_END, self._escaping(write))
                write('"')
        write("}")

    def _by_template(self, template: dict[str, Any], tools: list[dict[str, Any]]) -> Reading[None]:
        """Have transformers read the whole region, as a response template describes it."""
        from transformers.utils.chat_parsing import parse_response

        yield from self._cursor.until(self._form.closing, len)
        try:
            text = self._spelt("".join(self._cursor.read))
            found = parse_response(text, template, prefix="", tools=tools)["tool_calls"]
            found = [call for one in parameters.listed(found) for call in parameters.listed(one)]
            named = [call.get("function", call) for call in found]
            calls = [(str(call["name"]), as_json(dict(call.get("arguments", {})))) for call in named]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Malformed from None
        if not calls:
            raise Malformed
        self._receiver.take_all(calls)


def loaded(text: str) -> Any:
    """Return a JSON text's value, or `Malformed`."""
    with suppress(ValueError, RecursionError):
        as_json(value := json.loads(text))
        return value
    return Malformed


def _typed(text: str, types: set[str]) -> str:
    """Return a bare value as JSON. It is a string unless it reads as another of its types."""
    value = loaded(_PYTHON_WORDS.get(text.strip(), text))
    fits = value is not Malformed and (not types or parameters.json_type(value) in types)
    return as_json(value if fits and not isinstance(value, str) else text)
