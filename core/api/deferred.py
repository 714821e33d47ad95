"""Results that copy a long field only if it is read. To copy every field at every step would take quadratic time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple


class Deferred(NamedTuple):
    """Stands for a field whose value is a slice of a list that is only ever appended to."""

    source: list[Any]
    start: int
    end: int
    convert: Callable[[list[Any]], Any] | None = None

    def value(self) -> Any:
        items = self.source[self.start : self.end]
        return self.convert(items) if self.convert else items


class CopiesOnRead:
    """A dataclass's base that swaps a `Deferred` field for its value before anyone can see it."""

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattribute__(self, name: str) -> Any:
            fields = object.__getattribute__(self, "__dict__")
            for key in fields if name == "__dict__" else (name,):
                if type(held := fields.get(key)) is Deferred:
                    fields[key] = held.value()
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)
