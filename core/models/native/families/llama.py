"""Llama, Mistral, Qwen2 and Qwen3, and the language models of Qwen-VL, whose axes of RoPE all agree on text."""

from typing import Any

from forerun.core.loader.wrappers import is_tied
from forerun.core.models.native.architecture import Architecture, Residual
from forerun.core.models.native.layers.attention import Attention
from forerun.core.models.native.layers.mlp import Mlp

_ALIKE = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}


def _window(config: Any, index: int) -> int | None:
    if config.model_type.startswith("qwen") and hasattr(config, "layer_types"):
        return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
    return config.sliding_window if config.model_type == "mistral" else None


def _block(config: Any, index: int) -> list[Residual]:
    family, name = _ALIKE.get(config.model_type, config.model_type), f"layers.{index}"
    bias = family in ("llama", "qwen3") and config.attention_bias
    attention = Attention(
        f"{name}.self_attn",
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        window=_window(config, index),
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        head_norms=family == "qwen3",
    )
    mlp = Mlp(f"{name}.mlp", config.intermediate_size, bias=family == "llama" and config.mlp_bias)
    return [Residual(f"{name}.input_layernorm", attention), Residual(f"{name}.post_attention_layernorm", mlp)]


def describe(config: Any) -> Architecture | None:
    if config.hidden_act != "silu" or config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return None
    blocks = [_block(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config.vocab_size, config.hidden_size, config.rms_norm_eps, is_tied(config), blocks)
