"""Confidence intervals for a ratio of two rates that were timed in the same rounds.

Noise that slows both engines in a round cancels. What is left is still correlated from round to round, so its variance
is estimated from its slowest cosine waves alone (Lazarus, Lewis, Stock and Watson's equal-weighted cosine estimator).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Student's t for two-sided 95%, from 3 degrees of freedom up.
_T = dict(enumerate((3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160, 2.145, 2.131), 3))


class Rounds(NamedTuple):
    """What one engine did in each round."""

    tokens: NDArray[np.float64]
    seconds: NDArray[np.float64]


def speedup_interval(own: Rounds, plain: Rounds) -> list[float] | None:
    """The 95% interval of one rate over another, or None if there were too few rounds to tell."""
    # An engine that cannot pause runs ahead and then sits out, so such rounds are joined to its last turn.
    starts = np.flatnonzero((own.seconds > 0) | (own.tokens > 0))
    if (count := len(starts)) <= min(_T) or not all(part.any() for part in (*own, *plain)):
        return None
    starts[0] = 0
    parts = np.add.reduceat(np.array([*own, *plain]), starts, axis=1)
    signs, totals = np.array([1, -1, -1, 1]), parts.sum(1)
    influences = (signs / totals) @ parts  # of each round on the ratio's logarithm
    waves = min(max(int(0.4 * count ** (2 / 3)), min(_T)), max(_T))
    cosines = np.cos(np.pi / count * np.outer(np.arange(1, waves + 1), np.arange(count) + 0.5))
    margin = _T[waves] * math.sqrt(2 * np.mean((cosines @ influences) ** 2))
    centre = float(signs @ np.log(totals))
    return [math.exp(centre - margin), math.exp(centre + margin)]
