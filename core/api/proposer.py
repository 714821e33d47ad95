"""The proposer protocol. B is the number of requests, N the most nodes in one draft and V the vocabulary's size."""

import heapq
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np
import pydantic
import torch
from pydantic import BaseModel, InstanceOf, NonNegativeInt, PositiveInt
from torch import Tensor

from forerun.core.api.observer import Likeliest, Observation
from forerun.core.api.params import SamplingParams
from forerun.core.api.plugin import Checkable, NoOptions, SequenceCache, Setup
from forerun.core.loader.checkpoint import CheckpointInfo
from forerun.kernels.interface import KVShape

MOST_LIKELIEST = 16

_State = TypeVar("_State")
_Children: TypeAlias = Callable[[_State], Iterable[tuple[int, float, _State]]]


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config={"extra": "forbid"})
class Needs:
    """What a proposer asks of the core, which sizes memory from this alone."""

    taps: tuple[int, ...] = ()  # j is the residual stream entering layer j; num_layers is the one before the final norm
    kv_layers: tuple[InstanceOf[KVShape], ...] = ()  # for a `TensorProposer`, or else for `Proposer.kv_cache`
    target_kv: bool = False  # in place of those: it reads nothing, and drafts from the last token on in the target's KV
    logits: bool = False  # fill `Round.logits`
    likeliest: Annotated[int, pydantic.Field(ge=0, le=MOST_LIKELIEST)] = 0  # tokens in each row of `Round.likeliest`
    warm_up: bool = False  # call `warm_up`
    prompt_embeds: bool = False  # fill `Admission.prompt_embeds`
    lookahead: NonNegativeInt = 0  # temporary KV entries that it writes, beyond one for each node
    max_context: PositiveInt | None = None  # a longer request goes on without drafts
    trees: bool = False  # whether its drafts may branch
    probs: bool = False  # whether they may be sampled, and carry `Draft.probs`
    max_nodes: PositiveInt = 16  # the most nodes that it is asked for, when the budget sets itself
    long_nodes: NonNegativeInt = 0  # likewise, for a nearly certain chain; it must then heed `Proposal.floors`
    warm_up_in_parts: bool = False  # call `warm_up` again as more is written, so that a first start need not wait
    continues: bool = False  # it heeds `Proposal.drafted`, and is quick enough to guess within another's draft

    def __post_init__(self) -> None:
        if self.warm_up_in_parts and not self.warm_up:
            raise ValueError("warm_up_in_parts says how the warm-up comes; set warm_up too")


def _padded(rows: Iterable[Iterable[Any]], convert: Callable[[Any], Any], dtype: type) -> tuple[Tensor, list[int]]:
    lists = [[*map(convert, row)] for row in rows]
    width = max(map(len, lists), default=0)
    table: Any = np.array([row + [0] * (width - len(row)) for row in lists], dtype).reshape(len(lists), width)
    return torch.from_numpy(table), [len(row) for row in lists]


@dataclass(frozen=True)
class Draft:
    """A token tree for each request. Entries past `lengths` are padding."""

    tokens: Tensor  # [B, N] int64
    lengths: Tensor  # [B] int64
    parents: Tensor | None = None  # [B, N] int64: an earlier node, or -1 for the last committed token; None for chains
    probs: Tensor | None = None  # [B, N, V] float32: what each token of a sampled chain was drawn from
    confidence: Tensor | None = None  # [B, N] the chance that a node is accepted, given that its parent is

    @classmethod
    def from_lists(
        cls,
        tokens: Iterable[Iterable[int]],
        parents: Iterable[Iterable[int]] | None = None,
        confidence: Iterable[Iterable[float]] | None = None,
    ) -> Self:
        table, lengths = _padded(tokens, operator.index, np.int64)
        above, parent_counts = (None, lengths) if parents is None else _padded(parents, operator.index, np.int64)
        chances, chance_counts = (None, lengths) if confidence is None else _padded(confidence, float, np.float32)
        if not lengths == parent_counts == chance_counts:
            raise ValueError("every node needs exactly one parent, and one confidence, if any has")
        return cls(table, torch.from_numpy(np.array(lengths, np.int64)), above, confidence=chances)


@dataclass(frozen=True)
class Arrival:
    """A request that has been checked, and is not yet queued."""

    params: SamplingParams
    options: Any  # an instance of the proposer's `RequestOptions`, from `params.extra_args`


@dataclass(frozen=True)
class Admission:
    """A completion that has been given a slot. After a preemption it is admitted, and observed, afresh."""

    slot: int
    request_id: str
    choice: int
    params: SamplingParams
    prompt_length: int
    max_length: int  # the most tokens that it will ever have, prompt included
    embedded: int  # leading positions that have no ids
    prompt_embeds: Tensor | None  # [embedded, hidden_size], only if needed
    options: Any = None  # as in `Arrival`
    prepared: Any = None  # what `prepare_request` returned, which the request's completions share


def _best_first(
    root: _State, children: _Children[_State], floors: Sequence[float], branching: bool
) -> list[tuple[int, int, float]]:
    """Grow one tree, likeliest path first, by up to one node for each floor. Each is (token, parent, confidence)."""
    nodes: list[tuple[int, int, float]] = []
    candidates: list[Any] = []  # a heap
    order = itertools.count()  # breaks ties
    state, reach = root, 1.0  # the newest node, and the chance that its whole path is accepted
    for index, floor in enumerate(floors):
        floor = floor if index else 0  # the first node is always offered, so that its confidence gets calibrated
        if reach > floor:
            for token, confidence, child in children(state):
                heapq.heappush(candidates, (-reach * confidence, next(order), (token, index - 1, confidence), child))
        if not candidates or -candidates[0][0] < floor:
            break
        negated_reach, _, node, state = heapq.heappop(candidates)
        nodes.append(node)
        reach = -negated_reach
        if not branching:
            candidates.clear()
    return nodes


@dataclass(frozen=True)
class Proposal:
    """A call for drafts. Everything before each request's last token has been observed."""

    slots: tuple[int, ...]
    limits: tuple[int, ...]  # most nodes for each request, at least 1
    positions: tuple[int, ...]  # of each request's last token
    last_tokens: tuple[int, ...]
    floors: tuple[float, ...]  # a hint: node i will not be verified if its whole path is less likely than this
    _branching: bool
    _sample: Callable[[Tensor, int, Sequence[int]], tuple[Tensor, Tensor]]
    _forced: Callable[[int, Sequence[int]], tuple[int, ...]] = lambda row, path: ()
    drafted: tuple[int, ...] = ()  # with `Needs.continues`: tokens that follow a lone request's last, to draft on from

    def forced(self, row: int, path: Sequence[int] = ()) -> tuple[int, ...]:
        """If the structured output of request number `row` dictates what follows the drafted `path`, spell its start.

        The first token holds only dictated text, and as much as any does. Up to 15 others that are allowed follow it,
        so a lone one is certain. There are none where the model has a choice, or the request has no form.
        """
        return self._forced(row, path)

    def sample(self, logits: Tensor, depth: int, rows: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """Draw the tokens at `depth` (from 0) of sampled chains, at each request's temperature and with its seed.

        `logits` is [len(rows), V], for the requests numbered `rows`, or for all. Returns the tokens and the
        distributions that they were drawn from, for `Draft.probs`.
        """
        return self._sample(logits, depth, range(len(self.slots)) if rows is None else rows)

    def grow(self, roots: Iterable[_State], children: _Children[_State], limits: Iterable[int] | None = None) -> Draft:
        """Draft each request's likeliest tree, within its limit, any of your own `limits`, and the floors.

        A node is any state of yours, from each request's root on. `children(state)` gives the token, confidence and
        state of each child. Without `Needs.trees`, the draft is a chain.
        """
        sizes = self.limits if limits is None else map(min, limits, self.limits)
        trees = [
            _best_first(root, children, self.floors[:size], self._branching)
            for root, size in zip(roots, sizes, strict=True)
        ]
        columns: Any = [[[node[column] for node in tree] for tree in trees] for column in range(3)]
        return Draft.from_lists(*columns)


@dataclass(frozen=True)
class Sample:
    """Text that the target wrote in reply to one of forerun's own prompts."""

    tokens: tuple[int, ...]  # the prompt's, then the reply's
    prompt_length: int
    likeliest: tuple[Likeliest, ...]  # for each token of the reply, the alternatives that it was drawn from


class Proposer(Checkable):
    """Guesses next tokens for a batch of requests. Its faults cost only its drafts."""

    RequestOptions: ClassVar[type[BaseModel]] = NoOptions  # the keys that it reads from a request's `extra_args`
    needs: Needs = Needs()
    learns: bool = False  # its drafts depend on more than the request's text, such as on what was verified before
    advice: str | None = None  # the likely causes, to be logged once if next to none of its drafts is accepted
    substitute: "Proposer | None" = None  # if `__init__` sets it, that proposer runs in this one's place
    kv_cache: SequenceCache  # the core sets it before any request, given `Needs.kv_layers` outside a `TensorProposer`

    @classmethod
    def recognises(cls, checkpoint: CheckpointInfo) -> int:
        """Rate how surely a checkpoint is this method's, when only `model` is given. 0 means that it is not."""
        return 0

    @classmethod
    def volunteers(cls, checkpoint: CheckpointInfo, setup: Setup) -> bool:
        """Whether to join the default proposers for this target, when the user names none. `setup` has no options."""
        return False

    @classmethod
    def params_to_check(cls, prompt: Sequence[int]) -> Mapping[str, Any]:
        """The sampling parameters that `forerun check` adds to a request with this prompt, so that it drafts."""
        return {}

    def warm_up(self, samples: Sequence[Sample]) -> None:
        """Called once before any request, if `Needs.warm_up` is set and the user has not skipped the warm-up.

        With `Needs.warm_up_in_parts` it is given only what is stored by then, if anything, and is called again with
        each new part, while no request is running.
        """

    def prepare_request(self, arrival: Arrival) -> Any:
        """Return anything for `Admission.prepared`, or None to leave the request alone. `RequestError` refuses it.

        Slow work belongs here: this alone is called on the caller's thread, while steps go on, so change no state.
        """
        return True

    def add(self, admission: Admission) -> None:
        """Called when a completion is given a slot."""

    def remove(self, slot: int) -> None:
        """Called when a slot's completion has finished or been preempted."""

    def observe(self, observation: Observation) -> None:
        """Receive each committed position once and in order, prompts included, before any draft that follows it."""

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
