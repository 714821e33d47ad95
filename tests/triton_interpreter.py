"""Changes to Triton's interpreter: some that save most of its time, and one that lets the order of a sum show.

The interpreter spends its time on types: each `a + b` promotes, checks and broadcasts before NumPy adds. As in the
compiler, that work depends only on types and constants. So it is done once for each combination, the calls that it
makes to the builder are noted, and afterwards only those are repeated.
"""

import copy
import dataclasses
import functools
import types
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_builder, _semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
_patch_lang, _patched = interpreter._patch_lang, set()
_find_numpy_type, _numpy_types = interpreter._get_np_dtype, {}
_NOTHING_TO_RESTORE = types.SimpleNamespace(restore=lambda: None)
_VARYING = ("create_get_program_id", "create_get_num_programs")


def _constant_key(value):
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is tl.constexpr:
        return kind, _constant_key(value.value)
    if kind in (float, bool, slice):
        return kind, repr(value)
    if isinstance(value, tl.dtype):
        return kind, value.name
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_constant_key, value)
    raise TypeError(f"no key for {kind}")


class _Recording:
    """Stands in for the builder during one operation. `values` holds its operands, its constants and its results."""

    def __init__(self, operands):
        self.values, self.steps, self.whole = list(operands), [], True
        self._places, self._constants = {id(one): place for place, one in enumerate(operands)}, set()
        self._kept = []  # so that no id is used again

    def __getattr__(self, name):
        member = getattr(_builder, name)
        return functools.partial(self._call, name) if callable(member) else member

    def _is_constant(self, value):
        if isinstance(value, list | tuple):
            self.whole &= all(map(self._is_constant, value))
        return not isinstance(value, TensorHandle) or id(value) in self._constants

    def _place(self, value):
        if self._is_constant(value):
            self.values.append(value)
            return len(self.values) - 1
        self.whole &= id(value) in self._places
        return self._places.get(id(value))

    def _call(self, name, *args):
        self._kept.append(result := getattr(_builder, name)(*args))
        if name not in _VARYING and all(map(self._is_constant, args)):
            self._constants.add(id(result))
        else:
            self.steps.append((name, [*map(self._place, args)], len(self.values)))
            self._places[id(result)] = len(self.values)
            self.values.append(None)
        return result

    def replayer(self, result, count):
        """A function from the `count` operands to a result like this one, or None if there can be none."""
        if type(result) is not tl.tensor:
            return None
        last, fields = self._place(result.handle), vars(result) | {"handle": None}
        others, steps = self.values[count:], self.steps

        def replay(values):
            values += others
            for name, places, place in steps:
                values[place] = getattr(_builder, name)(*[values[one] for one in places])
            made = object.__new__(tl.tensor)
            made.__dict__ = {**fields, "handle": values[last]}
            return made

        return replay if self.whole else None


def _record(operation, args, kwargs):
    """Run an operation in full. Returns its result and its replayer."""
    operands = []

    def apart(value):  # or `x * x` would be taken for the rule of `x * y`
        if type(value) is tl.tensor:
            operands.append(copy.copy(value.handle))
            return tl.tensor(operands[-1], value.type)
        return value

    args, kwargs = [*map(apart, args)], {name: apart(value) for name, value in kwargs.items()}
    _semantic.builder = recording = _Recording(operands)
    truth, tl.tensor.__bool__ = tl.tensor.__bool__, lambda _: True  # as in the compiler: `if other` means "if given"
    try:
        result = operation(*args, **kwargs, _semantic=_semantic)
    finally:
        _semantic.builder, tl.tensor.__bool__ = _builder, truth
    return result, recording.replayer(result, len(operands))


def _patch_operation(owner, name, operation, _, scope):
    replayers = {}

    def run(*args, **kwargs):
        kwargs.pop("_semantic", None)
        if _semantic.builder is not _builder:  # a part of an operation that is being recorded
            return operation(*args, **kwargs, _semantic=_semantic)
        key, operands = [*kwargs], []
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is tl.tensor:
                key.append(value.type.name)
                operands.append(value.handle)
            else:
                try:
                    key.append((_constant_key(value),))
                except TypeError:
                    return operation(*args, **kwargs, _semantic=_semantic)
        if replay := replayers.get(key := tuple(key)):
            return replay(operands)
        result, replayers[key] = _record(operation, args, kwargs)
        return result

    scope.set_attr(owner, name, run)


def _patch_for_good(function):
    """The interpreter swaps in its own operations at each launch and each call. This process needs no others."""
    if function.__module__ not in _patched:
        _patched.add(function.__module__)
        _patch_lang(function)
        # Triton 3.6 calls `int` on an array of one number, which NumPy 2.4 refuses.
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    return _NOTHING_TO_RESTORE


def _numpy_type(kind):
    if kind.name not in _numpy_types:
        _numpy_types[kind.name] = _find_numpy_type(kind)
    return _numpy_types[kind.name]


def hasten():
    interpreter._patch_lang, interpreter._patch_attr = _patch_for_good, _patch_operation
    # It works out whether each sum of integers overflows, and unless it is debugging, drops the answer.
    _builder.options = dataclasses.replace(_builder.options, sanitize_overflow=_builder.options.debug)
    interpreter._get_np_dtype = _numpy_type
    # Every tensor is on the CPU already.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None


def _dot_in_sixteens(_, a, b, accumulator, *__):
    left, right = (np.ascontiguousarray(x, np.float32).reshape(len(x) // 16, 16, -1) for x in (a.data.T, b.data))
    groups = left[:, 0, :, None] * right[:, 0, None]
    for index in range(1, 16):
        groups += left[:, index, :, None] * right[:, index, None]
    sums = accumulator.data
    for group in groups:
        sums = sums + group
    return TensorHandle(sums, accumulator.dtype.scalar)


def ordered_dots():
    """Make `tl.dot` round as tensor cores do, after each 16 products, so that moving a term changes the last bits."""
    return mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _dot_in_sixteens)
