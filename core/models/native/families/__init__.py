"""The families that run natively. Each describes a transformers config, or gives None for a variant that it cannot."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.loader.wrappers import is_tied, language_config
from forerun.core.models.causal_lm import is_customised
from forerun.core.models.native.architecture import Architecture
from forerun.core.models.native.families import gemma, gpt_oss, lfm2, llama, mixtures, phi3, qwen3_5

FAMILIES: dict[str, Callable[[Any], Architecture | None]] = {  # by `model_type`
    "gemma3_text": gemma.describe_3,
    "gemma4_text": gemma.describe_4,
    "gemma4_unified_text": gemma.describe_4,
    "gpt_oss": gpt_oss.describe,
    "lfm2": lfm2.describe,
    "lfm2_moe": lfm2.describe,
    "llama": llama.describe,
    "mistral": llama.describe,
    "mixtral": mixtures.describe,
    "phi3": phi3.describe,
    "qwen2": llama.describe,
    "qwen2_5_vl_text": llama.describe,
    "qwen2_vl_text": llama.describe,
    "qwen2_moe": mixtures.describe,
    "qwen3": llama.describe,
    "qwen3_vl_text": llama.describe,
    "qwen3_moe": mixtures.describe,
    "qwen3_next": qwen3_5.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe,
}


def describe(checkpoint: Checkpoint) -> Architecture | None:
    """Return None if the model needs transformers' own code."""
    config = language_config(checkpoint.config)
    if config.model_type not in FAMILIES or not getattr(config, "is_causal", True):
        return None
    if checkpoint.module is not None and any(map(is_customised, checkpoint.module.modules())):
        return None
    described = FAMILIES[config.model_type](config)
    return described and replace(described, tied=is_tied(checkpoint.config))
