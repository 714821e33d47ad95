"""Gemma 3 and Gemma 4."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from forerun.core.models.native.architecture import Architecture, Layer, PerLayerEmbedding, Residual
from forerun.core.models.native.layers.attention import Attention
from forerun.core.models.native.layers.experts import Experts
from forerun.core.models.native.layers.mlp import Mlp
from forerun.core.models.native.layers.mlp_and_experts import MlpAndExperts
from forerun.core.models.native.layers.per_layer import PerLayerInput
from forerun.core.models.native.loader import NormForm

_FULL, _SLIDING = "full_attention", "sliding_attention"


def _is_usual(config: Any) -> bool:
    return config.hidden_activation == "gelu_pytorch_tanh" and {*config.layer_types} <= {_FULL, _SLIDING}


def _attention(config: Any, index: int, sizes: Any, **options: Any) -> Attention:
    kind = config.layer_types[index]
    return Attention(
        f"layers.{index}.self_attn",
        query_heads=config.num_attention_heads,
        kv_heads=sizes.num_key_value_heads,
        head_dim=sizes.head_dim,
        window=config.sliding_window if kind == _SLIDING else None,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norms=True,
        layer_type=kind,
        **options,
    )


def _sandwiches(name: str, attention: Layer, mlp: Layer) -> list[Residual]:
    return [
        Residual(f"{name}.input_layernorm", attention, f"{name}.post_attention_layernorm"),
        Residual(f"{name}.pre_feedforward_layernorm", mlp, f"{name}.post_feedforward_layernorm"),
    ]


def _decoder(config: Any, blocks: Sequence[Sequence[Residual]], norms: NormForm) -> Architecture:
    sizes = (config.vocab_size, config.hidden_size, config.rms_norm_eps, config.tie_word_embeddings)
    scale, cap = config.hidden_size**0.5, config.final_logit_softcapping
    return Architecture(*sizes, blocks, norms, embedding_scale=scale, logit_cap=cap)


def describe_3(config: Any) -> Architecture | None:
    if not _is_usual(config) or config.use_bidirectional_attention or config.attn_logit_softcapping:
        return None
    blocks = []
    for index in range(config.num_hidden_layers):
        attention = _attention(config, index, config, scale=config.query_pre_attn_scalar**-0.5)
        mlp = Mlp(f"layers.{index}.mlp", config.intermediate_size, activation="gelu")
        blocks.append(_sandwiches(f"layers.{index}", attention, mlp))
    return _decoder(config, blocks, "1+w")


def _block_4(config: Any, index: int, shared_kv: int | None, per_layer: PerLayerEmbedding | None) -> list[Residual]:
    name, keys_as_values = f"layers.{index}", config.attention_k_eq_v and config.layer_types[index] == _FULL
    options = {"scale": 1.0, "value_norm": True, "keys_as_values": keys_as_values, "shared_kv": shared_kv}
    width = config.intermediate_size * (2 if config.use_double_wide_mlp and shared_kv is not None else 1)
    mlp = Mlp(f"{name}.mlp", width, activation="gelu")
    block = _sandwiches(name, _attention(config, index, config.per_layer_config[index], **options), mlp)
    if getattr(config, "enable_moe_block", False):
        sizes = (config.num_experts, config.top_k_experts, config.moe_intermediate_size)
        experts = Experts(name, *sizes, "router.proj", expert_scales="router.per_expert_scale", activation="gelu")
        block[1] = Residual(None, MlpAndExperts(name, mlp, experts))
    if per_layer:
        block.append(Residual(None, PerLayerInput(name, per_layer, index), f"{name}.post_per_layer_input_norm"))
    return [*block[:-1], replace(block[-1], scalar=f"{name}.layer_scalar")]


def describe_4(config: Any) -> Architecture | None:
    count, kinds = config.num_hidden_layers, config.layer_types
    unshared = count - config.num_kv_shared_layers
    donors = {kind: index for index, kind in enumerate(kinds[:unshared])}
    width = getattr(config, "hidden_size_per_layer_input", 0)
    if not _is_usual(config) or {*kinds} - donors.keys():
        return None
    if width and config.vocab_size_per_layer_input != config.vocab_size:
        return None
    per_layer = PerLayerEmbedding(width, count) if width else None
    blocks = [_block_4(config, at, None if at < unshared else donors[kinds[at]], per_layer) for at in range(count)]
    return replace(_decoder(config, blocks, "float32 w"), per_layer=per_layer)
