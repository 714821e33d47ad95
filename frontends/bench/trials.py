"""Runs backends over the same prompts in short turns, so that a machine whose speed drifts slows all of them alike."""

import gc
import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from tqdm import tqdm

from forerun.core.errors import ConfigError, RequestError
from forerun.frontends.bench.backends import Backend, Clock, Load, Reply, Task
from forerun.frontends.prompt_files import Question

_WARM_UP = Question("", "", ({"role": "user", "content": "Name two colours."},))
_WARM_UP_TOKENS = 8


@dataclass
class Run:
    """One backend's replies and timings under one load."""

    backend: Backend
    clock: Clock = field(default_factory=Clock)
    replies: list[Reply] = field(default_factory=list)
    phase_seconds: dict[str, float] = field(default_factory=dict)
    marks: list[float] = field(default_factory=list)  # its clock at the end of each round

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)


@dataclass(frozen=True)
class Trial:
    """Every backend's run over the same tasks under one load."""

    load: Load
    tasks: Sequence[Task]
    runs: Sequence[Run]  # the first is plain decoding's
    group: str | None = None  # the name of its tasks, if each kind is timed apart


def make_tasks(questions: Sequence[Question], model: Any, raw: bool, max_tokens: int | None) -> list[Task]:
    """Tokenize the questions, which must leave room for any `max_tokens`. An extra first task is for the warm-up."""
    from forerun.core.chat.dialect import Dialect  # it imports torch, which `--help` must not wait for

    if (tokenizer := model.tokenizer) is None:
        raise ConfigError(f"{model.name!r} has no tokenizer for the prompts; name one with --tokenizer")
    chat = Dialect(tokenizer) if tokenizer.wrapped.chat_template and not raw else None
    tasks = []
    for seed, question in enumerate([_WARM_UP, *questions]):
        try:
            if not chat and (len(question.messages) > 1 or not isinstance(question.messages[0]["content"], str)):
                raise RequestError("a conversation needs a chat template; give plain text, or choose a chat model")
            text = question.messages[0]["content"]
            ids = chat.token_ids(question.messages) if chat else tokenizer.encode(text, special_tokens=True)
            if seed and max_tokens and len(ids) + max_tokens > model.max_context:
                problem = f"its {len(ids)} tokens and {max_tokens} more exceed the context of {model.max_context}"
                raise RequestError(f"{problem}; lower --max-tokens, or leave it out")
        except RequestError as error:
            raise RequestError(f"prompt {question.id}: {error}") from None
        tasks.append(Task(question, ids, None if chat else text, seed))
    return tasks


def prompts_needed(loads: Sequence[Load], restarts: bool) -> int:
    concurrencies = [load.concurrency for load in loads]
    return max(concurrencies) if restarts else sum(concurrencies)


def _split(tasks: Sequence[Task], loads: Sequence[Load]) -> list[Sequence[Task]]:
    """Give each load tasks of its own: as many as its concurrency, and an even share of the rest."""
    spare = range(len(tasks) - prompts_needed(loads, restarts=False))
    sizes = [load.concurrency + len(spare[index :: len(loads)]) for index, load in enumerate(loads)]
    return [tasks[start:end] for start, end in pairwise([0, *accumulate(sizes)])]


def _take_turn(run: Run, steps: Iterator[None], goal: float, seconds: float = math.inf) -> bool:
    """Run until there are `goal` tokens, or some new ones and `seconds` have passed. Return whether more is to come."""
    start, end = run.tokens, run.clock.now() + seconds
    going = True
    while going and (tokens := run.tokens) < goal and (tokens == start or run.clock.now() < end):
        with run.clock:
            going = next(steps, False) is None
    if run.tokens > start:
        with run.clock:
            run.backend.end_turn()
    return going


def _interleave(runs: Sequence[Run], tasks: list[Task], load: Load, order: random.Random) -> Iterator[None]:
    """Run rounds in which every engine gets to the same number of tokens. Yields after each pair of them.

    In the first of a pair, one engine runs for a turn and the others catch up. The second goes as far, in reverse.
    """
    going = {index: run.backend.run(tasks, load, run.clock, run.replies) for index, run in enumerate(runs)}
    turn = max(run.backend.turn_seconds for run in runs)

    def finish_round(indices: Sequence[int], goal: int) -> None:
        for index in indices:
            if index in going and not _take_turn(runs[index], going[index], goal):
                del going[index]
        for run in runs:
            run.marks.append(run.clock.now())

    while going:
        indices = order.sample(list(going), len(going))
        indices.insert(0, indices.pop(next((n for n, index in enumerate(indices) if runs[index].backend.leads), 0)))
        leader = runs[indices[0]]
        before = leader.tokens
        if not _take_turn(leader, going[indices[0]], math.inf, turn):
            del going[indices[0]]
        finish_round(indices[1:], reached := leader.tokens)
        finish_round(indices[::-1], 2 * reached - before)
        yield


def _run_trial(backends: Sequence[Backend], given: Sequence[Task], load: Load, group: str | None, end: float) -> Trial:
    """Time as many of the tasks as should finish by `end`, and at least as many as run at once."""
    runs, tasks = [Run(backend) for backend in backends], list(given)
    before = [backend.phase_seconds() for backend in backends]
    start = time.perf_counter()
    label = f"{group + ', ' if group else ''}{load.concurrency} at once, temperature {load.temperature:g}"
    with tqdm(desc=label, total=1.0, bar_format="{l_bar}{bar}| {elapsed}", leave=False, disable=None) as bar:
        for _ in _interleave(runs, tasks, load, random.Random(label)):
            now, begun = time.perf_counter(), max(len(run.replies) for run in runs)
            done = max(begun - load.concurrency, runs[0].tokens / load.max_tokens)
            if now + (now - start) * load.concurrency / max(done, load.concurrency / 2) > end:
                del tasks[max(begun, load.concurrency) :]
            bar.update(min(done / len(tasks), 1) - bar.n)
    for run, earlier in zip(runs, before, strict=True):
        run.phase_seconds = {phase: seconds - earlier[phase] for phase, seconds in run.backend.phase_seconds().items()}
    return Trial(load, tasks, runs, group)


def run_trials(
    backends: Sequence[Backend],
    tasks: Sequence[Task],
    loads: Sequence[Load],
    groups: Sequence[str] | None = None,
    seconds: float = math.inf,
) -> list[Trial]:
    """Time the tasks from `make_tasks`. Every load gets fresh engines, or if one cannot restart, fresh prompts.

    `groups` names a group for each question, and each group gets trials of its own. The trials share out `seconds`.
    """
    warm_up, *timed = tasks
    grouped: dict[str | None, list[Task]] = {}
    for number, task in enumerate(timed):
        grouped.setdefault(groups[number] if groups else None, []).append(task)
    restarts = all(backend.restarts for backend in backends)
    shares = {name: [own] * len(loads) if restarts else _split(own, loads) for name, own in grouped.items()}
    end, left = time.perf_counter() + seconds, len(loads) * len(shares)
    trials: dict[int, list[Trial]] = {}
    # The heaviest loads come first, as they are the likeliest to overrun, which the others can make up for.
    for index, load in sorted(enumerate(loads), key=lambda pair: -pair[1].concurrency):
        for backend in (backend for backend in backends if backend.restarts or not trials):
            backend.restart(load, max(len(task.ids) for task in tasks))
            list(backend.run([warm_up], Load(1, load.temperature, min(_WARM_UP_TOKENS, load.max_tokens)), Clock(), []))
        # Otherwise whichever engine is running pays for the garbage of closed ones, and for a search of all imports.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        for name, share in shares.items():
            now = time.perf_counter()
            trials.setdefault(index, []).append(
                _run_trial(backends, share[index], load, name, now + (end - now) / left)
            )
            left -= 1
    gc.unfreeze()
    return [trial for index in sorted(trials) for trial in trials[index]]
