"""`forerun warm-up`."""

from typing import Annotated, Any

import typer

from forerun.core.config.settings import load_settings
from forerun.core.errors import ConfigError
from forerun.frontends.cli.flags import SAMPLING_DEFAULTS, ConfigFile, engine_flags, with_shortcuts

# The command sizes its own engine, and makes no requests.
_UNUSED = ("warm_up", "max_num_seqs", "kv_cache_tokens", "kv_cache_memory_bytes", "enforce_eager", "trace", "observers")


@engine_flags(skip=[*SAMPLING_DEFAULTS, *_UNUSED])
def warm_up(
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Stop after so long. Default: when there is enough, within 5 minutes.")
    ] = None,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    from forerun.core.engine.engine import writing_engine_on
    from forerun.core.registry.plugin_set import load_target

    settings = load_settings(config, with_shortcuts(flags) | {"warm_up": True})
    with settings.blamed():
        target = load_target(settings)
    with writing_engine_on(target, settings) as engine:
        if not (writer := engine._writer):
            problem = "a warm-up needs real weights, a tokenizer and a proposer that learns from it"
            raise ConfigError(f"{problem}; check the model, or drop the choice of method")
        engine.warm_up(seconds)
    if writer.failed:  # it has logged why
        raise typer.Exit(1)
    print(f"Warm-up: {writer.state}")
