"""The step loop, which every way into the engine drives."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from forerun.core.chat.dialect import Dialect
from forerun.core.engine.observing import Observers
from forerun.core.engine.overlap import Overlap
from forerun.core.engine.replacing import HeadReplacer
from forerun.core.scheduler.chunk_output import ChunkOutput
from forerun.core.scheduler.commit import commit
from forerun.core.scheduler.counters import SpecDecodeCounters
from forerun.core.scheduler.input_processor import InputProcessor
from forerun.core.scheduler.scheduler import Scheduler
from forerun.core.spec_decode.speculator import Speculator
from forerun.core.worker.model_runner import ModelRunner

_PHASES = ("schedule", "draft", "prefill", "verify", "commit")


@dataclass(frozen=True)
class EngineCore:
    """An engine's parts, and the step that runs them. It knows nothing of request ids or of threads."""

    input_processor: InputProcessor
    dialect: Callable[[str | None], Dialect]  # under the given chat template, or the model's own
    scheduler: Scheduler
    speculator: Speculator
    runner: ModelRunner
    overlap: Overlap
    head_replacer: HeadReplacer | None  # only with a head, as its `Setup` would keep a model from memory alive
    observers: Observers
    counters: SpecDecodeCounters
    kv_bytes_per_token: int
    check_ranks: Callable[[], None]  # raises if a rank has died, which leaves rubbish in the results of a pass
    cleanup: ExitStack
    phase_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_PHASES, 0.0))

    def step(self, likeliest: int = 0) -> list[ChunkOutput]:
        """Run one pass. For each sampled row, the outputs hold at least its `likeliest` best tokens."""
        with self.timed("schedule"):
            queued = self.overlap.take_pass()
            chunks = self.scheduler.schedule(self.speculator.plan(self.scheduler.running))
        if not chunks:
            return []
        with self.timed("draft"):
            drafts = self.speculator.propose(chunks)
        with self.timed("verify" if all(chunk.decoding for chunk in chunks) else "prefill"):
            pending = self.runner.launch(chunks, drafts, max(likeliest, self.speculator.likeliest), queued)
            self.overlap.queue_next(pending)
            outputs = self.runner.collect(pending)
        with self.timed("commit"):
            self.check_ranks()
            commit(outputs, self.counters)
            self.observers.observe(outputs)
        with self.timed("draft"):
            self.speculator.update(outputs, drafts)
        with self.timed("commit"):
            self.scheduler.finish_step(chunks)
        return outputs

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.phase_seconds[phase] += time.perf_counter() - start
