"""gpt-oss."""

from typing import Any

from forerun.core.models.native.architecture import Architecture, Residual
from forerun.core.models.native.layers.attention import Attention
from forerun.core.models.native.layers.experts import Experts


def _block(config: Any, index: int) -> list[Residual]:
    name = f"layers.{index}"
    attention = Attention(
        f"{name}.self_attn",
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        window=config.sliding_window if config.layer_types[index] == "sliding_attention" else None,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        sinks=True,
    )
    experts = Experts(
        f"{name}.mlp",
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        width=config.intermediate_size,
        router="router",
        bias=True,
        clamp=(config.swiglu_limit, config.swiglu_alpha),
        interleaved=True,
    )
    return [Residual(f"{name}.input_layernorm", attention), Residual(f"{name}.post_attention_layernorm", experts)]


def describe(config: Any) -> Architecture | None:
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return None
    blocks = [_block(config, index) for index in range(config.num_hidden_layers)]
    sizes = (config.vocab_size, config.hidden_size, config.rms_norm_eps)
    return Architecture(*sizes, config.tie_word_embeddings, blocks, norms="float32 w")
