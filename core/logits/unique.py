"""Keeps the items of a JSON array distinct, which no grammar can do.

The text is followed byte by byte. A token is refused if it completes a repeat, or if the grammar leaves only repeats
after it: once every member of an enum has been written, a comma is refused.
"""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.core.logits.schema import UNIQUE
from forerun.core.logits.subschemas import Table, alternatives

Mask: TypeAlias = NDArray[np.bool_]  # [V] whether each token is allowed
_SPACE = b" \t\r\n"
_LOOKS = 512  # the most masks that looking ahead may compute for one row; without it, a repeat is still refused


@dataclass
class _Container:
    """An array or object that is open. Its entries are the array's items, or the object's keys."""

    schemas: list[Table]  # all that may describe it
    is_array: bool
    unique: bool
    reading: bool  # whether an entry is being recorded
    entry: bytes = b""  # without the space between its tokens
    count: int = 0
    texts: frozenset[bytes] = frozenset()  # of the earlier entries
    values: frozenset[str] = frozenset()  # the same, in a form in which 1 equals 1.0

    def close_entry(self) -> bool:
        """Return whether the entry is new."""
        self.count += 1
        if not (self.unique and self.entry):
            return True
        parsed = json.loads(self.entry, parse_int=_number, parse_float=_number)
        fresh = (value := json.dumps(parsed, sort_keys=True)) not in self.values
        self.values |= {value}
        self.texts |= {b"0", b"-0"} if value == "0.0" else {self.entry}
        return fresh

    def inner_schemas(self) -> Iterator[object]:
        for schema in self.schemas:
            if self.is_array:
                items = schema.get("items")
                leading = items if isinstance(items, list) else schema.get("prefixItems", [])
                yield from leading[self.count : self.count + 1] or (items, schema.get("additionalItems"))
            elif (key := json.loads(self.entry)) in schema.get("properties", ()):
                yield schema["properties"][key]
            else:
                yield from (schema.get("additionalProperties"), *schema.get("patternProperties", {}).values())


def _number(text: str) -> float:
    return float(text) + 0.0  # which turns -0 into 0


class JsonPlace:
    """A place in a JSON text that a grammar has already checked. It never changes."""

    def __init__(self, schema: Table) -> None:
        self._root = schema
        self._open: list[_Container] = []
        self.in_string = self.escaped = False

    def after(self, data: bytes) -> Self | None:
        """Return the place after `data`, or None if that completes a repeat."""
        place = copy.copy(self)
        place._open = [copy.copy(one) for one in self._open]
        return place if all(map(place._read, data)) else None

    def _read(self, byte: int) -> bool:
        if self.in_string:
            self.in_string = self.escaped or byte != ord('"')
            self.escaped = not self.escaped and byte == ord("\\")
        elif byte in _SPACE:
            return True
        elif byte in b",:]}":
            top = self._open[-1]
            if (top.is_array or byte == ord(":")) and not top.close_entry():
                return False
            self._record(byte, self._open[:-1])
            if byte == ord(":"):
                top.reading = False
            elif byte == ord(","):
                top.entry, top.reading = b"", top.unique or not top.is_array
            else:
                self._open.pop()
            return True
        elif byte in b"[{":
            self._record(byte, self._open)
            schemas = alternatives(self._root, self._open[-1].inner_schemas() if self._open else [self._root])
            is_array, unique = byte == ord("["), any(UNIQUE in one for one in schemas)
            self._open.append(_Container(schemas, is_array, unique, reading=unique or not is_array))
            return True
        else:
            self.in_string = byte == ord('"')
        self._record(byte, self._open)
        return True

    @staticmethod
    def _record(byte: int, containers: list[_Container]) -> None:
        for one in containers:
            if one.reading:
                one.entry += bytes([byte])

    def repeats(self) -> Iterator[bytes]:
        """Yield each text that would make an unfinished entry equal to an earlier one."""
        for one in self._open:
            if one.reading:
                yield from (text[len(one.entry) :] for text in one.texts if text.startswith(one.entry))

    @property
    def may_repeat(self) -> bool:
        return next(self.repeats(), None) is not None


class RepeatFinder:
    """Finds the tokens of one vocabulary that lead only to a repeat."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        """`tokens` are empty where they are not text."""
        self._tokens = tokens
        self._closing = np.array([b"," in one or b"]" in one or b":" in one for one in tokens])
        self._closing_a_string = self._closing & np.array([b'"' in one for one in tokens])
        self._bytes = np.array([token for token, one in enumerate(tokens) if len(one) == 1], np.int64)
        self._longest = max(map(len, tokens))
        self._unspaced: dict[bytes, list[int]] = {}
        for token, one in enumerate(tokens):
            if one:
                self._unspaced.setdefault(one.translate(None, _SPACE), []).append(token)

    def refuse(self, place: JsonPlace, mask: Mask, mask_after: Callable[[list[int]], Mask]) -> None:
        """Clear those tokens in `mask`. `mask_after` gives the grammar's mask after further tokens."""
        # Only two kinds of token can be at fault: one that ends an entry, and one that goes on as an earlier entry did.
        suspects = np.flatnonzero(mask & (self._closing_a_string if place.in_string else self._closing)).tolist()
        rests = {rest.translate(None, _SPACE)[: self._longest] for rest in place.repeats()}
        starts = sorted(
            {rest[:size] for rest in rests for size in range(len(rest) + 1)}, key=lambda one: (-len(one), one)
        )
        suspects += [token for start in starts for token in self._unspaced.get(start, ()) if mask[token]][:_LOOKS]
        looks = iter(range(_LOOKS))
        new_string = place.in_string and not (rests or place.escaped)
        verdicts: dict[bytes, bool] = {}
        for token in suspects:
            text = self._tokens[token]
            if new_string and text.count(b'"') == 1 and b"\\" not in text:
                text = text[text.index(b'"') :]  # the string is new however it ends, so only what follows it matters
            if text not in verdicts:
                reached = place.after(self._tokens[token])
                verdicts[text] = reached is not None and self._has_a_way_on(reached, [token], mask_after, looks)
            mask[token] = verdicts[text]

    def _has_a_way_on(
        self, place: JsonPlace, path: list[int], mask_after: Callable[[list[int]], Mask], looks: Iterator[int]
    ) -> bool:
        pending = [(place, path)] if place.may_repeat else None
        while pending:
            place, path = pending.pop()
            if next(looks, None) is None:
                return True
            allowed = self._bytes[mask_after(path)[self._bytes]].tolist()
            unspaced = [token for token in allowed if place.in_string or self._tokens[token] not in _SPACE]
            for token in unspaced or allowed:
                if reached := place.after(self._tokens[token]):
                    if not reached.may_repeat:
                        return True
                    pending.append((reached, [*path, token]))
        return pending is None
