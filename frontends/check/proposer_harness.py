"""Runs a proposer in real engines, and records its drafts."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.acceptor import Acceptor, Verdict, Verification
from forerun.core.api.observer import Observation, Observer
from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import TokenProposer
from forerun.core.api.tensor_proposer import TensorProposer
from forerun.core.api.untrusted import read_draft
from forerun.core.attention.tree import Tree
from forerun.core.engine.engine import Engine
from forerun.frontends.check.harness import Harness
from forerun.frontends.check.tiny_model import NODES, VOCABULARY, tiny_model

Script = Callable[[Engine], Any]
# Each draft's tokens and parents, by request, position and limit.
Drafts = dict[tuple[str, int, int], tuple[tuple[int, ...], tuple[int, ...]]]


def _scripted_acceptor(depths: Sequence[int]) -> type[Acceptor]:
    class Scripted(Acceptor):
        """An acceptor that takes the path to a draft's last node, right or wrong, cut at each of `depths` in turn."""

        trees = True
        follows_picks = True  # so that sampled drafts are those that the default acceptor would get
        _turns = 0

        def accept(self, verification: Verification) -> Verdict:
            draft = verification.draft
            paths = []
            for row, length in enumerate(draft.lengths.tolist()):
                parents = range(-1, length - 1) if draft.parents is None else draft.parents[row, :length].tolist()
                self._turns += 1
                paths.append(Tree((0,) * length, tuple(parents)).paths[-1][: depths[self._turns % len(depths)]])
            rows = torch.tensor([[path[-1] + 1 if path else 0] for path in paths])
            padded = torch.tensor([[*path, *[0] * (draft.tokens.shape[1] - len(path))] for path in paths])
            return Verdict(torch.tensor([*map(len, paths)]), verification.picks.gather(1, rows)[:, 0], padded)

    return Scripted


class _Independent(Acceptor):
    """An acceptor that follows the target's picks without declaring it, so sampled drafts get their own noise."""

    trees = True

    def accept(self, verification: Verification) -> Verdict:
        return verification.follow_picks()


_ACCEPTORS = {
    "check:varied": _scripted_acceptor((NODES, 0, 1, 2, 0)),
    "check:none": _scripted_acceptor((0,)),
    "check:independent": _Independent,
}


@dataclass
class ProposerHarness(Harness):
    """Runs a proposer, and records its drafts in the latest engine."""

    drafts: Drafts = field(default_factory=dict)
    draws: list[tuple[Tensor, ...]] = field(default_factory=list)  # `find_bias`'s arguments for each sampled draft
    asks_twice: bool = False  # repeat each propose() call, and compare
    _limits: dict[int, int] = field(default_factory=dict)  # the limit of each slot's last draft

    def _read(self, call: Any, draft: Any) -> list[Tree]:
        """Validate and record the draft that answers `call`, a `Proposal` or a `Frontier`."""
        slots, limits = ([*map(int, column)] for column in (call.slots, call.limits))
        self._limits |= zip(slots, limits, strict=True)
        try:
            read = read_draft(draft, limits, self.instance.needs, VOCABULARY, "")
        except Exception as error:
            self.log.fail("drafts", f"{error}. The engine would drop this draft, so it only costs speed")
            return []
        for last, (tree, probs) in zip(map(int, call.last_tokens), read, strict=True):
            tokens = torch.tensor([last, *tree.tokens])
            self.draws += [] if probs is None else [(probs, tokens[1:], tokens[:-1])]
        return [tree for tree, _ in read]

    def _check_repetition(self, first: list[Tree], second: list[Tree]) -> None:
        if not second or first == second:
            return
        one, other = next(pair for pair in zip(first, second, strict=True) if pair[0] != pair[1])
        part = next(name for name in ("tokens", "parents", "confidence") if getattr(one, name) != getattr(other, name))
        problem = f"asked twice, propose() gave the {part} {getattr(one, part)} and then {getattr(other, part)}"
        advice = "change state only in observe(), and draw only with proposal.sample()"
        self.log.fail("repetition", f"{problem}. The engine may skip or repeat that call, so {advice}")

    def _watch_methods(self) -> None:
        unwatched_propose = self.instance.propose

        def after_propose(proposal: Any, draft: Any) -> None:
            if (first := self._read(proposal, draft)) and self.asks_twice:
                self._check_repetition(first, self._read(proposal, unwatched_propose(proposal)))

        self._watch("warm_up", "samples")
        self._watch("prepare_request", "arrival")
        self._watch("add", "admission")
        self._watch("remove")
        self._watch("observe", "observation")
        self._watch("propose", "proposal", then=after_propose)
        if isinstance(self.instance, TokenProposer):
            self._watch("guess", "tokens")
        if isinstance(self.instance, TensorProposer):
            self._watch("read", "reading")
            self._watch("draft", "frontier", then=self._read)

    def _recorder(self) -> type[Observer]:
        def observe(_: Observer, observation: Observation) -> None:
            for span in observation.spans:
                if span.round and (limit := self._limits.pop(span.slot, None)):
                    self.drafts[span.request_id, span.round.position, limit] = (span.round.draft, span.round.parents)

        return type("Recorder", (Observer,), {"observe": observe})

    def _add_request(self, engine: Engine, name: str, prompt: Any, params: SamplingParams) -> None:
        own = self.registration.plugin.params_to_check(prompt.get("prompt_token_ids", []))
        Engine.add_request(engine, name, prompt, SamplingParams(**vars(params) | dict(own)))

    def run(
        self, circumstances: str, script: Script, acceptor: str = "greedy", nodes: int | None = NODES, **settings: Any
    ) -> Any:
        """Call `script` with a fresh engine, and return its result."""
        shown = [f"{key}={value!r}" for key, value in self.options.items() if key != "model"]
        self.log.circumstances = ", ".join([circumstances, *shown])
        self.drafts, self.draws, self._limits = {}, [], {}
        method = {"method": self.name, **self.options}
        config = {"method": [method], "num_speculative_tokens": nodes, "acceptance": acceptor, "standby": False}
        has_form = self.registration.plugin.params_to_check([]).get("structured_outputs")  # which needs an end token
        model = tiny_model(VOCABULARY, VOCABULARY - 1) if has_form else tiny_model(VOCABULARY)
        settings |= {"speculative_config": config, "observers": {"check:recorder": {}}, "cache_dir": model.folder}
        with self._start_engine(model, {"check:recorder": self._recorder(), **_ACCEPTORS}, **settings) as engine:
            vars(engine)["add_request"] = partial(self._add_request, weakref.proxy(engine))
            result = script(engine)
            if engine.stats.speculation.proposer_faults and not any(map(self.log.failed, ("exceptions", "drafts"))):
                self.log.fail("drafts", "the engine refused a draft; run it with logging on, for the reason")
        return result
