"""The reply to a completion request."""

from collections.abc import Callable, Sequence
from functools import partial

from forerun.core.api.outputs import RequestOutput, TokenLogprobs
from forerun.frontends.server.bodies import CompletionBody
from forerun.frontends.server.replies.base import Json
from forerun.frontends.server.replies.choices import Choice, ChoicesReply, best, finite
from forerun.frontends.server.vocabulary import TextOffsets


class CompletionReply(ChoicesReply):
    """The reply to a completion request."""

    _prefix = "cmpl"
    _kinds = ("text_completion", "text_completion")
    _body: CompletionBody

    def _echoed(self, text: str | None, ids: list[int]) -> str:
        if text and not self._body.truncate_prompt_tokens:
            return text
        return b"".join(map(self._vocabulary.bytes_of, ids)).decode(errors="replace")

    def _row(self, row: TokenLogprobs, token: int) -> Json:
        shown = [*best(row, self._body.logprobs or 0), token]
        named: Json = {}
        for one in shown:  # of two tokens with one text, the likelier stands
            named.setdefault(self._name(one), finite(row[one].logprob))
        return named

    def _logprobs(
        self, tokens: Sequence[int], rows: Sequence[TokenLogprobs | None], offsets: Callable[[], list[int]]
    ) -> Json:
        pairs = list(zip(tokens, rows, strict=True))
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [row and finite(row[token].logprob) for token, row in pairs],
            "top_logprobs": [row and partial(self._row, row, token) for token, row in pairs],
            "text_offset": offsets(),
        }

    def _piece(self, first: RequestOutput, choice: Choice) -> Json:
        text, tokens = "".join(choice.text), choice.tokens
        rows: Sequence[TokenLogprobs | None] = choice.rows
        prompt, said = first.prompt_token_ids or [], None
        if self._body.echo and not choice.begun:
            said = self._echoed(first.prompt, prompt)
            text, tokens, rows = said + text, prompt + tokens, [*(first.prompt_logprobs or ()), *rows]
        piece: Json = {"text": text, "logprobs": None}
        if self._body.logprobs is not None:
            offsets = choice.offsets = choice.offsets or TextOffsets(self._vocabulary, prompt, self._params)
            piece["logprobs"] = partial(self._logprobs, tokens, rows, partial(offsets.advance, choice.tokens, said))
        return piece if choice.begun else piece | self._prompt_fields(first)
