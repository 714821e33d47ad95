"""Learns which guesses are worth making within a draft, and what their rows cost."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from forerun.core.attention.tree import Tree
from forerun.core.spec_decode.merging import Calibration, Candidates

MOST_GUESSES = 7
_PRICED_PASSES, _PAIRS = 16, 256  # from one estimate of what rows cost to the next; and the timings that it has
_POWERS = np.arange(MOST_GUESSES + 1.0)[:, None] ** [1, 2]
_FIRST_CURVE, _BELIEF = np.array([0.06, 0.0]), np.diag([8.0, 400.0])  # a first guess at their factors, and its weight
_STALL = 0.15  # the most that one pair of passes may differ from the curve, in its log ratio
_DRIFT = 1.02  # the most that the machine is taken to slow down from one pass to the next
_LEAST_PRICE = 0.02  # of a pass, for each row
_FIRST_TRIALS, _RECENT = 12, 24  # of a helper's calls that were judged
_JUDGED, _RETRY = 4, 48  # helpers are judged once in so many passes; one that does not pay is asked once in so many


@dataclass
class _Record:
    """How much faster a helper's guesses have lately made a pass, after their own time."""

    gain: float = 0.0
    calls: int = 0  # that were judged


class Guessing:
    """What one proposer's passes have shown of their guesses and their cost. Times are in passes without guesses."""

    def __init__(self, helpers: int) -> None:
        self.calibration = Calibration(helpers + 1)  # the drafting proposer's own guesses come last
        self._records = [_Record() for _ in range(helpers)]
        self._curve = _FIRST_CURVE
        self._times: list[float] = np.exp(_POWERS @ _FIRST_CURVE).tolist()  # by the number of guesses
        self._last: tuple[int, float] | None = None  # the last pass's guesses and seconds, if those count
        self._pairs: deque[tuple[int, int, float]] = deque(maxlen=_PAIRS)  # two passes' guesses, and their log ratio
        self._seconds = math.inf  # of a pass without any
        self._passes = 0
        self._sizes: set[int] = set()

    def wants(self, helper: int) -> bool:
        record = self._records[helper]
        return record.gain > 0 or record.calls < _FIRST_TRIALS or not self._passes % _RETRY

    def judge(self, helper: int, offers: Mapping[int, Tree], reaches: Sequence[float], seconds: float) -> None:
        """Compare the `reaches` of a pass's guesses with what they would have been without one helper's call."""
        record = self._records[helper]
        if record.calls < _FIRST_TRIALS or not self._passes % _JUDGED:
            (others := Candidates(self.calibration)).merge(pair for pair in offers.items() if pair[0] != helper)
            without = sorted((node.reach for node in others.nodes), reverse=True)[: len(reaches)]
            gain = max(self._speeds(reaches, min(seconds / self._seconds, 1))) - max(self._speeds(without))
            record.calls += 1
            record.gain += (gain - record.gain) / min(record.calls, _RECENT)

    def count_pass(self, guesses: int, seconds: float, is_first: bool) -> None:
        """The first pass of a draft finds the caches cold, and the first of a size records its launches."""
        last, self._last = self._last, (guesses, seconds) if guesses in self._sizes and not is_first else None
        self._sizes.add(guesses)
        self._passes += 1
        if self._last:
            self._seconds = min(self._seconds * _DRIFT, seconds / self._times[guesses])
            if last and last[0] != guesses:
                self._pairs.append((last[0], guesses, math.log(seconds / last[1])))
        if self._pairs and not self._passes % _PRICED_PASSES:
            self._fit()

    def _fit(self) -> None:
        """Fit the log of a pass's time as a parabola in its guesses. Comparing neighbours leaves out any drift."""
        before, after, ratios = np.array(self._pairs).T
        changes = _POWERS[after.astype(int)] - _POWERS[before.astype(int)]
        expected = changes @ self._curve
        ratios = expected + (ratios - expected).clip(-_STALL, _STALL)
        normal = changes.T @ changes + _BELIEF
        self._curve = np.linalg.solve(normal, changes.T @ ratios + _BELIEF @ _FIRST_CURVE)
        self._times = np.exp(np.append(0, np.diff(_POWERS @ self._curve).clip(min=_LEAST_PRICE).cumsum())).tolist()

    def _speeds(self, reaches: Sequence[float], spent: float = 0) -> list[float]:
        pairs = zip(accumulate(reaches, initial=1.0), self._times, strict=False)
        return [tokens / (time + spent) for tokens, time in pairs]

    def worth_running(self, reaches: Sequence[float]) -> int:
        """Count the guesses, from the likeliest on, that give the most tokens in a second."""
        return (speeds := self._speeds(reaches)).index(max(speeds))
