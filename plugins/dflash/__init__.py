"""The `dflash` proposer (Chen et al., arXiv 2602.06036)."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

import forerun
from forerun.plugins.dflash.layouts import is_family, read_layout
from forerun.plugins.dflash.trainer import DFlashTrainer


class DFlash(forerun.TensorProposer):
    """Drafts a whole block in one pass of a DFlash head, which attends to the target's hidden states."""

    class Options(forerun.HeadOptions):
        """The options of the `dflash` proposer."""

        parallel_drafting: Literal[True] = Field(default=True, description="It always drafts in parallel.")

    @classmethod
    def recognises(cls, checkpoint: forerun.CheckpointInfo) -> int:
        return 3 * is_family(checkpoint)

    @classmethod
    def options_to_check(cls, setup: forerun.CheckSetup) -> list[dict[str, Any]]:
        return [{}, {"draft_sample_method": "probabilistic"}]

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self._target = setup.target
        options = self.options
        head = setup.open_head(
            options.model, options.revision, options.quantization, allow_other_weights=options.allow_other_weights
        )
        self._layout = layout = read_layout(head, setup.target.num_layers, options.layer_ids)
        config = head.decoder
        most = layout.block_size - 1
        self._size = setup.num_speculative_tokens or min(config.speculative_tokens or most, most)
        if self._size > most:
            raise forerun.ConfigError(
                f"head {head.name!r} was trained on blocks of {layout.block_size}, the last committed token included; "
                f"set num_speculative_tokens to at most {most}"
            )
        width = config.hidden_size
        self._fc = head.linear("fc", len(layout.taps) * config.target_hidden_size, width)
        self._hidden_norm, self._norm = head.norm("hidden_norm", width), head.norm("norm", width)
        masks = [layout.mask(config, index) for index in range(config.num_hidden_layers)]
        self._layers = [
            head.layer(f"layers.{index}", head_norms=True, window=window, causal=causal, anchored=layout.speculators)
            for index, (window, causal) in enumerate(masks)
        ]
        self._embed, self._output = head.embedding(), head.output()
        head.finish()
        self.needs = forerun.Needs(
            taps=tuple(layout.taps),
            kv_layers=head.kv_layers,
            lookahead=self._size,
            max_context=options.max_model_len or config.max_context,
            probs=options.sampled,
            max_nodes=self._size,
        )
        self.advice = (
            f"Likely causes: {head.name!r} was trained for another model or fine-tune; it expects other hidden states "
            f"than those entering layers {layout.taps} (see the option layer_ids); or its config has another "
            "mask_token_id or rotary base than it was trained with."
        )

    def read(self, reading: forerun.Reading) -> None:
        assert reading.hidden is not None
        features = reading.hidden
        last = self._target.num_layers
        if last in self._layout.taps and not self._layout.speculators:  # z-lab's code reads that state after the norm
            parts = zip(self._layout.taps, features.chunk(len(self._layout.taps), 1), strict=True)
            features = torch.cat([self._target.final_norm(part) if tap == last else part for tap, part in parts], 1)
        context = self._hidden_norm(self._fc(features))
        for layer in self._layers:
            layer.store(context, reading.places)

    def draft(self, frontier: forerun.Frontier, state: None) -> forerun.Draft:
        # A block's rows attend to one another, so the block stays whole even when fewer tokens are wanted.
        places = frontier.place(0, 1 + self._size)
        ids = functional.pad(frontier.last_tokens[:, None], (0, self._size), value=self._layout.mask_token_id)
        block = self._embed(ids.flatten()) * self._layout.input_embedding_scale
        for layer in self._layers:
            block = layer(block, places)
        logits = self._logits(block.unflatten(0, ids.shape)[:, 1 : 1 + frontier.width])  # each predicts its own token
        if not self.needs.probs:
            tokens, confidence = self._output.best(logits)
            return forerun.Draft(tokens, frontier.limits, confidence=confidence)
        draws = [self._output.sample(frontier, logits[:, depth], depth) for depth in range(frontier.width)]
        tokens, probs = (torch.stack(column, 1) for column in zip(*draws, strict=True))
        return forerun.Draft(tokens, frontier.limits, probs=probs)

    def _logits(self, states: Tensor) -> Tensor:
        logits = self._output.logits(self._norm(states))
        cap = self._layout.final_logit_softcapping
        if self._layout.output_multiplier != 1:
            logits *= self._layout.output_multiplier
        return torch.tanh(logits / cap) * cap if cap > 0 else logits


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("dflash", DFlash)


@forerun.hookimpl
def register_trainers(register: forerun.Register) -> None:
    register("dflash", DFlashTrainer)
