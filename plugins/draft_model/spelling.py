"""Bytes to a model's tokens and back. Bytes, as a token may hold part of a character."""

import bisect
import re
from collections.abc import Iterable

import forerun

_BROKEN = "[\udc80-\udcff]+"  # what `surrogateescape` makes of bytes that are no character
_MOST_BROKEN = 8  # bytes that are tried as one token


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts` that matches. With none, it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def as_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Spelling:
    """One model's vocabulary, as bytes."""

    def __init__(self, model: forerun.Model) -> None:
        self.model = model
        self.pieces = [model.token_bytes(token) or b"" for token in range(model.vocab_size)]
        marked = (token for token in model.special_tokens if token < model.vocab_size and self.pieces[token])
        self.special = {as_text(self.pieces[token]): token for token in marked}
        plain = (token for token, piece in enumerate(self.pieces) if piece and token not in model.special_tokens)
        self.in_order = sorted(plain, key=self.pieces.__getitem__)  # the tokens that are text
        self._sorted = [self.pieces[token] for token in self.in_order]
        self._apart = re.compile(f"({any_of(self.special)}|{_BROKEN})")

    def decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, tokens))

    def starting_with(self, start: bytes, longer: bool) -> slice:
        """The part of `in_order` whose tokens begin with these bytes and, if they must be `longer`, go on."""
        low = (bisect.bisect_right if longer else bisect.bisect_left)(self._sorted, start)
        return slice(low, bisect.bisect_right(self._sorted, start, low, key=lambda piece: piece[: len(start)]))

    def extends(self, start: bytes) -> bool:
        found = self.starting_with(start, longer=True)
        return found.stop > found.start

    def encode(self, data: bytes) -> list[int]:
        """Tokenize a piece from the middle of a text. Bytes that no token holds are left out."""
        tokens = []
        for index, part in enumerate(self._apart.split(as_text(data))):
            if index % 2:
                tokens += [self.special[part]] if part in self.special else self._longest_first(as_bytes(part))
            elif part:
                tokens += self.model.encode(part) or ()
        return tokens

    def encode_start(self, data: bytes) -> list[int]:
        """Tokenize a text that will go on. Its last white space is split as it would be before a word."""
        if not data[-1:].isspace():
            return self.encode(data)
        tokens, taken = self.encode(data + b"a"), b""
        while tokens and not taken:
            taken = self.pieces[tokens.pop()]
        fits = taken.endswith(b"a") and data.endswith(taken[:-1])
        return tokens + self.encode(taken[:-1]) if fits else self.encode(data)

    def _longest_first(self, data: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(data):
            for end in range(min(len(data), start + _MOST_BROKEN), start, -1):
                index = bisect.bisect_left(self._sorted, data[start:end])
                if self._sorted[index : index + 1] == [data[start:end]]:
                    tokens.append(self.in_order[index])
                    break
            start = end
        return tokens
