"""Keeps one proposer in step with the target, and asks it for drafts."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from weakref import WeakSet

import torch
from torch import Tensor

from forerun.core.api.observer import Round, Span
from forerun.core.api.proposer import Proposer
from forerun.core.api.tensor_proposer import TensorProposer
from forerun.core.api.untrusted import REASONS
from forerun.core.attention.draft_batch import DraftBatch
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.device.transfer import upload
from forerun.core.errors import RequestError, logger, unknown
from forerun.core.scheduler.chunk_output import ChunkOutput, committed_states
from forerun.core.scheduler.counters import SpecDecodeCounters
from forerun.core.scheduler.request import Completion, Request
from forerun.core.scheduler.scheduler import Chunk
from forerun.core.spec_decode.cascade import Help
from forerun.core.spec_decode.device_drafter import DeviceDrafter, Drafted
from forerun.core.spec_decode.draft_sampler import DraftSampler, sampling_tables
from forerun.core.spec_decode.guarded_proposer import GuardedProposer
from forerun.core.spec_decode.own_cache import OwnCache
from forerun.kernels.interface import BLOCK

_FAIR_TRIAL = 50  # drafts
_NEAR_ZERO = 0.08  # of the drafts; a sound head has a token accepted in half of them or more
_WAITING_ROWS = 1024  # of features that one completion may hold for the proposer, beyond the newest pass's
_READ_WHEN_IDLE = 256  # waiting rows that a head reads at once, so that their pages can be cached


@dataclass
class DraftRequest:
    """What one step wants of one proposer."""

    readers: Sequence[Completion]  # those that it must catch up with
    asked: Mapping[int, tuple[Completion, int]]  # by chunk: the completion to draft for, and the most nodes
    floors: tuple[float, ...] = ()  # as in `Proposal`
    reach: Callable[[Completion, Sequence[float]], float] | None = None  # the chance that a whole chain is accepted
    branching: bool = True  # if not, only one path of each draft will be used
    help: Help | None = None  # for a lone request's draft in the target's KV cache


@dataclass
class _Backlog:
    """What the proposer has yet to see of one completion."""

    observed: int = 0  # positions
    hidden: list[Tensor] = field(default_factory=list)
    last_round: Round | None = None


@dataclass(eq=False, kw_only=True)
class ProposerRunner(GuardedProposer[Completion]):
    """Runs one proposer in the engine. Committed rows wait in a backlog until a draft is wanted."""

    long_nodes: int  # the most in a draft that is nearly certain
    reaches: bool  # it heeds the floors, so it may be given more room than its planned width
    standby: bool  # it drafts for the requests that it has taken, whatever the budget thinks of it
    sampler: DraftSampler
    on_device: DeviceDrafter | None  # for a `TensorProposer`
    own_cache: OwnCache | None = None  # for another proposer that has KV layers
    counters: SpecDecodeCounters
    caching: bool  # later requests may start from a completion's pages
    advises: bool  # poor acceptance would be the proposer's fault
    warns_at_limit: bool  # once, when a request outgrows `max_context`
    _drafts: int = 0
    _hits: int = 0  # drafts whose first token was right
    _backlogs: dict[Completion, _Backlog] = field(default_factory=dict)
    _dropped: WeakSet[Completion] = field(default_factory=WeakSet)  # they go on without it, even after a preemption

    def __post_init__(self) -> None:
        self.advice = self.proposer.advice if self.advises else None  # None once it has been given
        self.has_taps = bool(self.proposer.needs.taps)
        self.has_own_noise = self.proposer.needs.probs and not self.sampler.shares_noise

    def prepare(self, request: Request) -> None:
        """Ask whether the proposer will draft for a new request. Any thread may call this during a step."""
        try:
            options, prepared = self._prepare(request.params)
        except RequestError:
            raise
        except Exception as error:
            self._fault("prepare_request", error, [])
            for counters in (self.counters, request.counters):
                counters.proposer_faults += 1
            return
        if prepared is not None:
            request.proposers[self.label] = options, prepared

    @property
    def is_busy(self) -> bool:
        return bool(self._followed)

    def _is_for(self, completion: Completion) -> bool:
        request = completion.request
        # Two tokens leave no room for a draft, so a head is no reason for each choice to read the prompt again.
        needless = self.has_taps and completion.choice > 0 and request.max_tokens <= 2
        return self.label in request.proposers and not needless and completion not in self._dropped

    def needs_states_of(self, completion: Completion) -> bool:
        return self.has_taps and len(completion.tokens) < self.max_context and self._is_for(completion)

    @property
    def _fills_pages(self) -> bool:
        """Whether a page that it has not read is lost to the prefix cache, so that even an idle head should read."""
        return self.caching and self.has_taps and bool(self.on_device) and not self.observes

    @property
    def observes(self) -> bool:
        return type(self.proposer).observe is not Proposer.observe

    def rows_kept(self, completion: Completion) -> int:
        """Count the completion's leading rows that the proposer's KV pages hold, and that it will not need again."""
        if not (self.on_device and self.follows(completion)) or self.proposer.needs.target_kv:
            return 0
        # A proposer that observes hidden states itself may keep them anywhere.
        if self.has_taps and self.observes:
            return 0
        return self.on_device.rows_read(completion.slot)

    def _seen(self, completion: Completion) -> int:
        return max(self._backlogs[completion].observed, completion.cached.get(self.label, 0))

    def unread(self, completion: Completion) -> int:
        """Count the completion's rows that the proposer has yet to see, the rest of its prompt included."""
        return len(completion.tokens) - 1 - self._seen(completion)

    def propose(self, request: DraftRequest) -> DraftBatch | None:
        """Draft for those of the asked completions that are still followed. Call `catch_up` first."""
        request.asked = {
            index: (completion, min(limit, self.max_context - len(completion.tokens)))
            for index, (completion, limit) in request.asked.items()
            if self.follows(completion)
        }
        if not request.asked:
            return None
        # To cut a token that was sampled with noise of its own by its probability would bias the output.
        if self.has_own_noise:
            request.floors = ()
        return self._draft_on_device(self.on_device, request) if self.on_device else self._draft_on_host(request)

    def propose_and_read(self, request: DraftRequest) -> tuple[dict[int, Tree], DraftBatch | None]:
        """As `propose`, and also return each draft as a tree on the host, by chunk."""
        drafts = self.propose(request)
        trees = dict.fromkeys(request.asked, NO_DRAFT)
        if drafts:
            drafts.read_now(self.sampler.kernels.device)
            completions = {index: completion for index, (completion, _) in request.asked.items()}
            self.report_faults(drafts, completions)
            for index, tree in zip(drafts.chunks, drafts.downloaded(), strict=True):
                blind = drafts.sampled and not (self.sampler.shares_noise or completions[index].request.params.greedy)
                trees[index] = Tree(tree.tokens, tree.parents) if blind else tree
        return trees, drafts

    def report_faults(self, drafts: DraftBatch | None, by_chunk: Mapping[int, Completion]) -> None:
        """Report the faults that were found on the device. Call it once the drafts have been read."""
        if drafts and drafts.faults is not None:
            for index, reason in zip(drafts.chunks, drafts.faults.tolist(), strict=True):
                if reason:
                    self._fault("draft", ValueError(REASONS[reason - 1]), [by_chunk[index]])

    def record(self, outputs: Sequence[ChunkOutput]) -> None:
        """Keep what the proposer needs of a committed pass."""
        needs = self.proposer.needs
        if not (needs.taps or needs.logits):
            outputs = [output for output in outputs if not self._note_round(output)]
        if not (followed := [output for output in outputs if self._keeps_up(output.chunk)]):
            return
        for output, hidden in zip(followed, committed_states(followed, needs.taps), strict=True):
            backlog = self._backlogs[output.chunk.completion]
            if hidden is not None:  # rows that wait must not keep the whole batch's alive
                backlog.hidden.append(hidden.clone() if backlog.hidden else hidden)
            backlog.last_round = output.round
            if output.round and (needs.logits or needs.likeliest):
                logits = output.logits.clone() if needs.logits and output.logits is not None else None
                likeliest = tuple(row[: needs.likeliest] for row in output.likeliest if needs.likeliest) or None
                backlog.last_round = dataclasses.replace(output.round, logits=logits, likeliest=likeliest)
        if self._fills_pages:
            completions = (output.chunk.completion for output in followed)
            self.catch_up([one for one in completions if one.finish_reason or self._has_long_waited(one)])

    def _note_round(self, output: ChunkOutput) -> bool:
        """Record a decode pass that needs no more than that, as most do under load. Return whether it was one."""
        completion = output.chunk.completion
        if not (output.round and (backlog := self._backlogs.get(completion))):
            return False
        if (output.likeliest and self.proposer.needs.likeliest) or len(completion.tokens) >= self.max_context:
            return False
        backlog.last_round = output.round
        return True

    def _has_long_waited(self, completion: Completion) -> bool:
        return completion.decoding and completion.computed - self._seen(completion) > _READ_WHEN_IDLE

    def _leaves_pages_unread(self, completion: Completion) -> bool:
        read = self.rows_kept(completion) or completion.cached.get(self.label, 0)
        unread = completion.computed // BLOCK > read // BLOCK
        return unread and self._fills_pages and len(completion.tokens) < self.max_context

    @property
    def in_doubt(self) -> bool:
        """Whether the proposer has advice to give if it turns out useless, and has not yet had a fair trial."""
        return bool(self.advice) and self._drafts < _FAIR_TRIAL and self._hits < _FAIR_TRIAL * _NEAR_ZERO

    def count_tokens(self, output: ChunkOutput, offer: Tree, verified: int) -> None:
        """Count a committed pass for the proposer's `offer`, of which so many nodes were `verified`."""
        completion = output.chunk.completion
        if offer and output.round:
            accepted = offer.foresees(completion.tokens[output.chunk.start + 1 :])
            for counters in (self.counters, completion.request.counters):
                counters.add_draft(self.label, accepted, verified - min(accepted, len(output.round.path), verified))

    def count_draft(self, hit: bool) -> None:
        self._drafts += 1
        self._hits += hit
        if self.advice and self._drafts >= _FAIR_TRIAL and self._hits < self._drafts * _NEAR_ZERO:
            message = "%s had any token accepted in only %d of %d drafts, so it cannot speed decoding up. %s"
            logger.warning(message, self.name, self._hits, self._drafts, self.advice)
            self.advice = None

    def _keeps_up(self, chunk: Chunk) -> bool:
        """Start or stop following the chunk's completion, as its state demands, and return whether it is followed."""
        completion = chunk.completion
        if not self._is_for(completion) or (completion.finish_reason and not self._leaves_pages_unread(completion)):
            return False
        waiting = chunk.start - (self._backlogs.get(completion) or self._admit(completion)).observed
        if len(completion.tokens) >= self.max_context and self.warns_at_limit:
            message = "%s drafts only up to %d tokens, its own context; longer requests go on without it"
            logger.warning(message, self.name, self.max_context)
            self.warns_at_limit = False
        if len(completion.tokens) >= self.max_context or (self.has_taps and waiting > _WAITING_ROWS):
            self.give_up(completion)
        return self.follows(completion)

    def release(self, request: Completion) -> None:
        if self._backlogs.pop(request, None) and self.on_device:
            self.on_device.remove(request.slot)
        followed = self.follows(request)
        super().release(request)
        if followed and self.own_cache:
            self.own_cache.remove(request.slot)

    def take_over(self, proposer: Proposer, running: Sequence[Completion]) -> None:
        """Switch to another proposer with the same needs. Running requests lose it, as their features are gone."""
        for completion in running:
            self.give_up(completion)
        if self.on_device and isinstance(proposer, TensorProposer):
            self.on_device = dataclasses.replace(self.on_device, proposer=proposer)  # with new graphs
        if self.own_cache:
            proposer.kv_cache = self.own_cache
            self.own_cache.forget()
        self.proposer = proposer
        self.advice = proposer.advice if self.advises else None
        self._drafts = self._hits = 0

    def _admit(self, completion: Completion) -> _Backlog:
        cached = completion.cached.get(self.label, 0)
        backlog = _Backlog(cached if self.has_taps else 0)  # tokens alone can be shown from the start
        admission = completion.admission(self.label, with_embeds=self.proposer.needs.prompt_embeds)
        self.add(completion, admission)
        if self.follows(completion):
            self._backlogs[completion] = backlog
            if self.on_device:
                self.on_device.add(admission, cached)
            if self.own_cache:
                self.own_cache.add(completion.slot, completion.request.cache_salt)
        return backlog

    def give_up(self, request: Completion) -> None:
        if self.label in request.request.proposers and request not in self._dropped:
            self._dropped.add(request)
            request.proposers_lost += 1
        self.release(request)

    def _fault(self, method: str, error: Exception, requests: Sequence[Completion]) -> None:
        super()._fault(method, error, requests)
        self.counters.proposer_faults += len(requests)
        for completion in requests:
            completion.request.counters.proposer_faults += 1

    def catch_up(self, completions: Sequence[Completion]) -> int:
        """Show the proposer what it has not seen of these completions, and return how many rows that was."""
        behind = [one for one in completions if one in self._backlogs and self._backlogs[one].observed < one.computed]
        rows = sum(one.computed - self._seen(one) for one in behind)
        if behind:
            self.observe(behind, [self._take_backlog(one) for one in behind])
        return rows

    def _take_backlog(self, completion: Completion) -> Span:
        backlog = self._backlogs[completion]
        self._backlogs[completion] = _Backlog(completion.computed)
        hidden = torch.cat(backlog.hidden) if len(backlog.hidden) > 1 else next(iter(backlog.hidden), None)
        return completion.span(backlog.observed, hidden, backlog.last_round)

    def _show(self, spans: Sequence[Span]) -> None:
        super()._show(spans)
        if self.on_device:
            self.on_device.observe(spans, {one.slot for one in self._backlogs if one.finish_reason})

    def _draft_on_device(self, drafter: DeviceDrafter, request: DraftRequest) -> DraftBatch | None:
        completions, limits = zip(*request.asked.values(), strict=True)

        def promising(chains: Sequence[Sequence[float]]) -> bool:
            if not request.reach or (depth := len(chains[0])) >= len(request.floors):
                return True
            return max(map(request.reach, completions, chains)) >= request.floors[depth]

        # A draft that a seed must replay cannot depend on whether its request is alone.
        cuts = request.reach and len(completions) == 1 and not self.has_own_noise
        try:
            with drafter.shortlist.of(completions[0], completions[0].tokens) if cuts else nullcontext():
                nodes, sampled, faults, confidence = drafter.propose(completions, limits, promising, request.help)
        except Exception as error:
            self._fault("draft", error, completions)
            return None
        drafts = DraftBatch(list(request.asked), limits, nodes, sampled, None, faults, confidence, self.label)
        # Where reading is free, it spares the rows that a short draft leaves empty. Processors need the tokens.
        if not drafter.kernels.capturable or any(completion.processors.active for completion in completions):
            drafts.read_now(drafter.kernels.device)
        return drafts

    def guess_on_device(self, completion: Completion, draft: Callable[[], Drafted]) -> Tree:
        """Read a draft that is made within another proposer's, and contain its faults."""
        assert self.on_device
        try:
            with self.on_device.shortlist.of(completion, completion.tokens):
                nodes, _, faults, confidence = draft()
        except Exception as error:
            self._fault("draft", error, [completion])
            return NO_DRAFT
        (drafts := DraftBatch([0], [], nodes, False, None, faults, confidence)).read_now(self.sampler.kernels.device)
        self.report_faults(drafts, {0: completion})
        return drafts.downloaded()[0]

    def _draft_on_host(self, request: DraftRequest) -> DraftBatch | None:
        drafts = self.ask(dict(request.asked.values()), request.floors, request.branching)
        answers = {index: (tree, probs) for index, (tree, probs) in zip(request.asked, drafts, strict=True) if tree}
        if not answers:
            return None
        trees = [tree for tree, _ in answers.values()]
        if sampled := any(probs is not None for _, probs in answers.values()):
            for row, (tree, probs) in enumerate(answers.values()):
                if probs is None:
                    self.sampler.make_certain(row, tree.tokens)
                else:
                    self.sampler.probs[row, : len(tree)] = probs
        return DraftBatch(list(answers), [len(tree) for tree in trees], None, sampled, trees)

    def _forced(self, batch: Sequence[Completion], row: int, path: Sequence[int]) -> tuple[int, ...]:
        return batch[row].processors.forced(path)

    def _sample(
        self, batch: Sequence[Completion], logits: Tensor, depth: int, rows: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        tables = sampling_tables([batch[row] for row in rows])
        return self.sampler.sample(logits, depth, *(upload(table, self.sampler.kernels.device) for table in tables))


def prepare_request(runners: Sequence[ProposerRunner], request: Request) -> None:
    """Show each proposer a new request, which is refused if it has an option that none of them reads."""
    for key in request.params.extra_args or ():
        if not (known := {name for runner in runners for name in runner.request_keys}):
            raise RequestError(f"extra_args has {key!r:.60}, which no running proposer reads; drop it")
        if key not in known:
            raise RequestError(f"extra_args: {unknown('option', key[:60], known)}")
    for runner in runners:
        runner.prepare(request)
