"""A prediction as bytes, with the tokens that spell them. Carriage returns are left out of the bytes."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import forerun

_RESPELT = 3  # tokens, when a draft starts inside one
_TOKEN_BYTES = 6  # more than most texts have for each token


def bytes_of(model: forerun.Model, token: int) -> bytes:
    """A token's bytes. Without a tokenizer, each has one character of its own."""
    return chr(0x10000 + token % 0x100000).encode() if (text := model.token_bytes(token)) is None else text


def plain(text: bytes) -> bytes:
    return text.replace(b"\r", b"")


def spell(model: forerun.Model, text: bytes, returns: bool) -> list[int]:
    """Tokenize a short piece of a prediction. One that starts inside a character has no tokens."""
    if not text or 0x80 <= text[0] < 0xC0:
        return []
    return model.encode((text.replace(b"\n", b"\r\n") if returns else text).decode(errors="ignore")) or []


class Spelling:
    """One way to write a prediction in tokens."""

    def __init__(self, model: forerun.Model, tokens: Sequence[int]) -> None:
        written = {token: bytes_of(model, token) for token in set(tokens)}
        pieces = {token: plain(text) for token, text in written.items()}
        self.returns = pieces != written
        self._model, self._tokens = model, array("i", tokens)
        self._starts = array("i", accumulate((len(pieces[token]) for token in tokens), initial=0))
        self.text = b"".join(map(pieces.__getitem__, tokens))

    def tokens_from(self, offset: int, count: int) -> list[int]:
        """Spell the text from an offset. If that is inside a token, the tokens at the cut are spelt again."""
        index = bisect_left(self._starts, offset)
        if self._starts[index] == offset:
            return self._tokens[index : index + count].tolist()
        end = min(index - 1 + _RESPELT, len(self._tokens))
        if not (first := spell(self._model, self.text[offset : self._starts[end]], self.returns)):
            return []
        return [*first, *self._tokens[end : end + count]][:count]


class Predicted:
    """A request's prediction, which can be spelt with either kind of line end."""

    def __init__(self, model: forerun.Model, prediction: str | Sequence[int]) -> None:
        tokens = model.encode(prediction) if isinstance(prediction, str) else prediction
        if tokens is None:
            raise forerun.RequestError(f"a prediction in text needs a tokenizer, and {model.name!r} has none; give ids")
        given = Spelling(model, tokens)
        self._model, self.text = model, given.text
        self._spellings = {given.returns: given}  # by whether its lines end in CRLF
        if given.returns and isinstance(prediction, str):
            other = Spelling(model, model.encode(prediction.replace("\r", "")) or ())
            self._spellings |= {False: other} if other.text == self.text else {}

    def tokens_from(self, offset: int, count: int, returns: bool, after_return: bool) -> list[int]:
        """Spell the text from an offset. With `returns` its lines end in CRLF, and `after_return` CR is written."""
        if spelling := self._spellings.get(returns):
            tokens = spelling.tokens_from(offset, count)
        else:
            tokens = spell(self._model, self.text[offset : offset + _TOKEN_BYTES * count], returns)
        if after_return and tokens and (first := bytes_of(self._model, tokens[0])).startswith(b"\r"):
            tokens[:1] = spell(self._model, first[1:], returns=False)
        return tokens[:count]
