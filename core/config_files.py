"""Reads and writes settings as TOML, YAML or JSON."""

import json
import os
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from forerun.core.errors import ConfigError


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice")
        table[key] = value
    return table


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _unique((str(key.value), None) for key, _ in node.value)
        return super().construct_mapping(node, deep)


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_unique)


def _parse_yaml(text: str) -> Any:
    content = yaml.load(text, _YamlLoader)
    return {} if content is None else content


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
}


SUFFIXES = tuple(_PARSERS)


def parse_json(text: str, source: str) -> Any:
    """JSON from a flag or a variable, which `source` names."""
    try:
        return _parse_json(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid JSON ({error}); got {text!r:.80}") from None


def read_config(path: str | Path) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"`config` is the path of a file, not {path!r:.60}; pass settings themselves as keywords")
    path = Path(path).expanduser()
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ConfigError(f"cannot tell the format of config file {path}; name it *.toml, *.yaml or *.json")
    try:
        data = path.read_bytes()
        content = parse(data.decode(json.detect_encoding(data)))  # it knows every byte-order mark
    except OSError as error:
        raise ConfigError(f"cannot read config file {path}: {error.strerror}") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"cannot parse config file {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"config file {path} must hold a table of settings, not a {type(content).__name__}")
    return {str(key): value for key, value in content.items()}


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
