"""Stateless random numbers: a hash of (seed, position, stream, token id), the same on every back end."""

import torch
from torch import Tensor

from forerun.kernels.interface import Noise

LOW_32 = 0xFFFFFFFF
# The 32-bit finaliser of MurmurHash3: shift and multiply twice, then shift once more.
MIX_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
MIX_LAST_SHIFT = 16
BELOW_ONE = 1 - 2.0**-24


def _mix(word: Tensor) -> Tensor:
    word = word & LOW_32
    for shift, factor in MIX_ROUNDS:
        word = ((word ^ (word >> shift)) * factor) & LOW_32
    return word ^ (word >> MIX_LAST_SHIFT)


def uniform(noise: Noise, count: int) -> Tensor:
    """[R, count] float32 numbers strictly between 0 and 1."""
    offset = _mix(_mix(noise.seeds + _mix(noise.streams)) ^ noise.positions)
    mask = _mix(_mix((noise.seeds >> 32) + noise.positions) ^ offset)
    ids = torch.arange(count, device=offset.device)
    words = _mix(_mix(ids + offset[:, None]) ^ mask[:, None])
    return (((words >> 1).float() + 0.5) * 2.0**-31).clamp_(max=BELOW_ONE)


def gumbel(noise: Noise, count: int) -> Tensor:
    """[R, count] Gumbel noise. Its upper tail comes from uniforms near 0, where float32 is dense."""
    return -torch.log(-torch.log1p(-uniform(noise, count)))
