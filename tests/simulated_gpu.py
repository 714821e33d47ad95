"""A stand-in for CUDA on a CPU, strict where CUDA is strict, so that the GPU path's mistakes show without a GPU.

- Tensors on the "GPU" are marked CPU tensors. Mixing them with unmarked ones fails, as does giving Triton those.
- A non-blocking download holds rubbish until the host waits, for everything or for an event recorded after it. Every
  wait is counted.
- A graph records operations and replays them on the same memory, without Python. Capture refuses host reads, host data
  and shapes that depend on values, and a thread's first use of cuBLAS. A replay spoils what the pool's previous graph
  left.

It shows nothing of speed, of races between threads, or of the compiled code.
"""

import contextlib
import threading
import time
import types
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map
from triton.runtime.interpreter import GridExecutor

GPU, MEMORY = torch.device("cuda", 0), 4 << 30
READS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal"}


def tensors(value):
    found = []
    for one in value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]:
        if isinstance(one, Tensor):
            found.append(one)
        elif isinstance(one, (list, tuple, dict)) and one:
            found += tensors(one)
    return found


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def place(value, gpu):
    for tensor in tensors(value):
        tensor.untyped_storage().on_gpu = gpu
    return value


def spoil(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else tensor.dtype != torch.bool and -77)


def is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


@contextlib.contextmanager
def unwatched():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextlib.contextmanager
def watching_launches(note):
    """Show `note` each launch of a Triton kernel, and hide the interpreter's own use of PyTorch."""
    launch = GridExecutor.__call__

    def watched(executor, *args, **kwargs):
        with unwatched():
            note(executor, args, kwargs)
            launch(executor, *args, **kwargs)

    with mock.patch.object(GridExecutor, "__call__", watched):
        yield


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function.__name__ in ("tolist", "numpy"):  # on a CPU, these dispatch nothing
            raise RuntimeError(f"{function.__name__} reads a value")
        return function(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    """The operations of a region, none of which a CUDA graph would refuse."""

    def __init__(self):
        super().__init__()
        self.steps, self.made = [], {}

    @contextlib.contextmanager
    def recording(self):
        with watching_launches(lambda *step: self.steps.append((*step, None))), _NoReads(), self:
            yield

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name.startswith("index") and isinstance(args[1], list | tuple):
            by_value = any(index.dtype == torch.bool for index in tensors(args[1]))
        else:
            by_value = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if by_value or name == "lift_fresh":
            raise RuntimeError(f"{op} reads a value, takes its shape from one, or brings data from the host")
        result = op(*args, **kwargs)
        with unwatched():
            given = {id(tensor.untyped_storage()) for tensor in tensors((args, kwargs))}
            fresh = [tensor for tensor in tensors(result) if id(tensor.untyped_storage()) not in given]
            self.made |= {id(tensor.untyped_storage()): tensor for tensor in fresh}
        if fresh or op._schema.is_mutable:
            self.steps.append((op, args, kwargs, result if fresh else None))
        return result

    def replay(self):
        for op, args, kwargs, result in self.steps:
            for old, new in zip(tensors(result), tensors(op(*args, **kwargs)), strict=False):
                old.copy_(new)

    def signature(self):
        """Each operation with its arguments: a buffer by its address, and a tensor made here by its turn."""
        turns = {key: turn for turn, key in enumerate(self.made)}

        def name(x):
            if not isinstance(x, Tensor):
                return repr(x)
            return (
                f"{turns.get(id(x.untyped_storage()), hex(x.data_ptr()))} {x.storage_offset()} {x.shape} {x.stride()}"
            )

        return [
            (f"{op.fn.__name__}{op.grid}" if isinstance(op, GridExecutor) else str(op), tree_map(name, (args, kwargs)))
            for op, args, kwargs, _ in self.steps
        ]


class _Graph:
    gpu = None

    def capture_begin(self, pool, **_):
        self.tape, self.pool, self.fresh, self._stack = Tape(), pool, True, contextlib.ExitStack()
        self._stack.enter_context(mock.patch.object(self.gpu, "_capturing", True))
        self._stack.enter_context(self.tape.recording())

    def capture_end(self):
        self._stack.close()

    def replay(self):
        with unwatched():
            if self.pool.last not in (None, self.tape):
                for tensor in self.pool.last.made.values():
                    spoil(tensor)
            if not self.fresh:  # capturing, which on a GPU runs nothing, has already done the first replay's work
                self.tape.replay()
        self.fresh, self.pool.last = False, self.tape


class _Event:
    """Has happened only once the host has waited. Its time is what the GPU's `clock` said when it was recorded."""

    gpu = None

    def __init__(self, enable_timing=False):
        self._timing, self._waits = enable_timing, -1

    def record(self, stream=None):
        self._waits, self._seconds = self.gpu.waits, self.gpu.clock()
        self._downloads = self.gpu._downloads.copy()

    def synchronize(self):
        self.gpu._wait(downloads=self._downloads)

    def query(self):
        return self.gpu.waits > self._waits

    def elapsed_time(self, end):
        if not all(event._timing and event.query() for event in (self, end)):
            raise RuntimeError("both events must have timing enabled, and must have happened")
        return (end._seconds - self._seconds) * 1e3


@contextlib.contextmanager
def _capturing(graph, pool):
    graph.capture_begin(pool)
    yield
    graph.capture_end()


class SimulatedGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits, self._downloads, self._capturing = 0, [], False
        self.clock, self._thread = time.perf_counter, threading.local()

    def _wait(self, *_, downloads=None):
        if self._capturing:
            raise RuntimeError("the host cannot wait for the device during a capture")
        self.waits += 1
        with unwatched():
            for download in self._downloads if downloads is None else downloads:
                if download:
                    Tensor.copy_(download.pop(0), download.pop())
        self._downloads = [download for download in self._downloads if download]

    def _use_cublas(self):
        if self._capturing and not hasattr(self._thread, "handle"):
            raise RuntimeError("a thread cannot create its cuBLAS handle during a capture")
        self._thread.handle = True

    def _cross(self, source, to_gpu, non_blocking):
        if self._capturing:
            raise RuntimeError("a graph cannot hold a copy to or from the host")
        if not non_blocking or (to_gpu and not getattr(source.untyped_storage(), "pinned", False)):
            self._wait()

    def _move(self, source, *args, non_blocking=False, **kwargs):
        places = [x for x in (*args, kwargs.get("device")) if isinstance(x, str | torch.device | Tensor)]
        to_gpu = any(is_cuda(x) or (isinstance(x, Tensor) and on_gpu(x)) for x in places) if places else on_gpu(source)
        args, kwargs = tree_map(lambda x: "cpu" if is_cuda(x) else x, (args, kwargs))
        if to_gpu == on_gpu(source):
            return place(source.to(*args, **kwargs), to_gpu)
        self._cross(source, to_gpu, non_blocking)
        result = place(source.to(*args, **kwargs | {"copy": True}), to_gpu)
        if non_blocking and not to_gpu:
            self._downloads.append([result, result.clone()])
            spoil(result)
        return result

    def __torch_function__(self, function, _, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda") and on_gpu(args[0]):
            return GPU if function.__self__.__name__ == "device" else True
        if name in ("__set__", "device", "_parse_to", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(*args, *[name] * (name != "to"), **kwargs)
        if name == "pin_memory":
            pinned = args[0].clone()
            pinned.untyped_storage().pinned = True
            return pinned
        given = tensors((args, kwargs))
        gpu = any(map(on_gpu, given))
        if name in ("copy_", "__setitem__", "__getitem__") and (on_gpu(args[0]) or name != "__getitem__"):
            indices = [] if name == "copy_" else args[1] if isinstance(args[1], tuple) else [args[1]]
            if gpu and (any(isinstance(x, list) for x in indices) or not all(map(on_gpu, given))):
                self._cross(given[-1], on_gpu(args[0]), kwargs.get("non_blocking"))
            gpu = on_gpu(args[0])
        elif gpu and (name == "numpy" or any(tensor.ndim and not on_gpu(tensor) for tensor in given)):
            raise RuntimeError(f"{name} was given tensors on both the GPU and the host")
        if kwargs.get("device") is not None:
            gpu = is_cuda(kwargs["device"])
            kwargs = kwargs | {"device": "cpu"} if gpu else kwargs
        if gpu and (name in READS or name in ("tensor", "new_tensor")):
            self._wait()
        if gpu and name in ("mm", "addmm"):
            self._use_cublas()
        result = function(*args, **kwargs)
        old = {id(tensor.untyped_storage()) for tensor in given}
        place([tensor for tensor in tensors(result) if id(tensor.untyped_storage()) not in old], gpu)
        return result

    @contextlib.contextmanager
    def installed(self):
        def check(executor, args, kwargs):
            if not all(map(on_gpu, tensors((args, kwargs)))):
                raise ValueError(f"{executor.fn.__name__} was given a tensor on the host")

        class Nothing(contextlib.nullcontext):  # a class, as libraries name these in their annotations
            synchronize = self._wait

        cuda = {
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "mem_get_info": lambda *_: (MEMORY, MEMORY),
            "memory_allocated": lambda *_: 0,
            "get_device_properties": lambda *_: types.SimpleNamespace(multi_processor_count=2, name="simulated"),
            "synchronize": self._wait,
            "CUDAGraph": type("CUDAGraph", (_Graph,), {"gpu": self}),
            "Event": type("Event", (_Event,), {"gpu": self}),
            "graph": _capturing,
            "graph_pool_handle": lambda: types.SimpleNamespace(last=None),
            "current_blas_handle": self._use_cublas,
            **dict.fromkeys(["device", "stream", "Stream", "current_stream", "empty_cache"], Nothing),
        }
        with mock.patch.multiple(torch.cuda, **cuda), watching_launches(check), self:
            yield self
