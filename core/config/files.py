"""Reads and writes settings as TOML, YAML or JSON."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from forerun.core.config.formats import FORMATS, walk
from forerun.core.config.spelling import fold
from forerun.core.config.user_files import read_text
from forerun.core.errors import ConfigError

SUFFIXES = tuple(FORMATS)
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    text: str
    table: dict[str, Any]

    def _line_of(self, message: str, overruled: Collection[tuple[str, ...]]) -> int | None:
        """Of the first key or value that the message quotes, unless something else has set that."""
        entries = [
            (path, value)
            for path, value in walk(self.table)
            if not any(tuple(map(fold, path[: len(other)])) == other for other in overruled)
        ]
        # Some names, such as 'model', are both a setting and an option.
        entries.sort(key=lambda entry: (len(entry[0]) > 1) == message.startswith(("setting", "unknown setting")))
        # The plugin that a message begins with is blamed only if none of its options is.
        plugin = "".join(re.findall(r"(?:proposer|acceptor|observer) '[^']*': ", subject := message.partition("; ")[0]))
        for word in re.findall(r"'([^']*)'", subject.replace(plugin, "") + plugin):
            for spell in (str, fold):
                for path, value in entries:
                    if spell(word.partition(".")[0]) == spell(path[-1]) or (
                        isinstance(value, str) and spell(word) == spell(value)
                    ):
                        return dict(FORMATS[self.path.suffix.lower()].places(self.text)).get(path, 0)
        return None

    @contextmanager
    def blamed(self, overruled: Collection[tuple[str, ...]] = ()) -> Iterator[None]:
        """Adds the file and the line to an error that one of its keys has caused."""
        try:
            yield
        except ConfigError as error:
            if str(error).startswith("config file") or (line := self._line_of(str(error), overruled)) is None:
                raise
            raise ConfigError(
                f"config file {self.path}{f', line {line}' if line else ''}: {error}"
            ) from error.__cause__


def read_config(path: str | Path) -> ConfigFile:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"`config` is the path of a file, not {path!r:.60}; pass settings themselves as keywords")
    if (form := FORMATS.get((path := Path(path)).suffix.lower())) is None:
        raise ConfigError(f"cannot tell the format of config file {path}; name it *.toml, *.yaml or *.json")
    content = form.parse(text := read_text(path, "config file", _MOST_BYTES), f"config file {path}")
    if not isinstance(content, dict):
        raise ConfigError(
            f"config file {path}, line 1: it must hold a table of settings, not a {type(content).__name__}"
        )
    return ConfigFile(path, text, {str(key): value for key, value in content.items() if key != "$schema"})


def _without_nulls(value: Any) -> Any:
    """TOML has none, and a null means that a key is not given."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def write_config(path: Path, settings: dict[str, Any]) -> None:
    import tomlkit

    suffix, settings = path.suffix.lower(), _without_nulls(settings)
    if suffix == ".toml":
        text = tomlkit.dumps(settings)
    else:
        text = json.dumps(settings, indent=2) + "\n" if suffix == ".json" else yaml.safe_dump(settings, sort_keys=False)
    path.write_text(text, "utf-8")
