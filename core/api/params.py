"""What a request asks of sampling."""

import math
from enum import Enum
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from forerun.core.api.structured import StructuredOutputsParams
from forerun.core.errors import RequestError, Whole, explain

_GREEDY_BELOW = 1e-5
_Text = Annotated[str, Field(min_length=1)]


class RequestOutputKind(Enum):
    """What each of a request's results holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # the text, tokens and logprobs that are new since the last result
    FINAL_ONLY = 2  # everything, and there is no result until it has finished


class SamplingParams(BaseModel):
    """Sampling parameters, with vLLM's names and meanings. A request keeps a checked copy of its own."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    n: Whole = Field(default=1, ge=1, le=16384, description="Number of completions.")
    temperature: float = Field(default=1.0, ge=0, le=1e30, description="0 takes the most likely token.")
    top_k: Whole = Field(default=0, ge=-1, description="Keep the k most likely tokens; 0 or -1 keeps all.")
    top_p: float = Field(default=1.0, gt=0, le=1, description="Keep the most likely tokens that hold this probability.")
    min_p: float = Field(default=0.0, ge=0, le=1, description="Drop tokens less likely than this share of the best.")
    repetition_penalty: float = Field(default=1.0, gt=0, description="Above 1, discourage prompt and output tokens.")
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2, description="Subtracted for each use in the output.")
    presence_penalty: float = Field(default=0.0, ge=-2, le=2, description="Subtracted from tokens in the output.")
    logit_bias: dict[Whole, Annotated[float, Field(allow_inf_nan=True)]] = Field(
        default_factory=dict, description="Amounts added to logits, by token id."
    )
    bad_words: tuple[_Text, ...] = Field(default=(), description="A word or phrase that is never generated.")
    seed: Whole | None = Field(default=None, description="Fixes the random draws.")
    min_tokens: Whole = Field(default=0, ge=0, description="Tokens to generate before any stop counts.")
    max_tokens: Whole | None = Field(default=16, ge=1, description="Most tokens to generate.")
    stop: tuple[_Text, ...] = Field(default=(), description="A string that ends the completion.")
    stop_token_ids: tuple[Whole, ...] = Field(default=(), description="A token that ends the completion.")
    ignore_eos: bool = Field(default=False, description="Go on after the end-of-sequence token.")
    include_stop_str_in_output: bool = Field(default=False, description="Keep the stop string or token in the text.")
    skip_special_tokens: bool = Field(default=True, description="Leave special tokens out of the text.")
    logprobs: Whole | None = Field(default=None, ge=0, description="Give each token's logprob, and the top N tokens'.")
    prompt_logprobs: Whole | None = Field(default=None, ge=0, description="The same for the prompt's tokens.")
    structured_outputs: StructuredOutputsParams | None = Field(default=None, description="The form that it must take.")
    logits_processors: tuple[Any, ...] = Field(default=(), description="Your own functions or LogitsRule objects.")
    output_kind: RequestOutputKind = Field(default=RequestOutputKind.CUMULATIVE, description="What a result holds.")
    speculation: bool = Field(default=True, description="Let the proposer draft for this request.")

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise RequestError(explain(error, type(self), "sampling parameter")) from None

    @field_validator("bad_words", "stop", "stop_token_ids", "logits_processors", mode="before")
    @classmethod
    def _as_sequence(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_mapping(cls, value: Any) -> Any:
        return {} if value is None else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}); raise max_tokens")
        if not all(bias < math.inf for bias in self.logit_bias.values()):
            raise ValueError("logit_bias holds NaN or +inf; use a finite number, or -inf to ban a token")
        if self.structured_outputs and self.min_tokens:
            raise ValueError("a structured output ends when its form does, so it cannot honour min_tokens; drop that")
        if not all(word.strip() for word in self.bad_words):
            raise ValueError("bad_words holds a blank entry; ban white space by its token id, with logit_bias")
        return self

    @property
    def greedy(self) -> bool:
        """Whether the most likely token is always taken."""
        return self.temperature < _GREEDY_BELOW
