"""Puts drafts to the acceptor, and trusts nothing that comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from forerun.core.errors import describe
from forerun.core.protocol.acceptor import Acceptor, Verdict, Verification
from forerun.core.protocol.proposer import Draft
from forerun.core.randomness import make_noise
from forerun.core.sampler import Sample
from forerun.core.tally import Faults
from forerun.core.tree import Tree
from forerun.core.untrusted import read_integers
from forerun.kernels.interface import Kernels, Noise


@dataclass(frozen=True)
class Ruling:
    path: tuple[int, ...] = ()  # accepted nodes
    next_token: int = 0
    error: str | None = None


def _stack(rows: Sequence[Tensor], width: int) -> Tensor:
    """Pad [n, V] tensors with zeros to [B, width, V]."""
    table = rows[0].new_zeros(len(rows), width, rows[0].shape[1])
    for target, source in zip(table, rows, strict=True):
        target[: len(source)] = source
    return table


def _distribution(draft: Tree, like: Tensor) -> Tensor:
    if draft.probs is not None:
        return draft.probs
    return functional.one_hot(torch.tensor(draft.tokens), like.shape[1]).to(like)


class Judge:
    def __init__(self, name: str, acceptor: Acceptor, kernels: Kernels) -> None:
        self.faults = Faults()
        self._name, self._acceptor, self._kernels = name, acceptor, kernels

    def rule(self, samples: Sequence[Sample]) -> list[Ruling]:
        """With no draft there is nothing to judge: the target's pick stands."""
        drafted = [sample for sample in samples if sample.draft]
        rulings = iter(self._ask(drafted) if drafted else ())
        return [next(rulings) if sample.draft else Ruling((), sample.picks[0]) for sample in samples]

    def _ask(self, samples: list[Sample]) -> list[Ruling]:
        try:
            verdict = self._acceptor.accept(self._verification(samples))
            if not isinstance(verdict, Verdict):
                raise TypeError(f"it returned {type(verdict).__name__}, not a forerun.Verdict")
            lengths = read_integers(verdict.lengths, "Verdict.lengths", len(samples), 1)
            tokens = read_integers(verdict.next_tokens, "Verdict.next_tokens", len(samples), 1)
            if verdict.path is None:
                paths = [range(len(sample.draft)) for sample in samples]
            else:
                paths = read_integers(verdict.path, "Verdict.path", len(samples), 2)
        except Exception as error:
            return [self._fault(error) for _ in samples]
        return [self._check(*ruling) for ruling in zip(samples, paths, lengths, tokens, strict=True)]

    def _check(self, sample: Sample, nodes: Sequence[int], length: int, token: int) -> Ruling:
        path = tuple(nodes[:length])
        if len(path) != length or path not in sample.draft.paths:
            return self._fault(ValueError(f"{length} nodes of {list(nodes)} are not a path from the draft's root"))
        if not 0 <= token < sample.raw.shape[1]:
            return self._fault(ValueError(f"its next token, {token}, is outside the vocabulary"))
        return Ruling(path, token)

    def _fault(self, error: Exception) -> Ruling:
        self.faults.report(f"{self._name} failed, and so did its requests", error)
        return Ruling(error=f"{self._name} failed ({describe(error)})")

    def _verification(self, samples: list[Sample]) -> Verification:
        device, drafts = self._kernels.device, [sample.draft for sample in samples]
        width = max(map(len, drafts))

        def table(rows: list[Any], size: int, fill: int) -> Tensor:
            return torch.tensor([[*row, *[fill] * (size - len(row))] for row in rows], device=device)

        def noise(stream: int) -> Noise:
            owners = [sample.completion for sample in samples]
            return make_noise([one.seed for one in owners], [len(one.tokens) - 1 for one in owners], stream, device)

        branching, sampled = any(draft.branches for draft in drafts), any(draft.probs is not None for draft in drafts)
        draft = Draft(
            tokens=table([draft.tokens for draft in drafts], width, 0),
            lengths=torch.tensor([len(draft) for draft in drafts], device=device),
            parents=table([draft.parents for draft in drafts], width, -1) if branching else None,
            probs=_stack([_distribution(draft, samples[0].raw) for draft in drafts], width) if sampled else None,
        )
        picks = table([sample.picks for sample in samples], width + 1, 0)
        greedy = torch.tensor([sample.completion.request.params.greedy for sample in samples], device=device)
        return Verification(
            draft,
            picks,
            greedy,
            lambda: _stack([sample.processed for sample in samples], width + 1),
            noise,
            self._kernels,
        )
