"""An engine's settings, from keywords or flags, then the environment, then a config file."""

import difflib
import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from forerun.core.config_files import parse_json, read_config
from forerun.core.errors import ConfigError, Whole, explain, unknown

logger = logging.getLogger("forerun")

LogprobsMode: TypeAlias = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
_PREFIX = "FORERUN_"
API_KEY_VARIABLE = f"{_PREFIX}API_KEY"  # the server's
_TABLES = ("speculative_config", "observers")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True, extra="forbid", frozen=True)

    model: Any = Field(description="A Hub name or a folder.")
    revision: str | None = Field(default=None, description="The model's branch, tag or commit on the Hub.")
    tokenizer: Any = Field(default=None, description="A Hub name or a folder, if not the model's.")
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

    @field_validator("dtype", "device", mode="before")
    @classmethod
    def _as_name(cls, value: Any) -> Any:
        name = str(value).removeprefix("torch.")  # the objects themselves will do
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


def _overlay(settings: dict[str, Any], layer: dict[str, Any], source: str) -> None:
    for name, value in layer.items():
        if name not in Settings.model_fields:
            raise ConfigError(f"{source}: {unknown('setting', name, Settings.model_fields)}")
        if name in _TABLES and isinstance(value, str):
            value = parse_json(value, f"{name} in {source}")
        below = settings.get(name)
        # A table that names another method starts afresh. Any other adjusts the table below it.
        if name == "speculative_config" and isinstance(below, dict) and isinstance(value, dict):
            value = below | value if value.get("method") in (None, below.get("method")) else value
        if value is not None:
            settings[name] = value


def load_settings(config: str | Path | None, keywords: dict[str, Any]) -> Settings:
    """Combine the sources. None means that a setting is not given."""
    settings: dict[str, Any] = {}
    if config := config or os.environ.get(f"{_PREFIX}CONFIG"):
        _overlay(settings, read_config(config), f"config file {config}")
    _overlay(settings, _from_environment(), "the environment")
    _overlay(settings, keywords, "the arguments")
    if "model" not in settings:
        raise ConfigError(f"no model is set; give one with --model, {_PREFIX}MODEL or `model` in a config file")
    try:
        return Settings(**settings)
    except ValidationError as error:
        raise ConfigError(explain(error, Settings, "setting")) from None
