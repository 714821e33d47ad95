"""The tuned CPU back end. No result of a row depends, by one bit, on the other rows or on the number of threads."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Concatenate, Literal, ParamSpec, Self

import torch
from torch import Tensor

from forerun.kernels.cpu import attention, experts, layers, linear, placing, quantised, recurrent, sampling
from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.machine import HAS_HALF
from forerun.kernels.cpu.program import Program, ThreadPool
from forerun.kernels.interface import (
    AttentionMetadata,
    DraftTensors,
    ExpertMatrices,
    KVLayer,
    Matrix,
    Noise,
    QuantisedMatrix,
    Scoring,
    cdiv,
    parts_of,
)
from forerun.kernels.memory import lazy_zeros
from forerun.kernels.quantised import QUANT_BLOCK, Quantised, Weight, round_to
from forerun.kernels.reference import ReferenceKernels
from forerun.kernels.routing import Router, Routes

_ARENA_BYTES = 256 << 20
_CACHE_LINE = 64
_P = ParamSpec("_P")


def _launching(make_job: Callable[_P, Job]) -> Callable[Concatenate["CpuKernels", _P], None]:
    """Turn a function that describes a job into a method that launches the job."""
    return lambda self, /, *args, **kwargs: self._launch(make_job(*args, **kwargs))


class CpuKernels(ReferenceKernels):
    """The numba back end. `ratio_test` and `draw_lengths` take little of a step, so they are left to the reference."""

    rounds_to_4_bits = True

    def __init__(self, bits: int | None = None, small_cache: bool = False) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        if small_cache and HAS_HALF:
            self.kv_dtype = torch.float16
        self._bits = bits  # that `pack` rounds to
        self._threads = ThreadPool()
        self._recorded: list[Job] | None = None
        self._arena = torch.empty(0, dtype=torch.uint8)  # small matrices share huge pages
        self._shared = torch.empty(0, dtype=torch.uint8)

    def _launch(self, *jobs: Job) -> None:
        if self._recorded is None:
            self._threads.run(Program(jobs))
        else:
            self._recorded += jobs

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        self._recorded = []
        try:
            operations()
            return functools.partial(self._threads.run, Program(self._recorded))
        finally:
            self._recorded = None

    def rounding_to(self, bits: Literal[4, 8]) -> Self:
        return type(self)(bits, self.kv_dtype != self.dtype)

    def in_4_bits(self, matrix: Matrix, importance: Tensor) -> Matrix:
        if type(matrix) is not Matrix or matrix.inputs % QUANT_BLOCK:
            return matrix
        rounded, job = quantised.in_4_bits(matrix, importance, self._allocate)
        self._launch(job)
        return rounded

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if len(self._arena) < size:
            self._arena = lazy_zeros(max(size, _ARENA_BYTES), torch.uint8)
        data, self._arena = self._arena[:size], self._arena[cdiv(size, _CACHE_LINE) * _CACHE_LINE :]
        return data.view(dtype).view(shape)

    def _workspace(self, size: int) -> Tensor:
        """Bytes that one job leaves for the next. A recording keeps the buffer that it was made with."""
        if len(self._shared) < size:
            self._shared = lazy_zeros(2 * size, torch.uint8)
        return self._shared

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        if self._bits == 8 and isinstance(weight, Tensor):
            weight = round_to("q8_0", weight.cpu())
        if isinstance(weight, Quantised):
            return self.pack_fused([weight], bias)
        shape, rounds = linear.packed_shape(*weight.shape), self._bits == 4 and not weight.shape[1] % QUANT_BLOCK
        data = weight.new_zeros(shape, device="cpu") if rounds else self._allocate(shape, weight.dtype)
        self._launch(linear.pack(weight.cpu(), data))
        matrix = linear.as_matrix(weight, None if bias is None else bias.cpu(), data)
        return self.in_4_bits(matrix, torch.ones(matrix.inputs, device="cpu")) if rounds else matrix

    def pack_fused(self, weights: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        if not quantised.pack_together(weights):
            return super().pack_fused(weights, bias)
        matrix, jobs = quantised.pack(weights, bias, self._allocate)
        self._launch(*jobs)
        return matrix

    def first_outputs(self, matrix: Matrix, count: int) -> Matrix:
        return dataclasses.replace(matrix, outputs=count)

    def lookup(self, matrix: Matrix, ids: Tensor, out: Tensor) -> None:
        if isinstance(matrix, QuantisedMatrix):
            self._launch(quantised.lookup(matrix, ids, out))
        else:
            self._launch(linear.lookup(matrix, ids, out))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        for part, columns in parts_of(matrix, out):
            if isinstance(part, QuantisedMatrix):
                self._launch(*quantised.linear(x, part, columns, self._workspace))
            else:
                self._launch(linear.linear(x, part, columns))

    def paged_attention(
        self, queries: Tensor, layer: KVLayer, rows: AttentionMetadata, scoring: Scoring, out: Tensor
    ) -> None:
        self._launch(*attention.paged_attention(queries, layer, rows, scoring, out, self._workspace))

    def route(self, logits: Tensor, router: Router, seen: Tensor, routes: Routes) -> None:
        self._launch(*experts.route(logits, router, seen, routes))

    def expert_linear(self, x: Tensor, by_row: bool, matrices: ExpertMatrices, routes: Routes, out: Tensor) -> None:
        self._launch(*experts.expert_linear(x, by_row, matrices, routes, out, self._workspace))

    _index = staticmethod(experts.with_table)
    clamped_swiglu = _launching(experts.clamped_swiglu)
    combine_experts = _launching(experts.combine_experts)
    prepare = _launching(placing.prepare)
    add_rms_norm = _launching(layers.add_rms_norm)
    activate_and_mul = _launching(layers.activate_and_mul)
    soft_cap = _launching(layers.soft_cap)
    rotate_and_store = _launching(layers.rotate_and_store)
    copy_accepted_kv = _launching(placing.copy_accepted_kv)
    gated_delta = _launching(recurrent.gated_delta)
    short_convolution = _launching(recurrent.short_convolution)
    store_inputs = _launching(recurrent.store_inputs)
    copy_accepted_inputs = _launching(recurrent.copy_accepted_inputs)
    filter_logits = _launching(sampling.filter_logits)

    def sample(self, logits: Tensor, greedy: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        tokens, valid = noise.seeds.new_empty(len(logits)), greedy.new_empty(len(logits))
        self._launch(sampling.sample(logits, greedy.contiguous(), noise, tokens, valid))
        return tokens, valid

    def score(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        normalisers, ranks = logits.new_empty(len(logits)), tokens.new_empty(len(logits))
        self._launch(sampling.score(logits, tokens.contiguous(), normalisers, ranks))
        return normalisers, ranks

    def top(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        probs = logits.new_empty(len(logits), count)
        tokens = torch.empty_like(probs, dtype=torch.int64)
        self._launch(sampling.top(logits, tokens, probs))
        return tokens, probs

    def verify_tree(self, nodes: DraftTensors, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count, rows = picks.shape
        results = (picks.new_empty(count, rows - 1), picks.new_empty(count), picks.new_empty(count))
        self._launch(sampling.verify_tree(nodes, picks, results))
        return results
