"""Lays the setting `hf_overrides` over a model's config."""

import copy
import difflib
from collections.abc import Mapping
from typing import Any

from forerun.core.errors import ConfigError, describe, logger, setting_error

_ROPE_TABLES = ("rope_parameters", "rope_scaling")  # the name since transformers 5, and the one before
_ROPE_VALUES = ("rope_theta", "partial_rotary_factor")  # before, these stood beside the table
_UNDECLARED = (*_ROPE_TABLES, *_ROPE_VALUES, "architectures", "head_dim", "quantization_config", "torch_dtype")
_WRAPPERS_OWN = {"architectures", "dtype", "eos_token_id", "model_type", "quantization_config", "tie_word_embeddings"}


def _rope(present: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new table replaces the scaling, but keeps the base frequency unless it gives one."""
    kept = {key: present[key] for key in _ROPE_VALUES if key in present}
    tables = [kept | (changes[key] or {}) for key in _ROPE_TABLES if key in changes]
    return dict(tables[-1] if tables else present) | {key: changes[key] for key in _ROPE_VALUES if key in changes}


def _rope_by_kind(present: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Change a config that has a table for each kind of layer. What names no kind is for full attention."""
    wanted: dict[str, dict[str, Any]] = {kind: {} for kind in present}
    for key in changes.keys() & {*_ROPE_TABLES, *_ROPE_VALUES}:
        by_kind = isinstance(changes[key], Mapping) and changes[key].keys() & present.keys()
        for kind, value in changes[key].items() if by_kind else [("full_attention", changes[key])]:
            wanted[kind][key] = value
    return {kind: _rope(table or {}, wanted[kind]) or None for kind, table in present.items()}


def _routed(config: Any, changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Hand a wrapper's language model the keys that only it reads."""
    if "text_config" not in config.sub_configs or not isinstance(given := changes.get("text_config", {}), Mapping):
        return changes
    text = config.text_config
    keys = {*text.to_dict(), *text.attribute_map, *_ROPE_TABLES, *_ROPE_VALUES} - _WRAPPERS_OWN
    inner = {key: value for key, value in changes.items() if key in keys}
    outer = {key: value for key, value in changes.items() if key not in keys}
    return outer | {"text_config": inner | dict(given)} if inner else changes


def _check_names(config: Any, changes: Mapping[str, Any]) -> None:
    known = [*config.to_dict(), *config.attribute_map, *_UNDECLARED]
    for key in changes.keys() - known:
        if nearest := difflib.get_close_matches(key, known, 1, cutoff=0.8):
            raise setting_error("hf_overrides", f"the model's config has no {key!r}; did you mean {nearest[0]!r}?")
        logger.warning("hf_overrides: the model's config has no %r, so it may have no effect", key)


def _merged(config: Any, stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    _check_names(config, changes)
    table = dict(stored)
    for key, value in changes.items():
        if key in config.sub_configs and isinstance(value, Mapping):
            value = _merged(getattr(config, key), stored.get(key) or getattr(config, key).to_dict(), value)
        table["dtype" if key == "torch_dtype" else config.attribute_map.get(key, key)] = value
    rope = getattr(config, "rope_parameters", None) or {}
    if rope and changes.keys() & {*_ROPE_TABLES, *_ROPE_VALUES}:
        rope = (_rope if "rope_type" in rope else _rope_by_kind)(rope, changes)
        table = {key: table[key] for key in table if key != "rope_scaling"} | {"rope_parameters": rope}
    if "num_hidden_layers" in changes and "layer_types" not in changes and table.get("layer_types"):
        table["layer_types"] = table["layer_types"][: changes["num_hidden_layers"]]
        if by_layer := table.get("per_layer_config"):
            table["per_layer_config"] = {at: one for at, one in by_layer.items() if int(at) < len(table["layer_types"])}
    return table


def overridden(config: Any, stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    """Return the config that transformers would make, had `changes` been written into the `stored` JSON."""
    from transformers import CONFIG_MAPPING

    try:
        table = copy.deepcopy(_merged(config, stored, _routed(config, changes)))
        kind = CONFIG_MAPPING[changes["model_type"]] if "model_type" in changes else type(config)
        return kind.from_dict(table, name_or_path=config.name_or_path)
    except ConfigError:
        raise
    except Exception as error:  # each config class checks its values in its own way
        problem = f"these values do not make a valid config ({describe(error.__cause__ or error)}); correct them"
        raise setting_error("hf_overrides", problem) from error
