"""The `custom_class` method of vLLM 0.33 and earlier."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import Admission
from forerun.frontends.adapters.in_vllm.drafter import Drafter, Request, Target, plan

_ENDING = 8  # tokens that a row is looked up by


def _key(tokens: Any) -> tuple[int, bytes]:
    return len(tokens), tokens[-_ENDING:].tobytes()


class Rows:
    """Follows requests that have no ids, in rows that get reordered. A row is known by the tokens that it had."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._texts: dict[Request, Any] = {}  # as arrays, which are quick to compare
        self._ids = map(str, itertools.count())

    def _match(self, earlier: dict[int, Any]) -> dict[int, Request]:
        """Find each row's request, given the tokens that the row had before this step."""
        known: dict[tuple[int, bytes], list[Request]] = {}
        for request, tokens in self._texts.items():
            known.setdefault(_key(tokens), []).append(request)
        matched, drafter = {}, self._drafter
        for row, tokens in earlier.items():
            alike = known.get(_key(tokens), [])
            if found := next((one for one in alike if np.array_equal(self._texts[one], tokens)), None):
                alike.remove(found)
                matched[row] = found
        for request in itertools.chain(*known.values()):  # finished, or set aside; if it returns, it is read afresh
            drafter.release(request.slot)
        free = (slot for slot in range(drafter.slots) if slot not in drafter.requests)
        for row in earlier.keys() - matched.keys():
            sizes = (len(earlier[row]), drafter.target.max_context)
            matched[row] = drafter.add(Admission(next(free), next(self._ids), 0, SamplingParams(), *sizes, 0, None))
        return matched

    def propose(self, sampled: Sequence[Sequence[int]], lengths: Any, table: Any) -> list[list[int]]:
        texts = {row: np.array(table[row][: int(lengths[row])], np.int32) for row, new in enumerate(sampled) if new}
        matched = self._match({row: tokens[: -len(sampled[row])] for row, tokens in texts.items()})
        self._texts = {request: texts[row] for row, request in matched.items()}
        for request, tokens in self._texts.items():
            self._drafter.extend(request, tokens[len(request.tokens) :].tolist())
        chains = dict(zip(matched, self._drafter.draft(list(self._texts), self._drafter.plan.nodes), strict=True))
        return [[node.token for node in chains.get(row, ())] for row in range(len(sampled))]


class VllmProposer:
    """The proposer class for vLLM's `custom_class` method. It drafts with forerun's token-only proposers."""

    def __init__(self, vllm_config: Any) -> None:
        model = vllm_config.model_config
        chosen = plan(vllm_config.speculative_config.num_speculative_tokens, None, vllm_config.additional_config)
        target = Target(model.model, model.get_vocab_size(), model.max_model_len)
        self._rows = Rows(Drafter(chosen, target, vllm_config.scheduler_config.max_num_seqs))

    def load_model(self, *_: Any, **__: Any) -> None:
        """There is nothing to load."""

    def propose(
        self, sampled_token_ids: Sequence[Sequence[int]], num_tokens_no_spec: Any, token_ids_cpu: Any, **_: Any
    ) -> list[list[int]]:
        """Return a chain for each row. A row that sampled nothing is in mid-prompt, and gets none."""
        return self._rows.propose(sampled_token_ids, num_tokens_no_spec, token_ids_cpu)
