"""What each of llama.cpp's architectures adds to a config, and how its tensors differ from Llama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf import ExpertGatingFuncType

from forerun.core.loader.gguf.keys import Keys

_Table = dict[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"
_GEMMA_3_27B = 62  # layers; only this size scales its scores by another width than its heads'


@dataclass(frozen=True)
class Family:
    """One architecture. `config` is given the keys that all share, and returns the rest."""

    model_type: str
    config: Callable[[Keys, _Table], _Table]
    modules: Mapping[str, str] = field(default_factory=dict)  # its own names in a block; `names.py` has the usual ones
    norms_hold_one: bool = False  # transformers stores w and multiplies by 1 + w, and the file stores that sum
    paired: bool = False  # the rows of a query or key head lie next to their rotary partners
    tiled: bool = False  # DeltaNet's value heads take turns among the key heads, and are not grouped by them
    partial_rope: bool = False


def _kv_heads(keys: Keys, table: _Table) -> _Table:
    return {"num_key_value_heads": keys.size("attention.head_count_kv", table["num_attention_heads"])}


def _dense(keys: Keys, table: _Table) -> _Table:
    if keys.get("expert_count"):
        raise keys.unsupported("expert_count", "a mixture of experts")
    return _kv_heads(keys, table) | {"intermediate_size": keys.size("feed_forward_length")}


def _experts(
    keys: Keys, count: str = "num_experts", top_k: str = "num_experts_per_tok", sigmoid: bool = False
) -> _Table:
    gating = ExpertGatingFuncType.SIGMOID if sigmoid else ExpertGatingFuncType.SOFTMAX
    keys.require("expert_gating_func", int(gating), "another kind of router")
    keys.require("expert_group_count", 1, "experts in groups")
    if not sigmoid and keys.get("expert_weights_scale") not in (None, 0, 1):
        raise keys.unsupported("expert_weights_scale", "scaled experts")
    return {count: keys.size("expert_count"), top_k: keys.size("expert_used_count")}


def _expert_widths(keys: Keys, shared: bool = False) -> _Table:
    widths = {"moe_intermediate_size": keys.size("expert_feed_forward_length")}
    return widths | (
        {"shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length")} if shared else {}
    )


def _layer_types(keys: Keys, period: int) -> list[str]:
    """Layers slide as the file lists them, or else but for the last of each `period`."""
    key = "attention.sliding_window_pattern"
    slides = keys.listed(key) or [(index + 1) % keys.size(key, period) for index in range(keys.layers)]
    return [_SLIDING if one and keys.get("attention.sliding_window") else _FULL for one in slides]


def _llama(keys: Keys, table: _Table) -> _Table:
    window = {"sliding_window": keys.get("attention.sliding_window") or None}
    if keys.get("expert_count"):
        sizes = _kv_heads(keys, table) | {"intermediate_size": keys.size("feed_forward_length")}
        return {"model_type": "mixtral"} | sizes | window | _experts(keys, "num_local_experts")
    own = _dense(keys, table) | {"mlp_bias": keys.in_a_block("ffn_up.bias")}
    return own | {"model_type": "mistral"} | window if window["sliding_window"] else own


def _qwen_moe(keys: Keys, table: _Table) -> _Table:
    older = keys.architecture == "qwen2moe"
    own = {"norm_topk_prob": keys.get("expert_weights_norm", not older)}
    own |= {"qkv_bias": table["attention_bias"]} if older else {}
    return own | _kv_heads(keys, table) | _experts(keys) | _expert_widths(keys, shared=older)


def _qwen3_5(keys: Keys, table: _Table) -> _Table:
    period, heads = keys.size("full_attention_interval", 4), keys.size("ssm.time_step_rank")
    recurrent = keys.listed("attention.recurrent_layers") or [(index + 1) % period for index in range(keys.layers)]
    own = {
        "layer_types": ["linear_attention" if one else _FULL for one in recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "partial_rotary_factor": table["rope_parameters"]["partial_rotary_factor"],
        "mtp_num_hidden_layers": keys.size("nextn_predict_layers", 0, least=0),
    }
    if keys.architecture == "qwen35":
        return own | _dense(keys, table)
    keys.require("expert_weights_norm", True, "experts whose weights are not normalised")
    return own | _kv_heads(keys, table) | _experts(keys) | _expert_widths(keys, shared=True)


def _gemma(keys: Keys, table: _Table) -> _Table:
    local = {"rope_type": "default", "rope_theta": float(keys.get("rope.freq_base_swa", 10000))}
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": _layer_types(keys, 6),
        "sliding_window": keys.get("attention.sliding_window") or table["max_position_embeddings"],
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "rope_parameters": {_FULL: table["rope_parameters"], _SLIDING: local},
    }


def _gemma_3(keys: Keys, table: _Table) -> _Table:
    width = table["hidden_size"] // table["num_attention_heads"] if keys.layers == _GEMMA_3_27B else table["head_dim"]
    return _gemma(keys, table) | _dense(keys, table) | {"query_pre_attn_scalar": width}


def _gemma_4(keys: Keys, table: _Table) -> _Table:
    own, head_dim = _gemma(keys, table), keys.size("attention.key_length_swa")
    keys.require("attention.value_length_swa", head_dim, "values of another size than its keys")
    keys.require("rope.dimension_count_swa", head_dim, "RoPE on a part of each head")
    kv_heads, widths = keys.sizes("attention.head_count_kv"), keys.sizes("feed_forward_length")
    full = [index for index, kind in enumerate(own["layer_types"]) if kind == _FULL]
    if full[-1:] != [keys.layers - 1]:
        raise keys.unsupported("attention.sliding_window_pattern", "a last layer that slides")
    own |= {
        "head_dim": head_dim,
        "num_key_value_heads": next((count for index, count in enumerate(kv_heads) if index not in full), kv_heads[0]),
        "per_layer_config": {at: {"head_dim": table["head_dim"], "num_key_value_heads": kv_heads[at]} for at in full},
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.size("attention.shared_kv_layers", 0, least=0),
        "attention_k_eq_v": not {f"blk.{full[0]}.attn_{one}.weight" for one in ("v", "qkv")} & keys.tensors.keys(),
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": table["vocab_size"],
    }
    if keys.get("expert_count"):
        own |= {"enable_moe_block": True} | _experts(keys, top_k="top_k_experts") | _expert_widths(keys)
    return own


def _gpt_oss(keys: Keys, table: _Table) -> _Table:
    rope = table["rope_parameters"]
    keys.require("rope.freq_base_swa", rope["rope_theta"], "another RoPE in its sliding layers")
    own = {
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "layer_types": _layer_types(keys, 2),
        "sliding_window": keys.size("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,  # older files omit it
    }
    return own | _kv_heads(keys, table) | _experts(keys, "num_local_experts")


def _lfm2(keys: Keys, table: _Table) -> _Table:
    if keys.get("attention.sliding_window"):
        raise keys.unsupported("attention.sliding_window", "sliding attention")
    kv_heads = keys.sizes("attention.head_count_kv")
    own = {
        "layer_types": [_FULL if count else "conv" for count in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "intermediate_size": keys.size("feed_forward_length"),
        "norm_eps": table["rms_norm_eps"],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": keys.in_a_block("shortconv.conv.bias"),
    }
    if keys.architecture == "lfm2":
        return own | {"block_auto_adjust_ff_dim": False}
    own |= {
        "num_dense_layers": keys.size("leading_dense_block_count", 0, least=0),
        "use_expert_bias": keys.in_a_block("exp_probs_b.bias"),
        "norm_topk_prob": keys.get("expert_weights_norm", True),
        "routed_scaling_factor": float(keys.get("expert_weights_scale") or 1),
    }
    return own | _experts(keys, sigmoid=True) | _expert_widths(keys)


_SHARED_EXPERT = {f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")}
_SHARED_EXPERT |= {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
_QWEN_3_5 = _SHARED_EXPERT | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA_4 = _GEMMA | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps": f"experts.*.{part}_proj" for part in ("gate", "up", "down")},
}
_GPT_OSS = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
}
_LFM2_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}
_LFM2 = {
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    **{f"ffn_{part}": f"feed_forward.{own}" for part, own in _LFM2_PARTS.items()},
    **{f"ffn_{part}_exps": f"feed_forward.experts.*.{own}" for part, own in _LFM2_PARTS.items()},
}
_HYBRID: dict[str, Any] = {"config": _qwen3_5, "modules": _QWEN_3_5, "norms_hold_one": True, "partial_rope": True}

FAMILIES = {  # by `general.architecture`
    "gemma3": Family("gemma3_text", _gemma_3, _GEMMA, norms_hold_one=True),
    "gemma4": Family("gemma4_text", _gemma_4, _GEMMA_4),
    "gpt-oss": Family("gpt_oss", _gpt_oss, _GPT_OSS),
    "lfm2": Family("lfm2", _lfm2, _LFM2),
    "lfm2moe": Family("lfm2_moe", _lfm2, _LFM2),
    "llama": Family("llama", _llama, paired=True),
    "qwen2": Family("qwen2", _dense),
    "qwen2moe": Family("qwen2_moe", _qwen_moe, _SHARED_EXPERT),
    "qwen3": Family("qwen3", _dense),
    "qwen3moe": Family("qwen3_moe", _qwen_moe),
    "qwen35": Family("qwen3_5_text", **_HYBRID, tiled=True),
    "qwen35moe": Family("qwen3_5_moe_text", **_HYBRID, tiled=True),
    # It computes what Qwen3.5 does, and a file keeps its projections apart, as that does and perhaps in two types.
    "qwen3next": Family("qwen3_5_moe_text", **_HYBRID),
}
