"""A completion's text as it grows, and its stop strings."""

from collections.abc import Sequence

from forerun.core.api.params import SamplingParams
from forerun.core.loader.tokenizer import Detokenizer, Tokenizer


class OutputText:
    """Detokenizes a completion, and cuts its text at the first stop string."""

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int], params: SamplingParams) -> None:
        tokenizer = tokenizer if params.detokenize else None
        self._detokenizer = Detokenizer(tokenizer, prompt, params.skip_special_tokens) if tokenizer else None
        self._stops = params.stop
        self._keep_stop = params.include_stop_str_in_output
        self.pieces: list[str] = []  # the text that can no longer change; this list is only ever appended to
        self._tail = ""  # the longest ending that could begin a stop string; held back unless stops are kept
        self._closed = False

    def push(self, token: int, may_stop: bool) -> str | None:
        """Add a token. If it completes a stop string, cut the text there and return that string."""
        if self._detokenizer is None:
            return None
        before = len(self._tail)
        text = self._tail + self._detokenizer.push(token)
        given = before if self._keep_stop else 0
        found = [
            (start + len(stop), start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(0, before - len(stop) + 1))) >= 0
        ]
        if found:
            end, start, stop = min(found)
            self.pieces.append(text[given : end if self._keep_stop else start])
            self._closed = True
            return stop
        endings = (text[start:] for start in range(len(text)))
        self._tail = next((one for one in endings if any(stop.startswith(one) for stop in self._stops)), "")
        self.pieces.append(text[given : len(text) - (0 if self._keep_stop else len(self._tail))])
        return None

    def close(self) -> None:
        if not self._closed and self._detokenizer is not None:
            self.pieces.append(("" if self._keep_stop else self._tail) + self._detokenizer.flush())
        self._closed = True
