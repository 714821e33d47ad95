"""Turns packed numbers and their scales into a `Quantised`."""

import dataclasses

import torch
from torch import Tensor

from forerun.core.loader.quantised.format import FLOATS, StoredModule
from forerun.kernels.interface import cdiv
from forerun.kernels.quantised import QUANT_BLOCK, Quantised, Weight

_SCALES = (*FLOATS, torch.float8_e8m0fnu)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Give a byte to each 4- or 8-bit code along the last axis. A word is filled from its low end."""
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def group_for(size: int | None, inputs: int) -> int:
    """The inputs that share a scale. Configs write None or -1 for a whole row."""
    return size if size and 0 < size < inputs else inputs


def read_scales(
    module: StoredModule, part: str, shape: torch.Size, rows: int, group: int, dtypes: tuple[torch.dtype, ...] = _SCALES
) -> Tensor:
    """Read the scales of a matrix that has one for each `rows` by `group` weights, as [outputs, groups]."""
    grid = (cdiv(shape[0], rows), cdiv(shape[1], group))
    flat = [(grid[0],), *[()] * (grid[0] == 1)] if grid[1] == 1 else []
    scales = module.read(part, dtypes, grid, *flat).view(grid)
    return (scales if scales.dtype in FLOATS else scales.float()).repeat_interleave(rows, 0)[: shape[0]]


def _if_packable(weight: Quantised) -> Weight:
    """Widen a matrix for which the kernels have no layout."""
    in_halves = weight.group == QUANT_BLOCK // 2 and weight.codes.dtype == torch.uint8 and weight.mins is None
    if weight.shape[1] % QUANT_BLOCK or (weight.group % QUANT_BLOCK and not in_halves):
        return weight.widen()
    return weight.map(Tensor.contiguous)


def integers(
    codes: Tensor, bits: int, group: int, scales: Tensor, zeros: Tensor | int, order: Tensor | None = None
) -> Weight:
    """The matrix `scales * (codes - zeros)`. Where zero points differ, they become minimums."""
    weight = Quantised(codes if order is None else codes[:, order], bits, group, scales, order=order)
    if isinstance(zeros, Tensor) and zeros.min() != zeros.max():
        return _if_packable(dataclasses.replace(weight, mins=scales.float() * -zeros.float()))
    return _if_packable(dataclasses.replace(weight, zero=zeros if isinstance(zeros, int) else int(zeros.min())))


def order_by_group(module: StoredModule, part: str, inputs: int, group: int) -> Tensor | None:
    """Read each input's group. Return the order that puts a group's inputs together, or None if they are."""
    if not module.has(part):
        return None
    groups, usual = module.read(part, (torch.int32, torch.int64), (inputs,)).long(), torch.arange(inputs) // group
    if torch.equal(groups, usual) or (groups == -1).all():  # compressed-tensors fills an unused one with -1
        return None
    in_order, order = groups.sort(stable=True)
    if not torch.equal(in_order, usual):
        raise module.error(part, f"has a {{}} that does not put {group} inputs in each group")
    return order


def fp8(codes: Tensor, group: int, scales: Tensor) -> Weight:
    return _if_packable(Quantised(codes, 8, group, scales))


def mxfp4(pairs: Tensor, exponents: Tensor) -> Quantised:
    """The matrix whose neighbouring inputs share a byte of `pairs`, with an exponent for each 32."""
    # The levels are doubled to make them whole, so the scales are halved. The least, 2^-127, has no half.
    scales = (exponents.clamp(min=1) - 1).view(torch.float8_e8m0fnu)
    return Quantised(unpack(pairs, 4), 4, QUANT_BLOCK, scales, levels=_TWICE_E2M1)
