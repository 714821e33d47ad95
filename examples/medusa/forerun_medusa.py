"""Medusa-style heads (Cai et al., arXiv 2401.10774): from the target's last state, each guesses one token further on.

forerun collect --model M --method medusa --out features
forerun train --model M --method medusa --features features --out heads
forerun generate --model M --spec-model heads "Explain how tides work."
"""

import itertools
import math
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import forerun

CHOICES = 4  # of each head's best tokens that may be in the tree
NODES = 12


class Config(BaseModel):
    medusa_heads: PositiveInt


class Medusa(forerun.TensorProposer):
    """Drafts a tree of each head's best tokens."""

    Options = forerun.HeadOptions

    @classmethod
    def recognises(cls, checkpoint: forerun.CheckpointInfo) -> int:
        return 2 * ("medusa_heads" in checkpoint.config)

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        options, self.target, width = self.options, setup.target, setup.target.hidden_size
        if options.sampled or options.layer_ids:
            raise forerun.ConfigError(
                "medusa drafts a tree from the last layer; drop draft_sample_method and layer_ids"
            )
        head = setup.open_head(
            options.model, options.revision, options.quantization, allow_other_weights=options.allow_other_weights
        )
        depth = head.parse(Config, head.config).medusa_heads
        self.heads = [head.linear(str(index), width, width, bias=True) for index in range(depth)]
        head.finish()
        # A node is a path of ranks, one for each head. Parents sort first, so any first part of the list is a tree.
        levels = (itertools.product(range(CHOICES), repeat=level + 1) for level in range(min(depth, 6)))
        paths = sorted(itertools.chain(*levels), key=lambda path: math.prod(rank + 2 for rank in path))
        paths = paths[: setup.num_speculative_tokens or NODES]
        self.picks = torch.tensor([(len(path) - 1) * CHOICES + path[-1] for path in paths], device=setup.device)
        self.parents = torch.tensor([paths.index(path[:-1]) if path[1:] else -1 for path in paths], device=setup.device)
        self.needs = forerun.Needs(
            taps=(self.target.num_layers,), trees=True, max_nodes=len(paths), max_context=options.max_model_len
        )

    def read(self, reading: forerun.Reading) -> Tensor:
        assert reading.hidden is not None
        return reading.hidden[reading.last]

    def draft(self, frontier: forerun.Frontier, state: Tensor) -> forerun.Draft:
        final = self.target.final_norm(state)
        states = torch.stack([final + functional.silu(head(final)) for head in self.heads], 1)
        best = self.target.head(states.flatten(0, 1)).float().softmax(1).topk(CHOICES)
        chances, tokens = (table.view(len(state), -1)[:, self.picks] for table in best)
        lengths = frontier.limits.clamp(max=len(self.picks))
        return forerun.Draft(tokens, lengths, self.parents.expand_as(tokens), confidence=chances)


class MedusaTrainer(forerun.Trainer):
    """Trains one head for each drafted depth."""

    @classmethod
    def taps(cls, num_layers: int) -> tuple[int, ...]:
        return ()  # the output layer's input is always stored

    def __init__(self, setup: forerun.TrainingSetup) -> None:
        super().__init__(setup)
        self.output, self.depth, width = setup.output.float(), setup.num_speculative_tokens, setup.output.shape[1]
        self.module = nn.ModuleList(nn.Linear(width, width) for _ in range(self.depth))

    def attempt(self, batch: forerun.TrainingBatch) -> forerun.Attempt:
        # The state before an anchor gave the anchor's token, so the first head guesses the token after that.
        anchors = (batch.supervised & batch.supervised.roll(1)).nonzero()[:, 0]
        final, (rows, valid) = batch.final[anchors - 1], batch.ahead(anchors, self.depth)
        logits = (
            torch.stack([final + functional.silu(head(final)) for head in self.module.children()], 1) @ self.output.T
        )
        loss = functional.cross_entropy(logits[valid], batch.tokens.roll(-1)[rows][valid], reduction="sum")
        return forerun.Attempt(loss / valid.sum().clamp(min=1), anchors, logits.argmax(2))

    def config(self) -> dict[str, Any]:
        return Config(medusa_heads=self.depth).model_dump()


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("medusa", Medusa)


@forerun.hookimpl
def register_trainers(register: forerun.Register) -> None:
    register("medusa", MedusaTrainer)
