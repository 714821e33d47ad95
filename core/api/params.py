"""What a request asks of sampling."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from forerun.core.config.user_files import parse_json
from forerun.core.errors import RequestError, Whole, explain

_GREEDY_BELOW = 1e-5
_SCHEMA_DEPTH = 64  # of tables and lists
_SCHEMA_REACH = 1500  # the most for its depth times its distinct $refs
_FORM_CHARACTERS = 131_072
_Text = Annotated[str, Field(min_length=1)]


def _check_nesting(schema: Any) -> None:
    """llguidance follows references by recursion, and too long a chain of them would crash the process."""
    level, depth = [schema], 0
    references = set[str]()
    while tables := [one for one in level if isinstance(one, dict | list | tuple)]:
        if (depth := depth + 1) > _SCHEMA_DEPTH:
            raise ValueError(f"the schema is nested more than {_SCHEMA_DEPTH} deep; flatten it")
        references.update(str(one["$ref"]) for one in tables if isinstance(one, dict) and "$ref" in one)
        level = [item for one in tables for item in (one.values() if isinstance(one, dict) else one)]
    if depth * len(references) > _SCHEMA_REACH:
        raise ValueError(
            f"the schema has {len(references)} distinct $refs and is {depth} deep, and their product may be at most "
            f"{_SCHEMA_REACH}; simplify it"
        )


class StructuredOutputsParams(BaseModel):
    """The form that a completion must take. Give exactly one."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True)

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json", description="A JSON Schema.")
    json_object: Literal[True] | None = Field(default=None, description="Any JSON object.")
    regex: str | None = Field(default=None, description="A regular expression, for the whole text.")
    choice: tuple[_Text, ...] | None = Field(
        default=None, min_length=1, max_length=1024, description="One of these texts."
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise RequestError(explain(error, type(self), "structured output key")) from None

    @property
    def json(self) -> dict[str, Any] | str | None:  # type: ignore[override]
        """The schema under vLLM's name, which pydantic does not allow a field to have."""
        return self.json_schema

    def _schema_table(self) -> Any:
        return parse_json(self.json_schema, "the schema") if isinstance(self.json_schema, str) else self.json_schema

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if sum(form is not None for form in (self.json_schema, self.json_object, self.regex, self.choice)) != 1:
            raise ValueError("structured output takes exactly one of json, json_object, regex and choice")
        _check_nesting(self._schema_table())
        if len(repr((self.json_schema, self.regex, self.choice))) > _FORM_CHARACTERS:
            raise ValueError(f"the form of the output has more than {_FORM_CHARACTERS} characters; shorten it")
        return self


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
