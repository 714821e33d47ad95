"""Reads prompts, in the forms that people keep them in."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.core.errors import ConfigError
from forerun.frontends.prompt_files.formats import entries
from forerun.frontends.prompt_files.layouts import category_of, id_of, read_row, rows_of

_MOST_NAMED = 10  # keys in a note


@dataclass(frozen=True)
class Question:
    """One prompt as chat messages, with its id and category from the file."""

    id: str
    category: str
    messages: tuple[dict[str, Any], ...]


def read_questions(path: Path) -> list[Question]:
    """Return a file's prompts. A note on standard error names whatever is left out that might have been meant."""
    source = f"prompt file {path}"
    questions: list[Question] = []
    notes: list[str] = []
    unread = set[str]()
    number = 0
    for find_line, entry in entries(path, source, notes):
        before = number
        try:
            for row in rows_of(entry):
                number += 1
                messages, left_out = read_row(row)
                unread |= left_out
                if messages:
                    questions.append(Question(id_of(row) or str(number), category_of(row), tuple(messages)))
        except ConfigError as error:
            among = f" (prompt {number})" if number > before + 1 else ""  # the entry lists several
            raise ConfigError(f"{source}, line {find_line()}{among}: {error}") from None
    if not questions:
        raise ConfigError(f"{source} has no prompts; give at least one")
    if empty := number - len(questions):
        notes.append(f"{empty} conversations hold no turn of a user's, and are left out")
    if unread:
        names = ", ".join(f"{key!r:.40}" for key in sorted(unread)[:_MOST_NAMED])
        notes.append(f"these keys are not read: {names}; if one is a part of the prompt, write it into the prompt")
    for note in notes:
        print(f"note: {source}: {note}", file=sys.stderr)
    return questions
