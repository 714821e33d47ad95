"""Keeps a GPU busy between steps, by queuing the next step's first work before the host waits for this step's last.

That work starts from results that are still on the device, and rests on a guess at the next schedule. The next step
uses it only as far as the guess held, so a wrong one costs time and never changes an answer.
"""

from dataclasses import dataclass

from forerun.core.api.proposer import Proposer
from forerun.core.scheduler.scheduler import Scheduler
from forerun.core.spec_decode.ahead_drafter import AheadDrafter
from forerun.core.spec_decode.speculator import Speculator
from forerun.core.worker.model_runner import ModelRunner, PendingStep
from forerun.core.worker.queued_pass import QueuedPass


@dataclass(eq=False)
class Overlap:
    """Decides what a step queues for the next: its drafts, its pass if it will have no drafts, or nothing."""

    scheduler: Scheduler
    speculator: Speculator
    runner: ModelRunner
    enabled: bool
    observed: bool  # an observer reads each pass's hidden states, which the next pass would overwrite
    _pass: QueuedPass | None = None

    @property
    def drafter(self) -> AheadDrafter | None:
        """The only drafter, if its drafts cannot depend on anything that the host shows the proposer first."""
        drafter = self.speculator.only and self.speculator.only.on_device
        if not (isinstance(drafter, AheadDrafter) and drafter.proposer.capturable):
            return None
        return drafter if type(drafter.proposer).observe is Proposer.observe else None

    def take_pass(self) -> QueuedPass | None:
        """Hand over the queued pass, unless all of its requests have ended. Newcomers then wait for the next step."""
        queued, self._pass = self._pass if self.scheduler.running else None, None
        self.scheduler.admitting = not queued
        return queued

    def queue_next(self, step: PendingStep) -> None:
        if not self.enabled:
            return
        if drafter := self.drafter:
            drafter.discard_queued()
        # After a prompt, the next step has another request to draft for, or more of the prompt to read.
        if not step.batch.static or len(step.batch.chunks) < len(self.scheduler.running):
            return
        if not step.batch.drafts:
            self._queue_pass(step)
        elif drafter and self.speculator.direct:
            self._queue_drafts(drafter, step)

    def _queue_drafts(self, drafter: AheadDrafter, step: PendingStep) -> None:
        batch, scheduler, nodes = step.batch, self.scheduler, drafter.demand.nodes
        if not (step.verdict and step.verdict.accepted):
            return
        ends = {one: scheduler.draft_end(one) for one in batch.sampling[: batch.drafted]}
        entries = {}
        for chunk, (completion, end) in zip(batch.chunks, ends.items(), strict=False):
            length = len(completion.tokens)
            if chunk.draft_limit < min(end - length, nodes):
                return  # rows or pages are short, and are likely to cut the next drafts too
            if length + 1 < end:  # room for this draft to be accepted whole, and for the next
                entries[completion] = min(length + 1 + 2 * nodes, end) + scheduler.policy.lookahead
        if entries and scheduler.reserve_ahead(entries):
            drafter.queue(ends, batch.starts, step.verdict.accepted, step.tapped)

    def _queue_pass(self, step: PendingStep) -> None:
        scheduler, completions = self.scheduler, step.batch.sampling
        if self.observed or any(runner.follows(one) for runner in self.speculator.runners for one in completions):
            return
        going = {row: one for row, one in enumerate(completions) if one.generated + 1 < one.request.max_tokens}
        if scheduler.waiting and not (scheduler.is_full and len(going) == len(completions)):
            return  # the next step may start a prompt
        if going and scheduler.reserve_ahead({one: len(one.tokens) + 1 for one in going.values()}):
            self._pass = self.runner.queue_pass(step, going)
