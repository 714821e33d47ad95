"""How a model's matrices and heads are divided among ranks."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

from torch import Tensor

from forerun.kernels.quantised import Quantised

Dealt = TypeVar("Dealt", bound=Tensor | Quantised)
_ALIGNED = 16  # GPU kernels load and store faster in multiples of this


def _divide(count: int, parts: int, unit: int = 1) -> list[range]:
    """The first part is never the larger, as rank 0 has more to hold."""
    starts = [count // unit * part // parts * unit for part in range(parts)]
    return [range(start, end) for start, end in pairwise([*starts, count])]


def divide_outputs(count: int, ranks: int) -> list[range]:
    """Each rank's outputs of a matrix."""
    return _divide(count, ranks, _ALIGNED if count >= ranks * _ALIGNED**2 else 1)


def divide_heads(query_heads: int, kv_heads: int, ranks: int) -> tuple[list[range], list[range]]:
    """Each rank's query heads and KV heads. If the KV heads are too few, several ranks keep the same one."""
    group = query_heads // kv_heads
    if ranks <= kv_heads:
        keys = _divide(kv_heads, ranks)
        return scaled(keys, group), keys
    queries, keys = [], []
    for head, keepers in enumerate(_divide(ranks, kv_heads)):
        queries += [range(head * group + one.start, head * group + one.stop) for one in _divide(group, len(keepers))]
        keys += [range(head, head + 1)] * len(keepers)
    return queries, keys


def scaled(parts: Sequence[range], factor: int) -> list[range]:
    return [range(part.start * factor, part.stop * factor) for part in parts]


class Shard:
    """One rank's place among those that hold a model. This base is the only rank, and so exchanges nothing."""

    rank, size = 0, 1

    def deal(self, read: Callable[[], Dealt], parts: Sequence[range]) -> Dealt:
        """Return this rank's rows, of each rank's `parts`, of a tensor. Only rank 0 calls `read`."""
        return read()

    def gather(self, own: Tensor, parts: Sequence[range], out: Tensor) -> None:
        """Fill `out` [T, width] with each rank's `own` contiguous [T, len(parts[rank])] columns."""


WHOLE = Shard()
