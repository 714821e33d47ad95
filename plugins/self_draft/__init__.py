"""The `self_draft` proposer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor

import forerun
from forerun.plugins.self_draft.guesses import Guesser

_MOST_NODES = 15
_LEAST_SIZE = 2e7  # layers times the width squared; a smaller model's step is mostly fixed work
# A new engine does not yet know what a draft costs, and finding out with many requests or deep drafts is dear.
_MOST_REQUESTS, _LEAST_REACH = 3, 0.4  # past the first, arithmetic bounds a pass, and fewer bits save little
_SHARPNESS = 4.0  # a lead of one in the logits gives the odds e ** this that the target agrees
_SAMPLED_DOUBT = 0.2  # that it draws the same token, if that was unlikely


@dataclass
class _Chains:
    """The drafts so far, which have one length."""

    tokens: list[list[int]]
    chances: list[list[float]]
    probs: list[Tensor] = field(default_factory=list)  # by depth, if any request samples

    @property
    def depth(self) -> int:
        return len(self.tokens[0])


class SelfDraft(forerun.TensorProposer):
    """Drafts with a 4-bit copy of the target, which reads the target's own KV cache."""

    class Options(BaseModel):
        """The options of the `self_draft` proposer."""

        draft_sample_method: Literal["greedy", "probabilistic"] = Field(
            default="probabilistic", description="Take its most likely token, or sample at the request's temperature."
        )

    capturable = False

    @classmethod
    def volunteers(cls, checkpoint: forerun.CheckpointInfo, setup: forerun.Setup) -> bool:
        return setup.target.num_layers * setup.target.hidden_size**2 >= _LEAST_SIZE and setup.can_round_target

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self._model = setup.round_target()
        self._is_thrifty = setup.num_speculative_tokens is None
        self._guessers: dict[int, Guesser] = {}
        self._sampled: set[int] = set()  # slots
        samples = self.options.draft_sample_method == "probabilistic"
        self.needs = forerun.Needs(target_kv=True, probs=samples, max_nodes=_MOST_NODES)

    def add(self, admission: forerun.Admission) -> None:
        self._guessers[admission.slot] = Guesser()
        if self.needs.probs and not admission.params.greedy:
            self._sampled.add(admission.slot)

    def remove(self, slot: int) -> None:
        del self._guessers[slot]
        self._sampled.discard(slot)

    def observe(self, observation: forerun.Observation) -> None:
        for span in observation.spans:
            self._guessers[span.slot].extend(span.new_tokens)

    def _extend(self, chains: _Chains, frontier: forerun.Frontier, logits: Tensor, sampled: Sequence[bool]) -> None:
        """Add a token to each chain. NumPy is several times as quick as torch on so little."""
        if any(sampled):
            drawn, q = frontier.sample(logits, chains.depth)
            chains.probs.append(q)
        for row, (scores, tokens, chances) in enumerate(
            zip(logits.numpy(), chains.tokens, chains.chances, strict=True)
        ):
            if sampled[row]:
                tokens.append(int(drawn[row]))
                chances.append(1 - _SAMPLED_DOUBT * (1.05 - float(q[row, tokens[-1]])))
            else:
                tokens.append(int(scores.argmax()))
                best, scores[tokens[-1]] = float(scores[tokens[-1]]), -math.inf
                chances.append(1 / (1 + math.exp(_SHARPNESS * (float(scores.max()) - best))))

    def _goes_on(self, chains: _Chains, frontier: forerun.Frontier) -> bool:
        """A special token mostly ends the reply."""
        if not chains.depth:
            return True
        if chains.depth >= frontier.width:
            return False
        has_ended = all(tokens[-1] in self._model.special_tokens for tokens in chains.tokens)
        is_unlikely = sum(map(math.prod, chains.chances)) < _LEAST_REACH * len(chains.chances)
        return not (has_ended or (self._is_thrifty and is_unlikely)) and frontier.promising(
            torch.tensor(chains.chances)
        )

    def draft(self, frontier: forerun.Frontier, state: None) -> forerun.Draft:
        slots, last = frontier.slots.tolist(), frontier.last_tokens.tolist()
        if self._is_thrifty and len(slots) > _MOST_REQUESTS:
            return forerun.Draft.from_lists([[]] * len(slots))
        sampled = [slot in self._sampled for slot in slots]
        chains = _Chains([[] for _ in slots], [[] for _ in slots])
        while self._goes_on(chains, frontier):
            if len(slots) == 1:  # each right guess spares a pass, but several chains would soon differ in length
                guesses = self._guessers[slots[0]].guess(chains.tokens[0])
                logits = frontier.run_next(self._model, last[0], guesses)[None]
            else:
                logits = self._model.run(frontier.place(chains.depth), torch.tensor(last))
            self._extend(chains, frontier, logits, sampled)
            last = [tokens[-1] for tokens in chains.tokens]
        return forerun.Draft(
            torch.tensor(chains.tokens),
            frontier.limits.clamp(max=chains.depth),
            probs=torch.stack(chains.probs, 1) if chains.probs else None,
            confidence=torch.tensor(chains.chances).nan_to_num(0),
        )


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("self_draft", SelfDraft)
