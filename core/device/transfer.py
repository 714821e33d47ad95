"""Moves values between the host and the device. Only `wait` and `mark`'s result wait for the device."""

from collections.abc import Callable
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
