"""A native model with its matrices rounded to 4 bits, to draft for the model that it was made from."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from forerun.core.attention.buffers import InputBuffers, Segment
from forerun.core.attention.kv_cache import BlockTable, PagedKV, pages_for
from forerun.core.models.causal_lm import look_up
from forerun.core.models.native.model import NativeModel
from forerun.kernels.interface import Kernels, Matrix

_RESCORED = 6  # of each row's best tokens
_LEAST_IMPORTANCE = 0.05  # of the mean, as a few rows do not show every input that can matter


class _Substituting:
    """Stands for `kernels`, and multiplies by `choose(x, matrix)` where it is asked to by `matrix`."""

    def __init__(self, kernels: Kernels, choose: Callable[[Tensor, Matrix], Matrix], records: bool) -> None:
        self._kernels, self._choose, self._records = kernels, choose, records

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return self._kernels.record(operations) if self._records else operations

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._kernels.linear(x, self._choose(x, matrix), out)

    def gated_linear(self, x: Tensor, matrix: Matrix, gates: Tensor, out: Tensor) -> None:
        self._kernels.gated_linear(x, self._choose(x, matrix), gates, out)


class RoundedModel(NativeModel):
    """Shares all but its matrices with `model`. They are rounded by how large their inputs are on the tokens `ids`."""

    def __init__(self, model: NativeModel, ids: Sequence[int]) -> None:
        vars(self).update(vars(model))
        self._exact = kernels = model._kernels
        rounded: dict[int, Matrix] = {}  # by the id of the model's own, which the layers keep alive

        def round_once(x: Tensor, matrix: Matrix) -> Matrix:
            importance = x[1:].square().mean(0).nan_to_num(0, 0)  # the first position is unlike any other
            importance = importance / importance.mean().clamp(min=1e-30) + _LEAST_IMPORTANCE
            rounded[id(matrix)] = kernels.in_4_bits(matrix, importance)
            return rounded[id(matrix)]

        self._kernels = cast(Kernels, _Substituting(kernels, round_once, records=False))
        blocks = BlockTable(pages_for(len(ids)), 1, len(ids), kernels.device)
        blocks.reserve(0, len(ids))
        inputs = InputBuffers(len(ids), 0, blocks, kernels).fill([Segment(0, 0, ids)])
        self.forward(inputs, PagedKV(self.kv_layers, blocks, kernels), None, torch.empty(len(ids), self.vocab_size))
        self._kernels = cast(Kernels, _Substituting(kernels, lambda _, matrix: rounded[id(matrix)], records=True))

    def _project(self, normed: Tensor, out: Tensor) -> None:
        """The output layer suffers most from rounding, so the best few tokens are scored again with its own weights."""
        super()._project(normed, out)
        if len(out):
            best, _ = self._exact.top(out, min(_RESCORED, self.vocab_size))
            rows = look_up(self._exact, self._head, best.clamp_(0, self.vocab_size - 1).flatten())
            out.scatter_(1, best, (rows.view(*best.shape, -1) * normed[:, None]).sum(2))
