"""A decoder, described in plain values that can be sent to another rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import Tensor

from forerun.core.attention.states import paged, recurrent
from forerun.core.models.native.forward import Pass
from forerun.core.models.native.loader import Loader, NormForm
from forerun.core.models.shard import divide_outputs
from forerun.kernels.interface import KVShape

# A loaded layer: `run(step, x, out)` fills `out` from the normed `x`, both [T, hidden]. It may only call kernels and
# gathers, on buffers of the step, as those calls are recorded once and then replayed.
Run = Callable[[Pass, Tensor, Tensor], None]


@dataclass(frozen=True)
class Description:
    """A value whose fields are numbers, text, sequences and other descriptions."""

    _kinds: ClassVar[dict[str, type["Description"]]] = {}

    def __init_subclass__(cls) -> None:
        cls._kinds[cls.__name__] = cls


def to_json(value: Any) -> Any:
    if isinstance(value, Description):
        return {type(value).__name__: [to_json(getattr(value, field.name)) for field in fields(value)]}
    return [to_json(one) for one in value] if isinstance(value, list | tuple) else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        [(name, values)] = value.items()
        kind = Description._kinds[name]
        return kind(**{field.name: from_json(one) for field, one in zip(fields(kind), values, strict=True)})
    return tuple(map(from_json, value)) if isinstance(value, list) else value


@dataclass(frozen=True)
class Layer(Description, ABC):
    """Attention, an MLP or the like. A rank computes some of each matrix's outputs, so no sum is ever divided."""

    name: str  # the prefix of its tensors' names
    has_experts: ClassVar[bool] = False

    @property
    @abstractmethod
    def most_ranks(self) -> int:
        """How many ranks it has work for."""

    @abstractmethod
    def weights(self, hidden: int, rank: int, ranks: int) -> int:
        """Count the numbers in a rank's matrices."""

    def kv_layers(self, rank: int, ranks: int) -> tuple[KVShape, ...]:
        """What it adds to a rank's KV cache."""
        return ()

    @abstractmethod
    def load(self, loader: Loader) -> Run: ...


@dataclass(frozen=True)
class Residual(Description):
    """A layer that reads the residual stream through a norm, and adds its result to it."""

    norm: str | None  # if None, the layer reads the stream itself
    layer: Layer
    post_norm: str | None = None  # of the result, before it is added
    scalar: str | None = None  # a tensor of one number, which multiplies the sum


@dataclass(frozen=True)
class PerLayerEmbedding(Description):
    """A second, narrow embedding of each token for each block, made on rank 0 from a table and the first embedding."""

    width: int
    blocks: int


@dataclass(frozen=True)
class Architecture(Description):
    """A whole decoder. A *block* is what transformers calls a decoder layer, and what a tap counts."""

    vocab_size: int
    hidden_size: int
    eps: float
    tied: bool
    blocks: Sequence[Sequence[Residual]]
    norms: NormForm = "w"
    final_norm: str = "norm"
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    per_layer: PerLayerEmbedding | None = None

    def _layers(self) -> Iterator[Layer]:
        return (one.layer for block in self.blocks for one in block)

    @property
    def has_experts(self) -> bool:
        return any(layer.has_experts for layer in self._layers())

    @property
    def most_ranks(self) -> int:
        return min(self.vocab_size, self.hidden_size, *(layer.most_ranks for layer in self._layers()))

    def kv_layers(self, rank: int = 0, ranks: int = 1) -> tuple[KVShape, ...]:
        """The attention layers, and then the recurrent ones."""
        shapes = [shape for layer in self._layers() for shape in layer.kv_layers(rank, ranks)]
        return paged(shapes) + recurrent(shapes)

    def weights(self, rank: int = 0, ranks: int = 1) -> int:
        """Count the numbers in a rank's matrices."""
        own = len(divide_outputs(self.vocab_size, ranks)[rank])
        tables = own if rank else self.vocab_size + own * (not self.tied)
        count = tables * self.hidden_size + sum(one.weights(self.hidden_size, rank, ranks) for one in self._layers())
        if self.per_layer and not rank:
            count += (self.vocab_size + self.hidden_size) * self.per_layer.width * self.per_layer.blocks
        return count
