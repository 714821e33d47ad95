"""Prefix caching: a full page of committed tokens serves any later request that begins the same way.

A page holds the target's keys and values, and room for each drafter's. Those are written later, or never, so each page
is marked with the drafters that have filled it.

Sliding windows and recurrent state can be resumed only at some *boundaries*, which are counted in pages: those whose
last window is still there, or that have a snapshot. A completion's *stops* are the boundaries that it makes resumable.
"""

import hashlib
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch

from forerun.core.attention.kv_cache import RESUMABLE, BlockTable, WindowTable
from forerun.core.scheduler.request import Completion, Request
from forerun.core.scheduler.state_snapshots import StateSnapshots
from forerun.kernels.interface import BLOCK

_REWRITTEN = 16  # so many of a prompt's last tokens may differ in the next turn, as chat templates rewrite them
_NEAR = 2  # pages; so few are cheaper to read again than to stop for


class Hit(NamedTuple):
    """What a completion can start from."""

    pages: Sequence[int] = ()
    window_pages: Sequence[int] = ()  # as many, with 0 for those that the window has passed
    matched: int = 0  # pages that were found, of which the last may not be resumable

    @property
    def length(self) -> int:
        return len(self.pages) * BLOCK


MISS = Hit()


class Drafter(Protocol):
    """What the prefix cache needs to know of a running proposer."""

    label: str
    has_taps: bool

    def needs_states_of(self, completion: Completion) -> bool: ...
    def rows_kept(self, completion: Completion) -> int: ...


@dataclass
class _Chain:
    """The keys of the pages that one completion has written, and how many of all its pages it has published."""

    keys: list[bytes] = field(default_factory=list)  # they follow its prompt's
    offered: Sequence[int] = ()  # for the target, then for each drafter
    stops: Sequence[int] = ()  # in order


class PrefixCache:
    """Publishes full pages under a hash of their tokens, and finds them again for later requests."""

    def __init__(
        self,
        blocks: BlockTable,
        windows: WindowTable | None,
        snapshots: StateSnapshots | None,  # for a model with recurrent state
        drafters: Sequence[Drafter],
        across_requests: bool,
    ) -> None:
        """Without `across_requests`, only the completions of one request share pages."""
        self._blocks, self._drafters, self.across_requests = blocks, drafters, across_requests
        self._windows, self.snapshots = windows, snapshots
        # A head's row is made from the token that follows it, so a page then depends on one token more.
        self._ahead = int(any(drafter.has_taps for drafter in drafters))
        self._prompt_keys: WeakKeyDictionary[Request, list[bytes]] = WeakKeyDictionary()  # after a hash of the salt
        self._chains: WeakKeyDictionary[Completion, _Chain] = WeakKeyDictionary()

    def _serves(self, completion: Completion) -> bool:
        return self.across_requests or completion.request.params.n > 1

    def _key(self, completion: Completion, page: int) -> bytes:
        """Return a hash of one of a completion's pages, and of all before it."""
        request = completion.request
        if (prompt := self._prompt_keys.get(request)) is None:
            salt = repr(request.cache_salt).encode() if self.across_requests else secrets.token_bytes()
            prompt = self._prompt_keys[request] = [hashlib.sha256(salt).digest()]
        in_prompt = (request.prompt_length - self._ahead) // BLOCK
        while len(prompt) <= min(page + 1, in_prompt):
            prompt.append(self._hash(completion, len(prompt) - 1, prompt[-1]))
        if page < in_prompt:
            return prompt[page + 1]
        own = self._chains[completion].keys
        while in_prompt + len(own) <= page:
            own.append(self._hash(completion, in_prompt + len(own), (own or prompt)[-1]))
        return own[page - in_prompt]

    def _hash(self, completion: Completion, page: int, previous: bytes) -> bytes:
        request = completion.request
        start, end = page * BLOCK, (page + 1) * BLOCK + self._ahead
        digest = hashlib.sha256(previous)
        digest.update(array("q", [max(min(request.embedded, end) - start, 0), *completion.tokens[start:end]]))
        if request.prompt_embeds is not None and start < request.embedded:
            digest.update(request.prompt_embeds[start:end].cpu().contiguous().view(torch.uint8).numpy().tobytes())
        return digest.digest()

    def _usable(self, completion: Completion) -> int:
        """Count the pages that a completion could start from. It must run at least one row of its prefill."""
        if not self._serves(completion):
            return 0
        rows = len(completion.request.prompt_logprobs or ()) if completion.scores_prompt else completion.prefill_end
        return (rows - 1) // BLOCK

    def _required(self, completion: Completion) -> set[str]:
        """A drafter that reads hidden states cannot fill a page later, as the target would not run those rows."""
        return {drafter.label for drafter in self._drafters if drafter.needs_states_of(completion)}

    def find(self, completion: Completion) -> Hit:
        self._chains.setdefault(completion, _Chain())
        pages: list[int] = []
        required = self._required(completion)
        for index in range(self._usable(completion)):
            page = self._blocks.cached(self._key(completion, index))
            if page is None or not required <= self._blocks.marks(page):
                break
            pages.append(page)
        boundary = len(pages)
        while boundary and (lacking := self._lacks(completion, boundary)) is not None:
            boundary = lacking
        return Hit(pages[:boundary], self._last_window(completion, boundary), len(pages))

    def _lacks(self, completion: Completion, boundary: int) -> int | None:
        """Unless a boundary can be resumed, return the last page that lacks something for it."""
        if self.snapshots and self._key(completion, boundary - 1) not in self.snapshots:
            return boundary - 1
        if not (windows := self._windows):
            return None
        needed = reversed(range(windows.first_needed(boundary * BLOCK), boundary))
        return next((page for page in needed if not windows.cached(self._key(completion, page))), None)

    def _last_window(self, completion: Completion, boundary: int) -> list[int]:
        if not (windows := self._windows):
            return []
        first = windows.first_needed(boundary * BLOCK)
        return [0] * first + [windows.cached(self._key(completion, page)) or 0 for page in range(first, boundary)]

    def begin(self, completion: Completion, hit: Hit) -> None:
        """Start a completion from a hit: note how many rows each drafter has filled, and choose its stops."""
        chain, start = self._chains[completion], len(hit.pages)
        chain.offered = [0] * (1 + len(self._drafters))
        chain.stops = sorted(stop for stop in self._stops(completion, hit) if stop > start)
        completion.cached = {}
        for label in (drafter.label for drafter in self._drafters):
            unfilled = (index for index, page in enumerate(hit.pages) if label not in self._blocks.marks(page))
            completion.cached[label] = next(unfilled, start) * BLOCK
        if self.snapshots:
            self.snapshots.begin(completion.slot, self._key(completion, start - 1) if start else None)

    def _stops(self, completion: Completion, hit: Hit) -> set[int]:
        request, stops = completion.request, set[int]()
        if request.params.n > 1:  # for the other choices
            stops.add((request.prompt_length - 1) // BLOCK)
        if self.across_requests:  # for the next turn
            stops.add((request.prompt_length - _REWRITTEN - self._ahead) // BLOCK)
            if hit.matched > len(hit.pages) + _NEAR:  # two prompts part here, and more are likely to
                stops.add(hit.matched)
        return stops

    def writer(self, completion: Completion, hit: Hit, running: Sequence[Completion]) -> Completion | None:
        """Return a running completion that is about to publish what would lengthen the hit."""
        for other in running if hit.matched > len(hit.pages) else ():
            for stop in self._chains[other].stops:
                on_the_way = max(len(hit.pages), other.computed // BLOCK) < stop <= hit.matched
                if on_the_way and self._key(other, stop - 1) == self._key(completion, stop - 1):
                    return other
        if (page := hit.matched) >= self._usable(completion):
            return None
        key, required = self._key(completion, page), self._required(completion)
        for other in running:
            # A head fills its part of a prompt's pages one step after the target.
            soon = other.computed // BLOCK <= page or (bool(required) and other.generated <= 1)
            in_prompt = page < (other.request.prompt_length - self._ahead) // BLOCK
            if soon and in_prompt and self._key(other, page) == key and required <= self._required(other):
                return other
        return None

    def pause(self, completion: Completion) -> int | None:
        """Return any position at which a prompt's next chunk must end, so that its state can be saved there."""
        stops = self._chains[completion].stops if self.snapshots else ()
        return next((stop * BLOCK for stop in stops if stop * BLOCK > completion.computed), None)

    def offer(self, completion: Completion, chunk_end: int) -> None:
        """Publish what a completion has filled since the last call. A draft may have taken it past `chunk_end`."""
        if not self._serves(completion) or completion.request.error:
            return
        counts = [completion.computed // BLOCK, *(drafter.rows_kept(completion) // BLOCK for drafter in self._drafters)]
        counts = [min(count, counts[0]) for count in counts]
        chain, pages = self._chains[completion], self._blocks.owned(completion.slot)
        for drafter, start, end in zip([None, *self._drafters], chain.offered, counts, strict=True):
            for index in range(start, end):
                self._blocks.publish(pages[index], self._key(completion, index), drafter.label if drafter else None)
        if self._windows:
            self._offer_windows(self._windows, completion, range(chain.offered[0], counts[0]))
        chain.offered = counts
        # A state keeps the rows of its last draft apart, so it serves any position along the accepted path.
        if self.snapshots and counts[0] * BLOCK >= chunk_end:
            self._offer_state(self.snapshots, completion, counts[0])

    def _offer_windows(self, windows: WindowTable, completion: Completion, filled: range) -> None:
        pages, stops = windows.owned(completion.slot), self._chains[completion].stops
        for index in filter(pages.__getitem__, filled):
            resumable = any(windows.first_needed(stop * BLOCK) <= index < stop for stop in stops)
            windows.publish(pages[index], self._key(completion, index), RESUMABLE if resumable else None)

    def _offer_state(self, snapshots: StateSnapshots, completion: Completion, boundary: int) -> None:
        chain, slot, key = self._chains[completion], completion.slot, self._key(completion, boundary - 1)
        if boundary in chain.stops:
            snapshots.save(slot, key)
        elif self.across_requests and completion.generated:
            pages, required = self._blocks.owned(slot), self._required(completion)
            snapshots.save_reply(slot, boundary, key, lambda end: required <= self._blocks.marks(pages[end - 1]))

    def release(self, completion: Completion) -> None:
        if self.snapshots:
            self.snapshots.release(completion.slot)
