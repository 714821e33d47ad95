"""Parses TOML, YAML and JSON, strictly, and finds the line that each key is on."""

import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import yaml

from forerun.core.config.user_files import MOST_DEPTH, json_places, parse_json_file
from forerun.core.errors import ConfigError

KeyPath: TypeAlias = tuple[str | int, ...]
_TOO_DEEP = f"this is nested over {MOST_DEPTH} deep; flatten it"
_MOST_VALUES = 100_000  # once YAML's aliases are expanded
_LOCATED_LINES = 400  # of TOML, whose parser keeps no lines, so that each takes a parse


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Everything in a table, parents first."""
    items: Any = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key), item
        yield from walk(item, (*path, key))


class _YamlLoader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if (depth := self._depth) > MOST_DEPTH:
            raise yaml.MarkedYAMLError(problem=_TOO_DEEP, problem_mark=self.get_mark())
        self._depth = depth + 1
        node, self._depth = super().compose_node(parent, index), depth
        return node

    def construct_scalar_as_typed(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 reads 010 as 8, 1:30 as 90 and 2025-01-31 as a date. Those stay text, for their setting to read."""
        with suppress(ValueError):
            if node.tag.endswith(":float"):
                return float(node.value)
            if node.tag.endswith(":int"):
                return int(node.value, 0)
        return node.value


for _tag in ("int", "float", "timestamp"):
    _YamlLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _YamlLoader.construct_scalar_as_typed)


def _yaml_places(text: str) -> Iterator[tuple[KeyPath, int]]:
    def places(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
        if isinstance(node, yaml.CollectionNode):
            for index, entry in enumerate(node.value):
                key, item = entry if isinstance(node, yaml.MappingNode) else (None, entry)
                own = (*path, str(key.value) if key else index)
                yield own, (key or item).start_mark.line + 1
                yield from places(item, own)

    return places(yaml.compose(text, _YamlLoader), ())


def _parse_yaml(text: str, source: str) -> Any:
    try:
        seen = set[KeyPath]()
        for path, line in _yaml_places(text):
            if path in seen:
                raise ConfigError(f"{source}, line {line}: the key {path[-1]!r} appears twice; drop either")
            if len(path) > MOST_DEPTH or len(seen) > _MOST_VALUES:
                raise ConfigError(
                    f"{source}, line {line}: this is over {MOST_DEPTH} deep or {_MOST_VALUES:,} values long; shorten it"
                )
            seen.add(path)
        content = yaml.load(text, _YamlLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(
            f"{source}, line {line}: this is not valid YAML ({', '.join(filter(None, [error.context, error.problem]))})"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}, line {line}: this is not valid YAML ({error.reason})") from None
    return {} if content is None else content


def _toml_places(text: str) -> Iterator[tuple[KeyPath, int]]:
    """A key is looked for in the statement that adds it."""
    lines, seen, start = text.split("\n")[:_LOCATED_LINES], set[KeyPath](), 0
    for end in range(1, len(lines) + 1):
        with suppress(tomllib.TOMLDecodeError):
            at = start
            for path, value in walk(tomllib.loads("\n".join(lines[:end]))):
                if path not in seen:
                    word = path[-1] if isinstance(path[-1], str) else value if isinstance(value, str) else ""
                    at = next((line for line in range(at, end) if word in lines[line]), at)
                    seen.add(path)
                    yield path, at + 1
            start = end


def _parse_toml(text: str, source: str) -> Any:
    # Dotted keys take time that grows with the square of their length, so they are looked at first.
    if deep := re.search(rf"(?m)^[^#=.\n]*(\.[^#=.,\n]*){{{MOST_DEPTH}}}|(\[\s*){{{MOST_DEPTH + 1}}}", text):
        raise ConfigError(f"{source}, line {text.count(chr(10), 0, deep.start()) + 1}: {_TOO_DEEP}")
    try:
        content = tomllib.loads(text)
        if all(len(path) <= MOST_DEPTH for path, _ in walk(content)):
            return content
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        line = found[0] if (found := re.search(r"\d+", place)) else text.rstrip().count("\n") + 1
        repeated = "overwrite" in problem or "twice" in problem or "Duplicate" in problem
        key = text.split("\n")[int(line) - 1].partition("=")[0].strip()
        problem = (
            f"the key at {key!r:.60} appears twice; drop either" if repeated else f"this is not valid TOML ({problem})"
        )
        raise ConfigError(f"{source}, line {line}: {problem}") from None
    except RecursionError:
        pass
    raise ConfigError(f"{source}: {_TOO_DEEP}")


@dataclass(frozen=True)
class Format:
    parse: Callable[[str, str], Any]  # of a text, and what to call it
    places: Callable[[str], Iterator[tuple[KeyPath, int]]]


_YAML = Format(_parse_yaml, _yaml_places)
FORMATS = {
    ".toml": Format(_parse_toml, _toml_places),
    ".yaml": _YAML,
    ".yml": _YAML,
    ".json": Format(parse_json_file, json_places),
}
