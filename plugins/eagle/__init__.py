"""The `eagle3` proposer."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

import forerun
from forerun.plugins.eagle import tree
from forerun.plugins.eagle.layouts import is_family, read_layout
from forerun.plugins.eagle.network import Network
from forerun.plugins.eagle.trainer import Eagle3Trainer

_DEFAULT_DEPTH = 3


class Eagle3(forerun.TensorProposer):
    """Drafts with an EAGLE3 head: a small decoder that continues from the target's hidden states."""

    class Options(forerun.HeadOptions):
        """The options of the `eagle3` proposer."""

        quantization: Literal["auto", "int4", "int8", "none"] = Field(
            default="auto", description=forerun.HeadOptions.model_fields["quantization"].description
        )
        tree_top_k: PositiveInt = Field(default=1, description="Above 1, draft a tree this wide, not a chain.")
        tree_depth: PositiveInt | None = Field(default=None, description="The tree's greatest depth.")

        @model_validator(mode="after")
        def _one_shape(self) -> Self:
            if self.tree_top_k > 1 and self.sampled:
                raise ValueError("a tree is never sampled; drop tree_top_k or draft_sample_method")
            if self.tree_top_k == 1 and self.tree_depth:
                raise ValueError("tree_depth needs a tree_top_k above 1; a chain's is num_speculative_tokens")
            return self

    @classmethod
    def recognises(cls, checkpoint: forerun.CheckpointInfo) -> int:
        return 2 * is_family(checkpoint)

    @classmethod
    def options_to_check(cls, setup: forerun.CheckSetup) -> list[dict[str, Any]]:
        return [{}, {"tree_top_k": 2}, {"draft_sample_method": "probabilistic"}]

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        options = self.options
        head = setup.open_head(
            options.model, options.revision, options.quantization, allow_other_weights=options.allow_other_weights
        )
        layout = read_layout(head, setup.target.num_layers, options.layer_ids)
        config = head.decoder
        top_k = options.tree_top_k
        self._depth = options.tree_depth or config.speculative_tokens or _DEFAULT_DEPTH
        nodes = setup.num_speculative_tokens or self._depth * top_k
        if top_k > (vocab_size := config.draft_vocab_size):
            raise forerun.ConfigError(f"tree_top_k exceeds the head's vocabulary of {vocab_size}; lower it")
        while top_k > 1 and tree.candidates(top_k, self._depth) < nodes:
            if options.tree_depth:
                raise forerun.ConfigError(
                    f"a tree with tree_top_k {top_k} and tree_depth {self._depth} has fewer than the {nodes} nodes of "
                    "num_speculative_tokens; raise one of the two, or lower that"
                )
            self._depth += 1
        self._network = Network(head, layout)
        self.needs = forerun.Needs(
            taps=tuple(layout.taps),
            kv_layers=head.kv_layers,
            prompt_embeds=config.hidden_size == setup.target.hidden_size,
            lookahead=(self._depth - 1) * top_k if top_k > 1 else 0,
            max_context=options.max_model_len or config.max_context,
            trees=top_k > 1,
            probs=options.sampled,
            max_nodes=nodes,
        )
        self.advice = (
            f"Likely causes: {head.name!r} was trained for another model or fine-tune; it expects other hidden states "
            f"than those entering layers {layout.taps} (see the option layer_ids); or its config lacks a norm flag or "
            "the rotary base that it was trained with."
        )

    def read(self, reading: forerun.Reading) -> Tensor:
        assert reading.hidden is not None
        embeddings = reading.overlay(self._network.embed(reading.tokens))
        return self._network.run(embeddings, self._network.fuse(reading.hidden), reading.places, reading.last)

    def draft(self, frontier: forerun.Frontier, state: Tensor) -> forerun.Draft:
        network, output = self._network, self._network.output
        if self.needs.trees:
            return tree.grow(network, frontier, state, self.options.tree_top_k, self._depth)
        steps = []
        for depth in range(frontier.width):
            logits, state = network.predict(state)
            steps.append(output.sample(frontier, logits, depth) if self.needs.probs else output.best(logits))
            if depth + 1 == frontier.width:
                break
            if not (self.needs.probs or frontier.promising(torch.stack([step[1] for step in steps], 1))):
                break
            state = network.run(network.embed(steps[-1][0]), state, frontier.place(depth))
        tokens, chances = (torch.stack(column, 1) for column in zip(*steps, strict=True))
        lengths = frontier.limits.clamp(max=len(steps))
        return forerun.Draft(tokens, lengths, **{"probs" if self.needs.probs else "confidence": chances})


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("eagle3", Eagle3)


@forerun.hookimpl
def register_trainers(register: forerun.Register) -> None:
    register("eagle3", Eagle3Trainer)
