"""The device, its kernels and its memory."""

import contextlib
import math
from pathlib import Path

import psutil
import torch
from torch import Tensor

from forerun.core.errors import ConfigError, ModelError
from forerun.kernels.interface import Kernels
from forerun.kernels.memory import lazy_zeros
from forerun.kernels.reference import ReferenceKernels


def choose_device(name: str, kernels: str) -> torch.device:
    if name == "auto":
        name = "cuda" if kernels != "cpu" and torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (name == kind or index.isdecimal())):
        raise ConfigError(f"setting 'device': {name!r} is not supported; choose auto, cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"setting 'device': PyTorch finds no {name!r}; choose cpu, or install a CUDA build of torch")
    if kernels == "triton":
        raise ConfigError("setting 'kernels': the Triton kernels are not available yet; choose auto, cpu or reference")
    if kernels == "cpu" and kind != "cpu":
        raise ConfigError(f"setting 'kernels': the cpu kernels cannot run on {name!r}; choose auto or reference")
    return torch.device(name)


def make_kernels(name: str, device: torch.device, weight_dtype: torch.dtype) -> Kernels:
    if device.type != "cpu":
        return ReferenceKernels(device, weight_dtype)
    if name == "reference":
        return ReferenceKernels(device, torch.float32)
    from forerun.kernels.cpu import CpuKernels  # importing numba takes half a second

    return CpuKernels()


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A buffer that on a CPU takes memory only as it is used."""
    if device.type == "cpu":
        return lazy_zeros(math.prod(shape), dtype).view(shape)
    return torch.zeros(shape, dtype=dtype, device=device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # there is no container, or it has no limit
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    return free


def require_memory(needed: int, device: torch.device, what: str, way_out: str) -> None:
    if needed > (free := free_bytes(device)):
        raise ModelError(
            f"{what} does not fit: it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB of {device.type} memory "
            f"are free; {way_out}"
        )
