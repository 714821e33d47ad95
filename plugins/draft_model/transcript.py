"""A request's text as the draft model reads it: in its own tokens, and in its own chat format."""

import re
from collections.abc import Sequence
from itertools import takewhile

from forerun.plugins.draft_model.spelling import Spelling, any_of, as_bytes, as_text

_MARK = "20461"  # a message that no template changes, or holds itself
_CHATS = (("user",), ("system", "user"), ("user", "assistant", "user"))
# For each of those, what a drafter with no chat template sees before, between and after the messages.
_PLAIN = (("Q: ", "\nA:\n"), ("", "\n\nQ: ", "\nA:\n"), ("Q: ", "\nA:\n", "\n\nQ: ", "\nA:\n"))
_STRETCH = 128  # bytes
_BYTES_PER_TOKEN = 8  # more than in any ordinary text
# Where a text may be cut, best first. Hardly any tokenizer merges across the first, or the second.
_CUTS = (re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\w(?=[^\w -~])"), re.compile(r"(?s).+(?=[^\udc80-\udcff])"))


def _frames(spelling: Spelling, roles: Sequence[str]) -> list[str] | None:
    """The texts around a chat's messages, if the model's template shows each once."""
    tokens = spelling.model.encode_prompt([{"role": role, "content": _MARK} for role in roles])
    if tokens is None or max(tokens, default=0) >= len(spelling.pieces):
        return None
    frames = as_text(spelling.decode(tokens)).split(_MARK)
    return frames if len(frames) == len(roles) + 1 else None


def _opening(spelling: Spelling) -> tuple[list[int], str]:
    """The special tokens that begin a plain text, and the space that SentencePiece puts after them."""
    tokens = [token for token in spelling.model.encode_prompt("a") or () if token < len(spelling.pieces)]
    lead = list(takewhile(spelling.model.special_tokens.__contains__, tokens))
    return lead, " " * spelling.decode(tokens[len(lead) :]).startswith(b" ")


class Rewriter:
    """Rewrites the target's prompts and special tokens for the drafter. Chat formats are found by trying them."""

    def __init__(self, target: Spelling, drafter: Spelling) -> None:
        self._target = target
        (their_lead, their_space), (self.lead, space) = _opening(target), _opening(drafter)
        their_start, start = as_text(target.decode(their_lead)), as_text(drafter.decode(self.lead))
        self._starts = {"": space, their_start: space, their_start + their_space: space}
        self._within = {text: "\n" for text in target.special if text not in drafter.special}
        self._lacking = {target.special[text] for text in self._within}
        for roles, plain in zip(_CHATS, _PLAIN, strict=True):
            if theirs := _frames(target, roles):
                ours = _frames(drafter, roles) or plain
                if theirs[0].removeprefix(their_start).strip():
                    self._starts[theirs[0]] = ours[0].removeprefix(start)
                self._within |= {old: new for old, new in zip(theirs[1:], ours[1:], strict=True) if old.strip()}
        self._pattern = re.compile(any_of(self._within))

    def prompt(self, tokens: Sequence[int]) -> bytes:
        """What follows `lead`."""
        text = as_text(self._target.decode(tokens))
        start = max(filter(text.startswith, self._starts), key=len)
        rest = self._pattern.sub(lambda found: self._within[found[0]], text[len(start) :])
        return as_bytes(self._starts[start] + rest)

    def reply(self, tokens: Sequence[int]) -> bytes:
        return b"".join(b"\n" if token in self._lacking else self._target.pieces[token] for token in tokens)


class Transcript:
    """One completion's text in the drafter's tokens.

    Text is tokenized in stretches, so only the last is ever done again. Their ends depend on the text alone, and not on
    how it arrived.
    """

    def __init__(self, spelling: Spelling, rewriter: Rewriter, prompt_length: int, window: int) -> None:
        self._spelling, self._rewriter, self._window = spelling, rewriter, window
        self._prompt: list[int] | None = []  # until it is whole
        self._prompt_length = prompt_length
        self._done: list[int] = []
        self.tail = b""  # the text after those tokens

    def extend(self, tokens: Sequence[int]) -> None:
        """Take in more of the target's tokens."""
        text = self.tail
        if self._prompt is not None:
            self._prompt += tokens
            if len(self._prompt) < self._prompt_length:
                return
            text = self._rewriter.prompt(self._prompt[: self._prompt_length])[-_BYTES_PER_TOKEN * self._window :]
            tokens, self._prompt = self._prompt[self._prompt_length :], None
        text += self._rewriter.reply(tokens)
        start = 0
        while len(text) - start >= _STRETCH:
            stretch = as_text(text[start : start + _STRETCH * 3 // 4])
            piece = as_bytes(next((found[0] for cut in _CUTS if (found := cut.match(stretch))), stretch))
            self._done += self._spelling.encode(piece)
            start += len(piece)
        self.tail = text[start:]

    def tokens(self) -> list[int]:
        """The tokens that fit the window. It moves by a quarter at a time, as all of it must then be read again."""
        if self._prompt is not None:
            return []
        lead, tail = self._rewriter.lead[: self._window - 1], self._spelling.encode_start(self.tail)
        room = self._window - len(lead)
        stride = max(room // 4, 1)
        start = max(len(self._done) + len(tail) - room + stride - 1, 0) // stride * stride
        return lead + self._done[start:] + tail[max(start - len(self._done), 0) :]
