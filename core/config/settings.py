"""An engine's settings, from keywords or flags, then the environment, then a config file."""

import difflib
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, PrivateAttr, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from forerun.core.config.files import ConfigFile, read_config
from forerun.core.config.spelling import fold, fold_keys, tidy
from forerun.core.config.user_files import parse_json
from forerun.core.errors import ConfigError, KeyPath, Whole, explain, key_error, logger, under, unknown

LogprobsMode: TypeAlias = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
_PREFIX = "FORERUN_"
API_KEY_VARIABLE = f"{_PREFIX}API_KEY"  # the server's
SPECULATIVE = "speculative_config"
_TABLES = (SPECULATIVE, "observers", "override_generation_config", "hf_overrides")


class Settings(BaseSettings):
    """An engine's settings."""

    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True, extra="forbid", frozen=True)

    model: Any = Field(description="A Hub name or a folder.")
    revision: str | None = Field(default=None, description="The model's branch, tag or commit on the Hub.")
    tokenizer: Any = Field(default=None, description="A Hub name or a folder, if not the model's.")
    tokenizer_revision: str | None = Field(default=None, description="The tokenizer's revision, if not the model's.")
    skip_tokenizer_init: bool = Field(default=False, description="Load no tokenizer, and work on token ids alone.")
    chat_template: str | None = Field(
        default=None, description="A Jinja chat template to use in place of the model's: a file, or the text itself."
    )
    generation_config: str = Field(
        default="auto",
        description="Where sampling defaults come from: auto (the model's generation_config.json), a folder, or none.",
    )
    override_generation_config: Annotated[dict[str, Any], NoDecode] = Field(
        default_factory=dict, description="Sampling defaults to lay over those."
    )
    hf_overrides: Annotated[dict[str, Any], NoDecode] = Field(
        default_factory=dict, description="Values to lay over the model's config.json."
    )
    download_dir: Path | None = Field(default=None, description="Where Hub files are kept, if not in the Hub's cache.")
    hf_token: str | bool | None = Field(default=None, repr=False, description="The token for the Hub, if not HF_TOKEN.")
    seed: Whole | None = Field(default=None, description="Fixes the seeds of the requests that bring none.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="The weights' precision; auto keeps them as stored."
    )
    load_format: Literal["auto", "dummy"] = Field(
        default="auto", description="dummy makes random weights from the config alone, for measuring speed."
    )
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N.")
    kernels: Literal["auto", "cpu", "triton", "reference"] = Field(default="auto", description="The kernel back end.")
    max_model_len: Whole | None = Field(default=None, ge=2, description="Most tokens in a prompt plus its completion.")
    max_num_seqs: Whole = Field(default=64, ge=1, le=65536, description="Most completions running at once.")
    max_num_batched_tokens: Whole = Field(default=1024, ge=1, description="Most rows in one pass of the model.")
    kv_cache_tokens: Whole | None = Field(default=None, ge=2, description="Tokens that the KV cache holds.")
    gpu_memory_utilization: float | None = Field(
        default=None, gt=0, le=1, description="The share of the device's memory that the engine takes. On a GPU, 0.9."
    )
    enforce_eager: bool = Field(default=False, description="Use no CUDA graphs.")
    enable_prefix_caching: bool = Field(default=True, description="Reuse the KV of prompts that begin alike.")
    logprobs_mode: LogprobsMode = Field(default="raw_logprobs", description="What logprobs report.")
    max_logprobs: Whole = Field(default=20, ge=0, description="Most alternatives that a request may ask for.")
    trace: Path | None = Field(default=None, description="Write a JSON line for each verification to this file.")
    speculative_config: Annotated[dict[str, Any], NoDecode] = Field(
        default_factory=dict, description="The method, the acceptor and their options."
    )
    share_history: bool = Field(
        default=True, description="Let proposers draft for one request from the text of others."
    )
    warm_up: bool = Field(
        default=True, description="Let proposers learn from the model's own text, which takes a minute once a model."
    )
    cache_dir: Path | None = Field(default=None, description="Where that text is kept, if not in the user's cache.")
    observers: Annotated[dict[str, dict[str, Any]], NoDecode] = Field(
        default_factory=dict, description="The observers to run: each one's name, with its options."
    )

    _file: ConfigFile | None = None
    _overruled: set[KeyPath] = PrivateAttr(set())  # the keys that the environment or the arguments have set
    _as_loaded: dict[KeyPath, Any] = PrivateAttr({})  # a copy may have other entries, which are not the file's

    def _table_entries(self) -> dict[KeyPath, Any]:
        return {(name, key): value for name in _TABLES for key, value in getattr(self, name).items()}

    def blamed(self) -> AbstractContextManager[None]:
        """Return a context in which a `ConfigError` about a key from the config file gains the file's name and line."""
        now = self._table_entries()
        replaced = {key for key in now | self._as_loaded if now.get(key) is not self._as_loaded.get(key)}
        return self._file.blamed(self._overruled | replaced) if self._file else nullcontext()

    @field_validator("model", "tokenizer")
    @classmethod
    def _names_something(cls, value: Any) -> Any:
        if isinstance(value, int | float | list | dict) or (isinstance(value, str) and not value):
            raise ValueError("expected a Hub name or a folder")
        return value

    @field_validator("observers", mode="before")
    @classmethod
    def _with_empty_tables(cls, value: Any) -> Any:
        """In YAML, a name with nothing after it has a null."""
        return {name: {} if one is None else one for name, one in value.items()} if isinstance(value, dict) else value

    @field_validator("dtype", "device", mode="before")
    @classmethod
    def _as_name(cls, value: Any) -> Any:
        name = str(value).strip().lower().removeprefix("torch.")  # torch's dtype and device objects are accepted too
        return {"half": "float16", "float": "float32"}.get(name, name)

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `load_settings` layers the sources: pydantic's deep merge would hand one method's options to another.
        return (init_settings,)


def _from_environment() -> dict[str, Any]:
    known = [*Settings.model_fields, "config", "api_key"]
    for variable in os.environ:
        name = variable.upper().removeprefix(_PREFIX).lower()
        if not variable.upper().startswith(_PREFIX) or name in known:
            continue
        if nearest := difflib.get_close_matches(name.split("__")[0], known, 1, cutoff=0.85):
            raise ConfigError(f"unknown variable {variable}; did you mean {_PREFIX}{nearest[0].upper()}?")
        logger.warning("the variable %s is not one of forerun's settings", variable)
    return EnvSettingsSource(Settings)()


def _adjusts(table: Any, below: Any) -> bool:
    """Whether a speculative config merges into the one `below` it. One that chooses another method replaces it."""
    if not (isinstance(table, dict) and isinstance(below, dict)):
        return False
    if (method := table.get("method")) is None or fold(method) == fold(below.get("method") or ""):
        return True
    return fold(method) != "none" and below.get("method") is None and below.get("model") is None


def _overlay(settings: dict[str, Any], layer: Mapping[str, Any], source: str) -> set[KeyPath]:
    """Write one source's values over `settings`, and return the keys that it has set."""
    changed = set[KeyPath]()
    for name, value in tidy(Settings, fold_keys(layer, "the settings"), "setting").items():
        if name not in Settings.model_fields:
            raise key_error(unknown("setting", name, Settings.model_fields), name)
        if value is None:
            continue
        if name in _TABLES:
            with under(name):
                value = parse_json(value, f"{name} in {source}") if isinstance(value, str) else value
                value = fold_keys(value, name) if isinstance(value, Mapping) else value
        if name == SPECULATIVE and _adjusts(value, settings.get(name)):
            settings[name] |= value
            changed.update((name, key) for key in value)
        else:
            settings[name] = value
            changed.add((name,))
    return changed


def load_settings(config: str | Path | None, keywords: dict[str, Any]) -> Settings:
    """Combine the sources. None means that a setting is not given."""
    settings: dict[str, Any] = {}
    path = config or os.environ.get(f"{_PREFIX}CONFIG")
    if file := read_config(path) if path else None:
        with file.blamed():
            _overlay(settings, file.table, "the file")
    overruled = _overlay(settings, _from_environment(), "the environment")
    overruled |= _overlay(settings, keywords, "the arguments")
    if "model" not in settings:
        place = f"config file {file.path} sets no model" if file else "no model is set"
        raise ConfigError(f"{place}; give one with --model, {_PREFIX}MODEL or `model` in a config file")
    try:
        loaded = Settings(**settings)
    except ValidationError as error:
        with file.blamed(overruled) if file else nullcontext():
            raise key_error(explain(error, Settings, "setting"), *error.errors()[0]["loc"][:1]) from None
    loaded._file = file
    loaded._overruled = overruled
    loaded._as_loaded = loaded._table_entries()
    return loaded
