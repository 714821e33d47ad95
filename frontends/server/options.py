"""What an operator sets for the server, beside the engine's settings."""

from pydantic import BaseModel, ConfigDict, DirectoryPath, Field

DRAIN_SECONDS = 600  # how long open requests may go on after a signal
_BODY_BYTES, _EMBEDS_BODY_BYTES = 4 << 20, 128 << 20


class ServerOptions(BaseModel):
    """The flags of `forerun serve` that are not engine settings."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 takes any that is free.")
    api_key: str | None = Field(
        default=None, min_length=1, description="Require this bearer token under /v1. Also read from FORERUN_API_KEY."
    )
    served_model_name: str | None = Field(default=None, description="What clients call the model, if not as --model.")
    enable_prompt_embeds: bool = Field(default=False, description="Take prompts that are given as embeddings.")
    heads_dir: DirectoryPath | None = Field(
        default=None, description="Let POST /v1/replace_head load the heads in this folder."
    )
    max_body_bytes: int | None = Field(
        default=None, ge=1, description="Larger requests get 413. Default: 4 MiB, or 128 MiB with embeddings."
    )
    max_queue: int = Field(
        default=256, ge=1, description="Most completions, running or waiting. A request for more gets 429."
    )

    def model_names(self, model: str) -> tuple[str, ...]:
        """Every name that clients may call the model. Replies and metrics use the first."""
        return (self.served_model_name or model,)

    @property
    def body_limit(self) -> int:
        return self.max_body_bytes or (_EMBEDS_BODY_BYTES if self.enable_prompt_embeds else _BODY_BYTES)
