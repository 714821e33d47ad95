"""The processor that quantised kernels are compiled for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from llvmlite import ir

from forerun.kernels.cpu.quantised.emitter import F32, I8, I32, Emitter, vector


@dataclass(frozen=True)
class Target:
    """A processor, as LLVM names it."""

    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @cached_property
    def products(self) -> Literal["vnni", "pairs", "sdot", "plain"]:
        """How bytes are multiplied. VNNI and Arm's `sdot` sum four products at once, and AVX2 sums pairs."""
        if self.has("avx512vnni") or self.has("avxvnni"):
            return "vnni"
        return "pairs" if self.has("avx2") else "sdot" if self.is_arm and self.has("dotprod") else "plain"

    @property
    def width(self) -> int:
        """The outputs in a register."""
        return 16 if self.has("avx512vnni") else 8 if self.has("avx2") else 4

    def takes_unsigned(self, largest: int) -> bool:
        """Whether weights from 0 to `largest` should be multiplied as they are, rather than as signed bytes."""
        return self.products == "vnni" or largest < 128

    def fma(self, e: Emitter, a: Any, b: Any, c: Any) -> Any:
        if self.is_arm or self.has("fma"):
            return e.intrinsic(f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)
        return e.fadd(e.fmul(a, b), c)

    def from_halves(self, e: Emitter, bits: Any) -> Any:
        """Widen the bits of float16 numbers."""
        count = bits.type.count
        if self.is_arm or self.has("f16c"):
            return e.fpext(e.recast(bits, ir.HalfType()), vector(F32, count))
        # Sign extension and a mask put each field in place, and the product corrects the exponent's bias.
        fields = e.by(e.and_, e.by(e.shl, e.sext(bits, vector(I32, count)), 13), 0x8FFFFFFF - 2**32)
        return e.by(e.fmul, e.recast(fields, F32), 2.0**112)

    def look_up(self, e: Emitter, table: Sequence[int], codes: Any) -> Any:
        """Replace each byte, which is below 16, by its entry of `table`."""
        kind, count = codes.type, codes.type.count
        entries = ir.Constant(vector(I8, max(count, 16)), [*table] * max(count // 16, 1))
        if count >= 32:
            return e.intrinsic(
                f"llvm.x86.{'avx2.pshuf.b' if count == 32 else 'avx512.pshuf.b.512'}", kind, entries, codes
            )
        if count == 16 and self.is_arm:
            return e.intrinsic("llvm.aarch64.neon.tbl1.v16i8", kind, entries, codes)
        for place in map(I32, range(count)):
            codes = e.insert_element(codes, e.extract_element(entries, e.extract_element(codes, place)), place)
        return codes

    def in_order(self, e: Emitter, value: Any) -> Any:
        """Make LLVM finish `value` before it starts any later load, so that it needs no more registers than planned."""
        if self.width != 8:  # the others have twice the registers
            return value
        return e.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0,~{memory}", [value], side_effect=True)
