"""Decides what each step runs. It alone hands out rows, and sets how long a draft may be."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forerun.core.scheduler.request import NO_SLOT, Completion
from forerun.core.scheduler.roster import WINDOW, Roster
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
    awaited: bool = False  # other completions wait for its prompt's pages, so a head must fill its part of them now


@dataclass(frozen=True)
class DraftPolicy:
    """The limits that the scheduler puts on drafts."""

    nodes: int  # the most in a draft, unless a step's plan says otherwise
    lookahead: int
    max_context: int
    seeded_nodes: int  # if the acceptor's draws depend on where each draft ends, the size for a seeded request; or 0


@dataclass(eq=False)
class Scheduler(Roster):
    """Continuous batching with chunked prefill. When pages run out, the newest completion is preempted."""

    max_rows: int
    mixed_prompt_rows: int  # the most rows for prompts in a step that also decodes
    policy: DraftPolicy

    def __post_init__(self) -> None:
        super().__post_init__()
        self.admitting = True  # if not, those that wait stay where they are
        self._rows = self._scored_rows = 0  # left in the step being planned
        self._prompts: dict[Completion, Chunk] = {}  # that step's prompt chunks

    def schedule(self, nodes: int | None = None) -> list[Chunk]:
        """Give every running completion its next token, and divide the other rows between prompts and drafts.

        If `nodes` is given, drafts are optional: they get what prompts leave, and at most so many rows each. If not,
        prompts get what drafts leave, but at least a quarter, rounded down.
        """
        self._rows, self._scored_rows = self.max_rows, SCORED_ROWS
        if self.admitting:
            self.is_full = True
            self._make_room()
        preempted = self.preemptions
        # A preemption shortens `running` from its end, which this loop has yet to reach.
        chunks = [chunk for one in self.running if (chunk := self._continue(one))]
        optional = [chunk for chunk in chunks if not chunk.whole]
        wanted = sum(self._wanted_draft(one.completion, self.policy.nodes) for one in optional) if nodes is None else 0
        kept = max(min(wanted, self._rows - self._rows // 4), self._rows - self.mixed_prompt_rows if chunks else 0)
        self._rows -= kept
        self._read_prompts(self.admitting and self.preemptions == preempted)
        self.is_full &= not self._prompts
        self._rows += kept
        for chunk in optional if nodes != 0 else ():
            self._widen(chunk, nodes or self.policy.nodes)
        for chunk in chunks:
            request = chunk.completion.request
            has_siblings = chunk.completion.generated == 1 and request.params.n > 1 and request.group in self.waiting
            chunk.awaited = has_siblings or chunk.completion in self._awaited
        chunks += [self._prompts.pop(one) for one in self.running if one in self._prompts]
        self._awaited.clear()
        return chunks

    def reserve_ahead(self, entries: Mapping[Completion, int]) -> bool:
        """Reserve pages for work that is queued before its step, if all of them are free. It preempts no one."""
        if not self.cache.can_reserve({one.slot: count for one, count in entries.items()}):
            return False
        for completion, count in entries.items():
            self.cache.reserve(completion.slot, count)
        return True

    def draft_end(self, completion: Completion) -> int:
        """Return the length that a completion's tokens and its draft may reach together."""
        request, policy = completion.request, self.policy
        cache = self.cache.blocks.pages * BLOCK - policy.lookahead
        return min(request.prompt_length + request.max_tokens - 1, policy.max_context, cache)

    def finish_step(self, chunks: Sequence[Chunk]) -> None:
        """Count the step's tokens, offer the newly filled pages to the prefix cache, and free what has finished."""
        now = time.monotonic()
        for chunk in chunks:
            self._count(chunk, now)
            chunk.completion.note_progress()
        for chunk in chunks:
            self.cache.advance(chunk.completion, chunk.start + chunk.count)
        for chunk in chunks:
            if chunk.completion.finish_reason:
                self.remove(chunk.completion)

    def _count(self, chunk: Chunk, now: float) -> None:
        request, end = chunk.completion.request, chunk.start + chunk.count
        if (read := min(end, request.prompt_length) - request.prompt_read) > 0:
            request.prompt_read += read
            self.counters.prompt_tokens += read
        if chunk.samples and (emitted := len(chunk.completion.tokens) - end):
            request.generated += emitted
            request.first_token_ts, request.last_token_ts = request.first_token_ts or now, now
            self.counters.generation_tokens += emitted

    def _wanted_draft(self, completion: Completion, nodes: int) -> int:
        """Return the size of the draft that the completion would get if it ran alone."""
        nodes = min(nodes, self.draft_end(completion) - len(completion.tokens), self.max_rows - 1)
        return max(nodes, 0) if completion.proposers_lost < len(completion.request.proposers) else 0

    def _entries(self, completion: Completion, nodes: int) -> int:
        return len(completion.tokens) + (nodes + self.policy.lookahead if nodes else 0)

    def _continue(self, completion: Completion) -> Chunk | None:
        if completion.decoding:
            return self._decode(completion)
        self._secure(completion, completion.computed + 1)  # a window's pages are not reserved for the whole prompt
        return None

    def _secure(self, completion: Completion, entries: int) -> bool:
        """Reserve entries by preempting the newest completions, and return whether this one is still running."""
        while self.cache.room(completion.slot) < entries:
            self._preempt(victim := self.running[-1])
            if victim is completion:
                return False
        self.cache.reserve(completion.slot, entries)
        return True

    def _decode(self, completion: Completion) -> Chunk | None:
        params = completion.request.params
        # Such a request replays only if other traffic never shortens its drafts, so it waits for room instead.
        whole = self.policy.seeded_nodes > 0 and params.seed is not None and not params.greedy
        nodes = self._wanted_draft(completion, self.policy.seeded_nodes) if whole else 0
        if self._rows < 1 + nodes or not self._secure(completion, self._entries(completion, nodes)):
            return None
        self._rows -= 1 + nodes
        return Chunk(completion, completion.computed, 1, decoding=True, samples=True, draft_limit=nodes, whole=whole)

    def _widen(self, chunk: Chunk, nodes: int) -> None:
        """Give a draft the rows and pages that are still free. It preempts no one."""
        completion = chunk.completion
        room = self.cache.room(completion.slot) - len(completion.tokens) - self.policy.lookahead
        if (nodes := min(self._wanted_draft(completion, nodes), self._rows, room)) > 0:
            self.cache.reserve(completion.slot, self._entries(completion, nodes))
            self._rows -= nodes
            chunk.draft_limit = nodes

    def _read_prompts(self, admitting: bool) -> None:
        """Spend the step's rows on prompts in order of arrival, except that a long one lets shorter ones by."""
        if not (readers := [one for one in self.running if not one.decoding]):
            if not (admitting and self._rows and (first := self._admit_next())):
                return
            readers = [first]
        self._overtake(readers, admitting)
        for completion in [one for one in self.running if not one.decoding]:
            self._prefill(completion, self._rows, self._scored_rows)
        while admitting and self._rows and self._scored_rows and (admitted := self._admit_next()):
            self._prefill(admitted, self._rows, self._scored_rows)

    def _overtake(self, readers: Sequence[Completion], admitting: bool) -> None:
        """If the oldest prompt needs several steps, give up to half of this one to those under half of its length."""
        oldest = readers[0]
        longest = oldest.prefill_end - oldest.computed
        if longest <= (min(self._rows, SCORED_ROWS) if oldest.scores_prompt else self._rows):
            return
        unread = {one: one.prefill_end - one.computed for one in readers[1:]}
        if admitting and self._free_slots:
            for one in (*self.waiting.oldest(WINDOW), *self.waiting.newest(WINDOW)):
                unread[one] = one.prefill_end - self.cache.find(one).length
        kept_rows, kept_scored = self._rows - self._rows // 2, self._scored_rows // 2
        for one in sorted(unread, key=unread.__getitem__):
            if self._rows == kept_rows or 2 * unread[one] > longest:
                break
            if one.slot != NO_SLOT or (self._free_slots and self._admit(one)):
                self._prefill(one, self._rows - kept_rows, self._scored_rows - kept_scored)

    def _prefill(self, completion: Completion, rows: int, scored_rows: int) -> None:
        """Begin or lengthen a completion's prompt chunk by up to `rows`, of which `scored_rows` may give logprobs."""
        request = completion.request
        chunk = self._prompts.get(completion) or Chunk(completion, completion.computed, 0, False, False)
        start = chunk.start + chunk.count
        end = min(start + rows, completion.prefill_end, self.cache.reach(completion))
        if completion.scores_prompt:
            first = max(chunk.start, len(request.prompt_logprobs or ()) - 1)
            last = first + len(chunk.scored) + scored_rows
            end = min(end, last) if last < request.prompt_length - 1 else end
            scored = range(first, min(end, request.prompt_length - 1))
            self._scored_rows -= len(scored) - len(chunk.scored)
            chunk.scored = scored
        if end > start:
            self.cache.reserve(completion.slot, end)
            self._rows -= end - start
            chunk.count, chunk.samples = end - chunk.start, end == len(completion.tokens)
            self._prompts[completion] = chunk
