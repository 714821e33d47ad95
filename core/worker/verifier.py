"""Asks the acceptor how much of each draft to keep, and checks its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun.core.api.acceptor import Acceptor, Verdict, Verification
from forerun.core.api.proposer import Draft
from forerun.core.api.untrusted import require_integers
from forerun.core.attention.draft_batch import fit, on_device
from forerun.core.attention.tree import Tree
from forerun.core.device.graphs import CudaGraphRunner
from forerun.core.device.transfer import download, integers, upload
from forerun.core.errors import describe
from forerun.core.scheduler.counters import Faults
from forerun.core.worker.input_batch import InputBatch
from forerun.core.worker.sampler import Sampler, SamplerOutput
from forerun.kernels.interface import DraftTensors, Kernels, Noise


@dataclass(frozen=True)
class AcceptResult:
    """The checked verdict on one draft, on the host."""

    path: tuple[int, ...] = ()  # accepted nodes
    next_token: int = 0
    error: str | None = None


class Accepted(NamedTuple):
    """What each of B verdicts emits, on the device and within bounds. A row's last entry repeats to its end."""

    counts: Tensor  # [B]
    tokens: Tensor  # [B, N + 1] the accepted nodes', then the target's own
    rows: Tensor  # [B, N + 1] the row of the draft that chose each


@dataclass(frozen=True)
class PendingVerdict:
    """The acceptor's verdict on the device with its copies on their way to the host, or the error that it raised."""

    verdict: Verdict | Exception
    copies: Sequence[Tensor | None] = ()
    accepted: Accepted | None = None  # if the next drafts can start from it

    def forget_traceback(self) -> None:
        if isinstance(self.verdict, Exception):
            self.verdict.__traceback__ = None  # its frames hold this object, and with it the whole engine


def _in_bounds(verdict: Verdict, nodes: DraftTensors) -> tuple[Tensor, Tensor]:
    """Clamp each path [B, N] and its length to its draft, because the device uses them before the host checks them."""
    assert nodes.tokens is not None
    count, width = nodes.tokens.shape
    path = torch.arange(width, device=nodes.tokens.device).expand(count, -1) if verdict.path is None else verdict.path
    path = functional.pad(path, (0, width - path.shape[1])).minimum(nodes.lengths[:, None] - 1).clamp(min=0)
    return path.contiguous(), verdict.lengths.minimum(nodes.lengths).clamp(min=0)


def _accepted(verdict: Verdict, nodes: DraftTensors, first_picks: Tensor, vocab_size: int) -> Accepted:
    assert nodes.tokens is not None
    path, lengths = _in_bounds(verdict, nodes)
    last = torch.where(nodes.lengths > 0, verdict.next_tokens.clamp(0, vocab_size - 1), first_picks)
    turns = torch.arange(path.shape[1] + 1, device=path.device).minimum(lengths[:, None])
    rows = functional.pad(path + 1, (1, 0)).gather(1, turns)
    drafted = functional.pad(nodes.tokens.gather(1, path), (0, 1))
    return Accepted(lengths + 1, torch.where(turns < lengths[:, None], drafted, last[:, None]), rows)


def _checked_verdict(verdict: Any, count: int, device: torch.device) -> Verdict:
    """Check a verdict's type and shapes, and return it as int64 tensors on `device`."""
    if not isinstance(verdict, Verdict):
        raise TypeError(f"it returned {type(verdict).__name__}, not a forerun.Verdict")

    def checked(name: str, ndim: int) -> Tensor:
        return upload(require_integers(getattr(verdict, name), f"Verdict.{name}", count, ndim), device).long()

    path = None if verdict.path is None else checked("path", 2)
    return Verdict(checked("lengths", 1), checked("next_tokens", 1), path)


def accepted_path(draft: Tree, nodes: Sequence[int], length: int, token: int, vocab_size: int) -> tuple[int, ...]:
    """Return the first `length` of `nodes`. Raise unless they are a path from the root and `token` is a token."""
    path = tuple(nodes[:length])
    if len(path) != length or path not in draft.paths:
        raise ValueError(f"{length} nodes of {list(nodes)} are not a path from the draft's root")
    if not 0 <= token < vocab_size:
        raise ValueError(f"its next token, {token}, is outside the vocabulary")
    return path


def run_acceptor(
    acceptor: Acceptor,
    kernels: Kernels,
    nodes: DraftTensors,
    probs: Tensor | None,
    logits: Tensor,
    picks: Tensor,
    table: Tensor,
) -> Verdict:
    """Show the acceptor a copy of B drafts, with the target's filtered `logits` and `picks`, and check its verdict.

    `table` [4, B] holds each request's first row of logits, its seed, its last position and whether it is greedy.
    """
    assert nodes.tokens is not None
    starts, seeds, positions, greedy = table.unbind()
    count, width = nodes.tokens.shape
    rows = starts[:, None] + torch.arange(width + 1, device=picks.device).minimum(nodes.lengths[:, None])
    parents = None if nodes.parents is None else nodes.parents.clone()
    probs = None if probs is None else probs[:count, :width]
    verification = Verification(
        draft=Draft(nodes.tokens.clone(), nodes.lengths.clone(), parents, probs),
        picks=picks[rows],
        greedy=greedy.bool(),
        _nodes=nodes,
        _logits=logits,
        _rows=rows,
        _noise=lambda stream: Noise(seeds, positions, torch.full_like(seeds, stream)),
        _kernels=kernels,
    )
    return _checked_verdict(acceptor.accept(verification), count, picks.device)


@dataclass(eq=False)
class Verifier:
    """Runs the acceptor in the engine: `launch` queues its work on the device, and `collect` reads the result."""

    name: str
    acceptor: Acceptor
    kernels: Kernels
    sampler: Sampler
    copy_accepted_kv: Callable[[Tensor, Tensor, Tensor], None]  # the kernel, on the pages of every rank
    probs: Tensor  # [slots, nodes, V] the distributions of sampled drafts
    drafts_ahead: bool  # the next drafts may be queued before the host has read the verdict

    def __post_init__(self) -> None:
        self.faults = Faults()
        self._graph_runner = CudaGraphRunner(self.name, self.kernels.device)

    def launch(self, batch: InputBatch, picks: SamplerOutput) -> PendingVerdict | None:
        """Ask the acceptor about any drafts, and move each accepted path's KV to its positions. Nothing is read yet."""
        if not (batch.drafts and (nodes := batch.nodes)):
            return None
        batch.drafts.download()
        static = batch.static and self.acceptor.capturable
        count = len(batch.segments) if static else batch.drafted
        keys = [
            (start, one.seed, len(one.tokens) - 1, one.request.params.greedy)
            for start, one in zip(batch.logit_starts, batch.sampling[: batch.drafted], strict=False)
        ]
        table = integers(list(zip(*keys, *[(0, 0, 0, True)] * (count - len(keys)), strict=True)))
        tables = (batch.segments, nodes.lengths, nodes.tokens, nodes.parents)
        inputs = (table, picks.tokens, *(None if x is None else x[:count] for x in tables))
        try:
            constants = {"sampled": batch.drafts.sampled, "processed": picks.processed}
            verdict, accepted = self._graph_runner.run(self._accept, static, *inputs, **constants)
        except Exception as error:
            return PendingVerdict(error)
        parts = (verdict.lengths, verdict.next_tokens, verdict.path)
        return PendingVerdict(
            verdict, [None if x is None else download(x) for x in parts], accepted if static else None
        )

    def _accept(
        self, table: Tensor, picks: Tensor, segments: Tensor, *draft: Any, sampled: bool, processed: bool
    ) -> tuple[Verdict, Accepted | None]:
        nodes = DraftTensors(*draft)
        logits = self.sampler.logits(processed)[: len(picks)]
        probs = self.probs if sampled else None
        verdict = run_acceptor(self.acceptor, self.kernels, nodes, probs, logits, picks, table)
        if nodes.parents is not None:  # rejected entries need no undoing: no later row sees them
            self.copy_accepted_kv(segments, *_in_bounds(verdict, nodes))
        return verdict, _accepted(verdict, nodes, picks[table[0]], logits.shape[1]) if self.drafts_ahead else None

    def emitted(self, batch: InputBatch, pending: PendingVerdict | None, picks: SamplerOutput) -> tuple[Tensor, Tensor]:
        """Return each completion's emitted tokens, from its first row of logits on, and the row that chose each."""
        device = self.kernels.device
        tokens = picks.tokens.clone()
        rows = torch.arange(len(tokens), device=device)
        if pending is None or batch.nodes is None or not isinstance(pending.verdict, Verdict):
            return tokens, rows
        verified, count = len(pending.verdict.lengths), batch.drafted  # with and without padding
        starts = upload(integers(batch.logit_starts[:count] + [0] * (verified - count)), device)
        if (accepted := pending.accepted) is None:
            nodes = on_device(fit(batch.nodes, verified, batch.width), device)
            accepted = _accepted(pending.verdict, nodes, tokens[starts], self.sampler.raw.shape[1])
        starts, (counts, said, sources) = starts[:count, None], (part[:count] for part in accepted)
        turns = starts + torch.arange(said.shape[1], device=device).minimum(counts[:, None] - 1)
        tokens[turns], rows[turns] = said, starts + sources
        return tokens, rows

    def collect(self, pending: PendingVerdict, drafts: Sequence[Tree]) -> list[AcceptResult | None]:
        """Read the verdict once the device is done. An empty draft gets None, and the target's pick stands."""
        if isinstance(pending.verdict, Exception):
            results = [self._fault(pending.verdict) if draft else None for draft in drafts]
            pending.forget_traceback()
            return results
        lengths, tokens, paths = ([] if x is None else x.tolist() for x in pending.copies)
        return [
            self._check(draft, paths[row] if paths else range(len(draft)), lengths[row], tokens[row]) if draft else None
            for row, draft in enumerate(drafts)
        ]

    def _check(self, draft: Tree, nodes: Sequence[int], length: int, token: int) -> AcceptResult:
        try:
            return AcceptResult(accepted_path(draft, nodes, length, token, self.sampler.raw.shape[1]), token)
        except ValueError as error:
            return self._fault(error)

    def _fault(self, error: Exception) -> AcceptResult:
        self.faults.report(f"{self.name} failed, and so did its requests", error)
        return AcceptResult(error=f"{self.name} failed ({describe(error)})")
