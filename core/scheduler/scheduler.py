"""Decides what each step runs. It alone hands out rows, slots and pages, and sets how long a draft may be."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forerun.core.attention.kv_cache import BlockTable
from forerun.core.scheduler.prefix_cache import PrefixCache
from forerun.core.scheduler.request import NO_SLOT, Completion
from forerun.kernels.interface import BLOCK

SCORED_ROWS = 128  # prompt rows with logprobs in one step; each takes a vocabulary's worth of memory


@dataclass
class Chunk:
    """One completion's part in a step. Everything about it is stated here, and nothing is inferred from a shape."""

    completion: Completion
    start: int
    count: int  # committed positions to run
    decoding: bool  # its one position is the newest sample
    samples: bool  # its last row yields a token
    draft_limit: int = 0
    whole: bool = False  # its draft must be as long as the limit allows, whatever the budget
    scored: range = range(0)  # positions whose logits give prompt logprobs


@dataclass(frozen=True)
class DraftPolicy:
    """The limits that the scheduler puts on drafts."""

    proposers: int
    nodes: int  # the most in a draft
    lookahead: int
    max_context: int
    seeded_nodes: int  # if the acceptor's draws depend on where each draft ends, the size for a seeded request; or 0


@dataclass(eq=False)
class Scheduler:
    """Continuous batching with chunked prefill. When pages run out, the newest completion is preempted."""

    blocks: BlockTable
    slots: int
    max_rows: int
    policy: DraftPolicy
    prefix_cache: PrefixCache | None
    on_release: Callable[[Completion], None]

    def __post_init__(self) -> None:
        self.waiting: deque[Completion] = deque()
        self.running: list[Completion] = []  # oldest first
        self.preemptions = 0
        self._free_slots = list(reversed(range(self.slots)))
        self._rows = self._scored_rows = 0  # left in the step being planned

    def schedule(self, nodes: int | None = None) -> list[Chunk]:
        """Give every running completion its next token, then its whole draft, and spend what is left on prompts.

        If `nodes` is given, drafts are optional: they get their rows last, and at most so many each.
        """
        self._rows, self._scored_rows = self.max_rows, SCORED_ROWS
        preempted = self.preemptions
        # A preemption shortens `running` from its end, which this loop has yet to reach.
        chunks = [chunk for one in self.running if one.decoding and (chunk := self._decode(one))]
        optional = [chunk for chunk in chunks if not chunk.whole]
        if nodes is None:
            for chunk in optional:
                self._widen(chunk, self.policy.nodes)
        chunks += [chunk for one in self.running if not one.decoding and (chunk := self._prefill(one))]
        while self._rows and self._scored_rows and self.preemptions == preempted and (admitted := self._admit()):
            chunks += filter(None, [self._prefill(admitted)])
        if nodes:
            for chunk in optional:
                self._widen(chunk, min(nodes, self.policy.nodes))
        return chunks

    def finish_step(self, chunks: Sequence[Chunk]) -> None:
        """Offer the newly filled pages to the prefix cache, and then free the completions that have finished."""
        if self.prefix_cache:
            for chunk in chunks:
                self.prefix_cache.offer(chunk.completion)
        for chunk in chunks:
            if chunk.completion.finish_reason:
                self.remove(chunk.completion)

    def remove(self, completion: Completion) -> None:
        if completion.slot == NO_SLOT:
            self.waiting.remove(completion)
            return
        self.on_release(completion)
        self.running.remove(completion)
        self.blocks.release(completion.slot)
        self._free_slots.append(completion.slot)
        completion.slot = NO_SLOT
        completion.computed = 0

    def _wanted_draft(self, completion: Completion, nodes: int) -> int:
        """Return the size of the draft that the completion would get if it ran alone."""
        policy = self.policy
        length = len(completion.tokens)
        output_left = completion.request.max_tokens - completion.generated - 1
        cache_left = self.blocks.pages * BLOCK - length - policy.lookahead
        nodes = min(nodes, output_left, policy.max_context - length, cache_left, self.max_rows - 1)
        followed = completion.request.params.speculation and completion.proposers_lost < policy.proposers
        return max(nodes, 0) if followed else 0

    def _entries(self, completion: Completion, nodes: int) -> int:
        return len(completion.tokens) + (nodes + self.policy.lookahead if nodes else 0)

    def _decode(self, completion: Completion) -> Chunk | None:
        params = completion.request.params
        # Such a request replays only if other traffic never shortens its drafts, so it waits for room instead.
        whole = self.policy.seeded_nodes > 0 and params.seed is not None and not params.greedy
        nodes = self._wanted_draft(completion, self.policy.seeded_nodes) if whole else 0
        if self._rows < 1 + nodes:
            return None
        while self.blocks.room(completion.slot) < self._entries(completion, nodes):
            victim = self.running[-1]
            self.remove(victim)
            self.waiting.appendleft(victim)
            self.preemptions += 1
            if victim is completion:
                return None
        self.blocks.reserve(completion.slot, self._entries(completion, nodes))
        self._rows -= 1 + nodes
        return Chunk(completion, completion.computed, 1, decoding=True, samples=True, draft_limit=nodes, whole=whole)

    def _widen(self, chunk: Chunk, nodes: int) -> None:
        """Give a draft the rows and pages that are still free. It preempts no one."""
        completion = chunk.completion
        room = self.blocks.room(completion.slot) - len(completion.tokens) - self.policy.lookahead
        if (nodes := min(self._wanted_draft(completion, nodes), self._rows, room)) > 0:
            self.blocks.reserve(completion.slot, self._entries(completion, nodes))
            self._rows -= nodes
            chunk.draft_limit = nodes

    def _admit(self) -> Completion | None:
        """Start the next completion, if all of its tokens so far fit."""
        if not (self.waiting and self._free_slots):
            return None
        shared = self.prefix_cache.find(self.waiting[0]) if self.prefix_cache else ()
        if not self.blocks.fits(shared, len(self.waiting[0].tokens)):
            return None
        completion = self.waiting.popleft()
        completion.slot = self._free_slots.pop()
        completion.computed = len(shared) * BLOCK
        if completion.request.cached_tokens is None:
            completion.request.cached_tokens = completion.computed
        self.blocks.share(completion.slot, shared)
        self.blocks.reserve(completion.slot, len(completion.tokens))
        self.running.append(completion)
        return completion

    def _prefill(self, completion: Completion) -> Chunk | None:
        request, start = completion.request, completion.computed
        # A resumed completion stops short of its newest sample, which then meets the draft that it would have met.
        end = min(start + self._rows, len(completion.tokens) - (completion.generated > 0))
        scored = range(0)
        if request.prompt_logprobs is not None and completion.choice == 0:
            unscored = range(max(start, len(request.prompt_logprobs) - 1), min(end, request.prompt_length - 1))
            scored = unscored[: self._scored_rows]
            if len(scored) < len(unscored):
                end = unscored[len(scored)]
        if end == start:
            return None
        self._rows -= end - start
        self._scored_rows -= len(scored)
        samples = end == len(completion.tokens)
        return Chunk(completion, start, end - start, decoding=False, samples=samples, scored=scored)
