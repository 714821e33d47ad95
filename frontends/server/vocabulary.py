"""Each token's exact bytes. Decoding one token would spoil the bytes of a split character."""

import json
import re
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
