"""The one path from raw logits to the target's distribution and its pick, for prompt, draft and bonus rows alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from forerun.core.api.params import SamplingParams
from forerun.core.api.randomness import Stream
from forerun.core.attention.tree import NO_DRAFT
from forerun.core.device.graphs import CudaGraphRunner
from forerun.core.device.hardware import zeros
from forerun.core.device.transfer import floats, integers
from forerun.core.worker.input_batch import InputBatch
from forerun.kernels.interface import Kernels, Noise

NO_DISTRIBUTION = "the logits hold NaN or infinity, or the sampling parameters exclude every token"
MODEL_FAULT = "the model's logits hold NaN or infinity; its weights may be damaged, or may overflow in this `dtype`"
_UNFILTERED = (1.0, 0.0, 1.0, 0)


class SamplingMetadata(NamedTuple):
    """The sampling parameters of each of R rows of logits."""

    keys: Tensor  # [4, R] int64: the seed, the stream, whether it is greedy, and top_k
    filters: Tensor | None  # [3, R] float32: temperature, min_p and top_p; None if no row is filtered


def _filters(params: SamplingParams, vocab_size: int) -> tuple[float, float, float, int]:
    if params.greedy:
        return _UNFILTERED
    return params.temperature, params.min_p, params.top_p, params.top_k if 0 < params.top_k < vocab_size else 0


def sampling_metadata(
    requests: Sequence[tuple[int, SamplingParams]], starts: Sequence[int], rows: int, vocab_size: int
) -> SamplingMetadata:
    """Build it on the host from each request's seed and parameters. Rows from the last of `starts` on are padding."""
    repeats = np.diff([*starts, rows])
    filters = [*(_filters(params, vocab_size) for _, params in requests), _UNFILTERED]
    keys = [*((seed, Stream.TARGET, params.greedy) for seed, params in requests), (0, 0, True)]
    by_row = np.repeat([(*key, one[3]) for key, one in zip(keys, filters, strict=True)], repeats, 0)
    limits = floats(np.repeat(filters, repeats, 0).T[:3].copy()) if set(filters) != {_UNFILTERED} else None
    return SamplingMetadata(integers(by_row.T.copy()), limits)


def sample_rows(
    kernels: Kernels, logits: Tensor, positions: Tensor, metadata: SamplingMetadata
) -> tuple[Tensor, Tensor]:
    """Filter `logits` in place, and return the token after each of `positions` and whether its row was valid."""
    seeds, streams, greedy, top_k = metadata.keys.unbind()
    if metadata.filters is not None:
        temperature, min_p, top_p = metadata.filters.unbind()
        kernels.filter_logits(logits, temperature, min_p, top_k, top_p)
    return kernels.sample(logits, greedy.bool(), Noise(seeds, positions + 1, streams))


@dataclass(frozen=True)
class SamplerOutput:
    """The target's pick for each sampled row of a pass."""

    tokens: Tensor  # [R]
    valid: Tensor  # [R] whether the row is a distribution at all
    processed: bool  # whether any logits were changed
    failures: dict[int, dict[int, str]]  # for a completion, the rows that fail its request if it reaches them


class Sampler:
    """Owns the engine's logits buffers, applies each request's processors to them, and samples every row."""

    def __init__(self, rows: int, vocab_size: int, kernels: Kernels) -> None:
        self.raw = zeros((rows, vocab_size), torch.float32, kernels.device)  # only the model's pass writes it
        self._processed = zeros((rows, vocab_size), torch.float32, kernels.device)
        self._kernels = kernels
        self._graph_runner = CudaGraphRunner("sampling", kernels.device)

    def logits(self, processed: bool) -> Tensor:
        return self._processed if processed else self.raw

    def sample(self, batch: InputBatch, positions: Tensor) -> SamplerOutput:
        """Sample the rows at `positions` [R], which may end in padding."""
        count = len(positions)
        requests = [(one.seed, one.request.params) for one in batch.sampling]
        metadata = sampling_metadata(requests, batch.logit_starts, count, self.raw.shape[1])
        active = {index: one.processors for index, one in enumerate(batch.sampling) if one.processors.active}
        if processed := metadata.filters is not None or bool(active):
            self._processed[:count] = self.raw[:count]
        failures = {}
        for index, processors in active.items():
            draft = batch.drafts.downloaded()[index] if batch.drafts and index < batch.drafted else NO_DRAFT
            failures[index] = processors.apply(self._processed[batch.logits_of(index)], draft)
        tokens, valid = self._graph_runner.run(self._sample, batch.static, positions, *metadata, processed=processed)
        return SamplerOutput(tokens, valid, processed, failures)

    def _sample(self, positions: Tensor, *metadata: Any, processed: bool) -> tuple[Tensor, Tensor]:
        logits = self.logits(processed)[: len(positions)]
        return sample_rows(self._kernels, logits, positions, SamplingMetadata(*metadata))
