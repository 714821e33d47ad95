"""Queues a `TensorProposer`'s next drafts behind acceptance, so that the device drafts while the host commits.

The host's records go on as if nothing had been queued. If the next step asks for other drafts, the same rows are simply
read again, which the protocol allows.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.core.device.graphs import power_of_two
from forerun.core.device.transfer import integers, upload
from forerun.core.scheduler.request import Completion
from forerun.core.spec_decode.cascade import Help
from forerun.core.spec_decode.device_drafter import DeviceDrafter, Drafted
from forerun.core.spec_decode.draft_sampler import sampling_tables
from forerun.core.worker.verifier import Accepted
from forerun.kernels.interface import DraftTensors


class _Assumed(NamedTuple):
    """What a queued draft takes for granted about its request."""

    row: int  # in the queued drafts
    start: int  # the first row that it has read
    end: int  # the length that the request's tokens and its draft may reach together


@dataclass(eq=False)
class AheadDrafter(DeviceDrafter):
    """A `DeviceDrafter` that can draft from a verdict that the host has yet to read."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._queued: Drafted | None = None
        self._assumed: dict[int, _Assumed] = {}  # by slot

    def discard_queued(self) -> None:
        self._queued, self._assumed = None, {}

    def queue(
        self, ends: Mapping[Completion, int], starts: Sequence[int], accepted: Accepted, tapped: Mapping[int, Tensor]
    ) -> None:
        """Read the accepted rows of this step's drafts, and draft again. The pages for both must be reserved.

        `ends` has each draft's completion with its `Scheduler.draft_end`, and `starts` its first row in the pass.
        """
        requests = power_of_two(len(ends), self.demand.requests)
        keys, assumed = [], {}
        for row, ((completion, end), first_row) in enumerate(zip(ends.items(), starts, strict=False)):
            unread = self._unread[completion.slot]
            start = unread.start + len(unread.tokens)
            keys.append((unread.slot, start, unread.first, end - len(completion.tokens), first_row))
            assumed[unread.slot] = _Assumed(row, start, end)
        table = integers(list(zip(*keys, *[(0, 0, 0, 0, 0)] * (requests - len(keys)), strict=True)))
        if states := [tapped[tap] for tap in self.proposer.needs.taps]:
            torch.cat(states, 1, out=self._hidden[: len(states[0])])
        sampling = sampling_tables(list(ends), requests) if self.proposer.needs.probs else ()
        inputs = (table, *(part[:requests] for part in accepted), *sampling)
        with suppress(Exception):  # the next step then drafts for itself, and reports the fault if it meets it too
            self._queued = self._graph_runner.run(self._draft_ahead, True, *inputs)
            self._assumed = assumed

    def queue_padding(self, requests: int) -> None:
        """Run one bucket's graph for no request at all."""
        table, rows = integers([[0] * requests] * 5), integers([[0] * (self.demand.nodes + 1)] * requests)
        sampling = sampling_tables((), requests) if self.proposer.needs.probs else ()
        self._graph_runner.run(self._draft_ahead, True, table, table[0], rows, rows, *sampling)

    def _draft_ahead(self, table: Tensor, counts: Tensor, tokens: Tensor, rows: Tensor, *sampling: Tensor) -> Drafted:
        """Derive on the device what `propose` lays out on the host. Each request gets as many rows as it could need."""
        slots, starts, firsts, room, first_rows = table.unbind()
        requests, size = tokens.shape
        limits = (room - counts).clamp(0, self.demand.nodes)
        # A request that has no room for another draft is padding, so it stays inside its pages and the rotary table.
        live = (limits > 0).long()
        counts, starts = counts * live, starts * live
        order = torch.arange(requests, device=table.device)
        begins, ones = order * size, torch.ones_like(order)
        segments = torch.stack([begins, ones * size, slots, starts, counts, firsts], 1)
        ahead = torch.stack([order, ones, slots, starts + counts, torch.zeros_like(order), firsts], 1)
        slots = slots.masked_fill(limits == 0, self.no_slot)
        passing = (limits + self.proposer.needs.lookahead) * live
        keys = torch.stack([slots, tokens[:, -1], limits, begins + (counts - 1).clamp(min=0), passing])
        if self.proposer.needs.taps:
            self._hidden[: requests * size] = self._hidden[(first_rows[:, None] + rows).flatten()]
        if sampling:
            (seeds, positions, greedy), temperature = sampling[0].unbind(), sampling[1]
            sampling = (torch.stack([seeds, positions + counts, greedy]), temperature)
        return self._draft(segments, tokens.flatten(), ahead, keys, *sampling, width=self.demand.nodes)

    def propose(
        self,
        completions: Sequence[Completion],
        limits: Sequence[int],
        promising: Callable[[list[list[float]]], bool],
        help: Help | None = None,
    ) -> Drafted:
        queued, assumed = self._queued, self._assumed
        self.discard_queued()
        rows = [
            one.row
            for completion, limit in zip(completions, limits, strict=True)
            if (one := assumed.get(completion.slot))
            and one.start == self._unread[completion.slot].start
            and limit == min(one.end - len(completion.tokens), self.demand.nodes)
        ]
        if queued is None or len(rows) < len(completions):
            return super().propose(completions, limits, promising, help)
        for completion in completions:
            self._unread[completion.slot].drafted = True
        return queued if rows == list(range(len(assumed))) else self._select(queued, rows)

    def _select(self, drafted: Drafted, rows: Sequence[int]) -> Drafted:
        """Keep some of the drafts, as the other requests have finished."""
        nodes, sampled, faults, confidence = drafted
        index = upload(integers(rows), self.kernels.device)
        if sampled:
            self.sampler.probs[: len(rows)] = self.sampler.probs[index]
        tokens, parents, confidence = (
            None if x is None else x[index] for x in (nodes.tokens, nodes.parents, confidence)
        )
        return DraftTensors(nodes.lengths[index], tokens, parents), sampled, faults[index], confidence
