"""Host memory that is taken from the system only as it is written."""

import contextlib
import mmap
import sys

import torch
from torch import Tensor

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names MAP_NORESERVE only from 3.13


def lazy_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """A page-aligned vector of zeros, returned to the system when its last view is dropped."""
    size = max(count, 1) * dtype.itemsize
    if sys.platform == "win32":
        mapping = mmap.mmap(-1, size)
    else:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    if sys.platform == "linux":
        # Streaming through small pages spends much of its time on address translation.
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=dtype)[:count]
