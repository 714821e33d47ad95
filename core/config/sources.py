"""Lays keywords or flags over the environment, and that over a config file."""

import difflib
import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError

from forerun.core.config.files import read_config
from forerun.core.config.from_vllm import ARGUMENTS, from_vllm
from forerun.core.config.spelling import fold, fold_keys, invisible_in, tidy
from forerun.core.config.user_files import parse_json
from forerun.core.errors import ConfigError, KeyPath, explain, key_error, logger, under, unknown

_Model = TypeVar("_Model", bound=BaseModel)
PREFIX = "FORERUN_"
SPECULATIVE = "speculative_config"
SHORTCUTS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}  # its keys
_VERBATIM = ("hf_overrides", "default_chat_template_kwargs")  # the keys of these tables are another program's


def _adjusts(table: Any, below: Any) -> bool:
    """Whether a speculative config merges into the one `below` it. One that chooses another method replaces it."""
    if not (isinstance(table, dict) and isinstance(below, dict)):
        return False
    if (method := table.get("method")) is None or fold(method) == fold(below.get("method") or ""):
        return True
    return fold(method) != "none" and below.get("method") is None and below.get("model") is None


def method_names(text: str) -> str | list[str]:
    """Read a `method` in which commas or plus signs join several names."""
    names = [name.strip() for name in re.split("[,+]", text)]
    return names if names[1:] else text


def merge_shortcuts(layer: dict[str, Any]) -> None:
    """Move the `spec_*` shortcuts into the speculative config."""
    for name, key in SHORTCUTS.items():
        if (value := layer.pop(name, None)) is not None and isinstance(table := layer.get(SPECULATIVE, {}), dict):
            value = method_names(value) if key == "method" and isinstance(value, str) else value
            if table.get(key) not in (None, value):
                raise key_error(f"{key!r} is set both in {SPECULATIVE} and by {name}; drop one", name)
            layer[SPECULATIVE] = table | {key: value}


class Sources:
    """The values that all the sources give for the fields of some models. None means that a value is not given."""

    def __init__(self, config: str | Path | None, keywords: Mapping[str, Any], *models: type[BaseModel]) -> None:
        self._models = models
        self._fields = {name: field for model in models for name, field in model.model_fields.items()}
        self.values: dict[str, Any] = {}
        self.unused: list[str] = []  # vLLM's names that were given, and have no effect
        path = config or os.environ.get(f"{PREFIX}CONFIG")
        self.file = read_config(path) if path else None
        if self.file:
            with self.file.blamed():
                self._overlay(self.file.table, "the file")
        self.in_file = dict(self.values)
        # The keys that the environment or the arguments have set.
        self.overruled = self._overlay(self._variables(), "the environment") | self._overlay(keywords, "the arguments")

    def _variables(self) -> dict[str, str]:
        own = [*self._fields, *SHORTCUTS, "config"]
        found: dict[str, str] = {}
        for variable, value in os.environ.items():
            name = variable.upper().removeprefix(PREFIX).lower()
            # For a service named forerun, Kubernetes sets FORERUN_PORT to an address, and more like it.
            if not variable.upper().startswith(PREFIX) or value.startswith("tcp://"):
                continue
            if name in own or name in ARGUMENTS:
                found |= {name: value} if value and name != "config" else {}
            elif nearest := difflib.get_close_matches(name.split("__")[0], [*own, *ARGUMENTS], 1, cutoff=0.85):
                raise ConfigError(f"unknown variable {variable}; did you mean {PREFIX}{nearest[0].upper()}?")
            else:
                logger.warning("the variable %s is not one of forerun's settings", variable)
        return found

    def _unknown(self, name: str) -> ConfigError:
        nearest = difflib.get_close_matches(name, [*self._fields, *ARGUMENTS], 1, cutoff=0.85)
        message = unknown("setting", name, self._fields)
        if nearest and nearest[0] in ARGUMENTS:
            message = f"unknown setting {name!r}; did you mean {nearest[0]!r}?"
        return key_error(message + invisible_in(name), name)

    def _without_no(self, table: dict[str, Any]) -> dict[str, Any]:
        """Read `no_x: true` as `x: false`. vLLM's files are lists of flags, so they turn a switch off that way too."""
        for key in [key for key in table if key.startswith("no_") and isinstance(table[key], bool)]:
            name = key.removeprefix("no_")
            is_ours = name in self._fields and self._fields[name].annotation is bool
            if (is_ours or (name in ARGUMENTS and ARGUMENTS[name].takes == "nothing")) and table.pop(key):
                if table.get(name):
                    raise key_error(f"{key!r} contradicts {name!r}; drop either", key)
                table[name] = False
        return table

    def _read(self, given: Mapping[str, Any], source: str) -> dict[str, Any]:
        """Return one source's values under our own names, with its tables parsed."""
        layer, unused = from_vllm(self._without_no(fold_keys(given, "the settings")))
        self.unused += unused
        for model in self._models:
            layer = tidy(model, layer, "setting")
        for name, value in layer.items():
            if name not in self._fields and name not in SHORTCUTS:
                raise self._unknown(name)
            if name in self._fields and get_origin(self._fields[name].annotation) is dict:
                with under(name):
                    if isinstance(value, str):
                        value = None if fold(value) == "none" else parse_json(value, f"{name} in {source}")
                    folds = isinstance(value, Mapping) and name not in _VERBATIM
                    layer[name] = fold_keys(value, name) if folds else value
        layer = {name: value for name, value in layer.items() if value is not None}
        merge_shortcuts(layer)
        return layer

    def _overlay(self, given: Mapping[str, Any], source: str) -> set[KeyPath]:
        """Write one source's values over the others', and return the keys that it has set."""
        changed = set[KeyPath]()
        for name, value in self._read(given, source).items():
            if name == SPECULATIVE and _adjusts(value, self.values.get(name)):
                self.values[name] |= value
                changed.update((name, key) for key in value)
            else:
                self.values[name] = value
                changed.add((name,))
        return changed

    def build(self, model: type[_Model]) -> _Model:
        values = {name: value for name, value in self.values.items() if name in model.model_fields}
        try:
            return model(**values)
        except ValidationError as error:
            key = error.errors()[0]["loc"][:1]
            secret = [one["loc"][0] for one in error.errors() if one["loc"] and self._is_secret(one["loc"][0])]
            if secret:  # its value must not be shown
                key, message = (
                    (secret[0],),
                    f"setting {secret[0]!r}: expected text that is not empty, in quotes if it looks like a number",
                )
            else:
                message = explain(error, model, "setting") + invisible_in(str(values.get(str(key[0])) if key else ""))
        with self.file.blamed(self.overruled) if self.file else nullcontext():
            raise key_error(message, *key)

    def _is_secret(self, name: str | int) -> bool:
        return not self._fields[str(name)].repr
