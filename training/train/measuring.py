"""Measures a head on held-out text, by playing out the passes that the engine would make."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from forerun.core.api.trainer import Attempt, Trainer, TrainingBatch
from forerun.core.errors import ConfigError


@dataclass(frozen=True)
class Evaluation:
    """How well a head drafted held-out text at one step of its training."""

    step: int
    seconds: float  # of training so far, over all runs
    tokens: int  # supervised ones that were trained on, repeats included
    training_loss: float | None  # since the last evaluation
    loss: float
    tokens_per_pass: float  # as `SpeculationStats` counts them, with whole drafts and the default acceptor
    acceptance: tuple[float, ...]  # by depth: the share of passes that accept so many drafted tokens

    def __str__(self) -> str:
        training = "" if self.training_loss is None else f" (training {self.training_loss:.3f})"
        depths = " ".join(f"{share:.0%}" for share in self.acceptance)
        return (
            f"step {self.step}, {self.seconds / 60:.1f} min, {self.tokens} tokens: held-out loss {self.loss:.3f}"
            f"{training}, {self.tokens_per_pass:.3f} tokens per pass, accepted by depth {depths}"
        )


def _passes(batch: TrainingBatch, attempt: Attempt, depth: int) -> Iterator[tuple[int, int]]:
    """Yield, for each pass that the engine would make, how many tokens it accepts and how many it emits."""
    if (shape := list(attempt.drafts.shape)) != [len(attempt.anchors), depth]:
        raise ConfigError(f"the trainer's drafts must have {depth} tokens for each anchor, not {shape}")
    rows, valid = batch.ahead(attempt.anchors, depth)
    right = ((attempt.drafts == batch.tokens.roll(-1)[rows]) & valid).cumprod(1).sum(1)
    accepted = dict(zip(attempt.anchors.tolist(), right.tolist(), strict=True))
    supervised = batch.supervised.tolist()
    row = 1
    while row < len(supervised):
        emitted = 1
        if supervised[row - 1] and supervised[row]:  # a reply's first token comes from its prompt's pass
            count = accepted.get(row, 0)
            emitted = count + supervised[row + count]
            yield count, emitted
        row += emitted


@torch.no_grad()
def measure(trainer: Trainer, batches: Iterable[TrainingBatch], depth: int) -> tuple[float, float, tuple[float, ...]]:
    """Return the `loss`, `tokens_per_pass` and `acceptance` of an `Evaluation`."""
    trainer.module.eval()
    counts = Counter[int]()  # by depth: the passes that accept at least that many tokens
    emitted = anchors = 0
    loss = 0.0
    for batch in batches:
        attempt = trainer.attempt(batch)
        loss += float(attempt.loss) * len(attempt.anchors)
        anchors += len(attempt.anchors)
        for accepted, tokens in _passes(batch, attempt, depth):
            counts.update(range(accepted + 1))
            emitted += tokens
    trainer.module.train()
    passes = max(counts[0], 1)
    return loss / max(anchors, 1), max(emitted / passes, 1), tuple(counts[one] / passes for one in range(1, depth + 1))
