"""Shows proposers some of the model's own text. It is written bit by bit, and kept on disk until there is enough."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from forerun.core.api.proposer import Proposer, Sample
from forerun.core.errors import describe, logger


class WarmUpState(NamedTuple):
    """How much of its own text a model has."""

    tokens: int
    finished: bool  # no more will ever be written

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens, {'finished' if self.finished else 'unfinished'}"


def teach(learners: Mapping[str, Proposer], samples: Sequence[Sample]) -> list[str]:
    """Show each proposer the samples, if there are any. Return the names of those that failed."""
    failed = []
    for name, proposer in learners.items() if samples else ():
        try:
            proposer.warm_up(tuple(samples))
        except Exception as error:
            logger.warning("%s failed in warm_up(), and goes on without it: %s", name, describe(error))
            failed.append(name)
    return failed
