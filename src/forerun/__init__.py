"""Pluggable speculative decoding. These names are the public API; everything else is private."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forerun.core.async_engine import AsyncEngine
    from forerun.core.bare import Accepted, verify
    from forerun.core.buffers import Places
    from forerun.core.engine import Engine
    from forerun.core.errors import ConfigError, EngineDeadError, FeatureError, ForerunError, ModelError, RequestError
    from forerun.core.heads.config import HeadConfig
    from forerun.core.heads.layer import HeadLayer
    from forerun.core.heads.loader import HeadLoader
    from forerun.core.heads.output import HeadOutput
    from forerun.core.hooks import Register, hookimpl
    from forerun.core.intake import Prompt
    from forerun.core.llm import LLM
    from forerun.core.models.checkpoint import CheckpointInfo
    from forerun.core.models.identity import ModelIdentity
    from forerun.core.outputs import (
        CompletionOutput,
        EngineStats,
        FinishReason,
        Logprob,
        RequestOutput,
        SpeculationStats,
        TokenLogprobs,
    )
    from forerun.core.params import SamplingParams, StructuredOutputsParams
    from forerun.core.protocol.acceptor import Acceptor, Verdict, Verification
    from forerun.core.protocol.observer import Likeliest, Observation, Observer, Round, Span
    from forerun.core.protocol.options import DrafterOptions, HeadOptions, TrainerOptions
    from forerun.core.protocol.plugin import PLUGIN_API_VERSION, CheckSetup, Model, Setup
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
    from forerun.core.protocol.trainer import Attempt, Trainer, TrainingBatch, TrainingSetup
    from forerun.frontends.in_transformers import custom_generate
    from forerun.frontends.in_vllm import VllmProposer
    from forerun.frontends.kit.checking import check
    from forerun.frontends.kit.findings import CheckReport, Finding
    from forerun.frontends.kit.suite import PluginSuite
    from forerun.kernels.interface import KVShape
    from forerun.training.collecting import CollectResult, collect
    from forerun.training.head import TrainableHead
    from forerun.training.layer import TrainableLayer
    from forerun.training.manifest import FeatureDtype, FeatureManifest
    from forerun.training.measuring import Evaluation
    from forerun.training.starting import TrainResult, train
    from forerun.training.store import FeatureBatch, FeatureTensors, read_features
    from forerun.training.token_map import FeatureSequence, SelectedToken, TokenMap
    from forerun.training.writer import FeatureWriter

__all__ = [
    "LLM",
    "PLUGIN_API_VERSION",
    "Accepted",
    "Acceptor",
    "Admission",
    "AsyncEngine",
    "Attempt",
    "CheckReport",
    "CheckSetup",
    "CheckpointInfo",
    "CollectResult",
    "CompletionOutput",
    "ConfigError",
    "Draft",
    "DrafterOptions",
    "Engine",
    "EngineDeadError",
    "EngineStats",
    "Evaluation",
    "FeatureBatch",
    "FeatureDtype",
    "FeatureError",
    "FeatureManifest",
    "FeatureSequence",
    "FeatureTensors",
    "FeatureWriter",
    "Finding",
    "FinishReason",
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
    "ModelIdentity",
    "Needs",
    "Observation",
    "Observer",
    "Places",
    "PluginSuite",
    "Prompt",
    "Proposal",
    "Proposer",
    "Reading",
    "Register",
    "RequestError",
    "RequestOutput",
    "Round",
    "Sample",
    "SamplingParams",
    "SelectedToken",
    "Setup",
    "Span",
    "SpeculationStats",
    "StructuredOutputsParams",
    "TensorProposer",
    "TokenLogprobs",
    "TokenMap",
    "TokenProposer",
    "TrainResult",
    "TrainableHead",
    "TrainableLayer",
    "Trainer",
    "TrainerOptions",
    "TrainingBatch",
    "TrainingSetup",
    "Verdict",
    "Verification",
    "VllmProposer",
    "check",
    "collect",
    "custom_generate",
    "hookimpl",
    "read_features",
    "train",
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
    "training.token_map",
    "training.manifest",
    "core.protocol.plugin",
    "core.protocol.observer",
    "core.protocol.proposer",
    "core.protocol.tensor_proposer",
    "core.protocol.acceptor",
    "core.protocol.trainer",
    "core.heads.loader",
    "training.store",
    "training.writer",
    "training.head",
    "core.engine",
    "core.llm",
    "core.async_engine",
    "core.bare",
    "training.collecting",
    "training.starting",
    "frontends.kit.checking",
    "frontends.kit.suite",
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
