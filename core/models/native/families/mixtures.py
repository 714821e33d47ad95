"""Mixtral, Qwen2-MoE and Qwen3-MoE."""

from typing import Any

from forerun.core.models.native.architecture import Architecture, Layer, Residual
from forerun.core.models.native.layers.attention import Attention
from forerun.core.models.native.layers.experts import Experts
from forerun.core.models.native.layers.mlp import Mlp


def _feed_forward(config: Any, index: int) -> Layer:
    name, top_k = f"layers.{index}.mlp", config.num_experts_per_tok
    if config.model_type == "mixtral":
        return Experts(name, config.num_local_experts, top_k, config.intermediate_size)
    if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
        return Mlp(name, config.intermediate_size)
    shared = config.shared_expert_intermediate_size if config.model_type == "qwen2_moe" else 0
    sizes = (config.num_experts, top_k, config.moe_intermediate_size)
    return Experts(name, *sizes, renormalise=config.norm_topk_prob, shared_width=shared)


def _block(config: Any, index: int) -> list[Residual]:
    family, name = config.model_type, f"layers.{index}"
    bias = family == "qwen3_moe" and config.attention_bias
    slides = family != "qwen2_moe" or config.layer_types[index] == "sliding_attention"
    attention = Attention(
        f"{name}.self_attn",
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        window=config.sliding_window if slides else None,
        qkv_bias=config.qkv_bias if family == "qwen2_moe" else bias,
        output_bias=bias,
        head_norms=family == "qwen3_moe",
    )
    mlp = _feed_forward(config, index)
    return [Residual(f"{name}.input_layernorm", attention), Residual(f"{name}.post_attention_layernorm", mlp)]


def describe(config: Any) -> Architecture | None:
    if config.hidden_act != "silu" or config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return None
    blocks = [_block(config, index) for index in range(config.num_hidden_layers)]
    return Architecture(config.vocab_size, config.hidden_size, config.rms_norm_eps, config.tie_word_embeddings, blocks)
