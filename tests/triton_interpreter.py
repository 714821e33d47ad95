"""Changes to Triton's interpreter: two that save half of its time, and one that lets the order of a sum show."""

import dataclasses
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_patch, _patched = interpreter._patch_lang, set()


def _patch_once(function):
    """The interpreter swaps in its own operations at a launch, and then again at every call of a device function."""
    if tl.core.is_builtin(tl.load):  # they have been swapped out, so this is a new launch
        _patched.clear()
    if function.__module__ in _patched:
        return None
    _patched.add(function.__module__)
    scope = _patch(function)
    # Triton 3.6 calls `int` on an array of one number, which NumPy 2.4 refuses.
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    return scope


def hasten():
    interpreter._patch_lang = _patch_once
    # It works out whether each sum of integers overflows, and unless it is debugging, drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _dot_in_sixteens(_, a, b, accumulator, *__):
    products = np.ascontiguousarray(a.data.T, np.float32)[:, :, None] * b.data.astype(np.float32)[:, None]
    sums = accumulator.data
    for group in products.reshape(-1, 16, *sums.shape).cumsum(1)[:, -1]:
        sums = sums + group
    return interpreter.TensorHandle(sums, accumulator.dtype.scalar)


def ordered_dots():
    """Make `tl.dot` round as tensor cores do, after each 16 products, so that moving a term changes the last bits."""
    return mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _dot_in_sixteens)
