"""The layout of a quantised matrix on a GPU, which `widening` reads.

A tensor core takes a row of weights from four threads, each of which has the same two pairs of neighbouring inputs in
every 16. So a row is cut into chunks of 128 inputs, and the 16 codes of a chunk that belong to one of the 8 pairs lie
together: a thread fetches its own in wide loads, and no weight passes between threads. A pair's two codes are 16 bits
apart in a 32-bit word, so that one mask picks both.

Codes of 5 or 6 bits are stored as codes of 4, with their high bits at the row's end. Scales and minimums fill whole
words, since nothing smaller can be fetched ahead of its use.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from forerun.kernels.interface import QuantisedMatrix, cdiv
from forerun.kernels.quantised import Quantised

CHUNK = 128
_AT_ONCE = 1 << 25  # codes, which bounds the memory that packing needs


def _to_words(fields: Tensor, bits: int) -> Tensor:
    """Fill words from their low end with each row's fields, which come one to a byte."""
    fields = fields.reshape(len(fields), -1, 8 // bits)
    joined = fields[..., 0].clone(memory_format=torch.contiguous_format)
    for place in range(1, 8 // bits):
        joined |= fields[..., place] << place * bits
    return joined.view(torch.int32)


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    codes = pad(codes, (0, -codes.shape[1] % CHUNK))
    # An input's place in its chunk has 7 bits. The axes become: output, chunk, and bits 2-1, 3, 6, 0, 5 and 4.
    codes = codes.reshape(len(codes), -1, 2, 2, 2, 2, 4, 2).permute(0, 1, 6, 5, 2, 7, 3, 4)
    if bits == 8:
        return _to_words(codes.transpose(5, 6), 8)
    low = _to_words(codes & 15, 4)
    return low if bits == 4 else torch.cat([low, _to_words(codes.transpose(4, 5) >> 4, bits - 4)], 1)


def _pack_groups(values: Tensor, group: int, step: int, inputs: int) -> Tensor:
    """Give a value to each `step` inputs, up to the end of the last chunk."""
    if values.itemsize * CHUNK < 4 * step:
        values = values.float()
    elif values.dtype == torch.float8_e8m0fnu:  # Triton has no such type
        values = values.view(torch.uint8)
    starts = torch.arange(0, cdiv(inputs, CHUNK) * CHUNK, step, device=values.device)
    return values.index_select(1, starts.clamp_(max=inputs - 1) // group)


def pack(weight: Quantised, bias: Tensor | None, device: torch.device) -> QuantisedMatrix:
    """`data` is [outputs, words] int32. In `groups`, each super-scale is followed by its super-minimum."""
    outputs, inputs = weight.shape
    chunks, at_once = cdiv(inputs, CHUNK), cdiv(_AT_ONCE, inputs)
    data = torch.empty(outputs, chunks * 4 * weight.bits, dtype=torch.int32, device=device)
    for words, codes in zip(data.split(at_once), weight.codes.view(torch.uint8).split(at_once), strict=True):
        words.copy_(_pack_codes(codes.to(device), weight.bits))

    group = chunks * CHUNK if weight.group >= inputs else weight.group
    step = math.gcd(group, CHUNK) if group % CHUNK else group  # no chunk may hold a part of one
    scales = _pack_groups(weight.scales.to(device), group, step, inputs)
    mins = None if weight.mins is None else _pack_groups(weight.mins.to(device), group, step, inputs)
    supers = weight.super_scales
    if supers is not None:
        supers = torch.stack([supers, supers if weight.super_mins is None else weight.super_mins], 2).to(device)
    order = None if weight.order is None else weight.order.to(device, torch.int32)
    groups = replace(
        weight, codes=data, group=step, scales=scales, mins=mins, super_scales=supers, super_mins=None, order=order
    )
    return QuantisedMatrix(data, bias, outputs, inputs, coding=weight.coding, groups=groups)
