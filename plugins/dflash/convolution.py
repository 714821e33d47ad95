"""DFlash2's layer, whose attention and MLP each lie between two convolutions along the block."""

from collections.abc import Callable

import torch
from torch import Tensor

import forerun
from forerun.plugins.dflash.layouts import Layout


def _convolve(x: Tensor, kernels: Tensor) -> Tensor:
    """Mix each of the [B * slots, H] rows with those before it, by its own `kernels` [B, slots, taps, H]."""
    block = x.view_as(kernels[:, :, 0])
    out = kernels[:, :, 0] * block
    for back in range(1, min(kernels.shape[1:3])):
        out[:, back:].addcmul_(kernels[:, back:, back], block[:, :-back])
    return out.view_as(x)


class _Convolutions:
    """A pair of causal convolutions. A row's input shifts the weights of both, by one amount for each group."""

    def __init__(self, head: forerun.HeadLoader, module: str, layout: Layout, device: torch.device) -> None:
        width, taps, group = head.decoder.hidden_size, layout.conv_kernel_size, layout.conv_group_size
        if width % group:
            raise head.error(f"has a conv_group_size of {group}, which does not divide its width; correct its config")
        base = head.tensor(f"{module}.base_kernel", 2, taps, width).to(device, torch.float32, copy=True)
        self._base = base.view(2, taps, -1, group)
        self._shifts = head.linear(f"{module}.kernel_projection", width, 2 * taps * width // group)

    def around(self, sublayer: Callable[[Tensor], Tensor], x: Tensor, requests: int) -> Tensor:
        shifts = self._shifts(x).view(requests, -1, *self._base.shape[:3], 1)
        before, after = (self._base + shifts).flatten(4).unbind(2)
        return _convolve(sublayer(_convolve(x, before)), after)


class ConvolvedLayer:
    """A decoder layer with DFlash2's convolutions. The context's keys and values do not pass through them."""

    def __init__(
        self, head: forerun.HeadLoader, module: str, layer: forerun.HeadLayer, layout: Layout, device: torch.device
    ) -> None:
        self._layer = layer
        self._attention = _Convolutions(head, f"{module}.attention_conv", layout, device)
        self._mlp = _Convolutions(head, f"{module}.mlp_conv", layout, device)

    def __call__(self, x: Tensor, places: forerun.Places, requests: int) -> Tensor:
        layer = self._layer
        x = x + self._attention.around(lambda rows: layer.attend(rows, places), layer.input_norm(x), requests)
        return x + self._mlp.around(layer.mlp, layer.mlp_norm(x), requests)
