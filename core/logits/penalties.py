"""The repetition, frequency and presence penalties."""

from array import array

import numpy as np
import torch
from torch import Tensor

from forerun.core.api.params import SamplingParams
from forerun.core.attention.tree import Tree


class Penalties:
    """Counts one completion's tokens. A step reads each distinct token once, in an array, however often it was used."""

    def __init__(self, params: SamplingParams, prompt_ids: Tensor | None) -> None:
        """`prompt_ids` are the prompt's distinct tokens, if there is a repetition penalty."""
        self._params, self._prompt_ids = params, prompt_ids
        self._places: dict[int, int] = {}  # of each token in the two arrays
        self._ids, self._counts = array("q"), array("f")

    def commit(self, token: int) -> None:
        if token not in self._places:
            self._places[token] = len(self._ids)
            self._ids.append(token)
            self._counts.append(0)
        self._counts[self._places[token]] += 1

    def _repeated(self, logits: Tensor) -> Tensor:
        penalty = self._params.repetition_penalty
        return torch.where(logits > 0, logits / penalty, logits * penalty)

    def apply(self, logits: Tensor, draft: Tree) -> None:
        unused = dict.fromkeys(token for token in draft.tokens if token not in self._places)
        fresh = {token: place for place, token in enumerate(unused, len(self._ids))}
        table = np.zeros((len(logits), len(self._ids) + len(fresh)), np.float32)
        table[0, : len(self._ids)] = self._counts
        for row, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True), 1):
            table[row] = table[parent + 1]
            table[row, fresh[token] if token in fresh else self._places[token]] += 1
        index = torch.from_numpy(np.array(self._ids + array("q", fresh), np.int64)).to(logits.device)
        counts = torch.from_numpy(table).to(logits.device)
        repeated = self._repeated(logits.index_select(1, index))
        if self._prompt_ids is not None:
            ids = self._prompt_ids = self._prompt_ids.to(logits.device)
            logits.index_copy_(1, ids, self._repeated(logits.index_select(1, ids)))
        used = repeated - counts * self._params.frequency_penalty - self._params.presence_penalty
        logits.index_copy_(1, index, torch.where(counts > 0, used, logits.index_select(1, index)))
