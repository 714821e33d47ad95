"""LFM2: short convolutions in most blocks, and attention in the rest."""

from typing import Any

from forerun.core.models.native.architecture import Architecture, Layer, Residual
from forerun.core.models.native.layers.attention import Attention
from forerun.core.models.native.layers.convolution import ShortConvolution
from forerun.core.models.native.layers.experts import Experts
from forerun.core.models.native.layers.mlp import Mlp
from forerun.kernels.interface import cdiv


def _mixer(config: Any, index: int) -> Layer:
    if config.layer_types[index] == "conv":
        return ShortConvolution(f"layers.{index}.conv", config.hidden_size, config.conv_L_cache, config.conv_bias)
    return Attention(
        f"layers.{index}.self_attn",
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        head_norms=True,
        output_module="out_proj",
        norm_modules=("q_layernorm", "k_layernorm"),
    )


def _feed_forward(config: Any, index: int) -> Layer:
    name, width = f"layers.{index}.feed_forward", config.intermediate_size
    if config.model_type == "lfm2_moe" and index >= config.num_dense_layers:
        return Experts(
            name,
            config.num_experts,
            config.num_experts_per_tok,
            config.moe_intermediate_size,
            sigmoid=True,
            renormalise=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            selection_bias="expert_bias" if config.use_expert_bias else None,
        )
    if config.model_type == "lfm2" and config.block_auto_adjust_ff_dim:
        width = int(2 * width / 3)
        if (factor := config.block_ffn_dim_multiplier) is not None:
            width = cdiv(int(factor * width), config.block_multiple_of) * config.block_multiple_of
    return Mlp(name, width, modules=("w1", "w3", "w2"))


def _block(config: Any, index: int) -> list[Residual]:
    return [
        Residual(f"layers.{index}.operator_norm", _mixer(config, index)),
        Residual(f"layers.{index}.ffn_norm", _feed_forward(config, index)),
    ]


def describe(config: Any) -> Architecture | None:
    if set(config.layer_types) - {"conv"} != {"full_attention"}:
        return None
    blocks = [_block(config, index) for index in range(config.num_hidden_layers)]
    tied = config.tie_word_embeddings
    return Architecture(
        config.vocab_size, config.hidden_size, config.norm_eps, tied, blocks, final_norm="embedding_norm"
    )
