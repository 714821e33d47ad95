"""Parses TOML, YAML and JSON, strictly, and finds the line that each key is on."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from forerun.core.config.user_files import MOST_DEPTH, TOO_DEEP, json_places, parse_json_file
from forerun.core.errors import ConfigError, KeyPath

_MOST_VALUES = 100_000  # once YAML's aliases are expanded
_LOCATED_LINES = 400  # TOML's parser keeps no line numbers, so locating keys takes a parse for each line


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of everything in a table, parents first."""
    items: Any = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key), item
        yield from walk(item, (*path, key))


class _YamlLoader(yaml.SafeLoader):
    """A safe YAML loader that limits nesting, and reads numbers as they look."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._depth > MOST_DEPTH:
            raise yaml.MarkedYAMLError(problem=TOO_DEEP, problem_mark=self.get_mark())
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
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
    # To YAML a space from a web page is part of the text, so it would silently move a key out of its table.
    if odd := re.search(r"(?m):[ \t]*\n\s*?^ *([^\S\0-\x7f])\s*[^\s#]|^ *[\w-]+:([^\S\0-\x7f])", text):
        line = text.count("\n", 0, odd.start(odd.lastindex or 0)) + 1
        raise ConfigError(f"{source}, line {line}: YAML takes only plain spaces before a key or a value; retype them")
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
        return {} if content is None else content
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        problem = re.sub(r"(alias|tag) '.*", r"\1; put the value in quotes", problem)  # the value may be a secret
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = error.reason
    raise ConfigError(f"{source}, line {line}: this is not valid YAML ({problem})")


def _valid_toml(lines: list[str]) -> dict[str, Any] | None:
    import tomli

    with suppress(ValueError, RecursionError):
        return tomli.loads("\n".join(lines))
    return None


def _toml_places(text: str) -> Iterator[tuple[KeyPath, int]]:
    """Parse one more line at a time, and look for each new key in the statement that has added it."""
    lines = text.split("\n")[:_LOCATED_LINES]
    seen = set[KeyPath]()
    at = 0
    for end in range(1, len(lines) + 1):
        if (table := _valid_toml(lines[:end])) is not None:
            for path, value in walk(table):
                if path not in seen:
                    word = path[-1] if isinstance(path[-1], str) else value if isinstance(value, str) else ""
                    at = next((line for line in range(at, end) if word in lines[line]), at)
                    seen.add(path)
                    yield path, at + 1
            at = end


def _toml_problem(lines: list[str], message: str) -> str:
    """Say why the last statement of `lines` fails. One that is valid alone, after valid text, must repeat a key."""
    starts = reversed(range(len(lines))[-_LOCATED_LINES:])
    start = next((start for start in starts if _valid_toml(lines[start:])), None)
    if start is None or _valid_toml(lines[:start]) is None:
        return f"this is not valid TOML ({message})"
    return f"the key at {lines[start].partition('=')[0].strip()!r:.60} appears twice; drop either"


def _parse_toml(text: str, source: str) -> Any:
    import tomli  # an engine without a config file runs without it

    # Parsing a dotted key takes time that grows with the square of its length, so deep ones are refused first.
    if deep := re.search(rf"(?m)^[^#=.\n]*(\.[^#=.,\n]*){{{MOST_DEPTH}}}|(\[\s*){{{MOST_DEPTH + 1}}}", text):
        raise ConfigError(f"{source}, line {text.count(chr(10), 0, deep.start()) + 1}: {TOO_DEEP}")
    lines = text.rstrip().split("\n")
    try:
        content = tomli.loads(text)
        if all(len(path) <= MOST_DEPTH for path, _ in walk(content)):
            return content
    except tomli.TOMLDecodeError as error:
        lines = lines[: error.lineno]
        raise ConfigError(f"{source}, line {len(lines)}: {_toml_problem(lines, error.msg)}") from None
    except ValueError as error:  # a number with too many digits for Python
        raise ConfigError(f"{source}, line {len(lines)}: this is not valid TOML ({error})") from None
    except RecursionError:
        pass
    raise ConfigError(f"{source}: {TOO_DEEP}")


class Format(NamedTuple):
    """How to read one kind of config file."""

    parse: Callable[[str, str], Any]  # given the text, and what errors call it
    places: Callable[[str], Iterator[tuple[KeyPath, int]]]  # the path and line of each key and list item


FORMATS = {
    ".toml": Format(_parse_toml, _toml_places),
    ".yaml": Format(_parse_yaml, _yaml_places),
    ".yml": Format(_parse_yaml, _yaml_places),
    ".json": Format(parse_json_file, json_places),
}
