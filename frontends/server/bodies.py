"""The request bodies, in OpenAI's form with vLLM's additions. A field is honoured or refused, never ignored."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator

from forerun.core.api.params import SamplingParams

MOST_CHOICES = 128  # n times the prompts
_Number: TypeAlias = Annotated[float, Field(strict=True)]
_Phrase: TypeAlias = Annotated[str, Field(min_length=1, max_length=256)]
_Count: TypeAlias = Annotated[StrictInt, Field(ge=0)]

# The fields that forerun does not support, each with the values that are allowed because they ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "tool_calls"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("audio", "prediction", "reasoning_effort", "refusal", "web_search_options"), ()),
    "annotations": ([],),
    "best_of": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),  # there are none to run either way
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "use_beam_search": (False,),
}

# transformers would read these as its own arguments, and not pass them to the template.
_NOT_FOR_TEMPLATES = {"chat_template", "tools", "documents", "tokenize", "tokenizer_kwargs", "padding", "truncation"}
_NOT_FOR_TEMPLATES |= {"max_length", "return_dict", "return_tensors", "return_assistant_tokens_mask"}


class _Table(BaseModel):
    """A JSON object in a request, which refuses unknown and unsupported fields."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _given(cls, table: Any) -> Any:
        """Drop null fields, which count as not given, and unsupported fields that ask for nothing."""
        if not isinstance(table, dict):
            return table
        for key in table.keys() & _UNSUPPORTED.keys():
            if table[key] is not None and table[key] not in _UNSUPPORTED[key]:
                raise ValueError(f"{key!r} is not supported; leave it out")
        return {key: value for key, value in table.items() if value is not None and key not in _UNSUPPORTED}


class _TextPart(_Table):
    """One piece of a message's content."""

    type: Literal["text"]
    text: str


class _Message(_Table):
    """One chat message, of text only."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, table: Any) -> Any:
        if isinstance(table, dict) and table.get("role") in ("tool", "function"):
            raise ValueError("tools are not supported; leave out their messages")
        for part in table["content"] if isinstance(table, dict) and isinstance(table.get("content"), list) else ():
            if isinstance(part, dict) and (kind := part.get("type", "text")) != "text":
                raise ValueError(f"content of type {kind!r:.40} is not supported; send only text")
        return table

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class _StreamOptions(_Table):
    """Whether a stream reports its token counts."""

    include_usage: StrictBool = False
    continuous_usage_stats: StrictBool = False
    include_obfuscation: Literal[False] = False


class _Schema(_Table):
    """The JSON Schema that a reply must match."""

    name: str | None = None
    description: str | None = None
    strict: StrictBool | None = None  # the schema is always enforced
    body: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Table):
    """The form of the reply: free text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("give 'json_schema' with the type 'json_schema', and only with it")
        return self


class Body(_Table):
    """The fields that chat and completion requests share."""

    model: str | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MOST_CHOICES)] = 1
    temperature: Annotated[_Number, Field(ge=0)] = 1.0
    top_p: Annotated[_Number, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[StrictInt, Field(ge=-1)] = 0
    min_p: Annotated[_Number, Field(ge=0, le=1)] = 0.0
    frequency_penalty: Annotated[_Number, Field(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[_Number, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[_Number, Field(gt=0)] = 1.0
    logit_bias: Annotated[dict[int, Annotated[_Number, Field(ge=-100, le=100)]], Field(max_length=1024)] = {}
    bad_words: Annotated[list[_Phrase], Field(max_length=256)] = []
    seed: StrictInt | None = None
    min_tokens: _Count = 0
    stop: _Phrase | Annotated[list[_Phrase], Field(max_length=16)] = []
    stop_token_ids: Annotated[list[_Count], Field(max_length=256)] = []
    ignore_eos: StrictBool = False
    include_stop_str_in_output: StrictBool = False
    skip_special_tokens: StrictBool = True
    prompt_logprobs: _Count | None = None
    speculation: StrictBool = True
    structured_outputs: dict[str, Any] | None = None
    response_format: _ResponseFormat | None = None
    stream: StrictBool = False
    stream_options: _StreamOptions | None = None
    echo: StrictBool = False
    cache_salt: str | None = None
    # These two label a request for its sender, and ask for nothing.
    user: str | None = None
    metadata: dict[str, str] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("'stream_options' needs 'stream'; set it, or drop them")
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("'prompt_logprobs' cannot be streamed; drop one of the two")
        if self.structured_outputs is not None and self.response_format and self.response_format.type != "text":
            raise ValueError("'response_format' and 'structured_outputs' say the same thing; drop one")
        return self

    def _params(self, **own: Any) -> SamplingParams:
        values = {name: getattr(self, name) for name in Body.model_fields.keys() & SamplingParams.model_fields.keys()}
        if (form := self.response_format) and form.type != "text":
            schema = form.json_schema
            values["structured_outputs"] = {"json": schema.body} if schema else {"json_object": True}
        return SamplingParams(**values | own)


class ChatBody(Body):
    """A request to /v1/chat/completions."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    max_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    logprobs: StrictBool = False
    top_logprobs: _Count = 0
    add_generation_prompt: StrictBool | None = None
    continue_final_message: StrictBool = False
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("'top_logprobs' needs 'logprobs' to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("'max_tokens' and 'max_completion_tokens' differ; give one")
        # A template is a program, and only the operator's is run.
        for key in self.chat_template_kwargs.keys() & _NOT_FOR_TEMPLATES:
            raise ValueError(f"{key!r} is not supported in 'chat_template_kwargs'; leave it out")
        return self

    def params(self) -> SamplingParams:
        most = self.max_completion_tokens or self.max_tokens
        return self._params(max_tokens=most, logprobs=self.top_logprobs if self.logprobs else None)

    def template_options(self) -> dict[str, Any]:
        opening = not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt
        ending = {"add_generation_prompt": opening, "continue_final_message": self.continue_final_message}
        return ending | self.chat_template_kwargs


class CompletionBody(Body):
    """A request to /v1/completions."""

    prompt: str | list[str] | list[_Count] | list[list[_Count]] | None = None
    prompt_embeds: str | list[str] | None = None
    max_tokens: _Count = 16
    logprobs: _Count | None = None

    @model_validator(mode="after")
    def _completion(self) -> Self:
        if not 0 < (choices := (len(self.prompts()) + len(self.embeds())) * self.n) <= MOST_CHOICES:
            problem = f"'n' times the prompts is {choices}; the most is {MOST_CHOICES}"
            raise ValueError(problem if choices else "give a 'prompt'")
        if self.embeds() and (self.echo or self.prompt_logprobs is not None):
            raise ValueError("'echo' and 'prompt_logprobs' need token ids, which 'prompt_embeds' lacks")
        if not (self.max_tokens or self.echo or self.prompt_logprobs is not None):
            raise ValueError("'max_tokens' can be 0 only with 'echo' or 'prompt_logprobs'")
        return self

    def embeds(self) -> list[str]:
        return [self.prompt_embeds] if isinstance(self.prompt_embeds, str) else self.prompt_embeds or []

    def prompts(self) -> list[dict[str, Any]]:
        given: Any = self.prompt or []  # OpenAI's client must send one, so with embeddings it sends an empty one
        each = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        return [{"prompt" if isinstance(one, str) else "prompt_token_ids": one} for one in each]

    def params(self) -> SamplingParams:
        wanted = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        most = max(wanted, default=None)
        return self._params(max_tokens=self.max_tokens or 1, logprobs=self.logprobs, prompt_logprobs=most)


class HeadBody(BaseModel):
    """A request to /v1/replace_head."""

    model_config = ConfigDict(extra="forbid", strict=True)

    head: str = Field(min_length=1, max_length=1024, description="A folder in the server's --heads-dir.")
    method: str | None = Field(default=None, description="Whose head to replace, if several have one.")
