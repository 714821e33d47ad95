"""Merges several proposers' drafts into one tree, and learns how far to believe each.

A proposer's confidence in a node becomes odds, through a bias and a slope that are fitted online. The odds that
proposers give one token add up, and compete with its siblings' and with the odds, 1, that all of them are wrong.
"""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from forerun.core.attention.tree import Tree

_DEPTHS = 3  # with a bias of their own; deeper nodes share the last
_SLOPE = _DEPTHS
_FIRST_WEIGHTS, _FIRST_EVIDENCE = (*[0.0] * _DEPTHS, 1.0), (*[0.0] * _DEPTHS, 8.0)
_LEAST_DOUBT, _MEMORY = 0.7, 0.995  # a weight moves by its gradient over the squares of earlier ones, which fade
_MOST_WEIGHT = 4.0  # so that a proposer which has long been wrong, or right, can soon be believed otherwise
_OWN_RATE, _OWN_MEMORY = 0.08, 0.98  # of the bias that each completion has for each proposer


@dataclass(slots=True)
class Vote:
    """One proposer's support for a node."""

    proposer: int
    index: int  # of the node in that proposer's draft
    score: float  # its log odds, before calibration
    odds: float


@dataclass(slots=True, eq=False)
class Node:
    """A token in the merged tree."""

    token: int
    parent: int  # in `Candidates.nodes`, or -1
    depth: int  # from 0
    votes: list[Vote] = field(default_factory=list)
    children: dict[int, int] = field(default_factory=dict)  # by token
    odds: float = 0.0
    chance: float = 1.0  # that it is accepted, given that its parent is
    reach: float = 1.0  # that it is accepted

    def share(self, cheaper: Container[int], peers: Container[int]) -> float:
        """The credit for this node that goes to each of `peers` that had it, unless one of the `cheaper` did."""
        sharers = 0
        for vote in self.votes:
            if vote.proposer in cheaper:
                return 0.0
            sharers += vote.proposer in peers
        return 1 / sharers


def _scores(tree: Tree) -> list[float]:
    """Each node's log odds against all of its siblings being wrong. Without confidence, first children count most."""
    if not tree.confidence:
        return [-1.5 * tree.parents[:node].count(parent) for node, parent in enumerate(tree.parents)]
    doubt = [1.0] * (len(tree) + 1)
    for parent, confidence in zip(tree.parents, tree.confidence, strict=True):
        doubt[parent] -= min(max(confidence, 0), 1)
    pairs = zip(tree.parents, tree.confidence, strict=True)
    return [math.log(min(max(confidence, 1e-3), 1) / max(doubt[parent], 5e-3)) for parent, confidence in pairs]


def own_reaches(tree: Tree) -> list[float]:
    """The chance of each node's whole path by its proposer's own confidence, or by even odds."""
    reaches: list[float] = []
    for parent, chance in zip(tree.parents, tree.confidence or (0.5,) * len(tree), strict=True):
        reaches.append(min(max(chance, 0), 1) * (reaches[parent] if parent >= 0 else 1))
    return reaches


class Calibration:
    """The weights that turn each proposer's scores into odds: a bias for each depth, and then a slope."""

    def __init__(self, proposers: int) -> None:
        self.weights = [list(_FIRST_WEIGHTS) for _ in range(proposers)]
        self._evidence = [list(_FIRST_EVIDENCE) for _ in range(proposers)]

    def forget(self, proposer: int) -> None:
        self.weights[proposer], self._evidence[proposer] = list(_FIRST_WEIGHTS), list(_FIRST_EVIDENCE)

    def nudge(self, proposer: int, weight: int, gradient: float) -> None:
        known = self._evidence[proposer][weight] = self._evidence[proposer][weight] * _MEMORY + gradient**2
        moved = self.weights[proposer][weight] + gradient / (known + _LEAST_DOUBT)
        self.weights[proposer][weight] = min(max(moved, 0 if weight == _SLOPE else -_MOST_WEIGHT), _MOST_WEIGHT)


class Candidates:
    """The merged tree of one completion's drafts. The tokens that it commits grade the nodes, verified or not."""

    def __init__(self, calibration: Calibration) -> None:
        self.nodes: list[Node] = []
        self._calibration = calibration
        self._own = [0.0] * len(calibration.weights)  # this completion's bias for each proposer
        self._next: dict[int, int] = {}  # the nodes that the next committed token grades

    def _odds(self, proposer: int, depth: int, score: float) -> float:
        weights = self._calibration.weights[proposer]
        exponent = weights[min(depth, _DEPTHS - 1)] + weights[_SLOPE] * score + self._own[proposer]
        return math.exp(min(max(exponent, -12), 6))

    def chain_reach(self, proposer: int, confidence: Sequence[float]) -> float:
        """The chance that all of one proposer's chain is accepted."""
        chain = Tree((0,) * len(confidence), tuple(range(-1, len(confidence) - 1)), tuple(confidence))
        return math.prod(1 / (1 + 1 / self._odds(proposer, *pair)) for pair in enumerate(_scores(chain)))

    def merge(self, offers: Iterable[tuple[int, Tree]]) -> None:
        """Replace the nodes by those of each proposer's draft."""
        nodes: list[Node] = []
        roots: dict[int, int] = {}  # by token
        self.nodes, self._next = nodes, roots
        for proposer, tree in offers:
            places: list[int] = []
            for index, (token, parent, score) in enumerate(zip(tree.tokens, tree.parents, _scores(tree), strict=True)):
                above = places[parent] if parent >= 0 else -1
                siblings, depth = (nodes[above].children, nodes[above].depth + 1) if above >= 0 else (roots, 0)
                places.append(siblings.setdefault(token, len(nodes)))
                if places[-1] == len(nodes):
                    nodes.append(Node(token, above, depth))
                node = nodes[places[-1]]
                odds = self._odds(proposer, depth, score)
                node.votes.append(Vote(proposer, index, score, odds))
                node.odds += odds
        totals = [1.0] * (len(nodes) + 1)
        for node in nodes:
            totals[node.parent] += node.odds
        for node in nodes:
            node.chance = node.odds / totals[node.parent]
            node.reach = node.chance * (nodes[node.parent].reach if node.parent >= 0 else 1)

    def ranked(self) -> list[int]:
        """The nodes, likeliest first. Each comes after its parent, so any number of the first make a tree."""
        return sorted(range(len(self.nodes)), key=lambda index: -self.nodes[index].reach)

    def best_path(self) -> list[int]:
        path = []
        children = self._next
        while children:
            path.append(max(children.values(), key=lambda index: self.nodes[index].reach))
            children = self.nodes[path[-1]].children
        return path

    def tree(self, chosen: Sequence[int], names: Sequence[str]) -> Tree:
        nodes = [self.nodes[index] for index in chosen]
        places = {index: place for place, index in enumerate(chosen)}
        return Tree(
            tuple(node.token for node in nodes),
            tuple(places.get(node.parent, -1) for node in nodes),
            proposers=tuple(names[max(node.votes, key=lambda vote: vote.odds).proposer] for node in nodes),
        )

    def backed(self, chosen: Sequence[int], proposer: int) -> int:
        """Count the chosen nodes that a proposer has drafted."""
        return len({index for index in chosen for vote in self.nodes[index].votes if vote.proposer == proposer})

    def first_tokens(self, proposer: int) -> dict[int, float]:
        """Return the tokens that a proposer offers as the next one, with their chances."""
        nodes = (self.nodes[index] for index in self._next.values())
        return {node.token: node.chance for node in nodes if any(vote.proposer == proposer for vote in node.votes)}

    def grade(self, tokens: Iterable[int]) -> None:
        """Learn from committed tokens, for as long as they stay inside the tree."""
        for token in tokens:
            gradients: dict[tuple[int, int], float] = {}
            for index in self._next.values():
                node = self.nodes[index]
                for vote in node.votes:
                    error = ((node.token == token) - node.chance) * vote.odds / node.odds
                    for weight, amount in ((min(node.depth, _DEPTHS - 1), 1), (_SLOPE, vote.score)):
                        gradients[vote.proposer, weight] = gradients.get((vote.proposer, weight), 0) + error * amount
            for (proposer, weight), gradient in gradients.items():
                self._calibration.nudge(proposer, weight, gradient)
                if weight != _SLOPE:
                    self._own[proposer] = self._own[proposer] * _OWN_MEMORY + _OWN_RATE * gradient
            self._next = self.nodes[self._next[token]].children if token in self._next else {}

    @property
    def ungraded(self) -> bool:
        return bool(self._next)

    def forget(self) -> None:
        self._next = {}
