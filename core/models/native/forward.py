"""What the layers of one forward pass share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.core.attention.kv_cache import PagedKV
from forerun.core.device.hardware import zeros
from forerun.core.models.shard import WHOLE, Shard
from forerun.kernels.interface import AttentionMetadata, Kernels, Matrix


class Buffers:
    """A model's activations, at fixed addresses. Layers that ask for the same name and width share one buffer."""

    def __init__(self, kernels: Kernels, max_rows: int) -> None:
        self._kernels, self._max_rows = kernels, max_rows
        self._made: dict[tuple[str, int, int, torch.dtype | None], Tensor] = {}

    def get(self, name: str, count: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Recordings and graphs hold a buffer's address, so a larger pass than was planned for gets a new one."""
        rows = self._max_rows if count <= self._max_rows else 1 << (count - 1).bit_length()
        if (key := (name, rows, width, dtype)) not in self._made:
            self._made[key] = zeros((rows, width), dtype or self._kernels.dtype, self._kernels.device)
        return self._made[key][:count]


@dataclass(frozen=True)
class Pass:
    """One rank's view of a pass over some rows."""

    kernels: Kernels
    shard: Shard
    rows: AttentionMetadata
    kv: PagedKV
    buffers: Buffers
    storing: bool = False  # attention only fills the KV cache, and gives no result

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.buffers.get(name, len(self.rows.slots), width, dtype)

    def own(self, whole: Tensor, parts: Sequence[range]) -> Tensor:
        """Where this rank writes its columns of `whole`, until `shard.gather` puts them there."""
        return whole if self.shard is WHOLE else self.buffer("own", len(parts[self.shard.rank]))

    def linear(self, x: Tensor, matrix: Matrix, parts: Sequence[range], out: Tensor) -> None:
        """Compute this rank's outputs of a matrix, and gather the others'."""
        self.kernels.linear(x, matrix, own := self.own(out, parts))
        self.shard.gather(own, parts, out)
