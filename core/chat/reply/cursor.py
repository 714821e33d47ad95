"""Reads text that is still arriving. A reader is a generator, which yields whenever it needs more."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

_Result = TypeVar("_Result")
Reading: TypeAlias = Generator[None, None, _Result]


class Malformed(Exception):
    """The text is not what its format allows."""


class Cursor:
    """A place in a text. What it finds does not depend on the pieces in which the text comes."""

    def __init__(self, compile: Callable[[str], regex.Pattern[str]]) -> None:
        self._compile = compile
        self.rest = ""  # what has come and is not yet read
        self.ended = False  # whether no more will come
        self.read: list[str] = []

    def _take(self, count: int) -> str:
        piece, self.rest = self.rest[:count], self.rest[count:]
        self.read.append(piece)
        return piece

    def match(self, pattern: str) -> Reading[regex.Match[str] | None]:
        """Read the pattern if it comes next. A match that reaches the end of the text so far might yet grow."""
        compiled = self._compile(pattern)
        while found := compiled.match(self.rest, partial=not self.ended):
            if self.ended or not (found.partial or found.end() == len(self.rest)):
                self._take(found.end())
                return found
            yield
        return None

    def expect(self, pattern: str) -> Reading[regex.Match[str]]:
        if not (found := (yield from self.match(pattern))):
            raise Malformed
        return found

    def until(self, pattern: str, give: Callable[[str], object]) -> Reading[str]:
        """Pass on the text before the pattern as it comes, and return what the pattern matched."""
        compiled = self._compile(pattern)
        while True:
            found = compiled.search(self.rest, partial=not self.ended)
            give(self._take(found.start() if found else len(self.rest)))
            if found and not found.partial:
                return self._take(len(found[0]))
            if self.ended:
                raise Malformed
            yield
