"""The target's sampling defaults and stop tokens, from its generation config and the settings that replace it."""

from collections.abc import Mapping
from typing import Any

from forerun.core.api.params import SamplingParams
from forerun.core.config.settings import Settings
from forerun.core.config.spelling import fold
from forerun.core.errors import ModelError, RequestError, logger, setting_error, unknown
from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.loader.files import Files
from forerun.core.models.loaded import LoadedModel

_FILE = "generation_config.json"
_OVERRIDE = "override_generation_config"
_SAME_NAME = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "skip_special_tokens",
    "max_tokens",
)
_PARAMETERS = {name: name for name in _SAME_NAME} | {"max_new_tokens": "max_tokens"}
_OTHER_KEYS = ("do_sample", "eos_token_id")
_HARMLESS = ("bos_token_id", "pad_token_id", "transformers_version", "use_cache")  # a pasted file has these too


def _from_folder(name: str) -> dict[str, Any]:
    try:
        files = Files(name, None, _FILE)
        if (table := files.read_json(_FILE)) is None:
            raise files.missing(f"has no {_FILE}")
    except ModelError as error:
        raise setting_error("generation_config", f"expected auto, none or a folder with a {_FILE}: {error}") from None
    return table


def _parameters(table: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the table's values that `SamplingParams` takes, under its names, and its complaint about each other."""
    values, problems = dict[str, Any](), []
    for key, name in _PARAMETERS.items():
        if table.get(key) is not None:
            try:
                values[name] = getattr(SamplingParams(**{name: table[key]}), name)
            except RequestError as error:
                problems.append(str(error))
    return values, problems


class GenerationSettings:
    """The settings generation_config and override_generation_config, checked before the long wait for the weights."""

    def __init__(self, settings: Settings) -> None:
        source, self._overrides = settings.generation_config, settings.override_generation_config
        for key in self._overrides.keys() - {*_PARAMETERS, *_OTHER_KEYS, *_HARMLESS}:
            raise setting_error(_OVERRIDE, unknown("key", key, [*_PARAMETERS, *_OTHER_KEYS]))
        self._chosen, problems = _parameters(self._overrides)
        if not isinstance(self._overrides.get("do_sample"), bool | None):
            problems.append("do_sample must be true or false")
        if problems:
            raise setting_error(_OVERRIDE, problems[0])
        self._in_place_of_own = (
            None if fold(source) == "auto" else {} if fold(source) == "none" else _from_folder(source)
        )

    def apply(self, checkpoint: Checkpoint, model: LoadedModel) -> None:
        """Give the model its sampling defaults and stop tokens."""
        own, overrides = checkpoint.generation_config(), self._overrides
        base = own if self._in_place_of_own is None else self._in_place_of_own
        defaults, problems = _parameters({key: base[key] for key in base if key not in overrides})
        for problem in problems:
            logger.warning("a default in the generation config is left out: %s", problem)
        samples = overrides.get("do_sample", True if "temperature" in self._chosen else base.get("do_sample"))
        model.sampling_defaults = defaults | self._chosen | ({"temperature": 0.0} if samples is False else {})
        ends = checkpoint.eos_token_ids(overrides, base, own)
        ends.append(model.tokenizer.wrapped.eos_token_id if model.tokenizer else -1)
        model.eos_ids = frozenset(token for token in ends if token is not None and 0 <= token < model.vocab_size)
