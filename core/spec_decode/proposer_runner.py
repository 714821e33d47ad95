"""Keeps one proposer in step with the target, asks it for drafts, and contains its faults."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import functional

from forerun.core.api.observer import Observation, Round
from forerun.core.api.proposer import Admission, Proposal, Proposer
from forerun.core.api.tensor_proposer import TensorProposer
from forerun.core.api.untrusted import REASONS, read_draft
from forerun.core.attention.draft_batch import DraftBatch, as_nodes
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.device.transfer import integers, upload
from forerun.core.scheduler.chunk_output import ChunkOutput, committed_states
from forerun.core.scheduler.counters import Faults, SpecDecodeCounters
from forerun.core.scheduler.request import Completion
from forerun.core.scheduler.scheduler import Chunk
from forerun.core.spec_decode.device_drafter import DeviceDrafter
from forerun.core.spec_decode.draft_sampler import DraftSampler, sampling_tables
from forerun.kernels.interface import Kernels

logger = logging.getLogger("forerun")

_FAIR_TRIAL, _NEAR_ZERO = 50, 0.08  # drafts, and the share of them; a sound head has some accepted in half or more
_WAITING_ROWS = 1024  # of features that one completion may hold for the proposer, beyond the newest pass's

_Asked = Mapping[int, tuple[Completion, int]]  # by chunk: whom to draft for, and the most nodes


@dataclass
class DraftRequest:
    """What a step wants of one proposer."""

    readers: Sequence[Completion]  # to be caught up with
    asked: _Asked
    floors: tuple[float, ...] = ()  # as in `Proposal`
    reach: Callable[[Completion, Sequence[float]], float] | None = None  # the chance that a whole chain is accepted
    branching: bool = True  # if not, only one path of each draft will be used


@dataclass
class _Backlog:
    """What the proposer has yet to see of one completion."""

    mark: int = 0  # positions observed
    hidden: list[Tensor] = field(default_factory=list)
    last_round: Round | None = None


@dataclass(eq=False)
class ProposerRunner:
    label: str  # as results name it
    name: str  # as messages do
    proposer: Proposer
    kernels: Kernels
    on_device: DeviceDrafter | None  # if it is a `TensorProposer`
    probs: Tensor  # [slots, nodes, V] for sampled drafts, in the order of the step's `DraftBatch`
    most: int  # nodes in a draft
    max_context: int
    shares_noise: bool
    total: SpecDecodeCounters
    advises: bool  # poor acceptance would be the proposer's fault
    limit_notice: str | None  # until it has been given
    _drafts: int = 0
    _hits: int = 0  # drafts whose first token was right
    _faults: Faults = field(default_factory=Faults)
    _backlogs: dict[Completion, _Backlog] = field(default_factory=dict)
    _dropped: WeakSet[Completion] = field(default_factory=WeakSet)  # they go on without it, even after a preemption

    def __post_init__(self) -> None:
        self.advice = self.proposer.advice if self.advises else None  # until it has been given
        self.has_taps = bool(self.proposer.needs.taps)

    def follows(self, completion: Completion) -> bool:
        return completion in self._backlogs

    def needs_states_of(self, completion: Completion) -> bool:
        wanted = completion.request.params.speculation and len(completion.tokens) < self.max_context
        return wanted and self.has_taps and completion not in self._dropped

    def rows_kept(self, completion: Completion) -> int:
        """Of its leading rows, how many the proposer will not need again because its KV pages hold them."""
        if not (self.on_device and self.follows(completion)):
            return 0
        # One that observes hidden states itself may keep them anywhere.
        if self.proposer.needs.taps and type(self.proposer).observe is not Proposer.observe:
            return 0
        return self.on_device.rows_read(completion.slot)

    def _seen(self, completion: Completion) -> int:
        return max(self._backlogs[completion].mark, completion.cached.get(self.label, 0))

    def unread(self, completion: Completion) -> int:
        """Its rows that the proposer has yet to see, the rest of its prompt included."""
        return len(completion.tokens) - 1 - self._seen(completion)

    def propose(self, order: DraftRequest) -> DraftBatch | None:
        """Call `catch_up` first."""
        order.asked = {
            index: (completion, min(limit, self.max_context - len(completion.tokens)))
            for index, (completion, limit) in order.asked.items()
            if self.follows(completion)
        }
        if not order.asked:
            return None
        # To cut a token that was sampled with noise of its own by its probability would bias the output.
        if self.proposer.needs.probs and not self.shares_noise:
            order.floors = ()
        return self._draft_on_device(self.on_device, order) if self.on_device else self._draft_on_host(order)

    def propose_and_read(self, order: DraftRequest) -> tuple[dict[int, Tree], DraftBatch | None]:
        """`propose`, with a tree on the host for each chunk that is left in the order."""
        drafts, trees = self.propose(order), dict.fromkeys(order.asked, NO_DRAFT)
        if drafts:
            drafts.read_now(self.kernels.device)
            self.report_faults(drafts, {index: completion for index, (completion, _) in order.asked.items()})
            for index, tree in zip(drafts.chunks, drafts.downloaded(), strict=True):
                blind = drafts.sampled and not self.shares_noise and not order.asked[index][0].request.params.greedy
                trees[index] = Tree(tree.tokens, tree.parents) if blind else tree
        return trees, drafts

    def report_faults(
        self, drafts: DraftBatch | None, by_chunk: Sequence[Completion] | Mapping[int, Completion]
    ) -> None:
        """Those that were found on the device, once the drafts have been read."""
        if drafts and drafts.faults is not None:
            for index, reason in zip(drafts.chunks, drafts.faults.tolist(), strict=True):
                if reason:
                    self._fault("draft", ValueError(REASONS[reason - 1]), [by_chunk[index]])

    def record(self, passes: Sequence[tuple[ChunkOutput, Round | None]]) -> None:
        """Keep what the proposer needs of a committed pass."""
        needs = self.proposer.needs
        followed = [(output, last_round) for output, last_round in passes if self._keeps_up(output.chunk)]
        states = committed_states([output for output, _ in followed], needs.taps)
        for (output, last_round), hidden in zip(followed, states, strict=True):
            backlog = self._backlogs[output.chunk.completion]
            if hidden is not None:  # rows that wait must not keep the whole batch's alive
                backlog.hidden.append(hidden.clone() if backlog.hidden else hidden)
            if last_round and (needs.logits or needs.likeliest):
                logits = output.logits.clone() if needs.logits and output.logits is not None else None
                likeliest = tuple(row[: needs.likeliest] for row in output.likeliest if needs.likeliest) or None
                last_round = dataclasses.replace(last_round, logits=logits, likeliest=likeliest)
            backlog.last_round = last_round

    @property
    def in_doubt(self) -> bool:
        """It has advice to give if it turns out useless, and has not yet had a fair trial."""
        return bool(self.advice) and self._drafts < _FAIR_TRIAL and self._hits < _FAIR_TRIAL * _NEAR_ZERO

    def count_draft(self, hit: bool) -> None:
        self._drafts, self._hits = self._drafts + 1, self._hits + hit
        if self.advice and self._drafts >= _FAIR_TRIAL and self._hits < self._drafts * _NEAR_ZERO:
            message = "%s had any token accepted in only %d of %d drafts, so it cannot speed decoding up. %s"
            logger.warning(message, self.name, self._hits, self._drafts, self.advice)
            self.advice = None

    def _keeps_up(self, chunk: Chunk) -> bool:
        completion = chunk.completion
        if not completion.request.params.speculation or completion.finish_reason or completion in self._dropped:
            return False
        waiting = chunk.start - (self._backlogs.get(completion) or self._admit(completion)).mark
        if len(completion.tokens) >= self.max_context and self.limit_notice:
            logger.warning(self.limit_notice)
            self.limit_notice = None
        if len(completion.tokens) >= self.max_context or (self.proposer.needs.taps and waiting > _WAITING_ROWS):
            self._give_up(completion)
        return self.follows(completion)

    def release(self, completion: Completion) -> None:
        if self._backlogs.pop(completion, None) is not None:
            if self.on_device:
                self.on_device.remove(completion.slot)
            try:
                self.proposer.remove(completion.slot)
            except Exception as error:
                self._fault("remove", error, [completion])

    def take_over(self, proposer: Proposer, running: Sequence[Completion]) -> None:
        """Go on with another proposer of the same needs. Those running go without, as their features are gone."""
        for completion in running:
            self._give_up(completion)
        if self.on_device and isinstance(proposer, TensorProposer):
            self.on_device = dataclasses.replace(self.on_device, proposer=proposer)  # with new graphs
        self.proposer, self._drafts, self._hits = proposer, 0, 0
        self.advice = proposer.advice if self.advises else None

    def _admit(self, completion: Completion) -> _Backlog:
        request, cached = completion.request, completion.cached.get(self.label, 0)
        backlog = _Backlog(cached if self.proposer.needs.taps else 0)  # tokens alone can be shown from the start
        embeds = request.prompt_embeds if self.proposer.needs.prompt_embeds else None
        admission = Admission(
            slot=completion.slot,
            request_id=request.id,
            choice=completion.choice,
            params=request.params.model_copy(update={"logit_bias": request.params.logit_bias.copy()}),
            prompt_length=request.prompt_length,
            max_length=request.prompt_length + request.max_tokens,
            embedded=request.embedded,
            prompt_embeds=None if embeds is None else embeds.clone(),
        )
        try:
            self.proposer.add(admission)
            if self.on_device:
                self.on_device.add(admission, cached)
            self._backlogs[completion] = backlog
        except Exception as error:
            self._fault("add", error, [completion])
            self._give_up(completion)
        return backlog

    def _give_up(self, completion: Completion) -> None:
        if completion not in self._dropped:
            self._dropped.add(completion)
            completion.proposers_lost += 1
        self.release(completion)

    def _fault(self, method: str, error: Exception, completions: Sequence[Completion]) -> None:
        self._faults.report(f"{self.name} failed in {method}(), which costs only its drafts", error)
        for completion in completions:
            completion.request.counters.proposer_faults += 1
            self.total.proposer_faults += 1

    def catch_up(self, completions: Sequence[Completion]) -> int:
        """Show the proposer what it has not seen of these. Returns how many rows that was."""
        behind = [one for one in completions if self._backlogs[one].mark < one.computed]
        spans, rows = [], sum(one.computed - self._seen(one) for one in behind)
        for completion in behind:
            backlog, self._backlogs[completion] = self._backlogs[completion], _Backlog(completion.computed)
            hidden = torch.cat(backlog.hidden) if len(backlog.hidden) > 1 else next(iter(backlog.hidden), None)
            spans.append(completion.span(backlog.mark, hidden, backlog.last_round))
        try:
            if spans:
                self.proposer.observe(Observation(tuple(spans)))
                if self.on_device:
                    self.on_device.observe(spans)
        except Exception as error:
            # What it has seen of these is now unknown, so they go on without it.
            self._fault("observe", error, behind)
            for completion in behind:
                self._give_up(completion)
        return rows

    def _draft_on_device(self, drafter: DeviceDrafter, order: DraftRequest) -> DraftBatch | None:
        completions, limits = zip(*order.asked.values(), strict=True)

        def promising(chains: Sequence[Sequence[float]]) -> bool:
            if not order.reach or (depth := len(chains[0])) >= len(order.floors):
                return True
            reaches = [order.reach(completion, chain) for completion, chain in zip(completions, chains, strict=False)]
            return max(reaches) >= order.floors[depth]

        try:
            nodes, sampled, faults, confidence = drafter.propose(completions, limits, promising)
        except Exception as error:
            self._fault("draft", error, completions)
            return None
        drafts = DraftBatch(list(order.asked), limits, nodes, sampled, None, faults, confidence, self.label)
        # Where reading is free, it spares the rows that a short draft leaves empty. Processors need the tokens.
        if not self.kernels.capturable or any(completion.processors.active for completion in completions):
            drafts.read_now(self.kernels.device)
        return drafts

    def _draft_on_host(self, order: DraftRequest) -> DraftBatch | None:
        answered = zip(order.asked, self._ask(list(order.asked.values()), order), strict=True)
        if not (answers := {index: answer for index, answer in answered if answer[0]}):
            return None
        trees = [tree for tree, _ in answers.values()]
        if sampled := any(probs is not None for _, probs in answers.values()):
            for row, (tree, probs) in enumerate(answers.values()):
                q = functional.one_hot(integers(tree.tokens), self.probs.shape[2]) if probs is None else probs
                self.probs[row, : len(tree)] = q
        return DraftBatch(list(answers), [len(tree) for tree in trees], as_nodes(trees), sampled, trees)

    def _ask(self, asked: Sequence[tuple[Completion, int]], order: DraftRequest) -> list[tuple[Tree, Tensor | None]]:
        completions, limits = zip(*asked, strict=True)
        proposal = Proposal(
            slots=tuple(completion.slot for completion in completions),
            limits=limits,
            positions=tuple(len(completion.tokens) - 1 for completion in completions),
            last_tokens=tuple(completion.tokens[-1] for completion in completions),
            floors=(*order.floors, *[0.0] * (max(limits) - len(order.floors))),
            _branching=order.branching and self.proposer.needs.trees,
            _sample=partial(self._sample, completions),
        )
        try:
            draft = self.proposer.propose(proposal)
            return read_draft(draft, limits, self.proposer.needs, self.probs.shape[2], self.label)
        except Exception as error:
            if len(asked) > 1:  # ask for each alone, so that one request cannot cost the others their drafts
                return [self._ask([one], order)[0] for one in asked]
            self._fault("propose", error, completions)
            return [(NO_DRAFT, None)]

    def _sample(
        self, batch: Sequence[Completion], logits: Tensor, depth: int, rows: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        keys, temperature = (
            upload(table, self.kernels.device) for table in sampling_tables([batch[row] for row in rows])
        )
        return DraftSampler(keys, temperature, self.kernels, self.probs.shape[2], self.shares_noise).sample(
            logits, depth
        )
