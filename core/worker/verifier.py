"""Puts drafts to the acceptor, and trusts nothing that comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from forerun.core.api.acceptor import Acceptor, Verdict, Verification
from forerun.core.api.proposer import Draft
from forerun.core.api.untrusted import require_integers
from forerun.core.attention.draft_batch import on_device
from forerun.core.attention.tree import Tree
from forerun.core.device.graphs import CudaGraphRunner
from forerun.core.device.transfer import download, integers, upload
from forerun.core.errors import describe
from forerun.core.scheduler.counters import Faults
from forerun.core.worker.input_batch import InputBatch
from forerun.core.worker.sampler import Picks, Sampler
from forerun.kernels.interface import DraftTensors, Kernels, Noise, Pages


@dataclass(frozen=True)
class AcceptResult:
    path: tuple[int, ...] = ()  # accepted nodes
    next_token: int = 0
    error: str | None = None


@dataclass(frozen=True)
class PendingVerdict:
    """What the acceptor answered, on the device and on its way to the host; or how it failed."""

    verdict: Verdict | Exception
    copies: Sequence[Tensor | None] = ()


def _in_bounds(verdict: Verdict, nodes: DraftTensors) -> tuple[Tensor, Tensor]:
    """The path [B, N] and its length, forced inside each draft: the device acts on them before the host can object."""
    assert nodes.tokens is not None
    count, width = nodes.tokens.shape
    path = torch.arange(width, device=nodes.tokens.device).expand(count, -1) if verdict.path is None else verdict.path
    path = functional.pad(path, (0, width - path.shape[1])).minimum(nodes.lengths[:, None] - 1).clamp(min=0)
    return path.contiguous(), verdict.lengths.minimum(nodes.lengths).clamp(min=0)


def checked_verdict(verdict: Any, count: int, device: torch.device) -> Verdict:
    """In form, and on the device."""
    if not isinstance(verdict, Verdict):
        raise TypeError(f"it returned {type(verdict).__name__}, not a forerun.Verdict")

    def checked(name: str, ndim: int) -> Tensor:
        return upload(require_integers(getattr(verdict, name), f"Verdict.{name}", count, ndim), device).long()

    path = None if verdict.path is None else checked("path", 2)
    return Verdict(checked("lengths", 1), checked("next_tokens", 1), path)


def accepted_path(draft: Tree, nodes: Sequence[int], length: int, token: int, vocab_size: int) -> tuple[int, ...]:
    """The accepted path."""
    path = tuple(nodes[:length])
    if len(path) != length or path not in draft.paths:
        raise ValueError(f"{length} nodes of {list(nodes)} are not a path from the draft's root")
    if not 0 <= token < vocab_size:
        raise ValueError(f"its next token, {token}, is outside the vocabulary")
    return path


class Verifier:
    def __init__(
        self, name: str, acceptor: Acceptor, kernels: Kernels, sampler: Sampler, pages: Pages, probs: Tensor
    ) -> None:
        self.faults = Faults()
        self._name, self._acceptor, self._kernels = name, acceptor, kernels
        self._sampler, self._pages, self._probs = sampler, pages, probs
        self._graph_runner = CudaGraphRunner(name, kernels.device)

    def launch(
        self, batch: InputBatch, segments: Tensor, nodes: DraftTensors, sampled: bool, picks: Picks, static: bool
    ) -> PendingVerdict:
        """Ask the acceptor, and move each accepted path's KV to its positions. Nothing is read yet."""
        static = static and self._acceptor.capturable
        count, drafted = len(segments) if static else batch.drafted, batch.sampling[: batch.drafted]
        keys = [
            (start, one.seed, len(one.tokens) - 1, one.request.params.greedy)
            for start, one in zip(batch.logit_starts, drafted, strict=False)
        ]
        table = integers(list(zip(*keys, *[(0, 0, 0, True)] * (count - len(keys)), strict=True)))
        inputs = [None if x is None else x[:count] for x in (segments, nodes.lengths, nodes.tokens, nodes.parents)]
        try:
            verdict = self._graph_runner.run(
                self._accept, static, table, picks.tokens, *inputs, sampled=sampled, processed=picks.processed
            )
        except Exception as error:
            return PendingVerdict(error)
        parts = (verdict.lengths, verdict.next_tokens, verdict.path)
        return PendingVerdict(verdict, [None if x is None else download(x) for x in parts])

    def _accept(
        self, table: Tensor, picks: Tensor, segments: Tensor, *draft: Any, sampled: bool, processed: bool
    ) -> Verdict:
        nodes, (starts, seeds, positions, greedy) = DraftTensors(*draft), table.unbind()
        lengths, tokens, parents = (None if x is None else x.clone() for x in draft)
        assert lengths is not None and tokens is not None
        count, width = tokens.shape
        rows = starts[:, None] + torch.arange(width + 1, device=picks.device).minimum(lengths[:, None])
        verdict = self._acceptor.accept(
            Verification(
                draft=Draft(tokens, lengths, parents, self._probs[:count, :width] if sampled else None),
                picks=picks[rows],
                greedy=greedy.bool(),
                _nodes=nodes,
                _logits=self._sampler.logits(processed)[: len(picks)],
                _rows=rows,
                _noise=lambda stream: Noise(seeds, positions, torch.full_like(seeds, stream)),
                _kernels=self._kernels,
            )
        )
        verdict = checked_verdict(verdict, count, picks.device)
        if nodes.parents is not None:  # rejected entries need no undoing: no later row sees them
            self._kernels.copy_accepted_kv(self._pages, segments, *_in_bounds(verdict, nodes))
        return verdict

    def emitted(
        self, batch: InputBatch, pending: PendingVerdict | None, nodes: DraftTensors | None, picks: Picks
    ) -> tuple[Tensor, Tensor]:
        """From each completion's first row of logits on: the tokens that it emits, and the row that chose each."""
        device = self._kernels.device
        tokens, rows = picks.tokens.clone(), torch.arange(len(picks.tokens), device=device)
        if pending is None or nodes is None or not isinstance(pending.verdict, Verdict):
            return tokens, rows
        verified, count, nodes = len(pending.verdict.lengths), batch.drafted, on_device(nodes, device)
        assert nodes.tokens is not None
        path, lengths = (
            x[:count]
            for x in _in_bounds(pending.verdict, DraftTensors(nodes.lengths[:verified], nodes.tokens[:verified]))
        )
        starts = upload(integers(batch.logit_starts[:count]), device)
        last = pending.verdict.next_tokens[:count].clamp(0, self._sampler.raw.shape[1] - 1)
        last = torch.where(nodes.lengths[:count] > 0, last, tokens[starts])
        said = functional.pad(nodes.tokens[:count].gather(1, path), (0, 1)).scatter(1, lengths[:, None], last[:, None])
        turns = torch.arange(said.shape[1], device=device).minimum(lengths[:, None])
        tokens[starts[:, None] + turns] = said.gather(1, turns)
        rows[starts[:, None] + turns] = starts[:, None] + functional.pad(path + 1, (1, 0)).gather(1, turns)
        return tokens, rows

    def rule(self, pending: PendingVerdict, drafts: Sequence[Tree]) -> list[AcceptResult | None]:
        """Call it once the device is done. An empty draft gets None: the target's pick stands."""
        if isinstance(pending.verdict, Exception):
            results = [self._fault(pending.verdict) if draft else None for draft in drafts]
            pending.verdict.__traceback__ = None  # its frames hold the hearing, and with it the whole engine
            return results
        lengths, tokens, paths = ([] if x is None else x.tolist() for x in pending.copies)
        return [
            self._check(draft, paths[row] if paths else range(len(draft)), lengths[row], tokens[row]) if draft else None
            for row, draft in enumerate(drafts)
        ]

    def _check(self, draft: Tree, nodes: Sequence[int], length: int, token: int) -> AcceptResult:
        try:
            return AcceptResult(accepted_path(draft, nodes, length, token, self._sampler.raw.shape[1]), token)
        except ValueError as error:
            return self._fault(error)

    def _fault(self, error: Exception) -> AcceptResult:
        self.faults.report(f"{self._name} failed, and so did its requests", error)
        return AcceptResult(error=f"{self._name} failed ({describe(error)})")
