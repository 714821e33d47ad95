"""How a quantised matrix lies in memory, and the code that writes and reads that layout.

Outputs go in panels of 16, and inputs in blocks of 32. A panel's block is one *plane* of 64 bytes for each bit of a
code. A plane has a word for each output, whose four bytes belong to a *quad* of neighbouring inputs:

- 8 bits: plane j is quad j.
- Fewer: plane j holds the low 4 bits of quads j and j + 4, and the planes after the fourth hold the other bits.
- FP8, which is multiplied as floats, has a byte for each output, input after input.

Scales and minimums are kept apart, each as [panels, groups, 16].
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from forerun.kernels.cpu.quantised.emitter import F32, I8, I16, I32, I64, Emitter, vector
from forerun.kernels.cpu.quantised.target import Target
from forerun.kernels.quantised import QUANT_BLOCK, SUPER_GROUP, Coding

PANEL = 16
PLANE_BYTES = 4 * PANEL
QUADS = QUANT_BLOCK // 4
FP8_SHORTFALL = 256.0  # an FP8 number's bits, read as a float16's, are this many times too small


def _each_byte(byte: int) -> int:
    return int.from_bytes(bytes([byte] * 4), "little", signed=True)


@dataclass(frozen=True)
class Layout:
    """A coding as one processor multiplies it: each weight is `scale * (byte - zero) + minimum`."""

    coding: Coding
    target: Target

    @property
    def _levels(self) -> tuple[int, ...] | range:
        return self.coding.levels or range(1 << self.coding.bits)

    @property
    def largest(self) -> int | None:
        """The largest byte, or None if the bytes are signed."""
        spread = max(self._levels) - min(self._levels)
        return spread if self.target.takes_unsigned(spread) else None

    @property
    def _shift(self) -> int:
        """What is added to a level to make its byte."""
        if self.largest is None:
            return 0 if self.coding.levels else -128
        return -min(self._levels)

    @property
    def zero(self) -> int:
        return self.coding.zero + self._shift

    @property
    def block_bytes(self) -> int:
        return self.coding.bits * PLANE_BYTES

    def _top_bits(self, quad: int) -> tuple[int, int]:
        """The plane that holds a quad's bits above the fourth, and their place in its bytes."""
        plane, place = divmod(quad * (self.coding.bits - 4), 8)
        return 4 + plane, place

    def write_block(self, e: Emitter, source: Any, block: Any, lane: Any) -> None:
        """Put one output's 32 codes in their places."""
        if self.coding.fp8:
            for k in range(QUANT_BLOCK):
                e.write(e.offset(e.add(block, lane), k, PANEL), e.read(e.offset(source, k), I8))
            return
        quads, bits = [e.read(e.offset(source, 4 * quad), I32) for quad in range(QUADS)], self.coding.bits
        if bits == 8:
            planes = [[e.by(e.xor, quad, _each_byte(self._shift % 256))] for quad in quads]
        else:
            low = [e.by(e.and_, quad, _each_byte(15)) for quad in quads]
            planes = [[low[j], e.by(e.shl, low[j + 4], 4)] for j in range(4)] + [[] for _ in range(bits - 4)]
            for index, quad in enumerate(quads if bits > 4 else ()):
                plane, place = self._top_bits(index)
                planes[plane].append(e.by(e.shl, e.by(e.and_, e.by(e.lshr, quad, 4), _each_byte(15)), place))
        for index, fields in enumerate(planes):
            e.write(e.offset(e.offset(block, lane, 4), index, PLANE_BYTES), reduce(e.or_, fields))

    def read_quad(self, e: Emitter, block: Any, lane: Any, count: int, quad: int) -> Any:
        """The four bytes of a quad, for each of `count` outputs from `lane` on."""

        def plane(index: int) -> Any:
            return e.read(e.offset(e.offset(block, lane, 4), index, PLANE_BYTES), I32, count)

        if (bits := self.coding.bits) == 8:
            return e.recast(plane(quad), I8)
        codes = e.masked(e.by(e.lshr, plane(quad % 4), quad // 4 * 4), _each_byte(15))
        if bits > 4:
            index, place = self._top_bits(quad)
            moved = e.by(e.shl if place < 4 else e.lshr, plane(index), abs(4 - place))
            codes = e.or_(codes, e.masked(moved, _each_byte((1 << bits) - 16)))
        codes = e.recast(codes, I8)
        if self.coding.levels:
            return self.target.look_up(e, [(level + self._shift + 128) % 256 - 128 for level in self._levels], codes)
        return codes

    def read_fp8(self, e: Emitter, block: Any, lane: Any, count: int, k: int) -> Any:
        """One input's codes as floats, but for FP8_SHORTFALL."""
        codes = e.sext(e.read(e.offset(e.add(block, lane), k, PANEL), I8, count), vector(I16, count))
        return self.target.from_halves(e, e.by(e.and_, e.by(e.shl, codes, 7), 0xBFFF - 2**16))


@dataclass(frozen=True)
class Groups:
    """The code that reads one panel's scales, or its minimums."""

    e: Emitter
    target: Target
    tables: list[tuple[Any, torch.dtype, int]]  # each factor's address, type and inputs to an entry

    @classmethod
    def of(cls, e: Emitter, layout: Layout, panel: Any, inputs: Any, addresses: list[Any]) -> list["Groups"]:
        """`addresses` has the scales, the minimums, and the super-scales of each."""
        coding, found = layout.coding, []
        for dtype, fine, coarse in zip((coding.scales, coding.mins), addresses[:2], addresses[2:], strict=True):
            if dtype is not None:
                tables = [(fine, dtype, coding.group), *[(coarse, torch.float16, SUPER_GROUP)] * coding.super_groups]
                starts = []
                for address, kind, group in tables:
                    entries = e.by(e.udiv, e.offset(inputs, group - 1), group)
                    starts.append((e.offset(address, e.mul(panel, entries), PANEL * kind.itemsize), kind, group))
                found.append(cls(e, layout.target, starts))
        return found

    def _entries(self, block: Any, half: int) -> list[tuple[Any, torch.dtype, int]]:
        e, found = self.e, []
        for start, dtype, group in self.tables:
            entry = e.offset(I64(half), block, 2) if group < QUANT_BLOCK else e.by(e.udiv, block, group // QUANT_BLOCK)
            found.append((e.offset(start, entry, PANEL * dtype.itemsize), dtype, group))
        return found

    def prefetch(self, block: Any, blocks_ahead: int) -> None:
        for address, dtype, group in self._entries(block, 0):
            self.e.prefetch(self.e.offset(address, -(-blocks_ahead * QUANT_BLOCK // group), PANEL * dtype.itemsize))

    def _widen(self, address: Any, dtype: torch.dtype, count: int) -> Any:
        e, words = self.e, vector(I32, count)
        if dtype == torch.float32:
            return e.read(address, F32, count)
        stored = e.read(address, I16 if dtype.itemsize == 2 else I8, count)
        if dtype == torch.float16:
            return self.target.from_halves(e, stored)
        if dtype == torch.int8:
            return e.sitofp(stored, vector(F32, count))
        # bfloat16 is the top of a float32, and E8M0 is its exponent. The least E8M0, 2 ** -127, is taken as 0.
        return e.recast(e.by(e.shl, e.zext(stored, words), 16 if dtype == torch.bfloat16 else 23), F32)

    def read(self, block: Any, half: int, lane: Any, count: int) -> Any:
        """The values for half of a block, for `count` outputs from `lane` on."""
        places = [
            (self.e.offset(address, lane, dtype.itemsize), dtype) for address, dtype, _ in self._entries(block, half)
        ]
        return reduce(self.e.fmul, [self._widen(*place, count) for place in places])
