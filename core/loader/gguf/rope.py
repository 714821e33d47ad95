"""Makes the RoPE parameters that a GGUF file's metadata stand for."""

import math
from typing import Any

import torch

from forerun.core.errors import ModelError
from forerun.core.loader.gguf.keys import Keys
from forerun.core.loader.gguf.tensors import read_tensor

ROPE_DIVISORS = "rope_freqs.weight"
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor", "truncate": "truncate"}
_UNTURNED = 1e29  # Gemma 4 stops a frequency by a divisor above this


def _divided_rope(divisors: torch.Tensor, theta: float, context: int) -> dict[str, Any]:
    """The file gives a divisor for each frequency. Llama 3's are named as such, so that its config is the original."""
    factor = divisors.max().item()
    if factor > _UNTURNED and torch.equal(divisors == 1, torch.arange(len(divisors)) < (divisors < factor).sum()):
        return {"rope_type": "proportional", "partial_rotary_factor": int((divisors == 1).sum()) / len(divisors)}
    low, high, original = _LLAMA_3.values()
    turns = original / (2 * math.pi) / theta ** (torch.arange(len(divisors)) / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if torch.allclose(divisors, 1 / ((1 - kept) / factor + kept), rtol=1e-4):
        return {"rope_type": "llama3", "factor": factor, **_LLAMA_3}
    lists = {"short_factor": divisors.tolist(), "long_factor": divisors.tolist()}
    plain = {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": context}
    return {"rope_type": "longrope", **lists, **plain}


def rope_parameters(keys: Keys, head_dim: int, context: int, partial: bool) -> dict[str, Any]:
    """The RoPE of the layers that have no window. With `partial`, it may turn only the start of each head."""
    divisors, turned = keys.tensors.get(ROPE_DIVISORS), keys.size("rope.dimension_count", head_dim)
    if turned != head_dim and (not partial or turned > head_dim):
        raise keys.unsupported("rope.dimension_count", "RoPE on a part of each head")
    if keys.get("attention.rope_pattern") is not None:
        raise keys.unsupported("attention.rope_pattern", "layers without RoPE")
    for key in ("attn_factor", "yarn_ext_factor", "yarn_log_multiplier", "alpha"):
        if keys.get(f"rope.scaling.{key}") not in (None, 1 if key.endswith("factor") else 0):
            raise keys.unsupported(f"rope.scaling.{key}", "its own kind of RoPE scaling")
    table = {"rope_type": "default", "rope_theta": float(keys.get("rope.freq_base", 10000))}
    table |= {"partial_rotary_factor": turned / head_dim} if partial else {}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1
    scaled = kind != "none" and factor != 1
    if kind not in ("none", "linear", "yarn") or (scaled and divisors):
        raise keys.unsupported("rope.scaling.type", f"the RoPE scaling {kind!r:.40}" + " twice over" * bool(divisors))
    if divisors:
        values = read_tensor(divisors)
        if not isinstance(values, torch.Tensor) or values.shape != (head_dim // 2,):
            raise ModelError(f"{divisors.path} stores {ROPE_DIVISORS!r} in the wrong shape; convert the model again")
        return table | _divided_rope(values.float(), table["rope_theta"], context)  # type: ignore[arg-type]
    if scaled:
        table |= {"rope_type": kind, "factor": factor}
    if scaled and kind == "yarn":
        table["original_max_position_embeddings"] = keys.size("rope.scaling.original_context_length", context)
        given = {name: keys.get(f"rope.scaling.yarn_{key}") for key, name in _YARN.items()}
        table |= {name: value for name, value in given.items() if value is not None}
    return table
