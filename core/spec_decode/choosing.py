"""Chooses which nodes of a step's merged drafts are verified."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from forerun.core.scheduler.scheduler import Chunk
from forerun.core.spec_decode.budget import NEARLY_CERTAIN, Budget
from forerun.core.spec_decode.merging import Candidates

Ranking: TypeAlias = dict[int, list[int]]  # by chunk: some of its merged nodes, likeliest first


@dataclass(frozen=True)
class MergedDrafts:
    """The candidates of one step's requests."""

    chunks: Sequence[Chunk]
    candidates: Mapping[int, Candidates]  # by chunk
    usual: int  # the most nodes in a draft, unless it is a nearly certain chain
    chains: bool  # no draft may branch

    def whole(self) -> Ranking:
        """Return as many nodes of each request as its limit allows."""
        return {
            index: (one.best_path() if self.chains else one.ranked())[: min(self.chunks[index].draft_limit, self.usual)]
            for index, one in self.candidates.items()
        }

    def worth_their_rows(self, budget: Budget, drafting_seconds: float) -> tuple[Ranking, float]:
        """Return the nodes of the whole batch that give the most tokens per second, and the seconds that they save."""
        whole = self.whole()
        chosen = {index: nodes if self.chunks[index].whole else [] for index, nodes in whole.items()}
        rows = sum(chunk.count for chunk in self.chunks) + sum(map(len, chosen.values()))
        options = [self._likeliest_first(ranking) for ranking in (whole, self._long_chains()) if ranking]
        if options[1:]:
            options.sort(key=lambda option: -budget.best_speed(option[0], rows, drafting_seconds))
        reaches, nodes = options[0]
        count, saved = budget.cut(reaches, rows, drafting_seconds)
        for index, node in nodes[:count]:
            chosen[index].append(node)
        return chosen, saved

    def _likeliest_first(self, ranking: Ranking) -> tuple[list[float], list[tuple[int, int]]]:
        """Return the chances of all the optional nodes, and each one's chunk and number."""
        entries = [
            (self.candidates[index].nodes[node].reach, index, node)
            for index, nodes in ranking.items()
            if not self.chunks[index].whole
            for node in nodes
        ]
        entries.sort(key=lambda entry: -entry[0])
        return [entry[0] for entry in entries], [entry[1:] for entry in entries]

    def _long_chains(self) -> Ranking:
        """If any request's best path is nearly certain beyond the usual size, return every request's.

        The masks of trees have only that size, so no draft branches in a step with a long one.
        """
        usual = self.usual
        if all(len(one.nodes) <= usual for one in self.candidates.values()):
            return {}
        if not self.chains and any(chunk.whole for chunk in self.chunks):
            return {}
        chains = {}
        for index, one in self.candidates.items():
            path = one.best_path()[: self.chunks[index].draft_limit]
            chains[index] = path[:usual] + [node for node in path[usual:] if one.nodes[node].reach >= NEARLY_CERTAIN]
        return chains if max(map(len, chains.values())) > usual else {}
