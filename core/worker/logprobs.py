"""Logprobs, always from the target's own row for a token, however that token came to be emitted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from forerun.core.api.outputs import Logprob, TokenLogprobs
from forerun.core.config.settings import LogprobsMode
from forerun.core.device.transfer import download, integers, upload, wait
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.worker.input_batch import InputBatch
from forerun.kernels.interface import Kernels

Scores = Callable[[int], list[TokenLogprobs]]  # reads the first so many rows, once the device is done


@dataclass(frozen=True)
class LogprobScorer:
    """Queues the computation of logprobs on the device, and returns functions that read them afterwards."""

    kernels: Kernels
    tokenizer: Tokenizer | None
    mode: LogprobsMode

    @property
    def reads_processed(self) -> bool:
        return self.mode.startswith("processed")

    def score_outputs(self, batch: InputBatch, logits: Tensor, tokens: Tensor, rows: Tensor) -> dict[int, Scores]:
        """Score what `Verifier.emitted` returns, for each completion that asks, by its place in the batch."""
        # The order of tied tokens can depend on how many are asked for, so only equal requests are scored together.
        groups: dict[int, list[int]] = {}
        for index, completion in enumerate(batch.sampling):
            if (alternatives := completion.request.params.logprobs) is not None:
                groups.setdefault(alternatives, []).append(index)
        scores: dict[int, Scores] = {}
        for alternatives, members in groups.items():
            turns: list[int] = []
            starts = []
            for index in members:
                starts.append(len(turns))
                turns += range(batch.logit_starts[index], batch.logit_starts[index + 1])
            chosen = upload(integers(turns), logits.device)
            tables = self._score(logits[rows[chosen]], tokens[chosen], alternatives)
            scores |= {index: partial(self._read, tables, start) for index, start in zip(members, starts, strict=True)}
        return scores

    def score_prompts(self, batch: InputBatch, raw: Tensor) -> dict[int, Scores]:
        scores: dict[int, Scores] = {}
        start = batch.logit_starts[-1]
        for index, chunk in enumerate(batch.chunks):
            if positions := chunk.scored:
                following = integers(chunk.completion.tokens[positions.start + 1 : positions.stop + 1])
                alternatives = chunk.completion.request.params.prompt_logprobs or 0
                tables = self._score(raw[start : start + len(positions)], upload(following, raw.device), alternatives)
                scores[index] = partial(self._read, tables, 0)
                start += len(positions)
        return scores

    def score_now(self, logits: Tensor, tokens: Tensor, alternatives: int) -> list[TokenLogprobs]:
        tables = self._score(logits, tokens, alternatives)
        wait(logits.device)
        return self._read(tables, 0, len(tokens))

    def _score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> list[Tensor]:
        normalisers, ranks = self.kernels.score(logits, tokens)
        ids = tokens[:, None]
        if alternatives:
            ids = torch.cat([ids, logits.topk(min(alternatives, logits.shape[1])).indices], 1)
        values = logits.gather(1, ids)
        if self.mode.endswith("logprobs"):
            values -= normalisers[:, None]
        return [download(table) for table in (ids, values, ranks)]

    def _read(self, tables: list[Tensor], start: int, count: int) -> list[TokenLogprobs]:
        rows: list[TokenLogprobs] = []
        for ids, values, own_rank in zip(*(table[start : start + count].tolist() for table in tables), strict=True):
            rows.append({})
            for place, (token, value) in enumerate(zip(ids, values, strict=True)):
                text = self.tokenizer.piece(token) if self.tokenizer else None
                rows[-1].setdefault(token, Logprob(value, place or own_rank, text))
        return rows
