"""The decoder that a head's config describes, in a flat layout or in that of the speculators package."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

from forerun.core.models.positions import context_limit

_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}  # other names


def _rope(layers: Mapping[str, Any]) -> dict[str, Any]:
    """Gather the RoPE parameters, which transformers 5 keeps in one table, and earlier versions in two keys."""
    rope = dict(layers.get("rope_parameters") or layers.get("rope_scaling") or {})
    # speculators trains with the first of these.
    rope = dict(rope.get("sliding_attention") or rope.get("full_attention") or rope)
    kind = rope.pop("type", None)
    kind = rope.get("rope_type") or kind or "default"
    # Proportional RoPE spans the whole head, whatever share of its frequencies turn.
    if kind != "proportional" and rope.get("partial_rotary_factor", layers.get("partial_rotary_factor")) not in (
        None,
        1,
    ):
        raise ValueError("partial_rotary_factor is not 1, which is not supported")
    theta = float(rope.get("rope_theta") or layers.get("rope_theta") or 10000)
    if kind == "mrope":  # on text, all the axes of multimodal RoPE hold the same position
        return {"rope_type": "default", "rope_theta": theta}
    return rope | {"rope_type": kind, "rope_theta": theta}


def _layer_types(layers: Mapping[str, Any]) -> list[str]:
    full = layers.get("max_window_layers", 28) if layers.get("use_sliding_window") else None
    return layers.get("layer_types") or [
        "full_attention" if full is None or index < full else "sliding_attention"
        for index in range(min(int(layers.get("num_hidden_layers") or 1), 1024))
    ]


class HeadConfig(BaseModel):
    """The shape of a head's decoder layers, under transformers' names and with every default filled in."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model_type: str = "llama"
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt = 1
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    hidden_act: Literal["silu", "gelu", "gelu_pytorch_tanh"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    attention_k_eq_v: bool = False  # in Gemma 4's layers, the keys' projection gives the values too
    mlp_bias: bool = False
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...]
    sliding_window: PositiveInt | None = None
    rope_parameters: dict[str, Any]
    max_position_embeddings: PositiveInt = 2048
    vocab_size: PositiveInt  # the target's
    draft_vocab_size: PositiveInt
    target_hidden_size: PositiveInt
    speculative_tokens: PositiveInt | None = None  # as its trainer suggests

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        table = config.get("transformer_layer_config", config)
        layers = {key: value for key, value in table.items() if value is not None}
        hidden, heads = layers.get("hidden_size"), layers.get("num_attention_heads")
        methods = (config.get("speculators_config") or {}).get("proposal_methods") or [{}]
        defaults = {"num_key_value_heads": heads, "head_dim": hidden // heads if hidden and heads else None}
        switched_off = layers.get("use_sliding_window") is False and "qwen" in str(layers.get("model_type"))
        activation = layers.get("hidden_act") or layers.get("hidden_activation") or "silu"
        return (defaults | layers) | {
            "hidden_act": _ACTIVATIONS.get(activation, activation),
            "layer_types": _layer_types(layers),
            "sliding_window": None if switched_off else layers.get("sliding_window"),
            "rope_parameters": _rope(layers),
            "draft_vocab_size": config.get("draft_vocab_size") or layers.get("vocab_size"),
            "target_hidden_size": config.get("target_hidden_size") or hidden,
            "speculative_tokens": methods[0].get("speculative_tokens"),
        }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        if len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types must name each of num_hidden_layers")
        return self

    @property
    def max_context(self) -> int:
        return context_limit(self)[0]

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
