"""Tiny models of the families beyond Llama's, and their GGUF files as llama.cpp's converter lays them out."""

import functools
import re

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from gguf_files import _pair_rows, write_file
from support import build

_SLIDING, _FULL = "sliding_attention", "full_attention"
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 3}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_DELTA = {"layer_types": ["linear_attention", _FULL, "linear_attention"], "linear_key_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 16}
_CONV = {"layer_types": ["conv", _FULL, "conv"]}
_LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}
_GEMMA_3 = {"num_hidden_layers": 6, "sliding_window": 4, "query_pre_attn_scalar": 16}
_GEMMA_3 |= {"rope_parameters": {_FULL: _LINEAR, _SLIDING: {"rope_type": "default", "rope_theta": 50.0}}}
_GEMMA_4 = {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "sliding_window": 4, "global_head_dim": 32}
_GEMMA_4 |= {"final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 64}
_SMALL = {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LARGE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
MODELS = {  # each begins with its architecture's name
    "llama, with experts": ("mixtral", _LOCAL),
    "qwen2moe": ("qwen2_moe", _SHARED),
    "qwen3moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", _DELTA),
    "qwen35moe": ("qwen3_5_moe_text", _DELTA | _SHARED),
    "qwen3next": ("qwen3_next", _DELTA | _SHARED),
    "gemma3": ("gemma3_text", _GEMMA_3),
    "gemma4, small": ("gemma4_text", _GEMMA_4 | _SMALL),
    "gemma4, with experts": ("gemma4_text", _GEMMA_4 | _LARGE),
    "gpt-oss": ("gpt_oss", _LOCAL | {"sliding_window": 4, "max_position_embeddings": 131072}),
    "lfm2": ("lfm2", _CONV | {"block_multiple_of": 32}),
    "lfm2moe": ("lfm2_moe", _CONV | _EXPERTS | {"num_dense_layers": 1}),
}
_OF_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_SUFFIXES = {
    "dt_bias": "dt_proj.bias",
    "sinks": "sinks.weight",
    "layer_scalar": "layer_scalar.weight",
    "expert_bias": "expert_bias.bias",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
}


@functools.cache
def model_of(name):
    model = build(MODELS[name][0], **_SIZES | MODELS[name][1])
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):  # as drawn, a state would forget within a token or two
            tensor.uniform_(-5, -1)
        elif key.endswith(("expert_bias", "layer_scalar")):
            tensor.uniform_(0.5, 1)
    return model


def _keys(model, heads):
    layers = model.config.per_layer_config
    config, get = layers[0], lambda *names: next(filter(None, (getattr(layers[0], name, None) for name in names)), None)
    count, kinds = config.num_hidden_layers, get("layer_types") or []
    last, rope = layers[count - 1], config.rope_parameters.get(_FULL, config.rope_parameters)
    ups = [tensor for name, tensor in model.state_dict().items() if re.search(r"(mlp.up_proj|forward.w3).weight", name)]
    keys = {
        "block_count": count + heads,
        "nextn_predict_layers": heads or None,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": len(ups[0]) if ups else get("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": last.head_dim,
        "attention.layer_norm_rms_epsilon": get("rms_norm_eps", "norm_eps"),
        "attention.sliding_window": get("sliding_window"),
        "final_logit_softcapping": get("final_logit_softcapping"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": config.rope_parameters.get(_SLIDING, {}).get("rope_theta"),
        "rope.scaling.type": rope["rope_type"] if "factor" in rope else None,
        "rope.scaling.factor": rope.get("factor"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "expert_count": get("num_experts", "num_local_experts"),
        "expert_used_count": get("num_experts_per_tok", "top_k_experts"),
        "expert_feed_forward_length": get("moe_intermediate_size", "intermediate_size"),
        "expert_shared_feed_forward_length": get("shared_expert_intermediate_size"),
        "leading_dense_block_count": get("num_dense_layers"),
        "shortconv.l_cache": get("conv_L_cache"),
    }
    if "conv" in kinds:
        keys["attention.head_count_kv"] = [config.num_key_value_heads * (kind == _FULL) for kind in kinds]
    if "linear_attention" in kinds:
        sizes = {"conv_kernel": 4, "state_size": 8, "group_count": 2, "time_step_rank": 6, "inner_size": 96}
        keys |= {f"ssm.{key}": size for key, size in sizes.items()} | {"rope.dimension_count": config.head_dim // 4}
        keys["full_attention_interval"] = 2
    if config.model_type == "gemma4_text":
        keys |= {
            "attention.key_length_swa": config.head_dim,
            "attention.head_count_kv": [layers[index].num_key_value_heads for index in range(count)],
            "attention.sliding_window_pattern": [kind == _SLIDING for kind in kinds],
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
            "feed_forward_length": [*map(len, ups)],
        }
    return keys


def _tiled(name, tensor):
    """Two key heads have three value heads each, which the file takes from each key head in turn."""
    axis, before = int("out_proj" in name), 32 * bool(re.search("qkv|conv1d", name))
    kept, values = tensor.split([before, tensor.shape[axis] - before], axis)
    heads = values.chunk(6, axis)
    return torch.cat([kept, *(heads[index] for index in (0, 3, 1, 4, 2, 5))], axis)


def _converted(family, name, tensor):
    """Yield what the converter makes of a tensor, under a name that the gguf package's table knows, or the file's."""
    if family in ("qwen35", "qwen35moe") and "linear_attn" in name and "norm" not in name:
        tensor = _tiled(name, tensor)
    if family in ("qwen35", "qwen35moe", "qwen3next", "gemma3") and "norm" in name and "linear_attn" not in name:
        tensor = tensor + 1
    if family == "llama" and re.search("[qk]_proj", name):
        tensor = _pair_rows(tensor, len(tensor) // 16)
    tensor = -tensor.exp() if "A_log" in name else tensor.squeeze() if re.search("conv|expert_gate", name) else tensor
    name = next((name.removesuffix(old) + new for old, new in _SUFFIXES.items() if name.endswith(old)), name)
    if "in_proj_qkvz" in name:
        *parts, gates = (part.flatten(0, 1) for part in tensor.view(2, -1, 64).split([8, 8, 48, 48], 1))
        yield from ((name.replace("qkvz", "qkv"), torch.cat(parts)), (name.replace("qkvz", "z"), gates))
    elif found := re.fullmatch(r"model.layers.(\d+).*experts\.(gate_up|down)_proj(_bias)?", name):
        tensor = tensor.mT if family == "gpt-oss" and not found[3] else tensor
        halves = (tensor[:, ::2], tensor[:, 1::2]) if family == "gpt-oss" else tensor.chunk(2, 1)
        parts = {"down": tensor} if found[2] == "down" else dict(zip(("gate", "up"), halves, strict=True))
        for part, stack in parts.items():
            yield f"blk.{found[1]}.ffn_{part}_exps.{'bias' if found[3] else 'weight'}", stack
    else:
        yield name, tensor


def _join(tensors, joined, *parts):
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        if {*(names := [name.replace(parts[0], part) for part in parts])} <= tensors.keys():
            tensors[name.replace(parts[0], joined)] = torch.cat([*map(tensors.pop, names)], int("exps" in name))


def write_family(path, name, kind="F32", joined=False, widened=False, head=None, keys=None):
    """With `joined`, tensors are joined wherever the converter can join them. `head` is the `mtp.` tensors.

    With `widened`, matrices are rounded to `kind` and then stored as floats.
    """
    model, family = model_of(name), name.split(",")[0]
    count = model.config.num_hidden_layers
    state = dict(model.state_dict())
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    for own, tensor in (head or {}).items():
        module, rest = own.removeprefix("mtp.").replace("layers.0.", "").split(".", 1)
        block = f"blk.{count}.nextn.{_OF_MTP[module]}" if module in _OF_MTP else f"model.layers.{count}.{module}"
        state[f"{block}.{rest}"] = tensor
    architecture = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == family)
    names = gguf.get_tensor_name_map(architecture, count + 1)
    converted = (pair for own, tensor in state.items() for pair in _converted(family, own, tensor))
    tensors = {names.get_name(own, (".weight", ".bias", ".scale")) or own: tensor for own, tensor in converted}
    if family == "gemma4":
        tensors["rope_freqs.weight"] = torch.tensor([1.0] * 4 + [1e30] * 12)
    if joined:
        _join(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
        _join(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        _join(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        _join(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    stored = {}
    for own, tensor in tensors.items():
        is_matrix = tensor.ndim > 1 and own.endswith("weight") and not re.search("conv1d|conv.conv|gate_inp", own)
        own_kind = Type[kind if is_matrix else "F32"]
        data = gguf.quantize(tensor.contiguous().numpy(), own_kind)
        stored[own] = (gguf.dequantize(data, own_kind), Type.F32) if widened else (data, own_kind)
    own_keys = {f"{family}.{key}": value for key, value in _keys(model, int(bool(head))).items()}
    write_file(path, family, own_keys | (keys or {}), stored)
    return path
