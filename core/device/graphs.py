"""CUDA graphs: a step's work is padded to one of a few sizes, recorded once for each, and replayed."""

import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from forerun.core.device.host_use import HostUse
from forerun.core.device.transfer import StaticInputs, upload
from forerun.core.errors import describe, logger
from forerun.kernels.interface import cdiv

_Result = TypeVar("_Result")
_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process
_thread = threading.local()
_STREAMS = 32  # PyTorch has so many for each device, and hands them out in turn


def cold_runs() -> int:
    """Count the runs on this thread that compiled or captured something. Their time says nothing about later runs."""
    return getattr(_thread, "cold_runs", 0)


def captures() -> int:
    """Count the graphs that a `CudaGraphRunner` has captured on this thread."""
    return getattr(_thread, "captures", 0)


def power_of_two(count: int, most: int) -> int:
    """The bucket for whatever costs next to nothing to pad, such as the number of requests."""
    return min(1 << (count - 1).bit_length(), most)


def padded_rows(count: int, most: int) -> int:
    """The bucket for a pass's rows. Padding is free while a pass is memory-bound, and then adds at most an eighth."""
    if count <= 16:
        return power_of_two(count, most)
    step = max(16, 1 << (count.bit_length() - 4))
    return min(cdiv(count, step) * step, most)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, as freeing a dropped engine's graphs during a capture would spoil the capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@dataclass(eq=False)
class Graph:
    """A CUDA graph, with what the host must do around each replay, such as telling other ranks to replay theirs."""

    cuda: Any
    pool: Any  # its working memory
    stream: Any  # on which it was captured
    escorts: list[Callable[[], AbstractContextManager[object]]] = field(default_factory=list)

    def replay(self) -> None:
        with ExitStack() as stack:
            for escort in self.escorts:
                stack.enter_context(escort())
            self.cuda.replay()


_graphs = weakref.WeakSet[Graph]()


def _unused_stream(device: torch.device) -> Any:
    """Graphs that are captured on one stream share a cuBLAS workspace, which PyTorch frees when any of them ends."""
    taken = {graph.stream for graph in _graphs}
    for _ in range(_STREAMS):
        if (stream := torch.cuda.Stream(device)) not in taken:
            break
    return stream


def being_captured() -> Graph | None:
    """The graph that this thread is capturing, if any."""
    return getattr(_thread, "graph", None)


@contextmanager
def capture(device: torch.device, beside: Graph | None) -> Iterator[Graph]:
    """Capture a graph that shares its working memory with the one `beside` it, or else has a new pool.

    Not torch.cuda.graph, which would stall the step and empty the allocator's caches each time.
    """
    # A thread's first use of cuBLAS makes a handle, which a capture forbids. The other stream's workspace is left to
    # be made during a capture, so that it lies in the pool and stays valid for as long as any of the pool's graphs.
    torch.cuda.current_blas_handle()
    with _capturing, _without_collection():
        shared = (beside.pool, beside.stream) if beside else (torch.cuda.graph_pool_handle(), _unused_stream(device))
        _graphs.add(graph := Graph(torch.cuda.CUDAGraph(), *shared))
        with torch.cuda.stream(graph.stream):
            graph.cuda.capture_begin(pool=graph.pool, capture_error_mode="thread_local")
            _thread.graph = graph
            try:
                yield graph
            finally:
                _thread.graph = None
                graph.cuda.capture_end()


@dataclass
class _Bucket:
    """The static inputs, the graph and the result for one set of input shapes."""

    inputs: StaticInputs
    graph: Any = None
    result: Any = None
    fits: bool = True  # until a capture runs out of memory


class CudaGraphRunner:
    """Captures one function in a CUDA graph for each set of input shapes, and replays the graphs.

    The function may depend only on its arguments and on buffers that never move, and may not read a device value. Its
    result is valid until the next `run`. Each bucket keeps a result of its own, so large ones go in buffers.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self._buckets: dict[Hashable, _Bucket] = {}
        self._records = device.type == "cuda"  # elsewhere the same static buffers are used, but nothing is recorded
        self._checked = False  # whether a run has been watched for calls that need the host
        self._latest: Graph | None = None  # the buckets' graphs share their working memory

    def run(self, function: Callable[..., _Result], static: bool, *inputs: Tensor | None, **constants: Any) -> _Result:
        """Call `function(*inputs, **constants)` with the inputs on the device, through a graph only if `static`."""
        if not static:
            return function(*(None if x is None else upload(x, self._device) for x in inputs), **constants)
        key = (*(None if x is None else x.shape for x in inputs), *constants.items())
        bucket = self._buckets.get(key)
        if bucket is None or (self._records and bucket.fits and bucket.graph is None):
            _thread.cold_runs = cold_runs() + 1
        if bucket is None:
            # The first use is not recorded. It compiles the kernels, and makes whatever is made only once.
            bucket = _Bucket(StaticInputs(inputs, self._device))
            bucket.inputs.fill(inputs)
            result = function(*bucket.inputs.buffers, **constants)
            self._buckets[key] = bucket
            return result
        bucket.inputs.fill(inputs)
        call = partial(function, *bucket.inputs.buffers, **constants)
        if self._records and not self._checked:
            return self._check_host_use(call)
        if self._records and bucket.fits and bucket.graph is None:
            self._capture(bucket, call)
        if bucket.graph is None:
            return call()
        bucket.graph.replay()
        return bucket.result

    def _give_up(self, reason: str) -> None:
        self._records = False
        logger.warning("%s cannot be captured in a CUDA graph, so it runs slower: %s", self._name, reason)

    def _check_host_use(self, call: Callable[[], _Result]) -> _Result:
        with HostUse() as use:
            result = call()
        self._checked = True
        if use.found:
            self._give_up(f"its call of {use.found} needs the host")
        return result

    def _capture(self, bucket: _Bucket, call: Callable[[], Any]) -> None:
        try:
            with capture(self._device, self._latest) as graph:
                bucket.result = call()
            bucket.graph = self._latest = graph
            _thread.captures = captures() + 1
        except torch.OutOfMemoryError:  # a smaller bucket may still fit
            if all(one.fits for one in self._buckets.values()):
                message = "%s cannot be captured at every size, for lack of memory; lower gpu_memory_utilization"
                logger.warning(message, self._name)
            bucket.fits = False
        except Exception as error:
            self._give_up(describe(error))
