"""Gives a completion its pages in each block table, and takes them back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forerun.core.attention.kv_cache import BlockTable, WindowTable, pages_for
from forerun.core.scheduler.prefix_cache import MISS, Hit, PrefixCache
from forerun.core.scheduler.request import Completion


@dataclass(eq=False)
class CacheManager:
    """The scheduler's view of the KV cache: its block tables as if they were one, and the prefix cache."""

    blocks: BlockTable
    windows: WindowTable | None
    prefix_cache: PrefixCache | None

    def __post_init__(self) -> None:
        self._tables = [table for table in (self.blocks, self.windows) if table]

    def room(self, slot: int) -> int:
        """The entries that a slot could reach by taking every free page."""
        return min(table.room(slot) for table in self._tables)

    def reach(self, completion: Completion) -> int:
        """The furthest position that a completion's next prompt chunk may end at."""
        room = self.room(completion.slot)
        return min(room, (self.prefix_cache and self.prefix_cache.pause(completion)) or room)

    def reserve(self, slot: int, entries: int) -> None:
        for table in self._tables:
            table.reserve(slot, entries)

    def can_reserve(self, entries: Mapping[int, int]) -> bool:
        """Whether there are free pages for all of these slots to reach so many entries."""
        return all(
            sum(max(pages_for(count) - len(table.owned(slot)), 0) for slot, count in entries.items()) <= table.free
            for table in self._tables
        )

    def find(self, completion: Completion) -> Hit:
        return self.prefix_cache.find(completion) if self.prefix_cache else MISS

    def _start(self, completion: Completion, hit: Hit) -> list[tuple[BlockTable, Sequence[int], int]]:
        """Return each table, with the pages that the completion would share and the entries that it would reserve."""
        length = len(completion.tokens)
        if not self.windows:
            return [(self.blocks, hit.pages, length)]
        first_window = min(length, max(hit.length, self.windows.window) + 1)
        return [(self.blocks, hit.pages, length), (self.windows, hit.window_pages, first_window)]

    def fits(self, completion: Completion, hit: Hit) -> bool:
        return all(table.fits(shared, entries) for table, shared, entries in self._start(completion, hit))

    def begin(self, completion: Completion, hit: Hit) -> None:
        """Fill the empty slot that a completion has just been given."""
        completion.computed = hit.length
        for table, shared, entries in self._start(completion, hit):
            table.share(completion.slot, shared)
            table.reserve(completion.slot, entries)
        if self.prefix_cache:
            self.prefix_cache.begin(completion, hit)

    def advance(self, completion: Completion, chunk_end: int) -> None:
        """After a step, publish the pages that it has filled, and free those that the window has passed."""
        if self.prefix_cache:
            self.prefix_cache.offer(completion, chunk_end)
        if self.windows:
            self.windows.slide(completion.slot, completion.computed)

    def release(self, completion: Completion) -> None:
        for table in self._tables:
            table.release(completion.slot)
        if self.prefix_cache:
            self.prefix_cache.release(completion)
