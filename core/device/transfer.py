"""Moves values between the host and the device. Only `wait` and `mark`'s result wait for the device."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor


def integers(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int64))


def floats(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float32))


def _staged(source: Tensor, device: torch.device) -> Tensor:
    # Pinned afresh each time: PyTorch keeps that memory until the copy is done, however far the host runs ahead.
    return source.pin_memory() if source.device.type != device.type == "cuda" else source


def upload(source: Tensor, device: torch.device) -> Tensor:
    return _staged(source, device).to(device, non_blocking=device.type == "cuda")


def copy_into(target: Tensor, source: Tensor) -> None:
    target.copy_(_staged(source, target.device), non_blocking=target.device.type == "cuda")


class StaticInputs:
    """Buffers on the device for inputs of fixed shapes. The integers share one, so that one upload brings them all."""

    def __init__(self, like: Sequence[Tensor | None], device: torch.device) -> None:
        sizes = {index: x.numel() for index, x in enumerate(like) if x is not None and x.dtype == torch.int64}
        # Each begins at a multiple of 16 bytes, or Triton would compile its kernels again for another alignment.
        starts = [0, *accumulate(size + size % 2 for size in sizes.values())]
        self._places = {index: slice(at, at + size) for (index, size), at in zip(sizes.items(), starts, strict=False)}
        self._integers = torch.empty(starts[-1], dtype=torch.int64, device=device)
        self.buffers = [None if x is None else self._buffer(index, x) for index, x in enumerate(like)]

    def _buffer(self, index: int, like: Tensor) -> Tensor:
        if index in self._places:
            return self._integers[self._places[index]].view(like.shape)
        return torch.empty(like.shape, dtype=like.dtype, device=self._integers.device)

    def fill(self, inputs: Sequence[Tensor | None]) -> None:
        packed = {index: x for index in self._places if (x := inputs[index]) is not None and not x.is_cuda}
        if packed:
            values = np.zeros(self._integers.shape, np.int64)
            for index, source in packed.items():
                values[self._places[index]] = source.numpy().ravel()
            copy_into(self._integers, torch.from_numpy(values))
        # The others come second, as that upload covers the places of integers that are on the device already.
        for index, (target, other) in enumerate(zip(self.buffers, inputs, strict=True)):
            if target is not None and other is not None and index not in packed:
                copy_into(target, other)


def download(source: Tensor) -> Tensor:
    """Start a copy to the host, whose result may be read after the next `wait`."""
    return source.to("cpu", non_blocking=True)


def mark(device: torch.device) -> Callable[[], None]:
    """Return a function that waits for the work queued so far, and not for any that is queued later."""
    if device.type != "cuda":
        return lambda: None
    done = torch.cuda.Event()
    done.record(torch.cuda.current_stream(device))
    return done.synchronize


def wait(device: torch.device) -> None:
    mark(device)()
