"""Chooses the examples that a head is measured on, while a store is read."""

import heapq
from collections import Counter
from collections.abc import Iterator

from forerun.training.train.examples import Example

HELD_SHARE, _HELD_TOKENS = 1 / 16, 8192  # whichever is less is held out


class HeldOut:
    """The examples with the lowest `prompt_hash`, up to a share of all and a number of tokens."""

    def __init__(self, cut: float) -> None:
        # No example below it is trained on. It only falls as a store grows, so nothing trained on is later held out.
        self.cut = cut
        self._examples: dict[float, list[Example]] = {}  # by hash, as are their supervised tokens
        self._tokens = Counter[float]()
        self._total = 0
        self._highest: list[float] = []  # a heap of the hashes, negated

    def offer(self, example: Example) -> None:
        key = example.prompt_hash
        # One prompt is always held, and may have any number of replies.
        if key >= self.cut or self._tokens[key] > _HELD_TOKENS:
            return
        if key not in self._examples:
            heapq.heappush(self._highest, -key)
        self._examples.setdefault(key, []).append(example)
        self._tokens[key] += len(example.final)
        self._total += len(example.final)
        while len(self._highest) > 1 and (-self._highest[0] >= HELD_SHARE or self._total > _HELD_TOKENS):
            self.cut = -heapq.heappop(self._highest)
            self._total -= self._tokens.pop(self.cut)
            del self._examples[self.cut]

    def __iter__(self) -> Iterator[Example]:
        return (one.loaded() for key in sorted(self._examples) if key < self.cut for one in self._examples[key])
