"""Makes the config.json and the generation_config.json that a GGUF file's metadata stand for."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from forerun.core.errors import ModelError
from forerun.core.loader.gguf.families import FAMILIES
from forerun.core.loader.gguf.header import StoredTensor
from forerun.core.loader.gguf.keys import WAY_OUT, Keys
from forerun.core.loader.gguf.rope import rope_parameters
from forerun.core.loader.gguf.tensors import FLOATS
from forerun.core.loader.gguf.tokenizer import stop_tokens

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def _dtype(tensors: Mapping[str, StoredTensor]) -> str:
    """The dtype of most weights. If those are quantised, it is the 16-bit one in which activations cannot overflow."""
    sizes = Counter[str]()
    for tensor in tensors.values():
        sizes[tensor.kind] += math.prod(tensor.shape)
    return str(FLOATS.get(sizes.most_common(1)[0][0], torch.bfloat16)).removeprefix("torch.")


def _require_supported(name: str, metadata: Mapping[str, Any], keys: Keys) -> None:
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ModelError(f"{name!r} is a GGUF file of the type {kind!r:.40}, not a model; give the model's file")
    if keys.architecture not in FAMILIES:
        raise ModelError(
            f"{name!r} has the unsupported architecture {keys.architecture!r:.60}; "
            f"GGUF files run if theirs is one of {', '.join(FAMILIES)}, so {WAY_OUT}"
        )
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise ModelError(
            f"{name!r} has weights in a Hadamard basis (prism.hadamard), which is not supported; {WAY_OUT}"
        )
    if keys.get("attention.causal") is False:
        raise keys.unsupported("attention.causal", "attention that is not causal")
    if "token_embd.weight" not in keys.tensors:
        raise ModelError(f"{name!r} lacks the tensor 'token_embd.weight'; give the file of a whole language model")
    if keys.get("attention.layer_norm_rms_epsilon") is None:
        raise ModelError(f"{name!r} has no {keys.architecture}.attention.layer_norm_rms_epsilon; convert it again")


def model_config(name: str, metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    keys = Keys(name, metadata, tensors)
    _require_supported(name, metadata, keys)
    family = FAMILIES[keys.architecture]
    hidden, heads, context = map(keys.size, ("embedding_length", "attention.head_count", "context_length"))
    head_dim = keys.size("attention.key_length", hidden // heads)
    if keys.get("attention.value_length", head_dim) != head_dim:
        raise keys.unsupported("attention.value_length", "values of another size than its keys")
    table = {
        "model_type": family.model_type,
        "dtype": _dtype(tensors),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "hidden_act": "silu",
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(keys, head_dim, context, family.partial_rope),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": keys.in_a_block("attn_q.bias") or keys.in_a_block("attn_qkv.bias"),
        "pad_token_id": None,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
    }
    return table | family.config(keys, table)


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    table = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    table["eos_token_id"] = stop_tokens(metadata) or None
    return {name: value for name, value in table.items() if value is not None}
