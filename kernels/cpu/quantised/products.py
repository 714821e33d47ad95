"""Each processor's way to sum products of bytes."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

from llvmlite import ir

from forerun.kernels.cpu.quantised.emitter import I16, I32, Emitter, vector
from forerun.kernels.cpu.quantised.target import Target

LARGEST_ACTIVATION = 127


@dataclass(frozen=True)
class DotProduct:
    """Adds up products of bytes, exactly, four to a lane. This one needs no special instruction."""

    target: Target
    rows: int  # whose sums for a panel stay in registers
    step: int = 1  # quads that `add` takes at once

    def prepare(self, e: Emitter, weights: Any) -> Any:
        """Do the work on a quad of weights that every row shares."""
        return weights

    def _sum(self, e: Emitter, weights: list[Any], inputs: list[Any]) -> Any:
        count = inputs[0].type.count
        each = e.mul(*(e.sext(one, vector(I32, count)) for one in (*weights, *inputs)))
        return reduce(e.add, [e.pick(each, range(at, count, 4)) for at in range(4)])

    def add(self, e: Emitter, total: Any, weights: list[Any], inputs: list[Any]) -> Any:
        """`total` is None at first."""
        term = self._sum(e, weights, inputs)
        return term if total is None else e.add(total, term)

    def finish(self, e: Emitter, total: Any) -> Any:
        """Return the sums as 32-bit integers."""
        return total


class _Vnni(DotProduct):
    """One instruction multiplies unsigned weights by signed inputs, and adds."""

    def add(self, e: Emitter, total: Any, weights: list[Any], inputs: list[Any]) -> Any:
        kind, operands = vector(I32, self.target.width), [e.recast(one, I32) for one in (*weights, *inputs)]
        name = f"llvm.x86.avx512.vpdpbusd.{32 * kind.count}"
        return e.intrinsic(name, kind, total or ir.Constant(kind, None), *operands)


class _Sdot(DotProduct):
    """Arm's instruction for the same, on signed weights."""

    def add(self, e: Emitter, total: Any, weights: list[Any], inputs: list[Any]) -> Any:
        kind = vector(I32, 4)
        return e.intrinsic(
            "llvm.aarch64.neon.sdot.v4i32.v16i8", kind, total or ir.Constant(kind, None), *weights, *inputs
        )


def _pairs(e: Emitter, unsigned: Any, signed: Any) -> Any:
    return e.intrinsic("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), unsigned, signed)


def _widened(e: Emitter, pairs: Any) -> Any:
    return e.intrinsic("llvm.x86.avx2.pmadd.wd", vector(I32, 8), pairs, ir.Constant(pairs.type, [1] * 16))


class _Pairs(DotProduct):
    """AVX2 sums pairs of products in 16 bits, so they are widened before they can overflow."""

    def _sum(self, e: Emitter, weights: list[Any], inputs: list[Any]) -> Any:
        return _widened(e, reduce(e.add, [_pairs(e, *both) for both in zip(weights, inputs, strict=True)]))


class _NarrowPairs(DotProduct):
    """For weights so small that a whole group's sums fit in 16 bits."""

    def _sum(self, e: Emitter, weights: list[Any], inputs: list[Any]) -> Any:
        return _pairs(e, *weights, *inputs)

    def finish(self, e: Emitter, total: Any) -> Any:
        return _widened(e, total)


class _SignedPairs(DotProduct):
    """For weights of 8 bits, whose pairs fit only once each sign has moved to the input."""

    def prepare(self, e: Emitter, weights: Any) -> Any:
        return weights, e.intrinsic("llvm.abs.v32i8", weights.type, weights, ir.IntType(1)(0))

    def _sum(self, e: Emitter, weights: list[Any], inputs: list[Any]) -> Any:
        signs, sizes = weights[0]
        return _widened(e, _pairs(e, sizes, e.intrinsic("llvm.x86.avx2.psign.b", signs.type, *inputs, signs)))


def choose(target: Target, largest: int | None, quads: int) -> DotProduct:
    """The way to sum so many quads of weights, which run from 0 to `largest`, or are signed if that is None."""
    if target.products == "vnni":
        return _Vnni(target, 12 if target.width == 16 else 6)
    if target.products != "pairs":
        return _Sdot(target, 4) if target.products == "sdot" else DotProduct(target, 2)
    if largest is None:
        return _SignedPairs(target, 4)
    room = (2**15 - 1) // (2 * LARGEST_ACTIVATION * largest)  # the quads whose products fit in 16 bits
    return _NarrowPairs(target, 6) if room >= quads else _Pairs(target, 4, min(room, 2))
