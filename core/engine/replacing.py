"""Gives a running engine's proposer another head."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch.nn import Module

from forerun.core.api.plugin import Setup
from forerun.core.api.proposer import Needs, Proposer
from forerun.core.attention.kv_cache import BlockTable
from forerun.core.config.spelling import fold
from forerun.core.errors import ConfigError, ModelError, unknown
from forerun.core.registry.plugin_set import LoadedProposer, build_plugin, close_plugin
from forerun.core.registry.registry import Choice
from forerun.core.scheduler.request import Completion
from forerun.core.spec_decode.proposer_runner import ProposerRunner
from forerun.core.spec_decode.speculator import Speculator

_MEANINGS = {
    "taps": "tapped layers",
    "kv_layers": "attention layers",
    "max_context": "context",
    "max_nodes": "draft size",
    "lookahead": "draft size",
}
_LIMITS = ("max_context", "max_nodes")  # a head that could go further is used as far as the first one was


def _require_fit(name: str, new: Any, old: Needs) -> None:
    """Refuse a head whose needs differ from the first one's, for which the engine's memory and graphs were made."""
    if not isinstance(new, Needs):
        raise ConfigError(f"head {name!r}: `needs` must be a forerun.Needs, not {new!r:.80}")
    for field in (field.name for field in dataclasses.fields(Needs)):
        wanted, built = getattr(new, field), getattr(old, field)
        if wanted != built and not (field in _LIMITS and (wanted or math.inf) > (built or math.inf)):
            raise ModelError(
                f"head {name!r} differs from the running one in its {_MEANINGS.get(field, field)} ({wanted}, not "
                f"{built}); train it with the same options, or start a new engine with it"
            )


@dataclasses.dataclass(frozen=True)
class _Seat:
    """What stays when a proposer's head is replaced. Only the runner and `cleanup` hold the proposer itself."""

    choice: Choice  # without the first head, which may be a model in memory
    nodes: int | None
    needs: Needs
    cleanup: ExitStack
    runner: ProposerRunner


def _with_head(choice: Choice, model: Any, revision: str | None) -> Choice:
    options = choice.options.model_copy(update={"model": model, "revision": revision})
    return dataclasses.replace(choice, options=options)


class HeadReplacer:
    """Swaps the head of a proposer whose options are `HeadOptions`."""

    def __init__(
        self,
        heads: Mapping[str, tuple[LoadedProposer, ProposerRunner]],  # by folded label
        setup: Setup,
        speculator: Speculator,
        blocks: BlockTable,
    ) -> None:
        self._setup, self._speculator, self._blocks = setup, speculator, blocks
        self._seats: dict[str, _Seat] = {}
        for label, (loaded, runner) in heads.items():
            choice, nodes = _with_head(loaded.method.choice, None, None), loaded.method.num_speculative_tokens
            self._seats[label] = _Seat(choice, nodes, loaded.needs, loaded.cleanup, runner)

    def replace(self, model: Any, revision: str | None, method: str | None, running: Sequence[Completion]) -> None:
        """Load and check the new head first, so that a failure changes nothing."""
        if method is None and len(self._seats) > 1:
            raise ConfigError(f"this engine has several heads; set `method` to one of {', '.join(self._seats)}")
        if (label := next(iter(self._seats)) if method is None else fold(method)) not in self._seats:
            raise ConfigError(unknown("method with a head", str(label), self._seats))
        seat = self._seats[label]
        proposer: Proposer = build_plugin(_with_head(seat.choice, model, revision), self._setup, seat.nodes)
        try:
            _require_fit(type(model).__name__ if isinstance(model, Module) else str(model), proposer.needs, seat.needs)
        except BaseException:
            close_plugin(proposer)
            raise
        seat.runner.take_over(proposer, running)
        self._speculator.forget(seat.runner)
        self._blocks.unmark(seat.runner.label)
        seat.cleanup.close()
        seat.cleanup.callback(close_plugin, proposer)
