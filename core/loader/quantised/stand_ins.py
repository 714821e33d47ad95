"""Lets transformers build a model around quantised matrices without ever holding them as floats."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.core.errors import ModelError
from forerun.core.loader.quantised.format import undescribed
from forerun.kernels.quantised import Quantised, Weight

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")
# The stack that transformers keeps a layer's experts in, and the modules of each that are joined in it.
_STACKS = {
    ("gate_up_proj",): "gate_up_proj",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "gate_up_proj",
    ("down_proj",): "down_proj",
    ("w2",): "down_proj",
}


@dataclass(frozen=True)
class _StandIn:
    """A tensor of one repeated number, and the stored matrices that it stands for."""

    tensor: Tensor
    names: Sequence[Sequence[str]]  # for each expert, or for the one matrix: the parts to join


class StandIns:
    """Gives transformers a state dict in which a quantised matrix takes no memory, and reads it later."""

    def __init__(self, subject: str, readers: Mapping[str, Callable[[], Weight]], dtype: torch.dtype) -> None:
        self._subject, self._readers, self._dtype = subject, readers, dtype
        self._by_address: dict[int, _StandIn] = {}

    def _make(self, shape: Sequence[int], names: Sequence[Sequence[str]]) -> Tensor:
        tensor = torch.full((), torch.nan, dtype=self._dtype).expand(shape)  # NaN, so that no two look tied
        self._by_address[tensor.data_ptr()] = _StandIn(tensor, names)
        return tensor

    def state(self, transposed_experts: bool | None, widened: Collection[str] = ()) -> dict[str, Tensor]:
        """Read the checkpoint, with stand-ins for all but the `widened`.

        Experts are stacked, unless `transposed_experts` is None because the model has no stacks that can be packed.
        """
        self._by_address.clear()
        state = {} if transposed_experts is None else self._stacks(transposed_experts, widened)
        stacked = {name for one in self._by_address.values() for parts in one.names for name in parts}
        for name in (name for name in self._readers if name not in stacked):
            if isinstance(weight := self._readers[name](), Quantised):
                weight = weight.widen().to(self._dtype) if name in widened else self._make(weight.shape, [[name]])
            elif weight.is_floating_point() and weight.itemsize == 1:
                raise undescribed(self._subject, name, weight.dtype)
            state[name] = weight
        return state

    def _stacks(self, transposed: bool, widened: Collection[str]) -> dict[str, Tensor]:
        counts, modules = defaultdict[str, int](int), defaultdict[str, set[str]](set)
        for found in filter(None, (_EXPERT.fullmatch(name) for name in self._readers if name not in widened)):
            counts[found[1]] = max(counts[found[1]], int(found[2]) + 1)
            modules[found[1]].add(found[3])
        state = {}
        for prefix, count in counts.items():
            for parts in filter(modules[prefix].intersection, _STACKS):
                names = [[f"{prefix}.{expert}.{part}.weight" for part in parts] for expert in range(count)]
                first = [self._read(name).shape for name in names[0]]
                shape = (sum(outputs for outputs, _ in first), first[0][1])
                state[f"{prefix}.{_STACKS[parts]}"] = self._make((count, *shape[:: -1 if transposed else 1]), names)
        return state

    def _read(self, name: str, shape: torch.Size | None = None) -> Weight:
        if name not in self._readers:
            raise ModelError(f"{self._subject} lacks the tensor {name!r}; it must be a whole language model")
        if (weight := self._readers[name]()).shape != (shape or weight.shape):
            problem = f"stores {name!r} as {list(weight.shape)}, unlike that layer's first expert"
            raise ModelError(f"{self._subject} {problem}; download it again")
        return weight

    def lost(self, parameters: Collection[Tensor]) -> set[str]:
        """Name the matrices whose stand-ins are not among a model's parameters, as transformers has rearranged them."""
        kept = {(one.data_ptr(), one.shape) for one in parameters}
        gone = (one for address, one in self._by_address.items() if (address, one.tensor.shape) not in kept)
        return {name for one in gone for parts in one.names for name in parts}

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter.data_ptr() in self._by_address

    def read(self, parameter: Tensor) -> Iterator[list[Weight]]:
        """Yield the parts of the matrix that a parameter stands for, or those of each expert in turn."""
        shapes: list[torch.Size | None] = []
        for names in self._by_address[parameter.data_ptr()].names:
            parts = list(map(self._read, names, shapes or [None] * len(names)))
            shapes = [part.shape for part in parts]
            yield parts
