"""What the target has predicted after each run of one to three tokens."""

from operator import itemgetter
from typing import TypeAlias

import forerun

ORDERS = (1, 2, 3)
_KEPT = 8  # tokens in an entry
_REMEMBERED = 30  # predictions that an entry is the mean of; older ones fade

Context: TypeAlias = tuple[int, ...]
Entry: TypeAlias = tuple[int, forerun.Likeliest]  # how many predictions, and their mean

by_chance = itemgetter(1)


class Table:
    """A map from contexts to predictions, of at most `capacity` entries. An entry idle for a generation is dropped."""

    def __init__(self, capacity: int) -> None:
        self._half = capacity // 2
        self._young: dict[Context, Entry] = {}
        self._old: dict[Context, Entry] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def get(self, key: Context) -> Entry | None:
        return self._young.get(key) or self._old.get(key)

    def learn(self, context: Context, prediction: forerun.Likeliest) -> None:
        first = (1, prediction)  # most contexts never recur, and share this
        for order in ORDERS[: len(context)]:
            key = context[-order:]
            if (entry := self._young.get(key) or self._old.pop(key, None)) is None:
                self._young[key] = first
            else:
                count = min(entry[0] + 1, _REMEMBERED)
                fading = 1 - 1 / count
                mean = {token: chance * fading for token, chance in entry[1]}
                for token, chance in prediction:
                    mean[token] = mean.get(token, 0) + chance / count
                self._young[key] = count, tuple(sorted(mean.items(), key=by_chance, reverse=True)[:_KEPT])
            if len(self._young) >= self._half:
                self._young, self._old = {}, self._young
