"""The tuned CPU back end. No result of a row depends, by one bit, on the other rows or on the number of threads."""

import functools
import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from forerun.kernels.cpu import attention, layers, linear, placing, sampling
from forerun.kernels.cpu.job import Job
from forerun.kernels.cpu.program import Program, ThreadPool
from forerun.kernels.interface import (
    AttentionMetadata,
    DraftTensors,
    KVLayer,
    Matrix,
    Noise,
    Norm,
    Pages,
    Rotary,
    Scoring,
    to_8_bits,
)
from forerun.kernels.memory import lazy_zeros
from forerun.kernels.reference import ReferenceKernels

_ARENA_BYTES = 256 << 20


class CpuKernels(ReferenceKernels):
    """The ratio test and drawn lengths stay with the reference: they take little of a step."""

    def __init__(self, rounding: bool = False) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._rounding = rounding
        self._threads = ThreadPool()
        self._recorded: list[Job] | None = None
        self._arena = torch.empty(0, dtype=torch.uint8)  # small matrices share huge pages

    def _launch(self, job: Job) -> None:
        if self._recorded is None:
            self._threads.run(Program([job]))
        else:
            self._recorded.append(job)

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        self._recorded = []
        try:
            operations()
            return functools.partial(self._threads.run, Program(self._recorded))
        finally:
            self._recorded = None

    def in_8_bits(self) -> Self:
        return type(self)(rounding=True)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        weight, scales = to_8_bits(weight.cpu()) if self._rounding else (weight.cpu(), None)
        shape = linear.packed_shape(*weight.shape)
        size = math.prod(shape) * weight.itemsize
        if len(self._arena) < size:
            self._arena = lazy_zeros(max(size, _ARENA_BYTES), torch.uint8)
        data, self._arena = self._arena[:size], self._arena[size:]
        self._launch(linear.pack(weight, data := data.view(weight.dtype).view(shape)))
        return linear.as_matrix(weight, None if bias is None else bias.cpu(), scales, data)

    def prepare(self, rows: AttentionMetadata, nodes: DraftTensors | None, skip: int, ids: Tensor | None) -> None:
        self._launch(placing.prepare(rows, nodes, skip, ids))

    def lookup(self, matrix: Matrix, ids: Tensor, out: Tensor) -> None:
        self._launch(linear.lookup(matrix, ids, out))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._launch(linear.linear(x, matrix, out))

    def add_rms_norm(self, x: Tensor, delta: Tensor | None, norm: Norm, total: Tensor, out: Tensor) -> None:
        self._launch(layers.add_rms_norm(x, delta, norm, total, out))

    def silu_and_mul(self, x: Tensor, out: Tensor) -> None:
        self._launch(layers.silu_and_mul(x, out))

    def rotate_and_store(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rotary: Rotary | None,
        layer: KVLayer,
        rows: AttentionMetadata,
    ) -> None:
        self._launch(layers.rotate_and_store(queries, keys, values, rotary, layer, rows))

    def paged_attention(
        self, queries: Tensor, layer: KVLayer, rows: AttentionMetadata, scoring: Scoring, out: Tensor
    ) -> None:
        self._launch(attention.paged_attention(queries, layer, rows, scoring, out))

    def filter_logits(self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        self._launch(sampling.filter_logits(logits, *(x.contiguous() for x in (temperature, min_p, top_k, top_p))))

    def sample(self, logits: Tensor, greedy: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        noise = Noise(noise.seeds.contiguous(), noise.positions.contiguous(), noise.streams.contiguous())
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

    def copy_accepted_kv(self, pages: Pages, segments: Tensor, path: Tensor, lengths: Tensor) -> None:
        self._launch(placing.copy_accepted_kv(pages, segments, path, lengths.contiguous()))
