"""Follows one completion's tokens, and gives the parser their text with its markers told apart."""

from collections import deque
from collections.abc import Sequence
from functools import partial

from forerun.core.api.outputs import CompletionOutput
from forerun.core.api.params import SamplingParams
from forerun.core.chat.markers import Markers
from forerun.core.chat.reply.parser import ReplyParser
from forerun.core.loader.detokenizer import Detokenizer
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.scheduler.text import detokenizer_for


class ReplyReader:
    """Parses as much of a completion as the engine has let into its text, which a stop string cuts."""

    def __init__(
        self, parser: ReplyParser, markers: Markers, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams
    ) -> None:
        self._parser, self.message = parser, parser.message
        self._signs = markers.signs
        self._new_detokenizer = partial(Detokenizer, tokenizer, (), params.skip_special_tokens, True)
        self._as_engine = detokenizer_for(tokenizer, prompt, params)
        # This one starts afresh at each marker, which no character may span.
        self._own = detokenizer_for(tokenizer, prompt, params)
        self._waiting = deque[tuple[str, str]]()  # each token's part of the engine's text, and of the parser's
        self._has_text, self._has_ended = params.detokenize, False
        self._credit = 0  # the characters of the engine's text that no token has been matched with
        self._unplaced = 0  # tokens that have yet to show which part they belong to

    def add(self, output: CompletionOutput) -> None:
        """Take in what is new. The message is whole once `output` has finished."""
        if self._has_ended:
            return
        self._has_ended = output.finish_reason is not None
        for token in output.token_ids if self._has_text else ():
            self._waiting.append((self._as_engine.push(token), self._text_of(token)))
        self._credit += len(output.text)
        while self._waiting and len(self._waiting[0][0]) <= self._credit:
            shown, text = self._waiting.popleft()
            self._credit -= len(shown)
            self._feed(text)
        if output.finish_reason:
            rest = self._waiting[0][0] if self._waiting else self._own.flush()
            self.message.reasoning_tokens += len(self._waiting) * self._parser.reasons
            self._parser.feed(rest[: self._credit], ended=True)

    def _text_of(self, token: int) -> str:
        if token not in self._signs:
            return self._own.push(token)
        broken, self._own = self._own.flush(), self._new_detokenizer()
        return broken + self._signs[token]

    def _feed(self, text: str) -> None:
        parser = self._parser
        parser.has_reasoned, parser.has_answered = parser.reasons, False
        parser.feed(text)
        self._unplaced += 1
        if parser.has_reasoned:
            self.message.reasoning_tokens += self._unplaced
        if parser.has_reasoned or parser.has_answered:
            self._unplaced = 0
