"""Runs token-only proposers inside vLLM, as its `custom_class` method."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from forerun.core.api.observer import Observation, Span
from forerun.core.api.params import SamplingParams
from forerun.core.api.plugin import without_a_model
from forerun.core.api.proposer import Admission, Proposal, Proposer
from forerun.core.api.tensor_proposer import TensorProposer
from forerun.core.api.untrusted import read_draft
from forerun.core.attention.tree import Tree
from forerun.core.errors import ConfigError
from forerun.core.registry.registry import Registry
from forerun.core.registry.selection import Method, select
from forerun.core.scheduler.counters import Faults
from forerun.core.spec_decode.merging import Calibration, Candidates

_BEYOND_TOKENS = ("taps", "kv_layers", "logits", "likeliest", "prompt_embeds", "probs")
_ENDING = 8  # tokens that a row is looked up by


@dataclass(frozen=True)
class _Target:
    """As much of `forerun.Model` as can be told without the model."""

    name: str
    vocab_size: int
    max_context: int


@dataclass(eq=False)
class _Request:
    slot: int
    id: str
    candidates: Candidates
    tokens: Any = field(default_factory=lambda: np.zeros(0, np.int32))  # all that the proposers have seen
    lost: set[int] = field(default_factory=set)  # the proposers that have failed on it


def _key(tokens: Any) -> tuple[int, bytes]:
    return len(tokens), tokens[-_ENDING:].tobytes()


def _no_sampling(*_: Any) -> Any:
    raise ValueError("vLLM takes no sampled drafts")


class VllmProposer:
    """vLLM gives no request ids and reorders its rows, so a row is known by the tokens that it had before the step."""

    def __init__(self, vllm_config: Any) -> None:
        model, given = vllm_config.model_config, (vllm_config.additional_config or {}).get("forerun", {})
        if not isinstance(given, dict) or given.keys() - {"speculative_config", "share_history"}:
            raise ConfigError("additional_config['forerun'] takes only 'speculative_config' and 'share_history'")
        config, self._nodes = (
            given.get("speculative_config") or {},
            vllm_config.speculative_config.num_speculative_tokens,
        )
        registry = Registry()
        selection = select(registry, {"method": "suffix", "num_speculative_tokens": self._nodes} | config)
        if selection.num_speculative_tokens != self._nodes or selection.acceptor != select(registry, {}).acceptor:
            raise ConfigError(
                "vLLM sets the draft's length and judges it; give those keys in its own speculative config"
            )
        self._target = _Target(model.model, model.get_vocab_size(), model.max_model_len)
        self._free = list(range(vllm_config.scheduler_config.max_num_seqs))
        self._methods = selection.methods
        self._proposers = [self._start(method, bool(given.get("share_history"))) for method in self._methods]
        self._calibration, self._faults = Calibration(len(self._proposers)), Faults()
        self._requests: list[_Request] = []
        self._ids = map(str, itertools.count())

    def _start(self, method: Method, share: bool) -> Proposer:
        nodes = method.num_speculative_tokens
        proposer = method.choice.build(
            without_a_model(self._target, nodes, len(self._free), torch.device("cpu"), share)
        )
        needs = [name for name in _BEYOND_TOKENS if getattr(proposer.needs, name)]
        if needs or isinstance(proposer, TensorProposer):
            raise ConfigError(
                f"{method.choice.registration} needs {needs[0] if needs else 'the device'}, and vLLM shows it only "
                "tokens; choose another, such as suffix or ngram"
            )
        return proposer

    def load_model(self, *_: Any, **__: Any) -> None:
        """There is nothing to load."""

    def _tell(self, request: _Request, call: str, argument: Any, even_if_lost: bool = False) -> None:
        for number, proposer in enumerate(self._proposers):
            try:
                if even_if_lost or number not in request.lost:
                    getattr(proposer, call)(argument)
            except Exception as error:
                self._faults.report(f"{self._methods[number].choice.registration} failed in {call}()", error)
                request.lost.add(number)

    def _match(self, rows: dict[int, tuple[Any, int]]) -> dict[int, _Request]:
        """`rows` have their tokens, and how many of those came before this step."""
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
            self._tell(request, "remove", request.slot, even_if_lost=True)
            self._free.append(request.slot)
        for row in rows.keys() - matched.keys():
            matched[row] = request = _Request(self._free.pop(), next(self._ids), Candidates(self._calibration))
            sizes = (rows[row][1], self._target.max_context)
            self._tell(request, "add", Admission(request.slot, request.id, 0, SamplingParams(), *sizes, 0, None))
        self._requests = list(matched.values())
        return matched

    def _offers(self, number: int, requests: Sequence[_Request]) -> dict[_Request, Tree]:
        method, proposer, most = self._methods[number], self._proposers[number], self._target.max_context
        reach = method.reach(proposer.needs.max_context, most - 1)
        nodes = min(self._nodes, method.num_speculative_tokens or self._nodes)
        asked = [one for one in requests if number not in one.lost and len(one.tokens) < reach]
        if not asked:
            return {}
        rows = [
            (one.slot, min(nodes, reach - len(one.tokens)), len(one.tokens) - 1, int(one.tokens[-1])) for one in asked
        ]
        slots, limits, positions, last = zip(*rows, strict=True)
        try:
            draft = proposer.propose(Proposal(slots, limits, positions, last, (0.0,) * nodes, False, _no_sampling))
            trees = read_draft(draft, limits, proposer.needs, self._target.vocab_size, method.label)
        except Exception as error:
            self._faults.report(f"{method.choice.registration} failed in propose()", error)
            return {}
        return {request: tree for request, (tree, _) in zip(asked, trees, strict=True)}

    def propose(
        self, sampled_token_ids: Sequence[Sequence[int]], num_tokens_no_spec: Any, token_ids_cpu: Any, **_: Any
    ) -> list[list[int]]:
        """A chain for each row. One that sampled nothing is in mid-prompt, and gets none."""
        rows = {
            row: (
                np.array(token_ids_cpu[row][: int(num_tokens_no_spec[row])], np.int32),
                int(num_tokens_no_spec[row]) - len(new),
            )
            for row, new in enumerate(sampled_token_ids)
            if new
        }
        matched = self._match(rows)
        for row, request in matched.items():
            tokens, start = rows[row][0], max(len(request.tokens) - 1, 0)
            request.candidates.grade(sampled_token_ids[row])
            span = Span(
                request.id, 0, request.slot, start, tuple(tokens[start:-1].tolist()), int(tokens[-1]), None, None
            )
            request.tokens = tokens
            self._tell(request, "observe", Observation((span,)))
        offers = [self._offers(number, self._requests) for number in range(len(self._proposers))]
        drafts: list[list[int]] = [[] for _ in sampled_token_ids]
        for row, request in matched.items():
            request.candidates.merge((number, own[request]) for number, own in enumerate(offers) if request in own)
            drafts[row] = [request.candidates.nodes[node].token for node in request.candidates.best_path()]
        return drafts
