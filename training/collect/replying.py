"""Keeps an engine's batch full of prompts until they, the time or the store's room run out."""

import time
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from forerun.core.api.outputs import RequestOutput
from forerun.core.api.params import SamplingParams
from forerun.core.engine.engine import Engine
from forerun.training.options import CollectOptions
from forerun.training.store.writer import FeatureWriter

_TEMPERATURES = (0.0, 0.7)  # heads serve both greedy and sampled requests
Answered: TypeAlias = Counter[tuple[int, int]]  # how many replies each prompt has, by `prompt_key`


def prompt_key(ids: Sequence[int]) -> tuple[int, int]:
    return len(ids), hash(tuple(ids))


@dataclass
class Replying:
    """Runs prompts through an engine, `slots` at a time, for about `seconds` at most."""

    engine: Engine
    writer: FeatureWriter
    options: CollectOptions
    slots: int
    seconds: float
    stopped_by: Literal["prompts", "minutes", "max_size"] = "minutes"
    _start: float = field(default_factory=time.monotonic)
    _requests: int = 0  # added so far
    _written: int = 0  # tokens, in all replies
    _remaining: dict[str, int] = field(default_factory=dict)  # tokens that each running request may yet write
    _limits: dict[str, int] = field(default_factory=dict)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def _has_time(self) -> bool:
        """Whether one more reply fits the time. Replies that have begun are finished, as only whole ones are stored."""
        if not (self._remaining and self._written):
            return not self._remaining and (self.elapsed < self.seconds or not self._written)
        remaining = sum(self._remaining.values()) + self.options.max_tokens
        return self.elapsed * (1 + remaining / self._written) < self.seconds

    def _add(self, ids: list[int], repeat: int) -> None:
        seed = zlib.crc32(array("q", [self.options.seed, repeat, *ids]))
        if (temperature := self.options.temperature) is None:
            temperature = _TEMPERATURES[seed % 2 or bool(repeat)]  # a second greedy reply would only be the same
        limit = min(self.options.max_tokens, self.engine.max_model_len - len(ids))
        params = SamplingParams(temperature=temperature, seed=seed, max_tokens=limit)
        self.engine.add_request(name := str(self._requests), {"prompt_token_ids": ids}, params)
        self._remaining[name] = self._limits[name] = limit
        self._requests += 1

    def replies(self, prompts: Iterator[list[int]], answered: Answered) -> Iterator[RequestOutput | None]:
        """Yield each reply as it finishes, and None after every step."""
        while not (self.writer.full or self.engine.stats.observer_faults):
            while len(self._remaining) < self.slots and self.stopped_by != "prompts" and self._has_time():
                if (ids := next(prompts, None)) is None:
                    self.stopped_by = "prompts"
                else:
                    self._add(ids, answered[prompt_key(ids)])
                    answered[prompt_key(ids)] += 1
            if not self._remaining:
                return
            for result in self.engine.step():
                name = result.request_id
                left = self._limits[name] - len(result.outputs[0].token_ids)
                self._written += self._remaining[name] - left
                self._remaining[name] = left
                if result.finished:
                    del self._remaining[name], self._limits[name]
                    yield result
            yield None
        self.stopped_by = "max_size"
