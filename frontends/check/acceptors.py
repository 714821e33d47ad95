"""The checks of an acceptor. It verifies each kind of draft, and the output is compared with transformers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.outputs import RequestOutput
from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import Draft, Needs, Proposal, Proposer
from forerun.frontends.check.fairness import find_bias
from forerun.frontends.check.harness import Harness, Requests, run_all
from forerun.frontends.check.tiny_model import FEW_TOKENS, NODES, VOCABULARY, tiny_model

_CHAIN, _SAMPLED, _TREE = "chains", "sampled chains", "trees"
_TEMPERATURE = 0.8
_TOP_K = 5  # of every third request
_DRAFT_LENGTHS = (0, 1, 2, *[NODES] * 4)  # used in turn, so that padding and empty drafts are met too


def _drafter(kind: str, size: int) -> type[Proposer]:
    logits = tiny_model(size).logits([[token] for token in range(size)])[:, 0]
    skewed = 1.5 * logits - 2.4 * torch.arange(size) / size
    ranked = logits.argsort(1, descending=True).tolist()

    def children(token: int) -> list[tuple[int, float, int]]:
        return [(child, chance, child) for child, chance in zip(ranked[token], (0.6, 0.4), strict=False)]

    class Drafter(Proposer):
        """A proposer that knows what tends to follow each token, so it is often right, and favours likely tokens."""

        needs = Needs(trees=kind == _TREE, probs=kind == _SAMPLED)

        def propose(self, proposal: Proposal) -> Draft:
            lengths = [_DRAFT_LENGTHS[position % len(_DRAFT_LENGTHS)] for position in proposal.positions]
            limits = list(map(min, proposal.limits, lengths))
            if kind != _SAMPLED:
                return proposal.grow(proposal.last_tokens, children, limits)
            draws: list[tuple[Tensor, Tensor]] = []
            for depth in range(NODES):
                draws.append(proposal.sample(skewed[draws[-1][0] if draws else list(proposal.last_tokens)], depth))
            tokens, probs = (torch.stack(column, 1) for column in zip(*draws, strict=True))
            return Draft(tokens, torch.tensor(limits), probs=probs)

    return Drafter


def _requests(count: int, tokens: int, temperatures: tuple[float, ...], **more: Any) -> Requests:
    requests = {}
    for seed in range(count):
        temperature = temperatures[seed % len(temperatures)]
        top_k = _TOP_K if seed % 3 == 0 else 0
        params = SamplingParams(temperature=temperature, seed=seed, max_tokens=tokens, top_k=top_k, **more)
        requests[str(seed)] = ({"prompt_token_ids": [seed % FEW_TOKENS]}, params)
    return requests


class AcceptorHarness(Harness):
    """Runs an acceptor on each kind of draft, and checks what it emits."""

    def _watch_methods(self) -> None:
        self._watch("accept", "verification")

    def _run(self, kind: str, size: int, requests: Requests) -> dict[str, RequestOutput]:
        """Run the requests in a fresh engine with `size` tokens. Return no results if any request failed."""
        self.log.circumstances = f"with {kind}" + "".join(f", {key}={value!r}" for key, value in self.options.items())
        config = {"method": "check:drafter", "acceptance": self.name, "num_speculative_tokens": NODES, **self.options}
        helpers = {"check:drafter": _drafter(kind, size)}
        with self._start_engine(tiny_model(size), helpers, speculative_config=config) as engine:
            results = run_all(engine, requests)
        errors = [result.error for result in results.values() if result.error]
        if errors and not self.log.failed("exceptions"):
            self.log.fail("verdicts", errors[0])
        return {} if errors else results

    def _check_picks(self, kind: str) -> None:
        requests = partial(_requests, count=24, tokens=30, temperatures=(0, _TEMPERATURE, 0, 1.5))
        found = self._run(kind, VOCABULARY, requests())
        follows = self.instance.follows_picks or (self.instance.follows_unsampled and kind != _SAMPLED)
        if not (found and (self.instance.lossless or follows)):
            return
        self.log.ran("picks")
        for name, plain in self._run(kind, VOCABULARY, requests(speculation=False)).items():
            said, own = found[name].outputs[0].token_ids, plain.outputs[0].token_ids
            greedy = int(name) % 2 == 0
            if said != own and (greedy or follows):
                at = next(at for at, pair in enumerate(zip(said, own, strict=True)) if pair[0] != pair[1])
                problem = f"token {at} of a reply was {said[at]}, where plain decoding has {own[at]}"
                if greedy:
                    self.log.fail("picks", f"at temperature 0, which `verification.greedy` marks, {problem}")
                else:
                    self.log.fail("picks", f"though it declares that it follows the picks, {problem}")

    def _check_bias(self, kind: str) -> None:
        if not (results := self._run(kind, FEW_TOKENS, _requests(count=192, tokens=100, temperatures=(_TEMPERATURE,)))):
            return
        self.log.ran("bias")
        texts = [[*(result.prompt_token_ids or ()), *result.outputs[0].token_ids] for result in results.values()]
        tokens = torch.tensor(texts)
        logits = tiny_model(FEW_TOKENS).logits(texts)[:, :-1] / _TEMPERATURE
        cut = torch.tensor([int(name) % 3 == 0 for name in results])[:, None, None]
        probs = logits.masked_fill(cut & (logits < logits.topk(_TOP_K).values[..., -1:]), -torch.inf).softmax(2)
        if found := find_bias(probs.flatten(0, 1), tokens[:, 1:].flatten(), tokens[:, :-1].flatten()):
            self.log.fail("bias", f"it declares `lossless`, but {found}. Mend its rule, or set `lossless = False`")

    def check(self) -> None:
        for kind in (_CHAIN, _SAMPLED, _TREE):
            if kind != _TREE or self.instance.trees:
                self._check_picks(kind)
                if self.instance.lossless and not (self.log.failed("bias") or self.log.failed("picks")):
                    self._check_bias(kind)
        self.log.ran("verdicts")
        why_skip = "it failed other checks first" if self.instance.lossless else "it is not `lossless`"
        self.log.skip(why_skip, "picks", "bias")
