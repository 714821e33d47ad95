"""Prefix caching: a full page of committed tokens serves any later request that begins the same way.

A page holds the target's keys and values, and room for each drafter's. Those are written later, or never, so each page
is marked with the drafters that have filled it.
"""

import hashlib
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary

import torch

from forerun.core.attention.kv_cache import BlockTable
from forerun.core.scheduler.request import Completion, Request
from forerun.kernels.interface import BLOCK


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


class PrefixCache:
    """Publishes full pages under a hash of their tokens, and finds them again for later requests."""

    def __init__(self, blocks: BlockTable, drafters: Sequence[Drafter], across_requests: bool) -> None:
        """Without `across_requests`, only the completions of one request share pages."""
        self._blocks, self._drafters, self.across_requests = blocks, drafters, across_requests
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

    def find(self, completion: Completion) -> list[int]:
        """Return the pages that a completion can start from, and note in it how many rows each drafter has filled."""
        self._chains.setdefault(completion, _Chain()).offered = [0] * (1 + len(self._drafters))
        pages: list[int] = []
        required = self._required(completion)
        for index in range(self._usable(completion)):
            page = self._blocks.cached(self._key(completion, index))
            if page is None or not required <= self._blocks.marks(page):
                break
            pages.append(page)
        completion.cached = {}
        for label in (drafter.label for drafter in self._drafters):
            unfilled = (index for index, page in enumerate(pages) if label not in self._blocks.marks(page))
            completion.cached[label] = next(unfilled, len(pages)) * BLOCK
        return pages

    def writer(self, completion: Completion, page: int, running: Sequence[Completion]) -> Completion | None:
        """Return a running completion that is about to publish `page`, the first that `find` did not find."""
        if page >= self._usable(completion):
            return None
        key, required = self._key(completion, page), self._required(completion)
        for other in running:
            # A head fills its part of a prompt's pages one step after the target.
            soon = other.computed // BLOCK <= page or (bool(required) and other.generated <= 1)
            in_prompt = page < (other.request.prompt_length - self._ahead) // BLOCK
            if soon and in_prompt and self._key(other, page) == key and required <= self._required(other):
                return other
        return None

    def offer(self, completion: Completion) -> None:
        """Publish the pages that a completion has filled since the last call."""
        if not self._serves(completion) or completion.request.error:
            return
        counts = [completion.computed // BLOCK, *(drafter.rows_kept(completion) // BLOCK for drafter in self._drafters)]
        counts = [min(count, counts[0]) for count in counts]
        chain, pages = self._chains[completion], self._blocks.owned(completion.slot)
        for drafter, start, end in zip([None, *self._drafters], chain.offered, counts, strict=True):
            for index in range(start, end):
                self._blocks.publish(pages[index], self._key(completion, index), drafter.label if drafter else None)
        chain.offered = counts
