"""Speculation inside a draft: cheaper proposers guess for a model that drafts in the target's KV cache.

Each pass of that model also runs a small tree of guesses, and so often gives the logits of several tokens. A row's
result does not depend on the tree around it, so guesses change only how soon the draft is made.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor

from forerun.core.api.plugin import Model
from forerun.core.attention.buffers import InputBuffers, Places, Segment
from forerun.core.attention.draft_batch import as_nodes
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.device.transfer import integers
from forerun.core.models.loaded import Placed
from forerun.core.spec_decode.guessing import MOST_GUESSES, Guessing
from forerun.core.spec_decode.merging import Candidates

# From the tokens so far and `Cascade._states`, a helper makes a tree of at most so many nodes.
Guess: TypeAlias = Callable[[Sequence[int], Sequence[Tensor], int], Tree]


@dataclass(frozen=True)
class Helper:
    """Another proposer, as it serves one draft."""

    offered: Tree | None = None  # its own draft, if it has made one in this step
    guess: Guess | None = None  # if it can draft on from tokens that are not committed
    taps: tuple[int, ...] = ()  # the drafting model's states, which it then reads in place of the target's


@dataclass(frozen=True)
class Help:
    """What a step has for the draft of a lone request."""

    room: int  # KV entries after the last token's
    helpers: Sequence[Helper] = ()  # one for each of the engine's proposers. No two have taps.


@dataclass(eq=False)
class Cascade:
    """Implements `Frontier.run_next` for one draft."""

    guessing: Guessing
    help: Help
    buffers: InputBuffers
    kv: PagedKV
    slot: int
    start: int  # the last committed token's position
    reach: int  # as in `Placed`
    _tree: Tree = NO_DRAFT  # the last pass's guesses
    _path: list[int] = field(default_factory=list)  # those that have come true
    _logits: Tensor | None = None
    _segments: Tensor | None = None
    _tapped: dict[int, Tensor] = field(default_factory=dict)
    _drafted: list[int] = field(default_factory=list)  # the tokens after the last committed one
    _states: list[Tensor] = field(default_factory=list)  # by pass: the tapped states that led to those

    def __post_init__(self) -> None:
        self._candidates = Candidates(self.guessing.calibration)
        self._taps = max((helper.taps for helper in self.help.helpers), default=())

    def run_next(self, model: Model, token: int, guesses: Sequence[tuple[int, float]]) -> Tensor:
        if self._logits is not None:
            if len(self._drafted) == self.help.room:
                raise ValueError(f"run_next() has room for {self.help.room} drafted tokens; stop at the limit")
            self._drafted.append(token)
            self._candidates.grade([token])
            wanted = (self._path[-1] if self._path else -1, token)
            if wanted in (nodes := list(zip(self._tree.parents, self._tree.tokens, strict=True))):
                self._path.append(nodes.index(wanted))
                return self._logits[self._path[-1] + 1]
            self._settle()
        self._tree, self._path = self._guess(guesses), []
        return self._run(model, token)[0]

    def _settle(self) -> None:
        """Keep the last pass's rows that have come true."""
        path = self._path
        if path != list(range(len(path))):
            assert self._segments is not None
            self.kv.copy_accepted(self._segments, integers([path]), integers([len(path)]))
        if self._taps:
            tapped = torch.cat([self._tapped[tap] for tap in self._taps], 1)
            self._states.append(tapped[[0, *(node + 1 for node in path)]])

    def _guess(self, guesses: Sequence[tuple[int, float]]) -> Tree:
        if not (room := min(self.help.room - len(self._drafted), MOST_GUESSES)):
            return NO_DRAFT
        chain, chances = zip(*guesses, strict=True) if guesses else ((), ())
        offers = {len(self.help.helpers): Tree(chain, tuple(range(-1, len(chain) - 1)), chances)}
        spent = {}  # seconds, by helper
        for number, helper in enumerate(self.help.helpers):
            if helper.offered is not None and not self._drafted:
                offers[number] = helper.offered
            elif helper.guess and self.guessing.wants(number):
                start = time.perf_counter()
                offers[number] = helper.guess(self._drafted, self._states, room)
                spent[number] = time.perf_counter() - start
        self._candidates.merge(offers.items())
        ranked = self._candidates.ranked()[:room]
        reaches = [self._candidates.nodes[node].reach for node in ranked]
        for number, seconds in spent.items():
            self.guessing.judge(number, offers, reaches, seconds)
        return self._candidates.tree(
            ranked[: self.guessing.worth_running(reaches)], [""] * (len(self.help.helpers) + 1)
        )

    def _run(self, model: Model, token: int) -> Tensor:
        tree, start = self._tree, time.perf_counter()
        segment = Segment(self.slot, self.start + len(self._drafted), [token], len(tree))
        inputs = self.buffers.fill([segment], as_nodes([tree]) if tree else None)
        self._segments = inputs.rows.segments
        self._tapped = dict.fromkeys(self._taps, inputs.ids)  # the pass fills it in
        self._logits = model.run(Places(Placed(inputs.rows, self.kv, self.reach, tapped=self._tapped)), inputs.ids)
        self.guessing.count_pass(len(tree), time.perf_counter() - start, not self._drafted)
        return self._logits
