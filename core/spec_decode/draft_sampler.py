"""Draws the tokens of sampled drafts, at each request's temperature and with its seed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.core.api.randomness import Stream, substream
from forerun.core.device.transfer import floats, integers, upload
from forerun.core.scheduler.request import Completion
from forerun.kernels.interface import Kernels, Noise


def sampling_tables(completions: Sequence[Completion], requests: int = 0) -> tuple[Tensor, Tensor]:
    """Make the `keys` and `temperature` for `DraftSampler.sample`, on the host, padded to at least `requests`."""
    spare = requests - len(completions)
    keys = [(one.seed, len(one.tokens) - 1, one.request.params.greedy) for one in completions] + [(0, 0, True)] * spare
    temperature = [1.0 if one.request.params.greedy else one.request.params.temperature for one in completions]
    return integers(list(zip(*keys, strict=True))), floats(temperature + [1.0] * spare)


@dataclass(frozen=True)
class DraftSampler:
    """Samples draft tokens for all of an engine's proposers, and holds the distributions that they came from."""

    kernels: Kernels
    probs: Tensor  # [slots, nodes, V] in the order of the step's `DraftBatch`
    shares_noise: bool  # with the target's own draws

    def make_certain(self, row: int, tokens: Sequence[int]) -> None:
        """Give a chain that was not sampled its distributions, beside others that were."""
        ids = upload(integers(tokens), self.kernels.device)
        self.probs[row, : len(tokens)].zero_().scatter_(1, ids[:, None], 1.0)

    def sample(self, logits: Tensor, depth: int, keys: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Return [B] tokens and their distributions. `keys` [3, B] are seeds, last positions and greedy flags."""
        if logits.shape != (shape := (len(temperature), self.probs.shape[2])):
            raise ValueError(f"sample() takes logits of shape {list(shape)}, not {list(logits.shape)}")
        seeds, positions, greedy = keys.unbind()
        greedy = greedy.bool()
        stream = Stream.TARGET if self.shares_noise else substream(Stream.DRAFT, depth)
        noise = Noise(seeds, positions + 1 + depth if self.shares_noise else positions, torch.full_like(seeds, stream))
        scaled = (logits.to(temperature.device) / temperature[:, None]).float().contiguous()
        tokens, _ = self.kernels.sample(scaled, greedy, noise)
        probs = scaled.softmax(1).masked_fill_(greedy[:, None], 0)
        return tokens, probs.scatter_add_(1, tokens[:, None], greedy[:, None].float())
