"""Decoder layers of a native family that a head runs on rows of its own."""

import dataclasses
from dataclasses import dataclass

from torch import Tensor

from forerun.core.attention.buffers import Places
from forerun.core.models.loaded import Placed
from forerun.core.models.native.forward import Buffers, Pass
from forerun.core.models.native.stack import Stack
from forerun.core.models.shard import WHOLE
from forerun.kernels.interface import ENTRY, Kernels, KVShape


@dataclass(frozen=True)
class HeadDecoder:
    """Some decoder layers and a final norm, made by `DecoderLoader.decoder`. They take a row for each place."""

    _kernels: Kernels
    _buffers: Buffers
    _stack: Stack
    _kv_layers: tuple[KVShape, ...]  # the proposer's, up to its own
    _reads_target: bool
    _max_context: int

    def __call__(self, x: Tensor, places: Places) -> Tensor:
        """Run the layers on `x` [T, hidden_size], caching its keys and values, and return the normed result."""
        self._stack.run(step := self._begin(x, places), {})
        return step.buffer("normed", x.shape[1]).clone()

    def store(self, x: Tensor, places: Places) -> None:
        """Do only what it takes to cache the keys and values, for rows whose result is not needed."""
        if not self._reads_target:
            self._stack.run(self._begin(x, places), {}, only_kv=True)

    def _begin(self, x: Tensor, places: Places) -> Pass:
        step, width = self._step(places), len(self._stack.final_norm.weight)
        if x.shape != (count := len(step.rows.slots), width):
            raise ValueError(f"a decoder needs a row of {width} for each of {count} places, not {list(x.shape)}")
        step.buffer("residual", width).copy_(x)
        return step

    def _step(self, places: Places) -> Pass:
        placed: object = places
        if not isinstance(placed, Placed) or placed.kv.shapes[: len(self._kv_layers)] != self._kv_layers:
            raise ValueError("a decoder needs the places of a TensorProposer with Needs(kv_layers=head.kv_layers)")
        if placed.reach > self._max_context:
            raise ValueError(f"Needs.max_context plus Needs.lookahead must be at most the target's {self._max_context}")
        if not self._reads_target:
            return Pass(self._kernels, WHOLE, placed.rows, placed.kv, self._buffers)
        if not (placed.block and placed.target_kv) or placed.rows.branching:
            raise ValueError("a decoder with target_kv runs only at places from Frontier.place, in a chain, with taps")
        # The target has run only the committed rows. A window ends at the last key that is seen.
        committed = placed.rows.segments[:, ENTRY, None].expand(-1, placed.block).flatten()
        rows = dataclasses.replace(placed.rows, seen=placed.rows.seen.minimum(committed))
        return Pass(self._kernels, WHOLE, rows, placed.target_kv, self._buffers)
