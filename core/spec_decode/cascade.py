"""Speculation inside a draft: cheaper proposers guess for a model that drafts in the target's KV cache.

Each pass of that model also runs a small tree of guesses, and so often gives the logits of several tokens. A row's
result does not depend on the tree around it, so guesses change only how soon the draft is made.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from forerun.core.api.plugin import Model
from forerun.core.attention.buffers import InputBuffers, Places, Segment, lay_out
from forerun.core.attention.draft_batch import as_nodes
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.device.transfer import integers
from forerun.core.models.loaded import Placed
from forerun.core.spec_decode.costs import PRICINGS, PassCost
from forerun.core.spec_decode.merging import Calibration, Candidates

MOST_GUESSES = 7
_OFFERED, _HEAD, _OWN = range(3)  # who guessed: the step's other proposers, a head that reads on, or the caller
_PRICED_PASSES = 32  # from one estimate of what rows cost to the next
_LEAST_PRICE = 0.02  # of a pass, for each row
_FIRST_TRIALS, _RECENT = 12, 32  # of a head's calls
_RETRY = 48  # a head that does not pay is asked only once in so many passes


@dataclass(frozen=True)
class Head:
    """A proposer with taps, which can read the drafting model's states in place of the target's."""

    taps: tuple[int, ...]
    guess: Callable[[Sequence[int], Tensor | None, int], Tree]  # from further tokens and states, and for so many nodes


@dataclass(frozen=True)
class Help:
    """What a step has for the draft of a lone request."""

    room: int  # KV entries after the last token's
    offered: Tree = NO_DRAFT  # what the other proposers have drafted, with calibrated confidence
    head: Head | None = None


class Guessing:
    """What one proposer's passes have shown of their guesses and their cost. Times are in passes without guesses."""

    def __init__(self) -> None:
        self.calibration = Calibration(3)
        self._costs = PassCost(PRICINGS["cpu", False])
        self._times = [1 + 0.1 * rows for rows in range(MOST_GUESSES + 1)]  # by the number of guesses
        self._seconds = math.inf  # of a pass without any
        self._passes = self._asked = 0  # the second counts those that a head guessed for
        self._head_gain = 0.0  # how much faster those lately were for it, after its own time
        self._sizes: set[int] = set()

    def wants_head(self) -> bool:
        return self._head_gain > 0 or self._asked < _FIRST_TRIALS or not self._passes % _RETRY

    def count_head(self, with_it: Sequence[float], without: Sequence[float], seconds: float) -> None:
        """Count a head's call, by the reaches of the guesses, likeliest first."""
        self._asked += 1
        gain = max(self._speeds(with_it, min(seconds / self._seconds, 1))) - max(self._speeds(without))
        self._head_gain += (gain - self._head_gain) / min(self._asked, _RECENT)

    def count_pass(self, guesses: int, seconds: float) -> None:
        if guesses in self._sizes:  # the first of a size records its launches
            self._costs.record(1 + guesses, 1, seconds, with_prompt=False)
        self._sizes.add(guesses)
        self._passes += 1
        if self._passes < _PRICED_PASSES:
            self._seconds = min(self._seconds, seconds)
        elif not self._passes % _PRICED_PASSES:
            self._seconds, added = self._costs.curve(1, MOST_GUESSES, 0.5)
            self._times = [1 + max(one / self._seconds, rows * _LEAST_PRICE) for rows, one in enumerate(added.tolist())]

    def _speeds(self, reaches: Sequence[float], spent: float = 0) -> list[float]:
        pairs = zip(accumulate(reaches, initial=1.0), self._times, strict=False)
        return [tokens / (time + spent) for tokens, time in pairs]

    def worth_running(self, reaches: Sequence[float]) -> int:
        """Count the guesses, from the likeliest on, that give the most tokens in a second."""
        return (speeds := self._speeds(reaches)).index(max(speeds))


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
    _count: int = 0  # tokens so far
    _tree: Tree = NO_DRAFT  # the last pass's guesses
    _path: list[int] = field(default_factory=list)  # those that have come true
    _logits: Tensor | None = None
    _segments: Tensor | None = None
    _tapped: dict[int, Tensor] = field(default_factory=dict)
    _unread: tuple[list[int], list[Tensor]] = field(default_factory=lambda: ([], []))  # by the head: tokens and states

    def __post_init__(self) -> None:
        self._candidates = Candidates(self.guessing.calibration)

    def run_next(self, model: Model, token: int, guesses: Sequence[tuple[int, float]]) -> Tensor:
        if self._count > self.help.room:
            raise ValueError(f"run_next() has room for {self.help.room + 1} tokens; stop at the limit")
        self._count += 1
        if self._logits is not None:
            self._candidates.grade([token])
            wanted = (self._path[-1] if self._path else -1, token)
            if wanted in (nodes := list(zip(self._tree.parents, self._tree.tokens, strict=True))):
                self._path.append(nodes.index(wanted))
                return self._logits[self._path[-1] + 1]
            self._settle(token)
        self._tree, self._path = self._guess(guesses), []
        return self._run(model, token)[0]

    def _settle(self, token: int) -> None:
        """Keep the last pass's rows that lead up to `token`."""
        path, (tokens, states) = self._path, self._unread
        if path != list(range(len(path))):
            assert self._segments is not None
            self.kv.copy_accepted(self._segments, integers([path]), integers([len(path)]))
        if head := self.help.head:
            tokens += [*(self._tree.tokens[node] for node in path), token]
            states.append(torch.cat([self._tapped[tap] for tap in head.taps], 1)[[0, *(node + 1 for node in path)]])

    def _guess(self, guesses: Sequence[tuple[int, float]]) -> Tree:
        if not (room := min(self.help.room + 1 - self._count, MOST_GUESSES)):
            return NO_DRAFT
        chain, chances = zip(*guesses, strict=True) if guesses else ((), ())
        offers = [(_OWN, Tree(chain, tuple(range(-1, len(chain) - 1)), chances))]
        spent = None  # seconds, by the head
        if self._count == 1 and self.help.offered:
            offers.append((_OFFERED, self.help.offered))
        elif self.help.head and self.guessing.wants_head():
            start, (tokens, states), self._unread = time.perf_counter(), self._unread, ([], [])
            offers.append((_HEAD, self.help.head.guess(tokens, torch.cat(states) if states else None, room)))
            spent = time.perf_counter() - start
        self._candidates.merge(offers)
        ranked = self._candidates.ranked()[:room]
        reaches = [self._candidates.nodes[node].reach for node in ranked]
        if spent is not None:
            (own := Candidates(self.guessing.calibration)).merge(offers[:1])
            self.guessing.count_head(reaches, [node.reach for node in own.nodes[:room]], spent)
        return self._candidates.tree(ranked[: self.guessing.worth_running(reaches)], [""] * 3)

    def _run(self, model: Model, token: int) -> Tensor:
        tree, start = self._tree, time.perf_counter()
        self._segments, ids, _ = lay_out([Segment(self.slot, self.start + self._count - 1, [token], len(tree))])
        rows = self.buffers.place(self._segments, len(ids), as_nodes([tree]) if tree else None, ids=ids)
        self._tapped = dict.fromkeys(self.help.head.taps if self.help.head else (), ids)  # the pass fills it in
        self._logits = model.run(Places(Placed(rows, self.kv, self.reach, tapped=self._tapped)), ids)
        self.guessing.count_pass(len(tree), time.perf_counter() - start)
        return self._logits
