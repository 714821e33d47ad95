"""Tiny random models of the families with recurrent layers."""

import functools

import torch

from support import build

_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 24,
}
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SHARED = {"shared_expert_intermediate_size": 20}
HYBRIDS = {
    "qwen3_5_moe_text": _DELTA | _EXPERTS | _SHARED,
    "qwen3_next": _DELTA | _EXPERTS | _SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "lfm2_moe": _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5, "conv_bias": False},
    "qwen3_5_text": _DELTA | {"attention_bias": True},
    "lfm2": _CONVOLUTIONS | {"block_multiple_of": 8, "block_ffn_dim_multiplier": 1.5},
}


@functools.cache
def hybrid(family, seed=0, **overrides):
    model = build(family, seed, **HYBRIDS[family] | overrides)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):  # as drawn, a state would forget within a token or two
                tensor.uniform_(-5, -1)
            elif name.endswith("expert_bias"):
                tensor.normal_(0, 0.2)
    return model
