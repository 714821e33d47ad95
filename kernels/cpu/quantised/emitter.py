"""Writes a task's LLVM code directly. No optimiser runs on it, so it compiles in milliseconds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
vector = ir.VectorType


def _bits(element: Any) -> int:
    return 32 if element == F32 else 16 if element == ir.HalfType() else element.width


class Emitter(ir.IRBuilder):
    """Builds one `function(arguments, task, scratch)`. Addresses are 64-bit integers, and offsets count bytes."""

    def __init__(self, module: ir.Module, name: str) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), name)
        super().__init__(function.append_basic_block())
        self._arguments, self.task, self.scratch = function.args

    def arguments(self, count: int) -> list[Any]:
        return [self.read(self.offset(self._arguments, 8 * index), I64) for index in range(count)]

    def by(self, operation: Callable[..., Any], value: Any, number: float) -> Any:
        """Apply an operation to a value and a constant, which fills every lane of a vector."""
        lanes = [number] * value.type.count if isinstance(value.type, vector) else number
        return operation(value, ir.Constant(value.type, lanes))

    def offset(self, base: Any, index: Any, size: Any = 1) -> Any:
        """base + index * size"""
        if isinstance(index, int) and isinstance(size, int):
            return self.add(base, I64(index * size))
        index, size = (I64(one) if isinstance(one, int) else one for one in (index, size))
        return self.add(base, self.mul(index, size))

    def least(self, value: Any, other: Any) -> Any:
        return self.select(self.icmp_signed("<", value, other), value, other)

    def read(self, address: Any, element: Any, count: int | None = None) -> Any:
        kind = element if count is None else vector(element, count)
        return self.load(self.inttoptr(address, kind.as_pointer()), align=1)

    def write(self, address: Any, value: Any) -> None:
        self.store(value, self.inttoptr(address, value.type.as_pointer()), align=1)

    def masked(self, words: Any, mask: int) -> Any:
        """`words & mask`, with the mask read from memory each time, where LLVM would give it a register for good."""
        name = f"mask {mask} of {words.type.count}"
        if (stored := self.module.globals.get(name)) is None:
            stored = ir.GlobalVariable(self.module, words.type, name)
            stored.initializer, stored.linkage = ir.Constant(words.type, [mask] * words.type.count), "internal"
        return self.and_(words, self.load(stored))

    def pick(self, lanes: Any, places: Iterable[int]) -> Any:
        places = list(places)
        return self.shuffle_vector(lanes, lanes, ir.Constant(vector(I32, len(places)), places))

    def repeat(self, scalar: Any, count: int) -> Any:
        return self.pick(self.bitcast(scalar, vector(scalar.type, 1)), [0] * count)

    def spread(self, address: Any, element: Any, count: int) -> Any:
        """Read one number into every lane."""
        return self.repeat(self.read(address, element), count)

    def recast(self, lanes: Any, element: Any) -> Any:
        """View a vector's bits as another kind of element."""
        return self.bitcast(lanes, vector(element, lanes.type.count * _bits(lanes.type.element) // _bits(element)))

    def intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, kind, name), arguments)

    def prefetch(self, address: Any) -> None:
        """Ask for a cache line. An address outside any allocation is harmless."""
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), self.inttoptr(address, I8.as_pointer()), *map(I32, (0, 3, 1)))

    @contextmanager
    def loop(self, end: Any, start: Any = None, carried: list[Any] | None = None) -> Iterator[Any]:
        """Repeat the code inside for each index of a range, which must not be empty.

        Values that the code puts in the list `carried` are there in the next round, and after the last.
        """
        before, body = self.block, self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        index = self.phi(I64)
        index.add_incoming(I64(0) if start is None else start, before)
        carried = carried or []
        variables = [self.phi(value.type) for value in carried]
        for variable, value in zip(variables, carried, strict=True):
            variable.add_incoming(value, before)
        carried[:] = variables
        yield index
        for variable, value in zip(variables, carried, strict=True):
            variable.add_incoming(value, self.block)
        index.add_incoming(following := self.add(index, I64(1)), self.block)
        self.cbranch(self.icmp_signed("!=", following, end), body, after := self.append_basic_block())
        self.position_at_end(after)

    def cases(self, value: Any, numbers: Iterable[int]) -> Iterator[int]:
        """Yield each number. The code that is written meanwhile runs only if `value` equals it."""
        switch = self.switch(value, after := self.append_basic_block())
        for number in numbers:
            switch.add_case(I64(number), block := self.append_basic_block())
            self.position_at_end(block)
            yield number
            self.branch(after)
        self.position_at_end(after)
