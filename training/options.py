"""What users set for collecting and for training, beside the engine's settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationError

from forerun.core.config.from_vllm import from_vllm
from forerun.core.config.settings import Settings
from forerun.core.errors import ConfigError, Whole, explain
from forerun.training.store.manifest import FeatureDtype

DEFAULT_MINUTES = 10.0
# The engine's other settings have no part in training.
TRAINING_SETTINGS = (
    "model",
    "revision",
    "tokenizer",
    "device",
    "tokenizer_revision",
    "hf_overrides",
    "quantization",
    "download_dir",
    "hf_token",
)
_Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Layers: TypeAlias = tuple[Annotated[Whole, Field(ge=0)], ...]
_Chosen = TypeVar("_Chosen", bound="_Options")


class _Options(BaseModel):
    """The base of a command's options, which are frozen and refuse unknown names."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class CollectOptions(_Options):
    """The options of `forerun collect`."""

    out: Path = Field(description="The feature store's folder. What it holds already is kept.")
    method: str | None = Field(default=None, description="Store the layers that this method trains on.")
    layer_ids: _Layers | None = Field(default=None, description="Store the input of this layer instead.")
    minutes: _Positive | None = Field(
        default=None,
        description=f"How long to go on. Default: until the prompts end, or {DEFAULT_MINUTES:g} without any.",
    )
    max_size: ByteSize = Field(default="20GB", gt=0, validate_default=True, description="The store's limit.")
    feature_dtype: FeatureDtype = Field(default="bfloat16", description="The stored states' precision.")
    max_tokens: Whole = Field(default=256, ge=1, description="Most tokens in a reply.")
    temperature: float | None = Field(
        default=None, ge=0, allow_inf_nan=False, description="For sampling. Default: 0 for half, 0.7 for the rest."
    )
    approximate: bool = Field(
        default=False, description="On a CPU, run the model in 8 bits: twice as quick, with nearly the same states."
    )
    seed: Whole = Field(default=0, ge=0, lt=2**32, description="Fixes the prompts and the replies.")


class TrainOptions(_Options):
    """The options of `forerun train`."""

    method: str = Field(description="The kind of head.")
    features: Path = Field(description="The feature store's folder.")
    out: Path = Field(description="The head's folder.")
    minutes: _Positive | None = Field(default=None, description=f"How long to train. Default: {DEFAULT_MINUTES:g}.")
    steps: Whole | None = Field(default=None, ge=1, description="Train for so many steps instead.")
    num_speculative_tokens: Whole = Field(default=3, ge=1, le=64, description="The depth of draft to train for.")
    options: dict[str, Any] = Field(default_factory=dict, description="The method's own; `forerun plugins` lists them.")
    layer_ids: _Layers | None = Field(
        default=None, min_length=1, description="Train on this stored layer. Default: all."
    )
    held_out: Path | None = Field(default=None, description="A store to measure on. Default: a part of --features.")
    init: str | Path | None = Field(default=None, description="Start from this head, such as one for earlier weights.")
    learning_rate: _Positive = Field(default=0.01, description="The peak learning rate.")
    batch_tokens: Whole = Field(default=2048, ge=1, description="Supervised tokens in a step.")
    max_length: Whole = Field(default=2048, ge=8, description="Longer sequences are trained on in pieces.")
    seed: Whole = Field(default=0, ge=0, lt=2**32, description="Fixes the first weights and the data's order.")
    checkpoint_dir: Path | None = Field(
        default=None, description="The folder to resume from. Default: beside --out, as OUT.training."
    )


def split(kind: type[_Chosen], keywords: Mapping[str, Any]) -> tuple[_Chosen, dict[str, Any]]:
    """Split keywords into a command's options and the engine's settings. An option that is None counts as not given."""
    keywords, _ = from_vllm(keywords)
    settings = {name: value for name, value in keywords.items() if name in Settings.model_fields}
    own = {name: value for name, value in keywords.items() if name not in settings and value is not None}
    try:
        return kind.model_validate(own), settings
    except ValidationError as error:
        raise ConfigError(explain(error, kind, "option")) from None
