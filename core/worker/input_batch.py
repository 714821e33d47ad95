"""Lays a step's chunks and drafts out as the rows of one pass."""

from collections.abc import Sequence
from itertools import accumulate

from forerun.core.attention.buffers import Segment, lay_out
from forerun.core.attention.draft_batch import DraftBatch
from forerun.core.device.graphs import padded_rows, power_of_two
from forerun.core.scheduler.scheduler import Chunk
from forerun.core.worker.memory import Demand

SHORT_PROMPT_ROWS = 256  # up to here, launching a pass's kernels one by one is likely to take longer than running them


def _is_short_prompt(chunks: Sequence[Chunk]) -> bool:
    """Whether a pass holds only the end of one prompt, as ids, and needs only its last row's logits."""
    chunk = chunks[0]
    plain = chunk.samples and not chunk.scored and chunk.start >= chunk.completion.request.embedded
    return len(chunks) == 1 and plain and chunk.count <= SHORT_PROMPT_ROWS


class InputBatch:
    """A pass's chunks in order: those with a draft, then the others that yield a token, then those in mid-prompt.

    The logits hold the sampled rows in that order, and after them the prompt rows that are scored.
    """

    def __init__(self, chunks: Sequence[Chunk], drafts: DraftBatch | None, graph_limits: Demand | None) -> None:
        """With `graph_limits`, a pass that holds no prompt is `static`: padded to a size that a CUDA graph replays."""
        self.drafts = drafts
        sizes = dict(zip(drafts.chunks, drafts.sizes, strict=True)) if drafts else {}
        others = (index for index in range(len(chunks)) if index not in sizes)
        self.order = [*sizes, *sorted(others, key=lambda index: not chunks[index].samples)]
        self.chunks = [chunks[index] for index in self.order]
        self.sizes = [sizes.get(index, 0) for index in self.order]  # rows for each one's draft
        self.drafted = len(sizes)
        self.sampling = [chunk.completion for chunk in self.chunks if chunk.samples]
        self.decoding = all(chunk.decoding for chunk in chunks)
        # Where each chunk begins in the pass, and in the logits; then where the last ends.
        self.starts = [0, *accumulate(chunk.count + size for chunk, size in zip(self.chunks, self.sizes, strict=True))]
        self.logit_starts = [0, *accumulate(1 + size for size in self.sizes[: len(self.sampling)])]

        limits = graph_limits if self.decoding else None
        self.static = limits is not None
        requests = power_of_two(len(chunks), limits.requests) if limits else len(chunks)
        padded = padded_rows(self.starts[-1], limits.logit_rows) if limits else 0
        self.sampled_rows = padded or self.logit_starts[-1]
        self.captured = self.static  # the model's pass, if nothing else
        if graph_limits and not self.static and _is_short_prompt(chunks):
            self.captured, padded = True, padded_rows(self.starts[-1], graph_limits.rows)
        self.segments, self.ids, self.embedded = lay_out(self._segments(), requests, padded)
        self.width = max(1, *self.sizes)
        if limits:
            self.width = limits.nodes if self.width <= limits.nodes else limits.longest
        self.nodes = drafts.fitted(requests, self.width) if drafts else None

    def _segments(self) -> list[Segment]:
        segments = []
        for chunk, size in zip(self.chunks, self.sizes, strict=True):
            completion = chunk.completion
            end = chunk.start + chunk.count
            embeds = completion.request.prompt_embeds
            rows = embeds[chunk.start : end] if embeds is not None and chunk.start < len(embeds) else None
            segments.append(Segment(completion.slot, chunk.start, completion.tokens[chunk.start : end], size, rows))
        return segments

    def logit_rows(self) -> list[int]:
        sampled, scored = list[int](), list[int]()
        for chunk, start, end in zip(self.chunks, self.starts, self.starts[1:], strict=False):
            sampled += range(start + chunk.count - 1, end) if chunk.samples else ()
            scored += (start + position - chunk.start for position in chunk.scored)
        return sampled + scored

    def logits_of(self, index: int) -> slice:
        return slice(self.logit_starts[index], self.logit_starts[index + 1])
