"""The gated feed-forward layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from forerun.core.models.native.architecture import Layer, Run
from forerun.core.models.native.forward import Pass
from forerun.core.models.native.loader import Loader
from forerun.core.models.shard import divide_outputs
from forerun.kernels.interface import Activation


@dataclass(frozen=True)
class Mlp(Layer):
    """down(activation(gate(x)) * up(x))"""

    width: int
    bias: bool = False
    activation: Activation = "silu"
    modules: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
    stacked: str | None = None  # the one module that holds the first two, if they are stored so

    @property
    def most_ranks(self) -> int:
        return self.width

    def weights(self, hidden: int, rank: int, ranks: int) -> int:
        inner, outputs = (len(divide_outputs(count, ranks)[rank]) for count in (self.width, hidden))
        return 2 * inner * hidden + outputs * self.width

    def load(self, loader: Loader) -> Run:
        inner, hidden = loader.divide(self.width), loader.divide(loader.hidden_size)
        if self.stacked:
            gate_up = loader.stacked(f"{self.name}.{self.stacked}", [inner, inner], loader.hidden_size)
        else:
            gate_up = loader.linear(self.name, dict.fromkeys(self.modules[:2], inner), loader.hidden_size, self.bias)
        down = loader.linear(self.name, {self.modules[2]: hidden}, self.width, self.bias)

        def run(step: Pass, x: Tensor, out: Tensor) -> None:
            activated = step.buffer("activated", self.width)
            own, both = step.own(activated, inner), step.buffer("gate_up", gate_up.outputs)
            if self.activation == "silu":
                step.kernels.gated_linear(x, gate_up, both, own)
            else:
                gates, values = both.chunk(2, 1)
                step.kernels.linear(x, gate_up, both)
                step.kernels.activate_and_mul(gates, values, self.activation, own)
            step.shard.gather(own, inner, activated)
            step.linear(activated, down, hidden, out)

        return run
