"""Each token's exact bytes. Decoding one token would spoil the bytes of a split character."""

import codecs
import json
import re
from collections.abc import Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}  # how byte-level vocabularies spell each byte


class Vocabulary:
    """A copy of a tokenizer's vocabulary, so that the server's thread never uses the engine's tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._pieces = {index: piece for piece, index in tokenizer.get_vocab().items()}
        self.added_tokens = set(tokenizer.added_tokens_decoder)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._byte_level = backend is not None and "ByteLevel" in json.dumps(json.loads(backend.to_str())["decoder"])

    def bytes_of(self, token: int) -> bytes:
        """Return a token's bytes, which are empty for the ids that only pad a model's vocabulary."""
        piece = self._pieces.get(token, "")
        if token in self.added_tokens:
            return piece.encode()
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[char]]) if char in _BYTE_OF else char.encode() for char in piece)
        if fallback := _FALLBACK.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def text_of(self, token: int) -> str:
        """Bytes that are not whole characters are written as \\xNN, so that different tokens have different texts."""
        return self.bytes_of(token).decode(errors="backslashreplace")


class TextOffsets:
    """Finds where each token of one choice begins in its text."""

    def __init__(self) -> None:
        self._text = ""  # with any echo
        self._offset = 0  # where the next token's text begins
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add_text(self, text: str) -> None:
        self._text += text

    def advance(self, vocabulary: Vocabulary, tokens: Sequence[int]) -> list[int]:
        """Return the offsets of the next `tokens`."""
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            piece = self._decoder.decode(vocabulary.bytes_of(token))
            if not self._text.startswith(piece, self._offset):  # a special token that was left out, or an added space
                unspaced = piece if self._offset else piece.removeprefix(" ")
                piece = "" if token in vocabulary.added_tokens else unspaced
            self._offset += len(piece)
        return offsets
