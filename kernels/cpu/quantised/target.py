"""The processor that quantised kernels are compiled for, and its instructions for products of bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Literal

from llvmlite import ir

from forerun.kernels.cpu.quantised.emitter import F32, I8, I16, I32, Emitter, vector

LARGEST_ACTIVATION = 127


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

    def prepare(self, e: Emitter, weights: Any, largest: int | None) -> Any:
        """Do the part of `dot` that every row shares."""
        if self.products == "pairs" and largest is None:
            return weights, e.intrinsic("llvm.abs.v32i8", weights.type, weights, ir.IntType(1)(0))
        return weights

    def dot(self, e: Emitter, weights: Sequence[Any], largest: int | None, address: Any) -> Any:
        """Sum, exactly, each lane's four bytes in each of `weights` times the next four bytes at `address`.

        The weights run from 0 to `largest`, or are signed if that is None.
        """
        sums = vector(I32, self.width)
        if self.is_arm:  # its instruction picks the word from a register
            words = [e.read(e.offset(address, 16 * at), I32, 4) for at in range(len(weights) // 4)]
            inputs = [e.pick(words[at // 4], [at % 4] * 4) for at in range(len(weights))]
        else:
            inputs = [e.spread(e.offset(address, 4 * at), I32, self.width) for at in range(len(weights))]
        pairs = zip(weights, [e.recast(word, I8) for word in inputs], strict=True)
        if self.products == "pairs":
            return _dot_in_pairs(e, list(pairs), largest)
        total = ir.Constant(sums, None)
        for w, x in pairs:
            if self.products == "vnni":
                name = f"llvm.x86.avx512.vpdpbusd.{32 * self.width}"
                total = e.intrinsic(name, sums, total, e.recast(w, I32), e.recast(x, I32))
            elif self.products == "sdot":
                total = e.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", sums, total, w, x)
            else:
                each = e.mul(*(e.sext(one, vector(I32, w.type.count)) for one in (w, x)))
                total = reduce(e.add, [e.pick(each, range(at, w.type.count, 4)) for at in range(4)], total)
        return total


def _dot_in_pairs(e: Emitter, pairs: list[tuple[Any, Any]], largest: int | None) -> Any:
    """AVX2 multiplies unsigned by signed bytes into 16-bit sums, which are widened before they can overflow."""
    halves = vector(I16, 16)
    if largest is None:  # move each weight's sign to its input
        pairs = [(size, e.intrinsic("llvm.x86.avx2.psign.b", x.type, x, w)) for (w, size), x in pairs]
    room = (2**15 - 1) // (2 * LARGEST_ACTIVATION * (largest or 128))
    total = None
    for start in range(0, len(pairs), room):
        terms = [e.intrinsic("llvm.x86.avx2.pmadd.ub.sw", halves, *pair) for pair in pairs[start : start + room]]
        wide = e.intrinsic(
            "llvm.x86.avx2.pmadd.wd", vector(I32, 8), reduce(e.add, terms), ir.Constant(halves, [1] * 16)
        )
        total = wide if total is None else e.add(total, wide)
    return total
