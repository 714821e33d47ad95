"""Quantised weights in the one form that every file format is read into, exactly, and that every back end packs."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from forerun.kernels.memory import lazy_zeros

QUANT_BLOCK = 32  # a quantised matrix has a whole number of these in a row, and a CPU rounds activations by them
SUPER_GROUP = 256  # inputs that share a super-scale

Scheme: TypeAlias = Literal["q8_0", "q4_0"]
_HUGE_PAGE = 2 << 20
_TENSORS = ("codes", "scales", "mins", "super_scales", "super_mins")


class Coding(NamedTuple):
    """All that a kernel must know of a `Quantised` when it is compiled."""

    bits: int
    fp8: bool
    levels: tuple[int, ...] | None
    zero: int
    group: int
    scales: torch.dtype
    mins: torch.dtype | None
    super_groups: bool


@dataclass(frozen=True, eq=False)
class Quantised:
    """A matrix whose weight [o, i] is `scale * (level - zero) + minimum`, with a scale and a minimum for each group.

    A level is the code itself, or else its entry of `levels`. Where there are super-scales, a group's scale is the
    product of two numbers, and so is its minimum.
    """

    codes: Tensor  # [outputs, inputs] uint8, one code to a byte until a back end packs them; or float8_e4m3fn
    bits: int  # 4, 5, 6 or 8
    group: int  # 16, or a multiple of 32; a row's last group may be shorter
    scales: Tensor  # [outputs, groups] float32, float16, bfloat16, int8 or float8_e8m0fnu
    zero: int = 0
    levels: tuple[int, ...] | None = None  # for 4-bit codes: 16 numbers from -127 to 127
    mins: Tensor | None = None  # as `scales`
    super_scales: Tensor | None = None  # [outputs, inputs / 256] float16
    super_mins: Tensor | None = None  # likewise, if there are both super-scales and minimums
    order: Tensor | None = None  # [inputs] int64: column j multiplies input `order[j]`, as GPTQ's groups may ask

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def coding(self) -> Coding:
        fp8, mins = self.codes.dtype != torch.uint8, None if self.mins is None else self.mins.dtype
        two_levels = self.super_scales is not None
        return Coding(self.bits, fp8, self.levels, self.zero, self.group, self.scales.dtype, mins, two_levels)

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that have a row for each output."""
        return {name: tensor for name in _TENSORS if (tensor := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Change each of `tensors`."""
        return dataclasses.replace(self, **{name: change(one) for name, one in self.tensors().items()})  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self.map(lambda one: one.view(torch.uint8)[rows].view(one.dtype) if one.itemsize == 1 else one[rows])

    def _by_input(self, fine: Tensor, coarse: Tensor | None) -> Tensor:
        values = fine.float()
        if coarse is not None:
            values = values * coarse.float().repeat_interleave(SUPER_GROUP // self.group, 1)
        return values.repeat_interleave(self.group, 1)[:, : self.shape[1]]

    def widen(self) -> Tensor:
        """The float32 weights, with the inputs in their usual order."""
        levels = self.codes.float() if self.levels is None else self.codes.new_tensor(self.levels, dtype=torch.float32)
        weight = (levels if self.levels is None else levels[self.codes.int()]) - self.zero
        weight *= self._by_input(self.scales, self.super_scales)
        if self.mins is not None:
            weight += self._by_input(self.mins, self.super_mins)
        return weight if self.order is None else weight[:, self.order.argsort()]


Weight: TypeAlias = Tensor | Quantised


def stored_alike(one: Weight, other: Weight) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor)
    if one.order is None or other.order is None:
        return one.coding == other.coding and one.order is other.order
    return one.coding == other.coding and torch.equal(one.order, other.order)


def _stack(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, into huge pages where it can: taking small ones from the system costs more than the copy."""
    first, rows = parts[0], sum(map(len, parts))
    if not first.is_cpu or first.nbytes < _HUGE_PAGE or any(part.dtype != first.dtype for part in parts):
        return torch.cat(list(parts))
    out = lazy_zeros(rows * first.shape[1], first.dtype).view(rows, -1)
    return torch.cat([part.detach() for part in parts], out=out)


def _join(run: Sequence[Weight]) -> Weight:
    if len(run) == 1:
        return run[0]
    if isinstance(first := run[0], Tensor):
        return _stack(run)  # type: ignore[arg-type]
    joined = {name: _stack([getattr(one, name) for one in run]) for name in first.tensors()}
    return dataclasses.replace(first, **joined)  # type: ignore[arg-type]


def join_outputs(weights: Sequence[Weight]) -> list[Weight]:
    """Stack matrices that have the same inputs, as far as neighbours are stored alike."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and stored_alike(runs[-1][-1], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [_join(run) for run in runs]


def round_to(scheme: Scheme, weight: Tensor) -> Weight:
    """Round a matrix as llama.cpp's type of that name does, or leave it if its rows are not whole blocks."""
    outputs, inputs = weight.shape
    if inputs % QUANT_BLOCK:
        return weight
    bits, zero = (8, 128) if scheme == "q8_0" else (4, 8)
    codes = weight.new_empty(outputs, inputs, dtype=torch.uint8)
    scales = weight.new_empty(outputs, inputs // QUANT_BLOCK, dtype=torch.float16)
    at_once = max((1 << 18) // inputs, 1) if weight.is_cpu else outputs  # rows whose float32 copies stay in the cache
    for start in range(0, outputs, at_once):
        rows = slice(start, start + at_once)
        blocks = weight[rows].float().unflatten(1, (-1, QUANT_BLOCK))
        peak, place = blocks.abs().max(2, keepdim=True)
        scale = peak / 127 if bits == 8 else blocks.gather(2, place) / -8  # in 4 bits, the peak takes the level -8
        levels = blocks * torch.where(scale == 0, 0, 1 / scale)
        if bits == 8:
            levels = levels.trunc() + (2 * levels.frac()).trunc() + zero  # halves go away from 0
        else:
            levels = (levels + (zero + 0.5)).clamp_(max=15)
        codes[rows], scales[rows] = levels.flatten(1), scale[..., 0]
    return Quantised(codes, bits, QUANT_BLOCK, scales, zero)
