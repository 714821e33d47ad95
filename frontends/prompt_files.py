"""Reads prompts, in the forms that people keep them in."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.core.config_files import parse_json
from forerun.core.errors import ConfigError

_MOST_BYTES = 256 << 20
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".yaml", ".yml", ".toml", ".rtf")
_KEYS = ("messages", "turns", "prompt", "text")


@dataclass(frozen=True)
class Question:
    id: str
    category: str
    messages: tuple[dict[str, Any], ...]


def _text_of(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ConfigError(f"prompt file {path} is over {_MOST_BYTES >> 20} MB; give a part of it")
        text = data.decode(json.detect_encoding(data))  # it knows every byte-order mark
    except OSError as error:
        raise ConfigError(f"cannot read prompt file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not {error.encoding} text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict) and isinstance(value.get("role"), str) and isinstance(value.get("content"), str | list)
    )


def _is_json_table(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _entries(path: Path) -> Iterator[tuple[str, int, Any]]:
    """Each with what it is called, and its number."""
    text, suffix = _text_of(path), path.suffix.lower()
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if suffix in _OTHER_FORMATS:
        raise ConfigError(
            f"{path}: {suffix} is not supported; give plain text with a prompt on each line, or JSON Lines"
        )
    whole = _is_json_table(text) and (suffix not in (".jsonl", ".ndjson") or len(lines) > 1)
    by_line = suffix in (".jsonl", ".ndjson") or (lines and _is_json_table(lines[0][1]))
    meant_as_json = suffix == ".json" or re.match(r'\s*(\[\s*)?\{\s*"', text)
    if whole or (meant_as_json and not by_line):
        content = parse_json(text, str(path))
        several = isinstance(content, list) and not (content and all(map(_is_message, content)))
        yield from (("entry", number, entry) for number, entry in enumerate(content if several else [content], 1))
    else:
        for number, line in lines:
            yield "line", number, parse_json(line, f"{path}, line {number},") if by_line else line


def _question(entry: Any, number: int, where: str) -> Question:
    table = {key.strip().lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {"text": entry}
    if len(keys := [key for key in _KEYS if table.get(key) is not None]) != 1:
        raise ConfigError(f"{where}: a prompt has exactly one of the keys {', '.join(_KEYS)}; this has {list(table)}")
    value = table[keys[0]]
    if keys == ["turns"] and isinstance(value, list) and value:
        value = value[0]  # later turns answer replies that differ from engine to engine
    if isinstance(value, str) and value.strip():
        value = [{"role": "user", "content": value}]
    if not (isinstance(value, list) and value and all(map(_is_message, value))):
        raise ConfigError(f"{where}: expected text, or messages that each have a role and a content, not {value!r:.60}")
    while len(value) > 1 and value[-1]["role"] == "assistant":  # a dataset's own answer
        value = value[:-1]
    if table.get("tools"):
        raise ConfigError(f"{where}: tools are not supported; leave them out")
    value = [{"role": "system", "content": table["system"]}, *value] if table.get("system") else value
    name = str(table.get("question_id", table.get("id", number))).strip()
    return Question(name, str(table.get("category") or "").strip(), tuple(value))


def read_questions(path: Path) -> list[Question]:
    questions = [_question(entry, number, f"{path}, {called} {number}") for called, number, entry in _entries(path)]
    if not questions:
        raise ConfigError(f"{path} has no prompts; give at least one")
    return questions
