"""Reads the server's options and its engine's settings, from the same flags, variables and file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.core.config.server_options import ServerOptions as ServerOptions
from forerun.core.config.settings import Settings, settings_from
from forerun.core.config.sources import Sources
from forerun.core.errors import setting_error

# A server's users need not trust one another, so they share no text unless the operator says so.
SERVER_DEFAULTS = {"share_history": False}


def load_server(config: Path | None, flags: Mapping[str, Any]) -> tuple[Settings, ServerOptions, list[str]]:
    """Return both, and the names of vLLM's that were given and have no effect."""
    sources = Sources(config, flags, Settings, ServerOptions)
    if (settings := settings_from(sources, "before the flags or with --model")).skip_tokenizer_init:
        with settings.blamed():
            raise setting_error("skip_tokenizer_init", "a server's replies are text, so it needs a tokenizer; drop it")
    return settings, sources.build(ServerOptions), sources.unused
