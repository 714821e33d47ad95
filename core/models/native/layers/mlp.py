"""The gated feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from forerun.core.models.native.architecture import Layer, Run
from forerun.core.models.native.forward import Pass
from forerun.core.models.native.loader import Loader
from forerun.core.models.shard import divide_outputs


@dataclass(frozen=True)
class Mlp(Layer):
    """down(silu(gate(x)) * up(x))"""

    width: int
    bias: bool = False

    @property
    def most_ranks(self) -> int:
        return self.width

    def weights(self, hidden: int, rank: int, ranks: int) -> int:
        inner, outputs = (len(divide_outputs(count, ranks)[rank]) for count in (self.width, hidden))
        return 2 * inner * hidden + outputs * self.width

    def load(self, loader: Loader) -> Run:
        inner, hidden = loader.divide(self.width), loader.divide(loader.hidden_size)
        gate_up = loader.linear(self.name, {"gate_proj": inner, "up_proj": inner}, loader.hidden_size, self.bias)
        down = loader.linear(self.name, {"down_proj": hidden}, self.width, self.bias)

        def run(step: Pass, x: Tensor, out: Tensor) -> None:
            activated = step.buffer("activated", self.width)
            own = step.own(activated, inner)
            step.kernels.gated_linear(x, gate_up, step.buffer("gate_up", gate_up.outputs), own)
            step.shard.gather(own, inner, activated)
            step.linear(activated, down, hidden, out)

        return run
