"""Keeps text that looks like a control token from being tokenized as one."""

import re
from collections.abc import Collection, Mapping
from itertools import groupby, takewhile
from typing import Any

from forerun.core.loader.tokenizer import check_unicode

CUT = "\udfff"  # no token is made across it; as half of a character, it is in no valid text


def _any_of(words: list[str]) -> str:
    """Return a pattern for sorted words that tests each character once, as a vocabulary may have thousands."""
    if "" in words:
        return ""
    ways = []
    for _, group in groupby(words, key=lambda word: word[0]):
        alike = list(group)
        shared = "".join(
            one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(alike[0], alike[-1], strict=False))
        )
        ways.append(re.escape(shared) + _any_of([word[len(shared) :] for word in alike]))
    return f"(?:{'|'.join(ways)})"


class Escaper:
    """Puts a `CUT` after the first character of each control token that a text spells."""

    def __init__(self, controls: Collection[str]) -> None:
        groups = groupby(sorted(word for word in controls if len(word) > 1), key=lambda word: word[0])
        ways = [(re.escape(first), _any_of([word[1:] for word in words])) for first, words in groups]
        self._starts = re.compile("|".join(f"{first}(?={rest})" for first, rest in ways) or "(?!)")
        self._spelt = re.compile("|".join(rf"(?<={first})\\udfff(?={rest})" for first, rest in ways) or "(?!)")

    def pieces(self, prompt: str) -> list[str]:
        """Cut a prompt at each `CUT`, also where its template wrote that as an escape, as `repr` and JSON may."""
        return (self._spelt.sub(CUT, prompt) if r"\udfff" in prompt else prompt).split(CUT)

    def __call__(self, value: Any) -> Any:
        """Escape a string, or every string and key within lists and tables."""
        if isinstance(value, str):
            check_unicode(value)
            return self._starts.sub(rf"\g<0>{CUT}", value)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value
