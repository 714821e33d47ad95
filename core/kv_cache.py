"""The paged KV cache: one table of pages, shared by the target's storage and a proposer's."""

import heapq
from collections.abc import Callable, Hashable, Sequence

import torch

from forerun.core.hardware import zeros
from forerun.core.transfer import copy_into, integers
from forerun.kernels.interface import BLOCK, Kernels, KVLayer, KVShape, Pages

_MEMORY_PAGE = 4096


def pages_for(entries: int) -> int:
    return -(-entries // BLOCK)


def _padded(shape: KVShape) -> int:
    return -(-shape.value_dim // 16) * 16


def bytes_per_token(shapes: Sequence[KVShape], kernels: Kernels) -> int:
    size = sum(shape.heads * (shape.key_dim + _padded(shape)) for shape in shapes) * kernels.dtype.itemsize
    if not shapes or kernels.device.type != "cpu":
        return size
    # An odd number of memory pages apart, or one head's pages would all compete for the same few cache sets.
    return (-(-size * BLOCK // _MEMORY_PAGE) | 1) * _MEMORY_PAGE // BLOCK


class BlockTable:
    """Which pages each slot owns. Page 0 is no one's: padding, which has a last slot of its own, writes there."""

    def __init__(self, pages: int, slots: int, max_entries: int, device: torch.device) -> None:
        self.pages = pages
        self.max_entries = max_entries
        self.table = zeros((slots + 1, pages_for(max_entries)), torch.int64, device)
        self._owned: list[list[int]] = [[] for _ in range(slots)]
        self._returned: list[int] = []  # a heap, so that memory already touched is used again first
        self._ever_used = 0

    @property
    def free(self) -> int:
        return self.pages - self._ever_used + len(self._returned)

    def held(self, slot: int) -> int:
        """The entries that the slot's pages hold."""
        return len(self._owned[slot]) * BLOCK

    def room(self, slot: int) -> int:
        """The entries that the slot could hold by taking every free page."""
        return min(self.held(slot) + self.free * BLOCK, self.max_entries)

    def reserve(self, slot: int, entries: int) -> None:
        owned = self._owned[slot]
        if (have := len(owned)) < pages_for(entries):
            owned += [self._take() for _ in range(have, pages_for(entries))]
            copy_into(self.table[slot, have : len(owned)], integers(owned[have:]))

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        assert self._ever_used < self.pages, "the scheduler reserved more than there is room for"
        self._ever_used += 1
        return self._ever_used

    def release(self, slot: int) -> None:
        self.table[slot, : len(self._owned[slot])].zero_()
        while self._owned[slot]:
            heapq.heappush(self._returned, self._owned[slot].pop())


class PagedKV:
    """One model's keys and values. A page holds all layers, so the memory in use stays in one piece."""

    def __init__(self, shapes: Sequence[KVShape], blocks: BlockTable, kernels: Kernels) -> None:
        self.shapes = tuple(shapes)
        self.blocks = blocks
        self.recordings: dict[Hashable, Callable[[], None]] = {}  # a model's passes, kept here as they hold these pages
        numbers = bytes_per_token(shapes, kernels) * BLOCK // kernels.dtype.itemsize
        data = zeros((blocks.pages + 1, numbers), kernels.dtype, kernels.device)
        self.layers: list[KVLayer] = []
        starts, steps, used = [integers([])], [integers([])], 0
        for shape in shapes:
            parts = []
            for size, entry_axis in (((shape.key_dim, BLOCK), 2), ((BLOCK, _padded(shape)), 1)):
                places = torch.arange(used, used + shape.heads * size[0] * size[1], device="cpu").view(
                    shape.heads, *size
                )
                parts.append(data[:, used : used + places.numel()].unflatten(1, places.shape))
                starts.append(places.select(entry_axis, 0).flatten())
                steps.append(torch.full_like(starts[-1], places.stride(entry_axis)))
                used += places.numel()
            self.layers.append(KVLayer(*parts))
        self.pages = Pages(data, torch.cat(starts).to(data.device), torch.cat(steps).to(data.device), blocks.table)
