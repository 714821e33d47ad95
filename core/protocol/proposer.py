"""The proposer protocol. B is the number of requests, N the most nodes in one draft and V the vocabulary's size."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import pydantic
import torch
from pydantic import InstanceOf, NonNegativeInt, PositiveInt
from torch import Tensor

from forerun.core.models.checkpoint import CheckpointInfo
from forerun.core.params import SamplingParams
from forerun.core.protocol.observer import Observation
from forerun.core.protocol.plugin import Plugin
from forerun.kernels.interface import KVShape


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config={"extra": "forbid"})
class Needs:
    """What a proposer asks of the core, which sizes memory from this alone."""

    taps: tuple[int, ...] = ()  # j is the residual stream entering layer j; num_layers is the one before the final norm
    kv_layers: tuple[InstanceOf[KVShape], ...] = ()  # for a `TensorProposer`
    logits: bool = False  # fill `Round.logits`
    prompt_embeds: bool = False  # fill `Admission.prompt_embeds`
    lookahead: NonNegativeInt = 0  # passing KV entries that it writes, beyond one for each node
    max_context: PositiveInt | None = None  # a longer request goes on without drafts
    trees: bool = False  # whether its drafts may branch
    probs: bool = False  # whether they may be sampled, and carry `Draft.probs`
    default_tokens: NonNegativeInt = 4  # nodes to draft when `num_speculative_tokens` is not given


def _padded(rows: Iterable[Iterable[int]]) -> tuple[Tensor, Tensor]:
    lists = [[operator.index(value) for value in row] for row in rows]
    width = max(map(len, lists), default=0)
    table = torch.tensor([row + [0] * (width - len(row)) for row in lists], dtype=torch.int64)
    return table.view(len(lists), width), torch.tensor([len(row) for row in lists], dtype=torch.int64)


@dataclass(frozen=True)
class Draft:
    """A token tree for each request. Entries past `lengths` are padding."""

    tokens: Tensor  # [B, N] int64
    lengths: Tensor  # [B] int64
    parents: Tensor | None = None  # [B, N] int64: an earlier node, or -1 for the last committed token; None for chains
    probs: Tensor | None = None  # [B, N, V] float32: what each token of a sampled chain was drawn from
    confidence: Tensor | None = None  # [B, N] the chance that a node is accepted, given that its parent is

    @classmethod
    def from_lists(cls, tokens: Iterable[Iterable[int]], parents: Iterable[Iterable[int]] | None = None) -> Self:
        table, lengths = _padded(tokens)
        if parents is None:
            return cls(table, lengths)
        parent_table, parent_counts = _padded(parents)
        if not torch.equal(lengths, parent_counts):
            raise ValueError("every node needs exactly one parent")
        return cls(table, lengths, parent_table)


@dataclass(frozen=True)
class Admission:
    """A completion that has been given a slot. After a preemption it is admitted, and observed, afresh."""

    slot: int
    request_id: str
    choice: int
    params: SamplingParams
    prompt_length: int
    embedded: int  # leading positions that have no ids
    prompt_embeds: Tensor | None  # [embedded, hidden_size], only if needed


@dataclass(frozen=True)
class Proposal:
    """A call for drafts. Everything before each request's last token has been observed."""

    slots: tuple[int, ...]
    limits: tuple[int, ...]  # most nodes for each request, at least 1
    positions: tuple[int, ...]  # of each request's last token
    last_tokens: tuple[int, ...]
    _sample: Callable[[Tensor, int, Sequence[int]], tuple[Tensor, Tensor]]

    def sample(self, logits: Tensor, depth: int, rows: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """Draw the tokens at `depth` (from 0) of sampled chains, at each request's temperature and with its seed.

        `logits` is [len(rows), V], for the requests numbered `rows`, or for all. Returns the tokens and the
        distributions that they were drawn from, for `Draft.probs`.
        """
        return self._sample(logits, depth, range(len(self.slots)) if rows is None else rows)


class Proposer(Plugin):
    """Guesses next tokens for a batch of requests. Its faults cost only its drafts."""

    needs: Needs = Needs()
    advice: str | None = None  # the likely causes, to be logged once if next to none of its drafts is accepted

    @classmethod
    def recognises(cls, checkpoint: CheckpointInfo) -> int:
        """How surely a checkpoint is this method's, when only `model` is given. 0 is not at all."""
        return 0

    def add(self, admission: Admission) -> None:
        """A completion takes a slot."""

    def remove(self, slot: int) -> None:
        """Its completion has finished or been preempted."""

    def observe(self, observation: Observation) -> None:
        """Shown each committed position once and in order, prompts included, before the next draft that follows it."""

    def propose(self, proposal: Proposal) -> Draft:
        """Draft for each slot, in order. The core may skip or repeat this call, so later drafts must not rely on it."""
        raise NotImplementedError(f"{type(self).__name__} must define propose()")


class TokenProposer(Proposer):
    """The simplest proposer: define `guess`."""

    def guess(self, tokens: list[int], limit: int) -> Sequence[int]:
        """Given a request's tokens so far, return at most `limit` more."""
        raise NotImplementedError(f"{type(self).__name__} must define guess()")

    @cached_property
    def _histories(self) -> dict[int, list[int]]:
        return {}

    def add(self, admission: Admission) -> None:
        self._histories[admission.slot] = []

    def remove(self, slot: int) -> None:
        self._histories.pop(slot, None)

    def observe(self, observation: Observation) -> None:
        for span in observation.spans:
            self._histories[span.slot] += span.new_tokens

    def propose(self, proposal: Proposal) -> Draft:
        pairs = zip(proposal.slots, proposal.limits, strict=True)
        return Draft.from_lists(self.guess(self._histories[slot].copy(), limit) for slot, limit in pairs)
