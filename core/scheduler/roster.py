"""Which completions run and which wait. It hands out slots, and the pages of prompts."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forerun.core.scheduler.cache_manager import CacheManager
from forerun.core.scheduler.counters import TokenCounters
from forerun.core.scheduler.request import NO_SLOT, Completion, Request
from forerun.core.scheduler.waiting import WaitingQueue

WINDOW = 32  # groups that a step considers at each end of the queue
_MOST_PASSING = 16


@dataclass(eq=False)
class Roster:
    """The running and the waiting completions, and the rules for starting one."""

    cache: CacheManager
    slots: int
    on_release: Callable[[Completion], None]

    def __post_init__(self) -> None:
        self.waiting = WaitingQueue()
        self.running: list[Completion] = []  # oldest first
        self.counters = TokenCounters()
        self.preemptions = 0
        self.is_full = False  # the last schedule started no one, and no completion has come or gone since
        self._share = max(self.slots // 4, 1)  # the slots that a group may keep while another waits
        self._free_slots = list(reversed(range(self.slots)))
        self._awaited: set[Completion] = set()  # in the step being planned, others wait for their pages

    def add(self, request: Request) -> None:
        request.queued_ts = time.monotonic()
        self.waiting.add(request)
        self.is_full = False

    def remove(self, completion: Completion) -> None:
        self.is_full = False
        if completion.slot == NO_SLOT:
            self.waiting.remove(completion)
            return
        self.on_release(completion)
        self.running.remove(completion)
        self.cache.release(completion)
        self._free_slots.append(completion.slot)
        completion.slot = NO_SLOT
        completion.computed = 0

    def _preempt(self, completion: Completion) -> None:
        self.remove(completion)
        self.waiting.put_back(completion)
        self.preemptions += 1

    def _line(self, held: Counter[object]) -> list[Completion]:
        """The completions to start next: in order of arrival, but last those whose groups have their share."""
        return sorted(self.waiting.oldest(WINDOW), key=lambda one: held[one.request.group] >= self._share)

    def _held(self) -> Counter[object]:
        return Counter(one.request.group for one in self.running)

    def _make_room(self) -> None:
        """If a group with more than its share keeps out one with less, preempt its newest completion."""
        if not (self.waiting and self.running):
            return
        held = self._held()
        [(largest, count)] = held.most_common(1)
        if count <= self._share or held[(first := self._line(held)[0]).request.group] >= self._share:
            return
        if not (self._free_slots and self.cache.fits(first, self.cache.find(first))):
            self._preempt(next(one for one in reversed(self.running) if one.request.group is largest))

    def _admit_next(self) -> Completion | None:
        """Start the first in line, passing over those that wait for a shared prompt."""
        if not (self.waiting and self._free_slots):
            return None
        for completion in (line := self._line(self._held())):
            if (admitted := self._admit(completion)) is not None:
                return completion if admitted else self._admit_past(completion, line)
        return None

    def _admit_past(self, blocked: Completion, line: Sequence[Completion]) -> Completion | None:
        """Start one under half as long as a new prompt that does not fit yet. Only a few may, or it could starve."""
        if blocked.generated or blocked.request.passed >= _MOST_PASSING:
            return None
        for completion in line:
            if 2 * len(completion.tokens) <= len(blocked.tokens) and self._admit(completion):
                blocked.request.passed += 1
                return completion
        return None

    def _admit(self, completion: Completion) -> bool | None:
        """Start a completion if all of its tokens so far fit. Return None if it should wait for another's prompt."""
        if completion.choice and completion.request.completions[0].scores_prompt:
            return None  # a request's first result holds all of its prompt logprobs
        hit, prefix_cache = self.cache.find(completion), self.cache.prefix_cache
        if prefix_cache and (writer := prefix_cache.writer(completion, hit, self.running)):
            self._awaited.add(writer)
            return None
        if not self.cache.fits(completion, hit):
            return False
        self.waiting.remove(completion)
        completion.slot = self._free_slots.pop()
        self.cache.begin(completion, hit)
        if not completion.generated:
            completion.tokens = completion.tokens.copy()
        if (request := completion.request).cached_tokens is None:
            request.cached_tokens, request.scheduled_ts = completion.computed, time.monotonic()
            if prefix_cache and prefix_cache.across_requests:
                self.counters.prefix_cache_queries += request.prompt_length
                self.counters.prefix_cache_hits += completion.computed
        self.running.append(completion)
        return True
