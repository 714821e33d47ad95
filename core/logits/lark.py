"""Writes any form of output as a grammar in llguidance's dialect of Lark, and checks the work that it would take."""

import graphlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from llguidance import regex_to_lark

from forerun.core.api.structured import StructuredOutputsParams
from forerun.core.logits import gbnf
from forerun.core.logits.schema import drop_values, enforceable
from forerun.core.logits.subschemas import Table
from forerun.core.logits.work import Work

# llguidance would read dictated text to its end, however long, and allow one spelling, which another rule might ban.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}\n'
# With free whitespace, a small model may write nothing else until its tokens run out.
_NO_SPACE: Table = {"whitespace_flexible": False}
_LAYOUT = _NO_SPACE | {"item_separator": ", ", "key_separator": ": "}
_TOKEN = re.compile(
    r"""(?: // | \# ) [^\n]*
    | " (?: [^"\\\n] | \\. )* "
    | / (?P<regex> (?: [^/\\] | \\. )+ ) / (?P<flags> [imslux]* )
    | (?P<table> % (?: json | regex | llguidance ) ) \s* (?= \{ | true )
    | ^ [ \t]* (?P<statement> % (?: ignore | import ) )
    | (?P<token> <[^<>\s]+> )
    | ^ [ \t]* [?!]? (?P<head> [\w-]+ ) (?: ::_ )? (?: \.-?\d+ )? [ \t]* (?P<options> \[ [^\n]{0,500}? \] )? [ \t]* :
    | (?P<name> [\w-]+ )
    | (?P<sign> [()\[\]?*{~] )
    | (?P<unclosed> ["/] )""",
    re.VERBOSE | re.MULTILINE,
)
_LETTERS = "A-Za-z0-9"  # a bad word counts where none of these stands beside it
_MOST_AVOIDED = 1000  # characters of bad words that a regex can be kept clear of at little cost
_IRREVERSIBLE = re.compile(r"\b(stop|max_tokens|temperature)\s*=")


@dataclass
class _Rule:
    """What one definition of a grammar holds."""

    parts: int = 0  # repeats and groups
    depth: int = 0  # of its brackets
    uses: list[str] = field(default_factory=list)


def _with_layout(schema: Table, spacing: str | None, work: Work) -> str:
    layout = _LAYOUT if spacing is None else {"whitespace_pattern": spacing} if spacing else _NO_SPACE
    options = layout | dict(schema.get("x-guidance", {}))
    for value in options.values():
        work.add_regex(str(value))
    return json.dumps(schema | {"x-guidance": options}, allow_nan=False)


def _count(rules: dict[str, _Rule], work: Work) -> None:
    """A terminal is compiled with every terminal that it names written out, and rules are followed by recursion."""
    work.add("rules and levels of brackets", sum(1 + rule.depth for rule in rules.values()))
    inlined = {name: [used for used in rule.uses if used.isupper() and used in rules] for name, rule in rules.items()}
    try:
        order = list(graphlib.TopologicalSorter(inlined).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"the terminal {error.args[1][0]!r:.60} refers to itself, as only a rule may") from None
    for name in filter(str.isupper, order):
        rules[name].parts += sum(rules[used].parts + bool(rules[used].parts == 0) for used in inlined[name])
    within_terminals = {used for name in filter(str.isupper, order) for used in inlined[name]}
    for name in rules.keys() - within_terminals:
        work.add_parts(rules[name].parts)


def _checked(grammar: str, texts: Collection[str], closed: bool, work: Work) -> str:
    """Count a Lark grammar's work, rewrite the schemas in it, and quote those of its <tokens> that are `texts`."""
    rules = {"": (rule := _Rule())}
    pieces, place, depth = [], 0, 0
    while found := _TOKEN.search(grammar, place):
        piece, end = grammar[place : found.end()], found.end()
        if found["head"]:
            if option := _IRREVERSIBLE.search(found["options"] or ""):
                raise ValueError(f"a rule cannot have {option[1]!r}, which is for the request to set")
            rule, depth = rules.setdefault(found["head"], _Rule()), 0
        elif found["statement"]:  # which ends the definition before it
            rule, depth = rules[""], 0
        elif found["table"]:
            table, end = json.JSONDecoder().raw_decode(grammar, end)
            schema, unique = enforceable(table, closed, work) if found["table"] == "%json" else (None, False)
            if unique:
                raise ValueError("'uniqueItems' can be enforced in a schema of its own, but not inside a grammar")
            piece += json.dumps(table) if schema is None else _with_layout(schema, None, work)
        elif found["token"] and found["token"] in texts:
            piece = grammar[place : found.start()] + json.dumps(found["token"])
        elif found["regex"]:
            rule.parts += work.parts_of("(?i)" * ("i" in found["flags"]) + found["regex"])
        elif found["name"]:
            rule.uses.append(found["name"])
        elif sign := found["sign"]:
            depth += (sign in "([") - (sign in ")]")
            rule.parts, rule.depth = rule.parts + (sign not in ")]"), max(rule.depth, depth)
        elif found["unclosed"]:
            raise ValueError(f"the {found[0]} on line {grammar.count(chr(10), 0, end) + 1} is never closed")
        pieces.append(piece)
        place = end
    _count(rules, work)
    return "".join(pieces) + grammar[place:]


def _regex(regex: str, bad_words: Sequence[str]) -> str:
    spelt = f"/{regex_to_lark(regex, '')}/" if regex else '""'
    # The regex can dictate only a word that it spells out. Keeping it clear of the others too would multiply its work.
    literal = regex.replace("\\", "").lower()
    named = [word for word in bad_words if word.lower() in literal]
    if 0 < sum(map(len, named)) <= _MOST_AVOIDED:
        words = "|".join("".join(f"\\x{{{ord(one):X}}}" for one in word) for word in named)
        spelt += f" & ~/(?s:(.*[^{_LETTERS}])?({words})([^{_LETTERS}].*)?)/"
    return spelt


def _holds_any(text: str, words: Sequence[str]) -> bool:
    return any(
        word in text and re.search(f"(?<![{_LETTERS}]){re.escape(word)}(?![{_LETTERS}])", text) for word in words
    )


def to_lark(
    form: StructuredOutputsParams, texts: Collection[str], bad_words: Sequence[str]
) -> tuple[str, Table | None]:
    """Return a form's grammar, and its schema if that has unique items. One that cannot be used raises ValueError.

    `texts` are the added tokens that are text. Bad words are taken out of the form where that is simple, because a
    model that has begun one there may have no other way on.
    """
    work, closed = Work(), form.disable_additional_properties
    words = [word.strip() for word in bad_words]
    if form.regex is not None:
        work.add_regex(form.regex)
        return f"start: TEXT\nTEXT: {_regex(form.regex, words)}{_ANY_SPELLING}", None
    if form.choice is not None:
        if not (choices := [one for one in form.choice if not _holds_any(one, words)]):
            raise ValueError("each choice holds one of bad_words, so together they exclude every token")
        return f"start: TEXT\nTEXT: {' | '.join(map(json.dumps, choices))}{_ANY_SPELLING}", None
    if form.grammar is not None:
        lark = gbnf.to_lark(form.grammar) if gbnf.is_gbnf(form.grammar) else form.grammar
        return _checked(lark, texts, closed, work) + _ANY_SPELLING, None
    schema, unique = enforceable(form._schema_table(), closed, work)
    if words:
        drop_values(schema, lambda text: _holds_any(text, words))
    lark = f"start: %json {_with_layout(schema, form.whitespace_pattern, work)}{_ANY_SPELLING}"
    return lark, schema if unique else None
