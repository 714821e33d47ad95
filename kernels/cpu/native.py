"""The scalar primitives of the CPU kernels: raw pointers, atomics, and the decorator that compiles a kernel."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from forerun.kernels.cpu.machine import IS_X86

Pointer: TypeAlias = Any
I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()

# No fast-math: the compiler may neither reorder a sum nor fuse a multiply, so the source fixes every bit.
kernel = numba.njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    """Emit a call to a function that LLVM or the C library provides."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _pointer_to(element: Any) -> Callable[[int], Pointer]:
    kind = types.CPointer(element)

    @intrinsic
    def from_address(_: Any, address: Any) -> Any:
        return kind(types.int64), lambda context, builder, _, a: builder.inttoptr(a[0], context.get_value_type(kind))

    return from_address


floats, ints, halves, flags = map(_pointer_to, (types.float32, types.int64, types.uint16, types.uint8))


@intrinsic
def at(_: Any, pointer: Any, index: Any) -> Any:
    """The pointer to `pointer[index]`."""
    return pointer(pointer, types.int64), lambda _, builder, __, a: builder.gep(a[0], [a[1]])


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, a: builder.ptrtoint(a[0], I64)


@intrinsic(prefer_literal=True)
def unpack(_: Any, pointer: Any, count: Any) -> Any:
    """The first `count` words at `pointer`, as a tuple."""
    kind = types.UniTuple(types.int64, count.literal_value)

    def emit(context: Any, builder: Any, _: Any, a: Any) -> Any:
        return context.make_tuple(builder, kind, [builder.load(builder.gep(a[0], [I64(i)])) for i in range(len(kind))])

    return kind(pointer, count), emit


@intrinsic
def as_float(_: Any, word: Any) -> Any:
    return types.float32(types.int64), lambda _, builder, __, a: builder.bitcast(builder.trunc(a[0], I32), F32)


@intrinsic
def fetch_add(_: Any, pointer: Any, amount: Any) -> Any:
    return types.int64(pointer, types.int64), lambda _, builder, __, a: builder.atomic_rmw("add", *a, "acq_rel")


@intrinsic
def load_acquire(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, a: builder.load_atomic(a[0], "acquire", 8)


@intrinsic
def pause(_: Any) -> Any:
    """Tell the processor that this thread is spinning."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        if IS_X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
        return context.get_dummy_value()

    return types.none(), emit


@intrinsic
def call_address(_: Any, address: Any) -> Any:
    """Call a C function that takes no arguments."""

    def emit(_: Any, builder: Any, __: Any, a: Any) -> Any:
        return builder.call(builder.inttoptr(a[0], ir.FunctionType(I32, []).as_pointer()), [])

    return types.int32(types.int64), emit


@intrinsic
def call_task(_: Any, address: Any, arguments: Any, task: Any, scratch: Any) -> Any:
    """Call the compiled task at an address."""

    def emit(context: Any, builder: Any, _: Any, a: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in a[1:]])
        builder.call(builder.inttoptr(a[0], kind.as_pointer()), a[1:])
        return context.get_dummy_value()

    return types.none(types.int64, arguments, types.int64, scratch), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line. An address outside any allocation is harmless."""
    read, keep, data = I32(0), I32(3), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), [builder.inttoptr(address, I8.as_pointer()), read, keep, data])
