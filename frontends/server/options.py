"""Reads the server's options and its engine's settings, from the same flags, variables and file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.core.config.server_options import ServerOptions as ServerOptions
from forerun.core.config.settings import Settings, settings_from
from forerun.core.config.sources import Sources

# A server's users need not trust one another, so they share no text unless the operator says so.
SERVER_DEFAULTS = {"share_history": False}


def load_server(config: Path | None, flags: Mapping[str, Any]) -> tuple[Settings, ServerOptions, list[str]]:
    """Return both, and the names of vLLM's that were given and have no effect."""
    sources = Sources(config, flags, Settings, ServerOptions)
    return settings_from(sources), sources.build(ServerOptions), sources.unused
