"""The paged KV cache. The target and its proposers share one table of pages, and sliding windows have another."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import torch
from torch import Tensor

from forerun.core.attention.states import NO_ROOM, RecurrentStates, StateRoom, bytes_per_state, paged, recurrent
from forerun.core.device.hardware import Holding, zeros
from forerun.core.device.transfer import copy_into, integers
from forerun.kernels.interface import BLOCK, AttentionMetadata, Kernels, KVLayer, KVShape, Pages, cdiv

_MEMORY_PAGE = 4096
_LINGERING = 2  # pages kept behind a window, so that a later prompt may leave out a reply's last tokens
RESUMABLE = "resumable"  # the mark on a window's page that a later prompt is likely to start from


def pages_for(entries: int) -> int:
    return cdiv(entries, BLOCK)


def _padded(shape: KVShape) -> int:
    return cdiv(shape.value_dim, 16) * 16


def bytes_per_token(shapes: Sequence[KVShape], kernels: Kernels) -> int:
    size = sum(shape.heads * (shape.key_dim + _padded(shape)) for shape in paged(shapes)) * kernels.kv_dtype.itemsize
    if not shapes or kernels.device.type != "cpu":
        return size
    # KV pages lie an odd number of memory pages apart, or one head's would all compete for the same few cache sets.
    return (cdiv(size * BLOCK, _MEMORY_PAGE) | 1) * _MEMORY_PAGE // BLOCK


def widest_window(shapes: Sequence[KVShape], context: int) -> int | None:
    """The widest of the layers' windows that a request could outgrow."""
    return max((one.window for one in shapes if one.window and one.window < context), default=None)


def _by_window(shapes: Sequence[KVShape], window: int | None) -> tuple[list[KVShape], list[KVShape]]:
    """Divide layers into those that keep every page, and those that a `WindowTable` for `window` can serve."""
    return [one for one in shapes if not _slides(one, window)], [one for one in shapes if _slides(one, window)]


def _slides(shape: KVShape, window: int | None) -> bool:
    return bool(shape.window and window and shape.window <= window)


def count_cache(
    holding: Holding, shapes: Sequence[KVShape], room: StateRoom, kernels: Kernels, window: int | None = None
) -> None:
    """Add what one model's cache takes to a device's `holding`."""
    whole, windowed = _by_window(paged(shapes), window)
    holding.per_slot += bytes_per_state(shapes, room, kernels)
    holding.per_token += bytes_per_token(whole, kernels)
    holding.per_window_token += bytes_per_token(windowed, kernels)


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

    def key_of(self, page: int) -> bytes:
        return self._published[page].key

    def marks(self, page: int) -> set[str]:
        return self._published[page].marks

    def publish(self, page: int, key: bytes, mark: str | None) -> None:
        """Put a page in the prefix cache. If two pages have one key, the one that more drafters have filled wins."""
        self._published.setdefault(page, _Published(key)).marks.update([mark] if mark else ())
        self._contest(page)

    def _contest(self, page: int) -> bool:
        """Return whether the page's key leads to it. It displaces an idle copy, which would be reused sooner."""
        entry = self._published[page]
        rival = self._by_key.setdefault(entry.key, page)
        if len(entry.marks) + (rival in self._idle) > len(self.marks(rival)):
            self._by_key[entry.key] = page
            if rival in self._idle:
                del self._idle[rival]
                heapq.heappush(self._returned, self._withdraw(rival))
        return self._by_key[entry.key] == page

    def unmark(self, mark: str) -> None:
        for entry in self._published.values():
            entry.marks.discard(mark)

    def fits(self, shared: Sequence[int], entries: int) -> bool:
        """Whether a new slot that begins with the `shared` pages could hold so many entries."""
        return pages_for(entries) - sum(page not in self._idle for page in shared) <= self.free

    def share(self, slot: int, pages: Sequence[int]) -> None:
        """Begin an empty slot with published pages, after a 0 for each that it does not need."""
        for page in filter(None, pages):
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

    def set_aside(self, pages: int) -> int:
        """Have up to so many pages be taken before any that is in the prefix cache, and return how many will be."""
        fresh = min(max(pages - len(self._returned), 0), self.pages - self._ever_used)
        self._returned += range(self._ever_used + 1, self._ever_used + 1 + fresh)  # the highest yet, so still a heap
        self._ever_used += fresh
        return min(len(self._returned), pages)

    def adopt(self, keys: Sequence[bytes]) -> list[tuple[int, int]]:
        """Cache a prefix that was computed elsewhere, if it fits. Return the index and page of each part to fill."""
        held = list(map(self._by_key.__getitem__, takewhile(self._by_key.__contains__, keys)))
        if [] not in self._owned or not self.fits(held, len(keys) * BLOCK):
            return []
        self.share(slot := self._owned.index([]), held)
        self.reserve(slot, len(keys) * BLOCK)
        fresh = list(enumerate(self._owned[slot]))[len(held) :]
        for index, page in fresh:
            self.publish(page, keys[index], None)
        self.release(slot)
        return fresh

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        if self._idle and self._reuses_idle():
            return self._withdraw(self._idle.popitem(last=False)[0])
        assert self._ever_used < self.pages, "the scheduler reserved more than there is room for"
        self._ever_used += 1
        return self._ever_used

    def _reuses_idle(self) -> bool:
        return self._ever_used >= self._keep

    def release(self, slot: int) -> None:
        owned, self._owned[slot] = self._owned[slot], []
        self.table[slot, : len(owned)].zero_()
        for page in filter(None, reversed(owned)):  # the last first, as a page is of no use without those before it
            self._let_go(page)

    def _let_go(self, page: int) -> None:
        if (entry := self._published.get(page)) is None:
            heapq.heappush(self._returned, page)
            return
        entry.owners -= 1
        if not entry.owners and self._contest(page):
            self._idle[page] = None
        elif not entry.owners:
            heapq.heappush(self._returned, self._withdraw(page))

    def _withdraw(self, page: int) -> int:
        if self._by_key.get(key := self._published.pop(page).key) == page:
            del self._by_key[key]
        return page


class WindowTable(BlockTable):
    """The pages of the layers with a sliding window. A slot gives up those that it has passed, and lists 0 for them.

    Passed pages stay in the prefix cache, but are the first to be reused unless they are marked `RESUMABLE`.
    """

    def __init__(
        self, window: int, pages: int, slots: int, max_entries: int, device: torch.device, keep: int | None = None
    ) -> None:
        super().__init__(pages, slots, max_entries, device, keep)
        self.window = window
        self._passed = [0] * slots

    @staticmethod
    def most_held(window: int, ahead: int) -> int:
        """The most pages that a slot holds while it writes so many entries past its computed ones."""
        return pages_for(window + ahead) + 1 + _LINGERING

    def first_needed(self, computed: int) -> int:
        """The first page that a slot still reads. A head may also look at what the last computed row saw."""
        return max(computed - self.window - 1, 0) // BLOCK

    def share(self, slot: int, pages: Sequence[int]) -> None:
        super().share(slot, pages)
        self._passed[slot] = self.first_needed(len(pages) * BLOCK)
        self._mark_held(slot)

    def slide(self, slot: int, computed: int) -> None:
        owned, start, end = self._owned[slot], self._passed[slot], self.first_needed(computed) - _LINGERING
        if start < end:
            for page in owned[start:end]:
                self._let_go(page)
                if page in self._idle and not self.marks(page):
                    self._idle.move_to_end(page, last=False)
            owned[start:end], self._passed[slot] = [0] * (end - start), end
            self.table[slot, start:end].zero_()

    def release(self, slot: int) -> None:
        self._mark_held(slot)
        super().release(slot)

    def _mark_held(self, slot: int) -> None:
        for page in self._owned[slot][self._passed[slot] :]:
            if page in self._published:
                self.marks(page).add(RESUMABLE)

    def _reuses_idle(self) -> bool:
        """Fresh memory is spared by reusing marked pages only once those alone are more than are to be kept."""
        expendable = len(self._idle) > self._keep or not self.marks(next(iter(self._idle)))
        return self._ever_used == self.pages or (expendable and super()._reuses_idle())


def _allocate(shapes: Sequence[KVShape], blocks: BlockTable, kernels: Kernels) -> tuple[Pages, list[KVLayer]]:
    """A page holds all of these layers, so the memory in use stays in one piece."""
    numbers = bytes_per_token(shapes, kernels) * BLOCK // kernels.kv_dtype.itemsize
    data = zeros((blocks.pages + 1, numbers), kernels.kv_dtype, kernels.device)
    layers = []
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
        layers.append(KVLayer(*parts))
    return Pages(data, torch.cat(starts).to(data.device), torch.cat(steps).to(data.device), blocks.table), layers


class PagedKV:
    """One model's keys and values. Given `windows`, the layers that it can serve keep theirs in its pages."""

    def __init__(
        self,
        shapes: Sequence[KVShape],
        blocks: BlockTable,
        kernels: Kernels,
        windows: WindowTable | None = None,
        room: StateRoom = NO_ROOM,
    ) -> None:
        self.shapes, self.room = tuple(shapes), room
        stateful, shapes = recurrent(shapes), paged(shapes)
        self.states = RecurrentStates(stateful, len(blocks.table) - 1, room, kernels) if stateful else None
        self.blocks, self.windows, self._kernels = blocks, windows, kernels
        self.recordings: dict[Hashable, Callable[[], None]] = {}  # a model's passes, kept here as they hold these pages
        window = windows.window if windows else None
        self._sliding = [_slides(shape, window) for shape in shapes]
        whole, windowed = _by_window(shapes, window)
        self.pages, layers = _allocate(whole, blocks, kernels)
        self.window_pages: Pages | None = None
        sliding_layers: list[KVLayer] = []
        if windows:
            self.window_pages, sliding_layers = _allocate(windowed, windows, kernels)
        self.layers = [(sliding_layers if slides else layers).pop(0) for slides in self._sliding]

    def rows_for(self, layer: int, rows: AttentionMetadata) -> AttentionMetadata:
        """Return `rows` with the block table that a layer's pages are listed in."""
        return replace(rows, block_table=self.windows.table) if self.windows and self._sliding[layer] else rows

    def copy_accepted(self, segments: Tensor, path: Tensor, lengths: Tensor) -> None:
        """`Kernels.copy_accepted_kv`, in every layer."""
        for pages in (self.pages, self.window_pages):
            if pages and len(pages.starts):
                self._kernels.copy_accepted_kv(pages, segments, path, lengths)
        if self.states:
            self._kernels.copy_accepted_inputs(self.states.ring, segments, path, lengths)
