"""Text to tokens and back."""

from collections.abc import Mapping, Sequence
from typing import Any

from forerun.core.errors import ContextLengthError, RequestError, describe

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 5  # prompt tokens that the first output token is decoded after
_CHARACTER_BYTES = 4
_CUT_TOKENS = 64  # the most tokens that cutting a text inside a word could add


def _as_text(content: Any) -> Any:
    """Return a message's content, joined into one string if it is a list of parts."""
    if not isinstance(content, list | tuple):
        return content
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise RequestError("only text is supported; give a message's content as a string, or as parts with a 'text'")
    return "\n".join(part["text"] for part in content)


class Tokenizer:
    """The part of a transformers tokenizer that an engine uses."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        added = getattr(wrapped, "added_tokens_decoder", {})
        self.special = {*wrapped.all_special_ids, *(index for index, token in added.items() if token.special)}
        self._pieces: dict[int, str] = {}

    def encode(self, text: str, special_tokens: bool, context: int | None = None) -> list[int]:
        """Tokenize `text`. One far too long for `context` is refused on a prefix, as the whole could take seconds."""
        size = 8 * context if context else len(text)
        while context and size < len(text):
            if len(self.encode(text[:size], special_tokens)) > context + _CUT_TOKENS:
                problem = f"the prompt is too long for the context (max_model_len is {context}); shorten it"
                raise ContextLengthError(problem)
            size *= 2
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text is not valid Unicode at character {error.start}; send it as UTF-8") from None
        return self.wrapped.encode(text, add_special_tokens=special_tokens, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.wrapped.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def piece(self, token: int) -> str:
        """A token's text in the middle of a line: alone, SentencePiece would drop its leading space."""
        if token not in self._pieces:
            lead = self.encode("a", special_tokens=False)
            self._pieces[token] = self.decode([*lead, token])[len(self.decode(lead)) :]
        return self._pieces[token]

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """A word's tokens at the start of the text, after a space and after a line break, which may all differ."""
        line_break = self.encode("\n", special_tokens=False)
        bare, spaced, broken = (self.encode(lead + word.lstrip(), special_tokens=False) for lead in ("", " ", "\n"))
        after_break = broken[len(line_break) :] if broken[: len(line_break)] == line_break else []
        return {tuple(ids) for ids in (bare, spaced, after_break) if ids}

    def render_chat(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
        if not self.wrapped.chat_template and "chat_template" not in options:
            raise RequestError("this model has no chat template; pass plain text (generate, or --raw on the CLI)")
        well_formed = isinstance(messages, list | tuple) and all(isinstance(message, Mapping) for message in messages)
        if not (well_formed and messages and all({"role", "content"} <= message.keys() for message in messages)):
            raise RequestError("a conversation is a non-empty list of messages, each with a 'role' and a 'content'")
        plain = [{**message, "content": _as_text(message["content"])} for message in messages]
        try:
            return self.wrapped.apply_chat_template(plain, tokenize=False, **{"add_generation_prompt": True, **options})
        except Exception as error:  # a template is a program, and refuses in its own ways
            raise RequestError(f"the chat template refused these messages ({describe(error)})") from error


class Detokenizer:
    """Decodes one completion a token at a time, holding back the bytes of an unfinished character.

    A token's text can depend on the one before it, so each is decoded in a short window that starts earlier.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special if skip_special else set()
        shown = [token for token in prompt[-_CONTEXT - _CHARACTER_BYTES :] if token not in self._skipped]
        # Byte fallback spoils a whole run of bytes if the run begins inside a character.
        contexts = [shown[-_CONTEXT - extra :] for extra in range(_CHARACTER_BYTES)]
        self._restart(next((one for one in contexts if tokenizer.decode(one)[:1] != _INCOMPLETE), contexts[0]))

    def _restart(self, context: list[int]) -> None:
        self._window = context
        self._context = len(context)
        self._decoded = self._lead = self._tokenizer.decode(context)
        self._given = len(self._lead.rstrip(_INCOMPLETE))

    def _give(self, text: str) -> str:
        if text.startswith(self._lead):  # what looked unfinished in the prompt has stayed so, and is the prompt's
            self._given = max(self._given, len(self._lead))
        new = text[self._given :]
        self._given += len(new)
        return new

    def push(self, token: int) -> str:
        """Add a token, and return the text that it completes."""
        if token in self._skipped:
            return ""
        self._window.append(token)
        self._decoded = self._tokenizer.decode(self._window)
        new = self._give(self._decoded.rstrip(_INCOMPLETE))
        if new and self._given == len(self._decoded):
            self._restart(self._window[self._context :])
        return new

    def flush(self) -> str:
        """Return the text that is still held back when the completion ends."""
        return self._give(self._decoded)
