"""Rewrites a JSON Schema, such as pydantic and zod write, into keywords that a grammar can enforce.

A rewrite may allow fewer texts than the schema does, and never more. What cannot be rewritten raises ValueError.
"""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

from forerun.core.api.structured import check_nesting
from forerun.core.logits.formats import FORMATS
from forerun.core.logits.work import Work

Table: TypeAlias = dict[str, Any]
UNIQUE = "x-unique"  # marks an array whose items must differ, or an object whose keys must; see `unique.py`

_BRANCHES = ("anyOf", "oneOf", "allOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_INNER = (*_BRANCHES, "items", "prefixItems", "additionalItems", "additionalProperties")
_NOTES = ("deprecated", "discriminator", "contentSchema")
_REFUSED = {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
_REFUSED |= {"$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties"}
# These hold beside a pattern. "time" is not among them, as zod's pattern for it has no time zone.
_BUILT_IN_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
# How zod's patterns for these formats begin. They look ahead, and our own patterns match nothing that they refuse.
_ZOD = {"email": r"^(?!\.)(?!.*\.\.)", "duration": r"^P(?:(\d+W)|(?!.*W)", "hostname": "^(?=.{1,253}"}
_DECIMAL = "^(?!^[-+.]*$)"  # how pydantic 2.12's pattern for a Decimal begins
_WIDEST = 10**18  # a bound beyond it is brought in to it
_MOST_KEYS = {"properties": 1000, "required": 1000, "patternProperties": 32}  # in one object
_MOST_COUNTED_KEYS = 64  # optional ones, beside minProperties or maxProperties


def _tables(values: Any) -> list[Table]:
    return [one for one in (values if isinstance(values, list) else [values]) if isinstance(one, dict)]


def _target(root: Table, reference: Any) -> Any:
    """Return what a reference by path points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    place: Any = root
    for step in unquote(reference).split("/")[1:]:
        by_name = {str(index): one for index, one in enumerate(place)} if isinstance(place, list) else place
        place = by_name.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(by_name, dict) else None
    return place


def _reached(root: Table, start: Iterable[Any], inner: Iterable[str], by_name: Iterable[str] = ()) -> Iterator[Table]:
    """Yield each schema that references and those keywords lead to. It may be changed before it is looked into."""
    pending, seen = _tables([*start]), {}
    while pending:
        if id(schema := pending.pop()) not in seen:
            seen[id(schema)] = schema
            yield schema
            pending += _tables(_target(root, schema.get("$ref")))
            pending += [one for key in inner for one in _tables(schema.get(key))]
            pending += [
                one for key in by_name for named in _tables(schema.get(key)) for one in _tables([*named.values()])
            ]


def alternatives(root: Table, schemas: Iterable[Any]) -> list[Table]:
    """Return `schemas`, and every schema that they may apply to the same value."""
    return list(_reached(root, schemas, _BRANCHES))


def _listed(root: Table, schema: Any) -> list[Any] | None:
    """Return the values that a schema lists, if it lists any."""
    for one in _reached(root, [schema], ["allOf"]):
        if "const" in one or "enum" in one:
            return [one["const"]] if "const" in one else list(one["enum"])
    return None


def _require_tags(root: Table, schema: Table, work: Work) -> None:
    """Tell the branches of a oneOf apart by a tag, which pydantic needs to see even if it has a default."""
    branches = []
    for branch in schema["oneOf"]:
        leaves = [one for one in alternatives(root, [branch]) if not one.keys() & {"$ref", *_BRANCHES}]
        work.add("branches of oneOf", len(leaves))
        if not (leaves and all(leaf.get("properties") for leaf in leaves)):
            return
        branches.append(leaves)
    named = schema.get("discriminator")
    for tag in [named["propertyName"]] if isinstance(named, dict) else branches[0][0]["properties"]:
        owners: dict[str, int] = {}
        if all(
            (values := _listed(root, leaf["properties"].get(tag)))
            and all(owners.setdefault(repr(value), number) == number for value in values)
            for number, leaves in enumerate(branches)
            for leaf in leaves
        ):
            for leaf in (leaf for leaves in branches for leaf in leaves):
                leaf["required"] = list(dict.fromkeys([*leaf.get("required", ()), tag]))
            schema["anyOf"] = schema.pop("oneOf")
            return


def _name_keys(root: Table, schema: Table, work: Work) -> None:
    """Turn propertyNames into listed keys or a pattern for them."""
    given = schema.pop("propertyNames")
    values, patterns = schema.get("additionalProperties", True), schema.get("patternProperties", {})
    names = {key: value for one in _reached(root, [given], ["allOf"]) for key, value in one.items()}
    listed = [] if given is False else _listed(root, given)
    if listed is not None and not patterns:
        work.add("properties", len(listed))
        known = schema.get("properties", {})
        schema |= {"properties": {str(name): known.get(name, values) for name in listed}, "additionalProperties": False}
        return
    ways = (
        [names["pattern"]]
        if "pattern" in names
        else [f"^({FORMATS[names['format']]})$"]
        if names.get("format") in FORMATS
        else []
    )
    if names.keys() & {"minLength", "maxLength"}:
        ways.append(f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
    if (
        names.keys() & {"anyOf", "oneOf", "not", "enum", "const"}
        or len(ways) > 1
        or (ways and (patterns or schema.get("properties")))
    ):
        raise ValueError(
            "'propertyNames' can give only one of enum, pattern, format and length, and no other keys beside it"
        )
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
    if name == "uri" and schema.get("minLength") == 1:  # pydantic's URLs, which all look alike
        name = "uri" if "pattern" in schema else "http-url"
    if "pattern" in schema:
        schema |= {"format": name} if name in _BUILT_IN_FORMATS else {}
    elif name in FORMATS and not schema.keys() & {"enum", "const"}:
        schema["pattern"] = f"^({FORMATS[name]})$"


def _rewrite(root: Table, schema: Table, closed: bool, work: Work) -> None:
    if schema.get("not") in ({}, True):  # zod's `never`
        del schema["not"]
        schema["allOf"] = [False]
    if "unevaluatedProperties" in schema and not schema.keys() & {"$ref", *_BRANCHES}:
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    for keyword in schema.keys() & _REFUSED:
        raise ValueError(f"the keyword {keyword!r} cannot be enforced")
    if schema.get("contentMediaType") == "application/json" and "contentSchema" in schema:
        raise ValueError("JSON inside a string cannot be enforced")
    if schema.get("oneOf") and "anyOf" not in schema:
        _require_tags(root, schema, work)
    if "propertyNames" in schema:
        _name_keys(root, schema, work)
    if any(map(_is_decimal, branches := _tables(schema.get("anyOf")))):
        # A Decimal's number has its bounds, and its string has its digits. Keep the one that says more.
        bounded = any(one.get("type") == "number" and len(one) > 1 for one in branches)
        schema["anyOf"] = [one for one in branches if not (_is_decimal(one) if bounded else one == {"type": "number"})]
    if _is_decimal(schema):
        _decimal(schema)
    if isinstance(schema.get("pattern"), str) and not schema["pattern"].startswith(tuple(_ZOD.values())):
        work.add_regex(schema["pattern"])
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
    if "patternProperties" in schema if "properties" not in schema else closed:
        schema.setdefault("additionalProperties", False)
    _count_keys(schema, work)


def _count_keys(schema: Table, work: Work) -> None:
    """The work of compiling an object grows with the square of its keys, or with the cube if they are counted."""
    for keyword, most in _MOST_KEYS.items():
        if len(schema.get(keyword, ())) > most:
            raise ValueError(f"an object has more than {most} entries in {keyword!r}")
    optional = schema.get("properties", {}).keys() - schema.get("required", ())
    if len(optional) > _MOST_COUNTED_KEYS and schema.keys() & {"minProperties", "maxProperties"}:
        raise ValueError(f"an object counts its keys, and more than {_MOST_COUNTED_KEYS} of them are optional")
    work.add("properties", len(optional) + len(schema.get("required", ())))
    work.add("patterns for keys", len(schema.get("patternProperties", ())))
    for pattern in schema.get("patternProperties", ()):
        work.add_regex(pattern)


def enforceable(schema: Any, closed: bool, work: Work) -> tuple[Table, bool]:
    """Return the rewritten schema, and whether it has any mark of `UNIQUE`. `closed` forbids unlisted keys."""
    check_nesting(schema)
    root = {} if schema is True else copy.deepcopy(schema)
    if not isinstance(root, dict):
        raise ValueError(f"a schema is a JSON object, not {schema!r:.60}")
    unique, by_name = False, False
    for one in _reached(root, [root], _INNER, _BY_NAME):
        try:
            _rewrite(root, one, closed, work)
        except (TypeError, AttributeError, KeyError):
            raise ValueError(f"a keyword has the wrong type of value in {one!r:.100}") from None
        unique |= UNIQUE in one
        by_name |= "$ref" in one and _target(root, one["$ref"]) is None
    if unique and by_name:
        raise ValueError("beside 'uniqueItems', each $ref must be a path that exists, such as '#/$defs/Name'")
    return root, unique


def drop_values(root: Table, is_bad: Callable[[str], bool]) -> None:
    """Take the values whose text is bad out of each enum and boolean."""
    for schema in _reached(root, [root], _INNER, _BY_NAME):
        values = schema.get("enum", [True, False] if schema.get("type") == "boolean" else [])
        kept = [one for one in values if not is_bad(one if isinstance(one, str) else json.dumps(one))]
        if len(kept) < len(values):
            schema["enum"] = kept
