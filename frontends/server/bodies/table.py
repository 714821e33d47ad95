"""What every JSON object in a request has in common. Each check stops at the first of many faults."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, StrictInt, Tag, model_validator

from forerun.core.errors import unknown

_ALIKE = 0.88
_MOST_KEYS = 512
_Item = TypeVar("_Item")
Items: TypeAlias = Annotated[list[_Item], Field(fail_fast=True)]  # or each bad item would cost an error of its own
Count: TypeAlias = Annotated[StrictInt, Field(ge=0)]
Label: TypeAlias = Annotated[str, Field(max_length=1024)]

# Only the branch that has the value's shape is checked. `parse` leaves these tags out of its messages.
AS_ONE, AS_LIST = Tag("<one>"), Tag("<list>")
BY_SHAPE = Discriminator(lambda value: "<list>" if isinstance(value, list) else "<one>")


class FieldError(ValueError):
    """A fault that an object's own check finds in one of its fields."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class Unsupported:
    """A field that is refused, except where it asks for nothing."""

    reason: str
    neutral: tuple[Any, ...] = ()
    idle: Callable[[Mapping[str, Any]], bool] = lambda table: False  # whether the other fields make it moot


@dataclass(frozen=True)
class Foreign:
    """The keys of one kind of object that clients of other servers send, and that are not fields here."""

    synonyms: Mapping[str, str] = field(default_factory=dict)
    harmless: frozenset[str] = frozenset()  # no value of these could change the answer
    unsupported: Mapping[str, Unsupported] = field(default_factory=dict)
    is_open: bool = False  # whether any other key is taken for a label, unless it looks like a field misspelt


def _is_new(key: str, known: set[str]) -> bool:
    return not difflib.get_close_matches(key[:80], known, 1, _ALIKE)


class Table(BaseModel):
    """A JSON object in a request, which refuses unknown and unsupported fields."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    foreign: ClassVar[Foreign] = Foreign()

    @model_validator(mode="before")
    @classmethod
    def _own_fields(cls, table: Any) -> Any:
        """Keep the fields that ask for something, under their own names. A null counts as not given."""
        if not isinstance(table, dict):
            return table
        known = {declared.alias or name for name, declared in cls.model_fields.items()}
        own: dict[str, Any] = {}
        if cls.foreign.is_open and len(table) > _MOST_KEYS:
            raise ValueError(f"an object may have at most {_MOST_KEYS} keys")
        for key, value in (table := cls._respelt(table)).items():
            name = key if key in known else cls.foreign.synonyms.get(key, key)
            if value is None:
                continue
            if name in known:
                if name in own and own[name] != value:
                    raise FieldError(key, f"{name!r} is given under two names, with different values; drop {key!r}")
                own[name] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif rule := cls.foreign.unsupported.get(key):
                if value not in rule.neutral and not rule.idle(table):
                    raise FieldError(key, f"{key!r} is not supported, as {rule.reason}; leave it out")
            elif key not in cls.foreign.harmless and not (cls.foreign.is_open and _is_new(key, known)):
                raise FieldError(key[:80], unknown("field", key[:80], known))
        return own

    @classmethod
    def _respelt(cls, table: dict[str, Any]) -> dict[str, Any]:
        """Rewrite what other servers' clients say in another shape, before any field is checked."""
        return table
