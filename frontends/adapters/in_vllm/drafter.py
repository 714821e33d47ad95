"""What both of vLLM's interfaces share: the choice of proposers, and their drafts for requests that are only tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from forerun.core.api.observer import Span
from forerun.core.api.plugin import without_a_model
from forerun.core.api.proposer import Admission, Proposer
from forerun.core.api.tensor_proposer import TensorProposer
from forerun.core.attention.tree import Tree
from forerun.core.errors import ConfigError, ForerunError, logger
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.models.loaded import encode_piece
from forerun.core.registry.plugin_set import close_plugin
from forerun.core.registry.registry import Registration, Registry
from forerun.core.registry.selection import Method, select
from forerun.core.spec_decode.guarded_proposer import GuardedProposer
from forerun.core.spec_decode.merging import Calibration, Candidates, Node

_BEYOND_TOKENS = ("taps", "kv_layers", "logits", "likeliest", "prompt_embeds", "probs")


@dataclass(frozen=True)
class Target:
    """The part of `forerun.Model` that can be known without the model."""

    name: str
    vocab_size: int
    max_context: int
    tokenizer: Tokenizer | None = None

    def encode(self, text: str) -> list[int] | None:
        return None if self.tokenizer is None else encode_piece(self.tokenizer, text, self.vocab_size)

    def token_bytes(self, token: int) -> bytes | None:
        return None if self.tokenizer is None else self.tokenizer.bytes_of(token)


@dataclass(frozen=True)
class Plan:
    """The proposers that the user has chosen."""

    methods: tuple[Method, ...]
    standby: tuple[Registration, ...]  # they join for the requests that they take
    max_model_len: int | None  # theirs
    nodes: int  # the longest draft
    share_history: bool


def plan(nodes: int, speculator_options: Mapping[str, Any] | None = None, additional_config: Any = None) -> Plan:
    """Read forerun's settings from whichever of vLLM's two tables has them."""
    given = additional_config.get("forerun", {}) if isinstance(additional_config, Mapping) else {}
    if not isinstance(given, dict) or given.keys() - {"speculative_config", "share_history"}:
        raise ConfigError("additional_config['forerun'] takes only 'speculative_config' and 'share_history'")
    config, share = given.get("speculative_config") or {}, given.get("share_history")
    if speculator_options:
        if given:
            raise ConfigError("speculator_options and additional_config['forerun'] are both set; keep one")
        config = dict(speculator_options)
        share = config.pop("share_history", None)
    if share not in (None, False, True):
        raise ConfigError(f"share_history is {share!r:.60}; give true or false")
    registry = Registry()
    selection = select(registry, {"method": "suffix", "num_speculative_tokens": nodes} | config)
    if selection.num_speculative_tokens != nodes or selection.acceptor != select(registry, {}).acceptor:
        raise ConfigError("vLLM sets the draft's length and judges it; give those keys in its own speculative config")
    return Plan(selection.methods, selection.standby, selection.max_model_len, nodes, bool(share))


@dataclass(eq=False)
class Request:
    """One of vLLM's requests, as far as the proposers have seen it."""

    slot: int
    admission: Admission
    candidates: Candidates
    tokens: list[int] = field(default_factory=list)


class Drafter:
    """Shows requests to the proposers, and merges their drafts into one chain for each."""

    def __init__(self, plan: Plan, target: Target, slots: int) -> None:
        self.plan, self.target, self.slots = plan, target, slots
        self.requests: dict[int, Request] = {}  # by slot
        self._proposers = [self._start(method) for method in plan.methods]
        for one in plan.standby:
            try:
                self._proposers.append(self._start(Method(one.name, one.choose({}), plan.nodes, plan.max_model_len)))
            except ForerunError as error:
                logger.warning("speculation goes without %s, as: %s", one, error)
        self._calibration = Calibration(len(self._proposers))

    def _start(self, method: Method) -> GuardedProposer[Request]:
        nodes = method.num_speculative_tokens
        setup = without_a_model(self.target, nodes, self.slots, torch.device("cpu"), self.plan.share_history)
        proposer = method.choice.build(setup)
        proposer = proposer.substitute if isinstance(proposer.substitute, Proposer) else proposer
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
            vocab_size=self.target.vocab_size,
            max_nodes=min(self.plan.nodes, nodes or self.plan.nodes),
            max_context=method.reach(proposer.needs.max_context, self.target.max_context - 1),
        )

    def add(self, admission: Admission) -> Request:
        """Give a request its slot, in place of any that has it."""
        self.release(admission.slot)
        self.requests[admission.slot] = request = Request(admission.slot, admission, Candidates(self._calibration))
        for proposer in self._proposers:
            proposer.add(request, admission)
        return request

    def release(self, slot: int) -> None:
        if request := self.requests.pop(slot, None):
            for proposer in self._proposers:
                proposer.release(request)

    def extend(self, request: Request, tokens: Sequence[int]) -> None:
        """Commit a request's next tokens, which at first include its prompt."""
        admission, start = request.admission, max(len(request.tokens) - 1, 0)
        # vLLM cuts a reply to its length only after the drafts have been made.
        if not (tokens := tokens[: admission.max_length - len(request.tokens)]):
            return
        request.tokens += tokens
        request.candidates.grade(tokens)
        embedded = max(admission.embedded - start, 0)
        unseen = (*[None] * embedded, *request.tokens[start + embedded : -1])
        span = Span(admission.request_id, 0, request.slot, start, unseen, request.tokens[-1], None, None)
        for proposer in self._proposers:
            if proposer.follows(request):
                proposer.observe([request], [span])

    def draft(self, requests: Sequence[Request], nodes: int) -> list[list[Node]]:
        """Return each request's likeliest chain of at most so many nodes."""
        offers = [self._offers(proposer, requests, nodes) for proposer in self._proposers]
        for request in requests:
            request.candidates.merge((number, own[request]) for number, own in enumerate(offers) if request in own)
        return [[one.candidates.nodes[node] for node in one.candidates.best_path()] for one in requests]

    def _offers(
        self, proposer: GuardedProposer[Request], requests: Sequence[Request], nodes: int
    ) -> dict[Request, Tree]:
        limits = {}
        for request in filter(proposer.follows, requests):
            room = min(proposer.max_context, request.admission.max_length - 1) - len(request.tokens)
            if (limit := min(proposer.max_nodes, nodes, room)) > 0:
                limits[request] = limit
        answers = proposer.ask(limits) if limits else []
        return {request: tree for request, (tree, _) in zip(limits, answers, strict=True)}

    def close(self) -> None:
        for slot in list(self.requests):
            self.release(slot)
        while self._proposers:
            close_plugin(self._proposers.pop().proposer)
