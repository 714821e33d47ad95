"""Finds the language model in a checkpoint that wraps it with a vision or audio tower."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

_T = TypeVar("_T")
_INSIDE = re.compile(r"(model\.)*(language_model|text_model)\.")
_BESIDE = ("lm_head.", "mtp.")  # parts of the language model that a wrapper keeps at its top
_BARE_TOWER = "visual."  # Qwen2-VL stores it beside a language model that has no prefix

# On text alone these compute just what their language model does. Others, such as PaliGemma, change its mask.
_PLAIN_WRAPPERS = {
    *("aya_vision", "cohere2_vision", "idefics3", "internvl", "lfm2_vl", "llava", "llava_next", "llava_next_video"),
    *("llava_onevision", "mistral3", "smolvlm", "video_llava", "vipllava", "voxtral"),
}


def language_config(config: Any) -> Any:
    """The config of the language model in a wrapper that adds nothing to it on text; or else `config` itself."""
    text = config.get_text_config()
    return text if config.model_type in _PLAIN_WRAPPERS or text.model_type == f"{config.model_type}_text" else config


def is_tied(config: Any) -> bool:
    """Whether the output layer may be the embedding. A wrapper says so in its own config or in its language model's."""
    return any(getattr(one, "tie_word_embeddings", False) for one in (config, config.get_text_config()))


def text_tensors(stored: Mapping[str, _T]) -> dict[str, _T]:
    """Name the language model's tensors as a bare decoder does, as in `layers.0.mlp`, and leave out any tower's."""
    wrapped, found = any(map(_INSIDE.match, stored)), {}
    for name, value in stored.items():
        inside = _INSIDE.match(name)
        short = name[inside.end() if inside else 0 :].removeprefix("model.").removeprefix("model.")
        if inside or short.startswith(_BESIDE) or not (wrapped or short.startswith(_BARE_TOWER)):
            found[short] = value
    return found
