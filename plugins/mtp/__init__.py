"""The `mtp` proposer: multi-token prediction, with the head that a model's own makers trained."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

import forerun
from forerun.plugins.mtp import assistant, inner, samples

_MOST_NODES = 6
_OLDER_NAMES = ("qwen3_next_mtp", "qwen3_5_mtp", "gemma4_mtp")  # vLLM's


class Mtp(forerun.TensorProposer):
    """Drafts with the MTP head in the target's checkpoint, or with a Gemma 4 assistant."""

    class Options(forerun.DrafterOptions):
        """The options of the `mtp` proposer."""

        model: Any = Field(default=None, description="An assistant, or a model with the head. Default: the target.")
        draft_vocab_size: PositiveInt | None = Field(
            default=None,
            description="On a CPU, after an ASCII token, score only the ids below this. Default: by the model's size.",
        )

    @classmethod
    def recognises(cls, checkpoint: forerun.CheckpointInfo) -> int:
        # A whole model that carries a head is left to `draft_model`.
        return 2 * assistant.is_assistant(checkpoint)

    @classmethod
    def volunteers(cls, checkpoint: forerun.CheckpointInfo, setup: forerun.Setup) -> bool:
        return inner.is_announced(checkpoint) and inner.is_stored(checkpoint)

    @classmethod
    def options_to_check(cls, setup: forerun.CheckSetup) -> list[dict[str, Any]]:
        head = samples.save_inner_head(setup)
        return [
            {"model": head},
            {"model": head, "draft_sample_method": "probabilistic", "draft_vocab_size": setup.vocab_size // 2},
            {"model": samples.save_assistant(setup)},
        ]

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        options = self.options
        head = setup.open_decoder(options.model, options.revision, options.quantization)
        kind = assistant.Assistant if assistant.is_assistant(head) else inner.InnerHead
        self._network: assistant.Assistant | inner.InnerHead = kind(setup, head)
        self.needs = forerun.Needs(
            taps=(setup.target.num_layers,),
            kv_layers=head.kv_layers,
            prompt_embeds=kind is inner.InnerHead,
            probs=options.sampled,
            max_nodes=_MOST_NODES,
        )
        if options.model is not None:  # the target's own may be in the default, which is to be quiet
            self.advice = f"The likely cause is that {head.name!r} was made for another model or fine-tune."

    def read(self, reading: forerun.Reading) -> Tensor:
        return self._network.read(reading)

    def draft(self, frontier: forerun.Frontier, state: Tensor) -> forerun.Draft:
        network = self._network
        tokens, chances, probs = [frontier.last_tokens], list[Tensor](), []
        for depth in range(frontier.width):
            if depth and not frontier.promising(torch.stack(chances, 1)):
                break
            logits, ids, state = network.step(frontier, depth, tokens[-1], state)
            if self.needs.probs:
                drawn, q = network.output.sample(frontier, logits, depth, ids)
                chance = q.gather(1, drawn[:, None])[:, 0]
                probs.append(q)
            else:
                drawn, chance = network.output.best(logits)
                drawn = drawn if ids is None else ids.gather(1, drawn[:, None])[:, 0]
            tokens.append(drawn)
            chances.append(chance)
        return forerun.Draft(
            torch.stack(tokens[1:], 1),
            frontier.limits.clamp(max=len(chances)),
            probs=torch.stack(probs, 1) if probs else None,
            confidence=torch.stack(chances, 1),
        )


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("mtp", Mtp, spellings={("method", name): {} for name in _OLDER_NAMES})
