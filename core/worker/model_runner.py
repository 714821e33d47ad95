"""Runs the target over a step's chunks and drafts, and turns its logits into tokens.

All of the work is queued on the device first. The host then waits once, and reads everything.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from forerun.core.attention.buffers import Embedded, InputBuffers, Inputs
from forerun.core.attention.draft_batch import DraftBatch
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.device.graphs import CudaGraphRunner
from forerun.core.device.transfer import download, integers, wait
from forerun.core.models.causal_lm import CausalLM
from forerun.core.scheduler.chunk_output import ChunkOutput
from forerun.core.scheduler.scheduler import Chunk
from forerun.core.worker.input_batch import InputBatch
from forerun.core.worker.logprobs import LogprobScorer, Scores
from forerun.core.worker.memory import Demand
from forerun.core.worker.sampler import MODEL_FAULT, NO_DISTRIBUTION, Sampler
from forerun.core.worker.verifier import AcceptResult, Verifier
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

    def execute(self, chunks: Sequence[Chunk], drafts: DraftBatch | None, likeliest: int = 0) -> list[ChunkOutput]:
        """Return an output for each chunk, in order, with the `likeliest` best tokens of each sampled row."""
        batch = InputBatch(chunks, drafts, self.graph_limits)
        wanted = None if batch.decoding else integers(batch.logit_rows())
        draft = (batch.nodes.lengths, batch.nodes.tokens, batch.nodes.parents) if batch.nodes else ()
        inputs = (batch.segments, batch.ids, wanted, *draft)
        positions, tapped = self.graph_runner.run(self._pass, batch.static, *inputs, embedded=batch.embedded)

        outputs = [ChunkOutput(chunk, row, tapped) for chunk, row in zip(batch.chunks, batch.starts, strict=False)]
        prompt_scores = self.scorer.score_prompts(batch, self.sampler.raw)
        best: Sequence[Tensor] = ()
        if likeliest and batch.sampling:
            logits = self.sampler.raw[: batch.logit_starts[-1]]
            best = [download(table) for table in self.kernels.top(logits, min(likeliest, logits.shape[1]))]
        if batch.sampling:
            self._sample(batch, positions[: batch.sampled_rows], outputs)
        else:
            wait(self.kernels.device)
        if best:
            rows = [tuple(zip(*row, strict=True)) for row in zip(*(table.tolist() for table in best), strict=True)]
            for output, first in zip(outputs, batch.logit_starts[:-1], strict=False):
                output.likeliest = rows[first : first + 1 + len(output.draft)]
        for index, scores in prompt_scores.items():
            outputs[index].prompt_logprobs = scores(len(batch.chunks[index].scored))
        return [output for _, output in sorted(zip(batch.order, outputs, strict=True), key=lambda pair: pair[0])]

    def _pass(
        self, segments: Tensor, ids: Tensor, wanted: Tensor | None, *draft: Any, embedded: Embedded
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Write the raw logits of the `wanted` rows, or of all. Return their positions, and the tapped states."""
        rows = self.buffers.place(segments, len(ids), DraftTensors(*draft) if draft else None, ids=ids)
        positions = rows.positions if wanted is None else rows.positions[wanted]
        logits = self.sampler.raw[: len(positions)]
        return positions, self.model.forward(Inputs(ids, rows, embedded), self.kv, wanted, logits, self.taps)

    def _sample(self, batch: InputBatch, positions: Tensor, outputs: Sequence[ChunkOutput]) -> None:
        picks = self.sampler.sample(batch, positions)
        pending = self.verifier.launch(batch, picks)
        scores: dict[int, Scores] = {}
        if any(completion.request.params.logprobs is not None for completion in batch.sampling):
            logits = self.sampler.logits(picks.processed and self.scorer.reads_processed)
            scores = self.scorer.score_outputs(batch, logits, *self.verifier.emitted(batch, pending, picks))
        copies = download(picks.tokens), download(picks.valid)

        wait(self.kernels.device)
        tokens, valid = (copy.tolist() for copy in copies)
        trees = batch.drafts.downloaded() if batch.drafts else []
        results = dict(enumerate(self.verifier.collect(pending, trees) if pending else ()))
        for output, tree in zip(outputs, trees, strict=False):
            output.draft = tree
        for index, output in enumerate(outputs[: len(batch.sampling)]):
            first = batch.logit_starts[index]
            own = slice(first, first + 1 + len(output.draft))
            result = results.get(index) or AcceptResult((), tokens[first])
            output.logits = self.sampler.raw[own]
            _emit(output, result, valid[own], picks.failures.get(index, {}))
            if index in scores:
                output.logprobs = scores[index](len(output.tokens))
