"""Running counts of tokens, of speculation, and of the faults of plugins."""

from collections import Counter
from dataclasses import dataclass

from forerun.core.api.outputs import ProposerCounts, SpeculationStats
from forerun.core.errors import describe, logger


@dataclass
class TokenCounters:
    """An engine's totals of tokens, as `EngineStats` describes them."""

    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0


class SpecDecodeCounters:
    """Counts passes, drafted tokens and accepted tokens, for one request or for a whole engine."""

    def __init__(self) -> None:
        self.passes = self.drafts = self.emitted = self.proposer_faults = 0
        self._drafted: Counter[int] = Counter()
        self._accepted: Counter[int] = Counter()
        self._accepted_by: Counter[str] = Counter()
        self._by_proposer: dict[str, ProposerCounts] = {}

    def add_pass(self, draft_depths: list[int], accepted_from: list[str], emitted: int) -> None:
        self.passes += 1
        self.emitted += emitted
        if draft_depths:
            self.drafts += 1
            self._drafted.update(draft_depths)
            self._accepted.update(range(1, len(accepted_from) + 1))
            self._accepted_by.update(accepted_from)

    def add_draft(self, proposer: str, accepted: int, rejected: int) -> None:
        before = self._by_proposer.get(proposer, ProposerCounts())
        self._by_proposer[proposer] = ProposerCounts(before.accepted + accepted, before.rejected + rejected)

    def snapshot(self, lossless: bool) -> SpeculationStats:
        depths = range(1, len(self._drafted) + 1)
        return SpeculationStats(
            target_passes=self.passes,
            drafts=self.drafts,
            emitted=self.emitted,
            drafted=self._drafted.total(),
            accepted=self._accepted.total(),
            drafted_per_position=[self._drafted[depth] for depth in depths],
            accepted_per_position=[self._accepted[depth] for depth in depths],
            accepted_by=dict(self._accepted_by),
            proposer_faults=self.proposer_faults,
            lossless=lossless,
            by_proposer=self._by_proposer.copy(),
        )


class Faults:
    """Counts one kind of plugin's faults. It warns once for each kind of fault, as one may recur at every step."""

    def __init__(self) -> None:
        self.count = 0
        self._warned: set[tuple[str, type]] = set()

    def report(self, what: str, error: Exception) -> None:
        self.count += 1
        if (what, type(error)) not in self._warned:
            self._warned.add((what, type(error)))
            logger.warning("%s: %s", what, describe(error))
            logger.debug("its traceback:", exc_info=error)
