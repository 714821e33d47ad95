"""Each token's exact bytes, and its place in a choice's text."""

import re
from collections.abc import Sequence
from typing import Any

from forerun.core.api.params import SamplingParams
from forerun.core.loader.detokenizer import Detokenizer
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.scheduler.text import detokenizer_for

_SPACES = re.compile(" *")


class Vocabulary:
    """How the server writes single tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = Tokenizer(tokenizer)
        self.bytes_of = self.tokenizer.bytes_of

    def text_of(self, token: int) -> str:
        """Bytes that are not whole characters are written as \\xNN, so that different tokens have different texts."""
        return self.bytes_of(token).decode(errors="backslashreplace")


def _push(detokenizer: Detokenizer, token: int) -> tuple[int, str]:
    """Return how many characters the token has shown to be the broken rest of earlier ones, and all its new text."""
    broken, text = detokenizer.flush(), detokenizer.push(token)
    return len(broken) if text.startswith(broken) else 0, text


class TextOffsets:
    """Finds where each token of one choice begins in its text. One that starts inside a character takes its place."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer, self._prompt = vocabulary.tokenizer, prompt
        self._detokenizer = detokenizer_for(self._tokenizer, prompt, params)
        self._length = 0  # of the text so far, with any echo

    def _echo(self, text: str) -> list[int]:
        """Return the offsets of the prompt's tokens in `text`, to which the tokenizer may have added."""
        detokenizer = Detokenizer(self._tokenizer, (), skip_special=False, exact=True)
        pushed = [_push(detokenizer, token) for token in self._prompt]
        spelt = "".join(piece for _, piece in pushed)
        offsets, place, spelt_place, fresh = [], 0, 0, True
        for token, (broken, piece) in zip(self._prompt, pushed, strict=True):
            offsets.append(min(place + broken, len(text)))
            # SentencePiece puts a space before a text, and some versions also after each added token.
            added_space = fresh and _spaces(spelt, spelt_place) > _spaces(text, place)
            spelt_place += len(piece)
            piece = piece.removeprefix(" ") if added_space else piece
            if token not in self._tokenizer.special or text.startswith(piece, place):
                place += len(piece)
            fresh = token in self._tokenizer.added and not piece.isspace()
        self._length = len(text)
        return offsets

    def advance(self, tokens: Sequence[int], echo: str | None = None) -> list[int]:
        """Return the offsets of the next generated tokens, after those of the prompt's if the text begins by `echo`."""
        offsets = [] if echo is None else self._echo(echo)
        for token in tokens:
            broken, text = _push(self._detokenizer, token)
            offsets.append(self._length + broken)
            self._length += len(text)
        return offsets


def _spaces(text: str, start: int) -> int:
    found = _SPACES.match(text, start)
    return len(found[0]) if found else 0
