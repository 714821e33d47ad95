"""Tells a format's marker from text that only looks like it."""

import re
from collections.abc import Callable, Iterable, Mapping

import regex

_FIRST_SIGN = 0xD800  # the surrogates, which no decoded text holds


class Markers:
    """Gives each marker that has a token a sign of one character, which stands for that token in a reply's text."""

    def __init__(self, markers: Iterable[str], tokens: Mapping[str, int]) -> None:
        """`tokens` are the tokenizer's added tokens. A marker that is not among them is plain text."""
        names = sorted(set(markers), key=lambda name: (-len(name), name))
        self._any = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self.tokens = {name: tokens[name] for name in names if name in tokens}
        self.signs = {token: chr(_FIRST_SIGN + index) for index, token in enumerate(self.tokens.values())}
        self._names = {ord(self.signs[token]): name for name, token in self.tokens.items()}

    def _replaced(self, text: str, plain: Callable[[str], str]) -> str:
        def sign(found: re.Match[str]) -> str:
            return self.signs[self.tokens[found[0]]] if found[0] in self.tokens else plain(found[0])

        return self._any.sub(sign, text)

    def pattern(self, pattern: str) -> str:
        """Return a format's pattern as one that matches a reply's text."""
        return self._replaced(pattern, regex.escape)

    def signed(self, text: str) -> str:
        """Return a format's text as it stands in a reply's."""
        return self._replaced(text, str)

    def literal(self, text: str) -> str:
        """Return a pattern that matches a format's text."""
        return regex.escape(self.signed(text))

    def spelt(self, text: str) -> str:
        """Write each sign out again."""
        return text.translate(self._names)

    def split(self, text: str) -> list[str | int]:
        """Cut a format's text into the markers' tokens and the text between them."""
        pieces: list[str | int] = []
        for piece in filter(None, self._any.split(text)):
            if piece not in self.tokens and pieces and isinstance(pieces[-1], str):
                pieces[-1] += piece
            else:
                pieces.append(self.tokens.get(piece, piece))
        return pieces
