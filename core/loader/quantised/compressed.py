"""The format of the compressed-tensors package, which llm-compressor writes."""

import re
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, PositiveInt, field_validator, model_validator
from torch import Tensor

from forerun.core.loader.quantised.codes import fp8, group_for, integers, mxfp4, order_by_group, read_scales, unpack
from forerun.core.loader.quantised.format import Format, StoredModule
from forerun.kernels.interface import cdiv
from forerun.kernels.quantised import QUANT_BLOCK, Weight

_Packing = Literal["int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized"]
_MATRIX = (None, None)


class _Weights(BaseModel):
    """How some modules' weights are rounded."""

    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None

    @field_validator("block_structure", mode="before")
    @classmethod
    def _as_pair(cls, value: Any) -> Any:
        return value.split("x") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.type == "float" and not self.symmetric:
            raise ValueError("floats cannot have zero points")
        if self.type == "float" and self.num_bits == 4 and self.group_size != QUANT_BLOCK:
            raise ValueError("4-bit floats must be MXFP4, in groups of 32")
        return self

    def tile(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The outputs and inputs that share a scale."""
        if self.strategy == "block" and self.block_structure:
            return self.block_structure[0], group_for(self.block_structure[1], inputs)
        whole = self.strategy == "tensor" or (self.strategy is None and self.group_size is None)
        return outputs if whole else 1, group_for(self.group_size, inputs)

    def read(self, module: StoredModule) -> Weight:
        if self.type == "int":
            return self._read_integers(module)
        if self.num_bits == 4:
            exponents = module.read("weight_scale", (torch.uint8,), _MATRIX)
            shape = (len(exponents), exponents.shape[1] * QUANT_BLOCK // 2)
            return mxfp4(module.read("weight_packed", (torch.uint8,), shape), exponents)
        codes = module.read("weight", (torch.float8_e4m3fn,), _MATRIX)
        rows, group = self.tile(*codes.shape)
        return fp8(codes, group, read_scales(module, "weight_scale", codes.shape, rows, group))

    def _read_integers(self, module: StoredModule) -> Weight:
        bits, middle = self.num_bits, 1 << (self.num_bits - 1)  # packed numbers are stored with `middle` added
        if packed := module.has("weight_shape") or not module.has("weight"):
            outputs, inputs = module.read("weight_shape", (torch.int64, torch.int32), (2,)).tolist()
            words = module.read("weight_packed", (torch.int32,), (outputs, cdiv(inputs * bits, 32)))
            codes = unpack(words, bits)[:, :inputs]
        else:
            codes = module.read("weight", (torch.int8,), _MATRIX).view(torch.uint8) + middle
            outputs, inputs = codes.shape
        rows, group = self.tile(outputs, inputs)
        scales = read_scales(module, "weight_scale", codes.shape, rows, group)
        zeros: Tensor | int = middle
        if not self.symmetric and packed and rows == 1:
            words = module.read("weight_zero_point", (torch.int32,), (cdiv(outputs * bits, 32), scales.shape[1]))
            zeros = unpack(words.T, bits)[:, :outputs].T
        elif not self.symmetric:
            zeros = read_scales(module, "weight_zero_point", codes.shape, rows, group, (torch.int8,)) + middle
        if self.actorder in (True, "group", "dynamic") and not module.has("weight_g_idx"):
            raise module.error("weight_g_idx", "lacks the tensor {}")
        return integers(codes, bits, group, scales, zeros, order_by_group(module, "weight_g_idx", inputs, group))


class _Group(BaseModel):
    """Some modules, and how they are quantised."""

    targets: list[str]
    format: Literal[_Packing, "dense"] | None = None
    weights: _Weights | None = None

    @field_validator("targets")
    @classmethod
    def _are_patterns(cls, targets: list[str]) -> list[str]:
        try:
            for target in targets:
                re.compile(target[3:] if target.startswith("re:") else "")
        except re.error as error:
            raise ValueError(f"it holds a bad pattern ({error})") from None
        return targets


class _Sparsity(BaseModel):
    """Zeros are supported only where they are stored like any other weight."""

    format: Literal["dense"] = "dense"


class _Place(BaseModel):
    """Where a rotation applies. Those of weights have been made already; those of activations are not supported."""

    location: Literal["weight_input", "weight_output"]


class _Rotation(BaseModel):
    """One rotation, with its places."""

    apply: list[_Place] = []


class _Rotations(BaseModel):
    """The rotations that made a model easier to quantise."""

    config_groups: dict[str, _Rotation] = {}


class CompressedTensors(Format):
    """Integers or floats of 4 or 8 bits, which may differ from module to module."""

    parts: ClassVar = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")

    format: Literal[_Packing, "mixed-precision", "dense"] | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Rotations | None = None

    def read(self, module: StoredModule) -> Weight:
        groups = (self.config_groups or {}).values()
        schemes = {target: group.weights for group in groups for target in group.targets if group.weights}
        # A module's own name counts most, then a pattern, then its class.
        patterns = sorted(one for one in schemes if one.startswith("re:") and re.match(one[3:], module.name))
        classes = ["Embedding"] * ("embed" in module.name.rpartition(".")[2]) + ["Linear"]
        for target in (module.name, *patterns, *classes):
            if target in schemes:
                return schemes[target].read(module)
        raise module.error("weight", "has a quantised {} that none of its config_groups targets")
