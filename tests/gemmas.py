"""Tiny Gemma models, each with the features of some published ones."""

import functools

import torch

from support import build

LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 6}
GEMMA_4 = LAYERS | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0, "pad_token_id": 0}
PER_LAYER = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 6}
SHARED = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 12}
LINEAR = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
GEMMAS = {
    "3": ("gemma3_text", LAYERS | {"query_pre_attn_scalar": 7, "rope_parameters": LINEAR, "attention_bias": True}),
    "4 unified": ("gemma4_unified_text", GEMMA_4 | KEYS_AS_VALUES),
    "4 small": ("gemma4_text", GEMMA_4 | PER_LAYER | SHARED),
    "4 with everything": ("gemma4_text", GEMMA_4 | PER_LAYER | SHARED | KEYS_AS_VALUES | EXPERTS),
}


@functools.cache
def gemma(name):
    family, settings = GEMMAS[name]
    model = build(family, **settings)
    with torch.no_grad():
        model.model.embed_tokens.weight /= 4  # or a tied model only repeats its last token
        for index, layer in enumerate(model.model.layers):
            if hasattr(layer, "layer_scalar"):
                layer.layer_scalar.fill_(0.6 + 0.2 * index)
    return model
