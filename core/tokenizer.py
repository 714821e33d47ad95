"""Text to tokens and back."""

from collections.abc import Mapping, Sequence
from typing import Any

from forerun.core.errors import RequestError, describe

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 5  # prompt tokens that the first output token is decoded after


class Tokenizer:
    """The part of a transformers tokenizer that an engine uses."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        added = getattr(wrapped, "added_tokens_decoder", {})
        self.special = {*wrapped.all_special_ids, *(index for index, token in added.items() if token.special)}
        self._pieces: dict[int, str] = {}

    def encode(self, text: str, special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text is not valid Unicode at character {error.start}; send it as UTF-8") from None
        return self.wrapped.encode(text, add_special_tokens=special_tokens, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.wrapped.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self.decode([token])
        return self._pieces[token]

    def render_chat(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        if not self.wrapped.chat_template and "chat_template" not in options:
            raise RequestError("this model has no chat template; pass plain text (generate, or --raw on the CLI)")
        well_formed = isinstance(messages, list | tuple) and all(isinstance(message, Mapping) for message in messages)
        if not (well_formed and messages and all({"role", "content"} <= message.keys() for message in messages)):
            raise RequestError("a conversation is a non-empty list of messages, each with a 'role' and a 'content'")
        try:
            return self.wrapped.apply_chat_template(
                list(messages), tokenize=False, **{"add_generation_prompt": True, **options}
            )
        except Exception as error:  # a template is a program, and refuses in its own ways
            raise RequestError(f"the chat template refused these messages ({describe(error)})") from error


class Detokenizer:
    """Decodes one completion a token at a time, holding back the bytes of an unfinished character.

    A token's text can depend on the one before it, so each is decoded in a short window that starts earlier.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special if skip_special else set()
        self._restart([token for token in prompt[-_CONTEXT:] if token not in self._skipped])

    def _restart(self, context: list[int]) -> None:
        self._window, self._context = context, len(context)
        self._decoded = self._tokenizer.decode(context)
        self._given = len(self._decoded.rstrip(_INCOMPLETE))

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._skipped:
            return ""
        self._window.append(token)
        self._decoded = self._tokenizer.decode(self._window)
        new = self._decoded.rstrip(_INCOMPLETE)[self._given :]
        self._given += len(new)
        if new and self._given == len(self._decoded):
            self._restart(self._window[self._context :])
        return new

    def flush(self) -> str:
        """What is still held back, when the completion ends."""
        return self._decoded[self._given :] if len(self._window) > self._context else ""
