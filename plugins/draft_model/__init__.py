"""The `draft_model` proposer."""

from typing import Any

import pydantic
import torch
from torch import Tensor
from torch.nn import functional

import forerun
from forerun.plugins.draft_model.checking import with_another_tokenizer
from forerun.plugins.draft_model.retokenising import RetokenisingDrafter
from forerun.plugins.draft_model.vocabularies import share_vocabulary

_MOST_NODES = 11
_KEYS_OF_HEADS = {"dflash_config", "draft_vocab_size", "eagle_config", "speculators_model_type"}


def _is_head(checkpoint: forerun.CheckpointInfo) -> bool:
    """Tell a head from a whole model, by its config where possible, as looking at its tensors downloads them."""
    config = checkpoint.config
    return bool(config.keys() & _KEYS_OF_HEADS) or (
        config.get("num_hidden_layers") == 1 and "fc.weight" in checkpoint.tensor_names
    )


class DraftModel(forerun.TensorProposer):
    """Drafts with a smaller language model, whatever its tokenizer."""

    class Options(forerun.DrafterOptions):
        """The options of `draft_model`."""

        use_heterogeneous_vocab: bool | None = pydantic.Field(
            default=None, description="Accepted for vLLM's sake, with no effect: another tokenizer is always allowed."
        )

    @classmethod
    def recognises(cls, checkpoint: forerun.CheckpointInfo) -> int:
        return int("model_type" in checkpoint.config)  # the weakest claim, as other methods' checkpoints have that too

    @classmethod
    def options_to_check(cls, setup: forerun.CheckSetup) -> list[dict[str, Any]]:
        sampled = {"model": setup.model, "draft_sample_method": "probabilistic"}
        return [{"model": setup.model}, sampled, {"model": with_another_tokenizer(setup)}]

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        if _is_head(given := forerun.CheckpointInfo(self.options.model, self.options.revision)):
            raise forerun.ModelError(f"{given.name!r} is a head, not a whole language model; leave 'method' out")
        self._model = setup.load_model(self.options.model, self.options.revision, self.options.quantization)
        if not share_vocabulary(self._model, setup.target):
            self.substitute = RetokenisingDrafter(setup, self._model, _MOST_NODES)
            return
        self.capturable = self._model.capturable
        self._vocab_size = setup.target.vocab_size
        self.needs = forerun.Needs(
            kv_layers=self._model.kv_layers,
            max_context=self._model.max_context,
            probs=self.options.sampled,
            max_nodes=_MOST_NODES,
        )

    def read(self, reading: forerun.Reading) -> Tensor:
        return self._model.run(reading.places, reading.tokens, reading.last)

    def draft(self, frontier: forerun.Frontier, state: Tensor) -> forerun.Draft:
        logits = state
        confidence = logits[:, :0]
        tokens, probs = list[Tensor](), []
        for depth in range(frontier.width):
            if depth:
                if not frontier.promising(confidence):
                    break
                logits = self._model.run(frontier.place(depth - 1), tokens[-1])
            if extra := self._vocab_size - logits.shape[1]:
                logits = functional.pad(logits, (0, extra), value=-torch.inf)
            drawn, q = frontier.sample(logits, depth) if self.needs.probs else (logits.argmax(1), None)
            tokens.append(drawn)
            probs += [] if q is None else [q]
            confidence = torch.cat([confidence, logits.softmax(1).gather(1, drawn[:, None])], 1)
        lengths = frontier.limits.clamp(max=len(tokens))
        drawn_from = torch.stack(probs, 1) if probs else None
        return forerun.Draft(torch.stack(tokens, 1), lengths, probs=drawn_from, confidence=confidence)


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("draft_model", DraftModel)
