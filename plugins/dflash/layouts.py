"""Reads the config of a DFlash, DFlash2 or DSpark head: flat, or in the speculators layout."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

import forerun

logger = logging.getLogger("forerun")

# Several related methods' heads have every DFlash tensor, so a lenient loader would take them and merely draft badly.
# Three columns of marks give each away: in its type, architectures or projector_type; in its keys; in its tensor names.
_RELATIVES: dict[str, tuple[tuple[str, ...], ...]] = {
    "a DSpine head": (("dspine",), (), ()),
    "a Domino head": (("domino",), (), ()),
    "a LiLiCorr head": (("lilicorr",), (), ()),
    "an XPress head": (("xpress",), (), ()),
    "a DFlash head for Laguna": (("laguna",), (), ()),
    "a DFlash variant with a fused qkv_proj": ((), (), ("qkv_proj",)),
    "an EAGLE head": (("eagle",), ("eagle_",), ("midlayer.", "layers.0.hidden_norm")),
}
# Keys that change the attention or the inputs, with the values that leave them as they are.
_ORDINARY: dict[str, tuple[Any, ...]] = {
    "causal_head": (False,),
    "selector_softcap_mode": (),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "partial_rotary_factor": (1,),
    "is_neox_style": (True,),
    "attention_mode": ("gqa", "mha"),
    "projector_type": ("dspark",),
}
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_DSPARK_SPELLINGS = {
    "dspark_block_size": "block_size",
    "dspark_noise_token_id": "mask_token_id",
    "dspark_target_layer_ids": "target_layer_ids",
    "dspark_markov_rank": "markov_rank",
}


class Layout(BaseModel):
    """The keys of a DFlash head's config that go beyond its decoder's."""

    speculators: bool
    gemma4: bool  # its layers are that model's, and not Qwen3's
    taps: list[int] = []  # as `Needs.taps` counts them
    block_size: int = Field(ge=2)
    mask_token_id: int = Field(ge=0)
    sample_from_anchor: bool  # each slot predicts the next token, and not its own
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    logit_scale: float = 1.0
    final_logit_softcapping: float = 0.0
    num_target_layers: PositiveInt | None = None
    target_layer_ids: list[int] | None = None
    aux_hidden_state_layer_ids: list[int] | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False
    use_swa: bool = False
    swa_window_size: PositiveInt | None = None

    dflash2: bool
    conv_kernel_size: PositiveInt = 2
    conv_group_size: PositiveInt = 16
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16

    markov_rank: NonNegativeInt = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False
    dspark_draft_topk: PositiveInt | None = None

    def mask(self, config: forerun.HeadConfig, layer: int) -> tuple[int | None, bool]:
        """The layer's window, and whether its block is causal."""
        sliding = config.layer_types[layer] == "sliding_attention"
        if self.speculators:
            return config.window(layer), sliding and not self.sliding_window_non_causal
        windowed = sliding or (self.use_swa and "sliding_attention" not in config.layer_types)
        causal = next(one for one in (self.is_causal, self.causal, sliding) if one is not None)
        return (self.swa_window_size or config.sliding_window) if windowed else None, causal


def _keys(checkpoint: forerun.CheckpointInfo) -> dict[str, Any]:
    config = checkpoint.config
    sources = (config.get("transformer_layer_config"), config, config.get("dflash_config"), config.get("dspark_config"))
    keys = {key: value for one in sources if isinstance(one, dict) for key, value in one.items() if value is not None}
    return keys | {ours: keys[theirs] for theirs, ours in _DSPARK_SPELLINGS.items() if theirs in keys}


def _kind(keys: dict[str, Any]) -> str:
    names = (str(keys.get(key, "")) for key in ("speculators_model_type", "architectures", "projector_type"))
    return " ".join(names).lower()


def method_of(checkpoint: forerun.CheckpointInfo) -> Literal["dflash", "dspark"] | None:
    """The method that a head is for. The heads of related methods count too, so that they can be refused by name."""
    keys = _keys(checkpoint)
    kind = _kind(keys)
    related = "dflash_config" in keys or any(name in kind for name in ("dflash", "domino", "lilicorr", "xpress"))
    if "dspark" in kind or (related and (keys.get("markov_rank") or keys.get("enable_confidence_head"))):
        return "dspark"
    return "dflash" if related or "dspine" in kind else None


def _refuse(head: forerun.HeadLoader, relative: str) -> forerun.ModelError:
    return head.error(f"is {relative}, which is not supported; choose a DFlash or DSpark head, or another method")


def _check_marks(head: forerun.HeadLoader, column: int, texts: Iterable[str], has: Callable[[str, str], bool]) -> None:
    for relative, marks in _RELATIVES.items():
        for mark in (mark for mark in marks[column] if any(has(text, mark) for text in texts)):
            raise _refuse(head, f"{relative} (it has {mark!r})")


def _default_layers(target_layers: int, layers: int) -> list[int]:
    if layers == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) for index in range(layers)]


def _as_gemma4(head: forerun.HeadLoader) -> dict[str, Any]:
    """The head has a copy of its target's config, and only layers that are like the target's of full attention."""
    config = head.config
    if set(config.get("layer_types") or ()) != {"full_attention"}:
        raise _refuse(head, "a DSpark head for Gemma 4 with sliding layers")
    kv_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
    full = {"head_dim": config.get("global_head_dim"), "num_key_value_heads": kv_heads}
    full = {key: value for key, value in full.items() if value} | next(
        iter((config.get("per_layer_config") or {}).values()), {}
    )
    return config | full | {"rope_parameters": (config.get("rope_parameters") or {}).get("full_attention")}


def _defaults(method: str, keys: dict[str, Any], speculators: bool, dflash2: bool) -> dict[str, Any]:
    """What the trainers and vLLM take a missing key to mean."""
    defaults: dict[str, Any] = {"block_size": 8 if speculators else 16, "sliding_window_non_causal": dflash2}
    if method != "dspark":
        return defaults | {"sample_from_anchor": False}
    if speculators:  # which has written sample_from_anchor ever since it had the choice
        heads = {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True}
        return defaults | heads | {"sample_from_anchor": False}
    confident = bool(keys.get("confidence_head_alpha"))
    return defaults | {"sample_from_anchor": not keys.get("dspark_bonus_anchor"), "enable_confidence_head": confident}


def read_layout(head: forerun.HeadLoader, method: str, target_layers: int, given_taps: list[int] | None) -> Layout:
    keys = _keys(head)
    speculators = "speculators_model_type" in head.config
    _check_marks(head, 0, [_kind(keys)], str.__contains__)
    _check_marks(head, 1, [key for key, value in keys.items() if value], str.startswith)
    if (found := method_of(head) or method) != method:
        raise head.error(f"is a head for {found}, and not for {method}; set 'method' to {found!r}, or leave it out")
    gemma4 = "gemma4dspark" in _kind(keys)
    layers = str(keys.get("model_type", "qwen3"))
    if method == "dspark" and not (gemma4 or layers.startswith(("qwen3", "llama"))):
        raise _refuse(head, f"a DSpark head made of {layers} layers")
    for key in (key for key, ordinary in _ORDINARY.items() if key in keys and keys[key] not in ordinary):
        raise _refuse(head, f"a DFlash variant with {key} = {keys[key]!r}")
    if head.has_file("mask_embedding.pt"):
        raise _refuse(head, "a DFlash variant with a mask_embedding.pt")
    dflash2 = "dflash2" in _kind(keys) or any(keys.get(key) for key in _DFLASH2_KEYS)
    if dflash2 and method == "dspark":
        raise _refuse(head, "a mixture of DFlash2 and DSpark")
    defaults = _defaults(method, keys, speculators, dflash2)
    layout = head.parse(Layout, defaults | keys | {"speculators": speculators, "dflash2": dflash2, "gemma4": gemma4})

    config = head.configure(_as_gemma4(head)) if gemma4 else head.decoder
    head.require_match("depth", layout.num_target_layers or target_layers, target_layers)
    if (mask := layout.mask_token_id) >= config.vocab_size:
        raise head.error(f"has the mask_token_id {mask}, outside the vocabulary; correct its config.json")
    # z-lab numbers the layer whose output is read, and speculators the state itself.
    outputs = layout.target_layer_ids or _default_layers(target_layers, config.num_hidden_layers)
    listed = layout.aux_hidden_state_layer_ids if speculators else [index + 1 for index in outputs]
    if not (given_taps or listed):
        raise head.error("has no aux_hidden_state_layer_ids in its config.json; set the option 'layer_ids'")
    layout.taps = list(head.taps(given_taps or listed or ()))
    _check_marks(head, 2, head.tensor_names, str.__contains__)
    logger.info("head %r reads the hidden states entering layers %s", head.name, layout.taps)
    return layout
