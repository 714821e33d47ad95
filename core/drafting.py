"""Keeps the proposer in step with the target, asks it for drafts, and contains its faults.

A draft is asked for after the scheduler has set its limit and is verified in the same step, so none can outlive a
change to its request.
"""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from forerun.core.dice import Dice, dice_tables
from forerun.core.drafts import Drafts, as_nodes
from forerun.core.outcome import Outcome, committed_states
from forerun.core.protocol.observer import Observation, Round
from forerun.core.protocol.proposer import Admission, Proposal, Proposer
from forerun.core.request import Completion
from forerun.core.scheduler import Chunk
from forerun.core.tally import Faults, Tally
from forerun.core.tensor_drafting import TensorDrafting
from forerun.core.transfer import integers, upload
from forerun.core.tree import NO_DRAFT, Tree
from forerun.core.untrusted import REASONS, read_draft
from forerun.kernels.interface import Kernels

logger = logging.getLogger("forerun")

_FAIR_TRIAL, _NEAR_ZERO = 50, 0.08  # drafts, and the share of them; a sound head has some accepted in half or more
_WAITING_ROWS = 1024  # of features that one completion may hold for the proposer, beyond the newest pass's


@dataclass
class _Backlog:
    """What the proposer has yet to see of one completion."""

    mark: int = 0  # positions observed
    hidden: list[Tensor] = field(default_factory=list)
    last_round: Round | None = None


@dataclass(eq=False)
class Drafting:
    name: str
    proposer: Proposer
    kernels: Kernels
    on_device: TensorDrafting | None  # if it is a `TensorProposer`
    probs: Tensor  # [slots, nodes, V] for sampled drafts, in the order of the step's `Drafts`
    max_context: int
    shares_noise: bool
    total: Tally
    advice: str | None  # each of these two until it has been given
    limit_notice: str | None
    _rounds: int = 0  # with a draft
    _hits: int = 0  # in which some of it was accepted
    _faults: Faults = field(default_factory=Faults)
    _backlogs: dict[Completion, _Backlog] = field(default_factory=dict)

    def propose(self, chunks: Sequence[Chunk]) -> Drafts | None:
        # Observing waits while no draft is wanted, but a prompt is shown chunk by chunk, or its features would pile up.
        self._catch_up([chunk.completion for chunk in chunks if chunk.draft_limit or not chunk.decoding])
        asking = {index: chunk for index, chunk in enumerate(chunks) if chunk.draft_limit and chunk.completion.drafting}
        if not asking:
            return None
        return self._draft_on_device(self.on_device, asking) if self.on_device else self._draft_on_host(asking)

    def record(self, passes: Sequence[tuple[Outcome, Round | None]], drafts: Drafts | None) -> None:
        """Keep what the proposer needs of a committed pass."""
        if drafts and drafts.faults is not None:
            for index, reason in zip(drafts.chunks, drafts.faults.tolist(), strict=True):
                if reason:
                    self._fault("draft", ValueError(REASONS[reason - 1]), [passes[index][0].chunk.completion])
        self._advise([last_round for _, last_round in passes if last_round and last_round.draft])
        needs = self.proposer.needs
        followed = [(outcome, last_round) for outcome, last_round in passes if self._follows(outcome.chunk)]
        states = committed_states([outcome for outcome, _ in followed], needs.taps)
        for (outcome, last_round), hidden in zip(followed, states, strict=True):
            backlog = self._backlogs[outcome.chunk.completion]
            if hidden is not None:  # rows that wait must not keep the whole batch's alive
                backlog.hidden.append(hidden.clone() if backlog.hidden else hidden)
            if last_round and needs.logits and outcome.logits is not None:
                last_round = dataclasses.replace(last_round, logits=outcome.logits.clone())
            backlog.last_round = last_round

    def _advise(self, rounds: Sequence[Round]) -> None:
        self._rounds, self._hits = self._rounds + len(rounds), self._hits + sum(bool(one.path) for one in rounds)
        if self.advice and self._rounds >= _FAIR_TRIAL and self._hits < self._rounds * _NEAR_ZERO:
            message = "%s had any token accepted in only %d of %d drafts, so it slows decoding down. %s"
            logger.warning(message, self.name, self._hits, self._rounds, self.advice)
            self.advice = None

    def _follows(self, chunk: Chunk) -> bool:
        completion = chunk.completion
        if not completion.drafting or completion.finish_reason:
            return False
        waiting = chunk.start - (self._backlogs.get(completion) or self._admit(completion)).mark
        if len(completion.tokens) >= self.max_context and self.limit_notice:
            logger.warning(self.limit_notice)
            self.limit_notice = None
        if len(completion.tokens) >= self.max_context or (self.proposer.needs.taps and waiting > _WAITING_ROWS):
            self._give_up(completion)
        return completion.drafting

    def release(self, completion: Completion) -> None:
        if self._backlogs.pop(completion, None) is not None:
            if self.on_device:
                self.on_device.remove(completion.slot)
            try:
                self.proposer.remove(completion.slot)
            except Exception as error:
                self._fault("remove", error, [completion])

    def _admit(self, completion: Completion) -> _Backlog:
        request, backlog = completion.request, _Backlog()
        embeds = request.prompt_embeds if self.proposer.needs.prompt_embeds else None
        admission = Admission(
            slot=completion.slot,
            request_id=request.id,
            choice=completion.choice,
            params=request.params.model_copy(update={"logit_bias": request.params.logit_bias.copy()}),
            prompt_length=request.prompt_length,
            embedded=request.embedded,
            prompt_embeds=None if embeds is None else embeds.clone(),
        )
        try:
            self.proposer.add(admission)
            if self.on_device:
                self.on_device.add(admission)
            self._backlogs[completion] = backlog
        except Exception as error:
            self._fault("add", error, [completion])
            completion.drafting = False
        return backlog

    def _give_up(self, completion: Completion) -> None:
        completion.drafting = False
        self.release(completion)

    def _fault(self, method: str, error: Exception, completions: Sequence[Completion]) -> None:
        self._faults.report(f"{self.name} failed in {method}(), which costs only its drafts", error)
        for completion in completions:
            completion.request.tally.proposer_faults += 1
            self.total.proposer_faults += 1

    def _catch_up(self, completions: Sequence[Completion]) -> None:
        behind = [one for one in completions if one in self._backlogs and self._backlogs[one].mark < one.computed]
        spans = []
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

    def _draft_on_device(self, drafter: TensorDrafting, asking: dict[int, Chunk]) -> Drafts | None:
        completions, limits = [one.completion for one in asking.values()], [one.draft_limit for one in asking.values()]
        try:
            nodes, sampled, faults = drafter.propose(completions, limits)
        except Exception as error:
            self._fault("draft", error, completions)
            return None
        drafts = Drafts(list(asking), limits, nodes, sampled, faults=faults)
        # Where reading is free, it spares the rows that a short draft leaves empty. Processors need the tokens.
        if not self.kernels.capturable or any(completion.processors.active for completion in completions):
            drafts.read_now(self.kernels.device)
        return drafts

    def _draft_on_host(self, asking: dict[int, Chunk]) -> Drafts | None:
        answers = {index: one for index, one in zip(asking, self._ask(list(asking.values())), strict=True) if one[0]}
        if not answers:
            return None
        trees = [tree for tree, _ in answers.values()]
        if sampled := any(probs is not None for _, probs in answers.values()):
            for row, (tree, probs) in enumerate(answers.values()):
                q = functional.one_hot(integers(tree.tokens), self.probs.shape[2]) if probs is None else probs
                self.probs[row, : len(tree)] = q
        return Drafts(list(answers), [len(tree) for tree in trees], as_nodes(trees), sampled, trees)

    def _ask(self, chunks: Sequence[Chunk]) -> list[tuple[Tree, Tensor | None]]:
        completions, limits = [chunk.completion for chunk in chunks], [chunk.draft_limit for chunk in chunks]
        proposal = Proposal(
            tuple(completion.slot for completion in completions),
            tuple(limits),
            tuple(chunk.start for chunk in chunks),
            tuple(completion.tokens[-1] for completion in completions),
            partial(self._sample, completions),
        )
        try:
            return read_draft(self.proposer.propose(proposal), limits, self.proposer.needs, self.probs.shape[2])
        except Exception as error:
            if len(chunks) > 1:  # ask for each alone, so that one request cannot cost the others their drafts
                return [self._ask([chunk])[0] for chunk in chunks]
            self._fault("propose", error, completions)
            return [(NO_DRAFT, None)]

    def _sample(
        self, batch: Sequence[Completion], logits: Tensor, depth: int, rows: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        keys, heat = (upload(table, self.kernels.device) for table in dice_tables([batch[row] for row in rows]))
        return Dice(keys, heat, self.kernels, self.probs.shape[2], self.shares_noise).sample(logits, depth)
