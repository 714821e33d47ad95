"""What the formats of quantised safetensors share: finding each module's tensors, and checking them."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from pydantic import BaseModel
from torch import Tensor

from forerun.core.errors import ModelError, logger
from forerun.core.loader.tensor_files import WeightReaders
from forerun.kernels.quantised import Weight

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# These say how to round activations or the KV cache. The kernels make that choice themselves.
_NOT_APPLIED = {
    *(f"{what}_{kind}" for what in ("input", "output", "q", "k", "v") for kind in ("scale", "zero_point")),
    *("activation_scale", "input_global_scale", "input_scale_ub", "kv_scale", "prob_scale"),
}


def undescribed(subject: str, name: str, dtype: torch.dtype) -> ModelError:
    """The error for 8-bit floats in a checkpoint that names no format, and so has no scales to read them with."""
    problem = f"is quantised ({name!r} is {dtype}) in a way that its config does not describe"
    return ModelError(f"{subject} {problem}; use 16- or 32-bit weights")


@dataclass(frozen=True)
class StoredModule:
    """The tensors of one quantised module, each named by what follows the module's name."""

    model: str
    name: str
    readers: Mapping[str, Callable[[], Tensor]]  # all of the checkpoint's

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.readers

    def error(self, part: str, problem: str) -> ModelError:
        return ModelError(
            f"model {self.model!r} {problem.format(repr(f'{self.name}.{part}'))}; "
            "download it again, or correct the quantization_config in its config"
        )

    def read(self, part: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int | None, ...]) -> Tensor:
        """Read a tensor that has one of the `dtypes` and one of the `shapes`, in which None is any size."""
        if not self.has(part):
            raise self.error(part, "lacks the tensor {}")
        tensor = self.readers[f"{self.name}.{part}"]()

        def fits(shape: tuple[int | None, ...]) -> bool:
            sizes = zip(shape, tensor.shape, strict=True)
            return len(shape) == tensor.dim() and all(size and wanted in (None, size) for wanted, size in sizes)

        if tensor.dtype not in dtypes or not any(map(fits, shapes)):
            needed = f"{' or '.join(map(str, dtypes))} {str(list(shapes[0])).replace('None', 'any')}"
            raise self.error(part, f"stores {{}} as {tensor.dtype} {list(tensor.shape)}, but needs {needed}")
        return tensor


class Format(BaseModel):
    """A `quantization_config`, which knows how to read the modules that it describes."""

    parts: ClassVar[tuple[str, ...]]  # the tensors that only a quantised module has
    scale: ClassVar[str] = "weight_scale"

    _warned: bool = False

    @abstractmethod
    def read(self, module: StoredModule) -> Weight: ...

    def readers(self, model: str, stored: Mapping[str, Callable[[], Tensor]]) -> WeightReaders:
        """Put one `weight` in the place of each quantised module's tensors.

        The tensors show which modules those are. So a config's list of ignored modules, whose names each library
        matches in its own way, is never needed: they are stored as plain floats.
        """
        found: WeightReaders = {}
        quantised = {}
        for name in stored:
            prefix, _, part = name.rpartition(".")
            module = StoredModule(model, prefix, stored)
            if part in self.parts:
                quantised[f"{prefix}.weight"] = partial(self._weight, module)
            elif part not in _NOT_APPLIED:
                found[name] = partial(self._plain, module, part, stored[name])
        return found | quantised

    def _weight(self, module: StoredModule) -> Weight:
        if isinstance(weight := self.read(module), Tensor) and not self._warned:
            self._warned = True
            message = "model %r has matrices, such as %r, whose rows or groups are no multiple of 32; they are widened"
            logger.warning(message, module.model, module.name)
        return weight

    def _plain(self, module: StoredModule, part: str, read: Callable[[], Tensor]) -> Tensor:
        tensor = read()
        if tensor.itemsize == 1 and part == "weight":
            raise module.error(self.scale, "lacks the tensor {}")
        if tensor.itemsize == 1 and tensor.is_floating_point():
            raise module.error(part, f"stores {{}} as {tensor.dtype}, which is supported only for a module's weight")
        return tensor
