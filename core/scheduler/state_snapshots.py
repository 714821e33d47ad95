"""Copies of recurrent state at a few page boundaries, from which a cached prefix can be resumed."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

PER_COMPLETION = 4  # what a turn of a chat leaves: one in its prompt and two in its reply, and perhaps a shared prefix
_IN_A_REPLY = 2


@dataclass
class _Taken:
    """The snapshots that one running completion has made or started from."""

    keys: list[bytes] = field(default_factory=list)  # in the pool, for as long as they last
    reply: list[tuple[int, bytes, int]] = field(default_factory=list)  # its own, oldest first: boundary, key and spare


class StateSnapshots:
    """A bounded pool of snapshots, each under the key of the page that it follows. The longest unused goes first.

    A reply's snapshots overwrite one another as it grows, and join the pool when it ends. Together they take at most
    half of the spares, so that many long replies cannot flush the prompts' snapshots.
    """

    def __init__(self, copy: Callable[[int, int], None], spares: range, keep: int | None = None) -> None:
        """`copy` takes a state from one place to another, where a place is a slot or one of the `spares`.

        Fresh memory is taken only for `keep` snapshots, and for those of the running completions.
        """
        self.spares = spares
        self._copy, self._keep = copy, len(spares) if keep is None else keep
        self._pool: OrderedDict[bytes, int] = OrderedDict()
        self._returned: list[int] = []
        self._ever_used = self._in_replies = 0
        self._running: dict[int, _Taken] = {}  # by slot

    def __contains__(self, key: bytes) -> bool:
        return key in self._pool

    def begin(self, slot: int, key: bytes | None) -> None:
        """Start a slot, from the snapshot under any `key`."""
        self._running[slot] = _Taken()
        if key is not None:
            self._copy(self._pool[key], slot)
            self._use(slot, key)

    def save(self, slot: int, key: bytes) -> None:
        if key not in self._pool:
            self._pool[key] = spare = self._take()
            self._copy(slot, spare)
        self._use(slot, key)

    def save_reply(self, slot: int, boundary: int, key: bytes, usable: Callable[[int], bool]) -> None:
        """Save a reply's latest state. One earlier state stays too: the latest whose boundary is `usable` already."""
        reply = self._running[slot].reply
        if len(reply) < _IN_A_REPLY and self._in_replies < len(self.spares) // 2:
            spare = self._take()
            self._in_replies += 1
        elif reply:
            _, _, spare = reply.pop(0 if usable(reply[-1][0]) else -1)
        else:
            return
        self._copy(slot, spare)
        reply.append((boundary, key, spare))

    def release(self, slot: int) -> None:
        taken = self._running.pop(slot)
        self._in_replies -= len(taken.reply)
        for _, key, spare in taken.reply:
            if self._pool.setdefault(key, spare) != spare:
                self._returned.append(spare)
        # The earliest are put last, as they serve the most prompts, and their pages last the longest too.
        for key in reversed([*taken.keys, *(key for _, key, _ in taken.reply)]):
            if key in self._pool:
                self._pool.move_to_end(key)

    def _use(self, slot: int, key: bytes) -> None:
        self._pool.move_to_end(key)
        self._running[slot].keys.append(key)

    def _take(self) -> int:
        if self._returned:
            return self._returned.pop()
        if self._pool and self._ever_used >= min(self._keep + PER_COMPLETION * len(self._running), len(self.spares)):
            return self._pool.popitem(last=False)[1]
        self._ever_used += 1
        return self.spares[self._ever_used - 1]
