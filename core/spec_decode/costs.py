"""What a pass and a draft cost on this machine, learnt from the steps as they run.

Both are Kalman filters on the logarithm of the time. A machine's speed drifts by more than one row costs, so averages
by row count would mislead; a filter tells the drift from the shape by comparing neighbouring steps.

Timings wait in a list until a cost is asked for. A pass empties the processor's caches, so NumPy calls that are made
in every step cost several times what they do together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.core.device.graphs import padded_rows

Array: TypeAlias = NDArray[np.float64]

_FORGETTING = 5e-4  # of what is known, at each step
_STALL = 2.0  # standard deviations; a step that is slower still was held up by something else
_OUTLIER = 4  # times the noise of a timing
_DISPROOF = math.log(2.5)  # a pass that is so much quicker than expected disproves the curve
_TICK = 1e-7  # seconds; a coarse clock may show none
_SAME_SIZE = 4  # of a run of like passes, so many are priced: the others would only repeat them, at a cost
_SETTLING = 3  # a proposer's first calls also compile code and touch memory

# A pass takes about level * hypot(1, rows / knee): the weights' traffic, until arithmetic overtakes it. Tiles add steps
# to that curve, which are learnt as a factor at each of these row counts. In a graph, the rows are those of the bucket.
# Beside a GPU, the host's work for each real row adds a share of the level. In a mixture of experts the traffic is not
# 1: each real row adds `waking` to it at first, and e times less after every `span` rows, as few experts remain asleep.
_KNOTS = np.log([*range(1, 17), 18, 20, 24, 28, 32, 40, 48, 64, 96, 128, 192, 256, 512, 4096])
_LEVEL, _KNEE, _STEPS, _WAKING, _SPAN, _HOST = 0, 1, slice(2, -3), -3, -2, -1
_ROUTED = 0.6  # a first guess at the share of one row's traffic that is its experts'


@dataclass(frozen=True)
class Pricing:
    """What is assumed of a kind of device before anything has been timed."""

    knee: float  # a first guess at the rows from which arithmetic bounds a pass
    steps: float  # how far tiles may bend the curve. This and the next two are deviations of the log time.
    noise: float  # of one pass
    drift: float  # of the machine's speed, from one pass to the next
    least_price: float  # tokens for a row, however free it seems: a smaller cost is lost in the clock's noise
    probe_chance: float  # nodes that are less likely are not probed
    host_share: float = 0  # a first guess at the host's work for a row, in passes, if it is apart from the device's
    least_reading: int = 0  # rows; a proposer reads fewer no sooner, as launching its kernels takes the time
    explores: bool = False  # trials also draft fewer nodes than planned, and nodes that seem too dear
    graphs: bool = False  # decode passes are padded to buckets, and replayed
    picked: float = 0  # the share of a layer's experts that one row wakes, if the model has any


_CPU = Pricing(knee=7, steps=0.15, noise=0.06, drift=0.025, least_price=0.03, probe_chance=0.1)
_GPU = Pricing(
    knee=200,
    steps=0.05,
    noise=0.03,
    drift=0.01,
    least_price=0.002,
    probe_chance=0.01,
    host_share=0.002,
    least_reading=256,
    explores=True,
)
PRICINGS = {  # by the device's type, and whether passes are captured
    ("cpu", False): _CPU,
    ("cpu", True): _CPU,
    ("cuda", False): _GPU,
    ("cuda", True): replace(_GPU, graphs=True),
}


def share_of_experts(config: Any) -> float:
    """Find `Pricing.picked` in a transformers text config, whose names differ between families."""

    def first(*names: str) -> int:
        return next((value for name in names if type(value := getattr(config, name, None)) is int), 0)

    count = first("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    top_k = first("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk")
    return top_k / count if 0 < top_k < count and getattr(config, "enable_moe_block", True) else 0


@cache
def _bucket(rows: float) -> int:
    return padded_rows(int(rows), 2 * int(rows))


class _Filter:
    """An extended Kalman filter that slowly forgets, and that limits the effect of one slow timing."""

    def __init__(self, mean: Array, prior: Array) -> None:
        self.mean = mean
        self.covariance, self._prior = prior.copy(), prior

    def correct(self, gradient: Array, surprise: float, noise: float) -> None:
        self.covariance += (self._prior - self.covariance) * _FORGETTING
        spread = self.covariance @ gradient
        variance = float(gradient @ spread) + noise**2
        self.mean += spread * (min(surprise, _STALL * math.sqrt(variance)) / variance)
        self.covariance -= np.outer(spread, spread / variance)


class PassCost:
    """The time of a step, less its drafting, by its number of rows."""

    def __init__(self, pricing: Pricing) -> None:
        self._pricing = pricing
        self._first_guess = np.zeros(5 + len(_KNOTS))
        self._first_guess[_KNEE] = math.log(pricing.knee)
        self._prior = np.eye(5 + len(_KNOTS))
        self._prior[_KNEE, _KNEE] = self._prior[_WAKING, _WAKING] = self._prior[_SPAN, _SPAN] = 0.7**2
        self._prior[_STEPS, _STEPS] = pricing.steps**2 * np.exp(-abs(_KNOTS[:, None] - _KNOTS) / 2)
        self._filter = _Filter(self._first_guess.copy(), self._prior)
        self._requests = self._knot = 0  # of the last pass that was priced
        self._slow: dict[int, float] = {}  # by knot: the seconds of its last pass, if that was far slower than expected
        self._waiting: list[tuple[int, int, float, bool]] = []
        self._repeats = 0  # of the size of the last that waits

    def _log_seconds(self, rows: Array) -> tuple[Array, Array]:
        """Return the estimated log time for each number of rows, and its gradient in the filter's state."""
        mean = self._filter.mean
        each = np.arange(len(rows))
        host = rows * (self._pricing.host_share * math.exp(mean[_HOST]))
        picked, waking = self._pricing.picked, _ROUTED * math.exp(mean[_WAKING])
        spans = (rows - 1) * (picked / math.exp(mean[_SPAN]))
        most = waking * math.exp(mean[_SPAN]) * (1 / picked - 1) if picked else 0
        woken = -most * np.expm1(-spans)
        if self._pricing.graphs:
            rows = np.array([*map(_bucket, rows.tolist())], float)
        place = np.interp(np.log(rows), _KNOTS, np.arange(len(_KNOTS)))
        below = np.minimum(place.astype(int), len(_KNOTS) - 2)
        gradient = np.zeros((len(rows), len(mean)))
        gradient[:, _LEVEL] = 1
        gradient[each, below + 2], gradient[each, below + 3] = below + 1 - place, place - below
        arithmetic = rows / math.exp(mean[_KNEE])
        device = np.hypot(1 + woken, arithmetic)
        value = gradient @ mean + np.log(whole := device + host)
        gradient[:, _HOST] = host / whole
        gradient[:, _KNEE] = -(arithmetic**2) / (device * whole)
        by_traffic = (1 + woken) / (device * whole)
        gradient[:, _WAKING], gradient[:, _SPAN] = by_traffic * woken, by_traffic * (woken - (most - woken) * spans)
        return value, gradient

    def record(self, rows: int, requests: int, seconds: float, with_prompt: bool) -> None:
        # A pass with a prompt is not replayed, so it says little of those that are.
        if with_prompt and self._pricing.graphs:
            return
        self._repeats = self._repeats + 1 if self._waiting and self._waiting[-1][:2] == (rows, requests) else 0
        if self._repeats >= _SAME_SIZE:  # those at its ends stay, to be compared with their neighbours
            del self._waiting[-_SAME_SIZE // 2]
        self._waiting.append((rows, requests, max(seconds, _TICK), with_prompt))

    def _learn(self) -> None:
        waiting, self._waiting = self._waiting, []
        before = self._filter.mean.copy()
        values, gradients = self._log_seconds(np.array([rows for rows, *_ in waiting], float))
        for index, (rows, requests, seconds, with_prompt) in enumerate(waiting):
            gradient = gradients[index]
            surprise = math.log(seconds) - values[index] - gradient @ (self._filter.mean - before)
            if not self._requests or (surprise < -_DISPROOF and not with_prompt):
                # Noise only adds time, so a pass this quick shows that what has been learnt is wrong.
                self._start_from(rows, requests, seconds)
                self._waiting = waiting[index + 1 :]
                return
            self._price(gradient, surprise, requests, seconds, with_prompt)

    def _price(self, gradient: Array, surprise: float, requests: int, seconds: float, with_prompt: bool) -> None:
        """Correct the curve by one pass, whose log time was `surprise` above the estimate."""
        knot = int(gradient[_STEPS].argmax())
        noise = 0.3 if with_prompt else self._pricing.noise
        earlier = self._slow.pop(knot, None)
        if surprise > _OUTLIER * noise:  # it may be a stall, so it takes two in a row, and the quicker one counts
            self._slow[knot] = seconds
            if earlier is None:
                return
            surprise += min(math.log(earlier / seconds), 0)
        covariance = self._filter.covariance
        if abs(surprise) > _OUTLIER * noise:
            # Either the machine's speed has changed, or the curve has a step somewhere between this size and the last.
            covariance[_LEVEL, _LEVEL] += surprise**2 / 2
            if knot != self._knot and requests == self._requests and not with_prompt:
                for place in range(min(knot, self._knot) + 1, max(knot, self._knot) + 1):
                    beyond = slice(place, None) if knot > self._knot else slice(place)
                    covariance[_STEPS, _STEPS][beyond, beyond] += surprise**2 / 2
        # Other requests bring other contexts, which shift the level and say little about the shape.
        covariance[_LEVEL, _LEVEL] += (self._pricing.drift if requests == self._requests else 0.15) ** 2
        self._filter.correct(gradient, surprise, noise)
        self._requests = requests
        self._knot = knot

    def _start_from(self, rows: int, requests: int, seconds: float) -> None:
        """Drop what has been learnt, and take the order of magnitude from one pass."""
        self._filter = _Filter(self._first_guess.copy(), self._prior)
        [value], [gradient] = self._log_seconds(np.array([rows], float))
        self._filter.mean[_LEVEL] = math.log(seconds) - value
        self._knot = int(gradient[_STEPS].argmax())
        self._requests = requests
        self._slow.clear()

    def curve(self, rows: int, extra: int, optimism: float = 0) -> tuple[float, Array]:
        """Return the seconds that `rows` take, and what 0 to `extra` more would add, less `optimism` deviations."""
        while self._waiting:
            self._learn()
        value, gradient = self._log_seconds(np.arange(rows, rows + extra + 1.0))
        gradient = gradient - gradient[0]
        doubt = np.sqrt(np.maximum((gradient @ self._filter.covariance * gradient).sum(1), 0))
        seconds = math.exp(value[0])
        return seconds, seconds * np.expm1(value - value[0] - optimism * doubt)


class DraftCost:
    """Models a proposer's time as a constant plus costs for each request, each level of depth and each node."""

    def __init__(self, pricing: Pricing) -> None:
        self._least_reading = pricing.least_reading
        self._filter = _Filter(np.full(4, math.inf), np.eye(4))
        self._calls = 0
        self._waiting: list[tuple[int, int, int, float]] = []
        self._per_row_read = 0.0  # when it catches up with a prompt

    def record(self, sizes: Sequence[int], seconds: float) -> None:
        self._waiting.append((len(sizes), max(sizes), sum(sizes), max(seconds, _TICK)))

    def _learn(self, amounts: Array, seconds: float) -> None:
        self._calls += 1
        if self._calls <= _SETTLING:
            self._filter.mean = np.minimum(self._filter.mean, np.log(seconds / 4 / np.maximum(amounts, 1)))
            return
        parts = np.exp(self._filter.mean) * amounts
        self._filter.covariance += 0.05**2
        self._filter.correct(parts / parts.sum(), math.log(seconds / parts.sum()), 0.25)

    def record_reading(self, rows: int, seconds: float) -> None:
        old, new = self._per_row_read, seconds / max(rows, self._least_reading)
        self._per_row_read = min(new, 1.3 * old) if old else new  # noise only ever adds time

    def reading_seconds(self, rows: int) -> float:
        return max(rows, self._least_reading) * self._per_row_read if rows > 0 else 0.0

    def seconds(self, requests: int, longest: Array, nodes: Array) -> Array:
        """Return the estimated time of a call, or 0 until a few calls have been timed."""
        for *amounts, seconds in self._waiting:
            self._learn(np.array([1, *amounts], float), seconds)
        self._waiting.clear()
        call, request, deep, node = np.exp(self._filter.mean) if self._calls >= _SETTLING else np.zeros(4)
        return call + request * requests + deep * longest + node * nodes
