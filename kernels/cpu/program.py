"""Runs a list of jobs on several threads in one native call, so that a model's pass never returns to Python.

Each thread starts on its own share of a job's tasks and then takes what is left of the others'. A job ends when its
tasks are done, not when every thread has reached it, so a thread that the system has preempted delays little.
"""

import array
import ctypes
import functools
import hashlib
import struct
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types

from forerun.kernels.cpu import experts, native, recurrent
from forerun.kernels.cpu.attention import paged_attention_task
from forerun.kernels.cpu.cache import compile_cached
from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.layers import add_rms_norm_task, elementwise_task, rotate_and_store_task
from forerun.kernels.cpu.linear import linear_task, lookup_task, pack_task
from forerun.kernels.cpu.native import Pointer, at, fetch_add, floats, ints, kernel, load_acquire, unpack
from forerun.kernels.cpu.placing import copy_accepted_kv_task, prepare_task
from forerun.kernels.cpu.sampling import filter_logits_task, sample_task, score_task, top_task, verify_tree_task
from forerun.kernels.interface import cdiv

_FUNCTIONS = (
    linear_task,
    lookup_task,
    add_rms_norm_task,
    elementwise_task,
    rotate_and_store_task,
    paged_attention_task,
    filter_logits_task,
    sample_task,
    score_task,
    verify_tree_task,
    prepare_task,
    copy_accepted_kv_task,
    top_task,
    pack_task,
    recurrent.gated_delta_task,
    recurrent.short_convolution_task,
    recurrent.store_inputs_task,
    recurrent.copy_accepted_inputs_task,
    *experts.TASKS,
)
_FIRST_OF_EXPERTS, _ALL = len(_FUNCTIONS) - len(experts.TASKS), len(_FUNCTIONS)
_JOB_WORDS = 40
_LINE_WORDS = 8  # each counter has a cache line to itself
_SPINS_BEFORE_YIELD = 2000
_compiling = threading.Lock()


@kernel
def _run_task(function: int, arguments: Pointer, task: int, scratch: Pointer) -> None:
    # In the order of _FUNCTIONS.
    if function == 0:
        linear_task(arguments, task, scratch)
    elif function == 1:
        lookup_task(arguments, task, scratch)
    elif function == 2:
        add_rms_norm_task(arguments, task, scratch)
    elif function == 3:
        elementwise_task(arguments, task, scratch)
    elif function == 4:
        rotate_and_store_task(arguments, task, scratch)
    elif function == 5:
        paged_attention_task(arguments, task, scratch)
    elif function == 6:
        filter_logits_task(arguments, task, scratch)
    elif function == 7:
        sample_task(arguments, task, scratch)
    elif function == 8:
        score_task(arguments, task, scratch)
    elif function == 9:
        verify_tree_task(arguments, task, scratch)
    elif function == 10:
        prepare_task(arguments, task, scratch)
    elif function == 11:
        copy_accepted_kv_task(arguments, task, scratch)
    elif function == 12:
        top_task(arguments, task, scratch)
    elif function == 13:
        pack_task(arguments, task, scratch)
    elif function == 14:
        recurrent.gated_delta_task(arguments, task, scratch)
    elif function == 15:
        recurrent.short_convolution_task(arguments, task, scratch)
    elif function == 16:
        recurrent.store_inputs_task(arguments, task, scratch)
    elif function == 17:
        recurrent.copy_accepted_inputs_task(arguments, task, scratch)
    elif _FIRST_OF_EXPERTS <= function < _ALL:
        experts.run_task(function - _FIRST_OF_EXPERTS, arguments, task, scratch)
    else:
        native.call_task(function, arguments, task, scratch)


@functools.cache
def _worker() -> Any:
    """Compile the function that every thread runs."""
    files = sorted(file for folder in Path(__file__).parents[:2] for file in folder.glob("*.py"))
    sources = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

    def work(launch: Pointer) -> int:
        jobs, count, threads, counters, all_scratch, scratch_size, give_way = unpack(launch, 7)
        me = fetch_add(ints(counters), 1)
        scratch = at(floats(all_scratch), me * scratch_size)
        for index in range(count):
            job = at(ints(jobs), index * _JOB_WORDS)
            done = at(ints(counters), (1 + index * (threads + 1)) * _LINE_WORDS)
            tasks = job[1]
            finished = 0
            for turn in range(threads):
                owner = (me + turn) % threads
                taken = at(done, (1 + owner) * _LINE_WORDS)
                start, end = owner * tasks // threads, (owner + 1) * tasks // threads
                while start + load_acquire(taken) < end:
                    task = start + fetch_add(taken, 1)
                    if task < end:
                        _run_task(job[0], at(job, 2), task, scratch)
                        finished += 1
            fetch_add(done, finished)
            spins = 0
            while load_acquire(done) < tasks:
                native.pause()
                spins += 1
                if spins > _SPINS_BEFORE_YIELD:
                    native.call_address(give_way)
        # numba's cache watches this file alone, but its key covers a closure's variables.
        return len(sources)

    signature = types.int64(types.CPointer(types.int64))
    return compile_cached(work, functools.partial(numba.cfunc, signature, error_model="numpy"))


@functools.cache
def _openmp() -> Any:
    """Find the entry to PyTorch's OpenMP threads, if any. They spin when idle, so a second pool would fight them."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def _word(argument: torch.Tensor | int | float | None) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, float):
        return struct.unpack("i", struct.pack("f", argument))[0]  # a float32's bits, which `as_float` reads back
    return 0 if argument is None else argument.data_ptr()


class ThreadPool:
    """The threads and working space of one engine."""

    def __init__(self) -> None:
        with _compiling:
            self._worker = _worker()
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._give_way: Any = ctypes.cast(give_way, ctypes.c_void_p).value
        self._scratch = torch.empty(0, dtype=torch.float32, device="cpu")

    def run(self, program: "Program") -> None:
        # Asking for another number of threads than PyTorch does would make OpenMP stop and start threads.
        threads = torch.get_num_threads() if program.tasks > 1 else 1
        if self._scratch.numel() < threads * program.scratch:
            self._scratch = torch.empty(threads * program.scratch, dtype=torch.float32, device="cpu")
        count = len(program.jobs)
        counters = (ctypes.c_int64 * ((1 + count * (threads + 1)) * _LINE_WORDS))()
        shared = (ctypes.addressof(counters), self._scratch.data_ptr(), program.scratch, self._give_way)
        launch = (ctypes.c_int64 * 7)(program.address, count, threads, *shared)
        if threads > 1 and (parallel := _openmp()):
            parallel(self._worker.address, launch, threads, 0)
            return
        helpers = [threading.Thread(target=self._worker.ctypes, args=(launch,)) for _ in range(threads - 1)]
        for helper in helpers:
            helper.start()
        try:
            self._worker.ctypes(launch)
        finally:
            for helper in helpers:
                helper.join()


class Program:
    """A list of jobs, encoded once to run in order as often as wanted. The jobs' tensors are kept alive."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.tasks = max(job.tasks for job in jobs)
        self.scratch = cdiv(max(job.scratch for job in jobs), 32) * 32  # threads share no cache line
        self._words = array.array("q")
        for job in jobs:
            padding = [0] * (_JOB_WORDS - 2 - len(job.arguments))
            function = job.function if isinstance(job.function, int) else _FUNCTIONS.index(job.function)
            self._words.extend([function, job.tasks, *map(_word, job.arguments), *padding])
        self.address = self._words.buffer_info()[0]
