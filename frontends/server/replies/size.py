"""The limit on what a reply holds beside its generated text, which a few bytes of request can multiply."""

import json
from collections.abc import Callable, Sequence

from forerun.core.errors import RequestError
from forerun.core.scheduler.request import Request
from forerun.frontends.server.bodies import ChatBody, CompletionBody

_MOST_BYTES = 64 << 20
_LOGPROB_BYTES, _TOKEN_BYTES = 64, 8  # about what each takes as JSON


def _row_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else (1 + alternatives) * _LOGPROB_BYTES


class ReplySize:
    """Reckons a reply's size from its prepared prompts, before any of them runs."""

    def __init__(self, body: ChatBody | CompletionBody, echoed: Callable[[str | None, list[int]], str]) -> None:
        """`echoed` gives the text that a choice repeats, from a prompt's text and ids."""
        self._body, self._echoed = body, echoed
        self.per_prompt: list[int] = []  # for all of a prompt's choices
        self.per_token = 0  # of one choice
        self._asked = 0

    def _prompt_bytes(self, request: Request) -> int:
        body, length = self._body, request.prompt_length
        listed = length * (_row_bytes(request.params.prompt_logprobs) + _TOKEN_BYTES * body.return_token_ids)
        if isinstance(body, ChatBody):
            return listed + body.n * self._text_bytes(request)
        copies = int(body.prompt_logprobs is not None)  # of the prompt's text, whole or token by token
        if body.echo:
            copies += 1 if body.logprobs is None else 3
            listed += length * _row_bytes(request.params.logprobs) * (body.prompt_logprobs is not None)
        return body.n * (listed + (copies and copies * self._text_bytes(request)))

    def _text_bytes(self, request: Request) -> int:
        """One character can take twelve bytes as JSON, and one token can hold many, so the text is measured."""
        return len(json.dumps(self._echoed(request.prompt, request.prompt_ids or []))) - len('""')

    def add(self, request: Request) -> None:
        """Count one more prompt, and refuse the request if what it asks for is now too much."""
        self.per_token = _row_bytes(request.params.logprobs)
        self.per_prompt.append(self._prompt_bytes(request))
        tokens = request.params.max_tokens or max(request.params.min_tokens, 1)
        self._asked += self.per_prompt[-1] + self._body.n * tokens * self.per_token
        if self._asked > _MOST_BYTES:
            raise RequestError(
                f"the reply would hold more than the limit of {_MOST_BYTES >> 20} MiB of logprobs and echoed prompts; "
                "ask for fewer logprobs, tokens or choices, or split the request"
            )

    def shorten(self, requests: Sequence[Request]) -> None:
        """Make the completions that have no limit of their own end where the reply is full."""
        if self.per_token:
            room = (_MOST_BYTES - sum(self.per_prompt)) // (len(requests) * self._body.n * self.per_token)
            for request in requests:
                request.max_tokens = min(request.max_tokens, room)
