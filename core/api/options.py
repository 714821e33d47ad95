"""Bases for the `Options` of proposers that load a checkpoint, and of their trainers."""

from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt, field_validator

from forerun.core.config.settings import Quantization, quantization_named


class DrafterOptions(BaseModel):
    """The options of a proposer that loads a drafter, under vLLM's names."""

    model: Any = Field(description="The drafter: a Hub name or a folder, or for a draft model a GGUF file.")
    revision: str | None = Field(default=None, description="Its branch, tag or commit on the Hub.")
    draft_sample_method: Literal["greedy", "probabilistic"] = Field(
        default="greedy", description="Take its most likely token, or sample at the request's temperature."
    )
    quantization: Literal["auto", "int4", "int8", "none", Quantization] = Field(
        default="auto",
        description="int4 and int8 round its weights, on a CPU. auto is int8 there for 16-bit weights, unless "
        "num_speculative_tokens is given. The others are as for the target.",
    )
    draft_tensor_parallel_size: PositiveInt | None = Field(
        default=None, description="Accepted for vLLM's sake, with no effect: a drafter is whole on rank 0."
    )

    attention_backend: str | None = Field(
        default=None, description="Accepted for vLLM's sake, with no effect: forerun has its own kernels."
    )

    _in_any_case = field_validator("quantization", mode="before")(quantization_named)

    @property
    def sampled(self) -> bool:
        return self.draft_sample_method == "probabilistic"


class HeadOptions(DrafterOptions):
    """The options of a proposer that loads a head: a drafter's, and ways to correct the head's config."""

    quantization: Literal["auto", "int4", "int8", "none"] = Field(
        default="none", description="int4 and int8 round its weights, on a CPU. auto is int4 there, under the budget."
    )
    layer_ids: list[int] | None = Field(
        default=None, min_length=1, description="The layers whose inputs it reads, if not those in its config."
    )
    max_model_len: PositiveInt | None = Field(
        default=None, description="The longest request that it drafts for, if not that in its config."
    )
    allow_other_weights: bool = Field(
        default=False, description="Take a head that forerun trained on other weights of this model."
    )


class TrainerOptions(BaseModel):
    """The options that set the shape of a `TrainableHead`."""

    draft_vocab_size: int | None = Field(
        default=None, ge=2, description="How many of the commonest tokens it can draft. Default: by the model's width."
    )
    intermediate_size: PositiveInt | None = Field(default=None, description="Of its MLP. Default: 8/3 of the width.")
    sliding_window: PositiveInt | None = Field(
        default=None, description="How far back it looks. Default: the length of the longer sequences."
    )
