"""Replacements for transformers' linear layers and experts, which multiply on our kernels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from forerun.core.models.causal_lm import is_customised, look_up, multiply
from forerun.kernels.interface import Kernels, Matrix
from forerun.kernels.quantised import Weight

STACKS = ("gate_up_proj", "down_proj")  # the parameters that hold a matrix for each expert


class PackedLinear(nn.Module):
    """Replaces an `nn.Linear`, or a `Conv1D`, whose own weight is `transposed`."""

    def __init__(self, weight: Weight, bias: Tensor | None, transposed: bool, kernels: Kernels) -> None:
        super().__init__()
        self.result_dtype = kernels.dtype
        self._kernels, self._transposed = kernels, transposed
        self._matrix = kernels.pack(weight, bias)
        self.in_features, self.out_features = self._matrix.inputs, self._matrix.outputs
        self.bias = None if bias is None else bias.to(kernels.device, kernels.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return multiply(self._kernels, x, self._matrix, self.result_dtype)

    @cached_property
    def weight(self) -> Tensor:
        """The unpacked weight, for the few models that read it themselves."""
        rows = look_up(self._kernels, self._matrix, torch.arange(self.out_features, device=self._kernels.device))
        return rows.T if self._transposed else rows


def are_plain_experts(module: Any) -> bool:
    """Whether a module is a layer's gated experts, as transformers' `use_experts_implementation` describes them."""
    gated = getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", False)
    return bool(gated) and all(hasattr(module, name) for name in (*STACKS, "_apply_gate")) and not is_customised(module)


class PackedExperts(nn.Module):
    """Replaces a layer's experts. Each one multiplies only the rows that were routed to it."""

    def __init__(self, original: Any, gate_up: Sequence[Matrix], down: Sequence[Matrix], kernels: Kernels) -> None:
        """`original` loses its weights, and is kept for its activation function."""
        super().__init__()
        for name, _ in list(original.named_parameters(recurse=False)):
            delattr(original, name)
        for name, child in original.named_children():
            self.add_module(name, child)
        self._activate, self._gate_up, self._down, self._kernels = original._apply_gate, gate_up, down, kernels

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, each = top_k_index.flatten(), top_k_index.shape[-1]
        results = hidden_states.new_empty(len(experts), self._down[0].outputs)
        for expert, picks in enumerate(experts.argsort().split(experts.bincount().tolist())):
            if len(picks):
                gates = multiply(self._kernels, hidden_states[picks // each], self._gate_up[expert])
                results[picks] = multiply(self._kernels, self._activate(gates), self._down[expert])
        return (results.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
