"""Counts what makes a form slow to compile, so that such a form is refused before it is compiled.

llguidance limits its own work as it goes. These are the shapes that take seconds, gigabytes or the whole stack before
it next checks.
"""

import re
from collections import Counter

_MOST_PARTS = 2000  # repeats and groups in one regex; the work grows with their square, and so the squares are summed
_LIMITS = {
    "character classes": 4096,
    "properties": 5000,
    "patterns for keys": 128,
    "formats": 1000,
    "branches of oneOf": 10_000,
    "rules and levels of brackets": 1500,
}
_PARTS = re.compile(r"(?P<set>\\[wWdDpP]|\[)|\\.|(?P<part>\(\??|[?*{])", re.DOTALL)


class Work:
    """The counts for one form. Passing a limit raises ValueError."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def add(self, kind: str, count: int) -> None:
        self._counts[kind] += count
        if self._counts[kind] > _LIMITS[kind]:
            raise ValueError(f"it has more than {_LIMITS[kind]} {kind}")

    def add_parts(self, count: int) -> None:
        """Count the repeats and groups of one regex or rule."""
        self._counts["parts"] += count**2
        if self._counts["parts"] > _MOST_PARTS**2:
            raise ValueError(
                f"it has more than {_MOST_PARTS} repeats and groups in one regex or rule, or many long ones"
            )

    def parts_of(self, regex: str) -> int:
        """Count a regex's character classes, and return the number of its repeats and groups."""
        found = Counter(match.lastgroup for match in _PARTS.finditer(regex))
        self.add("character classes", found["set"])
        return found["part"]

    def add_regex(self, regex: str) -> None:
        self.add_parts(self.parts_of(regex))
