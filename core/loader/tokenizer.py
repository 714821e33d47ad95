"""Text to tokens, and the bytes that each token stands for.

Every part that reads text takes its view of a token from here. A token is either text, with fixed bytes, or special.
An added token is text like any other unless the tokenizer marks it as special.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from forerun.core.errors import ContextLengthError, RequestError

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
ONLY_TEXT = "only text is supported, not images, sound or video, even if the model has a tower for them"
_CUT_TOKENS = 64  # the most tokens that cutting a text inside a word could add
_WORD = re.compile("\N{LOWER ONE EIGHTH BLOCK}?[A-Za-z0-9]+|<0x61>")
_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's spelling of a byte
# A byte-level vocabulary spells a visible byte as its Latin-1 character, and the others as the characters from 256 on.
_INVISIBLE = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 256))


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text is not valid Unicode at character {error.start}; send it as UTF-8") from None


class Tokenizer:
    """The part of a transformers tokenizer that an engine uses. Several threads may call it at once."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        added = getattr(wrapped, "added_tokens_decoder", {})
        self.special = {*wrapped.all_special_ids, *(index for index, token in added.items() if token.special)}
        self.added = {*added, *self.special}
        self._bytes: dict[int, bytes] = {}
        # Whether each byte of a broken character is replaced, as SentencePiece has it, and not the bytes together.
        self.replaces_each_byte = self._name(wrapped.convert_tokens_to_ids("<0xE6>")) == "<0xE6>"
        # Between two plain words, a token keeps the spaces that a decoder would strip from either end of a text.
        ordinary = (token for token in range(len(wrapped)) if token not in self.added)
        self._word = list(islice((token for token in ordinary if _WORD.fullmatch(self._name(token))), 1))
        self._lead = self.decode(self._word)
        self._ending = self.decode(2 * self._word).removeprefix(self._lead)
        # The first call turns off any stored truncation and padding, which would fail while another thread encodes.
        wrapped.encode("", verbose=False)

    def _check_length(self, text: str, special_tokens: bool, context: int | None) -> None:
        """A text far too long for `context` is refused on a prefix, as the whole could take seconds."""
        size = 8 * context if context else len(text)
        while context and size < len(text):
            if len(self.encode(text[:size], special_tokens)) > context + _CUT_TOKENS:
                problem = f"the prompt is too long for the context (max_model_len is {context}); shorten it"
                raise ContextLengthError(problem)
            size *= 2

    def encode(self, text: str, special_tokens: bool, context: int | None = None) -> list[int]:
        self._check_length(text, special_tokens, context)
        check_unicode(text)
        return self.wrapped.encode(text, add_special_tokens=special_tokens, verbose=False)

    def encode_pieces(self, pieces: Sequence[str], special_tokens: bool, context: int | None = None) -> list[int]:
        """Tokenize one text so that no token spans two of its pieces."""
        first, *others = pieces
        if others:
            self._check_length("".join(pieces), special_tokens, context)
        ids = self.encode(first, special_tokens, None if others else context)
        # After a line break, SentencePiece puts no space before a piece.
        line_break = self.encode("\n", False) if others else []
        for piece in others:
            spelt = self.encode("\n" + piece, False)
            ids += spelt[len(line_break) :] if spelt[: len(line_break)] == line_break else self.encode(piece, False)
        return ids

    def encode_prompt(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int] | None:
        """Tokenize a text, or messages as the chat template shows them. Return None if it cannot."""
        if isinstance(prompt, str):
            return self.encode(prompt, True)
        try:
            text = self.wrapped.apply_chat_template(list(prompt), tokenize=False, add_generation_prompt=True)
        except Exception:  # a template is a program, and refuses in its own ways
            return None
        return self.encode(text, False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.wrapped.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes in the middle of a text. The ids that only pad a model's vocabulary have none."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token, opening=False)
        return self._bytes[token]

    def opening_bytes(self, token: int) -> bytes:
        """A token's bytes at the start of a text, where SentencePiece drops the space that it put there."""
        return self._spell(token, opening=True)

    def _name(self, token: int | None) -> str:
        try:
            return "" if token is None else self.wrapped.convert_ids_to_tokens(token) or ""
        except (IndexError, KeyError):
            return ""

    def _spell(self, token: int, opening: bool) -> bytes:
        if not (name := self._name(token)) or token in self.special:
            return name.encode()
        text = self.decode([*(() if opening else self._word), token, *self._word])
        text = text.removeprefix("" if opening else self._lead).removesuffix(self._ending)
        if (text or opening) and (REPLACEMENT not in text or REPLACEMENT in name):
            return text.encode()
        if byte := _FALLBACK.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.encode() if token in self.added else name.translate(_INVISIBLE).encode("latin-1", "ignore")

    def piece(self, token: int) -> str:
        """A token's text in the middle of a line."""
        return self.bytes_of(token).decode(errors="replace")

    def spellings(self, words: Iterable[str]) -> set[tuple[int, ...]]:
        """Each word's tokens at the start of the text, after a space and after a line break, which may all differ."""
        texts = ["\n", *(lead + word.lstrip() for word in words for lead in ("", " ", "\n"))]
        for text in texts:
            check_unicode(text)
        line_break, *spelt = self.wrapped(texts, add_special_tokens=False, verbose=False)["input_ids"]
        after_break = [ids[len(line_break) :] for ids in spelt[2::3] if ids[: len(line_break)] == line_break]
        return {tuple(ids) for ids in (*spelt[0::3], *spelt[1::3], *after_break) if ids}
