"""Prefix caching: a full page of committed tokens serves any later request that begins the same way.

A page holds the target's keys and values, and room for each drafter's. Those are written later, or never, so each page
is marked with the drafters that have filled it.
"""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary

import torch

from forerun.core.attention.kv_cache import BlockTable
from forerun.core.scheduler.request import Completion
from forerun.kernels.interface import BLOCK


class Drafter(Protocol):
    """What the prefix cache needs to know of a running proposer."""

    label: str
    has_taps: bool

    def needs_states_of(self, completion: Completion) -> bool: ...
    def rows_kept(self, completion: Completion) -> int: ...


@dataclass
class _Chain:
    """The keys of one completion's pages, and how many of them it has published."""

    keys: list[bytes] = field(default_factory=list)  # each is a hash of its page and of all before it
    offered: Sequence[int] = ()  # for the target, then for each drafter


class PrefixCache:
    """Publishes full pages under a hash of their tokens, and finds them again for later requests."""

    def __init__(self, blocks: BlockTable, drafters: Sequence[Drafter]) -> None:
        self._blocks, self._drafters = blocks, drafters
        # A head's row is made from the token that follows it, so a page then depends on one token more.
        self._ahead = int(any(drafter.has_taps for drafter in drafters))
        self._chains: WeakKeyDictionary[Completion, _Chain] = WeakKeyDictionary()

    def _keys(self, completion: Completion, pages: int) -> list[bytes]:
        request = completion.request
        keys = self._chains.setdefault(completion, _Chain()).keys
        for start in range(len(keys) * BLOCK, pages * BLOCK, BLOCK):
            end = start + BLOCK + self._ahead
            digest = hashlib.sha256(keys[-1] if keys else hashlib.sha256(repr(request.cache_salt).encode()).digest())
            digest.update(array("q", [max(min(request.embedded, end) - start, 0), *completion.tokens[start:end]]))
            if request.prompt_embeds is not None and start < request.embedded:
                digest.update(request.prompt_embeds[start:end].cpu().contiguous().view(torch.uint8).numpy().tobytes())
            keys.append(digest.digest())
        return keys[:pages]

    def find(self, completion: Completion) -> list[int]:
        """Return the pages that a completion can start from, and note in it how many rows each drafter has filled."""
        pages: list[int] = []
        most = len(completion.tokens) - 1 - (completion.generated > 0)  # a resumed one still needs a prompt's pass
        scored = completion.request.prompt_logprobs
        if scored is not None and completion.choice == 0 and len(scored) < completion.request.prompt_length:
            most = len(scored) - 1
        # A drafter that reads hidden states cannot fill a page later, as the target would not run those rows.
        required = {drafter.label for drafter in self._drafters if drafter.needs_states_of(completion)}
        for key in self._keys(completion, most // BLOCK):
            if (page := self._blocks.cached(key)) is None or not required <= self._blocks.marks(page):
                break
            pages.append(page)
        completion.cached = {}
        for label in (drafter.label for drafter in self._drafters):
            unfilled = (index for index, page in enumerate(pages) if label not in self._blocks.marks(page))
            completion.cached[label] = next(unfilled, len(pages)) * BLOCK
        self._chains[completion].offered = [0] * (1 + len(self._drafters))
        return pages

    def offer(self, completion: Completion) -> None:
        """Publish the pages that a completion has filled since the last call."""
        counts = [completion.computed // BLOCK, *(drafter.rows_kept(completion) // BLOCK for drafter in self._drafters)]
        counts = [min(count, counts[0]) for count in counts]
        if counts == (before := self._chains[completion].offered) or completion.request.error:
            return
        keys, pages = self._keys(completion, counts[0]), self._blocks.owned(completion.slot)
        for drafter, start, end in zip([None, *self._drafters], before, counts, strict=True):
            for index in range(start, end):
                self._blocks.publish(pages[index], keys[index], drafter.label if drafter else None)
        self._chains[completion].offered = counts
