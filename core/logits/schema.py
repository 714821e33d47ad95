"""Rewrites a JSON Schema, such as pydantic and zod write, into keywords that a grammar can enforce.

A rewrite may allow fewer texts than the schema does, and never more. What cannot be rewritten is refused, here
or by llguidance.
"""

import copy
import json
import re
from collections.abc import Callable, Iterable, Sequence
from types import NoneType
from typing import Any

from forerun.core.api.structured import check_nesting
from forerun.core.logits.formats import FORMATS, LONGEST
from forerun.core.logits.subschemas import (
    BRANCHES,
    Table,
    alternatives,
    conjoined,
    every_part,
    every_table,
    tables,
    target,
)
from forerun.core.logits.work import Work, check_meetings

UNIQUE = "x-unique"  # marks an array whose items must differ, or an object whose keys must; see `unique.py`

_TYPES = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    NoneType: "null",
}
_NOTES = ("deprecated", "discriminator", "contentSchema")
# These hold beside a pattern. "time" is not among them, as zod's pattern for it has no time zone.
_BUILT_IN_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
# How zod's patterns for these formats begin. They look ahead, and our own patterns match nothing that they refuse.
_ZOD = {"email": r"^(?!\.)(?!.*\.\.)", "duration": r"^P(?:(\d+W)|(?!.*W)", "hostname": "^(?=.{1,253}"}
_DECIMAL = "^(?!^[-+.]*$)"  # how pydantic 2.12's pattern for a Decimal begins
_HTTP_URL = {"minLength": 1, "maxLength": 2083}  # all that marks pydantic's HttpUrl
_WIDEST = 2**63 - 1024  # the largest float that llguidance takes as a bound; a wider bound is narrowed to it


def _merged(root: Table, schema: Any, work: Work) -> Table:
    """Return the keywords that a schema has of its own, or through $ref and allOf. A const is given as an enum."""
    parts = conjoined(root, schema)
    merged = {key: value for one in parts for key, value in one.items()}
    merged |= {"enum": [merged.pop("const")]} if "const" in merged else {}
    work.add("parts to search for tags and keys", len(parts) + len(merged.get("enum", ())))
    return merged


def _apart(marks: Iterable[tuple[int, Sequence[object]]]) -> bool:
    """Whether each entry has marks, and no mark is given under two numbers."""
    owners: dict[object, int] = {}
    return all(own and all(owners.setdefault(mark, number) == number for mark in own) for number, own in marks)


def _values(schema: Table) -> list[object]:
    """Return its listed values in a form in which they compare as in JSON, or none if any is a list or an object."""
    values = [(isinstance(one, bool), one) for one in schema.get("enum", ())]
    return [] if any(isinstance(one, dict | list) for _, one in values) else [*values]


def _types(schema: Table) -> list[object]:
    named = schema.get("type", [_TYPES[type(one)] for one in schema.get("enum", ())])
    return ["number" if one == "integer" else one for one in ([named] if isinstance(named, str) else named)]


def _tell_apart(root: Table, schema: Table, work: Work) -> bool:
    """Whether the branches of a oneOf differ in value, type or tag. A tag becomes required, as pydantic reads it."""
    objects, others = [], []
    for number, branch in enumerate(schema["oneOf"]):
        parts = alternatives(root, [branch])
        work.add("parts to search for tags and keys", len(parts))
        if not (leaves := [one for one in parts if not one.keys() & {"$ref", *BRANCHES}]):
            return False
        for leaf in leaves:
            if leaf.get("properties") and leaf.get("type", "object") == "object":
                objects.append((number, leaf))
            else:
                others.append((number, _merged(root, leaf, work)))
    by_type = [(number, _types(one)) for number, one in others] + [(-1, ["object"])] * bool(objects)
    if not (_apart(by_type) or _apart((number, _values(one)) for number, one in others)):
        return False
    named = schema.get("discriminator")
    if not named and len({number for number, _ in objects}) < 2 and all("type" in leaf for _, leaf in objects):
        return True
    tags = [named["propertyName"]] if isinstance(named, dict) else objects[0][1]["properties"] if objects else ()
    for tag in tags:
        if _apart((number, _values(_merged(root, one["properties"].get(tag), work))) for number, one in objects):
            for _, leaf in objects:
                leaf |= {"type": "object", "required": list(dict.fromkeys([*leaf.get("required", ()), tag]))}
            return True
    return len(objects) < 2 and all("type" in leaf for _, leaf in objects)


def _name_keys(root: Table, schema: Table, work: Work) -> None:
    """Turn propertyNames into listed keys or a pattern for them."""
    given = schema.pop("propertyNames")
    values, patterns = schema.get("additionalProperties", True), schema.get("patternProperties", {})
    names = _merged(root, given, work)
    listed = [] if given is False else names.get("enum")
    if listed is not None and not patterns:
        known = schema.get("properties", {})
        schema |= {"properties": {str(name): known.get(name, values) for name in listed}, "additionalProperties": False}
        return
    ways = [names["pattern"]] if "pattern" in names else []
    if not ways and names.get("format") in FORMATS:
        ways.append(f"^({FORMATS[names['format']]})$")
    if names.keys() & {"minLength", "maxLength"}:
        ways.append(f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
    if names.keys() & {"anyOf", "oneOf", "not", "enum"} or len(ways) + bool(patterns or schema.get("properties")) > 1:
        raise ValueError("'propertyNames' can give one of enum, pattern, format and length, for all of the keys")
    if ways:
        schema |= {"patternProperties": {ways[0]: values}, "additionalProperties": False}


def _decimal(schema: Table) -> None:
    """Replace the pattern of a Decimal, which looks ahead, with one that keeps its limits on digits."""
    whole = re.search(r"\(\?:\\d\{0,(\d+)\}", schema["pattern"])
    places = re.search(r"\\\.\??\\d\{0,(\d+)\}", schema["pattern"])
    before, after = int(whole[1]) if whole else 28, int(places[1]) if places else 28
    schema["pattern"] = (
        "^-?(0" + rf"|[1-9]\d{{0,{before - 1}}}" * (before > 0) + ")" + rf"(\.\d{{1,{after}}})?" * (after > 0) + "$"
    )
    if whole and not places:
        schema["maxLength"] = before


def _is_decimal(schema: Table) -> bool:
    return str(schema.get("pattern")).startswith(_DECIMAL)


def _spell_format(schema: Table) -> None:
    """Give a format its pattern. An unknown one is only a note, as JSON Schema has it."""
    name = schema.pop("format")
    if name in _ZOD and str(schema.get("pattern")).startswith(_ZOD[name]):
        del schema["pattern"]
    if name == "uri" and "pattern" not in schema and _HTTP_URL.items() <= schema.items():
        name = "http-url"
    if "pattern" in schema:
        schema |= {"format": name} if name in _BUILT_IN_FORMATS else {}
    elif name in FORMATS and not schema.keys() & {"enum", "const"}:
        schema["pattern"] = f"^({FORMATS[name]})$"
        if name in LONGEST:
            schema["maxLength"] = min(schema.get("maxLength", LONGEST[name]), LONGEST[name])


def _rewrite(root: Table, schema: Table, closed: bool, work: Work) -> None:
    if schema.get("not") in ({}, True):  # zod's `never`
        del schema["not"]
        schema["allOf"] = [False]
    if "unevaluatedProperties" in schema and not schema.keys() & {"$ref", *BRANCHES}:
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    if schema.get("oneOf") and "anyOf" not in schema and _tell_apart(root, schema, work):
        schema["anyOf"] = schema.pop("oneOf")
    if "propertyNames" in schema:
        _name_keys(root, schema, work)
    if any(map(_is_decimal, branches := tables(schema.get("anyOf")))):
        # A Decimal's number has its bounds, and its string has its digits. Keep the one that says more.
        bounded = any(one.get("type") == "number" and len(one) > 1 for one in branches)
        schema["anyOf"] = [one for one in branches if not (_is_decimal(one) if bounded else one == {"type": "number"})]
    if _is_decimal(schema):
        _decimal(schema)
    work.add_keywords(schema)
    if "format" in schema:
        _spell_format(schema)
        work.add("formats", 1)
    for keyword in _NOTES:
        schema.pop(keyword, None)
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if keyword in schema and sign * schema[keyword] > _WIDEST:
            schema[keyword] = sign * _WIDEST
    if schema.pop("uniqueItems", False) or schema.get("minProperties", 0) > 1:
        schema[UNIQUE] = True
    # pydantic writes a dict with constrained keys as patternProperties alone, and refuses any other key.
    only_patterns = "patternProperties" in schema and "properties" not in schema
    if only_patterns or (closed and "properties" in schema):
        schema.setdefault("additionalProperties", False)


def enforceable(schema: Any, closed: bool, work: Work) -> tuple[Table, bool]:
    """Return the rewritten schema, and whether it has any mark of `UNIQUE`. `closed` forbids unlisted keys."""
    check_nesting(schema)
    root = {} if schema is True else copy.deepcopy(schema)
    if not isinstance(root, dict):
        raise ValueError(f"a schema is a JSON object, not {schema!r:.60}")
    parts = []
    for one in every_part(root):
        try:
            _rewrite(root, one, closed, work)
        except (TypeError, AttributeError, KeyError):
            raise ValueError(f"a keyword has the wrong type of value in {one!r:.100}") from None
        parts.append(one)
    unique = any(UNIQUE in one for one in parts)
    by_name = any("$ref" in one and target(root, one["$ref"]) is None for one in parts)
    if unique and by_name:
        raise ValueError("beside 'uniqueItems', each $ref must be a path that exists, such as '#/$defs/Name'")
    if by_name or any(one.keys() & {"$id", "id"} for one in parts[1:]):
        # A reference can then lead anywhere. What it finds there is not rewritten, but its work counts.
        rewritten = set(map(id, parts))
        for one in (one for one in every_table(root) if id(one) not in rewritten):
            parts.append(one)
            work.add_keywords(one)
    check_meetings(parts)
    return root, unique


def drop_values(root: Table, is_bad: Callable[[str], bool]) -> None:
    """Take the values whose text is bad out of each enum and boolean."""
    for schema in every_part(root):
        values = schema.get("enum", [True, False] if schema.get("type") == "boolean" else [])
        kept = [one for one in values if not is_bad(one if isinstance(one, str) else json.dumps(one))]
        if len(kept) < len(values):
            schema["enum"] = kept
