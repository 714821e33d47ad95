"""The paged KV cache: one table of pages, shared by the target's storage and a proposer's."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch

from forerun.core.device.hardware import zeros
from forerun.core.device.transfer import copy_into, integers
from forerun.kernels.interface import BLOCK, AttentionMetadata, Kernels, KVLayer, KVShape, Pages, cdiv

_MEMORY_PAGE = 4096


def pages_for(entries: int) -> int:
    return cdiv(entries, BLOCK)


def _padded(shape: KVShape) -> int:
    return cdiv(shape.value_dim, 16) * 16


def bytes_per_token(shapes: Sequence[KVShape], kernels: Kernels) -> int:
    size = sum(shape.heads * (shape.key_dim + _padded(shape)) for shape in shapes) * kernels.kv_dtype.itemsize
    if not shapes or kernels.device.type != "cpu":
        return size
    # KV pages lie an odd number of memory pages apart, or one head's would all compete for the same few cache sets.
    return (cdiv(size * BLOCK, _MEMORY_PAGE) | 1) * _MEMORY_PAGE // BLOCK


@dataclass
class _Published:
    """A page in the prefix cache."""

    key: bytes
    marks: set[str] = field(default_factory=set)  # the proposers whose own KV is in the page too
    owners: int = 1


class BlockTable:
    """Allocates KV pages to request slots. Page 0 is never allocated: padding rows, in an extra slot, write there.

    A published page can have several owners. With none it counts as free, but can be found again until it is reused.
    """

    def __init__(self, pages: int, slots: int, max_entries: int, device: torch.device, keep: int | None = None) -> None:
        """Once `keep` pages have been touched, published ones are reused before any fresh memory is."""
        self.pages = pages
        self.max_entries = max_entries
        self.table = zeros((slots + 1, pages_for(max_entries)), torch.int64, device)
        self._owned: list[list[int]] = [[] for _ in range(slots)]
        self._returned: list[int] = []  # a heap, so that memory already touched is used again first
        self._ever_used = 0
        self._keep = pages if keep is None else min(keep, pages)
        self._by_key: dict[bytes, int] = {}
        self._published: dict[int, _Published] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # published pages with no owner, the longest unused first

    @property
    def free(self) -> int:
        return self.pages - self._ever_used + len(self._returned) + len(self._idle)

    def held(self, slot: int) -> int:
        """The entries that the slot's pages hold."""
        return len(self._owned[slot]) * BLOCK

    def room(self, slot: int) -> int:
        """The entries that the slot could hold by taking every free page."""
        return min(self.held(slot) + self.free * BLOCK, self.max_entries)

    def owned(self, slot: int) -> Sequence[int]:
        return self._owned[slot]

    def cached(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def marks(self, page: int) -> set[str]:
        return self._published[page].marks

    def publish(self, page: int, key: bytes, mark: str | None) -> None:
        """Put a page in the prefix cache. If two pages have one key, the one that more drafters have filled wins."""
        entry = self._published.setdefault(page, _Published(key))
        entry.marks.update([mark] if mark else ())
        if len(entry.marks) > len(self.marks(self._by_key.setdefault(key, page))):
            self._by_key[key] = page

    def unmark(self, mark: str) -> None:
        for entry in self._published.values():
            entry.marks.discard(mark)

    def fits(self, shared: Sequence[int], entries: int) -> bool:
        """Whether a new slot that begins with the `shared` pages could hold so many entries."""
        return pages_for(entries) - sum(page not in self._idle for page in shared) <= self.free

    def share(self, slot: int, pages: Sequence[int]) -> None:
        """Begin an empty slot with published pages."""
        for page in pages:
            self._published[page].owners += 1
            self._idle.pop(page, None)
        self._owned[slot] += pages
        if pages:
            copy_into(self.table[slot, : len(pages)], integers(pages))

    def reserve(self, slot: int, entries: int) -> None:
        owned = self._owned[slot]
        if (have := len(owned)) < pages_for(entries):
            owned += [self._take() for _ in range(have, pages_for(entries))]
            copy_into(self.table[slot, have : len(owned)], integers(owned[have:]))

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        if self._idle and self._ever_used >= self._keep:
            return self._withdraw(self._idle.popitem(last=False)[0])
        assert self._ever_used < self.pages, "the scheduler reserved more than there is room for"
        self._ever_used += 1
        return self._ever_used

    def release(self, slot: int) -> None:
        self.table[slot, : len(self._owned[slot])].zero_()
        while self._owned[slot]:  # the last first, as a page is of no use without those before it
            if (entry := self._published.get(page := self._owned[slot].pop())) is None:
                heapq.heappush(self._returned, page)
                continue
            entry.owners -= 1
            if not entry.owners and self._by_key.get(entry.key) == page:
                self._idle[page] = None
            elif not entry.owners:
                heapq.heappush(self._returned, self._withdraw(page))

    def _withdraw(self, page: int) -> int:
        if self._by_key.get(key := self._published.pop(page).key) == page:
            del self._by_key[key]
        return page


class PagedKV:
    """One model's keys and values. A page holds all layers, so the memory in use stays in one piece."""

    def __init__(self, shapes: Sequence[KVShape], blocks: BlockTable, kernels: Kernels) -> None:
        self.shapes = tuple(shapes)
        self.blocks = blocks
        self.recordings: dict[Hashable, Callable[[], None]] = {}  # a model's passes, kept here as they hold these pages
        numbers = bytes_per_token(shapes, kernels) * BLOCK // kernels.kv_dtype.itemsize
        data = zeros((blocks.pages + 1, numbers), kernels.kv_dtype, kernels.device)
        self.layers: list[KVLayer] = []
        starts, steps = [integers([])], [integers([])]
        used = 0
        for shape in shapes:
            parts = []
            key_shape, value_shape = (shape.heads, shape.key_dim, BLOCK), (shape.heads, BLOCK, _padded(shape))
            for size, entry_axis in ((key_shape, 2), (value_shape, 1)):
                places = torch.arange(used, used + math.prod(size), device="cpu").view(size)
                parts.append(data[:, used : used + places.numel()].unflatten(1, places.shape))
                starts.append(places.select(entry_axis, 0).flatten())
                steps.append(torch.full_like(starts[-1], places.stride(entry_axis)))
                used += places.numel()
            self.layers.append(KVLayer(*parts))
        self.pages = Pages(data, torch.cat(starts).to(data.device), torch.cat(steps).to(data.device), blocks.table)

    def rows_for(self, layer: int, rows: AttentionMetadata) -> AttentionMetadata:
        """Return `rows` with the block table that a layer's pages are listed in."""
        return rows
