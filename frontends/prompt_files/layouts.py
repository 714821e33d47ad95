"""Finds the prompt in a row of a dataset or of a batch of requests, by the names that those give their keys."""

import json
import re
from collections.abc import Iterator
from string import ascii_uppercase
from typing import Any, TypeAlias

from forerun.core.config.spelling import fold_keys
from forerun.core.errors import ConfigError
from forerun.frontends.prompt_files.messages import (
    MEDIA_KEYS,
    Message,
    conversation,
    first_of,
    is_blank,
    is_conversation,
    text_of,
    transcript,
    unpacked,
)

Row: TypeAlias = dict[str, Any]  # with folded keys, and no blank value but a conversation with no turns

# Keys that hold a prompt. Where a row has several, they must agree, and the earliest here is read.
_CONVERSATIONS = ("messages", "conversations", "conversation", "conversation_a", "contents", "turns")
_TASKS = ("prompt", "instruction", "prompts", "prompt_text", "user_prompt", "question", "questions", "query", "problem")
_TASKS_IF_ALONE = ("input", "inputs", "user", "human", "message", "content")
PROMPT_KEYS = (*_CONVERSATIONS, *_TASKS, *_TASKS_IF_ALONE, "text")
# A row with just one of these keys is never refused for its others, which may be anything.
_MAIN = ("messages", "turns", "prompt", "text")
# Keys that hold the other parts of a prompt.
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
_HISTORIES = ("history", "chat_history")
_CONTEXTS = ("input", "inputs", "context", "contexts", "passage", "story", "article", "document", "starter_code")
_CHOICES = ("choices", "options")
_CHOICE = re.compile("(choice_?|option_?)?[a-e]")  # a column for each
_UNSUPPORTED = ("tools", "functions", "documents", *MEDIA_KEYS)
# Keys that hold a request (OpenAI's, Anthropic's, Gemini's and Bedrock's batches), and keys that hold several rows.
_REQUESTS = ("body", "params", "request", "modelinput", "input")
_LISTS = ("prompts", "questions", "data", "examples", "rows", "requests", "instances")
_IDS = ("question_id", "id", "custom_id")
# Keys that are plainly no part of a prompt: answers, and facts about the row.
_OTHERS = re.compile(
    r"(.*_)?(output|response|answer|completion|solution|reference|target|label|chosen|rejected|id|source|category)s?"
    r"|ideal|test|entry_point|model|method|url|"
)


def _without(row: Row, name: str) -> Row:
    return {key: value for key, value in row.items() if key != name}


def _row(entry: Any) -> Row:
    if not isinstance(entry, dict):
        return {"messages" if is_conversation(entry) else "text": entry}
    table = fold_keys(entry, "in a row")
    return {key: one for key, one in table.items() if not is_blank(one) or (one == [] and key in _CONVERSATIONS)}


def _unwrapped(row: Row) -> Row:
    """Merge the request that a row of a batch wraps into that row."""
    for key in (key for key in _REQUESTS if isinstance(row.get(key), dict)):
        request, outer = _row(row[key]), _without(row, key)
        if request.keys() & PROMPT_KEYS and not outer.keys() & PROMPT_KEYS:
            if not re.search(r"(completions|responses)/?$", url := str(row.get("url", "completions"))):
                raise ConfigError(f"a request to {url!r:.60} asks for no text; leave it out")
            if isinstance(request.get("prompt"), list):
                request["prompts"] = request.pop("prompt")
            return outer | _without(request, "user")  # here that is the name of whoever asks
    return row


def rows_of(entry: Any, depth: int = 2) -> Iterator[Row]:
    """Yield the rows in an entry of a file: itself, the request that it wraps, or those that it lists, to a depth."""
    row = _unwrapped(_row(entry))
    for key in (key for key in _LISTS if depth and isinstance(row.get(key), list)):
        shared = _without(row, key)
        # Self-Instruct's `instances` are the inputs to the instruction beside them.
        if shared.keys() & PROMPT_KEYS and (key != "instances" or shared.keys() & _MAIN):
            continue
        # UltraChat's `data`, beside an id, is one dialogue.
        if is_conversation(row[key]) or (key == "data" and "id" in row and isinstance(row[key][0], str)):
            yield shared | {"messages": row[key]}
        else:
            yield from (shared | inner for item in row[key] for inner in rows_of(item, depth - 1))
        return
    yield row


def id_of(row: Row) -> str:
    return "" if (name := first_of(row, _IDS)) is None else str(name).strip()


def category_of(row: Row) -> str:
    return str(row.get("category", "")).strip()


def _prompt_keys(row: Row) -> list[str]:
    keys = [key for key in (*_CONVERSATIONS, *_TASKS) if key in row] or [key for key in _TASKS_IF_ALONE if key in row]
    return keys + ["text"] * ("text" in row)


def _choices(row: Row) -> tuple[list[str], str]:
    """Return the keys that hold a question's choices, and the choices as lettered lines."""
    keys = [] if row.keys() & _MAIN else sorted(filter(_CHOICE.fullmatch, row))
    labelled = {key[-1].upper(): row[key] for key in keys}
    for key in (key for key in _CHOICES if key in row):
        keys, value = [key], unpacked(row[key], key)
        if isinstance(value, dict) and all(isinstance(value.get(part), list) for part in ("label", "text")):
            value = dict(zip(map(str, value["label"]), value["text"], strict=False))
        elif isinstance(value, list) and len(value) <= len(ascii_uppercase):
            value = dict(zip(ascii_uppercase, value, strict=False))
        labelled = value if isinstance(value, dict) else {}
    # A request's `options` and a reply's `choices` are something else.
    plain = all(len(label) == 1 and isinstance(one, str | int | float) for label, one in labelled.items())
    if plain and len(labelled) > 1:
        return keys, "\n".join(f"{label}. {one}" for label, one in labelled.items())
    return [], ""


def _unread_keys(row: Row) -> Iterator[str]:
    """Yield the keys that hold more than a number, and that are neither read nor known to be beside the point."""
    for key in row.keys() - {*_prompt_keys(row), *_SYSTEMS, *_HISTORIES, *_CONTEXTS, *_UNSUPPORTED, *_choices(row)[0]}:
        if isinstance(row[key], str | list | dict) and not _OTHERS.fullmatch(key):
            yield key


def _prompt_under(key: str, value: Any) -> list[Message]:
    if key in _CONVERSATIONS:
        value = unpacked(value, key)
    if key == "turns" and isinstance(value, list) and value and not is_conversation(value):
        # Later turns answer replies that differ from engine to engine.
        value = value[0].get("content", value[0]) if isinstance(value[0], dict) else value[0]
    if key in _CONVERSATIONS or is_conversation(value):
        return conversation(value)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        value = text_of(value)
    if not isinstance(value, str) or is_blank(value):
        raise ConfigError(f"expected text, or messages that each have a role and a content, not {value!r:.60}")
    return conversation(value)


def _repeats(text: str, messages: list[Message]) -> bool:
    """Whether a text holds one of the messages, or lies within one, apart from case and punctuation."""
    own, *others = (
        " ".join(["", *(re.findall(r"\w+", one.casefold()) or [one.strip()]), ""])
        for one in (text, *(message["content"] for message in messages))
    )
    return any(own in other or other in own for other in others)


def _prompt(row: Row) -> tuple[str, list[Message]]:
    """Return the key that holds the prompt, and its messages."""
    found = {key: _prompt_under(key, row[key]) for key in _prompt_keys(row)}
    # A preference set's better answer may come with the whole conversation before it.
    chosen = row.get("chosen", "")
    whole = transcript(chosen) if isinstance(chosen, str) else conversation(chosen) if is_conversation(chosen) else []
    if not row.keys() & _CONVERSATIONS and any(message["role"] == "user" for message in whole):
        found = {"chosen": whole} | found
    if not found:
        named = f"{list(row)!r:.200}"
        raise ConfigError(f"found no prompt; give one under a key such as 'prompt' or 'messages', beside {named}")
    (key, messages), *others = sorted(found.items(), key=lambda one: not one[1])
    for other, turns in others:
        if not all(_repeats(turn["content"], messages) for turn in turns if turn["role"] == "user"):
            raise ConfigError(
                f"{key!r} and {other!r} hold different prompts; drop either, or name one 'system', 'input' or 'output'"
            )
    return key, messages


def _context(value: Any) -> str:
    """Return text as it is, a list of texts as lines, and other data as JSON."""
    parts = value if isinstance(value, list) else [value]
    return "\n".join(parts) if all(isinstance(one, str) for one in parts) else json.dumps(value, ensure_ascii=False)


def _messages_of(row: Row) -> list[Message]:
    """Return the row's whole prompt, without the dataset's own answer. Nothing is left of a row of answers alone."""
    for key in (key for key in _UNSUPPORTED if not is_blank(unpacked(row.get(key), key))):
        raise ConfigError(f"{key!r} is not supported, as a prompt here is only text; leave it out")
    own, messages = _prompt(row)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        return []
    if not (asked := [message for message in messages if message["role"] == "user"]):
        raise ConfigError("no message has the role 'user'; add one")
    earlier = [{"role": "system", "content": text_of(row[key])} for key in _SYSTEMS if key in row]
    added = [choices] if (choices := _choices(row)[1]) else []
    for key in (key for key in (*_HISTORIES, *reversed(_CONTEXTS)) if key in row and key != own):
        if key in _HISTORIES or is_conversation(row[key]):
            if not isinstance(turns := unpacked(row[key], key), list):
                raise ConfigError(f"expected a list of turns under {key!r}, not {turns!r:.60}")
            earlier += conversation(turns)
        elif key in _TASKS_IF_ALONE or not isinstance(row[key], int | float):  # a `context` may be a length
            added.insert(0, _context(row[key]))
    if own in (*_CONVERSATIONS, "chosen"):  # the other keys may be what the conversation was made from
        earlier = [message for message in earlier if message not in messages]
        added = [text for text in added if not any(text in message["content"] for message in messages)]
    elif own in _MAIN:  # so may a finished prompt, but it can hold a single word by chance
        added = [text for text in added if " " not in text or text not in asked[-1]["content"]]
    asked[-1]["content"] = "\n\n".join([asked[-1]["content"], *added])
    messages = earlier + messages
    if re.search("[\ud800-\udfff]", json.dumps(messages, ensure_ascii=False)):
        raise ConfigError("the text holds half of a surrogate pair; write the whole character")
    return messages


def read_row(row: Row) -> tuple[list[Message], set[str]]:
    """Return the row's prompt, and the keys that are left out though they might have been meant as a part of it."""
    try:
        return _messages_of(row), set(_unread_keys(row))
    except ConfigError:
        if len(row.keys() & _MAIN) != 1:
            raise
    kept = {key: one for key, one in row.items() if key in _MAIN or (one and key in ("system", "tools"))}
    return _messages_of(kept), {key for key in row.keys() - kept if not _OTHERS.fullmatch(key)}
