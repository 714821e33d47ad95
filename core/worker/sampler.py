"""The one path from raw logits to the target's distribution and its pick, for prompt, draft and bonus rows alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from forerun.core.api.params import SamplingParams
from forerun.core.api.randomness import Stream
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.device.graphs import CudaGraphRunner
from forerun.core.device.hardware import zeros
from forerun.core.device.transfer import floats, integers
from forerun.core.worker.input_batch import InputBatch
from forerun.kernels.interface import Kernels, Noise

NO_DISTRIBUTION = "the logits hold NaN or infinity, or the sampling parameters exclude every token"
_UNCUT = (1.0, 0.0, 1.0, 0)


@dataclass(frozen=True)
class Picks:
    tokens: Tensor  # [R]
    valid: Tensor  # [R] whether the row is a distribution at all
    processed: bool  # whether any logits were changed
    failures: dict[int, dict[int, str]]  # for a completion, the rows that fail its request if it reaches them


def cut_of(params: SamplingParams, vocab_size: int) -> tuple[float, float, float, int]:
    if params.greedy:
        return _UNCUT
    return params.temperature, params.min_p, params.top_p, params.top_k if 0 < params.top_k < vocab_size else 0


class Sampler:
    def __init__(self, rows: int, vocab_size: int, kernels: Kernels) -> None:
        self.raw = zeros((rows, vocab_size), torch.float32, kernels.device)  # the pass writes it, and nothing else
        self._processed = zeros((rows, vocab_size), torch.float32, kernels.device)
        self._kernels, self._graph_runner = kernels, CudaGraphRunner("sampling", kernels.device)

    def logits(self, processed: bool) -> Tensor:
        return self._processed if processed else self.raw

    def sample(self, batch: InputBatch, drafts: Sequence[Tree], positions: Tensor, static: bool) -> Picks:
        """`positions` [R] are those of the sampled rows, with any padding. Only processors need the `drafts`."""
        count, completions = len(positions), batch.sampling
        cuts = [cut_of(one.request.params, self.raw.shape[1]) for one in completions]
        cutting = any(cut != _UNCUT for cut in cuts)
        ruled = [index for index, one in enumerate(completions) if one.processors.active]
        if processed := bool(cutting or ruled):
            self._processed[:count] = self.raw[:count]
        failures = {}
        for index in ruled:
            draft = drafts[index] if index < batch.drafted else NO_DRAFT
            failures[index] = completions[index].processors.apply(self._processed[batch.logits_of(index)], draft)

        repeats = np.diff([*batch.logit_starts, count])  # the last is the padding's
        keys = [(one.seed, Stream.TARGET, one.request.params.greedy) for one in completions] + [(0, 0, True)]
        by_row = np.repeat([(*key, cut[3]) for key, cut in zip(keys, [*cuts, _UNCUT], strict=True)], repeats, 0)
        limits = floats(np.repeat([*cuts, _UNCUT], repeats, 0).T[:3].copy()) if cutting else None
        inputs = (integers(by_row.T.copy()), limits, positions)
        return Picks(*self._graph_runner.run(self._pick, static, *inputs, processed=processed), processed, failures)

    def _pick(self, keys: Tensor, cuts: Tensor | None, positions: Tensor, processed: bool) -> tuple[Tensor, Tensor]:
        logits, (seeds, streams, greedy, top_k) = self.logits(processed)[: len(positions)], keys.unbind()
        if cuts is not None:
            temperature, min_p, top_p = cuts.unbind()
            self._kernels.filter_logits(logits, temperature, min_p, top_k, top_p)
        return self._kernels.sample(logits, greedy.bool(), Noise(seeds, positions + 1, streams))
