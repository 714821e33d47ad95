"""The text that a run trains and measures on, and the layers of it that its trainer is shown."""

import zlib
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from tqdm import tqdm

from forerun.core.api.trainer import TrainingBatch
from forerun.core.errors import FeatureError
from forerun.training.options import TrainOptions
from forerun.training.train.corpus import Corpus
from forerun.training.train.examples import Example
from forerun.training.train.teacher import Teacher


class TrainingData:
    """A run's training and held-out examples, which it packs into batches on the device."""

    def __init__(self, options: TrainOptions, teacher: Teacher, needs_taps: bool, bar: tqdm) -> None:
        own, other = (path and path.expanduser().resolve() for path in (options.features, options.held_out))
        if own and other and (own.is_relative_to(other) or other.is_relative_to(own)):
            raise FeatureError(f"{options.held_out} would be trained on too; keep --held-out apart from --features")
        read = partial(Corpus, teacher=teacher, needs_taps=needs_taps, max_length=options.max_length, bar=bar)
        self.device, self.width = teacher.output.device, teacher.output.shape[1]
        self.corpus = read(options.features, hold_out=options.held_out is None)
        self._other = read(options.held_out, hold_out=False) if options.held_out else None
        stored = self.corpus.layer_ids
        self.taps = options.layer_ids or (stored if needs_taps else ())
        holds = f"{options.features} holds the layers {list(stored)}"
        if list(self.taps) != sorted(set(self.taps) & set(stored)):
            raise FeatureError(f"{holds}; --layer-ids must be some of those, in ascending order")
        if self._other and self._other.layer_ids != stored:
            raise FeatureError(f"{holds}, and {options.held_out} {list(self._other.layer_ids)}; collect the same ones")
        self._columns = [stored.index(tap) for tap in self.taps]  # where the wanted layers are among the stored ones

    def held_out(self) -> Iterable[Example]:
        return self._other.in_order() if self._other else self.corpus.held_out

    def pack(self, examples: Sequence[Example]) -> TrainingBatch:
        lengths = tuple(len(one.tokens) for one in examples)
        tokens = torch.cat([one.tokens for one in examples]).to(self.device)
        positions = torch.cat([torch.arange(length) for length in lengths]).to(self.device)
        hidden = torch.cat([one.hidden for one in examples]).to(self.device)[:, self._columns].flatten(1).float()
        supervised = torch.cat([one.supervised for one in examples]).to(self.device)
        final = torch.cat([one.final for one in examples]).to(self.device).float()
        final = final.new_zeros(len(tokens), final.shape[1]).index_put_((supervised,), final)
        return TrainingBatch(lengths, tokens, positions, hidden, final, supervised)

    def seed(self, key: str) -> None:
        """Seed the random numbers of the host and of this device, but of no other device."""
        torch.default_generator.manual_seed(zlib.crc32(key.encode()))
        if self.device.type == "cuda":
            torch.cuda.manual_seed(zlib.crc32(key.encode()))
