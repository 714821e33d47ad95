"""A pass of plain decoding that was queued before its step was scheduled."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from forerun.core.device.transfer import integers, upload
from forerun.core.worker.input_batch import InputBatch


def first_rows(table: Tensor, rows: list[int], count: int) -> Tensor:
    """Return `count` rows of `table`: the given ones, and then any. Nothing is copied if they are in place already."""
    if rows == list(range(len(rows))):
        return table[:count]
    return table[upload(integers(rows + [0] * (count - len(rows))), table.device)]


@dataclass(frozen=True)
class QueuedPass:
    """A pass with one row for each request, whose results are in the raw logits."""

    rows: Mapping[tuple[int, int], int]  # by slot and position
    positions: Tensor

    def claim(self, batch: InputBatch, logits: Tensor) -> Tensor | None:
        """If the pass holds all of the batch's rows, put their `logits` in its order and return their positions."""
        keys = [(chunk.completion.slot, chunk.start) for chunk in batch.chunks]
        if batch.drafts or not batch.decoding or not all(key in self.rows for key in keys):
            return None
        rows = [self.rows[key] for key in keys]
        if len(rows) < len(self.rows):  # the other requests have stopped
            logits[: len(rows)] = first_rows(logits, rows, len(rows))
        return first_rows(self.positions, rows, batch.sampled_rows)
