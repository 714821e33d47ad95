"""Chooses the prompts to time."""

import json
import sys
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from forerun.core.errors import ConfigError, unknown
from forerun.frontends.bench.builtin import PROMPTS
from forerun.frontends.prompt_files import Question, read_questions

_DEFAULT_COUNT = 12  # of the built-in prompts
# Spec-Bench's conversation task is MT-Bench, which has ten questions of each of these categories, numbered from 81.
_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
_CONVERSATION = {(str(81 + number), _MT_BENCH[number // 10]) for number in range(80)}


def task_of(question: Question) -> str:
    return "conversation" if (question.id, question.category) in _CONVERSATION else question.category or "other"


def by_task(questions: Sequence[Question]) -> dict[str, list[Question]]:
    """Group the questions. Within a task, categories take turns, so that its first few are varied."""
    tasks: dict[str, dict[str, list[Question]]] = {}
    for question in questions:
        tasks.setdefault(task_of(question), {}).setdefault(question.category, []).append(question)
    return {name: [one for turn in zip_longest(*own.values()) for one in turn if one] for name, own in tasks.items()}


def load_questions(
    path: Path | None, ids: Sequence[str], categories: Sequence[str], limit: int | None, needed: int
) -> list[Question]:
    """Return the chosen prompts, none twice. By default: all of a file, or as many built-in ones as are `needed`."""
    if path is None:
        numbered = enumerate(PROMPTS, 1)
        questions = [Question(str(n), kind, ({"role": "user", "content": text},)) for n, (kind, text) in numbered]
        limit = limit or (None if ids else max(_DEFAULT_COUNT, needed))
    else:
        questions = read_questions(path)
    for category in set(categories) - (known := {question.category for question in questions}):
        raise ConfigError(unknown("category", category, known - {""}))
    for name in set(ids) - {question.id for question in questions}:
        hint = "an id is a 'question_id' or an 'id', or else its number in the file"
        raise ConfigError(f"no prompt has the id {name!r}; {hint}")
    questions = [one for name in ids for one in questions if one.id == name] if ids else questions
    questions = [one for one in questions if not categories or one.category in categories]
    distinct: dict[str, Question] = {}
    for question in questions:
        distinct.setdefault(json.dumps(question.messages), question)
    if repeats := len(questions) - len(distinct):
        note = f"note: {repeats} repeated prompts are left out, as an engine would draft them from memory"
        print(note, file=sys.stderr)
    if not distinct:
        raise ConfigError(f"{path or 'the built-in set'} has no prompts of those; give at least one")
    return list(distinct.values())[:limit]
