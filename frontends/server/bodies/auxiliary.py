"""The bodies of the routes that generate nothing."""

from dataclasses import replace
from typing import Any, Self

from pydantic import Field, StrictBool, model_validator

from forerun.frontends.server.bodies.conversation import Conversation, Messages
from forerun.frontends.server.bodies.foreign import REQUEST
from forerun.frontends.server.bodies.table import Count, FieldError, Items, Table


class TokenizeBody(Conversation):
    """A request to /tokenize."""

    foreign = replace(REQUEST, harmless=REQUEST.harmless | {"prediction", "vllm_xargs"})

    model: str | None = None
    prompt: str | None = None
    messages: Messages = []
    add_special_tokens: StrictBool | None = Field(default=None, description="Default: to a prompt, but not a chat.")
    return_token_strs: StrictBool = False
    response_format: dict[str, Any] | None = Field(default=None, description="It is never part of a prompt.")

    @classmethod
    def _respelt(cls, table: dict[str, Any]) -> dict[str, Any]:
        """llama.cpp's clients send `content`, to which nothing is added unless they ask."""
        if "content" not in table or "prompt" in table:
            return table
        names = {"content": "prompt", "add_special": "add_special_tokens"}
        return {"add_special_tokens": False} | {names.get(key, key): value for key, value in table.items()}

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise FieldError("prompt", "give either 'prompt' or 'messages'")
        return self


class DetokenizeBody(Table):
    """A request to /detokenize."""

    model: str | None = None
    tokens: Items[Count]


class HeadBody(Table):
    """A request to /v1/replace_head."""

    head: str = Field(min_length=1, max_length=1024, description="A folder in the server's --heads-dir.")
    method: str | None = Field(default=None, description="Whose head to replace, if several have one.")
