"""Reads an EAGLE3 config: flat, as the original code, SpecForge and NeMo write it, or in the speculators layout."""

import logging
from typing import Any

from pydantic import BaseModel

import forerun

logger = logging.getLogger("forerun")

_IDS = "eagle_aux_hidden_state_layer_ids"
# NeMo saves a copy of the target's config, though the head is always one unquantised layer of full attention.
_NEMO = "LlamaEagle3DraftModel"
_NEMO_LAYERS = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "quantization_config": None}


class Layout(BaseModel):
    """The keys of an EAGLE3 head's config that go beyond its decoder's."""

    taps: list[int]  # as `Needs.taps` counts them
    prefix: str = ""  # of the names of its tensors, but for the output layer's
    norm_before_residual: bool
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    logit_scale: float = 1.0
    num_aux_hidden_states: int = 3
    use_aux_hidden_state: bool = True


def _architectures(checkpoint: forerun.CheckpointInfo) -> str:
    return " ".join(map(str, checkpoint.config.get("architectures") or ()))


def is_family(checkpoint: forerun.CheckpointInfo) -> bool:
    """Whether this is an EAGLE3 head. The heads of related methods count too, so that they can be refused by name."""
    config = checkpoint.config
    if kind := config.get("speculators_model_type"):
        return "eagle" in str(kind)
    if "eagle" in _architectures(checkpoint).lower() or config.keys() & {"eagle_config", "draft_vocab_size", _IDS}:
        return True
    return config.get("num_hidden_layers") == 1 and "fc.weight" in checkpoint.tensor_names  # a plain Llama config


def _relative_by_config(head: forerun.HeadLoader, layout: Layout) -> str | None:
    kind, names = head.config.get("speculators_model_type"), _architectures(head)
    if kind == "peagle" or "peagle" in names.lower() or head.config.get("parallel_drafting"):
        return "a P-EAGLE head, which drafts in parallel"
    if "deepseek" in names.lower() or "kv_lora_rank" in head.config:
        return "an EAGLE3 head for DeepSeek, with latent attention (MLA)"
    if not layout.use_aux_hidden_state:
        return "an EAGLE head without taps (use_aux_hidden_state is false)"
    if kind == "eagle":
        return "an EAGLE 1 or 2 head"
    if kind not in (None, "eagle3") or "dflash_config" in head.config or "dflash" in names.lower():
        return f"a head of another method ({kind or names or 'dflash'})"
    return None


def _relative_by_tensors(names: frozenset[str]) -> str | None:
    if "model.fc.weight" in names:
        names = frozenset(name.removeprefix("model.") for name in names)
    if "mask_hidden" in names:
        return "a P-EAGLE head, which drafts in parallel (it has 'mask_hidden')"
    if "fc.weight" not in names and any(name.startswith("model.") for name in names):
        return "a whole language model"
    # A head that lacks only one of these norms is a damaged EAGLE3 head.
    if "fc.weight" in names and not any(name == "norm.weight" or name.endswith("hidden_norm.weight") for name in names):
        return "an EAGLE 1 or 2 head (it has no 'hidden_norm')"
    return None


def _listed_taps(config: dict[str, Any], nested: dict[str, Any]) -> Any:
    ids = nested.get(_IDS)
    # SpecForge numbers the layer whose output is read, and others the state itself. SGLang too tells them by a first 1.
    if isinstance(ids, list) and ids[:1] == [1]:
        ids = [index + 1 if isinstance(index, int) else index for index in ids]
    return config.get(_IDS) or ids or nested.get("layer_ids") or []


def _refuse(head: forerun.HeadLoader, relative: str | None) -> None:
    if relative:
        raise head.error(f"is {relative}, which eagle3 does not support; choose an EAGLE3 head, or another method")


def read_layout(head: forerun.HeadLoader, target_layers: int, given_taps: list[int] | None) -> Layout:
    nested = table if isinstance(table := head.config.get("eagle_config"), dict) else {}
    keys = {"norm_before_residual": "speculators_model_type" in head.config}  # vLLM's default
    keys |= {key: value for source in (nested, head.config) for key, value in source.items() if value is not None}
    layout = head.parse(Layout, {**keys, "taps": given_taps or _listed_taps(head.config, nested)})
    _refuse(head, _relative_by_config(head, layout))
    # A head for another target is refused here, before its weights are downloaded.
    head.configure({**head.config, **_NEMO_LAYERS} if _NEMO in _architectures(head) else head.config)
    _refuse(head, _relative_by_tensors(head.tensor_names))
    layout.prefix = "model." * head.has("model.fc.weight")
    if not layout.taps and (target_layers < 7 or layout.num_aux_hidden_states != 3):
        raise head.error(
            f"names no hidden states to read, and the usual three do not suit it or a target of depth {target_layers}; "
            "set the option 'layer_ids', or choose a head that was trained for this model"
        )
    layout.taps = list(head.taps(layout.taps or [2, target_layers // 2, target_layers - 3]))
    from_nested = not (given_taps or head.config.get(_IDS)) and nested.get(_IDS) == layout.taps
    if from_nested and target_layers not in layout.taps:
        message = "head %r is taken to read the states entering layers %s; if SpecForge trained it, set layer_ids to %s"
        logger.warning(message, head.name, layout.taps, [tap + 1 for tap in layout.taps])
    logger.info("head %r reads the hidden states entering layers %s", head.name, layout.taps)
    return layout
