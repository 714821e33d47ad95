"""Runs backends over the same prompts in short turns, so that a machine whose speed drifts slows all of them alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from tqdm import tqdm

from forerun.core.errors import ConfigError, RequestError
from forerun.frontends.bench.backends import Backend, Clock, Load, Reply, Task
from forerun.frontends.prompt_files import Question

_TURN_SECONDS = 0.5
_WARM_UP = Question("", "", ({"role": "user", "content": "Name two colours."},))
_WARM_UP_TOKENS = 8


@dataclass
class Run:
    """One backend's replies and timings under one load."""

    backend: Backend
    clock: Clock = field(default_factory=Clock)
    replies: list[Reply] = field(default_factory=list)
    phase_seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    """Every backend's run over the same tasks under one load."""

    load: Load
    tasks: Sequence[Task]
    runs: Sequence[Run]  # the first is plain decoding's


def make_tasks(questions: Sequence[Question], model: Any, raw: bool, max_tokens: int) -> list[Task]:
    """Tokenize the questions. The first task is an extra one, for the untimed warm-up."""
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
            if seed and len(ids) + max_tokens > model.max_context:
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


def _run_trial(backends: Sequence[Backend], tasks: Sequence[Task], load: Load) -> Trial:
    runs = [Run(backend) for backend in backends]
    before = [backend.phase_seconds() for backend in backends]
    going = {index: run.backend.run(tasks, load, run.clock, run.replies) for index, run in enumerate(runs)}

    def progress(index: int) -> float:
        """How many tasks a backend has done, with fractions for the open ones."""
        replies = runs[index].replies
        done, open_ones = replies[: -load.concurrency], replies[-load.concurrency :]
        return len(done) + sum(reply.tokens for reply in open_ones) / load.max_tokens

    label = f"{load.concurrency} at once, temperature {load.temperature:g}"
    with tqdm(desc=label, total=len(tasks), bar_format="{l_bar}{bar}| {elapsed}", leave=False, disable=None) as bar:
        while going:
            behind = min(going, key=progress)
            bar.update(progress(behind) - bar.n)
            clock = runs[behind].clock
            with clock:
                end = clock.now() + _TURN_SECONDS
                for _ in going[behind]:
                    if clock.now() >= end:
                        break
                else:
                    del going[behind]
    for run, earlier in zip(runs, before, strict=True):
        run.phase_seconds = {phase: seconds - earlier[phase] for phase, seconds in run.backend.phase_seconds().items()}
    return Trial(load, tasks, runs)


def run_trials(backends: Sequence[Backend], tasks: Sequence[Task], loads: Sequence[Load]) -> list[Trial]:
    """Time the tasks from `make_tasks`. Every load gets fresh engines, or if one cannot restart, fresh prompts."""
    warm_up, *timed = tasks
    shares = [timed] * len(loads) if all(backend.restarts for backend in backends) else _split(timed, loads)
    trials: list[Trial] = []
    for load, share in zip(loads, shares, strict=True):
        for backend in (backend for backend in backends if backend.restarts or not trials):
            backend.restart(load, max(len(task.ids) for task in tasks))
            list(backend.run([warm_up], Load(1, load.temperature, min(_WARM_UP_TOKENS, load.max_tokens)), Clock(), []))
        trials.append(_run_trial(backends, share, load))
    return trials
