"""An index of recent tokens that finds earlier occurrences of an ending. Its size and work per token are bounded."""

from array import array
from collections.abc import Sequence

_ORDERS = (1, 2, 4)  # lengths of the endings that are hashed
_LOOKS = 8  # how many of the most recent occurrences are looked at, for each of those lengths
_FIRST_TOKENS = 2**10 - 1
END = -1  # between texts, and past the newest token


class Index:
    """A ring of tokens, in which each place links to the last one whose ending hashed alike, as in LZ77."""

    def __init__(self, tokens: int, growing: bool = False) -> None:
        """It keeps the last `tokens`. One that is `growing` takes the memory for them only as they come."""
        self._most = tokens
        self._clear(min(tokens, _FIRST_TOKENS) if growing else tokens)

    def _clear(self, tokens: int) -> None:
        size = 1 << max(tokens, 64).bit_length()
        self.count = self.oldest = 1  # places are numbered from 1, so that 0 links nowhere
        self._mask, self._slots = size - 1, 4 * size - 1
        self._tokens = array("q", [END]) * size
        self._heads, self._links = array("q", [0]) * (4 * size), array("q", [0]) * (len(_ORDERS) * size)
        self._recent = (END,) * _ORDERS[-1]

    def extend(self, tokens: Sequence[int]) -> None:
        if self._mask < self._most and self.count + len(tokens) > self._mask:
            tokens = [*self._tokens[1 : self.count], *tokens]
            self._clear(min(2 * len(tokens), self._most))
        heads, links, recent, slots = self._heads, self._links, self._recent, self._slots
        for token in tokens:
            # An ending is filed under the place of the token that follows it.
            place = self.count & self._mask
            for link, order in enumerate(_ORDERS, len(_ORDERS) * place):
                slot = hash(recent[-order:]) & slots
                links[link], heads[slot] = heads[slot], self.count
            self._tokens[place] = token
            recent = (*recent[1:], token)
            self.count += 1
        self._recent = recent
        self.oldest = max(self.oldest, self.count - self._mask)

    def at(self, place: int) -> int:
        return self._tokens[place & self._mask] if place < self.count else END

    def matches(self, ending: Sequence[int]) -> dict[int, int]:
        """Map the place of each token that followed a suffix of `ending` to the length of that suffix."""
        found: dict[int, int] = {}
        tokens, mask, backwards = self._tokens, self._mask, ending[::-1]
        for link, order in enumerate(_ORDERS):
            place = self._heads[hash(tuple(ending[-order:])) & self._slots]
            for _ in range(_LOOKS):
                if place <= self.oldest:
                    break
                if place not in found:
                    length = 0
                    for token in backwards[: place - self.oldest]:
                        if tokens[(place - length - 1) & mask] != token:
                            break
                        length += 1
                    if length:
                        found[place] = length
                place = self._links[len(_ORDERS) * (place & mask) + link]
        return found
