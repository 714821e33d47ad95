"""The `draft_model` proposer."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor
from torch.nn import functional

import forerun


def _check_tokenizers(draft: forerun.Model, target: forerun.Model) -> None:
    """Compare tokens, not sizes: models of one family pad their embeddings differently."""
    theirs, ours = draft.vocabulary(), target.vocabulary()
    if theirs is None or ours is None:
        if draft.vocab_size != target.vocab_size:
            raise forerun.ModelError(
                f"draft model {draft.name!r} has a vocabulary of {draft.vocab_size} and the target one of "
                f"{target.vocab_size}, and one of them has no tokenizer to compare; save the tokenizer beside each"
            )
    elif differing := [token for token in theirs.keys() & ours.keys() if theirs[token] != ours[token]]:
        token = min(differing)
        raise forerun.ModelError(
            f"draft model {draft.name!r} does not share the target's tokenizer (token {token} is {theirs[token]!r} "
            f"there, {ours[token]!r} here); choose one from the target's family"
        )


class DraftModel(forerun.TensorProposer):
    """Drafts with a smaller language model that shares the target's tokenizer."""

    class Options(BaseModel):
        model: Any = Field(description="The draft model: a Hub name or a folder.")
        revision: str | None = Field(default=None, description="Its branch, tag or commit on the Hub.")
        draft_sample_method: Literal["greedy", "probabilistic"] = Field(
            default="greedy", description="Take its most likely token, or sample at the request's temperature."
        )
        draft_tensor_parallel_size: Literal[1] | None = Field(default=None, description="It runs on one device.")

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> int:
        return 1 if "model_type" in config else 0  # the weakest claim, as any other method's checkpoint has that too

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self._model = setup.load_model(self.options.model, self.options.revision)
        _check_tokenizers(self._model, setup.target)
        self.capturable, self._vocab_size = self._model.capturable, setup.target.vocab_size
        self.needs = forerun.Needs(
            kv_layers=self._model.kv_layers,
            max_context=self._model.max_context,
            probs=self.options.draft_sample_method == "probabilistic",
            default_tokens=3,
        )

    def read(self, reading: forerun.Reading) -> Tensor:
        return self._model.run(reading.places, reading.tokens, reading.last)

    def draft(self, frontier: forerun.Frontier, state: Tensor) -> forerun.Draft:
        logits, tokens, probs = state, list[Tensor](), []
        for depth in range(frontier.width):
            if depth:
                logits = self._model.run(frontier.place(depth - 1), tokens[-1])
            if extra := self._vocab_size - logits.shape[1]:
                logits = functional.pad(logits, (0, extra), value=-torch.inf)
            drawn, q = frontier.sample(logits, depth) if self.needs.probs else (logits.argmax(1), None)
            tokens.append(drawn)
            probs += [] if q is None else [q]
        return forerun.Draft(torch.stack(tokens, 1), frontier.limits, probs=torch.stack(probs, 1) if probs else None)


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("draft_model", DraftModel)
