"""Pluggable speculative decoding. These names are the public API; everything else is private."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forerun.core.async_engine import AsyncEngine
    from forerun.core.bare import Accepted, verify
    from forerun.core.engine import Engine
    from forerun.core.errors import ConfigError, EngineDeadError, ForerunError, ModelError, RequestError
    from forerun.core.heads.config import HeadConfig
    from forerun.core.heads.layer import HeadLayer
    from forerun.core.heads.loader import HeadLoader
    from forerun.core.heads.output import HeadOutput
    from forerun.core.hooks import Register, hookimpl
    from forerun.core.llm import LLM
    from forerun.core.models.checkpoint import CheckpointInfo
    from forerun.core.outputs import CompletionOutput, EngineStats, Logprob, RequestOutput, SpeculationStats
    from forerun.core.params import SamplingParams, StructuredOutputsParams
    from forerun.core.protocol.acceptor import Acceptor, Verdict, Verification
    from forerun.core.protocol.observer import Likeliest, Observation, Observer, Round, Span
    from forerun.core.protocol.options import DrafterOptions, HeadOptions
    from forerun.core.protocol.plugin import PLUGIN_API_VERSION, Model, Places, Setup
    from forerun.core.protocol.proposer import (
        Admission,
        Draft,
        Needs,
        Proposal,
        Proposer,
        Sample,
        TokenProposer,
    )
    from forerun.core.protocol.rule import LogitsRule
    from forerun.core.protocol.tensor_proposer import Frontier, Reading, TensorProposer
    from forerun.frontends.in_transformers import custom_generate
    from forerun.frontends.in_vllm import VllmProposer
    from forerun.kernels.interface import KVShape

__all__ = [
    "LLM",
    "PLUGIN_API_VERSION",
    "Accepted",
    "Acceptor",
    "Admission",
    "AsyncEngine",
    "CheckpointInfo",
    "CompletionOutput",
    "ConfigError",
    "Draft",
    "DrafterOptions",
    "Engine",
    "EngineDeadError",
    "EngineStats",
    "ForerunError",
    "Frontier",
    "HeadConfig",
    "HeadLayer",
    "HeadLoader",
    "HeadOptions",
    "HeadOutput",
    "KVShape",
    "Likeliest",
    "LogitsRule",
    "Logprob",
    "Model",
    "ModelError",
    "Needs",
    "Observation",
    "Observer",
    "Places",
    "Proposal",
    "Proposer",
    "Reading",
    "Register",
    "RequestError",
    "RequestOutput",
    "Round",
    "Sample",
    "SamplingParams",
    "Setup",
    "Span",
    "SpeculationStats",
    "StructuredOutputsParams",
    "TensorProposer",
    "TokenProposer",
    "Verdict",
    "Verification",
    "VllmProposer",
    "custom_generate",
    "hookimpl",
    "verify",
]

# Imported on first use, so that `forerun --help` does not wait for torch. The quick modules come first.
_MODULES = (
    "core.errors",
    "core.hooks",
    "core.outputs",
    "core.params",
    "core.protocol.options",
    "core.protocol.rule",
    "core.protocol.plugin",
    "core.protocol.observer",
    "core.protocol.proposer",
    "core.protocol.tensor_proposer",
    "core.protocol.acceptor",
    "core.heads.loader",
    "core.engine",
    "core.llm",
    "core.async_engine",
    "core.bare",
    "frontends.in_vllm",
    "frontends.in_transformers",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for path in _MODULES:
            if (value := getattr(importlib.import_module(f"forerun.{path}"), name, None)) is not None:
                globals()[name] = value
                return value
    raise AttributeError(f"module 'forerun' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
