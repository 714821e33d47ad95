"""GPTQ and AWQ, which pack integer codes and zero points into 32-bit words."""

import re
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field
from torch import Tensor

from forerun.core.loader.quantised.codes import group_for, integers, order_by_group, unpack
from forerun.core.loader.quantised.format import FLOATS, Format, StoredModule
from forerun.kernels.interface import cdiv
from forerun.kernels.quantised import Weight

_WORD = (torch.int32,)
_ONES = {4: 0x11111111, 8: 0x01010101}  # a 1 for each code of a word
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its 8 outputs lies
_lowered = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class _Exception(BaseModel):
    """The values that differ for some modules."""

    bits: Literal[4, 8] | None = None
    group_size: int | None = None


def _without_signs(rules: Any) -> Any:
    """A pattern may begin with "+:". Those that begin with "-:" name modules that are not quantised."""
    if not isinstance(rules, dict):
        return rules or {}
    return {pattern.removeprefix("+:"): rule for pattern, rule in rules.items() if not pattern.startswith("-:")}


class GPTQ(Format):
    """GPTQ's format, with the inputs packed together."""

    parts: ClassVar = ("qweight", "qzeros", "scales", "g_idx")

    bits: Literal[4, 8]
    group_size: int = 128
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], _lowered] = Field(
        default="gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False, None] = None
    desc_act: bool | None = None
    dynamic: Annotated[dict[re.Pattern[str], _Exception], BeforeValidator(_without_signs)] = Field(default_factory=dict)

    def read(self, module: StoredModule) -> Weight:
        rule = next((rule for pattern, rule in self.dynamic.items() if pattern.match(module.name)), _Exception())
        bits = rule.bits or self.bits
        codes = unpack(module.read("qweight", _WORD, (None, None)).T, bits)
        outputs, inputs = codes.shape
        group = group_for(rule.group_size or self.group_size, inputs)
        scales = module.read("scales", FLOATS, (cdiv(inputs, group), outputs))
        zeros = module.read("qzeros", _WORD, (len(scales), cdiv(outputs * bits, 32)))
        if self.checkpoint_format == "gptq":
            zeros = zeros + _ONES[bits]  # it is taken from whole words, so a zero point of 0 borrows from the next
        if self.desc_act and group < inputs and not module.has("g_idx"):
            raise module.error("g_idx", "lacks the tensor {}")
        order = order_by_group(module, "g_idx", inputs, group)
        return integers(codes, bits, group, scales.T, unpack(zeros, bits)[:, :outputs].T, order)


class AWQ(Format):
    """AWQ's format, with the outputs packed together."""

    parts: ClassVar = ("qweight", "qzeros", "scales")

    bits: Literal[4] = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(default=128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[Literal["gemm"], _lowered] = Field(
        default="gemm", validation_alias=AliasChoices("version", "format")
    )

    def read(self, module: StoredModule) -> Weight:
        def by_output(words: Tensor) -> Tensor:
            return unpack(words, 4).unflatten(1, (-1, 8)).permute(1, 2, 0)[:, _AWQ_PLACES].flatten(0, 1)

        codes = by_output(module.read("qweight", _WORD, (None, None)))
        outputs, inputs = codes.shape
        group = group_for(self.group_size, inputs)
        scales = module.read("scales", FLOATS, (cdiv(inputs, group), outputs))
        return integers(codes, 4, group, scales.T, by_output(module.read("qzeros", _WORD, (len(scales), outputs // 8))))
