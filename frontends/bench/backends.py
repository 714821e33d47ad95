"""The interface of an engine that is timed, and forerun's own implementation of it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import forerun
from forerun.core.config.settings import Settings
from forerun.frontends.bench.reader import PromptReader
from forerun.frontends.prompt_files import Question


@dataclass(frozen=True)
class Task:
    """One tokenized prompt to time, with its seed."""

    question: Question
    ids: list[int]
    raw: str | None  # the text, if no chat template was applied
    seed: int


@dataclass(frozen=True)
class Load:
    """The conditions of one trial. Its fields are also keys in the report."""

    concurrency: int
    temperature: float
    max_tokens: int


@dataclass
class Reply:
    """One reply and its timings, which are read from its backend's own clock."""

    start: float
    first: float | None = None
    end: float = 0.0
    tokens: int = 0
    first_tokens: int = 1  # how many tokens arrived at `first`
    text: str = ""
    ids: list[int] | None = None  # if they can be compared with plain decoding's
    speculation: forerun.SpeculationStats | None = None
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # each time that tokens came, and their total

    def note(self, now: float, tokens: int) -> None:
        self.first = now if self.first is None else self.first
        self.end = now
        self.tokens = tokens
        self.arrivals.append((now, tokens))


@dataclass
class Clock:
    """A stopwatch that runs only inside `with`, during its backend's turns."""

    _before: float = 0.0
    _since: float | None = None

    def now(self) -> float:
        return self._before + (0 if self._since is None else time.perf_counter() - self._since)

    def __enter__(self) -> None:
        self._since = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._before = self.now()
        self._since = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__()
        yield
        self.__enter__()


class Backend(ABC):
    """An engine that can be timed."""

    name: str
    batches = True  # it serves requests side by side; if not, it takes them one at a time at any concurrency
    restarts = True  # `restart` makes it forget every prompt
    leads = False  # it can pause after any step, so it may set how far a round goes
    turn_seconds = 0.5  # long enough that threads of its own, which spin after a turn, cost the next engine little

    def restart(self, load: Load, longest: int) -> None:  # noqa: B027
        """Start afresh for `load`. `longest` is the most tokens in a prompt."""

    @abstractmethod
    def run(self, tasks: Sequence[Task], load: Load, clock: Clock, replies: list[Reply]) -> Iterator[None]:
        """Add each task's reply to `replies`, in order. Yields wherever it can pause.

        Tasks that it has not begun may be taken off the end of `tasks` during a pause.
        """

    def end_turn(self) -> None:  # noqa: B027
        """Wait for any work that is still queued, which would take another engine's time."""

    def describe(self) -> dict[str, Any]:
        """Extra keys for this backend's row in the report."""
        return {}

    def phase_seconds(self) -> dict[str, float]:
        return {}

    def close(self) -> None:  # noqa: B027
        pass


class ForerunBackend(Backend):
    """A forerun engine with one speculative config. All such backends share one loaded model."""

    leads = True

    def __init__(
        self, name: str, target: Any, settings: Settings, config: dict[str, Any], reader: PromptReader | None = None
    ) -> None:
        self.name = name
        # On a GPU, the end of each turn costs one step's overlap.
        self.turn_seconds = 0.02 if target.kernels.device.type == "cpu" else 0.25
        self._reader = reader
        self._target = target
        self._settings = settings.model_copy(update={"speculative_config": config})
        self._engine: Any = None

    def restart(self, load: Load, longest: int) -> None:
        from forerun.core.engine.engine import engine_on, warm_up_on

        if self._engine is None:
            warm_up_on(self._target, self._settings, seconds=55)
        self.close()
        # Several engines share the device, so each takes only the cache that it needs, with room for drafts.
        needed = self._settings.kv_cache_tokens or load.concurrency * (longest + load.max_tokens + 128)
        self._engine = engine_on(self._target, self._settings.model_copy(update={"kv_cache_tokens": needed}))
        if self._reader:
            self._reader.check(self.name, self._engine)

    def run(self, tasks: Sequence[Task], load: Load, clock: Clock, replies: list[Reply]) -> Iterator[None]:
        params = partial(forerun.SamplingParams, temperature=load.temperature, max_tokens=load.max_tokens)
        running = 0
        while running or len(replies) < len(tasks):
            for task in tasks[len(replies) : len(replies) + load.concurrency - running]:
                request = ({"prompt_token_ids": task.ids}, params(seed=task.seed))
                if self._reader:
                    with clock.paused():
                        self._reader.lend(task.ids, self._engine)
                        self.end_turn()
                replies.append(Reply(clock.now()))
                self._engine.add_request(str(len(replies) - 1), *request)
                running += 1
            for result in self._engine.step():
                if result.error:
                    raise forerun.RequestError(f"{self.name} failed on a prompt: {result.error}")
                reply = replies[int(result.request_id)]
                output = result.outputs[0]
                reply.note(clock.now(), len(output.token_ids))
                reply.text, reply.ids = output.text, output.token_ids
                reply.speculation = result.speculation
                running -= result.finished
            yield

    def end_turn(self) -> None:
        import torch

        if (device := self._target.kernels.device).type == "cuda":
            torch.cuda.synchronize(device)

    @property
    def proposers(self) -> list[str]:
        """The names of those that its engine runs, but for any on standby."""
        return [runner.label for runner in self._engine._core.speculator.runners if not runner.standby]

    def describe(self) -> dict[str, Any]:
        state = self._engine._warm_up_state
        warm_up = {"tokens": state.tokens, "finished": state.finished} if state else None
        return {"speculative_config": self._settings.speculative_config, "warm_up": warm_up}

    def phase_seconds(self) -> dict[str, float]:
        return self._engine.stats.phase_seconds

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None
