"""Keeps an engine's batch full of prompts until they, the time or the store's room run out."""

import itertools
import time
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from forerun.core.api.outputs import RequestOutput
from forerun.core.api.params import SamplingParams
from forerun.core.engine.engine import Engine
from forerun.training.options import CollectOptions
from forerun.training.store.writer import FeatureWriter

_TEMPERATURES = (0.0, 0.7)  # heads serve both greedy and sampled requests
Answered: TypeAlias = Counter[tuple[int, int]]  # replies, by `prompt_key`


def prompt_key(ids: Sequence[int]) -> tuple[int, int]:
    return len(ids), hash(tuple(ids))


class Replying:
    def __init__(
        self, engine: Engine, writer: FeatureWriter, options: CollectOptions, slots: int, seconds: float
    ) -> None:
        self._engine, self._writer, self._options, self._slots, self._seconds = engine, writer, options, slots, seconds
        self._start, self._written, self._numbers = time.monotonic(), 0, itertools.count()
        self._owed: dict[str, int] = {}  # tokens that each running request may yet write
        self._limits: dict[str, int] = {}
        self.stopped_by: Literal["prompts", "minutes", "max_size"] = "minutes"

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def _has_time(self) -> bool:
        """For one more reply. Those that have begun are finished, as only whole ones are stored."""
        if not (self._owed and self._written):
            return not self._owed and (self.elapsed < self._seconds or not self._written)
        owed = sum(self._owed.values()) + self._options.max_tokens
        return self.elapsed * (1 + owed / self._written) < self._seconds

    def _add(self, ids: list[int], repeat: int) -> None:
        options, number = self._options, next(self._numbers)
        seed = zlib.crc32(array("q", [options.seed, repeat, *ids]))
        # A greedy reply would only be the same again.
        temperature = _TEMPERATURES[seed % 2 or bool(repeat)] if options.temperature is None else options.temperature
        limit = min(options.max_tokens, self._engine.max_model_len - len(ids))
        params = SamplingParams(temperature=temperature, seed=seed, max_tokens=limit)
        self._engine.add_request(str(number), {"prompt_token_ids": ids}, params)
        self._owed[str(number)] = self._limits[str(number)] = limit

    def replies(self, prompts: Iterator[list[int]], answered: Answered) -> Iterator[RequestOutput | None]:
        """Each as it finishes, and None after every step."""
        while not (self._writer.full or self._engine.stats.observer_faults):
            while len(self._owed) < self._slots and self.stopped_by != "prompts" and self._has_time():
                if (ids := next(prompts, None)) is None:
                    self.stopped_by = "prompts"
                else:
                    self._add(ids, answered[prompt_key(ids)])
                    answered[prompt_key(ids)] += 1
            if not self._owed:
                return
            for result in self._engine.step():
                name = result.request_id
                left = self._limits[name] - len(result.outputs[0].token_ids)
                self._written, self._owed[name] = self._written + self._owed[name] - left, left
                if result.finished:
                    del self._owed[name], self._limits[name]
                    yield result
            yield None
        self.stopped_by = "max_size"
