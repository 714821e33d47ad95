"""The training loop: steps, evaluations, checkpoints and publication, until the run's minutes or steps are spent."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from tqdm import tqdm

from forerun.core.api.trainer import Trainer
from forerun.core.device.hardware import multiplies_bfloat16
from forerun.core.errors import ConfigError
from forerun.training.options import DEFAULT_MINUTES, TrainOptions
from forerun.training.train.checkpointer import Checkpointer, Progress
from forerun.training.train.corpus import Cursor
from forerun.training.train.examples import Example, grouped
from forerun.training.train.measuring import Evaluation, measure
from forerun.training.train.optimiser import Optimiser
from forerun.training.train.training_data import TrainingData

_WARM_UP_STEPS = 8
_DECAYING = 0.8  # the last part of a run, over which the learning rate falls to 0
_EVALUATIONS, _EVALUATION_SECONDS = 6, 600  # a run is evaluated at least this many times, and at least this often
_CHECKPOINT_SECONDS = 60
_DIVERGED = 2  # a loss above this many times the very first one, plus 1, has diverged


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Delay Ctrl-C and SIGTERM until the block ends, so that no checkpoint holds half a step."""
    caught: list[int] = []
    on_main = threading.current_thread() is threading.main_thread()
    kinds = [kind for kind in (signal.SIGINT, signal.SIGTERM) if on_main and callable(signal.getsignal(kind))]
    before = {kind: signal.signal(kind, lambda number, _: caught.append(number)) for kind in kinds}
    try:
        yield
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
        for number in caught[:1]:
            signal.raise_signal(number)


@dataclass
class Loop:
    """One training run, new or resumed."""

    options: TrainOptions
    data: TrainingData
    trainer: Trainer
    optimiser: Optimiser
    progress: Progress
    checkpointer: Checkpointer
    bar: tqdm
    _losses: list[float] = field(default_factory=list)

    @property
    def _done(self) -> float:
        """The share of this run that is over."""
        if self.options.steps:
            return self.progress.run_steps / self.options.steps
        return self.progress.run_seconds / 60 / (self.options.minutes or DEFAULT_MINUTES)

    def _precision(self, measuring: bool = False) -> torch.autocast:
        """A CPU measures in float32, as its engine drafts."""
        device = self.data.device
        wanted = device.type != "cpu" or (self.trainer.cpu_autocast and not measuring)
        return torch.autocast(
            device.type, torch.bfloat16, enabled=wanted and multiplies_bfloat16(device, self.data.width)
        )

    def _say(self, line: str) -> None:
        if not self.bar.disable:
            self.bar.write(line, sys.stderr)

    def _step(self, examples: Sequence[Example], cursor: Cursor) -> None:
        progress, options = self.progress, self.options
        self.data.seed(f"{options.seed} {progress.step}")  # so that a resumed run draws what it would have
        batch = self.data.pack(examples)
        with self._precision():
            loss = self.trainer.attempt(batch).loss
        loss.backward()
        if not math.isfinite(value := float(loss.detach())):
            raise self._diverged(value)
        share = min((progress.run_steps + 1) / _WARM_UP_STEPS, (1 - self._done) / _DECAYING, 1)
        with _uninterrupted():
            self.optimiser.step(options.learning_rate * share)
            progress.step, progress.run_steps = progress.step + 1, progress.run_steps + 1
            progress.tokens += sum(len(one.final) for one in examples)
            progress.cursor = replace(cursor)
        self._losses.append(value)
        self.bar.set_postfix_str(f"step {progress.step}, epoch {cursor.epoch + 1}, loss {value:.3f}", False)

    def _measure(self, training_loss: float | None = None) -> Evaluation:
        with self._precision(measuring=True):
            batches = map(self.data.pack, grouped(self.data.held_out(), self.options.batch_tokens))
            figures = measure(self.trainer, batches, self.options.num_speculative_tokens)
        return Evaluation(self.progress.step, self.progress.seconds, self.progress.tokens, training_loss, *figures)

    def _evaluate(self) -> Evaluation:
        losses, self._losses = self._losses, []
        self.progress.history.append(found := self._measure(sum(losses) / len(losses) if losses else None))
        self._say(str(found))
        return found

    def _publish_if_best(self) -> None:
        found, best = self._evaluate(), self.progress.best
        if not found.loss <= _DIVERGED * self.progress.history[0].loss + 1:
            raise self._diverged(found.loss)
        if best is None or (found.tokens_per_pass, -found.loss) >= (best.tokens_per_pass, -best.loss):
            self.checkpointer.publish(self.progress, self.trainer.module.state_dict())
            self.progress.best = found

    def _save(self) -> None:
        self.checkpointer.save(self.progress, module=self.trainer.module.state_dict(), optimiser=self.optimiser.state())

    def _diverged(self, loss: float) -> ConfigError:
        """Go back to the published head, as diverged weights never recover, and return the error to raise."""
        if (published := self.checkpointer.published(self.progress)) is None:
            self.checkpointer.forget()
        else:
            self.trainer.module.load_state_dict(published)
            self.optimiser.reset()
            self.progress.run_steps, self.progress.run_seconds = 0, 0.0
            self._save()
        return ConfigError(
            f"the loss rose to {loss:.3g} by step {self.progress.step}, so training has gone back to "
            f"{'its best head' if published else 'the start'}; run it again with a lower --learning-rate"
        )

    def _begin(self) -> None:
        progress, module = self.progress, self.trainer.module
        best, progress.best = progress.best, None
        if progress.step:
            self._say(f"Resuming from step {progress.step} in {self.checkpointer.work}")
        if published := self.checkpointer.published(progress):  # measured afresh, as the held-out text may have changed
            latest = {name: tensor.clone() for name, tensor in module.state_dict().items()}
            module.load_state_dict(published)
            found = self._measure()
            progress.best = replace(
                best or found, loss=found.loss, tokens_per_pass=found.tokens_per_pass, acceptance=found.acceptance
            )
            module.load_state_dict(latest)
        self._evaluate()
        self._save()

    def _train(self) -> None:
        cursor = replace(self.progress.cursor)
        batches = grouped(self.data.corpus.stream(self.options.seed, cursor), self.options.batch_tokens)
        evaluated = saved = clock = time.monotonic()
        interval: float = _CHECKPOINT_SECONDS
        while (evaluations := int(self._done * _EVALUATIONS)) < _EVALUATIONS:
            self._step(next(batches), cursor)
            before, clock = clock, time.monotonic()
            self.progress.seconds += clock - before
            self.progress.run_seconds += clock - before
            self.bar.update(min(self._done, 1) - self.bar.n)
            if self._done >= 1:
                return
            if due := int(self._done * _EVALUATIONS) > evaluations or clock - evaluated > _EVALUATION_SECONDS:
                self._publish_if_best()
                evaluated = clock
            if due or clock - saved > interval:
                saved = time.monotonic()
                self._save()
                interval = max(_CHECKPOINT_SECONDS, 20 * (time.monotonic() - saved))  # a large head saves slowly

    def run(self) -> Evaluation:
        """Train, and return the evaluation of the head that is published."""
        self._begin()
        try:
            self._train()
            self._publish_if_best()
        except KeyboardInterrupt:
            self._save()
            raise
        self.progress.run_steps, self.progress.run_seconds = 0, 0.0
        self._save()
        assert self.progress.best
        return self.progress.best
