"""Gives a running engine's proposer another head."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from forerun.core.api.plugin import Setup
from forerun.core.api.proposer import Needs, Proposer
from forerun.core.attention.kv_cache import BlockTable
from forerun.core.config.spelling import fold
from forerun.core.errors import ConfigError, ModelError, unknown
from forerun.core.registry.plugin_set import LoadedProposer, close_plugin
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


def _require_fit(name: str, new: Any, old: Needs) -> None:
    """The engine's memory and graphs were made for the first head's needs."""
    if not isinstance(new, Needs):
        raise ConfigError(f"head {name!r}: `needs` must be a forerun.Needs, not {new!r:.80}")
    for field in (field.name for field in dataclasses.fields(Needs)):
        if (wanted := getattr(new, field)) != (built := getattr(old, field)):
            raise ModelError(
                f"head {name!r} differs from the running one in its {_MEANINGS.get(field, field)} ({wanted}, not "
                f"{built}); train it with the same options, or start a new engine with it"
            )


class Heads:
    """The proposers whose options are `HeadOptions`."""

    def __init__(
        self,
        members: Sequence[LoadedProposer],
        sources: Sequence[ProposerRunner],
        setup: Setup,
        speculator: Speculator,
        blocks: BlockTable,
    ) -> None:
        pairs = zip(members, sources, strict=True)
        self._running = {fold(source.label): (member, source) for member, source in pairs if member.has_head}
        self._setup, self._team, self._blocks = setup, speculator, blocks

    def replace(self, model: Any, revision: str | None, method: str | None, running: Sequence[Completion]) -> None:
        """Whatever can fail comes first, and changes nothing."""
        if method is None and len(self._running) > 1:
            raise ConfigError(f"this engine has several heads; set `method` to one of {', '.join(self._running)}")
        if (label := next(iter(self._running)) if method is None else fold(method)) not in self._running:
            raise ConfigError(unknown("method with a head", str(label), self._running))
        member, source = self._running[label]
        choice, setup = member.method.choice, self._setup
        options = choice.options.model_copy(update={"model": model, "revision": revision})
        proposer: Proposer = dataclasses.replace(choice, options=options).build(
            dataclasses.replace(setup, num_speculative_tokens=member.method.num_speculative_tokens)
        )
        try:
            _require_fit(str(model), proposer.needs, member.needs)
        except BaseException:
            close_plugin(proposer)
            raise
        source.take_over(proposer, running)
        self._team.forget(source)
        self._blocks.unmark(source.label)
        member.cleanup.close()
        member.cleanup.callback(close_plugin, proposer)
