"""The formats that transformers calls fp8 and mxfp4."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from forerun.core.loader.quantised.codes import fp8, group_for, mxfp4, read_scales
from forerun.core.loader.quantised.format import FLOATS, Format, StoredModule
from forerun.core.loader.tensor_files import WeightReaders
from forerun.kernels.quantised import QUANT_BLOCK, Weight

_BYTE = (torch.uint8,)
_STACKS = ("gate_up_proj", "down_proj")


def _one_of(read: Callable[[], Tensor], expert: int) -> Tensor:
    return read()[expert]


class FP8(Format):
    """8-bit floats with a scale for each matrix, each output or each block."""

    parts: ClassVar = ("weight_scale", "weight_scale_inv")
    scale: ClassVar = "weight_scale_inv"

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def readers(self, model: str, stored: Mapping[str, Callable[[], Tensor]]) -> WeightReaders:
        """Experts may be stacked, as transformers holds them. Each is read as a linear module of its own."""
        singly = dict(stored)
        for name in stored:
            prefix, _, part = name.rpartition(".")
            if (stack := part.removesuffix("_scale_inv")) != part and stack in _STACKS:
                module = StoredModule(model, prefix, stored)
                count = len(module.read(stack, (torch.float8_e4m3fn,), (None, None, None)))
                module.read(part, (*FLOATS, torch.float8_e8m0fnu), (count, None, None))
                singly.pop(f"{prefix}.{stack}_activation_scale", None)
                for own, kind in ((stack, "weight"), (part, self.scale)):
                    whole = singly.pop(f"{prefix}.{own}")
                    singly |= {f"{prefix}.{one}.{stack}.{kind}": partial(_one_of, whole, one) for one in range(count)}
        return super().readers(model, singly)

    def read(self, module: StoredModule) -> Weight:
        codes = module.read("weight", (torch.float8_e4m3fn,), (None, None))
        outputs, inputs = codes.shape
        part = next(filter(module.has, self.parts))  # either multiplies, whatever its name suggests
        if self.weight_block_size:
            rows, group = self.weight_block_size[0], group_for(self.weight_block_size[1], inputs)
        else:
            rows, group = outputs if module.readers[f"{module.name}.{part}"]().numel() == 1 else 1, inputs
        return fp8(codes, group, read_scales(module, part, codes.shape, rows, group))


class MXFP4(Format):
    """The format of gpt-oss, which stacks a layer's experts. Each is read as a linear module of its own."""

    parts: ClassVar = tuple(f"{stack}_{kind}" for stack in _STACKS for kind in ("blocks", "scales"))

    def readers(self, model: str, stored: Mapping[str, Callable[[], Tensor]]) -> WeightReaders:
        found = super().readers(model, stored)
        for prefix in {name.rpartition(".")[0] for name in stored if name.endswith(self.parts)}:
            del found[f"{prefix}.weight"]
            module = StoredModule(model, prefix, stored)
            for stack in _STACKS:
                for expert in range(len(module.read(f"{stack}_scales", _BYTE, (None, None, None)))):
                    found[f"{prefix}.{expert}.{stack}.weight"] = partial(self.read, module, stack, expert)
        return found

    def read(self, module: StoredModule, stack: str = _STACKS[0], expert: int = 0) -> Weight:
        exponents = module.read(f"{stack}_scales", _BYTE, (None, None, None))
        blocks = module.read(f"{stack}_blocks", _BYTE, (*exponents.shape, QUANT_BLOCK // 2))
        return mxfp4(blocks[expert].flatten(1), exponents[expert])
