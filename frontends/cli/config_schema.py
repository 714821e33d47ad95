"""A JSON Schema of config files, with the options of whichever plugins are installed."""

from typing import Any

from pydantic import BaseModel

from forerun.core.config.from_vllm import ARGUMENTS
from forerun.core.config.server_options import ServerOptions
from forerun.core.config.settings import SYNONYMS, Settings
from forerun.core.config.sources import SHORTCUTS
from forerun.core.config.spelling import SIZE, is_size
from forerun.core.registry.registry import Registration, Registry
from forerun.core.registry.selection import NO_METHOD, SWITCHES

_Schema = dict[str, Any]
_COUNT = {"type": ["integer", "null"], "minimum": 1}
_LIMITS = {
    "num_speculative_tokens": _COUNT | {"description": "Nodes in every draft. Left out, the budget sets itself."},
    "max_model_len": _COUNT | {"description": "Longer requests go on without drafts."},
}


def _table(properties: _Schema) -> _Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _any_of(schemas: list[_Schema]) -> _Schema:
    distinct = [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _properties(model: type[BaseModel], owner: str, definitions: _Schema) -> _Schema:
    """The schemas of a model's fields. The types that they refer to go into `definitions`, under `owner`'s name."""
    try:
        schema = model.model_json_schema(ref_template=f"#/$defs/{owner}.{{model}}")
    except Exception:  # it has a type that JSON cannot describe
        return {field.alias or name: {} for name, field in model.model_fields.items()}
    definitions |= {f"{owner}.{name}": one for name, one in schema.get("$defs", {}).items()}
    properties = schema.get("properties", {})
    return {name: {key: one[key] for key in one if key != "title"} for name, one in properties.items()}


def _options(plugins: list[Registration], definitions: _Schema) -> _Schema:
    """The schemas of the plugins' options. Plugins may share a key, and vLLM's configs write null for an unset one."""
    forms: dict[str, list[_Schema]] = {}
    for one in plugins:
        spelt = [(key, {"const": value}) for key, value in one.spellings if key != "method"]
        for name, schema in [*_properties(one.plugin.Options, f"{one.kind}.{one.name}", definitions).items(), *spelt]:
            forms.setdefault(name, []).append(schema)
    return {name: _any_of([*schemas, {"type": "null"}]) for name, schemas in sorted(forms.items())}


def _other_spellings(settings: _Schema) -> _Schema:
    """The schemas of the settings that take a size or a synonym too, and of the keys that come from vLLM."""
    fields = (Settings.model_fields | ServerOptions.model_fields).items()
    forms: dict[str, list[_Schema]] = {
        name: [{"type": "string", "pattern": SIZE}] for name, field in fields if is_size(field)
    }
    for name, synonyms in SYNONYMS.items():
        forms.setdefault(name, []).append({"enum": [-1 if word == "-1" else word for word in synonyms]})
    notes = {name: {key: settings[name].pop(key) for key in ("description", "default")} for name in forms}
    widened = {name: notes[name] | _any_of([settings[name], *more]) for name, more in forms.items()}
    return widened | {name: {} for name in [*SHORTCUTS, *sorted(ARGUMENTS)] if "." not in name}


def config_schema() -> _Schema:
    registry = Registry()
    proposers, acceptors, observers = (
        [one for _, one in sorted(registry.registered[kind].items())] for kind in ("proposer", "acceptor", "observer")
    )
    names = [one.name for one in proposers]
    names += [value for one in proposers for key, value in one.spellings if key == "method"]
    definitions: _Schema = {}
    definitions["proposer"] = _table(_options(proposers, definitions) | _LIMITS | {"method": {"enum": names}})
    listed = {"type": "array", "minItems": 1, "items": {"anyOf": [{"enum": names}, {"$ref": "#/$defs/proposer"}]}}
    one_or_several = [{"enum": [*names, NO_METHOD, None]}, listed]
    choices = {
        "method": {"description": "A proposer, or a list to combine.", "anyOf": one_or_several},
        "acceptance": {"description": "The acceptor.", "enum": [*(one.name for one in acceptors), None]},
        "enable_adaptive_verification": {
            "description": "Let the budget size each draft, up to num_speculative_tokens.",
            "type": ["boolean", "null"],
        },
        "standby": {"description": "Let the proposers on standby join the chosen ones.", "type": ["boolean", "null"]},
    }
    switches = {name: {"enum": [False, None]} for name in SWITCHES}
    options = _options(proposers + acceptors, definitions)
    options |= {name: _any_of([options[name], off]) if name in options else off for name, off in switches.items()}
    settings = _properties(Settings, "settings", definitions) | _properties(ServerOptions, "serve", definitions)
    settings |= _other_spellings(settings)
    settings["speculative_config"] |= _table(options | _LIMITS | choices)
    settings["observers"] |= _table({one.name: _table(_options([one], definitions)) for one in observers})
    heading = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "forerun's config file"}
    return heading | _table({"$schema": {"type": "string"}} | settings) | {"$defs": definitions}
