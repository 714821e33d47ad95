"""Finds each expert's matrices, in whichever way a checkpoint stores them."""

from collections.abc import Callable

from torch import Tensor

from forerun.core.loader.weights import WeightReader
from forerun.kernels.quantised import Weight

GATE, UP, DOWN = range(3)
_FUSED = ("gate_up_proj", "gate_up_proj", "down_proj")
_SINGLE = (("w1", "w3", "w2"), _FUSED, ("gate_proj", "up_proj", "down_proj"))


class ExpertTensors:
    """One layer's experts. They are stacked or stored singly, and their gate and up may be one matrix."""

    def __init__(self, reader: WeightReader, name: str, count: int, width: int, hidden: int, interleaved: bool) -> None:
        """If `interleaved`, as in gpt-oss, fused gates and ups alternate, and a stack is [experts, inputs, outputs]."""
        self._reader, self._name, self._count, self._interleaved = reader, name, count, interleaved
        self._shapes = ((width, hidden), (width, hidden), (hidden, width))
        stored = (names for names in _SINGLE if f"{name}.0.{names[GATE]}.weight" in reader.stored)
        self._modules = _FUSED if f"{name}.{_FUSED[GATE]}" in reader.stored else next(stored, _SINGLE[-1])
        self._stacks: dict[str, Callable[[int], Weight]] = {}
        self._latest: tuple[tuple[int, str], Weight] | None = None  # so that a fused matrix is read once

    def _rows(self, part: int, fused: bool) -> tuple[int, slice]:
        """The outputs of the tensor that holds a part, and which of them are the part's."""
        outputs = self._shapes[part][0]
        if part == DOWN or not fused:
            return outputs, slice(None)
        return 2 * outputs, slice(part, None, 2) if self._interleaved else slice(part * outputs, (part + 1) * outputs)

    def _read(self, expert: int, module: str, shape: tuple[int, int]) -> Weight:
        if (name := f"{self._name}.{module}") not in self._reader.stored:
            return self._reader.matrix(f"{self._name}.{expert}.{module}.weight", shape)
        if name not in self._stacks:
            self._stacks[name] = self._reader.stack(name, self._count, shape, transposed=self._interleaved)
        return self._stacks[name](expert)

    def weight(self, expert: int, part: int) -> Weight:
        module, (outputs, own) = self._modules[part], self._rows(part, self._modules is _FUSED)
        if self._latest is None or self._latest[0] != (expert, module):
            self._latest = (expert, module), self._read(expert, module, (outputs, self._shapes[part][1]))
        weight = self._latest[1][own]
        return weight.contiguous() if isinstance(weight, Tensor) else weight.map(Tensor.contiguous)

    def bias(self, expert: int, part: int) -> Tensor:
        if (name := f"{self._name}.{_FUSED[part]}_bias") in self._reader.stored:
            outputs, own = self._rows(part, fused=True)
            return self._reader.tensor(name, (self._count, outputs))[expert, own].contiguous()
        outputs, own = self._rows(part, self._modules is _FUSED)
        return self._reader.tensor(f"{self._name}.{expert}.{self._modules[part]}.bias", (outputs,))[own].contiguous()
