"""What the Triton kernels share.

Every offset starts from an int64, either a loaded index or `program`, so none can overflow 32 bits. Arguments that
change with the batch are not specialised on, or every new batch size would stall a step to compile.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor

INF = tl.constexpr(float("inf"))


def span(count: int, least: int = 16) -> int:
    """The length of a block that holds `count` values."""
    return max(1 << (count - 1).bit_length(), least)


@cache
def _is_hopper_or_later(_device: int) -> bool:
    target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and target.arch >= 90


def on_hopper() -> bool:
    """Whether kernels are compiled for an NVIDIA GPU of compute capability 9.0 or more."""
    return not triton.knobs.runtime.interpret and _is_hopper_or_later(triton.runtime.driver.active.get_current_device())


class _Launcher:
    """A Triton kernel with the options that all of its launches share."""

    def __init__(self, function: Any, fused: bool) -> None:
        self._function = function
        self._options = {"enable_fp_fusion": fused}  # its default differs between versions of Triton
        self._starts_early = "EARLY" in function.arg_names

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        if not self._starts_early:
            return partial(self._function[grid], **self._options)
        early = {"EARLY": True, "launch_pdl": True} if on_hopper() else {"EARLY": False}
        return partial(self._function[grid], **self._options, **early)


def kernel(*varying: str, fused: bool = True) -> Callable[[Callable[..., None]], _Launcher]:
    """`triton.jit`, for a kernel whose `varying` arguments change in value or alignment with the batch.

    If `fused`, the compiler may join a multiply and an add, which it does differently for each shape of tile. A kernel
    whose last parameter is EARLY may start before the one before it has ended, and must call `await_inputs`.
    """
    return lambda function: _Launcher(triton.jit(function, do_not_specialize=varying), fused)


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Wait for every earlier kernel to end. Until then, a kernel must touch no memory but weights."""
    if EARLY:
        tl.extra.cuda.gdc_wait()


@triton.jit
def start_next(EARLY: tl.constexpr) -> None:
    """Let the next kernel start and wait, which hides the time of its launch (programmatic dependent launch)."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def program(axis: tl.constexpr) -> Value:
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def finite_or_zero(peak: Value) -> Value:
    """What to subtract before exponentiating, given a maximum that is -inf where there is nothing to weigh."""
    return tl.where(peak == -INF, 0.0, peak)
