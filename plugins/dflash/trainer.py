"""Trains a DFlash head: from each anchor, a block of masks learns to become the tokens that follow."""

from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn
from torch.nn import functional

import forerun

_DECAY = 0.5


class DFlashTrainer(forerun.Trainer):
    """Trains a DFlash head, on blocks of num_speculative_tokens and the anchor."""

    class Options(forerun.TrainerOptions):
        """The options of the `dflash` trainer."""

        num_hidden_layers: PositiveInt = Field(default=1, description="Its decoder layers.")
        mask_token_id: NonNegativeInt | None = Field(default=None, description="Default: the vocabulary's last.")

    cpu_autocast = True

    def __init__(self, setup: forerun.TrainingSetup) -> None:
        super().__init__(setup)
        vocab_size, width = setup.embedding.shape
        self._depth, self._taps = setup.num_speculative_tokens, setup.taps
        self._mask = vocab_size - 1 if self.options.mask_token_id is None else self.options.mask_token_id
        if self._mask >= vocab_size:
            raise forerun.ConfigError(f"mask_token_id must be below the vocabulary's size, {vocab_size}")
        self.module = self._head = forerun.TrainableHead(setup, "qwen3", [width] * self.options.num_hidden_layers)
        self._hidden_norm = self._head.hidden_norm = nn.RMSNorm(width, self._head.norm.eps)
        for layer in self._head.layers:
            layer.look_back([1, 1, 2, 2, 3, None], strength=5)

    def attempt(self, batch: forerun.TrainingBatch) -> forerun.Attempt:
        head, anchors = self._head, batch.anchors
        context = self._hidden_norm(head.fc(batch.hidden))
        block = head.embed(functional.pad(batch.tokens[anchors, None], (0, self._depth), value=self._mask))
        positions = batch.positions[anchors, None] + torch.arange(1 + self._depth, device=anchors.device)
        for layer in head.layers:
            x = layer.input_layernorm(block)
            wanted = slice(int(layer is head.layers[-1]), None)  # the anchor predicts nothing
            seen, own = layer.keys_and_values(context, batch.positions), layer.keys_and_values(x, positions)
            attended = layer.attend(x[:, wanted], positions[:, wanted], batch, context=seen, reach=head.window, own=own)
            block = layer.feed_forward(block[:, wanted], attended)
        return head.judge(head.norm(block), batch, decay=_DECAY)

    def config(self) -> dict[str, Any]:
        keys = {"aux_hidden_state_layer_ids": self._taps, "block_size": 1 + self._depth, "mask_token_id": self._mask}
        return self._head.config("dflash", "DFlashDraftModel", sliding_window_non_causal=True, **keys)
