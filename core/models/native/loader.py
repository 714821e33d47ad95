"""Packs the share of a model's weights that one rank holds."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from operator import getitem
from typing import Any, Literal

import torch
from torch import Tensor

from forerun.core.models.native.source import OUTPUT
from forerun.core.models.shard import Shard, divide_outputs
from forerun.kernels.interface import Kernels, Matrix, Norm
from forerun.kernels.quantised import Weight

# What a norm multiplies by: its stored weight after rounding, as in Llama; or that weight, or 1 more, in float32.
NormForm = Literal["w", "float32 w", "1+w"]


@dataclass
class Loader:
    """Every rank asks for the same tensors in the same order. `parts` always lists each rank's rows of a tensor."""

    kernels: Kernels
    shard: Shard
    source: Any  # a `Source` on rank 0, and None on the others
    hidden_size: int
    eps: float
    max_context: int
    norms: NormForm = "w"
    _kv_layers: int = 0
    _state_layers: int = 0
    rotary_tables: dict[tuple[int, str | None], Tensor] = field(default_factory=dict)

    def divide(self, outputs: int) -> list[range]:
        return divide_outputs(outputs, self.shard.size)

    def everywhere(self, count: int) -> list[range]:
        """The `parts` that give all rows to every rank."""
        return [range(count)] * self.shard.size

    def next_kv_layer(self) -> int:
        """Claim the next layer of the KV cache, and return its index."""
        self._kv_layers += 1
        return self._kv_layers - 1

    def next_state_layer(self) -> int:
        """Claim the storage of the next recurrent layer, and return its index."""
        self._state_layers += 1
        return self._state_layers - 1

    def in_float32(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.kernels.device, torch.float32, copy=True).contiguous()

    def vector(self, name: str, parts: Sequence[range]) -> Tensor:
        return self.shard.deal(lambda: self.source.reader.tensor(name, (parts[-1].stop,)), parts)

    def rows(self, name: str, parts: Sequence[range], inputs: int) -> Weight:
        shape = (parts[-1].stop, inputs)
        return self.shard.deal(lambda: self.source.reader.matrix(name, shape, vocabulary=name == OUTPUT), parts)

    def norm(self, module: str, width: int) -> Norm:
        weight, form = self.vector(f"{module}.weight", self.everywhere(width)), self.norms
        weight = weight.to(self.kernels.device, self.kernels.dtype if form == "w" else torch.float32, copy=True)
        return Norm(weight.contiguous() + 1 if form == "1+w" else weight.contiguous(), self.eps)

    def bare_norm(self, width: int) -> Norm:
        """A norm that has no weight."""
        return Norm(torch.ones(width, dtype=torch.float32, device=self.kernels.device), self.eps)

    def linear(self, prefix: str, modules: Mapping[str, Sequence[range]], inputs: int, bias: bool = False) -> Matrix:
        """Fuse linear modules into one matrix."""
        weights = [self.rows(f"{prefix}.{module}.weight", parts, inputs) for module, parts in modules.items()]
        biases = [self.vector(f"{prefix}.{module}.bias", parts) for module, parts in modules.items() if bias]
        return self.kernels.pack_fused(weights, torch.cat(biases) if bias else None)

    def stacked(self, name: str, modules: Collection[Sequence[range]], inputs: int) -> Matrix:
        """Like `linear`, for modules that are stored one above the other in a single matrix."""
        starts = [0, *accumulate(parts[-1].stop for parts in modules)]
        whole = self.source and self.source.reader.matrix(f"{name}.weight", (starts[-1], inputs))
        reads: Iterable[Callable[[], Any]] = (partial(getitem, whole, slice(*ends)) for ends in pairwise(starts))
        return self.kernels.pack_fused([self.shard.deal(*pair) for pair in zip(reads, modules, strict=True)])

    def skip(self, prefix: str) -> None:
        """Say that tensors whose names begin so may be stored although they are of no use."""
        if self.source:
            self.source.skipped.append(prefix)

    def rotary_table(self, dim: int, layer_type: str | None = None) -> Tensor:
        if (key := (dim, layer_type)) not in self.rotary_tables:
            table = self.shard.deal(lambda: self.source.rotary_table(*key), self.everywhere(self.max_context))
            self.rotary_tables[key] = table.to(self.kernels.device)
        return self.rotary_tables[key]

    def tables(self, vocab_size: int, tied: bool) -> tuple[Matrix | None, Matrix]:
        """The embedding, which only rank 0 holds, and the output layer, whose share there a tied embedding contains."""
        source, kernels, parts = self.source, self.kernels, self.divide(vocab_size)
        if not source:
            return None, kernels.pack(self.rows(OUTPUT, parts, self.hidden_size))
        table = source.reader.matrix(source.tables[0], (vocab_size, self.hidden_size), vocabulary=True)
        embedding = kernels.pack(table)
        if tied:
            return embedding, kernels.first_outputs(embedding, len(self.shard.deal(lambda: table, parts)))
        table = None  # freed before the output layer is read
        return embedding, kernels.pack(self.rows(OUTPUT, parts, self.hidden_size))
