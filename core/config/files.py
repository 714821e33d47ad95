"""Reads and writes settings as TOML, YAML or JSON."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from forerun.core.config.formats import FORMATS, walk
from forerun.core.config.spelling import fold, invisible_in
from forerun.core.config.user_files import read_text
from forerun.core.errors import ConfigError, KeyPath

SUFFIXES = tuple(FORMATS)
_MOST_BYTES = 1 << 20


def _folded(key: KeyPath) -> KeyPath:
    return tuple(map(fold, key))


def _with_invisible(message: str, text: str) -> str:
    """Add to an error about a line of `text` what cannot be seen on that line."""
    found = re.search(r", line (\d+): ", message)
    note = invisible_in("".join(text.split("\n")[int(found[1]) - 1 : int(found[1])])) if found else ""
    return message if note in message else message + note


@dataclass(frozen=True)
class ConfigFile:
    """A parsed config file, with the text in which to find a key's line."""

    path: Path
    text: str = field(repr=False)  # it may hold secrets
    table: dict[str, Any] = field(repr=False)

    def _find(self, key: KeyPath) -> KeyPath | None:
        """Return `key` as the file spells it, or else the nearest entry that holds it, short of a whole setting."""
        if paths := [path for path, _ in walk(self.table) if _folded(path) == _folded(key)]:
            return max(paths, key=lambda path: path[-1] == key[-1])  # a file may have two spellings of one key
        return self._find(key[:-1]) if len(key) > 2 else None

    @contextmanager
    def blamed(self, overruled: Collection[KeyPath] = ()) -> Iterator[None]:
        """Add the file and the line to an error about one of its keys, unless another source has overruled that key."""
        try:
            yield
        except ConfigError as error:
            key = _folded(error._key)
            if not any(key[: len(other)] == other for other in overruled) and (found := self._find(error._key)):
                line = dict(FORMATS[self.path.suffix.lower()].places(self.text)).get(found)
                message = f"config file {self.path}{f', line {line}' if line else ''}: {error}"
                error.args = (_with_invisible(message, self.text),)
                error._key = ()  # so that it is located only once
            raise


def read_config(path: str | Path) -> ConfigFile:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"`config` is the path of a file, not {path!r:.60}; pass settings themselves as keywords")
    path = Path(path)
    source = f"config file {path}"
    if (form := FORMATS.get(path.suffix.lower())) is None:
        raise ConfigError(f"cannot tell the format of {source}; name it *.toml, *.yaml or *.json")
    text = read_text(path, "config file", _MOST_BYTES)
    try:
        if not isinstance(content := form.parse(text, source), dict):
            raise ConfigError(f"{source}, line 1: it must hold a table of settings, not a {type(content).__name__}")
    except ConfigError as error:
        raise ConfigError(_with_invisible(str(error), text)) from None
    return ConfigFile(path, text, {str(key): value for key, value in content.items() if key != "$schema"})


def _without_nulls(value: Any) -> Any:
    """Drop the keys whose value is null. TOML has no null, and a null only means that its key is not given."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def write_config(path: Path, settings: dict[str, Any]) -> None:
    import tomlkit

    settings = _without_nulls(settings)
    if path.suffix.lower() == ".toml":
        text = tomlkit.dumps(settings)
    elif path.suffix.lower() == ".json":
        text = json.dumps(settings, indent=2) + "\n"
    else:
        text = yaml.safe_dump(settings, sort_keys=False)
    path.write_text(text, "utf-8")
