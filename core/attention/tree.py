"""One request's draft, on the host."""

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


NO_DRAFT = Tree()
