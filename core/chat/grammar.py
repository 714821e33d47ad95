"""Writes the Lark grammar that holds a model's calls to its format, and their arguments to their schemas."""

import copy
import json
import re
from typing import Any

from forerun.core.chat import parameters
from forerun.core.chat.formats import BARE_KEY, GEMMA_QUOTE, XML_KEY, CallFormat
from forerun.core.chat.markers import Markers
from forerun.core.chat.sets import is_set
from forerun.core.chat.tools import Tool, Tools
from forerun.core.errors import RequestError
from forerun.core.logits.subschemas import Table, every_part, every_table

_ANY = "(?s:.*)"
# The names that each format can give an argument, but for those that Gemma's puts in quotes.
_KEYS = {"xml": XML_KEY, "gemma": BARE_KEY, "python": r"[A-Za-z_][A-Za-z0-9_-]{0,255}"}
_MOST_WRITTEN = 1 << 20  # characters of rules, repeats included; through $ref, a small schema can ask for billions
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
TOO_LARGE = "the tools are too large to be held to their schemas; send fewer, or simplify them"
_MOST_DEPTH = 8  # of the lists and objects that are written in Gemma's way; deeper ones are JSON, which is read too


def enforced(tool: Tool) -> Table:
    """Return a tool's schema without its prose. A model may not make up a parameter unless the schema allows that."""
    root = copy.deepcopy(tool.parameters) | {"type": "object"}
    for one in every_part(root):
        for key in ("description", "title", "examples", "default"):
            one.pop(key, None)
        if is_set(one):  # the reader sees to it
            del one["uniqueItems"]
    if "properties" in root and parameters.keywords(root, root).keys() <= _OBJECT_KEYWORDS:
        listed = root["properties"] if isinstance(root["properties"], dict) else ()
        if all(isinstance(key, str) and key in listed for key in parameters.listed(root.get("required", []))):
            root.setdefault("additionalProperties", False)
    return root


def _detached(root: Table, schema: Any) -> Any:
    """Return a part of a schema as a schema of its own, whose references still lead where they did."""
    if not (isinstance(schema, dict) and any("$ref" in one for one in every_table(schema))):
        return {} if schema is True else schema
    whole, part = json.loads(json.dumps([root, schema]))
    whole.pop("$id", None)
    for one in every_table([whole, part]):
        if isinstance(reference := one.get("$ref"), str) and reference.partition("/")[0] == "#":
            one["$ref"] = "#/$defs/whole" + reference[1:]
    return part | {"$defs": {"whole": whole}}


class _Rules:
    """The rules of one grammar. Each method returns an expression."""

    def __init__(self, form: CallFormat, markers: Markers, beside_json: bool) -> None:
        self._form, self._markers, self._beside_json = form, markers, beside_json
        self._names: dict[tuple[str, str], str] = {}
        self._written = 0

    def rule(self, body: str, options: str = "") -> str:
        self._written += len(body)
        if self._written > _MOST_WRITTEN:
            raise RequestError(TOO_LARGE)
        return self._names.setdefault((options, body), f"r{len(self._names)}")

    def lark(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def literal(self, text: str, name: str = "") -> str:
        """`name` takes the place of NAME, and is text even if it looks like a marker."""
        pieces = self._markers.split(text)
        spelt = (f"<[{one}]>" if isinstance(one, int) else json.dumps(one.replace("NAME", name)) for one in pieces)
        return " ".join(spelt) or '""'

    def text_until(self, marker: str) -> str:
        if marker in self._markers.tokens:
            return f"/{_ANY}/ {self.literal(marker)}"
        return self.rule(f"/{_ANY}/ {json.dumps(marker)}", "[lazy]")

    def json(self, schema: Any) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def call(self, tool: Tool) -> str:
        form = self._form
        if form.arguments == "python" and not all(re.fullmatch(_KEYS["python"], one) for one in tool.name.split(".")):
            raise RequestError(f"this model's format cannot call a tool named {tool.name!r}; name it as in Python")
        root = enforced(tool) if tool.strict else {"type": "object"}
        arguments = self.json(root) if form.arguments == "json" else self._keyed(tool.name, root)
        return f"{self._head(tool.name)} {self.rule(f'{arguments} {self.literal(form.tail)}')}"

    def _head(self, name: str) -> str:
        """A lexer never steps back, so where an answer in JSON may begin alike, the head is cut as JSON is."""
        head = self._form.head
        pieces = re.findall(r'"[^"]*"|[:,] |.', head) if self._form.only_first and self._beside_json else [head]
        return " ".join(self.literal(piece, name) for piece in pieces)

    def _keyed(self, name: str, root: Table) -> str:
        if not _is_plain_object(own := parameters.top(root)):
            raise RequestError(
                f"the tool {name!r} cannot be held to its schema in this model's format; at the top, list its "
                "'properties' and those that are 'required', and no other keyword"
            )
        members = self._members(root, own, 0)
        return f'"{{" {members} "}}"' if self._form.arguments == "gemma" else members

    def _members(self, root: Table, schema: Table, depth: int) -> str:
        """The keys that a schema lists, in the order in which the model has seen them, or else any keys."""
        style = self._form.arguments
        comma = {"xml": "", "gemma": '"," '}.get(style, '", " ')
        if not (listed := schema.get("properties")):
            if (other := schema.get("additionalProperties", True)) is False:
                return '""'
            member = self.rule(self._member(root, None, other, depth))
            return f"({member} ({comma}{member})*)?"
        required = schema.get("required", ())
        first = rest = '""'  # the members from here on, with none before them and with some
        for key in reversed(sorted(listed, key=str.lower) if style == "gemma" else list(listed)):
            if listed[key] is False and key not in required:
                continue
            member = f"{self._member(root, key, listed[key], depth)} {rest}"
            first = self.rule(member if key in required else f"{member} | {first}")
            rest = self.rule(comma + member if key in required else f"{comma}{member} | {rest}")
        return first

    def _member(self, root: Table, key: str | None, schema: Any, depth: int) -> str:
        style = self._form.arguments
        if key is not None and not re.fullmatch(_KEYS[style], key):
            if style != "gemma":
                raise RequestError(f"this model's format cannot write a parameter named {key!r:.80}; rename it")
            key = json.dumps(key)
        spelt = f"/{_KEYS[style]}/" if key is None else json.dumps(key)
        if style == "gemma":
            return f'{spelt} ":" {self._gemma_value(root, schema, depth)}'
        if style == "python":
            return f'{spelt} "=" {self.json(_detached(root, schema))}'
        return f'"<parameter=" {spelt} ">\\n" {self._xml_value(root, schema, key is None)}'

    def _xml_value(self, root: Table, schema: Any, is_unlisted: bool) -> str:
        values = [str] if is_unlisted and schema in (True, {}) else parameters.bare_values(root, schema)
        if values is None:
            return f'{self.json(_detached(root, schema))} "\\n</parameter>\\n"'
        if str in values:
            return f'{self.text_until("</parameter>")} "\\n"'
        return self.rule(" | ".join(json.dumps(f"{'null' if one is None else one}\n</parameter>\n") for one in values))

    def _gemma_value(self, root: Table, schema: Any, depth: int) -> str:
        own, quote = parameters.keywords(root, schema), self.literal(GEMMA_QUOTE)
        if values := parameters.bare_values(root, schema):
            strings = [f"{json.dumps(one)} {quote}" for one in values if isinstance(one, str)]
            strings = [self.text_until(GEMMA_QUOTE)] if str in values else strings
            return self.rule(" | ".join([f"{quote} {one}" for one in strings] + ['"null"'] * (None in values)))
        if not own:
            return self._any_gemma_value(quote)
        if depth < _MOST_DEPTH and own.get("type") == "array" and own.keys() <= {"type", "items"}:
            if isinstance(items := own.get("items", {}), dict):
                item = self._gemma_value(root, items, depth + 1)
                return self.rule(f'"[" ({item} ("," {item})*)? "]"')
        elif depth < _MOST_DEPTH and own.get("type") == "object" and _is_plain_object(own) and "$ref" not in schema:
            return self.rule(f'"{{" {self._members(root, own, depth + 1)} "}}"')
        return self.json(_detached(root, schema))

    def _any_gemma_value(self, quote: str) -> str:
        scalar, member = self.json({"type": ["number", "boolean", "null"]}), f'/{BARE_KEY}/ ":" any'
        ways = [f"{quote} {self.text_until(GEMMA_QUOTE)}", scalar, '"[" (any ("," any)*)? "]"']
        self._names["", " | ".join([*ways, f'"{{" ({member} ("," {member})*)? "}}"'])] = "any"
        return "any"


def _is_plain_object(schema: Table) -> bool:
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if schema.keys() - _OBJECT_KEYWORDS or not (isinstance(listed, dict) and isinstance(required, list)):
        return False
    return all(isinstance(key, str) and key in listed for key in required)


def _text_without_calls(form: CallFormat, markers: Markers) -> str:
    if form.only_first:
        return rf'/{_ANY}/ & ~/\s*\{{\s*"(name|type)"{_ANY}/'
    if not form.start or form.start in markers.tokens:
        return f"/{_ANY}/"
    start = "".join(f"\\x{{{ord(one):X}}}" for one in form.start)
    return f"/{_ANY}/ & ~/{_ANY}{start}{_ANY}/"


def answer_grammar(form: CallFormat, markers: Markers, tools: Tools, schema: Any, header: str) -> str:
    """Return the grammar of a reply after its reasoning: calls or, unless one is required, an answer.

    An answer matches `schema` if there is one, and comes after `header`. Free text may also lead up to the calls.
    """
    rules = _Rules(form, markers, schema is not None)
    ways: list[str] = []
    if tools.callable:
        call = rules.rule(" | ".join(map(rules.call, tools.callable.values())))
        more = f"({rules.literal(form.between)} {call})*" if tools.parallel and form.between is not None else ""
        start = rules.literal(form.start) + "?" * form.only_first
        if schema is None and not tools.required and form.start and not form.only_first:
            start = rules.text_until(form.start)
        ways.append(f"{start} {rules.literal(form.lead)} {call} {more} {rules.literal(form.end)}")
    if not tools.required:
        ways.append(f"{rules.literal(header)} {'TEXT' if schema is None else rules.json(schema)}")
    text = [] if tools.required or schema is not None else [f"TEXT: {_text_without_calls(form, markers)}"]
    return "\n".join([rules.lark(" | ".join(ways)), *text])
