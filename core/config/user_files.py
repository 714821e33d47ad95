"""Reads text and JSON files as people save them, and finds their cache."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forerun.core.errors import ConfigError, KeyPath

MOST_DEPTH = 32  # of tables and lists within one another
TOO_DEEP = f"this is nested over {MOST_DEPTH} deep; flatten it"
_JSON_TOKEN = re.compile(r'("(?:[^"\\\n]++|\\.)*+"?)(\s*:)?|[{}\[\],]')
_SPACE = re.compile(r"\s*")


def cache_folder(chosen: Path | None) -> Path:
    """Return the folder that the setting `cache_dir` stands for."""
    import platformdirs  # an engine that caches nothing runs without it

    return (chosen or platformdirs.user_cache_path("forerun")).expanduser()


def read_text(path: Path, kind: str, most_bytes: int) -> str:
    """Return a file's text with Unix line ends. `kind` is what errors call the file."""
    source = f"{kind} {path}"
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            limit = f"{most_bytes >> 20} MB"
            raise ConfigError(f"{source} is over {limit}, the most that is read; check that it is the right file")
        text = data.decode(json.detect_encoding(data))  # it knows every byte-order mark
    except OSError as error:
        raise ConfigError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = len((data[: error.start] + b".").splitlines())
        raise ConfigError(f"{source}, line {line}: this is not {error.encoding} text; save it as UTF-8") from None
    text = re.sub(r"\r\n?", "\n", text).replace("\n\N{BYTE ORDER MARK}", "\n")  # files may have been joined
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{source}, line {line}: this holds NUL, as UTF-16 within UTF-8 does; save it all as UTF-8")
    return text


def json_places(text: str) -> Iterator[tuple[KeyPath, int]]:
    """Yield the path and line of each key and list item. The JSON need not be valid, so this can precede parsing."""
    path: list[str | int] = []
    line, counted = 1, 0  # the line number at offset `counted`
    for token in _JSON_TOKEN.finditer(text):
        if token[0] in ("}", "]"):
            del path[-1:]
        elif token[0] in ("{", "["):
            path.append("" if token[0] == "{" else 0)
        elif token[0] == "," and path and isinstance(path[-1], int):
            path[-1] += 1
        elif token[2] and path:
            path[-1] = token[1][1:-1]
        if path and (token[2] or (token[0] in ("[", ",") and isinstance(path[-1], int))):
            at = token.start() if token[2] else next(_SPACE.finditer(text, token.end())).end()
            line += text.count("\n", counted, at)
            counted = at
            yield tuple(path), line


class _Repeated(ValueError):
    """A JSON object has the same key twice."""


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise _Repeated(f"the key {key!r} appears twice")
        table[key] = value
    return table


def parse_json(text: str, source: str) -> Any:
    """Parse the JSON in a flag or a variable, which `source` names."""
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid JSON ({error}); got {text!r:.80}") from None


def parse_json_file(text: str, source: str, first_line: int = 1) -> Any:
    """Parse a file's JSON, or the part of it from `first_line` on. Every error names its line."""

    def refuse(line: int, problem: str) -> ConfigError:
        return ConfigError(f"{source}, line {first_line + line - 1}: {problem}")

    if text.count("[") + text.count("{") > MOST_DEPTH:
        for line in (line for path, line in json_places(text) if len(path) > MOST_DEPTH):
            raise refuse(line, TOO_DEEP)
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        problem = f"this is not valid JSON ({error.msg} at column {error.colno}); correct it"
        raise refuse(error.lineno, problem) from None
    except _Repeated as error:
        seen = set[KeyPath]()
        for path, line in json_places(text):
            if path in seen:
                raise refuse(line, f"the key {path[-1]!r} appears twice; drop either") from None
            seen.add(path)
        raise refuse(1, f"{error}; drop either") from None
    except (ValueError, RecursionError) as error:
        raise refuse(1, f"this is not valid JSON ({error}); correct it") from None


def json_values(text: str, source: str, by_line: bool) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in a file, with its line. With `by_line`, each is expected to fill one line."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique)
    line, counted, end = 1, 0, 0  # the line number at offset `counted`
    while (start := next(_SPACE.finditer(text, end)).end()) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            first = text[start:].partition("\n")[0]
            spread = not by_line or first.strip() in ("[", "{")
            parse_json_file(text[start:] if spread else first, source, line)  # it words the fault
            raise
        yield line, value
