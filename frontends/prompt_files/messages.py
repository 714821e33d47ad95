"""Reads a conversation, however a dataset or an API spells its turns, as OpenAI's chat messages."""

import re
from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import Any, TypeAlias

from forerun.core.config.spelling import fold, fold_keys
from forerun.core.config.user_files import parse_json
from forerun.core.errors import ConfigError, unknown

Message: TypeAlias = dict[str, Any]

_SPELLINGS = {
    "system": (),
    "developer": (),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call"),
    "tool": ("function", "observation"),
}
_ROLES = {spelling: role for role, others in _SPELLINGS.items() for spelling in (role, *others)}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
# A chat template may show these.
_KEPT_KEYS = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning", "reasoning_content", "thinking")
_EXCHANGE_KEYS = _ROLES | {"input": "user", "output": "assistant"}  # of a table that holds a turn and its reply
MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def is_blank(value: Any) -> bool:
    """Whether a key holds nothing. pandas writes an empty cell as NaN, which does not equal itself."""
    return not value.strip() if isinstance(value, str) else value in (None, [], {}) or value != value


def first_of(table: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((table[key] for key in keys if table.get(key) is not None), None)


def text_of(content: Any) -> str:
    """Return content as one string. It may be in parts, which are joined as the engine joins them."""
    if isinstance(content, dict):
        content = content.get("parts", [content])
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    for part in (part for part, text in zip(parts, texts, strict=True) if not isinstance(text, str)):
        raise ConfigError(f"only text is supported, not {part!r:.60}; leave that out")
    return "\n".join(map(str, texts))


def is_conversation(value: Any) -> bool:
    """Whether a list holds the turns of one conversation, and not several prompts."""
    first = {fold(key) for key in value[0]} if isinstance(value, list) and value and isinstance(value[0], dict) else ()
    return any(key in first for key in _ROLE_KEYS) and any(key in first for key in _CONTENT_KEYS)


def _message(table: dict[str, Any]) -> Message:
    spelt, content = first_of(table, _ROLE_KEYS), first_of(table, _CONTENT_KEYS)
    if spelt is None and "parts" in table:  # Gemini's default
        spelt = "user"
    if spelt is not None and fold(spelt) not in _ROLES:
        raise ConfigError(unknown("role", f"{spelt!s:.40}", _SPELLINGS))
    if spelt is None or (content is None and _ROLES[fold(spelt)] != "assistant"):  # that may only have called a tool
        raise ConfigError(f"expected messages that each have a role and a content, not {table!r:.60}")
    for key in (key for key in MEDIA_KEYS if table.get(key)):
        raise ConfigError(f"only text is supported, not {key!r}; leave that out")
    kept = {key: table[key] for key in _KEPT_KEYS if table.get(key)}
    return {"role": _ROLES[fold(spelt)], "content": "" if content is None else text_of(content), **kept}


def _messages(turn: Any) -> Iterator[Message]:
    """Yield the messages of one item of a conversation: a message, or a user's turn together with its reply."""
    if isinstance(turn, list) and len(turn) == 2:
        turn = dict(zip(("user", "assistant"), turn, strict=True))
    if not isinstance(turn, dict):
        raise ConfigError(f"expected messages that each have a role and a content, not {turn!r:.60}")
    table = fold_keys(turn, "in a message")
    if table.keys() & _ROLE_KEYS or not table.keys() & _EXCHANGE_KEYS:
        yield _message(table)
    else:
        said = [(role, table[key]) for key, role in _EXCHANGE_KEYS.items() if not is_blank(table.get(key))]
        in_order = sorted(said, key=lambda one: list(_SPELLINGS).index(one[0]))
        yield from ({"role": role, "content": text_of(content)} for role, content in in_order)


def unpacked(value: Any, key: str) -> Any:
    """Return a value that may be a list, which a spreadsheet's cell holds as JSON."""
    is_list = isinstance(value, str) and re.match(r"""\s*\[\s*[]\[{"']""", value)
    return parse_json(value, f"the list under {key!r}") if is_list else value


def transcript(text: str) -> list[Message]:
    """Read text whose turns open with "Human:" and "Assistant:". Any other text gives no messages."""
    before, *pieces = _SPEAKER.split(text)
    turns = [] if before else zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": _ROLES[fold(speaker)], "content": content} for speaker, content in turns]


def conversation(value: Any) -> list[Message]:
    """Read a list of turns, or the text of a user's only one. Strings in a list are the two sides in turn."""
    turns = value if isinstance(value, list) else [value]
    if all(isinstance(turn, str) for turn in turns):
        return [{"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), turns)]
    return [message for turn in turns for message in _messages(turn)]
