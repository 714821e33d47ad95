"""The work behind /tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.responses import Response

from forerun.core.chat.dialect import Dialect
from forerun.core.chat.turn import Turn
from forerun.core.errors import ContextLengthError
from forerun.core.models.loaded import LoadedModel
from forerun.frontends.server.bodies import DetokenizeBody, TokenizeBody
from forerun.frontends.server.bodies.conversation import Conversation
from forerun.frontends.server.wire import Refusal, json_response

_LEAST_LIMIT = 131_072  # tokens; evaluation harnesses tokenize whole documents, and cut them up themselves
_TOKEN_BYTES = 8

# Only these are shown, as a tokenizer's other arguments hold the paths of the operator's files.
_SHOWN = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template", "model_max_length", "padding_side")
_SHOWN_IF_SET = ("add_bos_token", "add_eos_token", "add_prefix_space", "clean_up_tokenization_spaces")


class Tokenizing:
    """Turns text and conversations into tokens and back. `respond` runs a method off the event loop."""

    def __init__(self, model: LoadedModel, max_model_len: int, dialect: Callable[[None], Dialect]) -> None:
        self._dialect = dialect
        self._tokenizer, self._max_model_len = model.require_tokenizer("a server"), max_model_len
        self._most_tokens = max(_LEAST_LIMIT, 2 * max_model_len)
        self._size = max(len(self._tokenizer.wrapped), model.vocab_size)
        self._threads = ThreadPoolExecutor(2, "tokenizing")  # its own, so that these routes cannot keep prompts waiting

    async def respond(self, method: Callable[..., Any], *arguments: Any) -> Response:
        return await asyncio.wrap_future(self._threads.submit(lambda: json_response(method(*arguments))))

    def turn(self, body: Conversation, thinking_token_budget: int | None = None) -> Turn:
        options = body.template_options()
        return Turn(self._dialect(None), body.conversation(), body.offered(), options, thinking_token_budget)

    def _ids(self, body: Conversation, special_tokens: bool) -> list[int]:
        self.check_length((turn := self.turn(body)).text)
        return turn.token_ids(special_tokens)

    def count(self, body: Conversation) -> dict[str, Any]:
        return {"input_tokens": len(self._ids(body, False))}

    def check_length(self, text: str) -> None:
        """Bound a text that is tokenized whole, however small the context. Each token takes hundreds of bytes."""
        if (size := len(text.encode(errors="replace"))) > (most := self._most_tokens * _TOKEN_BYTES):
            raise ContextLengthError(f"the text has {size} bytes, and at most {most} are tokenized at once; shorten it")

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        self.check_length(body.prompt or "")
        special = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
        ids = self._ids(body, special) if body.prompt is None else self._tokenizer.encode(body.prompt, special)
        pieces = self._tokenizer.wrapped.convert_ids_to_tokens(ids) if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": self._max_model_len, "tokens": ids, "token_strs": pieces}

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        if len(body.tokens) > self._most_tokens:
            raise Refusal(400, f"at most {self._most_tokens} tokens are decoded at once; send fewer", "tokens")
        if max(body.tokens, default=0) >= (size := self._size):
            raise Refusal(400, f"'tokens' holds an id outside the vocabulary; ids run from 0 to {size - 1}", "tokens")
        return {"prompt": self._tokenizer.decode(body.tokens)}

    def info(self) -> dict[str, Any]:
        wrapped = self._tokenizer.wrapped
        shown = {"tokenizer_class": type(wrapped).__name__, **wrapped.special_tokens_map}
        shown |= {key: getattr(wrapped, key) for key in _SHOWN}
        shown |= {key: wrapped.init_kwargs[key] for key in _SHOWN_IF_SET if key in wrapped.init_kwargs}
        if isinstance(templates := shown["chat_template"], dict):
            shown["chat_template"] = templates.get("default")
        added = {index: token.content for index, token in wrapped.added_tokens_decoder.items()}
        return shown | {"added_tokens_decoder": added}
