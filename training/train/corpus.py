"""A feature store as training reads it: checked once, split, then streamed in a shuffled order."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from forerun.core.errors import FeatureError
from forerun.training.store.reader import FeatureBatch, read_features
from forerun.training.train.examples import Example, examples_of
from forerun.training.train.teacher import Teacher

_HELD_SHARE, _HELD_TOKENS = 1 / 16, 8192  # whichever is less
_SHUFFLED_BYTES = 2 << 30  # of features in memory at once


@dataclass
class Cursor:
    """How far the stream has gone."""

    epoch: int = 0
    group: int = 0  # of files that are shuffled together
    example: int = 0


def _require_same_output(batch: FeatureBatch, output: Tensor, name: str) -> None:
    """Schema 1 has versions that only its writer understands, but it does have the output layer."""
    snapshot = batch.load_output_layer()
    if snapshot is None or not torch.equal(snapshot, output.cpu().to(snapshot.dtype)):
        raise FeatureError(
            f"feature batch {batch.path} comes from another model or weight version: its head snapshot is not the "
            f"output layer of {name!r}; use that model, or remove the batch"
        )


class Corpus:
    def __init__(
        self,
        folder: Path,
        teacher: Teacher,
        needs_taps: bool,
        max_length: int,
        hold_out: bool,
        tick: Callable[[], object],
    ) -> None:
        """Reads it all, so that a bad batch is refused before any training. `tick` is called for each."""
        model, output = teacher.identity, teacher.output
        self._max_length, self._model = max_length, model
        self.token_counts = torch.zeros(len(output), dtype=torch.int64)
        self.layer_ids: tuple[int, ...] = ()
        self.held_out: list[Example] = []
        self._cut = 1.0 if hold_out else 0.0  # examples with a lower lot are held out
        self._sizes: dict[Path, int] = {}
        self._kept: tuple[list[Path], list[Example]] = ([], [])
        lots, lengths, compared = [], [], set[Path]()
        for batch in read_features(folder):
            self._check(batch, output, needs_taps, compared)
            self.layer_ids, self._sizes[batch.path] = batch.manifest.layer_ids, batch.manifest.byte_count
            for example in examples_of(batch, max_length):
                if example.final.shape[1] != output.shape[1] or example.tokens.max() >= len(output):
                    raise FeatureError(
                        f"feature batch {batch.path} has a width or a token that {model.name!r} has not; remove it"
                    )
                lots.append(example.lot)
                lengths.append(len(example.tokens))
                self._hold_out(example)
                # Held-out replies have no say in the vocabulary, or they would be easier than new ones.
                if not (hold_out and example.lot < _HELD_SHARE):
                    replied = example.tokens[1:][example.supervised[:-1]]
                    self.token_counts.index_add_(0, replied, torch.ones_like(replied))
            tick()
        if len(set(lots)) < 1 + hold_out:
            raise FeatureError(
                f"{folder} holds replies to {len(set(lots))} prompts, which is too few; run `forerun collect` for more"
            )
        self.typical_length = int(np.quantile(lengths, 0.9))
        if self._cut > max(lots):
            self._cut = max(lots)
            self.held_out = [one for one in self.held_out if one.lot < self._cut]

    def _check(self, batch: FeatureBatch, output: Tensor, needs_taps: bool, compared: set[Path]) -> None:
        manifest = batch.manifest
        if needs_taps and not manifest.layer_ids:
            raise FeatureError(
                f"feature batch {batch.path} holds only the output layer's input, and this method needs tapped layers; "
                "run `forerun collect` with its name, into a new folder"
            )
        if self._sizes and manifest.layer_ids != self.layer_ids:
            raise FeatureError(
                f"feature batch {batch.path} holds the layers {list(manifest.layer_ids)}, and those before it "
                f"{list(self.layer_ids)}; keep them in separate folders"
            )
        if manifest.schema_version > 1:
            batch.require_model(self._model)
        elif (snapshot := batch.path.parent / manifest.head_snapshot_ref) not in compared:
            _require_same_output(batch, output, self._model.name)
            compared.add(snapshot)

    def _hold_out(self, example: Example) -> None:
        """Keep the lowest lots. The cut only falls as a store grows, so nothing once trained on is later held out."""
        if example.lot >= self._cut:
            return
        held = sorted([*self.held_out, example.detached()], key=lambda one: one.lot)
        for one, tokens in zip(held, accumulate(len(one.final) for one in held), strict=True):
            if one.lot > held[0].lot and (one.lot >= _HELD_SHARE or tokens > _HELD_TOKENS):
                self._cut = min(self._cut, one.lot)
        self.held_out = [one for one in held if one.lot < self._cut]

    def _load(self, paths: list[Path]) -> list[Example]:
        """Checked again, as files may have changed since."""
        if self._kept[0] != paths:
            self._kept = ([], [])  # or two groups would be in memory
            found = (one for path in paths for one in examples_of(FeatureBatch.open(path), self._max_length))
            self._kept = (paths, [one for one in found if one.lot >= self._cut])
        return self._kept[1]

    def in_order(self) -> Iterator[Example]:
        """Those that are not held out, once."""
        return (example for path in self._sizes for example in self._load([path]))

    def stream(self, seed: int, cursor: Cursor) -> Iterator[Example]:
        """The same without end, from the cursor on, which it advances."""
        count = min(-(-sum(self._sizes.values()) // _SHUFFLED_BYTES), len(self._sizes))
        while True:
            paths = random.Random(f"{seed} {cursor.epoch}").sample(list(self._sizes), len(self._sizes))
            while cursor.group < count:
                examples = self._load(sorted(paths[cursor.group :: count]))
                order = random.Random(f"{seed} {cursor.epoch} {cursor.group}").sample(
                    range(len(examples)), len(examples)
                )
                for index in order[cursor.example :]:
                    cursor.example += 1
                    yield examples[index].detached()
                cursor.group, cursor.example, examples = cursor.group + 1, 0, []
            cursor.epoch, cursor.group = cursor.epoch + 1, 0
