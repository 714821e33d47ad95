"""Reads the tensors in a safetensors file or a pickle, of which only tensors and plain values are built."""

import hashlib
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from forerun.core.errors import ModelError
from forerun.kernels.quantised import Weight

TensorReaders = dict[str, Callable[[], Tensor]]  # by name; each reads its tensor when called
WeightReaders = dict[str, Callable[[], Weight]]  # likewise, where a matrix may be quantised
_WRAPPER = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_LFS_POINTER = b"version https://git-lfs"


def unwrapped(readers: TensorReaders) -> TensorReaders:
    """Drop from each name what torch.compile, activation checkpointing, FSDP and DDP have put into it."""
    readers = {_WRAPPER.sub("", name): read for name, read in readers.items()}
    if all(name.startswith("module.") for name in readers):
        return {name.removeprefix("module."): read for name, read in readers.items()}
    return readers


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"{path} is only a pointer to the weights; fetch them with `git lfs pull`") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror or error}); check the file's permissions") from error
    except Exception as error:
        refuse_lfs_pointer(path)
        pickled = "" if path.suffix == ".safetensors" else ", or is a pickle that cannot be read safely"
        raise ModelError(f"{path} is damaged{pickled}; download it again, or save it again as safetensors") from error


def stamp_of(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_mtime_ns, status.st_size


def sampled_digest(text: str, paths: Iterable[Path]) -> str:
    """Hash `text`, and samples from all over the files."""
    digest = hashlib.sha256(text.encode())
    for path in paths:
        with path.open("rb") as file:
            for offset in range(0, size := path.stat().st_size, size // 1024 + 1):
                file.seek(offset)
                digest.update(file.read(256))
    return digest.hexdigest()


def _read_tensor(path: Path, stamp: tuple[int, int], mapped: bool, name: str) -> Tensor:
    # Opened anew for each tensor: one lasting map would count as a second copy of the model in memory.
    backend: Any = "mmap" if mapped else "pread"
    with _reading(path), safe_open(path, "pt", backend=backend) as file:
        if stamp_of(path) != stamp:  # a training run may publish at any time
            raise ModelError(f"{path} was replaced while it was being loaded; load it again")
        return file.get_tensor(name)


def _open(path: Path, mapped: bool, at_once: bool) -> TensorReaders:
    if path.suffix != ".safetensors":
        with warnings.catch_warnings(action="ignore"):  # torch advises on pickle protocols
            stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: value.detach for name, value in stored.items() if isinstance(value, Tensor)}
    read = partial(_read_tensor, path, stamp_of(path), mapped)
    with safe_open(path, "pt", backend="mmap" if at_once else "pread") as file:
        return {name: file.get_tensor(name).detach if at_once else partial(read, name) for name in file.keys()}  # noqa: SIM118


def open_tensors(paths: Iterable[Path], mapped: bool, at_once: bool) -> TensorReaders:
    """Return a reader for each stored tensor, so that only one need be in memory at a time.

    A `mapped` tensor spares a copy, but must not be kept, as it changes with its file. `at_once` maps each file only
    once, for a caller that holds all the tensors together.
    """
    readers: TensorReaders = {}
    for path in paths:
        with _reading(path):
            readers |= _open(path, mapped, at_once)
    return unwrapped(readers)
