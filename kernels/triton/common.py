"""What the Triton kernels share.

Every offset starts from an int64, either a loaded index or `program`, so none can overflow 32 bits. Arguments that
change with the batch are not specialised on, or every new batch size would stall a step to compile.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor

INF = tl.constexpr(float("inf"))


def span(count: int, least: int = 16) -> int:
    """The length of a block that holds `count` values."""
    return max(1 << (count - 1).bit_length(), least)


class _Launcher:
    """A Triton kernel that is always launched with multiplies and adds fused."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._function[grid], enable_fp_fusion=True)  # its default differs between versions of Triton


def kernel(*varying: str) -> Callable[[Callable[..., None]], _Launcher]:
    """`triton.jit`, for a kernel whose `varying` arguments change in value or alignment with the batch."""
    return lambda function: _Launcher(triton.jit(function, do_not_specialize=varying))


@triton.jit
def program(axis: tl.constexpr) -> Value:
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def finite_or_zero(peak: Value) -> Value:
    """What to subtract before exponentiating, given a maximum that is -inf where there is nothing to weigh."""
    return tl.where(peak == -INF, 0.0, peak)
