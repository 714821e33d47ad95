"""The storage of recurrent layers: for each slot, one state and a ring of the latest rows' inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from forerun.core.device.hardware import zeros
from forerun.kernels.interface import Kernels, KVShape, StateShape, cdiv
from forerun.kernels.recurrent import StateLayer


@dataclass(frozen=True)
class StateRoom:
    """What a model's recurrent storage must have room for."""

    nodes: int = 0  # the most in a draft
    unfolded: int = 1  # a pass with at most so many committed rows of a request may be run again
    spare: int = 0  # places beyond the slots, for snapshots


NO_ROOM = StateRoom()


def paged(shapes: Sequence[KVShape]) -> tuple[KVShape, ...]:
    return tuple(shape for shape in shapes if not isinstance(shape, StateShape))


def recurrent(shapes: Sequence[KVShape]) -> tuple[StateShape, ...]:
    return tuple(shape for shape in shapes if isinstance(shape, StateShape))


def _padded(count: int) -> int:
    return cdiv(count, 16) * 16


def _sizes(shapes: Sequence[StateShape], room: StateRoom) -> tuple[list[int], int, list[int]]:
    """The numbers in each layer's state, the rows of the ring, and each layer's part of a row."""
    numbers = [shape.heads * _padded(shape.key_dim) * _padded(shape.value_dim) for shape in shapes]
    rows = max((shape.history for shape in shapes), default=0) + room.unfolded + room.nodes
    return numbers, rows, [_padded(shape.channels) for shape in shapes]


def bytes_per_state(shapes: Sequence[KVShape], room: StateRoom, kernels: Kernels) -> int:
    """The memory of one slot, or of one snapshot."""
    numbers, rows, channels = _sizes(recurrent(shapes), room)
    return 4 * sum(numbers) + rows * sum(channels) * kernels.dtype.itemsize


class RecurrentStates:
    """Every recurrent layer's storage, at *places*: the slots, and then the spare ones.

    After a step, a place can go on from the last committed row of its pass, or from any entry since.
    """

    def __init__(self, shapes: Sequence[StateShape], slots: int, room: StateRoom, kernels: Kernels) -> None:
        numbers, rows, channels = _sizes(shapes, room)
        self._slots, places = slots, slots + room.spare
        self._states = zeros((places, sum(numbers)), torch.float32, kernels.device)
        self.ring = zeros((places, rows, sum(channels)), kernels.dtype, kernels.device)
        self._folded = zeros((places, len(shapes)), torch.int64, kernels.device)
        parts = self._states[:slots].split(numbers, 1), self.ring[:slots].split(channels, 2), self._folded[:slots].T
        self.layers = [
            StateLayer(states.unflatten(1, (shape.heads, size // max(shape.heads, 1))), ring, folded, room.unfolded)
            for shape, size, states, ring, folded in zip(shapes, numbers, *parts, strict=True)
        ]

    def spare(self, index: int) -> int:
        return self._slots + index

    def copy(self, source: int, target: int) -> None:
        for table in (self._states, self.ring, self._folded):
            table[target].copy_(table[source])
