"""Runs a proposer in real engines, and records its drafts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.acceptor import Acceptor, Verdict, Verification
from forerun.core.api.observer import Observation, Observer
from forerun.core.api.outputs import RequestOutput
from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import Proposer, TokenProposer
from forerun.core.api.tensor_proposer import TensorProposer
from forerun.core.api.untrusted import read_draft
from forerun.core.attention.tree import Tree
from forerun.core.engine.engine import Engine, engine_on
from forerun.core.registry.registry import Registration
from forerun.core.scheduler.input_processor import Prompt
from forerun.frontends.check.findings import Notes
from forerun.frontends.check.stage import NODES, VOCABULARY, settings_for, stage
from forerun.frontends.check.watching import Cast, watch, watched_class

Requests = Mapping[str, tuple[Prompt, SamplingParams]]
Drafts = dict[tuple[str, int, int], tuple[tuple[int, ...], tuple[int, ...]]]  # by request, position and limit


def run_all(engine: Engine, requests: Requests) -> dict[str, RequestOutput]:
    results: dict[str, RequestOutput] = {}
    for name, request in requests.items():
        engine.add_request(name, *request)
    while engine.has_unfinished_requests():
        results |= {result.request_id: result for result in engine.step() if result.finished}
    return results


def _steering(depths: Sequence[int]) -> type[Acceptor]:
    class Steering(Acceptor):
        """Keeps so many nodes of each draft in turn, right or wrong, on the way to its last node."""

        trees = follows_picks = True  # the second, so that sampled drafts are those that the default would get
        _turns = 0

        def accept(self, verification: Verification) -> Verdict:
            draft, paths = verification.draft, []
            for row, length in enumerate(draft.lengths.tolist()):
                parents = range(-1, length - 1) if draft.parents is None else draft.parents[row, :length].tolist()
                self._turns += 1
                paths.append(Tree((0,) * length, tuple(parents)).paths[-1][: depths[self._turns % len(depths)]])
            rows = torch.tensor([[path[-1] + 1 if path else 0] for path in paths])
            padded = torch.tensor([[*path, *[0] * (draft.tokens.shape[1] - len(path))] for path in paths])
            return Verdict(torch.tensor([*map(len, paths)]), verification.picks.gather(1, rows)[:, 0], padded)

    return Steering


class _Independent(Acceptor):
    """It follows the target's picks without saying so, which gives sampled drafts noise of their own."""

    trees = True

    def accept(self, verification: Verification) -> Verdict:
        return verification.follow_picks()


ACCEPTORS = {"varied": _steering((NODES, 0, 1, 2, 0)), "none": _steering((0,)), "independent": _Independent}


@dataclass
class ProposerRuns:
    registration: Registration
    options: Mapping[str, Any]
    notes: Notes
    plugins: Iterable[object]
    proposer: Any = None  # the last that was started
    drafts: Drafts = field(default_factory=dict)  # of the last engine
    draws: list[tuple[Tensor, ...]] = field(default_factory=list)  # of its sampled drafts, for `unfairness`
    asks_twice: bool = False
    _limits: dict[int, int] = field(default_factory=dict)  # of each slot's last draft

    def _read(self, call: Any, draft: Any) -> list[Tree]:
        slots, limits = ([*map(int, column)] for column in (call.slots, call.limits))
        self._limits |= zip(slots, limits, strict=True)
        try:
            read = read_draft(draft, limits, self.proposer.needs, VOCABULARY, "")
        except Exception as error:
            self.notes.fail("drafts", f"{error}. The engine would drop this draft, so it only costs speed")
            return []
        for last, (tree, probs) in zip(map(int, call.last_tokens), read, strict=True):
            tokens = torch.tensor([last, *tree.tokens])
            self.draws += [] if probs is None else [(probs, tokens[1:], tokens[:-1])]
        return [tree for tree, _ in read]

    def _watch(self, proposer: Proposer) -> None:
        self.proposer, propose, notes = proposer, proposer.propose, self.notes
        for method, argument in {
            "warm_up": "samples",
            "add": "admission",
            "remove": "",
            "observe": "observation",
        }.items():
            watch(proposer, method, argument, notes)

        def proposed(proposal: Any, draft: Any) -> None:
            first = self._read(proposal, draft)
            if self.asks_twice and first and (second := self._read(proposal, propose(proposal))) and first != second:
                one, other = next(pair for pair in zip(first, second, strict=True) if pair[0] != pair[1])
                part = next(
                    name for name in ("tokens", "parents", "confidence") if getattr(one, name) != getattr(other, name)
                )
                notes.fail(
                    "repetition",
                    f"asked twice, propose() gave the {part} {getattr(one, part)} and then {getattr(other, part)}. "
                    "The engine may skip or repeat that call, so change state only in observe(), and draw only with "
                    "proposal.sample()",
                )

        def drafted(frontier: Any, draft: Any) -> None:
            self._read(frontier, draft)

        if isinstance(proposer, TokenProposer):
            watch(proposer, "guess", "tokens", notes)
        if isinstance(proposer, TensorProposer):
            watch(proposer, "read", "reading", notes)
            watch(proposer, "draft", "frontier", notes, drafted)
        watch(proposer, "propose", "proposal", notes, proposed)

    def _recorder(self) -> type[Observer]:
        def observe(_: Observer, observation: Observation) -> None:
            for span in observation.spans:
                if span.round and (limit := self._limits.pop(span.slot, None)):
                    self.drafts[span.request_id, span.round.position, limit] = (span.round.draft, span.round.parents)

        return type("Recorder", (Observer,), {"observe": observe})

    def play(
        self,
        circumstances: str,
        script: Callable[[Engine], Any],
        acceptor: str | None = None,
        nodes: int | None = NODES,
        **settings: Any,
    ) -> Any:
        """What `script` returns, given a fresh engine."""
        self.notes.circumstances = circumstances + "".join(
            f", {key}={value!r}" for key, value in self.options.items() if key != "model"
        )
        self.drafts, self.draws, self._limits = {}, [], {}
        own = watched_class(self.registration.plugin, self.notes, self._watch)
        cast = Cast(proposer=own, recorder=self._recorder(), **ACCEPTORS)
        config: dict[str, Any] = {
            "method": [{"method": "check:proposer", **self.options}],
            "num_speculative_tokens": nodes,
        }
        config["acceptance"] = f"check:{acceptor}" if acceptor else "greedy"
        place = stage(VOCABULARY)
        settings |= {"speculative_config": config, "observers": {"check:recorder": {}}, "cache_dir": place.folder}
        with engine_on(place.target, settings_for(str(place.folder), **settings), [*self.plugins, cast]) as engine:
            result = script(engine)
            if engine.stats.speculation.proposer_faults and not any(map(self.notes.failed, ("exceptions", "drafts"))):
                self.notes.fail("drafts", "the engine refused a draft; run it with logging on, for the reason")
        return result
