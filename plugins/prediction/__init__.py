"""The `prediction` proposer, for OpenAI's predicted outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import forerun
from forerun.plugins.prediction.places import Follower, Place, substance
from forerun.plugins.prediction.text import Predicted, bytes_of

_LEAST_CHANCE = 0.05  # of a path; a given length would verify any that was drafted

# The places that agree with a path and their tokens; the path's depth, substance and chance; and `Follower.surest`.
_Node: TypeAlias = tuple[list[tuple[Place, list[int]]], int, int, float, float]


@dataclass
class _Completion:
    """What the proposer keeps for one completion."""

    follower: Follower
    prompt_left: int  # tokens that are still to be passed over


class Prediction(forerun.Proposer):
    """Drafts from the text that a request gives as its `prediction`, and finds its place again after each edit."""

    needs = forerun.Needs(trees=True, max_nodes=24, long_nodes=64)

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self._model = setup.target
        self._completions: dict[int, _Completion] = {}

    @classmethod
    def params_to_check(cls, prompt: Sequence[int]) -> dict[str, object]:
        return {"prediction": list(prompt)}  # the replies share phrases with their prompts

    def prepare_request(self, arrival: forerun.Arrival) -> Predicted | None:
        prediction = arrival.params.prediction
        return Predicted(self._model, prediction) if prediction else None

    def add(self, admission: forerun.Admission) -> None:
        prompt = admission.prompt_length - admission.embedded
        self._completions[admission.slot] = _Completion(Follower(admission.prepared), prompt)

    def remove(self, slot: int) -> None:
        del self._completions[slot]

    def observe(self, observation: forerun.Observation) -> None:
        for span in observation.spans:
            completion, tokens = self._completions[span.slot], span.new_tokens
            for token in tokens[completion.prompt_left :]:
                completion.follower.push(bytes_of(self._model, token))
            completion.prompt_left = max(completion.prompt_left - len(tokens), 0)

    def _children(self, node: _Node) -> Iterator[tuple[int, float, _Node]]:
        places, depth, matched, reach, surest = node
        groups: dict[int, list[tuple[Place, list[int]]]] = {}
        odds: dict[int, float] = {}
        for place, tokens in places:
            if depth < len(tokens):
                groups.setdefault(tokens[depth], []).append((place, tokens))
                odds[tokens[depth]] = odds.get(tokens[depth], 0) + place.odds(matched)
        total = sum(odds.values())
        total += max(total / surest, 1)
        for token, own in odds.items():
            if (path := reach * own / total) >= _LEAST_CHANCE:
                further = matched + substance(bytes_of(self._model, token))
                yield token, own / total, (groups[token], depth + 1, further, path, surest)

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        roots: list[_Node] = []
        for slot, limit in zip(proposal.slots, proposal.limits, strict=True):
            follower = self._completions[slot].follower
            least = _LEAST_CHANCE * max((1, *(place.odds() for place in follower.places)))
            places = [(place, follower.tokens_from(place, limit)) for place in follower.places if place.odds() >= least]
            roots.append((places, 0, 0, 1.0, follower.surest))
        return proposal.grow(roots, self._children)


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("prediction", Prediction, standby=True)
