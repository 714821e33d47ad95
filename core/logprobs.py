"""Logprobs, always from the target's own row for a token, however that token came to be emitted."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.core.outputs import Logprob, TokenLogprobs
from forerun.core.settings import LogprobsMode
from forerun.core.tokenizer import Tokenizer
from forerun.kernels.interface import Kernels


@dataclass(frozen=True)
class Scorer:
    kernels: Kernels
    tokenizer: Tokenizer | None
    mode: LogprobsMode

    @property
    def reads_processed(self) -> bool:
        return self.mode.startswith("processed")

    def score(self, logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[TokenLogprobs]:
        """One entry for each row of `logits`: its token, and its most likely `alternatives`."""
        chosen = torch.tensor(tokens, device=logits.device)
        normalisers, ranks = self.kernels.score(logits, chosen)
        ids = torch.cat([chosen[:, None], logits.topk(min(alternatives, logits.shape[1])).indices], 1)
        values = logits.gather(1, ids)
        if self.mode.endswith("logprobs"):
            values -= normalisers[:, None]
        rows: list[TokenLogprobs] = []
        for row_ids, row_values, own_rank in zip(ids.tolist(), values.tolist(), ranks.tolist(), strict=True):
            rows.append({})
            for place, (token, value) in enumerate(zip(row_ids, row_values, strict=True)):
                text = self.tokenizer.piece(token) if self.tokenizer else None
                rows[-1].setdefault(token, Logprob(value, place or own_rank, text))
        return rows
