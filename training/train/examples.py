"""Cuts stored sequences into training examples, and groups those into batches."""

import zlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from forerun.training.store.manifest import FEATURES, TAPS
from forerun.training.store.reader import FeatureBatch, Payload

_MOST_ROWS = 4  # in a batch, for each supervised token that it is meant to have


@dataclass(frozen=True)
class Example:
    """One sequence, or a piece of a long one, on the host and as it is stored."""

    prompt_hash: float  # from 0 to 1; it decides what is held out, so all replies to one prompt go together
    tokens: Tensor  # [n]
    hidden: Tensor  # [n, layers, hidden_size]
    supervised: Tensor  # [n] bool
    final: Tensor  # [supervised, hidden_size]
    payload: Payload
    row: int  # where `hidden` begins in the payload
    final_row: int  # and where `final` does

    def unloaded(self) -> "Example":
        """Return a copy whose states have only their shapes, and take no memory."""
        return replace(self, hidden=self.hidden.to("meta"), final=self.final.to("meta"))

    def loaded(self) -> "Example":
        """Return a copy whose states are read from the payload again."""
        spans = {FEATURES: slice(self.final_row, self.final_row + len(self.final))}
        spans |= {TAPS: slice(self.row, self.row + len(self.hidden))} if self.hidden.numel() else {}
        found = self.payload.rows(**spans)
        return replace(self, hidden=found.get(TAPS, torch.empty(0)).view(self.hidden.shape), final=found[FEATURES])


def _pieces(whole: Example, most: int) -> Iterator[Example]:
    """Cut a sequence into pieces that supervise each row once. Each begins with up to `most // 4` rows of context."""
    rows = whole.supervised.nonzero()[:, 0]
    done = 0
    while done < len(rows):
        first, last = int(rows[done]), int(rows[-1])
        start = max(min(last + 2 - most, first - most // 4), 0)
        end = min(start + most, last + 2)
        own = rows[done:][rows[done:] < end - 1]
        supervised = torch.zeros(end - start, dtype=torch.bool).index_fill(0, own - start, True)
        if supervised[1:].any():  # a draft needs a row before it
            final = whole.final[done : done + len(own)]
            piece = replace(whole, tokens=whole.tokens[start:end], hidden=whole.hidden[start:end], final=final)
            yield replace(piece, supervised=supervised, row=whole.row + start, final_row=whole.final_row + done)
        done += len(own)


def examples_of(batch: FeatureBatch, most: int) -> Iterator[Example]:
    """Load a batch, and yield its sequences in pieces of at most `most` tokens."""
    token_map, payload, tensors = batch.manifest.token_map, Payload(batch), batch.load()
    rows, width = token_map.sequence_offsets[-1], tensors.features.shape[1]
    selected = torch.tensor([token.packed_position for token in token_map.selected_tokens])
    lengths = [len(sequence.token_ids) for sequence in token_map.sequences]
    masks = torch.zeros(rows, dtype=torch.bool).index_fill(0, selected, True).split(lengths)
    taps = torch.empty(rows, 0, width) if tensors.taps is None else tensors.taps.view(rows, -1, width)
    finals = tensors.features.split([int(mask.sum()) for mask in masks])
    row = final_row = 0
    for sequence, hidden, mask, final in zip(token_map.sequences, taps.split(lengths), masks, finals, strict=True):
        prompt_hash = zlib.crc32(array("q", sequence.token_ids[: int(mask.byte().argmax()) + 1])) / 2**32
        tokens = torch.tensor(sequence.token_ids)
        yield from _pieces(Example(prompt_hash, tokens, hidden, mask, final, payload, row, final_row), most)
        row, final_row = row + len(hidden), final_row + len(final)


def grouped(examples: Iterable[Example], tokens: int) -> Iterator[list[Example]]:
    """Group examples into batches of about `tokens` supervised tokens, reading no example before it is needed."""
    group = []
    supervised = rows = 0
    for example in examples:
        group.append(example)
        supervised += len(example.final)
        rows += len(example.tokens)
        if supervised >= tokens or rows >= _MOST_ROWS * tokens:
            yield group
            group = []
            supervised = rows = 0
    if group:
        yield group
