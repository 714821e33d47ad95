"""The device, its kernels, its threads and its memory."""

import contextlib
import math
import os
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.core.device import cgroups
from forerun.core.errors import ModelError, logger, setting_error
from forerun.kernels.interface import Kernels
from forerun.kernels.memory import lazy_zeros
from forerun.kernels.reference import ReferenceKernels

_BFLOAT16_WIDTH = 256  # narrower matrices take a CPU longer to convert than to multiply


def choose_device(name: str, kernels: str) -> torch.device:
    if name == "auto":
        name = "cuda" if kernels != "cpu" and torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (name == kind or index.isdecimal())):
        raise setting_error("device", f"{name!r} is not supported; choose auto, cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise setting_error("device", f"PyTorch finds no {name!r}; choose cpu, or install a CUDA build of torch")
    if kernels == "cpu" and kind != "cpu":
        raise setting_error("kernels", f"the cpu kernels cannot run on {name!r}; choose auto or reference")
    return torch.device(kind, int(index or torch.cuda.current_device())) if kind == "cuda" else torch.device(name)


def choose_kernels(name: str, device: torch.device) -> str:
    if name == "auto" and device.type == "cpu":
        return "cpu"
    if name not in ("auto", "triton"):
        return name
    try:
        import triton
    except ImportError:
        if name == "triton":
            raise setting_error("kernels", "Triton is not installed; install it, or choose auto") from None
        logger.warning("Triton is not installed, so the GPU runs the slow reference kernels")
        return "reference"
    if device.type == "cpu" and not triton.knobs.runtime.interpret:
        raise setting_error(
            "kernels",
            "the Triton kernels need a CUDA device; choose auto, "
            "or start with TRITON_INTERPRET=1 to run them, very slowly, on a CPU",
        )
    return "triton"


def multiplies_bfloat16(device: torch.device, width: int) -> bool:
    """Whether that is quicker for matrices of this width. Without its instructions, it is many times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(False)
    return width >= _BFLOAT16_WIDTH and torch.cpu._is_avx512_bf16_supported()


def make_kernels(
    name: str, device: torch.device, weight_dtype: torch.dtype, batch_invariant: bool = False, quantised: bool = False
) -> Kernels:
    """Beside `quantised` weights a float32 KV cache would take much of a step, so the CPU kernels use float16."""
    dtype = torch.float32 if device.type == "cpu" else weight_dtype
    if name == "reference":
        return ReferenceKernels(device, dtype)
    if name == "triton":
        from forerun.kernels.triton import TritonKernels

        return TritonKernels(device, dtype, batch_invariant)
    from forerun.kernels.cpu import CpuKernels  # importing numba takes half a second

    return CpuKernels(small_cache=quantised)


def usable_cores() -> int:
    """How many cores this process can keep busy, given its affinity and any container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(min([allowed, *cgroups.cpu_quotas()])), 1)


def fit_threads() -> None:
    """Lower PyTorch's threads, which our kernels share, to the usable cores. PyTorch counts those of the host."""
    # A variable is the user's own choice, and so is a count above the host's, which is no default.
    chosen = any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    if not chosen and (cores := usable_cores()) < torch.get_num_threads() <= (os.cpu_count() or 1):
        torch.set_num_threads(cores)


def current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` the thread's current one, which is where Triton launches and graphs replay."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A buffer that on a CPU takes memory only as it is used."""
    if device.type == "cpu":
        return lazy_zeros(math.prod(shape), dtype).view(shape)
    return torch.zeros(shape, dtype=dtype, device=device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    import psutil  # an engine on a GPU runs without it

    return min([psutil.virtual_memory().available, *(free for _, free in cgroups.memory_limits())])


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in cgroups.memory_limits())])


def used_bytes(device: torch.device) -> int:
    """The memory that this process uses on the device."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    import psutil

    return psutil.Process().memory_info().rss


@dataclass
class Holding:
    """One device's memory, and what an engine takes of it, in bytes."""

    total: int
    free: int
    used: int
    per_token: int = 0  # in the pages that are kept for a whole request
    per_window_token: int = 0  # in those of sliding windows
    per_slot: int = 0  # in recurrent states
    per_snapshot: int = 0  # of the target's


def require_memory(needed: int, device: torch.device, what: str, way_out: str, free: int | None = None) -> None:
    if needed > (free := free_bytes(device) if free is None else free):
        raise ModelError(
            f"{what} does not fit: it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of {device.type} memory "
            f"are free; {way_out}"
        )
