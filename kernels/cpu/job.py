"""One call of a CPU kernel, as data."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Job:
    """A kernel launch: `function(arguments, task, scratch)` runs once for each task, on any thread and in any order."""

    function: Callable[..., None] | int  # a numba kernel, or the address of compiled code
    tasks: int
    arguments: tuple[Tensor | int | float | None, ...]  # passed as 64-bit words: a tensor as its address, None as 0
    scratch: int = 0  # float32 values of working space that one task needs
