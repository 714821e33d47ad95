"""Keeps the proposer in step with the target, asks it for drafts, and contains its faults.

A draft is asked for after the scheduler has set its limit and is verified in the same step, so none can outlive a
change to its request.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from forerun.core.protocol.observer import Observation, Round
from forerun.core.protocol.plugin import KVCache
from forerun.core.protocol.proposer import Admission, Proposal, Proposer
from forerun.core.randomness import Stream, make_noise, substream
from forerun.core.request import Completion
from forerun.core.runner import Outcome
from forerun.core.scheduler import Chunk
from forerun.core.tally import Faults, Tally
from forerun.core.tree import NO_DRAFT, Tree
from forerun.core.untrusted import read_draft
from forerun.kernels.interface import Kernels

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
    kv: KVCache | None
    vocab_size: int
    max_context: int
    shares_noise: bool
    total: Tally
    _faults: Faults = field(default_factory=Faults)
    _backlogs: dict[Completion, _Backlog] = field(default_factory=dict)

    def propose(self, chunks: Sequence[Chunk]) -> list[Tree]:
        # Observing waits while no draft is wanted, but a prompt is shown chunk by chunk, or its features would pile up.
        self._catch_up([chunk.completion for chunk in chunks if chunk.draft_limit or not chunk.decoding])
        asking = [chunk for chunk in chunks if chunk.draft_limit and chunk.completion.drafting]
        drafts = dict(zip(map(id, asking), self._ask(asking) if asking else (), strict=True))
        return [drafts.get(id(chunk), NO_DRAFT) for chunk in chunks]

    def record(self, outcome: Outcome, last_round: Round | None) -> None:
        """Keep what the proposer needs of a committed pass."""
        completion, start, needs = outcome.chunk.completion, outcome.chunk.start, self.proposer.needs
        if not completion.drafting or completion.finish_reason:
            return
        backlog = self._backlogs.get(completion) or self._admit(completion)
        if len(completion.tokens) >= self.max_context or (needs.taps and start - backlog.mark > _WAITING_ROWS):
            self._give_up(completion)
            return
        if (hidden := outcome.hidden(needs.taps, completion.computed - start)) is not None:
            backlog.hidden.append(hidden)
        if last_round and needs.logits and outcome.logits is not None:
            last_round = dataclasses.replace(last_round, logits=outcome.logits.clone())
        backlog.last_round = last_round

    def release(self, completion: Completion) -> None:
        if self._backlogs.pop(completion, None) is not None:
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
            hidden = torch.cat(backlog.hidden) if backlog.hidden else None
            spans.append(completion.span(backlog.mark, hidden, backlog.last_round))
        try:
            if spans:
                self.proposer.observe(Observation(tuple(spans), self.kv))
        except Exception as error:
            # What it has seen of these is now unknown, so they go on without it.
            self._fault("observe", error, behind)
            for completion in behind:
                self._give_up(completion)

    def _ask(self, chunks: Sequence[Chunk]) -> list[Tree]:
        completions, limits = [chunk.completion for chunk in chunks], [chunk.draft_limit for chunk in chunks]
        proposal = Proposal(
            tuple(completion.slot for completion in completions),
            tuple(limits),
            tuple(chunk.start for chunk in chunks),
            tuple(completion.tokens[-1] for completion in completions),
            self.kv,
            partial(self._sample, completions),
        )
        try:
            return read_draft(self.proposer.propose(proposal), limits, self.vocab_size, self.proposer.needs.trees)
        except Exception as error:
            if len(chunks) > 1:  # ask for each alone, so that one request cannot cost the others their drafts
                return [self._ask([chunk])[0] for chunk in chunks]
            self._fault("propose", error, completions)
            return [NO_DRAFT]

    def _sample(
        self, batch: Sequence[Completion], logits: Tensor, depth: int, rows: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        owners, device = [batch[row] for row in rows], self.kernels.device
        if logits.shape != (len(owners), self.vocab_size):
            raise ValueError(
                f"sample() takes logits of shape {[len(owners), self.vocab_size]}, not {list(logits.shape)}"
            )
        params, seeds = [owner.request.params for owner in owners], [owner.seed for owner in owners]
        if self.shares_noise:
            noise = make_noise(seeds, [len(owner.tokens) + depth for owner in owners], Stream.TARGET, device)
        else:
            noise = make_noise(
                seeds, [len(owner.tokens) - 1 for owner in owners], substream(Stream.DRAFT, depth), device
            )
        greedy = torch.tensor([one.greedy for one in params], device=device)
        temperatures = torch.tensor([[1.0 if one.greedy else one.temperature] for one in params], device=device)
        scaled = (logits.to(device) / temperatures).float().contiguous()
        tokens, _ = self.kernels.pick(scaled, greedy, noise)
        return tokens, torch.where(greedy[:, None], functional.one_hot(tokens, self.vocab_size), scaled.softmax(1))
