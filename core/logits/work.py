"""Counts what makes a form slow to compile, so that such a form is refused before it is compiled.

llguidance limits its own work as it goes. These are the shapes that take seconds, gigabytes or the whole stack before
it next checks.
"""

import math
import re
from collections import Counter

from forerun.core.logits.subschemas import BRANCHES, Table

_MOST_PARTS = 2000  # repeats and groups in a row; the work grows with their square, and so the squares are summed
_LIMITS = {
    "Unicode classes": 4096,
    "properties": 5000,
    "patterns for keys": 128,
    "formats": 1000,
    "parts to search for tags and keys": 200_000,
    "values of multipleOf with four digits or more": 16,
    "rules and levels of brackets": 1500,
}
_MOST_KEY_PATTERNS = 32  # in one object
_MOST_OPTIONAL_KEYS = 2000  # in one object
_MOST_COUNTED_KEYS = 128  # the same, if minProperties or maxProperties would cube their work
_MOST_CROSSED = 5_000_000  # a pattern's length times the alternatives that it may be compiled anew for
_CASELESS = re.compile(r"\(\?\w{0,8}i")
_CASELESS_WEIGHT = 16  # of a class that ignores case, as each character in it is looked up
_PARTS = re.compile(
    r"""\[ (?: [ -Z^-~] | \\[^\w] | \\[dsnrt] )+ \]  # a class of ASCII characters, which costs next to nothing
    | (?P<set> \\[wWpP] | \[ (?: [^\[\]\\] | \\. )* (?: \] | (?P<nested>) ) )
    | \\.
    | (?P<sign> [()|?*{] ) (?: (?<= \( ) \? )?""",
    re.VERBOSE | re.DOTALL,
)
_UNCLEAR = re.compile(r"\[\^?\]|\(\?[\w-]{0,8}x")  # a class that begins with "]", or the flag that allows comments


def _in_a_row(signs: list[str]) -> int:
    """Return the most repeats and groups that one way through a regex passes."""
    row, best = 0, 0
    around: list[tuple[int, int]] = []
    for sign in signs:
        if sign == "(":
            around.append((row, best))
            row, best = 0, 0
        elif sign == "|":
            row, best = 0, max(row, best)
        elif sign == ")" and around:
            inner = max(row, best)
            row, best = around.pop()
            row += 1 + inner
        else:
            row += 1
    return max(row, best) + len(around)


def _optional_keys(schema: Table) -> int:
    return len({*schema.get("properties", ())} - {*schema.get("required", ())})


class Work:
    """The counts for one form. Passing a limit raises ValueError."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def add(self, kind: str, count: int) -> None:
        self._counts[kind] += count
        if self._counts[kind] > _LIMITS[kind]:
            raise ValueError(f"it has more than {_LIMITS[kind]} {kind}")

    def add_parts(self, count: int) -> None:
        """Count the repeats and groups that stand in a row in one regex or rule."""
        self._counts["parts"] += count**2
        if self._counts["parts"] > _MOST_PARTS**2:
            raise ValueError(
                f"it has more than {_MOST_PARTS} repeats and groups in one regex or rule, or many long ones"
            )

    def parts_of(self, regex: str) -> int:
        """Count a regex's classes, and return how many repeats and groups in a row would take as much work."""
        found = list(_PARTS.finditer(regex))
        weight = _CASELESS_WEIGHT if _CASELESS.search(regex) else 1
        self.add("Unicode classes", weight * sum(bool(one["set"]) for one in found))
        if _UNCLEAR.search(regex) or any(one["nested"] is not None for one in found):  # a "|" may then be plain text
            return sum(map(regex.count, "(?*{"))
        signs = [one["sign"] for one in found if one["sign"]]
        return math.isqrt(sum(sign not in "|)" for sign in signs) * _in_a_row(signs))

    def add_regex(self, regex: str) -> None:
        self.add_parts(self.parts_of(regex))

    def add_keywords(self, schema: Table) -> None:
        """Count a schema's own keywords. The work for an object grows with the square of its keys."""
        if isinstance(pattern := schema.get("pattern"), str):
            self.add_regex(pattern)
        if isinstance(step := schema.get("multipleOf"), int | float):
            self.add("values of multipleOf with four digits or more", len(str(step).strip("0.")) > 3)
        if _optional_keys(schema) > _MOST_OPTIONAL_KEYS:
            raise ValueError(f"an object has more than {_MOST_OPTIONAL_KEYS} optional keys")
        if len(schema.get("patternProperties", ())) > _MOST_KEY_PATTERNS:
            raise ValueError(f"an object has more than {_MOST_KEY_PATTERNS} entries in 'patternProperties'")
        self.add("properties", len({*schema.get("properties", ()), *schema.get("required", ())}))
        self.add("patterns for keys", len(schema.get("patternProperties", ())))
        for pattern in schema.get("patternProperties", ()):
            self.add_regex(pattern)


def _combines(schema: Table) -> bool:
    """Whether a value must meet several schemas at once here."""
    own = schema.keys() & {
        "pattern",
        "minLength",
        "maxLength",
        "properties",
        "additionalProperties",
        "items",
        "prefixItems",
    }
    return bool(own) + len(schema.get("allOf", ())) + len(schema.keys() & {"$ref", "enum", "anyOf", "oneOf"}) > 1


def check_meetings(parts: list[Table]) -> None:
    """Any two parts of a schema may come to describe one value, through allOf or a $ref, and multiply their work."""
    if any(one.keys() & {"minProperties", "maxProperties"} for one in parts):
        for one in (one for one in parts if "additionalProperties" in one):
            if _optional_keys(one) > _MOST_COUNTED_KEYS:
                raise ValueError(f"it counts keys, and an object has more than {_MOST_COUNTED_KEYS} optional ones")
    if any(map(_combines, parts)):
        ways = sum(("$ref" in one) + sum(len(one.get(key, ())) for key in ("enum", *BRANCHES)) for one in parts)
        patterns = [str(one.get("pattern", "")) for one in parts]
        if ways * max(len(one) + 1000 * one.lower().count("\\p") for one in patterns) > _MOST_CROSSED:
            raise ValueError(f"it may combine a long pattern with any of {ways} alternatives")
