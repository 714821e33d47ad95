"""The trainer protocol. T is the number of rows in a batch, H the target's width and V its vocabulary's size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.plugin import Plugin


@dataclass(frozen=True)
class TrainingBatch:
    """Sequences packed end to end. Row t holds token t, and the states that the target made of it."""

    lengths: tuple[int, ...]
    tokens: Tensor  # [T] int64
    positions: Tensor  # [T] int64, from 0 in each sequence
    hidden: Tensor  # [T, taps * H] float32; zeros in a sequence's last row
    final: Tensor  # [T, H] float32: the output layer's input; zeros unless supervised
    supervised: Tensor  # [T] bool: the target went on to write the next row's token. Never a sequence's last.

    @cached_property
    def anchors(self) -> Tensor:
        """[A] the rows that a draft can follow: those that are supervised, and not a sequence's first."""
        return (self.supervised & (self.positions > 0)).nonzero()[:, 0]

    def ahead(self, rows: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Return the `depth` rows from each of `rows` on, and a mask that is true up to the first unsupervised one."""
        following = (rows[:, None] + torch.arange(depth, device=rows.device)).clamp(max=len(self.tokens) - 1)
        return following, self.supervised[following].cumprod(1).bool()


@dataclass(frozen=True)
class TrainingSetup:
    """What a trainer is built from."""

    options: Any  # an instance of the trainer's `Options`
    num_speculative_tokens: int
    taps: tuple[int, ...]  # the layers in `TrainingBatch.hidden`
    device: torch.device
    target_name: str
    target_config: Any  # the transformers config of its text model
    embedding: Tensor  # [V, H] the raw rows of the target's table
    output: Tensor  # [V, H] the weight of its last linear layer
    token_counts: Tensor  # [V] int64: how often each token was in a reply
    typical_length: int  # nine in ten sequences have no more tokens, or had when training first began
    sample: TrainingBatch  # to take statistics from


@dataclass(frozen=True)
class Attempt:
    """A head's drafts for one batch."""

    loss: Tensor  # a mean, to minimise
    anchors: Tensor  # [A] int64 rows: each holds the last committed token of one draft
    drafts: Tensor  # [A, num_speculative_tokens] int64: its guess at each next token, given the right ones before


class Trainer(Plugin):
    """A method's trainable module and loss. The loop supplies data, the optimiser, checkpoints and publication."""

    module: torch.nn.Module  # its parameters are trained, and its `state_dict` is the head's model.safetensors
    cpu_autocast: bool = False  # `attempt` may run under bfloat16 autocast on a CPU too, as it does on a GPU

    def __init__(self, setup: TrainingSetup) -> None:
        self.options = setup.options

    @classmethod
    def taps(cls, num_layers: int) -> tuple[int, ...]:
        """The layers to collect from a target of this depth, as in `Needs`. By default a low, middle and high one."""
        usual = (2, num_layers // 2, num_layers - 3) if num_layers >= 7 else (0, num_layers // 2, num_layers)
        return tuple(sorted(set(usual)))

    def attempt(self, batch: TrainingBatch) -> Attempt:
        """Draft from every one of `batch.anchors` that allows it. While `module.training`, a subset is enough."""
        raise NotImplementedError(f"{type(self).__name__} must define attempt()")

    def config(self) -> dict[str, Any]:
        """The head's config.json, by which its proposer recognises it."""
        raise NotImplementedError(f"{type(self).__name__} must define config()")
