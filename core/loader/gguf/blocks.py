"""Unpacks GGUF's blocks into `Quantised`, exactly.

Loading a model is mostly this, so every step works on whole words or on whole runs of bytes, never on single bytes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.kernels.quantised import Quantised

_Array = NDArray[Any]
_Parts = dict[str, _Array]  # by the fields of `Quantised`
_EACH_BYTE = 0x0101010101010101
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ5_LEVELS = (
    *(-126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6),
    *(-1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121),
)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _words(field: _Array, dtype: str = "u8") -> _Array:
    return np.ascontiguousarray(field).reshape(-1).view(dtype)


def _spread(field: _Array, bits: int, run: int, out: _Array | None = None) -> _Array:
    """Give each number of `bits` bits a byte. Each `run` of bytes holds its first numbers in the lowest bits."""
    words, each, mask = _words(field), 8 // bits, ((1 << bits) - 1) * _EACH_BYTE
    out = np.empty(each * len(words), words.dtype) if out is None else out
    runs, numbers = out.view(f"V{run}"), np.empty_like(words)
    for index in range(each):
        np.bitwise_and(np.right_shift(words, index * bits, numbers) if index else words, mask, numbers)
        runs[index::each] = numbers.view(runs.dtype)
    return out


def _q8_0(blocks: _Array, codes: _Array) -> _Parts:
    codes.view("V32")[:] = blocks["low"]
    codes ^= 0x80 * _EACH_BYTE
    return {"scales": blocks["d"]}


def _small_block(blocks: _Array, codes: _Array) -> _Parts:
    _spread(blocks["low"], 4, 16, codes)
    fields = blocks.dtype.names or ()
    if "high" in fields:
        codes |= np.unpackbits(_words(blocks["high"], "u1"), bitorder="little").view("u8") << 4
    return {"scales": blocks["d"]} | ({"mins": blocks["m"]} if "m" in fields else {})


def _q6_0(blocks: _Array, codes: _Array) -> _Parts:
    _spread(blocks["low"], 4, 16, codes)
    codes |= _spread(blocks["high"], 2, 8).reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1) << 4
    return {"scales": blocks["d"]}


def _mxfp4(blocks: _Array, codes: _Array) -> _Parts:
    _spread(blocks["low"], 4, 16, codes)
    # The levels are doubled, so the scale is halved. The least one cannot be, and marks a block of zeros.
    return {"scales": np.maximum(blocks["e"], 1) - 1}


def _k_block(blocks: _Array, codes: _Array) -> _Parts:
    _spread(blocks["low"], 4, 32, codes)
    if "high" in (blocks.dtype.names or ()):
        codes |= _spread(blocks["high"], 1, 32) << 4

    def six_bit(first: _Array, nibbles: _Array) -> _Array:
        """The first four numbers are whole, and their bytes' spare bits complete the nibbles of the other four."""
        rest = (nibbles & 0x0F0F0F0F) | ((first >> 2) & 0x30303030)
        return np.stack([first & 0x3F3F3F3F, rest], 1).view("i1")

    return {
        "scales": six_bit(blocks["scales"], blocks["both"]),
        "mins": six_bit(blocks["mins"], blocks["both"] >> 4),
        "super_scales": blocks["d"],
        "super_mins": (blocks["m"] ^ 0x8000).view("f2"),  # negated
    }


def _q6_k(blocks: _Array, codes: _Array) -> _Parts:
    _spread(blocks["low"], 4, 64, codes)
    codes |= _spread(blocks["high"], 2, 32) << 4
    return {"scales": _words(blocks["scales"], "i1"), "super_scales": blocks["d"]}


def _iq4_xs(blocks: _Array, codes: _Array) -> _Parts:
    _spread(blocks["low"], 4, 16, codes)
    groups = np.arange(8, dtype="u4")
    low, high = blocks["scales"][:, None] >> 4 * groups & 15, blocks["tops"][:, None] >> 2 * groups & 3
    return {"scales": (low | high << 4).astype("i1") - 32, "super_scales": blocks["d"]}


def _iq_k(blocks: _Array, codes: _Array) -> _Parts:
    """Each group may raise its levels a little, which no kernel's table can. So a code becomes its level, in 8 bits."""
    five_bits = "high" in (blocks.dtype.names or ())
    levels, lift, run = (_IQ5_LEVELS, 2, 32) if five_bits else (_IQ4_LEVELS, 4, 16)
    _spread(blocks["low"], 4, run, codes)
    if five_bits:
        codes |= _spread(blocks["high"], 1, 32) << 4
    each = codes.view("u1").reshape(-1, 16)
    each[:] = (np.array(levels) + 128).astype("u1")[each]
    each += np.unpackbits(_words(blocks["lifted"], "u1"), bitorder="little")[:, None] * np.uint8(lift)
    groups = np.arange(16, dtype="u8")
    low, high = blocks["scales"][:, None] >> 4 * groups & 15, blocks["tops"][:, None] >> 2 * groups & 3
    return {"scales": (low | high << 4).astype("i1") - 32, "super_scales": blocks["d"]}


@dataclass(frozen=True)
class BlockType:
    """A GGUF type that stays quantised: the fields of one block, and how they make a `Quantised`."""

    fields: str  # each as name:dtype, in NumPy's spelling
    decode: Callable[[_Array, _Array], _Parts]  # writes the codes into its second argument, and returns the rest
    bits: int
    zero: int = 0
    group: int = 32
    levels: tuple[int, ...] | None = None

    def unpack(self, chunks: Iterable[_Array], outputs: int, inputs: int) -> Quantised:
        """`chunks` are the stored bytes, some rows at a time, as [rows, bytes]. None is kept."""
        block = np.dtype([tuple(field.split(":")) for field in self.fields.split()])
        codes = np.empty((outputs, inputs), "u1")
        parts: _Parts = {}
        rows = slice(0, 0)
        for chunk in chunks:
            rows = slice(rows.stop, rows.stop + len(chunk))
            for name, values in self.decode(chunk.reshape(-1).view(block), _words(codes[rows])).items():
                if name not in parts:
                    parts[name] = np.empty((outputs, values.size // len(chunk)), values.dtype)
                parts[name][rows] = values.reshape(len(chunk), -1)
        tensors = {name: torch.from_numpy(values) for name, values in parts.items()}
        if (scales := tensors.pop("scales")).dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        return Quantised(torch.from_numpy(codes), self.bits, self.group, scales, self.zero, self.levels, **tensors)


BLOCK_TYPES = {
    "Q8_0": BlockType("d:f2 low:V32", _q8_0, bits=8, zero=128),
    "Q4_0": BlockType("d:f2 low:V16", _small_block, bits=4, zero=8),
    "Q4_1": BlockType("d:f2 m:f2 low:V16", _small_block, bits=4),
    "Q5_0": BlockType("d:f2 high:u4 low:V16", _small_block, bits=5, zero=16),
    "Q5_1": BlockType("d:f2 m:f2 high:u4 low:V16", _small_block, bits=5),
    "Q6_0": BlockType("d:f2 high:u8 low:V16", _q6_0, bits=6, zero=32),
    "Q4_K": BlockType("d:f2 m:u2 scales:u4 mins:u4 both:u4 low:V128", _k_block, bits=4),
    "Q5_K": BlockType("d:f2 m:u2 scales:u4 mins:u4 both:u4 high:V32 low:V128", _k_block, bits=5),
    "Q6_K": BlockType("low:V128 high:V64 scales:V16 d:f2", _q6_k, bits=6, zero=32, group=16),
    "IQ4_NL": BlockType("d:f2 low:V16", _small_block, bits=4, levels=_IQ4_LEVELS),
    "IQ4_XS": BlockType("d:f2 tops:u2 scales:u4 low:V128", _iq4_xs, bits=4, levels=_IQ4_LEVELS),
    "IQ4_K": BlockType("d:f2 lifted:u2 tops:u4 scales:u8 low:V128", _iq_k, bits=8, zero=128, group=16),
    "IQ5_K": BlockType("d:f2 lifted:u2 tops:u4 scales:u8 low:V128 high:V32", _iq_k, bits=8, zero=128, group=16),
    "MXFP4": BlockType("e:u1 low:V16", _mxfp4, bits=4, levels=_TWICE_E2M1),
}
