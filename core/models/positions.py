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


def rotary_table(config: Any, head_dim: int, positions: int) -> Tensor:
    """Compute the RoPE table [positions, head_dim], whose rows hold the cosines, then the sines."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
        gain = 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(positions).float()[:, None] * frequencies.float()
    return torch.cat([angles.cos(), angles.sin()], 1) * gain
