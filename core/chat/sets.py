"""Meets `uniqueItems` in a call's arguments, which no grammar can, by leaving out an item that is repeated."""

import json
from typing import Any

from forerun.core.logits.subschemas import Table, alternatives, tables


def is_set(schema: Table) -> bool:
    """Whether its items must differ, and it still holds if one of them is left out."""
    is_tuple = "prefixItems" in schema or isinstance(schema.get("items"), list)
    return schema.get("uniqueItems") is True and schema.get("minItems", 0) in (0, 1) and not is_tuple


def _number(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() else number


def _identity(value: Any) -> str:
    """Return a text that is the same for values that are equal in JSON, as 1 and 1.0 are."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)


def _of_key(schema: Table, key: str) -> list[Any]:
    if listed := [one[key] for one in tables(schema.get("properties")) if key in one]:
        return listed
    patterned = [one for named in tables(schema.get("patternProperties")) for one in named.values()]
    return [schema.get("additionalProperties"), *patterned]


def _of_item(schema: Table, index: int) -> list[Any]:
    items = schema.get("items")
    leading = items if isinstance(items, list) else schema.get("prefixItems", [])
    return leading[index : index + 1] or [items, schema.get("additionalItems")]


def without_repeats(root: Table, schemas: list[Any], value: Any) -> Any:
    """`schemas` are those that may describe `value`."""
    if not (isinstance(value, dict | list) and (found := alternatives(root, schemas))):
        return value
    if isinstance(value, dict):
        return {
            key: without_repeats(root, [one for each in found for one in _of_key(each, key)], item)
            for key, item in value.items()
        }
    items = [
        without_repeats(root, [one for each in found for one in _of_item(each, index)], item)
        for index, item in enumerate(value)
    ]
    return list({_identity(item): item for item in items}.values()) if any(map(is_set, found)) else items
