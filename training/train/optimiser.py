"""Muon (Jordan et al., 2024) for a module's matrices, and AdamW for the rest.

PyTorch's own Muon always works in bfloat16, which most CPUs multiply many times slower than float32.
"""

from typing import Any

import torch
from torch import Tensor, nn

from forerun.core.device.hardware import multiplies_bfloat16

_MOMENTUM, _DECAY = 0.9, 0.05
_ITERATIONS = 5
_ADAM_SIZE = 0.2  # the usual size of AdamW's updates, so that one learning rate serves both


def _orthogonal(matrix: Tensor) -> Tensor:
    """Bring all of a matrix's singular values near 1, by Newton-Schulz iteration."""
    a, b, c = 3.4445, -4.7750, 2.0315  # the coefficients of Muon's polynomial
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).to(
        torch.bfloat16 if multiplies_bfloat16(matrix.device, min(matrix.shape)) else torch.float32
    )
    x = x / (x.norm() + 1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


class Optimiser:
    """Updates a module's matrices with Muon, and its embeddings and other parameters with AdamW."""

    def __init__(self, module: nn.Module) -> None:
        tables = {one.weight for one in module.modules() if isinstance(one, nn.Embedding)}
        self._all = [one for one in module.parameters() if one.requires_grad]
        self._velocities = {one: torch.zeros_like(one) for one in self._all if one.ndim == 2 and one not in tables}
        others = {"params": [one for one in self._all if one not in self._velocities]}
        self._adam = torch.optim.AdamW([others], betas=(0.9, 0.95), weight_decay=0)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        nn.utils.clip_grad_norm_(self._all, 1.0)
        for weight, velocity in self._velocities.items():
            if weight.grad is not None:
                update = _orthogonal(weight.grad.lerp(velocity.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM))
                weight.mul_(1 - rate * _DECAY).sub_(update, alpha=rate * _ADAM_SIZE * max(weight.shape) ** 0.5)
                weight.grad = None
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        self._adam.zero_grad()

    def reset(self) -> None:
        for weight in self._all:
            weight.grad = None
        for velocity in self._velocities.values():
            velocity.zero_()
        self._adam.state.clear()

    def state(self) -> dict[str, Any]:
        return {"velocities": list(self._velocities.values()), "adam": self._adam.state_dict()["state"]}

    def restore(self, state: dict[str, Any]) -> None:
        for velocity, saved in zip(self._velocities.values(), state["velocities"], strict=True):
            velocity.copy_(saved)
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state["adam"]})
