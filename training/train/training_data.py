"""The text that a run trains and measures on, and the layers of it that its trainer is shown."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from forerun.core.api.trainer import TrainingBatch
from forerun.core.errors import FeatureError
from forerun.training.options import TrainOptions
from forerun.training.train.corpus import Corpus
from forerun.training.train.examples import Example, pack
from forerun.training.train.teacher import Teacher


class TrainingData:
    def __init__(self, options: TrainOptions, teacher: Teacher, needs_taps: bool, tick: Callable[[], object]) -> None:
        own, other = (path and path.expanduser().resolve() for path in (options.features, options.held_out))
        if own and other and (own.is_relative_to(other) or other.is_relative_to(own)):
            raise FeatureError(f"{options.held_out} would be trained on too; keep --held-out apart from --features")
        read = partial(Corpus, teacher=teacher, needs_taps=needs_taps, max_length=options.max_length, tick=tick)
        self.device, self.corpus = teacher.output.device, read(options.features, hold_out=options.held_out is None)
        self._other = read(options.held_out, hold_out=False) if options.held_out else None
        stored = self.corpus.layer_ids
        self.taps = options.layer_ids or (stored if needs_taps else ())
        holds = f"{options.features} holds the layers {list(stored)}"
        if list(self.taps) != sorted(set(self.taps) & set(stored)):
            raise FeatureError(f"{holds}; --layer-ids must be some of those, in ascending order")
        if self._other and self._other.layer_ids != stored:
            raise FeatureError(f"{holds}, and {options.held_out} {list(self._other.layer_ids)}; collect the same ones")
        self._columns = [stored.index(tap) for tap in self.taps]

    def held_out(self) -> Iterable[Example]:
        return self._other.in_order() if self._other else self.corpus.held_out

    def pack(self, examples: Sequence[Example]) -> TrainingBatch:
        return pack(examples, self._columns, self.device)

    def seed(self, key: str) -> None:
        """Of the host and this device alone."""
        torch.default_generator.manual_seed(zlib.crc32(key.encode()))
        if self.device.type == "cuda":
            torch.cuda.manual_seed(zlib.crc32(key.encode()))
