"""Reads a DFlash config: flat, as z-lab and SpecForge write it, or in the speculators layout."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

import forerun

logger = logging.getLogger("forerun")

# Several related methods' heads have every DFlash tensor, so a lenient loader would take them and merely draft badly.
# Three columns of marks give each away: in its type, architectures or projector_type; in its keys; in its tensor names.
_RELATIVES: dict[str, tuple[tuple[str, ...], ...]] = {
    "a DFlash2 head": (
        ("dflash2",),
        ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
        ("attention_conv", "mlp_conv", "candidate_selector"),
    ),
    "a DSpark head": (
        ("dspark",),
        ("markov_rank", "enable_confidence_head", "dspark_"),
        ("markov_head", "confidence_head"),
    ),
    "a Domino head": (("domino",), (), ()),
    "a LiLiCorr head": (("lilicorr",), (), ()),
    "an XPress head": (("xpress",), (), ()),
    "a DFlash head for Laguna": (("laguna",), (), ()),
    "a DFlash variant with a fused qkv_proj": ((), (), ("qkv_proj",)),
    "an EAGLE head": (("eagle",), ("eagle_",), ("midlayer.", "layers.0.hidden_norm")),
}
# Keys that change the attention or the inputs, with the values that leave them as they are.
_ORDINARY: dict[str, tuple[Any, ...]] = {
    "sample_from_anchor": (False,),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "partial_rotary_factor": (1,),
    "is_neox_style": (True,),
    "attention_mode": ("gqa", "mha"),
    "projector_type": (),
}


class Layout(BaseModel):
    """The keys of a DFlash head's config that go beyond its decoder's."""

    speculators: bool
    taps: list[int] = []  # as `Needs.taps` counts them
    block_size: int = Field(ge=2)
    mask_token_id: int = Field(ge=0)
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float = 0.0
    num_target_layers: PositiveInt | None = None
    target_layer_ids: list[int] | None = None
    aux_hidden_state_layer_ids: list[int] | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False
    use_swa: bool = False
    swa_window_size: PositiveInt | None = None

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
    sources = (config.get("transformer_layer_config"), config, config.get("dflash_config"))
    return {key: value for one in sources if isinstance(one, dict) for key, value in one.items() if value is not None}


def _kind(keys: dict[str, Any]) -> str:
    names = (str(keys.get(key, "")) for key in ("speculators_model_type", "architectures", "projector_type"))
    return " ".join(names).lower()


def is_family(checkpoint: forerun.CheckpointInfo) -> bool:
    """Whether this is a DFlash head. The heads of related methods count too, so that they can be refused by name."""
    kind = _kind(_keys(checkpoint))
    names = ("dflash", "dspark", "domino", "lilicorr", "xpress")
    return "dflash_config" in checkpoint.config or any(name in kind for name in names)


def _refuse(head: forerun.HeadLoader, relative: str) -> forerun.ModelError:
    return head.error(f"is {relative}, which dflash does not support; choose a plain DFlash head, or another method")


def _check_marks(head: forerun.HeadLoader, column: int, texts: Iterable[str], has: Callable[[str, str], bool]) -> None:
    for relative, marks in _RELATIVES.items():
        for mark in (mark for mark in marks[column] if any(has(text, mark) for text in texts)):
            raise _refuse(head, f"{relative} (it has {mark!r})")


def _default_layers(target_layers: int, layers: int) -> list[int]:
    if layers == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) for index in range(layers)]


def read_layout(head: forerun.HeadLoader, target_layers: int, given_taps: list[int] | None) -> Layout:
    keys = _keys(head)
    speculators = "speculators_model_type" in head.config
    _check_marks(head, 0, [_kind(keys)], str.__contains__)
    _check_marks(head, 1, [key for key, value in keys.items() if value], str.startswith)
    for key in (key for key, ordinary in _ORDINARY.items() if key in keys and keys[key] not in ordinary):
        raise _refuse(head, f"a DFlash variant with {key} = {keys[key]!r}")
    if head.has_file("mask_embedding.pt"):
        raise _refuse(head, "a DFlash variant with a mask_embedding.pt")
    layout = head.parse(Layout, {"block_size": 8 if speculators else 16, **keys, "speculators": speculators})

    config = head.decoder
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
