"""What a tool's schema says about one parameter. Formats that write strings bare need it, to write and to read."""

from typing import Any

from forerun.core.logits.subschemas import Table, alternatives, target

_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$schema"}
_NOTES |= {"$defs", "definitions", "$id"}
_MOST_REFERENCES = 16  # in a row
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def json_type(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def keywords(root: Table, schema: Any) -> Table:
    """Return those keywords of a schema that restrict a value, or those of the schema that it only refers to."""
    for _ in range(_MOST_REFERENCES):
        schema = {key: schema[key] for key in schema if key not in _NOTES} if isinstance(schema, dict) else {}
        if schema.keys() != {"$ref"} or not isinstance(found := target(root, schema["$ref"]), dict):
            break
        schema = found
    return schema


def top(root: Table) -> Table:
    """Return the keywords of a tool's whole schema, but for its type."""
    return keywords(root, {key: root[key] for key in root if key != "type"})


def of_key(schema: Table, key: str) -> Any:
    """Return the schema of one parameter, or None if there is none."""
    if isinstance(named := schema.get("properties"), dict) and key in named:
        return named[key]
    return other if isinstance(other := schema.get("additionalProperties"), dict) and other else None


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def types(root: Table, schema: Any) -> set[str]:
    """Return the types that a schema mentions, with an integer as a number. It is empty if any will do."""
    found = set()
    for one in alternatives(root, [schema]):
        found |= {"number" if name == "integer" else str(name) for name in listed(one.get("type", []))}
        found |= set(map(json_type, [one["const"]] if "const" in one else listed(one.get("enum", []))))
        found |= {"null"} if one.get("nullable") else set()
    return found


def bare_values(root: Table, schema: Any) -> list[Any] | None:
    """If a schema allows only strings and null and asks no more than a bare string can show, return its values.

    The type `str` among them stands for any string.
    """
    own = keywords(root, schema)
    values: list[Any] = []
    for branch in listed(own["anyOf"]) if own.keys() == {"anyOf"} else [own]:
        one = keywords(root, branch)
        if not one or one.keys() - {"type", "enum", "const"} or one.keys() >= {"enum", "const"}:
            return None
        if not (named := types(root, one)) or named - {"string", "null"}:
            return None
        if one.keys() == {"type"}:
            values += [str if name == "string" else None for name in sorted(named)]
        else:
            given = [one["const"]] if "const" in one else listed(one["enum"])
            values += [value for value in given if json_type(value) in listed(one.get("type", list(named)))]
    return values or None
