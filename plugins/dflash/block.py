"""What DFlash, DFlash2 and DSpark share: one pass over a block of masks, which attend to the target's states."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional

import forerun
from forerun.plugins.dflash.convolution import ConvolvedLayer
from forerun.plugins.dflash.layouts import Layout, method_of, read_layout


def _embedding_scale(target: forerun.Model, device: torch.device) -> float:
    """The constant by which the target multiplies its embedding's rows, as Gemma does. Else 1."""
    ids = torch.arange(min(target.vocab_size, 256), device=device)
    rows, inputs = target.embed(ids, raw=True).float(), target.embed(ids).float()
    scale = float(inputs.norm() / rows.norm())
    return scale if torch.allclose(inputs, rows * scale, rtol=0.02, atol=1e-6) else 1.0


class BlockProposer(forerun.TensorProposer):
    """The base of the proposers that draft from a block. Each has its own way to choose tokens from the slots."""

    method: ClassVar[str]

    class Options(forerun.HeadOptions):
        """The options of a proposer that drafts a block."""

        parallel_drafting: Literal[True] = Field(default=True, description="It always drafts in parallel.")
        quantization: Literal["auto", "int4", "int8", "none"] = Field(
            default="auto", description=forerun.HeadOptions.model_fields["quantization"].description
        )
        input_embedding_scale: PositiveFloat | None = Field(
            default=None, description="What it multiplies the embedding's rows by, if not what its layout implies."
        )

    @classmethod
    def recognises(cls, checkpoint: forerun.CheckpointInfo) -> int:
        return 3 * (method_of(checkpoint) == cls.method)

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self._target = setup.target
        options = self.options
        head = setup.open_head(
            options.model, options.revision, options.quantization, allow_other_weights=options.allow_other_weights
        )
        self._layout = layout = read_layout(head, self.method, setup.target.num_layers, options.layer_ids)
        config = head.decoder
        self._first = int(not layout.sample_from_anchor)  # the slot that gives the first token
        most = layout.block_size - self._first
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
        kind: dict[str, Any] = {"head_norms": True, "anchored": layout.speculators, "gemma4": layout.gemma4}
        self._layers = [
            head.layer(f"layers.{index}", window=window, causal=causal, **kind)
            for index, (window, causal) in enumerate(masks)
        ]
        self._convolved = [
            ConvolvedLayer(head, f"layers.{index}", layer, layout, setup.device)
            for index, layer in enumerate(self._layers if layout.dflash2 else ())
        ]
        self._embed, self._output = head.embedding(), head.output()
        self._scale = options.input_embedding_scale or layout.input_embedding_scale
        # speculators trains on the table's own rows, and z-lab and NeMo on what the target makes of them.
        if not (options.input_embedding_scale or layout.speculators) and self._scale == 1:
            self._scale = _embedding_scale(setup.target, setup.device)
        self._load_chooser(head, layout)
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
            f"than those entering layers {layout.taps} (see the option layer_ids), or an input_embedding_scale other "
            f"than {self._scale:.4g}; or its config has another mask_token_id or rotary base than it was trained with."
        )

    def _load_chooser(self, head: forerun.HeadLoader, layout: Layout) -> None:
        """Load the parts that lie between the slots' states and the tokens."""
        raise NotImplementedError

    def _shortlist_size(self, head: forerun.HeadLoader, key: str, size: int) -> int:
        if size > (most := min(head.decoder.draft_vocab_size, self._target.vocab_size)):
            raise head.error(f"has a vocabulary of {most}, which is less than {key}, {size}; lower that")
        return size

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

    def _run_block(self, frontier: forerun.Frontier) -> tuple[Tensor, Tensor]:
        """The slots' normed states, from the anchor's on, and the logits [B, width, V] of the draft's tokens."""
        # A block's rows attend to one another, so the block stays whole even when fewer tokens are wanted.
        layout, slots = self._layout, self._first + self._size
        places = frontier.place(0, slots)
        ids = functional.pad(frontier.last_tokens[:, None], (0, slots - 1), value=layout.mask_token_id)
        block = self._embed(ids.flatten()) * self._scale
        for index, layer in enumerate(self._layers):
            block = self._convolved[index](block, places, len(ids)) if self._convolved else layer(block, places)
        states = self._norm(block.unflatten(0, ids.shape)[:, : self._first + frontier.width])
        logits = self._output.logits(states[:, self._first :])
        if (multiplier := layout.output_multiplier * layout.logit_scale) != 1:
            logits *= multiplier
        cap = layout.final_logit_softcapping
        return states, torch.tanh(logits / cap) * cap if cap > 0 else logits

    def _choose(
        self, frontier: forerun.Frontier, scores: Tensor, depth: int, among: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Take one slot's tokens by their `scores`, which are for all logits or for those at the indices `among`.

        Returns the tokens, their chances by those scores and, if they were sampled, their distributions.
        """
        if self.needs.probs:
            tokens, probs = self._output.sample(frontier, scores, depth, among)
            return tokens, probs.gather(1, tokens[:, None])[:, 0], probs
        if among is None:
            indices, chances = self._output.top(scores, 1)
            return self._output.tokens(indices[:, 0]), chances[:, 0], None
        chances, best = scores.softmax(1).max(1, keepdim=True)
        return self._output.tokens(among.gather(1, best)[:, 0]), chances[:, 0], None

    @staticmethod
    def _chain(frontier: forerun.Frontier, steps: list[tuple[Tensor, Tensor, Tensor | None]]) -> forerun.Draft:
        """Join the tokens, confidences and distributions of each depth."""
        columns = zip(*steps, strict=True)
        tokens, confidence, probs = (None if column[0] is None else torch.stack(column, 1) for column in columns)
        assert tokens is not None
        return forerun.Draft(tokens, frontier.limits.clamp(max=len(steps)), probs=probs, confidence=confidence)
