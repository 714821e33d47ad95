"""What a race needs of an engine, and forerun's own lane."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import forerun
from forerun.core.config.settings import Settings
from forerun.frontends.prompt_files import Question


@dataclass(frozen=True)
class Task:
    question: Question
    ids: list[int]
    raw: str | None  # the text, if no chat template was applied
    seed: int


@dataclass(frozen=True)
class Load:
    concurrency: int
    temperature: float
    max_tokens: int


@dataclass
class Reply:
    """Its times are on its lane's own clock."""

    start: float
    first: float | None = None
    end: float = 0.0
    tokens: int = 0
    first_tokens: int = 1  # that arrived at `first`
    text: str = ""
    ids: list[int] | None = None  # if they can be compared with plain decoding's
    speculation: forerun.SpeculationStats | None = None

    def note(self, now: float, tokens: int) -> None:
        self.first, self.end, self.tokens = now if self.first is None else self.first, now, tokens


@dataclass
class Clock:
    """Runs only during its lane's turns."""

    _before: float = 0.0
    _since: float | None = field(default=None, repr=False)

    def now(self) -> float:
        return self._before + (0 if self._since is None else time.perf_counter() - self._since)

    def __enter__(self) -> None:
        self._since = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._before, self._since = self.now(), None


class Backend(ABC):
    name: str
    batches = True  # it serves requests side by side; if not, it takes them one at a time at any concurrency
    restarts = True  # `restart` makes it forget every prompt

    def restart(self, load: Load, longest: int) -> None:  # noqa: B027
        """`longest` is the most tokens in a prompt."""

    @abstractmethod
    def run(self, tasks: Sequence[Task], load: Load, clock: Clock, replies: list[Reply]) -> Iterator[None]:
        """Add each task's reply to `replies`, in order. Yields wherever it can pause."""

    def describe(self) -> dict[str, Any]:
        """For the report."""
        return {}

    def phase_seconds(self) -> dict[str, float]:
        return {}

    def close(self) -> None:  # noqa: B027
        pass


class ForerunBackend(Backend):
    """Its engines share one loaded model with the other such lanes."""

    def __init__(self, name: str, target: Any, settings: Settings, config: dict[str, Any]) -> None:
        self.name, self._target = name, target
        self._settings = settings.model_copy(update={"speculative_config": config})
        self._engine: Any = None

    def restart(self, load: Load, longest: int) -> None:
        from forerun.core.engine.engine import engine_on

        self.close()
        # Several engines share the device, so each takes only the cache that it needs, with room for drafts.
        needed = self._settings.kv_cache_tokens or load.concurrency * (longest + load.max_tokens + 128)
        self._engine = engine_on(self._target, self._settings.model_copy(update={"kv_cache_tokens": needed}))

    def run(self, tasks: Sequence[Task], load: Load, clock: Clock, replies: list[Reply]) -> Iterator[None]:
        running = 0
        while running or len(replies) < len(tasks):
            for task in tasks[len(replies) : len(replies) + load.concurrency - running]:
                params = forerun.SamplingParams(
                    temperature=load.temperature, max_tokens=load.max_tokens, seed=task.seed
                )
                replies.append(Reply(clock.now()))
                self._engine.add_request(str(len(replies) - 1), {"prompt_token_ids": task.ids}, params)
                running += 1
            for result in self._engine.step():
                if result.error:
                    raise forerun.RequestError(f"{self.name} failed on a prompt: {result.error}")
                reply, output = replies[int(result.request_id)], result.outputs[0]
                reply.note(clock.now(), len(output.token_ids))
                reply.text, reply.ids, reply.speculation = output.text, output.token_ids, result.speculation
                running -= result.finished
            yield

    def describe(self) -> dict[str, Any]:
        return {"speculative_config": self._settings.speculative_config}

    def phase_seconds(self) -> dict[str, float]:
        return self._engine.stats.phase_seconds

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None
