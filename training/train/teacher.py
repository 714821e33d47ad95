"""Loads the target model for training, and frees all of it but the few parts that training needs."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from forerun.core.config.settings import Settings
from forerun.core.loader.identity import ModelIdentity
from forerun.core.registry.plugin_set import load_target


@dataclass(frozen=True)
class Teacher:
    """The target's embedding, output layer and description."""

    identity: ModelIdentity
    sample: str  # of its weights, by which an engine knows it without reading them all
    config: Any  # the transformers config of its text model
    num_layers: int
    embedding: Tensor  # [V, H], as are the output layer's weights
    output: Tensor

    @classmethod
    @torch.no_grad()
    def load(cls, settings: Settings) -> Self:
        # The reference kernels need no compiling, and the model's layers are never run.
        target = load_target(settings.model_copy(update={"kernels": "reference", "max_num_batched_tokens": 16}))
        model, device = target.model, target.kernels.device
        embedding = model.embed(torch.arange(model.vocab_size, device=device), raw=True).to(model.weight_dtype)
        units = torch.eye(model.hidden_size, device=device, dtype=target.kernels.dtype)
        output = (model.head(units) - model.head(units[:1] * 0)).T.to(model.weight_dtype).contiguous()
        identity = target.identify()
        sample = target.identify.sample_for(identity.weight_version)
        return cls(identity, sample, target.checkpoint.text_config, model.num_layers, embedding, output)
