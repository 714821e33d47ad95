"""Gives a running engine's proposer another head."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from forerun.core.api.plugin import Setup
from forerun.core.api.proposer import Needs, Proposer
from forerun.core.attention.kv_cache import BlockTable
from forerun.core.config.spelling import fold
from forerun.core.errors import ConfigError, ModelError, unknown
from forerun.core.registry.plugin_set import LoadedProposer, build_plugin, close_plugin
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
    """Refuse a head whose needs differ from the first one's, for which the engine's memory and graphs were made."""
    if not isinstance(new, Needs):
        raise ConfigError(f"head {name!r}: `needs` must be a forerun.Needs, not {new!r:.80}")
    for field in (field.name for field in dataclasses.fields(Needs)):
        if (wanted := getattr(new, field)) != (built := getattr(old, field)):
            raise ModelError(
                f"head {name!r} differs from the running one in its {_MEANINGS.get(field, field)} ({wanted}, not "
                f"{built}); train it with the same options, or start a new engine with it"
            )


@dataclasses.dataclass(frozen=True)
class HeadReplacer:
    """Swaps the head of a proposer whose options are `HeadOptions`."""

    heads: dict[str, tuple[LoadedProposer, ProposerRunner]]  # by folded label
    setup: Setup
    speculator: Speculator
    blocks: BlockTable

    def replace(self, model: Any, revision: str | None, method: str | None, running: Sequence[Completion]) -> None:
        """Load and check the new head first, so that a failure changes nothing."""
        if method is None and len(self.heads) > 1:
            raise ConfigError(f"this engine has several heads; set `method` to one of {', '.join(self.heads)}")
        if (label := next(iter(self.heads)) if method is None else fold(method)) not in self.heads:
            raise ConfigError(unknown("method with a head", str(label), self.heads))
        loaded, runner = self.heads[label]
        options = loaded.method.choice.options.model_copy(update={"model": model, "revision": revision})
        choice = dataclasses.replace(loaded.method.choice, options=options)
        proposer: Proposer = build_plugin(choice, self.setup, loaded.method.num_speculative_tokens)
        try:
            _require_fit(str(model), proposer.needs, loaded.needs)
        except BaseException:
            close_plugin(proposer)
            raise
        runner.take_over(proposer, running)
        self.speculator.forget(runner)
        self.blocks.unmark(runner.label)
        loaded.cleanup.close()
        loaded.cleanup.callback(close_plugin, proposer)
