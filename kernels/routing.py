"""The data that the kernels of a mixture of experts share.

Each of T rows *picks* K of E experts. The picks are sorted by expert, and then by row, and a pick's index in that order
is its *place*. Whatever is computed for a pick lies at its place, so each expert's rows are neighbours.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

SIGMOID_EPS = 1e-6  # is added to the sum of sigmoid scores, which may be 0, before they are divided by it


@dataclass(frozen=True)
class Router:
    """How a row's logits choose and weigh its experts. Of equal scores the first wins, and NaN is the least."""

    sigmoid: bool = False  # the scores are the logits' sigmoids, and otherwise their softmax
    renormalise: bool = True  # over the experts that were picked
    bias: Tensor | None = None  # [E] float32, which is added to the scores only to choose
    scales: Tensor | None = None  # [E] float32, which multiply the weights at the end


@dataclass(frozen=True)
class Routes:
    """Where a pass's rows go. All are contiguous. Padding picks nothing: its experts and places are -1."""

    experts: Tensor  # [T, K], best first
    weights: Tensor  # [T, K] float32
    places: Tensor  # [T, K]
    rows: Tensor  # [T * K] the row at each place that is taken
    tiles: Tensor  # [4 * T * K] the number of tiles, then each one's expert, first place and number of places


class Clamp(NamedTuple):
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), with gate <= limit and |up| <= limit."""

    limit: float
    alpha: float


def most_tiles(routes: Routes, experts: int, height: int) -> int:
    """Bound the tiles of a pass, whatever its rows pick. A *tile* is up to `height` places of one expert."""
    picks = routes.places.numel()
    woken = min(experts, picks)
    return woken if len(routes.places) <= height else woken + (picks - woken) // height
