"""Tokens to text, as they arrive."""

import codecs
from collections.abc import Sequence

from forerun.core.loader.tokenizer import REPLACEMENT, Tokenizer

_CONTEXT = 16  # the last prompt tokens that are read, to see whether the text has begun or stands inside a character
_STRAY = dict.fromkeys(range(0xDC80, 0xDD00), REPLACEMENT)  # what "surrogateescape" makes of each stray byte


class Detokenizer:
    """Decodes one completion a token at a time. It holds back only an unfinished character, of three bytes at most."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool, exact: bool = False) -> None:
        """With `exact`, the text keeps a leading space even if no text comes before it, as a grammar counts that."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special if skip_special else set()
        self._errors = "surrogateescape" if tokenizer.replaces_each_byte else "replace"
        shown = [token for token in prompt[-_CONTEXT:] if token not in self._skipped]
        self._begun = bool(shown) or exact
        self._held = b""
        self._decode(b"".join(map(tokenizer.bytes_of, shown)))
        self._prompts = self.held  # if the prompt's last character stays unfinished, it is no part of the output

    @property
    def held(self) -> str:
        """What the bytes that are held back will read as, if their character is never finished."""
        return self._held.decode(errors=self._errors).translate(_STRAY)

    def _decode(self, data: bytes) -> str:
        data = self._held + data
        text, used = codecs.utf_8_decode(data, self._errors, False)
        self._held = data[used:]
        return text.translate(_STRAY)

    def push(self, token: int) -> str:
        """Add a token, and return the text that it completes."""
        if token in self._skipped:
            return ""
        text = self._decode(self._tokenizer.bytes_of(token) if self._begun else self._tokenizer.opening_bytes(token))
        self._begun = True
        if self._prompts and text:
            text, self._prompts = text.removeprefix(self._prompts), ""
        return text

    def flush(self) -> str:
        """Return the text that is still held back when the completion ends."""
        return self.held.removeprefix(self._prompts)
