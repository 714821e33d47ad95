"""How far a model's positions reach, and its rotary table."""

from typing import Any

import torch
from torch import Tensor

_WITHOUT_A_LIMIT = 2048


def _ropes(config: Any) -> list[dict[str, Any]]:
    """A config has one set of RoPE parameters, or one for each kind of layer."""
    table = getattr(config, "rope_parameters", None) or {}
    return [table] if "rope_type" in table else [one for one in table.values() if isinstance(one, dict)]


def context_limit(config: Any) -> tuple[int, str]:
    """The most positions that can be decoded exactly, and the reason for that limit."""
    limit = getattr(config, "max_position_embeddings", None) or _WITHOUT_A_LIMIT
    for rope in (ropes := _ropes(config)):
        kind = rope.get("rope_type")
        original = rope.get("original_max_position_embeddings") or limit
        # A config that scales only some kinds of layer linearly, as Gemma 3's does, states the scaled length.
        if kind == "yarn" or (kind == "linear" and len(ropes) == 1):
            limit = max(limit, int(original * (rope.get("factor") or 1)))
        elif kind == "dynamic":
            return (
                limit,
                "beyond it, dynamic RoPE would make the answer follow the longest request in the batch",
            )
    return limit, "the model's context"


def short_context(config: Any) -> int | None:
    """The longest context that LongRoPE's short factors serve. A longer one takes the long ones throughout."""
    lengths = (one["original_max_position_embeddings"] for one in _ropes(config) if one.get("rope_type") == "longrope")
    return min(lengths, default=None)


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
        length = positions if rope["rope_type"] == "longrope" else None
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length, layer_type=layer_type)
    if 2 * len(frequencies) != dim:
        raise ValueError(f"its RoPE parameters turn {2 * len(frequencies)} numbers of a head, where it needs {dim}")
    angles = torch.arange(positions).float()[:, None] * frequencies.float()
    return torch.cat([angles.cos(), angles.sin()], 1) * gain
