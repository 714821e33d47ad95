"""One request's draft, on the host."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Tree:
    """A draft that has been checked. Its rows are the last committed token, then its nodes."""

    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()  # an earlier node, or -1
    confidence: tuple[float, ...] = ()  # the proposer's confidence in each node, if it gave any
    proposers: tuple[str, ...] = ()  # which proposer drafted each node

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """For each row, the nodes that lead to it, its own included."""
        paths: list[tuple[int, ...]] = [()]
        for node, parent in enumerate(self.parents):
            paths.append((*paths[parent + 1], node))
        return paths

    @property
    def depths(self) -> list[int]:
        """The depth of each node, counted from 1."""
        return [len(path) for path in self.paths[1:]]

    @property
    def branches(self) -> bool:
        return self.parents != tuple(range(-1, len(self.parents) - 1))

    def tokens_to(self, row: int) -> list[int]:
        return [self.tokens[node] for node in self.paths[row]]

    def foresees(self, tokens: Iterable[int]) -> int:
        """Count the leading `tokens` that lie on one of its paths."""
        children: dict[tuple[int, int], list[int]] = {}  # siblings may hold the same token
        for node, key in enumerate(zip(self.parents, self.tokens, strict=True)):
            children.setdefault(key, []).append(node)
        count, nodes = 0, [-1]
        for token in tokens:
            if not (nodes := [child for node in nodes for child in children.get((node, token), ())]):
                break
            count += 1
        return count

    def keep(self, nodes: Sequence[int]) -> "Tree":
        """Return the tree of some nodes, each of which comes after its parent."""
        places = {node: place for place, node in enumerate(nodes)}
        return Tree(
            tuple(self.tokens[node] for node in nodes),
            tuple(places.get(self.parents[node], -1) for node in nodes),
            tuple(self.confidence[node] for node in nodes) if self.confidence else (),
            tuple(self.proposers[node] for node in nodes) if self.proposers else (),
        )


NO_DRAFT = Tree()
