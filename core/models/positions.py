"""How far a model's positions reach, and its rotary table."""

from typing import Any

import torch
from torch import Tensor

_WITHOUT_A_LIMIT = 2048


def context_limit(config: Any) -> tuple[int, str]:
    """The most positions that can be decoded exactly, and the reason for that limit."""
    limit = getattr(config, "max_position_embeddings", None) or _WITHOUT_A_LIMIT
    table = getattr(config, "rope_parameters", None) or {}  # one set of parameters, or one for each kind of layer
    for rope in [table] if "rope_type" in table else [one for one in table.values() if isinstance(one, dict)]:
        kind = rope.get("rope_type")
        original = rope.get("original_max_position_embeddings") or limit
        if kind == "yarn":
            limit = max(limit, int(original * (rope.get("factor") or 1)))
        elif kind in ("dynamic", "longrope"):
            reason = f"beyond it, {kind} RoPE follows the longest request in the batch, which would change the answer"
            return (min(limit, original) if kind == "longrope" else limit), reason
    return limit, "the model's context"


def rotary_table(config: Any, dim: int, positions: int, layer_type: str | None = None) -> Tensor:
    """Compute the RoPE table [positions, dim], whose rows hold the cosines, then the sines.

    `layer_type` chooses among the parameters of a config that has a set for each kind of layer.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope["rope_type"] == "default":
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
        gain = 1.0
    else:
        if layer_type and getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[layer_type]
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    if 2 * len(frequencies) != dim:
        raise ValueError(f"its RoPE parameters turn {2 * len(frequencies)} numbers of a head, where it needs {dim}")
    angles = torch.arange(positions).float()[:, None] * frequencies.float()
    return torch.cat([angles.cos(), angles.sin()], 1) * gain
