"""The manifest of a feature batch. Schema 1 is vime's draft feature contract; schema 2 adds tapped layers."""

from typing import Annotated, Any, Final, Literal, Self, TypeAlias

from pydantic import Field, StrictBool, StrictInt, StrictStr, model_validator

from forerun.training.store.token_map import Count, Record, TokenMap

SCHEMA_VERSION: Final = 2
FEATURES, TAPS = "features", "taps"  # the payload's tensors

FeatureDtype: TypeAlias = Literal["bfloat16", "float16", "float32"]
_Name: TypeAlias = Annotated[StrictStr, Field(min_length=1)]
_One: TypeAlias = Annotated[StrictInt, Field(ge=1, le=1)]


class NewerSchema(ValueError):
    """A manifest whose schema is newer than this version of forerun can read."""


class FeatureManifest(Record):
    """One batch of a model's hidden states, which lie in a safetensors file beside it."""

    schema_version: Annotated[StrictInt, Field(ge=1, le=SCHEMA_VERSION)]
    feature_batch_id: _Name
    run_id: _Name
    round_id: Count
    model_name: StrictStr | None = Field(default=None, description="Only for people. Since schema 2.")
    model_tag: Literal["actor", "old_actor"]
    policy_source_version: _Name = Field(description="The version of the target's weights.")
    head_source_version: _Name = Field(description="That of its output head, which must be the same.")
    model_config_digest: _Name
    tokenizer_digest: _Name
    capture_point: Literal["lm_head_input", "layers_and_lm_head_input"] = Field(
        description="The second, since schema 2, has layer_ids."
    )
    layer_ids: tuple[Count, ...] = Field(
        default=(), description="Ascending. j is the residual stream entering layer j, before any norm."
    )
    dtype: FeatureDtype
    hidden_size: Annotated[StrictInt, Field(gt=0)] | None = Field(default=None, description="Required since schema 2.")
    payload_ref: StrictStr = Field(description="The name of a file beside the manifest.")
    head_snapshot_ref: StrictStr = Field(default="", description="The same, for the output head. Schema 1 needs one.")
    byte_count: Count = Field(description="Of the payload's tensors, not of its file.")
    checksum: Annotated[StrictStr, Field(pattern="^[0-9a-f]{64}$")] | None = Field(
        default=None, description="SHA-256 of the payload's file. Required since schema 2."
    )
    ready: StrictBool = Field(description="Its files are complete.")
    tp: _One = 1
    pp: _One = 1
    cp: _One = 1
    dp: _One = 1
    token_map: TokenMap

    def _shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        """The payload's shapes: features have a row for each selected token, and taps one for each packed position."""
        taps = {TAPS: (self.token_map.sequence_offsets[-1], len(self.layer_ids) * hidden_size)}
        return {FEATURES: (len(self.token_map.selected_tokens), hidden_size), **(taps if self.layer_ids else {})}

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        """Check the version first, as errors about a newer schema's other fields would only confuse."""
        found = data.get("schema_version") if isinstance(data, dict) else None
        if isinstance(found, int) and found > SCHEMA_VERSION:
            raise NewerSchema(f"its schema version {found} is newer than {SCHEMA_VERSION}; upgrade forerun to read it")
        return data

    @model_validator(mode="after")
    def _check_capture(self) -> Self:
        if self.policy_source_version != self.head_source_version:
            raise ValueError(
                f"the target's weight version {self.policy_source_version!r} is not its output head's, "
                f"{self.head_source_version!r}"
            )
        if bool(self.layer_ids) == (self.capture_point == "lm_head_input"):
            raise ValueError(f"capture_point {self.capture_point!r} does not go with layer_ids {list(self.layer_ids)}")
        if list(self.layer_ids) != sorted(set(self.layer_ids)):
            raise ValueError(f"layer_ids must ascend, which {list(self.layer_ids)} does not")
        if self.schema_version == 1 and self.layer_ids:
            raise ValueError("schema 1 has no tapped layers")
        if self.schema_version > 1 and self.hidden_size is None:
            raise ValueError("hidden_size is required since schema 2")
        return self

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        # The first form of schema 1, which has no hidden_size, may give paths. The reader confines those.
        for field in ("payload_ref", "head_snapshot_ref") if self.hidden_size else ():
            if (name := getattr(self, field)) in (".", "..") or {"/", "\\", ":", "\0"} & set(name):
                raise ValueError(f"{field} must be a bare file name, which cannot leave its folder, not {name!r}")
        if not self.ready:
            return self
        for field in ("payload_ref", "byte_count", "checksum" if self.schema_version > 1 else "head_snapshot_ref"):
            if not getattr(self, field):
                raise ValueError(f"a batch that is ready needs a {field}")
        numbers = sum(rows * width for rows, width in self._shapes(self.hidden_size or 0).values())
        if self.hidden_size and self.byte_count != (size := numbers * (4 if self.dtype == "float32" else 2)):
            raise ValueError(f"byte_count must be {size} for these tokens, layers and width, not {self.byte_count}")
        return self
