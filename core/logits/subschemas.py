"""Finds the schemas within a JSON Schema."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

Table: TypeAlias = dict[str, Any]
BRANCHES = ("anyOf", "oneOf", "allOf")
_BY_NAME = ("properties", "patternProperties")
_INNER = (*BRANCHES, "items", "prefixItems", "additionalItems", "additionalProperties")


def tables(values: Any) -> list[Table]:
    return [one for one in (values if isinstance(values, list) else [values]) if isinstance(one, dict)]


def target(root: Table, reference: Any) -> Any:
    """Return what a reference by path points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    place: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(place, list) and step.isdecimal() and int(step) < len(place):
            place = place[int(step)]
        else:
            place = place.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(place, dict) else None
    return place


def _reached(root: Table, start: Iterable[Any], inner: Iterable[str], by_name: Iterable[str] = ()) -> Iterator[Table]:
    """Yield each schema that references and those keywords lead to. It may be changed before it is looked into."""
    pending, seen = tables([*start]), {}
    while pending:
        if id(schema := pending.pop()) not in seen:
            seen[id(schema)] = schema
            yield schema
            pending += tables(target(root, schema.get("$ref")))
            pending += [one for key in inner for one in tables(schema.get(key))]
            pending += [
                one for key in by_name for named in tables(schema.get(key)) for one in tables([*named.values()])
            ]


def alternatives(root: Table, schemas: Iterable[Any]) -> list[Table]:
    """Return `schemas`, and every schema that they may apply to the same value."""
    return list(_reached(root, schemas, BRANCHES))


def conjoined(root: Table, schema: Any) -> list[Table]:
    """Return `schema`, and every schema that it always applies to the same value."""
    return list(_reached(root, [schema], ["allOf"]))


def every_part(root: Table) -> Iterator[Table]:
    """Yield each schema that is in use. It may be changed before it is looked into."""
    return _reached(root, [root], _INNER, _BY_NAME)


def every_table(value: Any) -> Iterator[Table]:
    """Yield each JSON object within `value`, whether or not it is a schema."""
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from every_table(inner)
