"""The base of the bodies that are answered as the chat request that they amount to."""

import base64
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeAlias

from pydantic import Discriminator, StrictBool

from forerun.frontends.server.bodies.conversation import TextPart
from forerun.frontends.server.bodies.foreign import REQUEST
from forerun.frontends.server.bodies.generation import ChatBody, CountOrAll, Sampling
from forerun.frontends.server.bodies.table import AS_LIST, AS_ONE, BY_SHAPE, Foreign, Items, Unsupported
from forerun.frontends.server.options import ServerOptions

Json: TypeAlias = dict[str, Any]
_PACKED = "forerun:"
LABELLED = Foreign(is_open=True)  # for the parts of a conversation, on which agents put ever new labels


class Text(TextPart):
    """A piece of text."""

    foreign = Foreign({"refusal": "text"}, is_open=True)


Texts: TypeAlias = Annotated[Annotated[str, AS_ONE] | Annotated[Items[Text], AS_LIST], BY_SHAPE]


def joined(texts: str | list[Text], between: str = "\n") -> str:
    return texts if isinstance(texts, str) else between.join(part.text for part in texts)


def packed(reasoning: str) -> str:
    """Return the opaque text in which clients carry reasoning back. It is neither secret nor signed."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def unpacked(text: str) -> str:
    """Return the reasoning in what `packed` made. What another server made is of no use here."""
    with suppress(ValueError):
        return base64.b64decode(text.removeprefix(_PACKED)).decode() if text.startswith(_PACKED) else ""
    return ""


def by_type(kinds: Mapping[str, str], kind_of: Callable[[Json], Any], problem: str) -> Discriminator:
    """Choose the branch of a union that has the tag `kinds[kind]`, in angle brackets."""

    def tag(value: Any) -> str | None:
        kind = kind_of(value) if isinstance(value, dict) else None
        return f"<{kinds[kind]}>" if isinstance(kind, str) and kind in kinds else None

    return Discriminator(tag, custom_error_type="unsupported", custom_error_message=problem)


def function(name: str, description: str | None, parameters: Json | None, strict: bool) -> Json:
    """Return a tool in the form of chat completions."""
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


def call(id: str, name: str, arguments: str | Json) -> Json:
    return {"id": id, "function": {"name": name, "arguments": arguments}}


class Translated(Sampling):
    """A request in another API's form. It may also have a chat's fields for sampling and for the template."""

    chat_template_kwargs: Json = {}
    include_reasoning: StrictBool = True
    thinking_token_budget: CountOrAll | None = None

    @abstractmethod
    def _chat_fields(self, options: ServerOptions) -> Json:
        """Return what the API's own fields mean. Its limit on tokens is under "max_tokens"."""

    def as_chat(self, options: ServerOptions) -> ChatBody:
        fields = {"chat_template_kwargs": self.chat_template_kwargs, "structured_outputs": self.structured_outputs}
        fields |= self._chat_fields(options)
        most: Any = fields.pop("max_tokens")
        shared = self.model_fields_set & Translated.model_fields.keys() - fields.keys()
        chat = ChatBody.model_validate(fields).model_copy(update={name: getattr(self, name) for name in shared})
        chat._most_tokens = most
        return chat


def foreign_to(harmless: str, unsupported: Mapping[str, Unsupported], is_open: bool = False) -> Foreign:
    """What is refused in a chat is refused here too, as are the fields that only a chat has."""
    only_chat = dict.fromkeys(ChatBody.model_fields, Unsupported("only /v1/chat/completions has it"))
    refused = {**only_chat, **REQUEST.unsupported, **unsupported}
    labels = REQUEST.harmless | set(harmless.split())
    return Foreign({}, labels, {key: refused[key] for key in refused.keys() - labels}, is_open)
