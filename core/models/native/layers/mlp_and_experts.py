"""Gemma 4's feed-forward layer with experts."""

from dataclasses import dataclass

from torch import Tensor

from forerun.core.models.native.architecture import Layer, Run
from forerun.core.models.native.forward import Pass
from forerun.core.models.native.layers.experts import Experts
from forerun.core.models.native.layers.mlp import Mlp
from forerun.core.models.native.loader import Loader
from forerun.kernels.interface import Norm

_NORMS = (
    *("pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
    *("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"),
    "post_feedforward_layernorm",
)


@dataclass(frozen=True)
class MlpAndExperts(Layer):
    """The normed sum of an MLP and of experts, each between norms of its own. It reads the stream itself."""

    mlp: Mlp
    experts: Experts

    has_experts = True

    @property
    def most_ranks(self) -> int:
        return min(self.mlp.most_ranks, self.experts.most_ranks)

    def weights(self, hidden: int, rank: int, ranks: int) -> int:
        return self.mlp.weights(hidden, rank, ranks) + self.experts.weights(hidden, rank, ranks)

    def load(self, loader: Loader) -> Run:
        width, run_mlp, run_experts = loader.hidden_size, self.mlp.load(loader), self.experts.load(loader)
        pre_mlp, post_mlp, pre_experts, post_experts, last = (loader.norm(f"{self.name}.{x}", width) for x in _NORMS)
        scale = loader.vector(f"{self.name}.router.scale", loader.everywhere(width))
        pre_router = Norm(scale.to(loader.kernels.device).float() * width**-0.5, loader.eps)

        def run(step: Pass, x: Tensor, out: Tensor) -> None:
            def normed(rows: Tensor, norm: Norm, name: str) -> Tensor:
                step.kernels.add_rms_norm(rows, None, norm, rows, result := step.buffer(name, width))
                return result

            run_mlp(step, normed(x, pre_mlp, "branch"), out)
            dense = normed(out, post_mlp, "dense")
            run_experts(step, normed(x, pre_experts, "branch"), out, normed(x, pre_router, "routed by"))
            step.kernels.add_rms_norm(dense, normed(out, post_experts, "branch"), last, dense, out)

        return run
