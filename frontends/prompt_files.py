"""Reads prompts, in the forms that people keep them in."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.core.config.spelling import fold, fold_keys
from forerun.core.config.user_files import json_places, parse_json_file, read_text
from forerun.core.errors import ConfigError, unknown

_MOST_BYTES = 256 << 20
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".yaml", ".yml", ".toml", ".rtf")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEYS = ("messages", "turns", "prompt", "text")


@dataclass(frozen=True)
class Question:
    """One prompt as chat messages, with its id and category from the file."""

    id: str
    category: str
    messages: tuple[dict[str, Any], ...]


def _is_message(value: Any) -> bool:
    table = {fold(key): item for key, item in value.items()} if isinstance(value, dict) else {}
    return isinstance(table.get("role"), str) and isinstance(table.get("content"), str | list)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_json_table(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _entries(path: Path) -> Iterator[tuple[int, int, Any]]:
    """Yield each entry of the file as (its line, its number, the entry), whatever the file's format."""
    text = read_text(path, "prompt file", _MOST_BYTES)
    source = f"prompt file {path}"
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if (suffix := path.suffix.lower()) in _OTHER_FORMATS:
        hint = "give plain text with a prompt on each line, or JSON Lines"
        raise ConfigError(f"{source}: {suffix} is not supported; {hint}")
    whole = _is_json_table(text) and (suffix not in (".jsonl", ".ndjson") or len(lines) > 1)
    by_line = suffix in (".jsonl", ".ndjson") or (lines and _is_json_table(lines[0][1]))
    meant_as_json = suffix == ".json" or re.match(r'\s*((\[\s*)?\{\s*"|\[ *\n)', text)
    if not (whole or (meant_as_json and not by_line)):
        for number, (line, entry) in enumerate(lines, 1):
            yield line, number, parse_json_file(entry, source, line) if by_line else entry
    elif isinstance(content := parse_json_file(text, source), list) and not _is_conversation(content):
        starts = (line for place, line in json_places(text) if len(place) == 1)
        yield from zip(starts, itertools.count(1), content)
    else:
        yield lines[0][0], 1, content


def _messages(value: Any, where: str) -> list[dict[str, Any]]:
    if isinstance(value, str) and value.strip():
        value = [{"role": "user", "content": value}]
    if not _is_conversation(value):
        raise ConfigError(f"{where}: expected text, or messages that each have a role and a content, not {value!r:.60}")
    messages = [(table := fold_keys(message, where)) | {"role": fold(table["role"])} for message in value]
    while len(messages) > 1 and messages[-1]["role"] == "assistant":  # a dataset's own answer
        messages.pop()
    for role in {message["role"] for message in messages} - {*_ROLES}:
        raise ConfigError(f"{where}: {unknown('role', role, _ROLES)}")
    if not any(message["role"] == "user" for message in messages):
        raise ConfigError(f"{where}: no message has the role 'user'; add one")
    if re.search("[\ud800-\udfff]", json.dumps(messages, ensure_ascii=False)):
        raise ConfigError(f"{where}: the text holds half of a surrogate pair; write the whole character")
    return messages


def _question(entry: Any, number: int, where: str) -> Question:
    table = fold_keys(entry, where) if isinstance(entry, dict) else {"text": entry}
    if len(keys := [key for key in _KEYS if table.get(key) is not None]) != 1:
        raise ConfigError(f"{where}: a prompt has exactly one of the keys {', '.join(_KEYS)}; this has {list(table)}")
    value = table[keys[0]]
    if keys == ["turns"] and isinstance(value, list) and value:
        value = value[0]  # later turns answer replies that differ from engine to engine
    if table.get("tools"):
        raise ConfigError(f"{where}: tools are not supported; leave them out")
    for key in (key for key in table if key.startswith("system") and table[key]):
        if key != "system" or not isinstance(table[key], str):
            raise ConfigError(f"{where}: a system prompt is text under the key 'system'; correct {key!r}")
    system = [{"role": "system", "content": table["system"]}] if table.get("system") else []
    name = str(next(one for one in (table.get("question_id"), table.get("id"), number) if one is not None)).strip()
    return Question(name, str(table.get("category") or "").strip(), (*system, *_messages(value, where)))


def read_questions(path: Path) -> list[Question]:
    questions = [_question(entry, number, f"prompt file {path}, line {line}") for line, number, entry in _entries(path)]
    if not questions:
        raise ConfigError(f"prompt file {path} has no prompts; give at least one")
    return questions
