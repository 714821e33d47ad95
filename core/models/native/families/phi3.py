"""Phi-3 and Phi-4."""

from typing import Any

from forerun.core.models.native.architecture import Architecture, Residual
from forerun.core.models.native.layers.attention import Attention
from forerun.core.models.native.layers.mlp import Mlp


def _block(config: Any, name: str) -> list[Residual]:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention = Attention(
        f"{name}.self_attn",
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        window=config.sliding_window,
        rotary_dim=int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1)),
        stacked="qkv_proj",
    )
    mlp = Mlp(f"{name}.mlp", config.intermediate_size, stacked="gate_up_proj")
    return [Residual(f"{name}.input_layernorm", attention), Residual(f"{name}.post_attention_layernorm", mlp)]


def describe(config: Any) -> Architecture | None:
    if config.hidden_act != "silu":
        return None
    blocks = [_block(config, f"layers.{index}") for index in range(config.num_hidden_layers)]
    return Architecture(config.vocab_size, config.hidden_size, config.rms_norm_eps, config.tie_word_embeddings, blocks)
