"""A decoder's blocks and its final norm, without its embedding and output layer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from forerun.core.models.native.architecture import Residual, Run
from forerun.core.models.native.forward import Pass
from forerun.core.models.native.loader import Loader
from forerun.kernels.interface import Norm


class _Loaded(NamedTuple):
    """A `Residual` with its weights."""

    norm: Norm
    reads_normed: bool
    run: Run
    post_norm: Norm | None
    scalar: float


def _load(one: Residual, loader: Loader) -> _Loaded:
    width = loader.hidden_size
    return _Loaded(
        loader.norm(one.norm, width) if one.norm else loader.bare_norm(width),
        bool(one.norm),
        one.layer.load(loader),
        loader.norm(one.post_norm, width) if one.post_norm else None,
        loader.vector(one.scalar, loader.everywhere(1)).item() if one.scalar else 1.0,
    )


class Stack:
    """Loaded blocks, which take a pass from its buffer "residual" to its buffer "normed"."""

    def __init__(self, blocks: Iterable[Sequence[Residual]], final_norm: str, loader: Loader) -> None:
        self._width = loader.hidden_size
        self.final_norm = loader.norm(final_norm, self._width)
        self._blocks = [[_load(one, loader) for one in block] for block in blocks]

    def run(self, step: Pass, tapped: Mapping[int, Tensor], only_kv: bool = False) -> None:
        """`tapped` gets the stream as it enters some blocks, or the final norm. `only_kv` stops at the last keys."""
        residual, normed, delta = (step.buffer(name, self._width) for name in ("residual", "normed", "delta"))
        add_and_norm = step.kernels.add_rms_norm
        stream, pending, scalar = residual, None, 1.0  # a layer's result is added to the stream by the next norm
        for index, block in enumerate(self._blocks):
            total = tapped.get(index, residual)
            for one in block:
                add_and_norm(stream, pending, one.norm, total, normed, scalar)
                if only_kv and block is self._blocks[-1]:
                    one.run(replace(step, storing=True), normed, delta)
                    return
                one.run(step, normed if one.reads_normed else total, delta)
                stream, pending, scalar, total = total, delta, one.scalar, residual
                if one.post_norm:
                    pending = step.buffer("normed delta", self._width)
                    add_and_norm(delta, None, one.post_norm, delta, pending)
        add_and_norm(stream, pending, self.final_norm, tapped.get(len(self._blocks), residual), normed, scalar)
