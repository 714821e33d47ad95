"""An engine's settings, from keywords or flags, then the environment, then a config file."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from forerun.core.config.files import ConfigFile
from forerun.core.config.server_options import ENGINE_KEYWORDS, ServerOptions
from forerun.core.config.sources import PREFIX, Sources
from forerun.core.config.sources import SPECULATIVE as SPECULATIVE
from forerun.core.config.spelling import Size, fold
from forerun.core.errors import ConfigError, KeyPath, Whole, setting_error

LogprobsMode: TypeAlias = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
# The first two round a model as it is loaded. The others only name the format that it is stored in.
Quantization: TypeAlias = Literal["q8_0", "q4_0", "awq", "compressed-tensors", "fp8", "gguf", "gptq", "mxfp4"]
_TABLES = (SPECULATIVE, "observers", "override_generation_config", "hf_overrides")
_SAME_WEIGHTS = ("hf", "safetensors", "pt", "npcache", "fastsafetensors", "instanttensor", "runai_streamer")
# Other ways to write a value, most of them vLLM's.
SYNONYMS: dict[str, dict[str, Any]] = {
    "dtype": {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"},
    "load_format": dict.fromkeys(_SAME_WEIGHTS, "auto"),
    "quantization": {
        **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
        **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
        "compressed_tensors": "compressed-tensors",
        "fbgemm_fp8": "fp8",
        "gpt_oss_mxfp4": "mxfp4",
    },
    "generation_config": {"vllm": "none"},
    "tool_call_parser": {
        **dict.fromkeys(("", "none"), "auto"),
        **dict.fromkeys(("qwen", "qwen25", "granite4"), "hermes"),
        **dict.fromkeys(("qwen3_xml", "step3p5"), "qwen3_coder"),
        **dict.fromkeys(("llama3", "llama4_json"), "llama3_json"),
    },
    "reasoning_parser": {
        **dict.fromkeys(("", "hf"), "auto"),
        **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "glm47", "mimo", "nemotron_v3", "step3p5"), "qwen3"),
    },
    "tool_strict_level": dict.fromkeys(("", "none"), "auto"),
    "hf_token": {"true": True, "false": False},
    "max_model_len": {"auto": None, "-1": None},
    "max_logprobs": {"-1": 2**31},
    "seed": {"-1": None},
}


def quantization_named(value: Any) -> Any:
    """Our name for a quantisation, which llama.cpp writes in capitals and vLLM may call after a kernel."""
    return SYNONYMS["quantization"].get(name := value.strip().lower(), name) if isinstance(value, str) else value


class Settings(BaseSettings):
    """An engine's settings."""

    model_config = SettingsConfigDict(extra="forbid", frozen=True)

    model: Any = Field(description="A Hub name, a folder, a GGUF file, or owner/repo:Q4_K_M.")
    revision: str | None = Field(default=None, description="The model's branch, tag or commit on the Hub.")
    tokenizer: Any = Field(default=None, description="A Hub name, a folder or a GGUF file, if not the model's.")
    tokenizer_revision: str | None = Field(default=None, description="The tokenizer's revision, if not the model's.")
    skip_tokenizer_init: bool = Field(default=False, description="Load no tokenizer, and work on token ids alone.")
    chat_template: str | None = Field(
        default=None, description="A Jinja chat template to use in place of the model's: a file, or the text itself."
    )
    tool_call_parser: Literal[
        "auto", "hf", "hermes", "qwen3_coder", "llama3_json", "mistral", "gemma4", "openai", "lfm2"
    ] = Field(default="auto", description="The format of the model's tool calls; auto finds it in the chat template.")
    reasoning_parser: Literal["auto", "none", "qwen3", "gemma4", "mistral", "openai_gptoss"] = Field(
        default="auto", description="The format of its reasoning. With none, that stays in the reply's text."
    )
    tool_strict_level: Literal["auto", "function", "parameter"] = Field(
        default="auto",
        description="function makes every tool call well-formed, and parameter takes every tool as strict.",
    )
    exclude_tools_when_tool_choice_none: bool = Field(
        default=False, description="Leave the tools out of a prompt that forbids calls."
    )
    generation_config: str = Field(
        default="auto",
        description="Where sampling defaults come from: auto (the model's generation_config.json), a folder, or none.",
    )
    override_generation_config: dict[str, Any] = Field(
        default_factory=dict, description="Sampling defaults to lay over those."
    )
    hf_overrides: dict[str, Any] = Field(
        default_factory=dict, description="Values to lay over the model's config.json."
    )
    download_dir: Path | None = Field(default=None, description="Where Hub files are kept, if not in the Hub's cache.")
    hf_token: str | bool | None = Field(
        default=None, repr=False, exclude=True, description="The token for the Hub, if not HF_TOKEN."
    )
    seed: Whole | None = Field(default=None, description="Fixes the seeds of the requests that bring none.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="The weights' precision; auto keeps them as stored."
    )
    quantization: Quantization | None = Field(
        default=None,
        description="q8_0 or q4_0 rounds a 16- or 32-bit model at load. Any other must be the checkpoint's own format.",
    )
    load_format: Literal["auto", "dummy", "gguf"] = Field(
        default="auto",
        description="dummy makes random weights from the config alone, for measuring speed. gguf allows only GGUF.",
    )
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N.")
    kernels: Literal["auto", "cpu", "triton", "reference"] = Field(default="auto", description="The kernel back end.")
    tensor_parallel_size: Whole = Field(
        default=1, ge=1, description="The ranks that the model is split over: one for each GPU, or processes on a CPU."
    )
    max_model_len: Size | None = Field(
        default=None,
        ge=2,
        description="Most tokens in a prompt plus its completion. Default: auto, the most that fits.",
    )
    max_num_seqs: Whole = Field(default=64, ge=1, le=65536, description="Most completions running at once.")
    max_num_batched_tokens: Size = Field(default=1024, ge=1, description="Most rows in one pass of the model.")
    kv_cache_tokens: Size | None = Field(default=None, ge=2, description="Tokens that the KV cache holds.")
    kv_cache_memory_bytes: Size | None = Field(default=None, ge=1, description="Its size in bytes instead.")
    gpu_memory_utilization: float | None = Field(
        default=None, gt=0, le=1, description="The share of the device's memory that the engine takes. On a GPU, 0.9."
    )
    enforce_eager: bool = Field(default=False, description="Use no CUDA graphs.")
    batch_invariant: bool = Field(
        default=False, description="On a GPU, keep every bit the same whatever the batch or draft, without cuBLAS."
    )
    enable_prefix_caching: bool = Field(default=True, description="Reuse the KV of prompts that begin alike.")
    logprobs_mode: LogprobsMode = Field(default="raw_logprobs", description="What logprobs report.")
    max_logprobs: Whole = Field(
        default=20, ge=0, description="Most alternatives that a request may ask for; -1 is all."
    )
    trace: Path | None = Field(default=None, description="Write a JSON line for each verification to this file.")
    speculative_config: dict[str, Any] = Field(
        default_factory=dict, description="The method, the acceptor and their options."
    )
    share_history: bool = Field(
        default=True, description="Let proposers draft for one request from the text of others."
    )
    warm_up: bool = Field(
        default=True,
        description="Let proposers learn from the model's own text, which a server writes while it is idle. On a GPU, "
        "also capture the usual CUDA graphs at start-up.",
    )
    cache_dir: Path | None = Field(
        default=None, description="Where that text and the checks of older heads are kept, if not in the user's cache."
    )
    observers: dict[str, dict[str, Any]] = Field(
        default_factory=dict, description="The observers to run: each one's name, with its options."
    )

    _file: ConfigFile | None = None
    _in_file: dict[str, Any] = PrivateAttr({})  # its values under our own names, the server's included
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

    @field_validator(*SYNONYMS, mode="before")
    @classmethod
    def _as_we_write_it(cls, value: Any, info: ValidationInfo) -> Any:
        return SYNONYMS[str(info.field_name)].get(str(value).strip().lower(), value)

    @field_validator("quantization", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return None if (name := quantization_named(value)) in ("", "none", "null") else name

    @field_validator("dtype", "device", mode="before")
    @classmethod
    def _as_name(cls, value: Any) -> Any:
        return str(value).strip().lower().removeprefix("torch.")  # torch's dtype and device objects are accepted too

    @field_validator("chat_template", "generation_config", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `Sources` layers the sources: pydantic's deep merge would hand one method's options to another.
        return (init_settings,)


def settings_from(sources: Sources, naming: str = "with --model") -> Settings:
    if "model" not in sources.values:
        place = f"config file {sources.file.path} sets no model" if sources.file else "no model is set"
        raise ConfigError(f"{place}; give one {naming}, in {PREFIX}MODEL or as `model` in a config file")
    loaded = sources.build(Settings)
    if loaded.kv_cache_tokens and loaded.kv_cache_memory_bytes:
        raise ConfigError("both kv_cache_tokens and kv_cache_memory_bytes are set; drop one")
    loaded._file = sources.file
    loaded._in_file = sources.in_file
    loaded._overruled = sources.overruled
    loaded._as_loaded = loaded._table_entries()
    return loaded


def load_settings(config: str | Path | None, keywords: dict[str, Any]) -> Settings:
    """Combine the sources. The server's options in a file or a variable are left for the server."""
    for name in map(fold, keywords):
        if name in ServerOptions.model_fields and name not in ENGINE_KEYWORDS:
            raise setting_error(name, "only `forerun serve` has a use for it; drop it")
    return settings_from(Sources(config, keywords, Settings, ServerOptions))
