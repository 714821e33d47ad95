"""The one path from raw logits to the target's distribution and its pick, for prompt, draft and bonus rows alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.core.params import SamplingParams
from forerun.core.randomness import Stream, make_noise
from forerun.core.request import Completion
from forerun.core.tree import Tree
from forerun.kernels.interface import Kernels

_UNCUT = (1.0, 0.0, 0, 1.0)
_NO_DISTRIBUTION = "the logits hold NaN or infinity, or the sampling parameters exclude every token"


@dataclass(frozen=True)
class Sample:
    """One completion's rows: its last committed token's, then its draft's."""

    completion: Completion
    draft: Tree
    raw: Tensor  # [1 + nodes, V], never modified
    processed: Tensor
    picks: list[int]
    failures: dict[int, str]  # rows that fail the request if it reaches them


def _cut(params: SamplingParams, vocab_size: int) -> tuple[float, float, int, float]:
    if params.greedy:
        return _UNCUT
    return params.temperature, params.min_p, params.top_k if 0 < params.top_k < vocab_size else 0, params.top_p


def sample(kernels: Kernels, raw: Tensor, batch: Sequence[tuple[Completion, Tree]]) -> list[Sample]:
    """`raw` holds the rows of each completion in turn."""
    if not batch:
        return []
    sizes = [1 + len(draft) for _, draft in batch]
    owners = [completion for (completion, _), size in zip(batch, sizes, strict=True) for _ in range(size)]
    cuts = [_cut(owner.request.params, raw.shape[1]) for owner in owners]
    cutting = any(cut != _UNCUT for cut in cuts)
    processed = raw.clone() if cutting or any(completion.processors.active for completion, _ in batch) else raw
    parts = processed.split(sizes)
    failures = [
        completion.processors.apply(part, draft) if completion.processors.active else {}
        for (completion, draft), part in zip(batch, parts, strict=True)
    ]
    if cutting:
        temperature, min_p, top_k, top_p = raw.new_tensor(cuts).T
        kernels.truncate(processed, temperature, min_p, top_k.long(), top_p)

    positions = [len(completion.tokens) + len(path) for completion, draft in batch for path in draft.paths]
    noise = make_noise([owner.seed for owner in owners], positions, Stream.TARGET, raw.device)
    greedy = torch.tensor([owner.request.params.greedy for owner in owners], device=raw.device)
    picks, valid = torch.stack(kernels.pick(processed, greedy, noise)).tolist()

    samples, start = [], 0
    for (completion, draft), part, failed in zip(batch, parts, failures, strict=True):
        end = start + len(part)
        failed = {row: _NO_DISTRIBUTION for row, fine in enumerate(valid[start:end]) if not fine} | failed
        samples.append(Sample(completion, draft, raw[start:end], part, picks[start:end], failed))
        start = end
    return samples
