"""Turns stored sequences into the batches that a trainer is given."""

import dataclasses
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.core.api.trainer import TrainingBatch
from forerun.training.store.reader import FeatureBatch

_MOST_ROWS = 4  # in a batch, for each supervised token that it is meant to have


@dataclass(frozen=True)
class Example:
    """One sequence, or a piece of a long one, on the host and as it is stored."""

    lot: float  # from 0 to 1, by its prompt alone, so that all replies to one prompt are held out together
    tokens: Tensor  # [n]
    hidden: Tensor  # [n, layers, hidden_size]
    supervised: Tensor  # [n] bool
    final: Tensor  # [supervised, hidden_size]

    def detached(self) -> "Example":
        """A copy that does not keep the rest of its file in memory."""
        return dataclasses.replace(self, hidden=self.hidden.clone(), final=self.final.clone())


def _pieces(whole: Example, most: int) -> Iterator[Example]:
    """Each supervised row is in one piece, where at least a quarter of `most` rows precede it if as many exist."""
    rows, done = whole.supervised.nonzero()[:, 0], 0
    while done < len(rows):
        first, last = int(rows[done]), int(rows[-1])
        start = max(min(last + 2 - most, first - most // 4), 0)
        end = min(start + most, last + 2)
        own = rows[done:][rows[done:] < end - 1]
        supervised = torch.zeros(end - start, dtype=torch.bool).index_fill(0, own - start, True)
        if supervised[1:].any():  # a draft needs a row before it
            yield Example(
                whole.lot,
                whole.tokens[start:end],
                whole.hidden[start:end],
                supervised,
                whole.final[done : done + len(own)],
            )
        done += len(own)


def examples_of(batch: FeatureBatch, most: int) -> Iterator[Example]:
    """With at most `most` tokens each."""
    token_map, tensors = batch.manifest.token_map, batch.load()
    rows, width = token_map.sequence_offsets[-1], tensors.features.shape[1]
    selected = torch.tensor([token.packed_position for token in token_map.selected_tokens])
    lengths = [len(sequence.token_ids) for sequence in token_map.sequences]
    masks = torch.zeros(rows, dtype=torch.bool).index_fill(0, selected, True).split(lengths)
    taps = torch.empty(rows, 0, width) if tensors.taps is None else tensors.taps.view(rows, -1, width)
    finals = tensors.features.split([int(mask.sum()) for mask in masks])
    for sequence, hidden, mask, final in zip(token_map.sequences, taps.split(lengths), masks, finals, strict=True):
        lot = zlib.crc32(array("q", sequence.token_ids[: int(mask.byte().argmax()) + 1])) / 2**32
        yield from _pieces(Example(lot, torch.tensor(sequence.token_ids), hidden, mask, final), most)


def grouped(examples: Iterable[Example], tokens: int) -> Iterator[list[Example]]:
    """Into batches of about so many supervised tokens. It takes no example before it is needed."""
    group, supervised, rows = [], 0, 0
    for example in examples:
        group.append(example)
        supervised, rows = supervised + len(example.final), rows + len(example.tokens)
        if supervised >= tokens or rows >= _MOST_ROWS * tokens:
            yield group
            group, supervised, rows = [], 0, 0
    if group:
        yield group


def pack(examples: Sequence[Example], columns: Sequence[int], device: torch.device) -> TrainingBatch:
    """`columns` are the places of the wanted layers among the stored ones."""
    lengths = tuple(len(one.tokens) for one in examples)
    tokens, hidden, supervised, final = (
        torch.cat([getattr(one, name) for one in examples]).to(device)
        for name in ("tokens", "hidden", "supervised", "final")
    )
    positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
    spread = torch.zeros(len(tokens), final.shape[1], device=device).index_put_((supervised,), final.float())
    return TrainingBatch(lengths, tokens, positions, hidden[:, list(columns)].flatten(1).float(), spread, supervised)
