"""What an operator sets for the server. It is declared here because one config file holds it and the settings."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    DirectoryPath,
    Field,
    FilePath,
    StringConstraints,
    field_validator,
    model_validator,
)

from forerun.core.config.spelling import Size

_BODY_BYTES, _EMBEDS_BODY_BYTES = 4 << 20, 128 << 20
_ORIGIN = re.compile(r"\*|null|[a-z][a-z\d+.-]*://[^/*\s]+")
# `vllm.LLM` takes these too, so an engine accepts them, and has no use for them.
ENGINE_KEYWORDS = (
    "served_model_name",
    "enable_prompt_embeds",
    "log_level",
    "shutdown_timeout",
    "max_queue",
    "anthropic_disabled_thinking_effort",
)


def _listed(value: Any) -> Any:
    """Read a list, the JSON of one, or a single item."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return [value] if isinstance(value, str | int | float) else value


def _names(value: Any) -> Any:
    """As `_listed`, but a file's 1.10 or 12e3 is refused, as it has been read as a number and its spelling is lost."""
    if isinstance(items := _listed(value), list) and any(isinstance(item, float) for item in items):
        raise ValueError("expected text; put it in quotes")
    return items


def _split(value: Any) -> Any:
    """As `_listed`, where commas join items too."""
    if not isinstance(items := _listed(value), list | tuple):
        return items
    return [word for item in items for word in (item.split(",") if isinstance(item, str) else [item]) if word != ""]


_Word: TypeAlias = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Names: TypeAlias = Annotated[
    tuple[_Word, ...], Field(min_length=1), BeforeValidator(_names, json_schema_input_type=str | list[str])
]
_Words: TypeAlias = Annotated[tuple[_Word, ...], BeforeValidator(_split, json_schema_input_type=str | list[str])]
_Level: TypeAlias = Literal["trace", "debug", "info", "warning", "error", "critical"]


class ServerOptions(BaseModel):
    """The options of `forerun serve` that are not engine settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)

    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 takes any that is free.")
    uds: Path | None = Field(default=None, description="Listen on this Unix socket, and not on a host and port.")
    root_path: str | None = Field(default=None, description="The path under which a proxy publishes the server.")
    api_key: _Names | None = Field(
        default=None,
        repr=False,
        exclude=True,
        description="Require one of these bearer tokens, on all but the probes, /metrics and /openapi.json.",
    )
    served_model_name: _Names | None = Field(
        default=None, description="What clients call the model, if not as it was given. Replies use the first."
    )
    default_chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict, description="Variables for the chat template, beneath those of a request."
    )
    anthropic_disabled_thinking_effort: Literal["auto", "none", "low"] = Field(
        default="auto", description="The reasoning_effort of a request to /v1/messages that asks for no thinking."
    )
    return_tokens_as_token_ids: bool = Field(default=False, description="Write tokens in logprobs as token_id:N.")
    enable_force_include_usage: bool = Field(default=False, description="Put token counts in every chunk of a stream.")
    enable_prompt_embeds: bool = Field(default=False, description="Take prompts that are given as embeddings.")
    heads_dir: DirectoryPath | None = Field(
        default=None, description="Let POST /v1/replace_head load the heads in this folder."
    )
    disable_fastapi_docs: bool = Field(default=False, description="Serve no /openapi.json.")
    max_body_bytes: Size | None = Field(
        default=None, ge=1, description="Larger requests get 413. Default: 4 MiB, or 128 MiB with embeddings."
    )
    max_queue: Size = Field(
        default=256, ge=1, description="Most completions, running or waiting. A request for more gets 429."
    )
    shutdown_timeout: int = Field(default=600, ge=0, description="Seconds that open requests may take after a signal.")

    allowed_origins: _Words = Field(
        default=(), description="The sites whose pages may call the server, or *. Default: none."
    )
    allowed_methods: _Words = Field(default=("*",), description="The methods that they may use. Default: all.")
    allowed_headers: _Words = Field(default=("*",), description="The headers that they may send. Default: all.")
    allow_credentials: bool = Field(default=False, description="Let them send cookies.")

    ssl_certfile: FilePath | None = Field(default=None, description="Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: FilePath | None = Field(default=None, description="Its private key, if that file does not hold it.")
    ssl_cert_reqs: int = Field(
        default=0, ge=0, le=2, description="A client's certificate is: 0 not asked for, 1 optional, 2 required."
    )
    ssl_ca_certs: FilePath | None = Field(default=None, description="The authorities that sign clients' certificates.")
    ssl_ciphers: str | None = Field(default=None, description="The ciphers for TLS 1.2, joined by colons.")

    log_level: _Level = Field(default="info", description="The least that is logged.")
    uvicorn_log_level: _Level | None = Field(
        default=None, description="The same for the access log and the HTTP layer alone."
    )
    disable_uvicorn_access_log: bool = Field(default=False, description="Log only the requests that get a 5xx.")
    disable_access_log_for_endpoints: _Words = Field(
        default=(), description="The same for these paths alone, such as /health,/metrics."
    )

    ray_replicas: int | None = Field(default=None, ge=1, description="Run this many engines under Ray Serve.")
    ray_address: str | None = Field(
        default=None, description="Of an existing cluster, or 'auto'. Default: start one here."
    )
    ray_cpus_per_replica: int | None = Field(
        default=None,
        ge=1,
        description="Each one's CPUs and threads. Default: OMP_NUM_THREADS, 1 with a GPU, or a share of those free.",
    )

    @field_validator("served_model_name", mode="before")
    @classmethod
    def _none_if_empty(cls, names: Any) -> Any:
        return None if names == "" else names

    @field_validator("root_path")
    @classmethod
    def _as_prefix(cls, path: str | None) -> str | None:
        if path and not re.fullmatch(r"[\w./~@+-]+", path, re.ASCII):
            raise ValueError("expected a path such as /llm")
        return f"/{path.strip('/')}" if path and path.strip("/") else None

    @field_validator("allowed_origins")
    @classmethod
    def _as_browsers_send_them(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", one.lower().rstrip("/")) for one in given)
        if not all(map(_ORIGIN.fullmatch, origins)):
            raise ValueError("expected * or origins such as https://app.example:8443, with no path or wildcard")
        return origins

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        needs = {
            "ssl_certfile": ("ssl_keyfile", "ssl_cert_reqs", "ssl_ca_certs", "ssl_ciphers"),
            "ssl_ca_certs": ("ssl_cert_reqs",),
            "ray_replicas": ("ray_address", "ray_cpus_per_replica"),
        }
        for needed, names in needs.items():
            for name in (name for name in names if getattr(self, name) and not getattr(self, needed)):
                raise ValueError(f"--{name} has no effect without --{needed}; add that".replace("_", "-"))
        return self

    def model_names(self, model: str) -> tuple[str, ...]:
        """Every name that clients may call the model. Replies and metrics use the first."""
        return self.served_model_name or (model,)

    @property
    def body_limit(self) -> int:
        return self.max_body_bytes or (_EMBEDS_BODY_BYTES if self.enable_prompt_embeds else _BODY_BYTES)
