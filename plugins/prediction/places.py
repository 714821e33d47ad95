"""Follows a reply through its prediction, and finds its place again after an edit.

It compares bytes, so the two need not be cut into the same tokens. Each token takes a bounded amount of work, and the
places depend on the reply alone, not on how many of its tokens come at once.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from forerun.plugins.prediction.text import Predicted, plain

_TAIL = 192  # bytes of the reply that are compared
_KEYS = (8, 24, 96)  # bytes of its ending that are looked for, besides its last token
_NEAR = 4096  # bytes on either side of an anchor in which they are looked for
_SCANNED = 1 << 16  # bytes of the whole text that are searched for each token, on average
_PLACES, _ANCHORS = 4, 3
_SETTLED = 16  # bytes that a place must foresee before no others are looked for
_TRUSTED = 20.0  # the odds of a place that leaves an anchor where the reply parts from it
# Odds before any text has matched. Those of a place near an anchor halve over `_HALVING` bytes, down to `_FAR`.
_AT_START, _AT_A_LINE, _AT_ANCHOR, _REPLACED, _FAR, _HALVING = 2.0, 0.4, 0.5, 0.25, 0.01, 40
_FIRST_GAP, _FADING = 300.0, 0.7  # tokens between edits, before any has come; and what each leaves of older counts
_WORD = re.compile(rb" ?\w{1,64}")


def substance(text: bytes) -> int:
    """Count the bytes that tell one place from another, which indentation hardly does."""
    return len(text.translate(None, b" \t")) or min(len(text), 1)


class Place(NamedTuple):
    """A guess at where in the prediction the reply has come to."""

    offset: int  # of the next byte
    prior: float
    run: int = 0  # the substance of the text that matches just before it
    foreseen: int = 0  # bytes, since it was found

    def odds(self, further: int = 0) -> float:
        """That the reply goes on from here, once `further` substance has matched too."""
        return self.prior * (1 + (self.run + further) / 4) ** 3


class Follower:
    """The likeliest places of one completion in its prediction."""

    def __init__(self, predicted: Predicted) -> None:
        self._predicted, self._text = predicted, predicted.text
        self.places = [Place(0, _AT_START)]
        self._anchors: list[int] = []  # where the reply has lately left the prediction, newest first
        self._tail = b""
        self._kept, self._edits = _FIRST_GAP, 1.0  # tokens that trusted places foresaw, and those that they did not
        self._unscanned = 0  # bytes of searching that the tokens since the last whole search have earned
        self._returns = self._after_return = False  # the reply's lines end in CRLF; its last byte is CR

    def tokens_from(self, place: Place, count: int) -> list[int]:
        return self._predicted.tokens_from(place.offset, count, self._returns, self._after_return)

    @property
    def surest(self) -> float:
        """The most odds for any token: an edit may come anywhere, about as often as they have lately come."""
        return self._kept / self._edits

    def push(self, written: bytes) -> None:
        """Move past the reply's next token."""
        if b"\r" in written or b"\n" in written:
            self._returns = b"\r" in written or self._after_return
        self._after_return = written.endswith(b"\r")
        if not (piece := plain(written)):
            return
        self._tail = (self._tail + piece)[-_TAIL:]
        best = self.places[0] if self.places else None
        places = [
            Place(offset + len(piece), prior, run + substance(piece), foreseen + len(piece))
            for offset, prior, run, foreseen in self.places
            if self._text.startswith(piece, offset)
        ]
        if best and best.odds() >= _TRUSTED:
            if self._text.startswith(piece, best.offset):
                self._kept += 1
            else:
                self._kept, self._edits = self._kept * _FADING + 1, self._edits * _FADING + 1
                self._anchors = [best.offset, *self._anchors[: _ANCHORS - 1]]
                if word := _WORD.match(self._text, best.offset):  # the token may have replaced it
                    places.append(Place(word.end(), _REPLACED))
        if not (places and places[0].foreseen >= _SETTLED and places[0].odds() >= _TRUSTED):
            places += self._search(piece)
        likeliest: dict[int, Place] = {}
        for place in sorted(places, key=lambda place: (-place.odds(), -place.foreseen)):
            likeliest.setdefault(place.offset, place)
        self.places = [*likeliest.values()][:_PLACES]

    def _search(self, piece: bytes) -> Iterator[Place]:
        text, tail = self._text, self._tail
        if piece.endswith(b"\n") and not self._anchors:  # a preamble, a fence or reasoning may end here
            fenced = tail[:-1].rpartition(b"\n")[2].lstrip().startswith(b"```")
            yield Place(0, _AT_START if fenced else _AT_A_LINE)
        keys = [piece.lstrip(b" ") or piece, *(tail[-size:] for size in _KEYS if len(piece) < size <= len(tail))]
        found = set[int]()
        for anchor in (*self._anchors, 0):
            for key in keys:
                after = text.find(key, max(anchor - len(key), 0), anchor + _NEAR)
                before = text.rfind(key, max(anchor - _NEAR, 0), max(anchor - 1, 0))
                if max(after, before) < 0:
                    break
                found.update(start + len(key) for start in (after, before) if start >= 0)
        self._unscanned += _SCANNED
        if _NEAR < len(text) <= self._unscanned:
            self._unscanned, anchor = 0, next(iter(self._anchors), 0)
            for key in keys[1:]:
                if (start := text.find(key, anchor)) < 0 and (start := text.rfind(key, 0, anchor + len(key))) < 0:
                    break
                found.add(start + len(key))
        yield from (Place(offset, self._prior(offset), self._run(offset)) for offset in sorted(found))

    def _run(self, offset: int) -> int:
        size = min(len(self._tail), offset)
        differences = int.from_bytes(self._tail[-size:]) ^ int.from_bytes(self._text[offset - size : offset])
        equal = ((differences & -differences).bit_length() - 1) // 8 if differences else size
        return substance(self._text[offset - equal : offset])

    def _prior(self, offset: int) -> float:
        """A reply mostly goes on soon after where it left off, and seldom goes back."""
        priors = [_FAR]
        for age, anchor in enumerate((*self._anchors, 0)):
            distance = offset - anchor if offset >= anchor else 2 * _HALVING + 4 * (anchor - offset)
            priors.append(_AT_ANCHOR / (1 + age) / (1 + distance / _HALVING))
        return max(priors)
