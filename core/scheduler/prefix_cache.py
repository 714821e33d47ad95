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
    keys: list[bytes] = field(default_factory=list)  # of a completion's pages; each covers all that came before it
    offered: Sequence[int] = ()  # pages so far: the target's, then each source's


class PrefixCache:
    def __init__(self, blocks: BlockTable, sources: Sequence[Drafter]) -> None:
        self._blocks, self._sources = blocks, sources
        # A head's row is made from the token that follows it, so a page then depends on one token more.
        self._ahead = int(any(source.has_taps for source in sources))
        self._chains: WeakKeyDictionary[Completion, _Chain] = WeakKeyDictionary()

    def _keys(self, completion: Completion, pages: int) -> list[bytes]:
        request, keys = completion.request, self._chains.setdefault(completion, _Chain()).keys
        for start in range(len(keys) * BLOCK, pages * BLOCK, BLOCK):
            end = start + BLOCK + self._ahead
            digest = hashlib.sha256(keys[-1] if keys else hashlib.sha256(repr(request.cache_salt).encode()).digest())
            digest.update(array("q", [max(min(request.embedded, end) - start, 0), *completion.tokens[start:end]]))
            if request.prompt_embeds is not None and start < request.embedded:
                digest.update(request.prompt_embeds[start:end].cpu().contiguous().view(torch.uint8).numpy().tobytes())
            keys.append(digest.digest())
        return keys[:pages]

    def find(self, completion: Completion) -> list[int]:
        """The pages that it can start from. Notes in it how many rows of them each drafter has filled."""
        request, pages = completion.request, list[int]()
        most = len(completion.tokens) - 1 - (completion.generated > 0)  # a resumed one still needs a prompt's pass
        scored = request.prompt_logprobs
        if scored is not None and completion.choice == 0 and len(scored) < request.prompt_length:
            most = len(scored) - 1
        # One that reads hidden states cannot make up what is missing, as the target would not run those rows.
        required = {source.label for source in self._sources if source.needs_states_of(completion)}
        for key in self._keys(completion, most // BLOCK):
            if (page := self._blocks.cached(key)) is None or not required <= self._blocks.marks(page):
                break
            pages.append(page)
        completion.cached = {}
        for label in (source.label for source in self._sources):
            unfilled = (index for index, page in enumerate(pages) if label not in self._blocks.marks(page))
            completion.cached[label] = next(unfilled, len(pages)) * BLOCK
        self._chains[completion].offered = [0] * (1 + len(self._sources))
        return pages

    def offer(self, completion: Completion) -> None:
        """Publish the pages that it has filled since the last call."""
        counts = [completion.computed // BLOCK, *(source.rows_kept(completion) // BLOCK for source in self._sources)]
        counts = [min(count, counts[0]) for count in counts]
        if counts == (before := self._chains[completion].offered) or completion.request.error:
            return
        keys, pages = self._keys(completion, counts[0]), self._blocks.owned(completion.slot)
        for source, start, end in zip([None, *self._sources], before, counts, strict=True):
            for index in range(start, end):
                self._blocks.publish(pages[index], keys[index], source.label if source else None)
        self._chains[completion].offered = counts
