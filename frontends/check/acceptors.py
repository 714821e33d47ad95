"""The checks of an acceptor. Each kind of draft is put to it, and what comes out is compared with transformers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.acceptor import Acceptor
from forerun.core.api.outputs import RequestOutput
from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import Draft, Needs, Proposal, Proposer
from forerun.core.engine.engine import engine_on
from forerun.core.registry.registry import Registration
from forerun.frontends.check.fairness import unfairness
from forerun.frontends.check.findings import Notes
from forerun.frontends.check.proposer_runs import Requests, run_all
from forerun.frontends.check.stage import FEW_TOKENS, NODES, VOCABULARY, settings_for, stage
from forerun.frontends.check.watching import Cast, watch, watched_class

_CHAIN, _SAMPLED, _TREE = "chains", "sampled chains", "trees"
_TEMPERATURE, _REQUESTS, _TOKENS = 0.8, 192, 100
_TOP_K = 5  # of every third request


def _drafter(kind: str, size: int) -> type[Proposer]:
    """It knows what tends to follow each token, so its drafts are often right, and lean towards the likely."""
    logits = stage(size).logits([[token] for token in range(size)])[:, 0]
    skewed, ranked = 1.5 * logits - 2.4 * torch.arange(size) / size, logits.argsort(1, descending=True).tolist()

    def children(token: int) -> list[tuple[int, float, int]]:
        return [(child, chance, child) for child, chance in zip(ranked[token], (0.6, 0.4), strict=False)]

    class Drafter(Proposer):
        needs = Needs(trees=kind == _TREE, probs=kind == _SAMPLED)

        def propose(self, proposal: Proposal) -> Draft:
            # Of every length, so that padding and empty drafts are met too.
            limits = [
                min(limit, (0, 1, 2, *[NODES] * 4)[at % 7])
                for limit, at in zip(proposal.limits, proposal.positions, strict=True)
            ]
            if kind != _SAMPLED:
                return proposal.grow(proposal.last_tokens, children, limits)
            draws: list[tuple[Tensor, Tensor]] = []
            for depth in range(NODES):
                draws.append(proposal.sample(skewed[draws[-1][0] if draws else list(proposal.last_tokens)], depth))
            tokens, probs = (torch.stack(column, 1) for column in zip(*draws, strict=True))
            return Draft(tokens, torch.tensor(limits), probs=probs)

    return Drafter


def _requests(count: int, tokens: int, temperatures: tuple[float, ...], **more: Any) -> Requests:
    return {
        str(seed): (
            {"prompt_token_ids": [seed % FEW_TOKENS]},
            SamplingParams(
                temperature=temperatures[seed % len(temperatures)],
                seed=seed,
                max_tokens=tokens,
                top_k=_TOP_K * (seed % 3 == 0),
                **more,
            ),
        )
        for seed in range(count)
    }


@dataclass
class AcceptorRuns:
    registration: Registration
    options: Mapping[str, Any]
    notes: Notes
    plugins: Iterable[object]
    acceptor: Any = None  # the last that was started

    def _watch(self, acceptor: Acceptor) -> None:
        self.acceptor = acceptor
        watch(acceptor, "accept", "verification", self.notes)

    def _run(self, kind: str, size: int, requests: Requests) -> dict[str, RequestOutput] | None:
        """None if any failed."""
        self.notes.circumstances = f"with {kind}" + "".join(f", {key}={value!r}" for key, value in self.options.items())
        cast = Cast(
            acceptor=watched_class(self.registration.plugin, self.notes, self._watch), drafter=_drafter(kind, size)
        )
        config = {"method": "check:drafter", "acceptance": "check:acceptor", "num_speculative_tokens": NODES}
        place = stage(size)
        settings = settings_for(str(place.folder), speculative_config=config | dict(self.options))
        with engine_on(place.target, settings, [*self.plugins, cast]) as engine:
            results = run_all(engine, requests)
        errors = [result.error for result in results.values() if result.error]
        if errors and not self.notes.failed("exceptions"):
            self.notes.fail("verdicts", errors[0].partition(" failed (")[2][:-1] or errors[0])
        return None if errors else results

    def _check_picks(self, kind: str) -> None:
        mixed = (0, _TEMPERATURE, 0, 1.5)
        found = self._run(kind, VOCABULARY, _requests(24, 30, mixed))
        acceptor = self.acceptor
        follows = acceptor.follows_picks or (acceptor.follows_unsampled and kind != _SAMPLED)
        if not (found and (acceptor.lossless or follows)):
            return
        self.notes.ran("picks")
        plain = self._run(kind, VOCABULARY, _requests(24, 30, mixed, speculation=False)) or {}
        for name, result in plain.items():
            said, own, greedy = found[name].outputs[0].token_ids, result.outputs[0].token_ids, int(name) % 2 == 0
            if said != own and (greedy or follows):
                at = next(at for at, pair in enumerate(zip(said, own, strict=True)) if pair[0] != pair[1])
                why = (
                    "at temperature 0, which `verification.greedy` marks"
                    if greedy
                    else "though it declares that it follows the picks"
                )
                self.notes.fail(
                    "picks", f"{why}, token {at} of a reply was {said[at]}, where plain decoding has {own[at]}"
                )

    def _check_bias(self, kind: str) -> None:
        if not (results := self._run(kind, FEW_TOKENS, _requests(_REQUESTS, _TOKENS, (_TEMPERATURE,)))):
            return
        self.notes.ran("bias")
        texts = [[*(result.prompt_token_ids or ()), *result.outputs[0].token_ids] for result in results.values()]
        logits, tokens = stage(FEW_TOKENS).logits(texts)[:, :-1] / _TEMPERATURE, torch.tensor(texts)
        cut = torch.tensor([int(name) % 3 == 0 for name in results])[:, None, None]
        probs = logits.masked_fill(cut & (logits < logits.topk(_TOP_K).values[..., -1:]), -torch.inf).softmax(2)
        if found := unfairness(probs.flatten(0, 1), tokens[:, 1:].flatten(), tokens[:, :-1].flatten()):
            self.notes.fail("bias", f"it declares `lossless`, but {found}. Mend its rule, or set `lossless = False`")

    def check(self) -> None:
        for kind in (_CHAIN, _SAMPLED, _TREE):
            if kind != _TREE or self.acceptor.trees:
                self._check_picks(kind)
                if self.acceptor.lossless and not (self.notes.failed("bias") or self.notes.failed("picks")):
                    self._check_bias(kind)
        self.notes.ran("verdicts")
        self.notes.skip(
            "it failed other checks first" if self.acceptor.lossless else "it is not `lossless`", "picks", "bias"
        )
