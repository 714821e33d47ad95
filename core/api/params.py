"""What a request asks of sampling."""

import math
import re
from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from forerun.core.api.keywords import Keywords, Unsupported
from forerun.core.api.structured import StructuredOutputsParams
from forerun.core.errors import Whole

_GREEDY_BELOW = 1e-5
_LONGEST_PREDICTION = 2**21  # characters or token ids
# A list is checked only up to its first bad item, so that a long one costs one error.
_Texts = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(fail_fast=True)]
_Ids = Annotated[tuple[Whole, ...], Field(fail_fast=True)]
_BIASES = TypeAdapter(Annotated[list[tuple[Whole, float]], Field(fail_fast=True)])

_UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("flat_logprobs", "skip_clone", "skip_reading_prefix_cache"), ((False, True), "give a bool")),
    "best_of": ((1,), "set n, and choose by cumulative_logprob"),
    "guided_decoding": ((), "use structured_outputs"),
    "logprob_token_ids": (([], ()), "raise logprobs, or set it to -1"),
    "prompt_logprob_start": ((0,), "leave it out, and skip those rows of prompt_logprobs"),
    "prompt_logprob_token_ids": ((), "raise prompt_logprobs, or set it to -1"),
    "repetition_detection": ((), "abort the request when its text repeats"),
    "routed_experts_prompt_start": ((0,), "leave it out"),
    "thinking_token_budget": ((-1,), "pass it to LLM.chat itself"),
    "trace_decode_token_ids": (([], ()), "put those tokens in the prompt, and ask for prompt_logprobs"),
    "truncate_prompt_tokens": ((), "make it a key of the prompt"),
    "use_beam_search": ((False,), "leave it out"),
    "watermarking": ((False,), "leave it out"),
}


def _predicted_text(prediction: Mapping[Any, Any]) -> str:
    """Read OpenAI's form of a prediction."""
    content = prediction.get("content")
    if prediction.keys() != {"type", "content"} or prediction["type"] != "content":
        raise ValueError('as a table, it must be {"type": "content", "content": ...}')
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        return "".join(part["text"] for part in content)
    raise ValueError('its content must be a string, or a list of {"type": "text", "text": ...}')


class RequestOutputKind(Enum):
    """What each of a request's results holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # the text, tokens and logprobs that are new since the last result
    FINAL_ONLY = 2  # everything, and there is no result until it has finished


class SamplingParams(Keywords):
    """Sampling parameters, with vLLM's names and meanings. A request keeps a checked copy of its own."""

    n: Whole = Field(default=1, ge=1, le=16384, description="Number of completions.")
    temperature: float = Field(default=1.0, ge=0, le=1e30, description="0 takes the most likely token.")
    top_k: Whole = Field(default=0, ge=-1, description="Keep the k most likely tokens; 0 or -1 keeps all.")
    top_p: float = Field(default=1.0, ge=0, le=1, description="Keep the most likely tokens that hold this probability.")
    min_p: float = Field(default=0.0, ge=0, le=1, description="Drop tokens less likely than this share of the best.")
    repetition_penalty: float = Field(default=1.0, gt=0, description="Above 1, discourage prompt and output tokens.")
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2, description="Subtracted for each use in the output.")
    presence_penalty: float = Field(default=0.0, ge=-2, le=2, description="Subtracted from tokens in the output.")
    logit_bias: dict[Whole, Annotated[float, Field(allow_inf_nan=True)]] = Field(
        default_factory=dict, description="Amounts added to logits, by token id."
    )
    allowed_token_ids: _Ids | None = Field(default=None, min_length=1, description="Generate only these tokens.")
    bad_words: _Texts = Field(default=(), description="A word or phrase that is never generated.")
    seed: Whole | None = Field(default=None, description="Fixes the random draws; -1 is no seed.")
    min_tokens: Whole = Field(default=0, ge=0, description="Tokens to generate before any stop counts.")
    max_tokens: Whole | None = Field(default=16, ge=1, description="Most tokens to generate.")
    stop: _Texts = Field(default=(), description="A string that ends the completion.")
    stop_token_ids: _Ids = Field(default=(), description="A token that ends the completion.")
    ignore_eos: bool = Field(default=False, description="Go on after the end-of-sequence token.")
    include_stop_str_in_output: bool = Field(default=False, description="Keep the stop string or token in the text.")
    skip_special_tokens: bool = Field(default=True, description="Leave special tokens out of the text.")
    spaces_between_special_tokens: bool = Field(default=True, description="Has no effect: no space is ever added.")
    detokenize: bool = Field(default=True, description="Give text as well as token ids.")
    logprobs: Whole | None = Field(default=None, ge=-1, description="Give each token's logprob, and the top N tokens'.")
    prompt_logprobs: Whole | None = Field(default=None, ge=-1, description="The same for the prompt's tokens.")
    structured_outputs: StructuredOutputsParams | None = Field(default=None, description="The form that it must take.")
    logits_processors: tuple[Any, ...] = Field(default=(), description="Your own functions or LogitsRule objects.")
    stream_interval: Whole | None = Field(default=None, ge=1, description="Has no effect: each step gives a result.")
    output_kind: RequestOutputKind = Field(default=RequestOutputKind.CUMULATIVE, description="What a result holds.")
    speculation: bool = Field(default=True, description="Let the proposer draft for this request.")
    prediction: str | _Ids | None = Field(default=None, description="Text that much of the reply should repeat.")
    extra_args: dict[str, Any] | None = Field(default=None, description="This request's options for the proposers.")

    def __init__(self, /, **values: Any) -> None:
        self._fill(values, "sampling parameter", _UNSUPPORTED)

    @classmethod
    def from_optional(cls, /, **values: Any) -> Self:
        """vLLM's name for the constructor that takes None for a default, as this class's own does."""
        return cls(**values)

    def clone(self) -> Self:
        """Return a copy that can be changed without changing this one."""
        clone = self.model_copy()
        vars(clone).update({key: value.copy() for key, value in vars(self).items() if isinstance(value, dict | list)})
        return clone

    @field_validator("bad_words", "stop", mode="before")
    @classmethod
    def _as_sequence(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _to_the_first_bad_item(cls, value: Any) -> Any:
        return dict(_BIASES.validate_python(value.items())) if isinstance(value, Mapping) else value

    @field_validator("prediction", mode="before")
    @classmethod
    def _text_or_ids(cls, value: Any) -> Any:
        value = _predicted_text(value) if isinstance(value, Mapping) else value
        if not isinstance(value, str | list | tuple | None):
            raise ValueError("it must be a string, OpenAI's table, or a list of token ids")
        if len(value or ()) > _LONGEST_PREDICTION:
            raise ValueError(f"it has over {_LONGEST_PREDICTION:,} characters or ids; shorten it")
        if isinstance(value, list | tuple) and not all(type(token) is int for token in value):
            raise ValueError("as a list, it must hold only token ids")
        if isinstance(value, str) and (broken := re.search("[\ud800-\udfff]", value)):
            raise ValueError(f"it is not valid Unicode at character {broken.start()}; send it as UTF-8")
        return value or None

    @field_validator("seed")
    @classmethod
    def _no_seed(cls, value: int | None) -> int | None:
        return None if value == -1 else value

    @field_validator("logprobs", "prompt_logprobs", mode="before")
    @classmethod
    def _true_is_one(cls, value: Any) -> Any:
        return 1 if value is True else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}); raise max_tokens")
        if not all(bias < math.inf for bias in self.logit_bias.values()):
            raise ValueError("logit_bias holds NaN or +inf; use a finite number, or -inf to ban a token")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings are found in the text; set detokenize=True, or use stop_token_ids")
        if not all(word.strip() for word in self.bad_words):
            raise ValueError("bad_words holds a blank entry; ban white space by its token id, with logit_bias")
        return self

    @property
    def greedy(self) -> bool:
        """Whether the most likely token is always taken."""
        return self.temperature < _GREEDY_BELOW or self.top_p == 0

    def _checked_copy(self, vocab_size: int) -> Self:
        """Return a request's own copy, in which -1 logprobs has become the size of the vocabulary."""
        every = {name: vocab_size for name in ("logprobs", "prompt_logprobs") if getattr(self, name) == -1}
        return type(self)(**vars(self) | every)
