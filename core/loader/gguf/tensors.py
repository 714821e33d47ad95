"""Reads a GGUF file's tensors."""

import math
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from forerun.core.errors import ModelError
from forerun.core.loader.gguf.blocks import BLOCK_TYPES
from forerun.core.loader.gguf.header import BLOCK_SIZES, StoredTensor
from forerun.core.loader.tensor_files import stamp_of
from forerun.kernels.quantised import Weight

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_CHUNK = 1 << 20  # weights that are unpacked at a time, so that every step's result stays in the cache


def is_readable(kind: str) -> bool:
    if kind in FLOATS or kind in BLOCK_TYPES:
        return True
    try:
        gguf.dequantize(np.zeros((1, BLOCK_SIZES[kind][1]), np.uint8), gguf.GGMLQuantizationType[kind])
    except NotImplementedError:
        return False
    return True


def size_in_memory(tensor: StoredTensor, dtype: torch.dtype | None) -> int:
    """About the bytes that a tensor takes once it is loaded. Floats and widened types take `dtype`, if one is set."""
    count = math.prod(tensor.shape)
    if packed := BLOCK_TYPES.get(tensor.kind):
        return max(tensor.nbytes, count * packed.bits // 8 + count // packed.group)
    return count * (dtype or FLOATS.get(tensor.kind, torch.float16)).itemsize


def _chunks(tensor: StoredTensor, rows: int, at_once: int, paired: int | None) -> Iterator[NDArray[Any]]:
    """Yield the bytes of `at_once` rows at a time, in one buffer. A map would count as a second copy of the model."""
    step = math.ceil(at_once / (paired or 1)) * (paired or 1)
    buffer = np.empty((min(step, rows), tensor.nbytes // rows), np.uint8)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            for start in range(0, rows, step):
                file.readinto((chunk := buffer[: rows - start]).data)
                if paired:
                    chunk = chunk.reshape(-1, paired // 2, 2, chunk.shape[1]).swapaxes(1, 2).reshape(chunk.shape)
                yield np.ascontiguousarray(chunk)
        if stamp_of(tensor.path) != tensor.stamp:
            raise ModelError(f"{tensor.path} was replaced while it was being loaded; load it again")
    except OSError as error:
        raise ModelError(f"cannot read {tensor.path} ({error.strerror or error}); check that it is there") from error


def read_tensor(tensor: StoredTensor, paired: int | None = None, widen_to: torch.dtype = torch.float32) -> Weight:
    """Read a tensor as it is stored, or else widened.

    `paired` is the size of a head whose rows are stored with each next to its rotary partner, not half a head away.
    """
    kind, shape = tensor.kind, tensor.shape
    if kind in FLOATS:
        (whole,) = _chunks(tensor, shape[0], shape[0], paired)
        return torch.from_numpy(whole.reshape(-1)).view(FLOATS[kind]).view(shape)
    rows, inputs = math.prod(shape[:-1]), shape[-1]
    chunks = _chunks(tensor, rows, math.ceil(_CHUNK / inputs), paired)
    if kind in BLOCK_TYPES and len(shape) == 2:
        return BLOCK_TYPES[kind].unpack(chunks, rows, inputs)
    widened, start = torch.empty(rows, inputs, dtype=widen_to), 0
    for chunk in chunks:
        widened[start : start + len(chunk)] = torch.from_numpy(gguf.dequantize(chunk, gguf.GGMLQuantizationType[kind]))
        start += len(chunk)
    return widened.view(shape)
