"""The `self_draft` proposer."""

from typing import Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor

import forerun
from forerun.plugins.self_draft.guesses import Guesser

_MOST_NODES, _MOST_GUESSES = 15, 7
_LEAST_SIZE = 8e6  # layers times the width squared; a smaller model's step is mostly fixed work
_SHARPNESS = 4.0  # a lead of one in the logits gives the odds e ** this that the target agrees
_SAMPLED_DOUBT = 0.2  # that it draws the same token, if that was unlikely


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

    def draft(self, frontier: forerun.Frontier, state: None) -> forerun.Draft:
        slots = frontier.slots.tolist()
        sampled = torch.tensor([slot in self._sampled for slot in slots]) if self._sampled.intersection(slots) else None
        tokens, chances, probs = [frontier.last_tokens], list[Tensor](), list[Tensor]()
        while (depth := len(chances)) < frontier.width and (not depth or frontier.promising(torch.stack(chances, 1))):
            # Each right guess spares a pass. Several requests' chains would soon differ in length, so they go without.
            guesses, ids = [], tokens[-1]
            if len(slots) == 1:
                most = min(frontier.width - depth - 1, _MOST_GUESSES)
                guesses = self._guessers[slots[0]].guess([int(one) for one in tokens[1:]], most)
                ids = torch.tensor([int(ids), *guesses])
            rows = self._model.run(frontier.place(depth, 1 + len(guesses)), ids)
            for logits, guess in zip(rows.split(len(slots)), [*guesses, None], strict=True):
                best = logits.topk(2)
                drawn, chance = best.indices[:, 0], (_SHARPNESS * (best.values[:, 0] - best.values[:, 1])).sigmoid()
                if sampled is not None:
                    drawn, q = frontier.sample(logits, len(chances))
                    chance = torch.where(
                        sampled, 1 - _SAMPLED_DOUBT * (1.05 - q.gather(1, drawn[:, None])[:, 0]), chance
                    )
                    probs.append(q)
                tokens.append(drawn)
                chances.append(chance.nan_to_num(0))
                if guess is None or int(drawn) != guess:
                    break
        return forerun.Draft(
            torch.stack(tokens[1:], 1),
            frontier.limits.clamp(max=len(chances)),
            probs=torch.stack(probs, 1) if probs else None,
            confidence=torch.stack(chances, 1),
        )


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("self_draft", SelfDraft)
