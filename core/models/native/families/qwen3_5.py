"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most blocks, and gated attention in the rest."""

from typing import Any

from forerun.core.models.native.architecture import Architecture, Layer, Residual
from forerun.core.models.native.layers.attention import Attention
from forerun.core.models.native.layers.delta_net import DeltaNet
from forerun.core.models.native.layers.experts import Experts
from forerun.core.models.native.layers.mlp import Mlp


def _mixer(config: Any, name: str, kind: str) -> Layer:
    if kind == "linear_attention":
        return DeltaNet(
            f"{name}.linear_attn",
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
            interleaved=config.model_type == "qwen3_next",
        )
    return Attention(
        f"{name}.self_attn",
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norms=True,
        gated=True,
        rotary_dim=int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)),
    )


def _feed_forward(config: Any, name: str, index: int) -> Layer:
    is_next, count = config.model_type == "qwen3_next", getattr(config, "num_experts", 0)
    is_dense = is_next and (index in config.mlp_only_layers or not count or (index + 1) % config.decoder_sparse_step)
    if is_dense or config.model_type == "qwen3_5_text":
        return Mlp(f"{name}.mlp", config.intermediate_size)
    sizes = (count, config.num_experts_per_tok, config.moe_intermediate_size)
    renormalise = not is_next or config.norm_topk_prob
    return Experts(f"{name}.mlp", *sizes, renormalise=renormalise, shared_width=config.shared_expert_intermediate_size)


def _block(config: Any, name: str, index: int, kind: str) -> list[Residual]:
    return [
        Residual(f"{name}.input_layernorm", _mixer(config, name, kind)),
        Residual(f"{name}.post_attention_layernorm", _feed_forward(config, name, index)),
    ]


def describe(config: Any) -> Architecture | None:
    if config.hidden_act != "silu" or set(config.layer_types) - {"linear_attention"} != {"full_attention"}:
        return None
    kinds = enumerate(config.layer_types[: config.num_hidden_layers])
    blocks = [_block(config, f"layers.{index}", index, kind) for index, kind in kinds]
    tied = config.tie_word_embeddings
    return Architecture(config.vocab_size, config.hidden_size, config.rms_norm_eps, tied, blocks, norms="1+w")
