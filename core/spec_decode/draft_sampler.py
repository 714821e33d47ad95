"""Draws the tokens of sampled drafts, at each request's temperature and with its seed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.core.api.randomness import Stream, substream
from forerun.core.device.transfer import floats, integers
from forerun.core.scheduler.request import Completion
from forerun.kernels.interface import Kernels, Noise


def sampling_tables(completions: Sequence[Completion], requests: int = 0) -> tuple[Tensor, Tensor]:
    """The `keys` and `heat` of `DraftSampler`, on the host, padded to at least `requests`."""
    spare, params = requests - len(completions), [one.request.params for one in completions]
    keys = [(one.seed, len(one.tokens) - 1, one.request.params.greedy) for one in completions] + [(0, 0, True)] * spare
    temperature = [1.0 if one.greedy else one.temperature for one in params] + [1.0] * spare
    return integers(list(zip(*keys, strict=True))), floats(temperature)


@dataclass(frozen=True)
class DraftSampler:
    keys: Tensor  # [3, B] the seed, the last token's position, and whether the request is greedy
    temperature: Tensor  # [B] temperatures
    kernels: Kernels
    vocab_size: int
    shares_noise: bool  # with the target's own draws

    def sample(self, logits: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        if logits.shape != (shape := (len(self.temperature), self.vocab_size)):
            raise ValueError(f"sample() takes logits of shape {list(shape)}, not {list(logits.shape)}")
        seeds, positions, greedy = self.keys.unbind()
        stream = Stream.TARGET if self.shares_noise else substream(Stream.DRAFT, depth)
        noise = Noise(seeds, positions + 1 + depth if self.shares_noise else positions, torch.full_like(seeds, stream))
        scaled, greedy = (
            (logits.to(self.temperature.device) / self.temperature[:, None]).float().contiguous(),
            greedy.bool(),
        )
        tokens, _ = self.kernels.sample(scaled, greedy, noise)
        probs = scaled.softmax(1).masked_fill_(greedy[:, None], 0)
        return tokens, probs.scatter_add_(1, tokens[:, None], greedy[:, None].float())
