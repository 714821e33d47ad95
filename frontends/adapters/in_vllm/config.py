"""Describes the method `forerun` to vLLM 0.34 and later."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from forerun.core.errors import ConfigError
from forerun.frontends.adapters.in_vllm.drafter import plan

_LOOK_ALIKES = ("prompt_lookup_", "suffix_decoding_")  # options of vLLM's own methods, which ours have too


class ForerunSpeculatorConfig(SpeculatorConfig):
    """A method that has no model, and takes forerun's speculative config as its `speculator_options`."""

    speculator_class = "forerun.frontends.adapters.in_vllm.speculator.ForerunSpeculator"
    supported_options = frozenset({"speculator_options"})
    adaptive_verification_uses_draft_logits = False

    @classmethod
    def configure(cls, spec: Any) -> None:
        """Refuse a wrong config here, before vLLM starts its workers."""
        if spec.model is not None:
            raise ConfigError("the method 'forerun' has no draft model; drop 'model'")
        if spec.num_speculative_tokens is None:
            raise ConfigError("the method 'forerun' needs 'num_speculative_tokens'; try 4")
        for key, value in vars(spec).items():
            if key.startswith(_LOOK_ALIKES) and value and value != spec.__dataclass_fields__[key].default:
                raise ConfigError(f"{key!r} does not reach forerun's proposers; move it into 'speculator_options'")
        plan(spec.num_speculative_tokens, spec.speculator_options)
        super().configure(spec)
