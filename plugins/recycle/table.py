"""What the target has predicted after each run of one to three tokens, and after any token that was new."""

from collections.abc import Iterable
from operator import itemgetter
from typing import TypeAlias

import forerun

ORDERS = (1, 2, 3)
_KEPT = 8  # tokens in an entry
_REMEMBERED = 30  # predictions that an entry is the mean of; older ones fade
_REMEMBERED_OF_NEW = 200

Context: TypeAlias = tuple[int, ...]
Entry: TypeAlias = tuple[int, forerun.Likeliest]  # how many predictions, and their mean

NEW: Context = ()  # what followed the tokens that had no entry is the best guess for the next such token

by_chance = itemgetter(1)


class Table:
    """A map from contexts to predictions, of at most `capacity` entries. An entry idle for a generation is dropped."""

    def __init__(self, capacity: int, entries: Iterable[tuple[Context, Entry]] = ()) -> None:
        self._half = capacity // 2
        self._young = dict(entries)
        self._old: dict[Context, Entry] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def get(self, key: Context) -> Entry | None:
        return self._young.get(key) or self._old.get(key)

    def learn(self, context: Context, prediction: forerun.Likeliest) -> None:
        first = (1, prediction)  # most contexts never recur, and share this
        keys = [context[-order:] for order in ORDERS[: len(context)]]
        if self.get(context[-1:]) is None:
            keys.append(NEW)
        for key in keys:
            if (entry := self._young.get(key) or self._old.pop(key, None)) is None:
                self._young[key] = first
            else:
                count = min(entry[0] + 1, _REMEMBERED if key else _REMEMBERED_OF_NEW)
                fading = 1 - 1 / count
                mean = {token: chance * fading for token, chance in entry[1]}
                for token, chance in prediction:
                    mean[token] = mean.get(token, 0) + chance / count
                self._young[key] = count, tuple(sorted(mean.items(), key=by_chance, reverse=True)[:_KEPT])
            if len(self._young) >= self._half:
                self._young, self._old = {}, self._young
