"""Reads weights strictly: every tensor that is asked for must be stored, and those left over are accounted for."""

import math
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forerun.core.device.hardware import require_memory
from forerun.core.errors import ModelError, logger
from forerun.core.loader.checkpoint import Checkpoint, weight_dtype
from forerun.core.loader.quantised.format import undescribed
from forerun.core.loader.quantised.rounding import BITS_PER_WEIGHT, rounded
from forerun.kernels.interface import Kernels, Matrix, Norm, cdiv
from forerun.kernels.quantised import Quantised, Scheme, Weight

_STOCK = 1_000_003  # a prime, so that no two rows of a matrix are alike
_ROTARY_TABLES = (".inv_freq", ".cos_cached", ".sin_cached")  # old checkpoints store them


class RandomWeights:
    """Repeats of one stock of numbers: far quicker than drawing billions, and the same on every device."""

    def __init__(self, dtype: Any, device: torch.device) -> None:
        stock = np.random.default_rng(0).normal(0, 0.02, _STOCK)
        self._stock = torch.from_numpy(stock).to(device, dtype or torch.float32)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        count = math.prod(shape)
        start = zlib.crc32(name.encode()) % _STOCK
        values = self._stock.roll(start).repeat(cdiv(count, _STOCK))[:count].view(shape)
        return values + 1 if "norm" in name else values


@dataclass(kw_only=True)
class WeightReader:
    """Checks the tensors of a model or a head as they are asked for, and packs them for the kernels."""

    subject: str  # begins each error, as in "model 'gpt2'"
    if_missing: str  # the way out when a tensor is missing
    if_misshapen: str  # the way out when a tensor has another shape or kind
    stored: Mapping[str, Callable[[], Weight]]
    random: RandomWeights | None  # if given, it makes up every tensor
    kernels: Kernels
    dtype: str  # the setting, which applies to matrices
    rounding: Scheme | None = None  # for the matrices that are not quantised already
    cast_vectors: bool = False  # `dtype` applies to norms and biases too
    thorough: bool = False  # check each tensor's values, and each matrix's memory, which is slow for a whole model
    _used: set[str] = field(default_factory=set)

    def tensor(self, name: str, shape: tuple[int, ...], floating: bool = True) -> Tensor:
        found = self._read(name, shape, floating)
        tensor = found.widen() if isinstance(found, Quantised) else found
        return tensor.to(weight_dtype(self.dtype, tensor.dtype)) if self.cast_vectors and floating else tensor

    def matrix(self, name: str, shape: tuple[int, ...], vocabulary: bool = False) -> Weight:
        """Read a matrix as it is to be packed. `vocabulary` marks an embedding or an output layer."""
        return self._as_packed(self._read(name, shape, True), vocabulary)

    def stack(self, name: str, count: int, shape: tuple[int, int], transposed: bool) -> Callable[[int], Weight]:
        """Open a tensor of `count` matrices, which may each be `transposed`, to read them singly as `matrix` does."""
        whole = self._read(name, (count, *shape[:: -1 if transposed else 1]), True)
        assert isinstance(whole, Tensor), "a quantised matrix has only two axes"
        return lambda index: self._as_packed(whole[index].T.contiguous() if transposed else whole[index], False)

    def _as_packed(self, weight: Weight, vocabulary: bool) -> Weight:
        if self.rounding and isinstance(weight, Tensor):
            weight = rounded(self.rounding, weight, vocabulary)
        return weight.to(weight_dtype(self.dtype, weight.dtype)) if isinstance(weight, Tensor) else weight

    def _read(self, name: str, shape: tuple[int, ...], floating: bool) -> Weight:
        if self.random:
            return self.random.read(name, shape)
        if name not in self.stored:
            raise ModelError(f"{self.subject} lacks the tensor {name!r}, which its config calls for; {self.if_missing}")
        self._used.add(name)
        tensor = self.stored[name]()
        if isinstance(tensor, Quantised):
            if tensor.shape != shape:
                problem = f"stores {name!r} quantised as {list(tensor.shape)}, but needs {list(shape)}"
                raise ModelError(f"{self.subject} {problem}; {self.if_misshapen}")
            return tensor
        if tensor.shape != shape or tensor.is_floating_point() != floating or tensor.is_meta:
            raise ModelError(
                f"{self.subject} stores {name!r} as {tensor.dtype} {list(tensor.shape)} on {tensor.device}, "
                f"but needs loaded {'floats' if floating else 'whole numbers'} {list(shape)}; {self.if_misshapen}"
            )
        if floating and tensor.itemsize == 1:
            raise undescribed(self.subject, name, tensor.dtype)
        if self.thorough and floating and not tensor.isfinite().all():
            raise ModelError(f"{self.subject} has NaN or infinity in {name!r}; train or download it again")
        return tensor

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        weight = weight.to(weight_dtype(self.dtype, weight.dtype))
        if self.thorough:
            require_memory(weight.nbytes, self.kernels.device, self.subject, "choose a smaller model")
        return self.kernels.pack(weight, bias)

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Matrix:
        """Fuse linear modules into one matrix. `outputs` gives the name and output width of each, in order."""

        def fused(kind: str, *columns: int) -> Tensor:
            parts = [self.tensor(f"{module}.{kind}", (rows, *columns)) for module, rows in outputs.items()]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return self.pack(fused("weight", inputs), fused("bias") if bias else None)

    def norm(self, module: str, width: int, eps: float) -> Norm:
        weight = self.tensor(f"{module}.weight", (width,)).to(self.kernels.device, self.kernels.dtype, copy=True)
        return Norm(weight.contiguous(), eps)

    def unread(self) -> list[str]:
        """The stored tensors that were not asked for, but for the rotary tables, which are computed from the config."""
        return sorted(name for name in self.stored.keys() - self._used if not name.endswith(_ROTARY_TABLES))

    def refuse(self, spare: Sequence[str], way_out: str) -> None:
        if spare:
            raise ModelError(
                f"{self.subject} has the unknown tensor {spare[0]!r} ({len(spare)} such in all), "
                f"so it is not what its config says; {way_out}"
            )


def bytes_per_weight(checkpoint: Checkpoint, dtype: str, count: int) -> float:
    """Estimate the memory that each of a model's `count` weights takes. Only a quantised model's files are fetched."""
    if checkpoint.rounding:
        return BITS_PER_WEIGHT[checkpoint.rounding] / 8
    plain = weight_dtype(dtype, checkpoint.stored_dtype).itemsize
    return min(checkpoint.quantised_size(dtype) / count, plain) if checkpoint.quantised else plain


def warn_of_unused(model: str, names: Collection[str], stored: Mapping[str, Callable[[], Weight]]) -> None:
    """A bias of zeros is no loss, and AutoGPTQ gave one to every module."""

    def is_zero_bias(name: str) -> bool:
        bias = stored[name]() if name.endswith(".bias") and name in stored else None
        return isinstance(bias, Tensor) and not bias.any()

    if names := [name for name in names if not is_zero_bias(name)]:
        message = "model %r stores %r (%d such in all), which its config has no use for, so it is left out"
        logger.warning(message, model, min(names), len(names))
