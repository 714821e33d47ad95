"""The `forced` proposer."""

from collections.abc import Sequence
from functools import partial

import forerun

# The chance of the token that holds only dictated text, beside a few others that go on into free text, or many.
_AMONG_FEW, _AMONG_MANY, _FEW = 0.7, 0.3, 8
_Node = tuple[int, tuple[int, ...]]  # a request's number in the proposal, and a drafted path


def _children(proposal: forerun.Proposal, node: _Node) -> list[tuple[int, float, _Node]]:
    row, path = node
    tokens = proposal.forced(row, path)
    chance = 1.0 if len(tokens) == 1 else _AMONG_FEW if len(tokens) <= _FEW else _AMONG_MANY
    return [(token, chance, (row, (*path, token))) for token in tokens[:1]]


class Forced(forerun.Proposer):
    """Drafts the text that a request's structured output dictates, such as the keys of a JSON object."""

    needs = forerun.Needs(max_nodes=24, long_nodes=64)

    @classmethod
    def params_to_check(cls, prompt: Sequence[int]) -> dict[str, object]:
        return {"structured_outputs": {"regex": "([a-z]{1,2}: dictated, )+"}}

    def prepare_request(self, arrival: forerun.Arrival) -> object:
        return arrival.params.structured_outputs

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        roots: list[_Node] = [(row, ()) for row in range(len(proposal.slots))]
        return proposal.grow(roots, partial(_children, proposal))


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("forced", Forced, standby=True)
