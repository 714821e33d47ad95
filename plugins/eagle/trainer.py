"""Trains an EAGLE3 head, unrolled as it will draft: each later step reads the head's own state and keys."""

from typing import Any

import torch
from torch import nn

import forerun

_DECAY = 0.5


class Eagle3Trainer(forerun.Trainer):
    """Trains a one-layer EAGLE3 head with a pruned vocabulary."""

    Options = forerun.TrainerOptions
    cpu_autocast = True

    def __init__(self, setup: forerun.TrainingSetup) -> None:
        super().__init__(setup)
        self._depth, self._taps = setup.num_speculative_tokens, setup.taps
        width = setup.embedding.shape[1]
        self.module = self._head = forerun.TrainableHead(setup, "llama", [2 * width])
        self._layer = self._head.layers[0]
        self._hidden_norm = self._layer.hidden_norm = nn.RMSNorm(width, self._head.norm.eps)
        # speculators leaves an absent table uninitialised. Our engine sees that it is the target's, and keeps no copy.
        self._head.embed_tokens = nn.Embedding.from_pretrained(setup.embedding)
        self._layer.look_back([0, 0, None], strength=3)

    def attempt(self, batch: forerun.TrainingBatch) -> forerun.Attempt:
        head, layer = self._head, self._layer
        anchors = batch.anchors
        # Row t pairs the target's states at t with token t + 1, so the row before an anchor makes its first draft.
        state = self._hidden_norm(head.fc(batch.hidden))
        x = torch.cat([layer.input_layernorm(head.embed(batch.tokens.roll(-1))), state], 1)
        context = layer.keys_and_values(x, batch.positions)
        own = None  # the keys and values of the draft's earlier steps
        outputs: list[torch.Tensor] = []
        x, state, positions = (one[anchors - 1, None] for one in (x, state, batch.positions))
        tokens = batch.tokens[batch.ahead(anchors, self._depth)[0]]
        for step in range(self._depth):
            if step:
                state = self._hidden_norm(outputs[-1])
                x = torch.cat([layer.input_layernorm(head.embed(tokens[:, step, None])), state], 2)
                keys, values = layer.keys_and_values(x, positions + step)
                own = (torch.cat([own[0], keys], 1), torch.cat([own[1], values], 1)) if own else (keys, values)
            attended = layer.attend(x, positions + step, batch, context=context, reach=head.window - step, own=own)
            outputs.append(layer.feed_forward(state, attended))
        return head.judge(head.norm(torch.cat(outputs, 1)), batch, decay=_DECAY)

    def config(self) -> dict[str, Any]:
        flags = {"norm_before_residual": True, "norm_before_fc": False, "norm_output": False}
        return self._head.config("eagle3", "Eagle3DraftModel", eagle_aux_hidden_state_layer_ids=self._taps, **flags)
