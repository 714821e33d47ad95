"""The `recycle` proposer, after Token Recycling (Luo et al., arXiv 2408.08696)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pydantic import BaseModel, Field

import forerun
from forerun.plugins.recycle import english
from forerun.plugins.recycle.table import NEW, ORDERS, Context, Table, by_chance

_OWN_ENTRIES, _COMMON_ENTRIES = 16_384, 200_000
_LIKELIEST = _CHILDREN = 4
# An entry votes with a weight by its order, times the root of its count, against 1 for anything else coming next.
_OWN_WEIGHTS, _COMMON_WEIGHTS = (0.7, 1.2, 2.0), (0.3, 0.5, 2.0)
_NEW_WEIGHT, _ENOUGH_WEIGHT = 0.06, 3.0  # the entries for new tokens vote only where the others have too little
_SIBLING_WEIGHT = 0.2  # and the root of the sibling's own chance
_Votes: TypeAlias = Sequence[tuple[float, forerun.Likeliest]]
_Node: TypeAlias = tuple[Table, Context, _Votes]  # the request's own table, the last tokens up to it, and other votes


@dataclass
class _Request:
    """What the proposer keeps for one request."""

    table: Table
    recent: list[int]  # enough of its last tokens to place a round's rows
    siblings: _Votes = ()  # for its next token


def _sibling_votes(done: forerun.Round, rows: Sequence[forerun.Likeliest]) -> _Votes:
    """What would have followed the drafts that the newest token replaced often follows that token too."""
    tip = done.path[-1] if done.path else -1
    chances = dict(rows[tip + 1])
    nodes = zip(done.draft, done.parents, rows[1:], strict=True)
    return [(_SIBLING_WEIGHT + chances.get(token, 0) ** 0.5, row) for token, parent, row in nodes if parent == tip]


class Recycle(forerun.Proposer):
    """Keeps the target's likeliest tokens from every verified row, and drafts a tree by walking them."""

    class Options(BaseModel):
        """The options of the `recycle` proposer."""

        draft_sample_method: Literal["greedy"] = Field(default="greedy", description="Its drafts are never sampled.")

    needs = forerun.Needs(trees=True, likeliest=_LIKELIEST, warm_up=True, warm_up_in_parts=True, continues=True)
    learns = True

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self._common = Table(_COMMON_ENTRIES, english.entries(setup.target.encode))
        self._shares = setup.share_history
        self._requests: dict[int, _Request] = {}

    def warm_up(self, samples: Sequence[forerun.Sample]) -> None:
        for sample in samples:
            for end, likeliest in enumerate(sample.likeliest, sample.prompt_length):
                self._common.learn(sample.tokens[max(end - ORDERS[-1], 0) : end], likeliest[:_LIKELIEST])

    def add(self, admission: forerun.Admission) -> None:
        self._requests[admission.slot] = _Request(Table(_OWN_ENTRIES), [])

    def remove(self, slot: int) -> None:
        del self._requests[slot]

    def observe(self, observation: forerun.Observation) -> None:
        for span in observation.spans:
            request = self._requests[span.slot]
            tokens = request.recent + span.new_tokens
            request.recent, request.siblings = tokens[-ORDERS[-1] :], ()
            if (done := span.round) is None or done.likeliest is None:
                continue
            request.siblings = _sibling_votes(done, done.likeliest)
            # A row's context is the committed text, and then the path to its node, rejected or not.
            contexts = [tuple(tokens[: done.position - span.start - len(span.tokens)][-ORDERS[-1] :])]
            for token, parent in zip(done.draft, done.parents, strict=True):
                contexts.append((*contexts[parent + 1], token)[-ORDERS[-1] :])
            for context, likeliest in zip(contexts, done.likeliest, strict=True):
                request.table.learn(context, likeliest)
                if self._shares:
                    self._common.learn(context, likeliest)

    def _children(self, node: _Node) -> list[tuple[int, float, _Node]]:
        own, context, others = node
        voters = [*others]
        for table, weights in ((own, _OWN_WEIGHTS), (self._common, _COMMON_WEIGHTS)):
            for order, weight in zip(ORDERS[: len(context)], weights, strict=False):
                if (entry := table.get(context[-order:])) is None:
                    break
                voters.append((weight * entry[0] ** 0.5, entry[1]))
        if sum(weight for weight, _ in voters) < _ENOUGH_WEIGHT:
            entries = filter(None, (own.get(NEW), self._common.get(NEW)))
            voters += [(_NEW_WEIGHT * count**0.5, mean[:_CHILDREN]) for count, mean in entries]
        total = 1.0
        votes: dict[int, float] = {}
        for weight, chances in voters:
            total += weight
            for token, chance in chances:
                votes[token] = votes.get(token, 0) + weight * chance
        best = sorted(votes.items(), key=by_chance, reverse=True)[:_CHILDREN]
        before = context[1 - ORDERS[-1] :]
        return [(token, vote / total, (own, (*before, token), ())) for token, vote in best]

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        requests = [self._requests[slot] for slot in proposal.slots]
        roots = [
            (one.table, (*one.recent, *proposal.drafted)[-ORDERS[-1] :], () if proposal.drafted else one.siblings)
            for one in requests
        ]
        return proposal.grow(roots, self._children)


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("recycle", Recycle, default=True)
