"""Reads names and sizes as people type them: in any letter case, with dashes for underscores and spaces around."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator
from pydantic.fields import FieldInfo

from forerun.core.errors import Whole, key_error

_REVISIONS = ("revision", "tokenizer_revision")
_NAMES_OF_THINGS = ("model", "tokenizer", "hf_token", "host", *_REVISIONS)  # spaces around other text may be meant
_OPTIONAL_TEXT = ("tokenizer", "chat_template", "hf_token", "root_path", "ssl_ciphers", "ray_address", *_REVISIONS)
SIZE = r"^\s*(\d{1,20}(?:\.\d{1,20})?(?=[kmgt])|\d{1,20})([kmgtKMGT])\s*$"


def expanded(value: Any) -> Any:
    """Read a size as vLLM does: 1k is 1,000 and 1K is 1,024, and so on for m, g and t."""
    if not (isinstance(value, str) and (found := re.match(SIZE, value))):
        return value
    number, unit = found.groups()
    return int(Decimal(number) * (1000 if unit.islower() else 1024) ** "_kmgt".index(unit.lower()))


_EXPANDING = BeforeValidator(expanded)
Size = Annotated[Whole, _EXPANDING]


def is_size(field: FieldInfo) -> bool:
    return _EXPANDING in field.metadata or Size in get_args(field.annotation)


def invisible_in(text: str) -> str:
    """Return a clause for an error, that names the first character of `text` which cannot be seen, if there is one."""
    for character in text:
        if not character.isascii() and unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cf", "Cc"):
            name = unicodedata.name(character, "control character").lower()
            return f"; note the invisible U+{ord(character):04X} ({name}) in it"
    return ""


def fold(name: object) -> str:
    return re.sub(r"[-\s]+", "_", str(name).strip().lower())


def fold_keys(table: Mapping[Any, Any], where: str) -> dict[str, Any]:
    spelt: dict[str, Any] = {}
    for key in table:
        if spelt.setdefault(fold(key), key) != key:
            raise key_error(f"{where}: the keys {key!r} and {spelt[fold(key)]!r} are the same one; drop either", key)
    return {name: table[key] for name, key in spelt.items()}


def _kinds(annotation: Any) -> Iterator[Any]:
    """Yield the types and literals in a union, or in a list of one."""
    if get_origin(annotation) in (None, Literal, dict):
        yield annotation
    else:
        for argument in get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]:
            yield from _kinds(argument)


def _tidied(name: str, value: Any, annotation: Any, label: str) -> Any:
    kinds = list(_kinds(annotation))
    numeric = any(kind in (int, float) for kind in kinds) and not any(kind in (bool, Any) for kind in kinds)
    if numeric and any(isinstance(one, bool) for one in (value if isinstance(value, list) else [value])):
        raise key_error(f"{label} {name!r}: expected a number, not true or false", name)
    if name in _REVISIONS and type(value) is int:  # a commit may be all digits
        return str(value)
    if not isinstance(value, str):
        return value
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if alike := [choice for choice in choices if fold(choice) == fold(value)]:
        return value if value in alike else alike[0]
    optional = name in _OPTIONAL_TEXT or (type(None) in kinds and (numeric or Path in kinds))
    if optional and fold(value) in ("", "none", "null"):
        return None
    return value.strip() if name in _NAMES_OF_THINGS or any(kind in (bool, Path) for kind in kinds) else value


def fields_of(model: type[BaseModel]) -> dict[str, str]:
    """Map the folded key that users write for each field to the field's name."""
    return {fold(field.alias or name): name for name, field in model.model_fields.items()}


def tidy(model: type[BaseModel], table: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Respell a folded table's keys and choices as `model` does. Unknown keys are left for the model to refuse."""
    names = fields_of(model)
    tidied = {}
    for key, value in table.items():
        field = model.model_fields[names[key]] if key in names else None
        own = (field.alias or names[key]) if field else key
        tidied[own] = _tidied(key, value, field.annotation, label) if field else value
    return tidied
