"""Cross-entropy with the target's distributions, through a frozen output layer."""

import torch
from torch import Tensor
from torch.nn import functional

_SHORTLIST = 2048  # about so many of the draft vocabulary are scored in one training step
_CHUNK_NUMBERS = {"cpu": 1 << 20, "cuda": 1 << 27}  # logits at a time: a CPU's stay in its cache


def _shortlist(mass: Tensor) -> tuple[Tensor, Tensor]:
    """Sample part of the vocabulary, favouring tokens with much `mass`. Returns the tokens and each one's chance."""
    chances = (mass / mass.topk(_SHORTLIST // 2).values[-1].clamp(min=1e-12)).clamp(_SHORTLIST / 4 / len(mass), 1)
    kept = (torch.rand_like(chances) < chances).nonzero()[:, 0]
    return kept, chances[kept]


def cross_entropy(
    states: Tensor, weight: Tensor, wanted: Tensor, labels: Tensor, training: bool
) -> tuple[Tensor, Tensor]:
    """For each of [N, H] states, its loss against the row `labels[n]` of `wanted`, and the index of its best logit.

    The gradient is worked out while each chunk of logits is at hand, so that none need be kept.
    """
    with torch.no_grad():
        kept = torch.arange(len(weight), device=weight.device)
        offsets = weight.new_zeros(len(weight))
        if training and len(weight) > _SHORTLIST:
            kept, chances = _shortlist(wanted.mean(0))
            wanted = functional.normalize(wanted[:, kept] / chances, 1)
            weight, offsets = weight[kept], -chances.log()
        if torch.is_autocast_enabled(kind := states.device.type):  # once, rather than for each chunk
            weight = weight.to(torch.get_autocast_dtype(kind))
        size = max(_CHUNK_NUMBERS[kind] // len(weight), 64)
        losses, best, slopes = [], [], []
        for part, rows in zip(states.split(size), labels.split(size), strict=True):
            logprobs = (part @ weight.T + offsets).log_softmax(1)
            own = wanted[rows]
            losses.append(-(logprobs * own).sum(1))
            best.append(logprobs.max(1).indices)
            if training:
                slopes.append(logprobs.exp_().sub_(own) @ weight)
    # This is 0, with `slopes` as its gradient.
    carrier = ((states - states.detach()) * torch.cat(slopes).float()).sum(1) if training else 0
    return torch.cat(losses) + carrier, kept[torch.cat(best)]
