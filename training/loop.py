"""The training loop: steps, evaluations, checkpoints and publication, until the run's minutes or steps are spent."""

import dataclasses
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from tqdm import tqdm

from forerun.core.errors import ConfigError
from forerun.core.protocol.trainer import Trainer
from forerun.training.course import Course
from forerun.training.examples import Example, grouped
from forerun.training.keeping import Keeper, Progress
from forerun.training.measuring import Evaluation, measure
from forerun.training.optimiser import Optimiser
from forerun.training.options import DEFAULT_MINUTES, TrainOptions

_WARM_UP_STEPS = 8
_DECAYING = 0.8  # the last part of a run, over which the learning rate falls to 0
_EVALUATIONS, _EVALUATION_SECONDS = 6, 600  # at least so many in a run, and so often
_CHECKPOINT_SECONDS = 60


@dataclass
class Loop:
    options: TrainOptions
    course: Course
    trainer: Trainer
    optimiser: Optimiser
    progress: Progress
    keeper: Keeper
    bar: tqdm
    _losses: list[float] = field(default_factory=list)

    @property
    def _done(self) -> float:
        """The share of this run that is over."""
        if self.options.steps:
            return self.progress.run_steps / self.options.steps
        return self.progress.run_seconds / 60 / (self.options.minutes or DEFAULT_MINUTES)

    def _precision(self) -> torch.autocast:
        kind = self.course.device.type
        return torch.autocast(kind, torch.bfloat16, enabled=kind == "cuda" and torch.cuda.is_bf16_supported(False))

    def _step(self, examples: Sequence[Example]) -> None:
        progress, options = self.progress, self.options
        self.course.seed(f"{options.seed} {progress.step}")  # so that a resumed run draws what it would have
        with self._precision():
            loss = self.trainer.attempt(self.course.pack(examples)).loss
        loss.backward()
        if not math.isfinite(value := float(loss.detach())):
            raise ConfigError(
                f"the loss became {value} at step {progress.step}; run it again with a lower --learning-rate"
            )
        share = min((progress.run_steps + 1) / _WARM_UP_STEPS, (1 - self._done) / _DECAYING, 1)
        self.optimiser.step(options.learning_rate * share)
        self._losses.append(value)
        progress.step, progress.run_steps = progress.step + 1, progress.run_steps + 1
        progress.tokens += sum(len(one.final) for one in examples)
        self.bar.set_postfix_str(f"step {progress.step}, epoch {progress.cursor.epoch + 1}, loss {value:.3f}", False)

    def _evaluate(self) -> Evaluation:
        progress, losses, self._losses = self.progress, self._losses, []
        with self._precision():
            batches = map(self.course.pack, grouped(self.course.held_out(), self.options.batch_tokens))
            figures = measure(self.trainer, batches, self.options.num_speculative_tokens)
        mean = sum(losses) / len(losses) if losses else None
        progress.history.append(found := Evaluation(progress.step, progress.seconds, progress.tokens, mean, *figures))
        if not self.bar.disable:
            self.bar.write(str(found), sys.stderr)
        return found

    def _publish_if_best(self) -> None:
        found, best = self._evaluate(), self.progress.best
        if best is None or (found.tokens_per_pass, -found.loss) >= (best.tokens_per_pass, -best.loss):
            self.keeper.publish(self.progress.config, self.trainer.module.state_dict())
            self.progress.best = found

    def _save(self) -> None:
        self.keeper.save(self.progress, module=self.trainer.module.state_dict(), optimiser=self.optimiser.state())

    def _begin(self) -> None:
        progress, first = self.progress, self._evaluate()
        text = repr(sum(example.lot for example in self.course.held_out()))
        if not self.keeper.has_published(progress.config):
            progress.best = None
        elif progress.held_out != text:  # figures from other text do not compare
            progress.best = first
        progress.held_out = text
        self._save()

    def _go_on(self) -> None:
        progress, cursor, clock = self.progress, dataclasses.replace(self.progress.cursor), time.monotonic()
        batches = grouped(self.course.corpus.stream(self.options.seed, cursor), self.options.batch_tokens)
        evaluated, saved, interval = clock, clock, float(_CHECKPOINT_SECONDS)
        while (stage := int(self._done * _EVALUATIONS)) < _EVALUATIONS:
            self._step(next(batches))
            before, clock, progress.cursor = clock, time.monotonic(), dataclasses.replace(cursor)
            progress.seconds += clock - before
            progress.run_seconds += clock - before
            self.bar.update(min(self._done, 1) - self.bar.n)
            if self._done >= 1:
                return
            if due := int(self._done * _EVALUATIONS) > stage or clock - evaluated > _EVALUATION_SECONDS:
                self._publish_if_best()
                evaluated = clock
            if due or clock - saved > interval:
                saved = time.monotonic()
                self._save()
                interval = max(_CHECKPOINT_SECONDS, 20 * (time.monotonic() - saved))  # a large one takes a while

    def run(self) -> Evaluation:
        """Returns the figures of the head that is published."""
        self._begin()
        try:
            self._go_on()
        except KeyboardInterrupt:
            self._save()
            raise
        self._publish_if_best()
        self.progress.run_steps, self.progress.run_seconds = 0, 0.0
        self._save()
        assert self.progress.best
        return self.progress.best
