"""The operations of a mixture of experts in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.kernels.interface import ExpertMatrices
from forerun.kernels.routing import SIGMOID_EPS, Clamp, Router, Routes


def route(logits: Tensor, router: Router, seen: Tensor, routes: Routes) -> None:
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    keys = scores + router.bias if router.bias is not None else scores if router.sigmoid else logits
    ranked = keys.masked_fill(keys.isnan(), -torch.inf).argsort(dim=1, descending=True, stable=True)
    experts, padding = ranked[:, : routes.experts.shape[1]], seen[:, None] == 0
    weights = scores.gather(1, experts)
    if router.renormalise:
        weights /= weights.sum(1, keepdim=True) + SIGMOID_EPS * router.sigmoid
    routes.weights.copy_(weights if router.scales is None else weights * router.scales[experts])
    routes.experts.copy_(experts.masked_fill(padding, -1))
    picks = experts.masked_fill(padding, logits.shape[1]).flatten().argsort(stable=True)
    routes.rows.copy_(picks // experts.shape[1])
    routes.places.copy_(picks.argsort().view(experts.shape).masked_fill(padding, -1))


def expert_linear(x: Tensor, by_row: bool, matrices: ExpertMatrices, routes: Routes, out: Tensor) -> None:
    woken = set(routes.experts.flatten().tolist())
    for stack in matrices.stacks:
        for expert in woken.intersection(stack.matrices):
            matrix, places = stack.matrices[expert], routes.places[routes.experts == expert]
            inputs, bias = x[routes.rows[places] if by_row else places], matrix.bias
            out[places, stack.start : stack.start + matrix.outputs] = functional.linear(
                inputs, matrix.data.to(x.dtype), bias
            )


def clamped_swiglu(x: Tensor, clamp: Clamp, out: Tensor) -> None:
    gate, up = x.float().chunk(2, 1)
    gate = gate.clamp(max=clamp.limit)
    out.copy_(gate * torch.sigmoid(clamp.alpha * gate) * (up.clamp(-clamp.limit, clamp.limit) + 1))


def combine_experts(results: Tensor, routes: Routes, shared: Tensor | None, gate: Tensor | None, out: Tensor) -> None:
    terms = results[routes.places].float() * routes.weights[..., None]
    total = terms.masked_fill(routes.places[..., None] < 0, 0).sum(1)
    out.copy_(total if shared is None or gate is None else total + gate.sigmoid() * shared)
