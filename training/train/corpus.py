"""A feature store as training reads it: checked once, split, then streamed in a shuffled order."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from forerun.core.errors import FeatureError
from forerun.training.store.reader import FeatureBatch, read_features
from forerun.training.train.examples import Example, examples_of
from forerun.training.train.holding_out import HELD_SHARE, HeldOut
from forerun.training.train.teacher import Teacher

_SHUFFLED_BYTES = 2 << 30  # of features that are shuffled together; only their tokens are kept in memory


@dataclass
class Cursor:
    """A position in the shuffled stream of examples."""

    epoch: int = 0
    group: int = 0  # of files that are shuffled together
    example: int = 0


class Corpus:
    """A feature store's examples, split into those to train on and those that are held out."""

    def __init__(
        self, folder: Path, teacher: Teacher, *, needs_taps: bool, max_length: int, hold_out: bool, bar: tqdm
    ) -> None:
        """Read the whole store, so that a bad batch is refused before any training. `bar` is redrawn meanwhile."""
        model, output = teacher.identity, teacher.output
        self._max_length = max_length
        self.token_counts = torch.zeros(len(output), dtype=torch.int64)
        self.layer_ids: tuple[int, ...] = ()
        self.held_out = HeldOut(cut=1.0 if hold_out else 0.0)
        self._sizes: dict[Path, int] = {}
        self._loaded: tuple[list[Path], list[Example]] = ([], [])
        hashes, lengths = set[float](), []
        compared = set[Path]()  # the output layer snapshots that have been checked
        for batch in read_features(folder):
            self._check(batch, teacher, needs_taps, compared)
            self.layer_ids = batch.manifest.layer_ids
            self._sizes[batch.path] = batch.manifest.byte_count
            for example in examples_of(batch, max_length):
                if example.final.shape[1] != output.shape[1] or example.tokens.max() >= len(output):
                    raise FeatureError(
                        f"feature batch {batch.path} has a width or a token that {model.name!r} has not; remove it"
                    )
                hashes.add(example.prompt_hash)
                lengths.append(len(example.tokens))
                self.held_out.offer(example.unloaded())
                # Held-out replies have no say in the vocabulary, or they would be easier than new ones.
                if not (hold_out and example.prompt_hash < HELD_SHARE):
                    replied = example.tokens[1:][example.supervised[:-1]]
                    self.token_counts.index_add_(0, replied, torch.ones_like(replied))
            bar.update(0)
        if len(hashes) < 1 + hold_out:
            raise FeatureError(
                f"{folder} holds replies to {len(hashes)} prompts, which is too few; run `forerun collect` for more"
            )
        self.typical_length = int(np.quantile(lengths, 0.9))
        self.held_out.cut = min(self.held_out.cut, max(hashes))  # at least one prompt is left to train on

    def _check(self, batch: FeatureBatch, teacher: Teacher, needs_taps: bool, compared: set[Path]) -> None:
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
            batch.require_model(teacher.identity)
        elif (snapshot := batch.path.parent / manifest.head_snapshot_ref) not in compared:
            # Only its writer understands the versions of schema 1, so such a batch is checked by its output layer.
            weight = batch.load_output_layer()
            if weight is None or not torch.equal(weight, teacher.output.cpu().to(weight.dtype)):
                raise FeatureError(
                    f"feature batch {batch.path} comes from another model or weight version: its head snapshot is not "
                    f"the output layer of {teacher.identity.name!r}; use that model, or remove the batch"
                )
            compared.add(snapshot)

    def _load(self, paths: list[Path]) -> list[Example]:
        """List the training examples of some batches, which are checked again, as their files may have changed."""
        if self._loaded[0] != paths:
            found = (one for path in paths for one in examples_of(FeatureBatch.open(path), self._max_length))
            self._loaded = (paths, [one.unloaded() for one in found if one.prompt_hash >= self.held_out.cut])
        return self._loaded[1]

    def in_order(self) -> Iterator[Example]:
        """Yield each example that is not held out, once."""
        return (example.loaded() for path in self._sizes for example in self._load([path]))

    def stream(self, seed: int, cursor: Cursor) -> Iterator[Example]:
        """Yield the same examples shuffled and without end, starting from `cursor` and advancing it."""
        count = min(-(-sum(self._sizes.values()) // _SHUFFLED_BYTES), len(self._sizes))
        while True:
            paths = random.Random(f"{seed} {cursor.epoch}").sample(list(self._sizes), len(self._sizes))
            while cursor.group < count:
                examples = self._load(sorted(paths[cursor.group :: count]))
                rng = random.Random(f"{seed} {cursor.epoch} {cursor.group}")
                for index in rng.sample(range(len(examples)), len(examples))[cursor.example :]:
                    cursor.example += 1
                    yield examples[index].loaded()
                cursor.group, cursor.example = cursor.group + 1, 0
            cursor.epoch, cursor.group = cursor.epoch + 1, 0
