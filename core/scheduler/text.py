"""A completion's text as it grows, and its stop strings."""

from forerun.core.api.params import SamplingParams
from forerun.core.loader.tokenizer import Detokenizer


class OutputText:
    """Detokenizes a completion, and cuts its text at the first stop string."""

    def __init__(self, detokenizer: Detokenizer | None, params: SamplingParams) -> None:
        self._detokenizer = detokenizer
        self._stops = params.stop
        self._keep_stop = params.include_stop_str_in_output
        self._text = ""
        self._closed = False

    def push(self, token: int, may_stop: bool) -> str | None:
        """Add a token. If it completes a stop string, cut the text there and return that string."""
        if self._detokenizer is None:
            return None
        before = len(self._text)
        self._text += self._detokenizer.push(token)
        found = [
            (start + len(stop), start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := self._text.find(stop, max(0, before - len(stop) + 1))) >= 0
        ]
        if not found:
            return None
        end, start, stop = min(found)
        self._text = self._text[: end if self._keep_stop else start]
        self._closed = True
        return stop

    def close(self) -> None:
        if not self._closed and self._detokenizer is not None:
            self._text += self._detokenizer.flush()
        self._closed = True

    def visible(self) -> str:
        """The text that can no longer change: an ending that could begin a stop string is held back."""
        if not self._closed and not self._keep_stop:
            for held in range(min(len(self._text), max(map(len, self._stops), default=0) - 1), 0, -1):
                if any(stop.startswith(self._text[-held:]) for stop in self._stops):
                    return self._text[:-held]
        return self._text
