"""Runs the target over a step's chunks and drafts, and turns its logits into tokens.

`launch` queues all of the work on the device. `collect` then waits once, and reads everything.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from forerun.core.attention.buffers import Embedded, InputBuffers, Inputs, Segment, lay_out
from forerun.core.attention.draft_batch import DraftBatch
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.device.graphs import CudaGraphRunner, padded_rows, power_of_two
from forerun.core.device.transfer import download, integers, mark
from forerun.core.models.causal_lm import CausalLM
from forerun.core.scheduler.chunk_output import ChunkOutput
from forerun.core.scheduler.request import Completion
from forerun.core.scheduler.scheduler import Chunk
from forerun.core.worker.input_batch import InputBatch
from forerun.core.worker.logprobs import LogprobScorer, Scores
from forerun.core.worker.memory import Demand
from forerun.core.worker.queued_pass import QueuedPass, first_rows
from forerun.core.worker.sampler import MODEL_FAULT, NO_DISTRIBUTION, Sampler, SamplerOutput
from forerun.core.worker.verifier import AcceptResult, PendingVerdict, Verifier
from forerun.kernels.interface import DraftTensors, Kernels


def _emit(output: ChunkOutput, result: AcceptResult, valid: Sequence[bool], failures: dict[int, str]) -> None:
    output.path, output.error = result.path, result.error
    if result.error:
        output.error_is_own = False
        return
    # Each token was chosen on the row before it.
    sources = [0, *(node + 1 for node in result.path)]
    for source, token in zip(sources, [*output.draft.tokens_to(sources[-1]), result.next_token], strict=True):
        if source in failures or not valid[source]:
            output.error = failures.get(source, NO_DISTRIBUTION)
            # Embeddings that are finite but huge make a sound model overflow.
            embedded = output.chunk.completion.request.embedded
            if output.logits is not None and not embedded and not output.logits[source].max().isfinite():
                output.error, output.error_is_own = MODEL_FAULT, False
            break
        output.tokens.append(token)


@dataclass
class PendingStep:
    """A step whose work is queued on the device, with its results on their way to the host."""

    batch: InputBatch
    tapped: dict[int, Tensor]
    logits: Tensor  # raw; or each row's greatest, which still shows a fault, once a queued pass may overwrite them
    prompt_scores: dict[int, Scores]
    scores: dict[int, Scores] = field(default_factory=dict)
    likeliest: Sequence[Tensor] = ()
    picks: SamplerOutput | None = None
    copies: Sequence[Tensor] = ()  # of the picks, and of whether each is valid
    verdict: PendingVerdict | None = None
    wait: Callable[[], None] = field(init=False)


@dataclass(frozen=True)
class ModelRunner:
    """Runs one pass on the device: the model, then the sampler, the verifier and the logprobs."""

    model: CausalLM
    kernels: Kernels
    buffers: InputBuffers
    kv: PagedKV
    sampler: Sampler
    verifier: Verifier
    scorer: LogprobScorer
    taps: tuple[int, ...]
    graph_runner: CudaGraphRunner
    graph_limits: Demand | None  # the largest step, or None if the pass is not captured in CUDA graphs

    def launch(
        self, chunks: Sequence[Chunk], drafts: DraftBatch | None, likeliest: int, queued: QueuedPass | None
    ) -> PendingStep:
        """Queue all of a step's work. If the `queued` pass holds its rows, the model does not run again."""
        batch = InputBatch(chunks, drafts, self.graph_limits)
        raw = self.sampler.raw
        tapped: dict[int, Tensor] = {}
        if (positions := queued.claim(batch, raw) if queued else None) is None:
            positions, tapped = self.forward(batch)

        step = PendingStep(batch, tapped, raw, self.scorer.score_prompts(batch, raw))
        if batch.sampling:
            if likeliest:
                best = self.kernels.top(raw[: batch.logit_starts[-1]], min(likeliest, raw.shape[1]))
                step.likeliest = [download(table) for table in best]
            self._sample(step, positions[: batch.sampled_rows])
        step.wait = mark(self.kernels.device)
        return step

    def forward(self, batch: InputBatch) -> tuple[Tensor, dict[int, Tensor]]:
        """Queue the model's pass alone, and return what `_pass` does."""
        wanted = None if batch.decoding else integers(batch.logit_rows())
        draft = (batch.nodes.lengths, batch.nodes.tokens, batch.nodes.parents) if batch.nodes else ()
        inputs = (batch.segments, batch.ids, wanted, *draft)
        return self.graph_runner.run(self._pass, batch.captured, *inputs, embedded=batch.embedded)

    def queue_pass(self, step: PendingStep, going: Mapping[int, Completion]) -> QueuedPass:
        """Queue the pass that follows a step without drafts, for the completions of some of its rows."""
        assert self.graph_limits and step.picks
        step.logits = step.logits[: len(step.batch.sampling)].amax(1, keepdim=True)
        requests = power_of_two(len(going), self.graph_limits.requests)
        rows = padded_rows(len(going), self.graph_limits.logit_rows)
        places = [(one.slot, len(one.tokens)) for one in going.values()]
        segments, _, _ = lay_out([Segment(*place, tokens=[0]) for place in places], requests, rows)
        ids = first_rows(step.picks.tokens, list(going), rows)
        positions, _ = self.graph_runner.run(self._pass, True, segments, ids, None, embedded=())
        return QueuedPass({place: row for row, place in enumerate(places)}, positions)

    def _pass(
        self, segments: Tensor, ids: Tensor, wanted: Tensor | None, *draft: Any, embedded: Embedded
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Write the raw logits of the `wanted` rows, or of all. Return their positions, and the tapped states."""
        rows = self.buffers.place(segments, len(ids), DraftTensors(*draft) if draft else None, ids=ids)
        positions = rows.positions if wanted is None else rows.positions[wanted]
        logits = self.sampler.raw[: len(positions)]
        return positions, self.model.forward(Inputs(ids, rows, embedded), self.kv, wanted, logits, self.taps)

    def _sample(self, step: PendingStep, positions: Tensor) -> None:
        batch = step.batch
        step.picks = picks = self.sampler.sample(batch, positions)
        step.verdict = self.verifier.launch(batch, picks)
        if any(completion.request.params.logprobs is not None for completion in batch.sampling):
            logits = self.sampler.logits(picks.processed and self.scorer.reads_processed)
            step.scores = self.scorer.score_outputs(batch, logits, *self.verifier.emitted(batch, step.verdict, picks))
        step.copies = download(picks.tokens), download(picks.valid)

    def collect(self, step: PendingStep) -> list[ChunkOutput]:
        """Wait for a step, and return an output for each of its chunks, in the order that they were given."""
        batch = step.batch
        outputs = [ChunkOutput(chunk, row, step.tapped) for chunk, row in zip(batch.chunks, batch.starts, strict=False)]
        step.wait()
        if step.picks:
            self._read_tokens(step, step.picks, outputs)
        if best := [table.tolist() for table in step.likeliest]:
            rows = [tuple(zip(*row, strict=True)) for row in zip(*best, strict=True)]
            for output, first in zip(outputs, batch.logit_starts[:-1], strict=False):
                output.likeliest = rows[first : first + 1 + len(output.draft)]
        for index, scores in step.prompt_scores.items():
            outputs[index].prompt_logprobs = scores(len(batch.chunks[index].scored))
        return [output for _, output in sorted(zip(batch.order, outputs, strict=True), key=lambda pair: pair[0])]

    def _read_tokens(self, step: PendingStep, picks: SamplerOutput, outputs: Sequence[ChunkOutput]) -> None:
        batch = step.batch
        tokens, valid = (copy.tolist() for copy in step.copies)
        trees = batch.drafts.downloaded() if batch.drafts else []
        results = dict(enumerate(self.verifier.collect(step.verdict, trees) if step.verdict else ()))
        for output, tree in zip(outputs, trees, strict=False):
            output.draft = tree
        for index, output in enumerate(outputs[: len(batch.sampling)]):
            first = batch.logit_starts[index]
            own = slice(first, first + 1 + len(output.draft))
            result = results.get(index) or AcceptResult((), tokens[first])
            output.logits = step.logits[own]
            _emit(output, result, valid[own], picks.failures.get(index, {}))
            if index in step.scores:
                output.logprobs = step.scores[index](len(output.tokens))
