"""Runs token-only proposers inside vLLM, as its `custom_class` method."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from forerun.core.api.observer import Span
from forerun.core.api.params import SamplingParams
from forerun.core.api.plugin import without_a_model
from forerun.core.api.proposer import Admission
from forerun.core.api.tensor_proposer import TensorProposer
from forerun.core.attention.tree import Tree
from forerun.core.errors import ConfigError
from forerun.core.registry.registry import Registry
from forerun.core.registry.selection import Method, select
from forerun.core.spec_decode.guarded_proposer import GuardedProposer
from forerun.core.spec_decode.merging import Calibration, Candidates

_BEYOND_TOKENS = ("taps", "kv_layers", "logits", "likeliest", "prompt_embeds", "probs")
_ENDING = 8  # tokens that a row is looked up by


@dataclass(frozen=True)
class _Target:
    """The part of `forerun.Model` that can be known without the model."""

    name: str
    vocab_size: int
    max_context: int


@dataclass(eq=False)
class _Request:
    """One of vLLM's requests, as far as the proposers have seen it."""

    slot: int
    id: str
    candidates: Candidates
    tokens: Any = field(default_factory=lambda: np.zeros(0, np.int32))


def _key(tokens: Any) -> tuple[int, bytes]:
    return len(tokens), tokens[-_ENDING:].tobytes()


class VllmProposer:
    """The proposer class for vLLM's `custom_class` method. It drafts with forerun's token-only proposers."""

    def __init__(self, vllm_config: Any) -> None:
        model, given = vllm_config.model_config, (vllm_config.additional_config or {}).get("forerun", {})
        if not isinstance(given, dict) or given.keys() - {"speculative_config", "share_history"}:
            raise ConfigError("additional_config['forerun'] takes only 'speculative_config' and 'share_history'")
        config = given.get("speculative_config") or {}
        self._nodes = vllm_config.speculative_config.num_speculative_tokens
        registry = Registry()
        selection = select(registry, {"method": "suffix", "num_speculative_tokens": self._nodes} | config)
        if selection.num_speculative_tokens != self._nodes or selection.acceptor != select(registry, {}).acceptor:
            raise ConfigError(
                "vLLM sets the draft's length and judges it; give those keys in its own speculative config"
            )
        self._target = _Target(model.model, model.get_vocab_size(), model.max_model_len)
        self._free = list(range(vllm_config.scheduler_config.max_num_seqs))
        self._proposers = [self._start(method, bool(given.get("share_history"))) for method in selection.methods]
        self._calibration = Calibration(len(self._proposers))
        self._requests: list[_Request] = []
        self._ids = map(str, itertools.count())

    def _start(self, method: Method, share: bool) -> GuardedProposer[_Request]:
        nodes = method.num_speculative_tokens
        setup = without_a_model(self._target, nodes, len(self._free), torch.device("cpu"), share)
        proposer = method.choice.build(setup)
        needs = [name for name in _BEYOND_TOKENS if getattr(proposer.needs, name)]
        if needs or isinstance(proposer, TensorProposer):
            raise ConfigError(
                f"{method.choice.registration} needs {needs[0] if needs else 'the device'}, and vLLM shows it only "
                "tokens; choose another, such as suffix or ngram"
            )
        return GuardedProposer(
            proposer=proposer,
            label=method.label,
            name=str(method.choice.registration),
            vocab_size=self._target.vocab_size,
            max_nodes=min(self._nodes, nodes or self._nodes),
            max_context=method.reach(proposer.needs.max_context, self._target.max_context - 1),
        )

    def load_model(self, *_: Any, **__: Any) -> None:
        """There is nothing to load."""

    def _match(self, rows: dict[int, tuple[Any, int]]) -> dict[int, _Request]:
        """Find each row's request. `rows` have their tokens, and how many of those came before this step."""
        # vLLM gives no request ids and reorders its rows, so a row is known by the tokens that it had.
        known: dict[tuple[int, bytes], list[_Request]] = {}
        for request in self._requests:
            known.setdefault(_key(request.tokens), []).append(request)
        matched = {}
        for row, (tokens, before) in rows.items():
            alike = known.get(_key(tokens[:before]), [])
            if found := next((one for one in alike if np.array_equal(one.tokens, tokens[:before])), None):
                alike.remove(found)
                matched[row] = found
        for request in itertools.chain(*known.values()):  # finished, or set aside; if it returns, it is read afresh
            for proposer in self._proposers:
                proposer.release(request)
            self._free.append(request.slot)
        for row in rows.keys() - matched.keys():
            matched[row] = request = _Request(self._free.pop(), next(self._ids), Candidates(self._calibration))
            sizes = (rows[row][1], self._target.max_context)
            for proposer in self._proposers:
                proposer.add(request, Admission(request.slot, request.id, 0, SamplingParams(), *sizes, 0, None))
        self._requests = list(matched.values())
        return matched

    def _offers(self, proposer: GuardedProposer[_Request]) -> dict[_Request, Tree]:
        room = {one: proposer.max_context - len(one.tokens) for one in self._requests if proposer.follows(one)}
        limits = {request: min(proposer.max_nodes, left) for request, left in room.items() if left > 0}
        return (
            {request: tree for request, (tree, _) in zip(limits, proposer.ask(limits), strict=True)} if limits else {}
        )

    def propose(
        self, sampled_token_ids: Sequence[Sequence[int]], num_tokens_no_spec: Any, token_ids_cpu: Any, **_: Any
    ) -> list[list[int]]:
        """Return a chain for each row. A row that sampled nothing is in mid-prompt, and gets none."""
        rows = {}
        for row, new in enumerate(sampled_token_ids):
            if new:
                length = int(num_tokens_no_spec[row])
                rows[row] = (np.array(token_ids_cpu[row][:length], np.int32), length - len(new))
        matched = self._match(rows)
        for row, request in matched.items():
            start = max(len(request.tokens) - 1, 0)
            request.tokens = rows[row][0]
            request.candidates.grade(sampled_token_ids[row])
            *unseen, last = request.tokens[start:].tolist()
            span = Span(request.id, 0, request.slot, start, tuple(unseen), last, None, None)
            for proposer in self._proposers:
                if proposer.follows(request):
                    proposer.observe([request], [span])
        offers = [self._offers(proposer) for proposer in self._proposers]
        drafts: list[list[int]] = [[] for _ in sampled_token_ids]
        for row, request in matched.items():
            request.candidates.merge((number, own[request]) for number, own in enumerate(offers) if request in own)
            drafts[row] = [request.candidates.nodes[node].token for node in request.candidates.best_path()]
        return drafts
