"""Translates GBNF, llama.cpp's notation for grammars, into Lark.

A Lark lexer takes the longest match and never goes back, whereas GBNF has no lexer. To mean the same, a grammar
without recursion becomes a single terminal, and any other has single characters for its terminals.
"""

import graphlib
import json
import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""(?P<space> \s+ | \#[^\n]* )
    | (?P<head> [\w-]+ ) \s* ::=
    | (?P<name> [\w-]+ )
    | " (?P<text> (?: [^"\\] | \\. )* ) "
    | \[ (?P<set> (?: [^\]\\] | \\. )* ) \]
    | (?P<repeat> [*+?] | \{ \s* \d+ \s* (?: , \s* \d* \s* )? \} )
    | (?P<token> <[^<>\s]+> )
    | (?P<sign> [.()|] )
    | (?P<other> . )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|(.))|(.)", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_ANY = "/(?s:.)/"
_MOST_INLINED = 1000  # the most parts of a grammar that is made one terminal, once each name is written out

_Rules = dict[str, list[tuple[str, str]]]  # each rule's parts, by their kind in `_TOKEN`


def is_gbnf(grammar: str) -> bool:
    """Whether the grammar begins as GBNF does."""
    return next((found.lastgroup for found in _TOKEN.finditer(grammar) if found.lastgroup != "space"), "") == "head"


def _characters(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each character, and whether it was escaped."""
    for found in _CHARACTER.finditer(text):
        digits, escaped, plain = found[1] or found[2] or found[3], found[4], found[5]
        yield chr(int(digits, 16)) if digits else plain or _CONTROLS.get(escaped, escaped), not plain


def _set(text: str) -> str:
    if text == "^":
        return _ANY
    items = list(_characters(text.removeprefix("^")))
    spelt = (
        "-" if (one, escaped) == ("-", False) and 0 < place < len(items) - 1 else f"\\x{{{ord(one):X}}}"
        for place, (one, escaped) in enumerate(items)
    )
    return f"/[{'^' * text.startswith('^')}{''.join(spelt)}]/"


def _read(grammar: str) -> _Rules:
    rules: _Rules = {}
    parts: list[tuple[str, str]] = []
    for found in _TOKEN.finditer(grammar):
        kind = found.lastgroup or ""
        if kind == "other":
            line = grammar.count("\n", 0, found.start()) + 1
            raise ValueError(f"GBNF has no place for the {found[0]!r} on line {line}")
        if kind == "head":
            parts = rules[found[kind]] = []
        elif kind != "space":
            parts.append((kind, found[kind]))
    for name in ("root", *(value for parts in rules.values() for kind, value in parts if kind == "name")):
        if name not in rules:
            raise ValueError(f"the rule {name!r:.60} is not defined")
    return rules


def _fits_one_terminal(rules: _Rules) -> bool:
    uses = {name: [value for kind, value in parts if kind == "name"] for name, parts in rules.items()}
    sizes: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(uses).static_order():
            own = sum(kind in ("repeat", "set") or value == "(" for kind, value in rules[name])
            sizes[name] = own + sum(1 + sizes[used] for used in uses[name])
    except graphlib.CycleError:
        return False
    return max(sizes.values()) <= _MOST_INLINED and all(kind != "token" for one in rules.values() for kind, _ in one)


def to_lark(grammar: str) -> str:
    """Translate a grammar for which `is_gbnf` holds. A mistake in it raises ValueError."""
    rules = _read(grammar)
    whole = _fits_one_terminal(rules)
    names = {name: f"{'R' if whole else 'r'}{number}" for number, name in enumerate(rules)}

    def spell(kind: str, value: str) -> str:
        if kind == "text":
            text = "".join(one for one, _ in _characters(value))
            return json.dumps(text) if whole or len(text) < 2 else f"({' '.join(map(json.dumps, text))})"
        if kind == "set":
            return _set(value)
        return names[value] if kind == "name" else _ANY if value == "." else "".join(value.split())

    lines = [f"start: {names['root']}"]
    for name, parts in rules.items():
        spelt = [":"]
        for kind, value in [*parts, ("end", "")]:
            if spelt[-1] in (":", "(", "|") and (kind == "end" or (kind == "sign" and value in "|)")):
                spelt.append('""')  # an empty alternative
            spelt.append(spell(kind, value))
        lines.append(names[name] + " ".join(spelt))
    return "\n".join(lines)
