"""Finds the fastest speculative config of some trials, and writes it as a config file."""

import os
import stat
import statistics
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from forerun.core.config.files import read_config, write_config
from forerun.core.config.server_options import ServerOptions
from forerun.core.config.settings import SPECULATIVE, Settings
from forerun.core.config.spelling import fold


def lasting(model: str) -> str:
    """Return a name for the model that means the same from any working folder."""
    local = os.path.exists(model) or os.path.isdir(model.rpartition(":")[0])  # a GGUF type may follow a folder
    return os.path.abspath(model) if local else model


def scores(trials: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Each lossless candidate's speed-up with its prompts' time included, as a geometric mean over the loads."""
    by_engine = zip(*(trial["engines"] for trial in trials), strict=True)
    return {
        rows[0]["engine"]: statistics.geometric_mean(row["overall_speedup"] for row in rows)
        for rows in by_engine
        if all(row["lossless"] for row in rows)
    }


def write_fastest(out: Path, settings: Settings, flags: Collection[str], fastest: dict[str, Any]) -> None:
    """Write what the flags and the config file set. Variables belong to this machine, so only their model is kept."""
    source, table = settings._file, settings._in_file
    kept = settings.model_dump(mode="json", include={"model", *flags, *table}, exclude_none=True)
    kept |= {key: lasting(kept[key]) for key in ("model", "tokenizer") if key in kept}
    # The new file must serve as the old one did, so it takes that one's secrets, and with them its permissions.
    kept |= {key: value for key, value in table.items() if key in (*ServerOptions.model_fields, "hf_token")}
    if source and kept.keys() & {"api_key", "hf_token"}:
        mode = source.path.expanduser().stat().st_mode
        out.touch()
        out.chmod(mode | stat.S_IWUSR)
    write_config(out, kept | {"speculative_config": fastest})


def replace_fastest(path: Path, fastest: dict[str, Any]) -> None:
    """Change only the speculative config of a TOML file, which its user may have edited."""
    import tomlkit

    document = tomlkit.parse(read_config(path).text)
    for key in [key for key in document if fold(key) == fold(SPECULATIVE)]:
        del document[key]
    document[SPECULATIVE] = fastest
    path.write_text(tomlkit.dumps(document), "utf-8")
