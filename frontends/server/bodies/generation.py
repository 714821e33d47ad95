"""The bodies of chat and completion requests."""

import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Discriminator, Field, StrictBool, StrictInt, Tag, WrapValidator, field_validator, model_validator

from forerun.core.api.params import RequestOutputKind, SamplingParams
from forerun.frontends.server.bodies.conversation import Conversation
from forerun.frontends.server.bodies.foreign import FORMS, REQUEST
from forerun.frontends.server.bodies.table import (
    AS_LIST,
    AS_ONE,
    BY_SHAPE,
    Count,
    FieldError,
    Foreign,
    Items,
    Label,
    Table,
)

_MOST_CHOICES = 128  # n times the prompts
_MOST_BIASES = 1024
_MOST_ALLOWED = 1 << 18  # allowed_token_ids times the prompts, each of which has a checked copy
_MOST_FORM_KEYS = 16


def _false_bans(value: Any, check: Callable[[Any], float]) -> float:
    return -math.inf if value is False else check(value)


def _prompt_shape(value: Any) -> str:
    if not isinstance(value, list):
        return "<text>"
    return "<texts>" if not value or isinstance(value[0], str) else "<batch>" if isinstance(value[0], list) else "<ids>"


_BATCH = Field(max_length=_MOST_CHOICES)
_Number: TypeAlias = Annotated[float, Field(strict=True)]
_Bias: TypeAlias = Annotated[_Number, Field(ge=-100, le=100), WrapValidator(_false_bans)]
Phrase: TypeAlias = Annotated[str, Field(max_length=256)]
CountOrAll: TypeAlias = Annotated[StrictInt, Field(ge=-1)]
_Stops: TypeAlias = Annotated[Phrase, AS_ONE] | Annotated[Items[Phrase], Field(max_length=16), AS_LIST]
_Embeds: TypeAlias = Annotated[str, AS_ONE] | Annotated[Items[str], _BATCH, AS_LIST]
_Prompts: TypeAlias = (
    Annotated[str, Tag("<text>")]
    | Annotated[Items[str], _BATCH, Tag("<texts>")]
    | Annotated[Items[Count], Tag("<ids>")]
    | Annotated[Items[Items[Count]], _BATCH, Tag("<batch>")]
)


class _StreamOptions(Table):
    """Whether a stream reports its token counts."""

    foreign = Foreign(harmless=frozenset({"include_obfuscation"}))

    include_usage: StrictBool = False
    continuous_usage_stats: StrictBool = False


class _Schema(Table):
    """The JSON Schema that a reply must match."""

    name: str | None = None
    description: str | None = None
    strict: StrictBool | None = None  # the schema is always enforced
    body: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(Table):
    """The form of the reply: free text, any JSON object, or JSON that matches a schema."""

    foreign = Foreign(harmless=frozenset({"strict"}))

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @classmethod
    def _respelt(cls, table: dict[str, Any]) -> dict[str, Any]:
        if table.get("type") == "structural_tag":
            raise ValueError("the type 'structural_tag' is not supported; send a grammar")
        if table.get("type") == "text" or table.get("schema") is None or table.get("json_schema") is not None:
            return table
        # llama.cpp's clients put the schema beside the type.
        return table | {"type": "json_schema", "json_schema": {"schema": table["schema"]}, "schema": None}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("give 'json_schema' with the type 'json_schema', and only with it")
        return self

    def structured_outputs(self) -> dict[str, Any] | None:
        if self.json_schema and self.json_schema.body is not None:
            return {"json": self.json_schema.body}
        return None if self.type == "text" else {"json_object": True}


class Sampling(Table):
    """The fields that every route that generates takes."""

    model: str | None = None
    temperature: Annotated[_Number, Field(ge=0)] = 1.0
    top_p: Annotated[_Number, Field(ge=0, le=1)] = 1.0
    top_k: CountOrAll = 0
    min_p: Annotated[_Number, Field(ge=0, le=1)] = 0.0
    frequency_penalty: Annotated[_Number, Field(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[_Number, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[_Number, Field(gt=0)] = 1.0
    logit_bias: dict[int, _Bias] = {}
    allowed_token_ids: Annotated[Items[Count], Field(max_length=_MOST_ALLOWED)] | None = None
    bad_words: Annotated[Items[Annotated[Phrase, Field(min_length=1)]], Field(max_length=256)] = []
    seed: StrictInt | None = None
    min_tokens: Count = 0
    stop: Annotated[_Stops, BY_SHAPE] = []
    stop_token_ids: Annotated[Items[Count], Field(max_length=256)] = []
    ignore_eos: StrictBool = False
    include_stop_str_in_output: StrictBool = False
    skip_special_tokens: StrictBool = True
    spaces_between_special_tokens: StrictBool = True
    speculation: StrictBool = True
    structured_outputs: Annotated[dict[Label, Any], Field(max_length=_MOST_FORM_KEYS)] | None = None
    stream: StrictBool = False
    prediction: str | dict[str, Any] | None = None
    vllm_xargs: dict[Label, Any] = {}
    cache_salt: str | None = None
    request_id: Annotated[str, Field(max_length=128)] | None = None  # every chunk of a stream repeats it
    # These two label a request for its sender, and ask for nothing.
    user: str | None = None
    metadata: dict[str, Any] | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_a_short_table(cls, biases: Any) -> Any:
        """llama.cpp's clients send a list of pairs."""
        if isinstance(biases, dict | list) and len(biases) > _MOST_BIASES:
            raise ValueError(f"it may name at most {_MOST_BIASES} tokens, not {len(biases)}")
        if isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
            return {str(token): bias for token, bias in biases}
        return biases

    @field_validator("cache_salt")
    @classmethod
    def _as_a_digest(cls, salt: str) -> str:
        """The engine hashes the salt for each prompt between two steps, so a long one would hold up the others."""
        return hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()


class Body(Sampling):
    """The fields that chat and completion requests share."""

    foreign = REQUEST

    n: Annotated[StrictInt, Field(ge=1, le=_MOST_CHOICES)] = 1
    max_tokens: CountOrAll | None = Field(default=None, description="-1 is all that fits the context.")
    detokenize: StrictBool = True
    prompt_logprobs: CountOrAll | None = None
    response_format: ResponseFormat | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] = "left"
    stream_options: _StreamOptions | None = None
    stream_interval: Annotated[StrictInt, Field(ge=1)] = 1
    echo: StrictBool = False
    return_token_ids: StrictBool = False
    return_tokens_as_token_ids: StrictBool = False

    @classmethod
    def _respelt(cls, table: dict[str, Any]) -> dict[str, Any]:
        """Gather the other spellings of `structured_outputs`, and let a limit win over llama.cpp's "no limit"."""
        table = table.copy()
        for key, form in FORMS.items():
            if (value := table.pop(key, None)) not in (None, ""):
                if table.get("structured_outputs"):
                    raise FieldError(key, f"{key!r} is a second form for the output; give only one")
                table["structured_outputs"] = {form: value}
        if table.get("n_predict") == -2:  # "until the context is full", which is what -1 means here
            table["n_predict"] = -1
        for key, other in (("n_predict", "max_tokens"), ("max_tokens", "n_predict")):
            if table.get(key) == -1 and table.get(other) is not None:
                del table[key]
        return table

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise FieldError("prompt_logprobs", "'prompt_logprobs' cannot be streamed; drop one of the two")
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise FieldError("response_format", "'response_format' is a second form for the output; give only one")
        return self

    def token_limit(self) -> int | None:
        """The most tokens that the request itself asks for: -1 for no limit, or None if it does not say."""
        return self.max_tokens

    def soft_limit(self, defaults: Mapping[str, Any]) -> int | None:
        """The most tokens to write if the context has room for them."""
        return defaults.get("max_tokens") if self.token_limit() is None else None

    def _params(self, defaults: Mapping[str, Any], most: int | None, **own: Any) -> SamplingParams:
        named = self.model_fields_set & Body.model_fields.keys() & SamplingParams.model_fields.keys()
        values = {**defaults, **{name: getattr(self, name) for name in named}}
        if "stop" in named:  # an empty one could never be told from no text
            values["stop"] = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]
        values |= {"extra_args": self.vllm_xargs} if self.vllm_xargs else {}
        form = self.structured_outputs or (self.response_format and self.response_format.structured_outputs())
        own |= {"max_tokens": most, "structured_outputs": form, "output_kind": RequestOutputKind.DELTA}
        return SamplingParams(**values | own)

    def prompt_options(self) -> dict[str, Any]:
        """The keys that go beside each prompt."""
        names = ("cache_salt", "truncate_prompt_tokens", "truncation_side")
        return {name: getattr(self, name) for name in self.model_fields_set.intersection(names)}


class ChatBody(Body, Conversation):
    """A request to /v1/chat/completions."""

    max_completion_tokens: CountOrAll | None = None
    logprobs: StrictBool = False
    top_logprobs: CountOrAll = 0
    add_special_tokens: StrictBool = False
    return_prompt_text: StrictBool = False
    include_reasoning: StrictBool = True
    reasoning_format: Literal["auto", "none", "deepseek"] = "auto"
    thinking_token_budget: CountOrAll | None = None
    _most_tokens: int | None = None  # a limit that yields to the context, as on the other routes

    @model_validator(mode="after")
    def _chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "'top_logprobs' needs 'logprobs' to be true")
        if self.token_limit() == 0:
            name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
            raise FieldError(name, f"{name!r} must be at least 1, or -1 for no limit")
        return self

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def soft_limit(self, defaults: Mapping[str, Any]) -> int | None:
        return self._most_tokens or super().soft_limit(defaults)

    def prompt_count(self) -> int:
        return 1

    def echoed(self) -> str:
        """The text that each choice repeats before its own."""
        return self.messages[-1].text if self.echo and self.messages[-1].role == "assistant" else ""

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """`defaults` are the model's, for the fields that the request leaves out."""
        most = None if self.token_limit() == -1 else self.token_limit()
        return self._params(defaults, most, logprobs=self.top_logprobs if self.logprobs else None)


class CompletionBody(Body):
    """A request to /v1/completions."""

    prompt: Annotated[_Prompts, Discriminator(_prompt_shape)] | None = None
    prompt_embeds: Annotated[_Embeds, BY_SHAPE] | None = None
    max_tokens: CountOrAll = Field(default=16, description="-1 is all that fits the context.")
    logprobs: CountOrAll | None = None
    add_special_tokens: StrictBool = True

    @model_validator(mode="after")
    def _completion(self) -> Self:
        if not 0 < (choices := self.prompt_count() * self.n) <= _MOST_CHOICES:
            problem = f"'n' times the prompts is {choices}; the most is {_MOST_CHOICES}"
            raise FieldError("prompt", problem if choices else "give a 'prompt'")
        if (allowed := self.prompt_count() * len(self.allowed_token_ids or ())) > _MOST_ALLOWED:
            problem = f"'allowed_token_ids' times the prompts is {allowed}; the most is {_MOST_ALLOWED}"
            raise FieldError("allowed_token_ids", problem)
        if self.embeds() and (self.echo or self.prompt_logprobs is not None):
            problem = "'echo' and 'prompt_logprobs' need token ids, which 'prompt_embeds' lacks"
            raise FieldError("prompt_embeds", problem)
        return self

    def token_limit(self) -> int | None:
        return self.max_tokens if "max_tokens" in self.model_fields_set else None

    def embeds(self) -> list[str]:
        return [self.prompt_embeds] if isinstance(self.prompt_embeds, str) else self.prompt_embeds or []

    def _texts_or_ids(self) -> list[Any]:
        given: Any = self.prompt or []  # OpenAI's client must send one, so with embeddings it sends an empty one
        return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given

    def prompt_count(self) -> int:
        return len(self._texts_or_ids()) + len(self.embeds())

    def prompts(self) -> list[dict[str, Any]]:
        special = {"add_special_tokens": self.add_special_tokens}
        each = self._texts_or_ids()
        return [{"prompt": one, **special} if isinstance(one, str) else {"prompt_token_ids": one} for one in each]

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """`defaults` are the model's, for the fields that the request leaves out."""
        if (most := self.token_limit()) is None:
            most = -1 if defaults.get("max_tokens") else max(self.max_tokens, self.min_tokens)
        wanted = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        scored = -1 if -1 in wanted else max(wanted, default=None)
        limit = None if most == -1 else most or 1  # the engine writes a token even when none is asked for
        return self._params(defaults, limit, logprobs=self.logprobs, prompt_logprobs=scored)
