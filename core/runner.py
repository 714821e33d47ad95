"""Runs the target over a step's chunks and drafts, and turns its logits into tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from forerun.core.buffers import InputBuffers, Segment
from forerun.core.judging import Judge, Ruling
from forerun.core.kv_cache import PagedKV
from forerun.core.logprobs import Scorer
from forerun.core.models.backbone import Backbone
from forerun.core.outputs import TokenLogprobs
from forerun.core.sampler import Sample, sample
from forerun.core.scheduler import Chunk
from forerun.core.tree import Tree
from forerun.kernels.interface import Kernels


@dataclass
class Outcome:
    """What the pass found for one chunk. Commit decides how much of it is kept."""

    chunk: Chunk
    draft: Tree
    first_row: int  # in the pass
    path: tuple[int, ...] = ()  # accepted nodes
    tokens: list[int] = field(default_factory=list)  # theirs, then the target's own
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # for each of `tokens`, if asked for
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    error: str | None = None  # what the completion meets after `tokens`
    logits: Tensor | None = None  # [1 + nodes, V] raw
    tapped: dict[int, Tensor] = field(default_factory=dict)  # the whole pass's, valid until the next

    def hidden(self, taps: tuple[int, ...], count: int) -> Tensor | None:
        """A copy of the tapped states of the first `count` positions that are now committed."""
        if not taps:
            return None
        rows = [*range(self.chunk.count), *(self.chunk.count + node for node in self.path)][:count]
        return torch.cat([self.tapped[tap][self.first_row :][rows] for tap in taps], 1)


def _segment(chunk: Chunk, draft: Tree) -> Segment:
    completion, end = chunk.completion, chunk.start + chunk.count
    embeds = completion.request.prompt_embeds
    rows = embeds[chunk.start : end] if embeds is not None and chunk.start < len(embeds) else None
    return Segment(completion.slot, chunk.start, completion.tokens[chunk.start : end], draft, rows)


@dataclass(frozen=True)
class Runner:
    model: Backbone
    kernels: Kernels
    buffers: InputBuffers
    kv: PagedKV
    judge: Judge
    scorer: Scorer
    taps: tuple[int, ...]

    def verify(self, chunks: Sequence[Chunk], drafts: Sequence[Tree]) -> list[Outcome]:
        outcomes, sampled_rows, scored_rows, row = [], list[int](), list[int](), 0
        for chunk, draft in zip(chunks, drafts, strict=True):
            outcomes.append(Outcome(chunk, draft, row))
            scored_rows += (row + position - chunk.start for position in chunk.scored)
            row += chunk.count + len(draft)
            if chunk.samples:
                sampled_rows += range(row - 1 - len(draft), row)

        inputs = self.buffers.fill([_segment(outcome.chunk, outcome.draft) for outcome in outcomes])
        wanted = torch.tensor(sampled_rows + scored_rows, dtype=torch.int64, device=self.kernels.device)
        logits, tapped = self.model.forward(inputs, self.kv, wanted, self.taps)

        sampling = [outcome for outcome in outcomes if outcome.chunk.samples]
        batch = [(outcome.chunk.completion, outcome.draft) for outcome in sampling]
        samples = sample(self.kernels, logits[: len(sampled_rows)], batch)
        for outcome, rows, ruling in zip(sampling, samples, self.judge.rule(samples), strict=True):
            self._emit(outcome, rows, ruling)
        self._straighten(sampling)
        row = len(sampled_rows)
        for outcome in outcomes:
            outcome.tapped = tapped
            if scored := len(outcome.chunk.scored):
                self._score_prompt(outcome, logits[row : row + scored])
                row += scored
        return outcomes

    def _emit(self, outcome: Outcome, rows: Sample, ruling: Ruling) -> None:
        outcome.logits, outcome.path, outcome.error = rows.raw, ruling.path, ruling.error
        if ruling.error:
            return
        # Each token was chosen on the row before it.
        sources = [0, *(node + 1 for node in ruling.path)]
        for source, token in zip(sources, [*rows.draft.tokens_to(sources[-1]), ruling.next_token], strict=True):
            if source in rows.failures:
                outcome.error = rows.failures[source]
                break
            outcome.tokens.append(token)
        if (alternatives := rows.completion.request.params.logprobs) is not None and outcome.tokens:
            logits = rows.processed if self.scorer.reads_processed else rows.raw
            outcome.logprobs = self.scorer.score(logits[sources[: len(outcome.tokens)]], outcome.tokens, alternatives)

    def _straighten(self, outcomes: Sequence[Outcome]) -> None:
        """Move each accepted path's KV to its positions. Rejected entries need no undoing: no later row sees them."""
        moves = [
            (outcome.chunk.completion.slot, outcome.chunk.start + 1 + node, outcome.chunk.start + 1 + depth)
            for outcome in outcomes
            for depth, node in enumerate(outcome.path)
            if node != depth
        ]
        if moves:
            self.kv.move(moves)

    def _score_prompt(self, outcome: Outcome, logits: Tensor) -> None:
        completion, positions = outcome.chunk.completion, outcome.chunk.scored
        following = completion.tokens[positions.start + 1 : positions.stop + 1]
        outcome.prompt_logprobs = self.scorer.score(logits, following, completion.request.params.prompt_logprobs or 0)
