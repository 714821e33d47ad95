"""Makes the config.json and the generation_config.json that a GGUF file's metadata stand for."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from forerun.core.errors import ModelError
from forerun.core.loader.gguf.header import StoredTensor
from forerun.core.loader.gguf.tensors import FLOATS, read_tensor
from forerun.core.loader.gguf.tokenizer import stop_tokens

ROPE_DIVISORS = "rope_freqs.weight"
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_WAY_OUT = "use the model's safetensors"
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor", "truncate": "truncate"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class _Keys:
    """The metadata that begin with the architecture's name."""

    def __init__(self, name: str, metadata: Mapping[str, Any]) -> None:
        self._name, self._metadata = name, metadata
        self.architecture = str(metadata.get("general.architecture"))
        if (kind := metadata.get("general.type", "model")) != "model":
            raise ModelError(f"{name!r} is a GGUF file of the type {kind!r:.40}, not a model; give the model's file")
        if self.architecture not in _ARCHITECTURES:
            raise ModelError(
                f"{name!r} has the unsupported architecture {self.architecture!r:.60}; "
                f"GGUF files run if theirs is one of {', '.join(_ARCHITECTURES)}, so {_WAY_OUT}"
            )

    def get(self, key: str, default: Any = None) -> Any:
        value = self._metadata.get(f"{self.architecture}.{key}", default)
        if not isinstance(value, int | float | str | None):
            raise self.unsupported(key, "a value for each layer")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if not isinstance(value := self.get(key, default), int) or value < 1:
            raise ModelError(f"{self._name!r} has no valid {self.architecture}.{key}; convert the model again")
        return value

    def unsupported(self, key: str, what: str) -> ModelError:
        return ModelError(f"{self._name!r} has {what} ({self.architecture}.{key}), which is not supported; {_WAY_OUT}")


def _divided_rope(divisors: torch.Tensor, theta: float, context: int) -> dict[str, Any]:
    """The file gives a divisor for each frequency. Llama 3's are named as such, so that its config is the original."""
    factor = divisors.max().item()
    low, high, original = _LLAMA_3.values()
    turns = original / (2 * math.pi) / theta ** (torch.arange(len(divisors)) / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if torch.allclose(divisors, 1 / ((1 - kept) / factor + kept), rtol=1e-4):
        return {"rope_type": "llama3", "factor": factor, **_LLAMA_3}
    lists = {"short_factor": divisors.tolist(), "long_factor": divisors.tolist()}
    plain = {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": context}
    return {"rope_type": "longrope", **lists, **plain}


def _rope(keys: _Keys, divisors: StoredTensor | None, head_dim: int, context: int) -> dict[str, Any]:
    if keys.get("rope.dimension_count", head_dim) != head_dim:
        raise keys.unsupported("rope.dimension_count", "RoPE on a part of each head")
    if keys.get("attention.rope_pattern") is not None:
        raise keys.unsupported("attention.rope_pattern", "layers without RoPE")
    for key in ("attn_factor", "yarn_ext_factor", "yarn_log_multiplier", "alpha"):
        if keys.get(f"rope.scaling.{key}") not in (None, 1 if key.endswith("factor") else 0):
            raise keys.unsupported(f"rope.scaling.{key}", "its own kind of RoPE scaling")
    table = {"rope_type": "default", "rope_theta": float(keys.get("rope.freq_base", 10000))}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1
    scaled = kind != "none" and factor != 1
    if kind not in ("none", "linear", "yarn") or (scaled and divisors):
        raise keys.unsupported("rope.scaling.type", f"the RoPE scaling {kind!r:.40}" + " twice over" * bool(divisors))
    if divisors:
        values = read_tensor(divisors)
        if not isinstance(values, torch.Tensor) or values.shape != (head_dim // 2,):
            raise ModelError(f"{divisors.path} stores {ROPE_DIVISORS!r} in the wrong shape; convert the model again")
        return table | _divided_rope(values.float(), table["rope_theta"], context)  # type: ignore[arg-type]
    if scaled:
        table |= {"rope_type": kind, "factor": factor}
    if scaled and kind == "yarn":
        table["original_max_position_embeddings"] = keys.size("rope.scaling.original_context_length", context)
        given = {name: keys.get(f"rope.scaling.yarn_{key}") for key, name in _YARN.items()}
        table |= {name: value for name, value in given.items() if value is not None}
    return table


def _dtype(tensors: Mapping[str, StoredTensor]) -> str:
    """The dtype of most weights. If those are quantised, it is the 16-bit one in which activations cannot overflow."""
    sizes = Counter[str]()
    for tensor in tensors.values():
        sizes[tensor.kind] += math.prod(tensor.shape)
    return str(FLOATS.get(sizes.most_common(1)[0][0], torch.bfloat16)).removeprefix("torch.")


def model_config(name: str, metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    keys = _Keys(name, metadata)
    if keys.get("expert_count"):
        raise keys.unsupported("expert_count", "a mixture of experts")
    if keys.get("attention.causal") is False:
        raise keys.unsupported("attention.causal", "attention that is not causal")
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{name!r} lacks the tensor 'token_embd.weight'; give the file of a whole language model")
    hidden, heads, context = map(keys.size, ("embedding_length", "attention.head_count", "context_length"))
    head_dim = keys.size("attention.key_length", hidden // heads)
    if keys.get("attention.value_length", head_dim) != head_dim:
        raise keys.unsupported("attention.value_length", "values of another size than its keys")
    table = {
        "model_type": keys.architecture,
        "dtype": _dtype(tensors),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "hidden_act": "silu",
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, tensors.get(ROPE_DIVISORS), head_dim, context),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "pad_token_id": None,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
    }
    if table["rms_norm_eps"] is None:
        raise ModelError(f"{name!r} has no {keys.architecture}.attention.layer_norm_rms_epsilon; convert it again")
    if keys.architecture == "llama" and (window := keys.get("attention.sliding_window")):
        table |= {"model_type": "mistral", "sliding_window": window}
    return table


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    table = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    table["eos_token_id"] = stop_tokens(metadata) or None
    return {name: value for name, value in table.items() if value is not None}
