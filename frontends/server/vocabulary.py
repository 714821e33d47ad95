"""Each token's exact bytes. Decoding one token would spoil the bytes of a split character."""

import json
import re
from typing import Any

_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write a printable byte as its own character, and the others as characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary:
    """A copy, so that the server's thread never uses the engine's tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._pieces = {index: piece for piece, index in tokenizer.get_vocab().items()}
        self._added = set(tokenizer.added_tokens_decoder)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._byte_level = backend is not None and "ByteLevel" in json.dumps(json.loads(backend.to_str())["decoder"])

    def bytes_of(self, token: int) -> bytes:
        """Empty for the ids that only pad a model's vocabulary."""
        piece = self._pieces.get(token, "")
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[char]]) if char in _BYTE_OF else char.encode() for char in piece)
        if fallback := _FALLBACK.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def is_added(self, token: int) -> bool:
        return token in self._added

    def text_of(self, token: int) -> str:
        """Bytes that are not whole characters are written as \\xNN, so that different tokens have different texts."""
        return self.bytes_of(token).decode(errors="backslashreplace")
