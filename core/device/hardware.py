"""The device, its kernels and its memory."""

import contextlib
import math
from pathlib import Path

import psutil
import torch
from torch import Tensor

from forerun.core.errors import ModelError, logger, setting_error
from forerun.kernels.interface import Kernels
from forerun.kernels.memory import lazy_zeros
from forerun.kernels.reference import ReferenceKernels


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


def make_kernels(name: str, device: torch.device, weight_dtype: torch.dtype) -> Kernels:
    dtype = torch.float32 if device.type == "cpu" else weight_dtype
    if name == "reference":
        return ReferenceKernels(device, dtype)
    if name == "triton":
        from forerun.kernels.triton import TritonKernels

        return TritonKernels(device, dtype)
    from forerun.kernels.cpu import CpuKernels  # importing numba takes half a second

    return CpuKernels()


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
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # there is no container, or it has no limit
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    return free


def total_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def used_bytes(device: torch.device) -> int:
    """The memory that this process uses on the device."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def require_memory(needed: int, device: torch.device, what: str, way_out: str, free: int | None = None) -> None:
    if needed > (free := free_bytes(device) if free is None else free):
        raise ModelError(
            f"{what} does not fit: it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of {device.type} memory "
            f"are free; {way_out}"
        )
