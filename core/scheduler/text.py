"""A completion's text as it grows, and its stop strings."""

from collections.abc import Sequence

from forerun.core.api.params import SamplingParams
from forerun.core.loader.detokenizer import Detokenizer
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.logits.phrases import PhraseState


def detokenizer_for(tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> Detokenizer:
    """Make the detokenizer of one completion, for whatever has to follow its text token by token."""
    return Detokenizer(tokenizer, prompt, params.skip_special_tokens, exact=params.structured_outputs is not None)


class OutputText:
    """Detokenizes a completion, and cuts its text at the first stop string."""

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int], params: SamplingParams) -> None:
        self._detokenizer = detokenizer_for(tokenizer, prompt, params) if tokenizer and params.detokenize else None
        self._tokenizer, self._params = tokenizer, params
        self._stops = PhraseState(params.stop)
        self.pieces: list[str] = []  # the text that can no longer change; this list is only ever appended to
        self._tail = ""  # the longest ending that could begin a stop string; held back unless stops are kept
        self._closed = False

    def push(self, token: int, may_stop: bool) -> str | None:
        """Add a token. If it completes a stop string, cut the text there and return that string."""
        if self._detokenizer is None or self._tokenizer is None:
            return None
        new = self._detokenizer.push(token)
        if not self._params.stop:
            self.pieces.append(new)
            return None
        # A special token that is left out of the text still stops it, if its name is one of the stop strings.
        hidden = not new and token in self._tokenizer.special
        if may_stop and hidden and (name := self._tokenizer.piece(token)) in self._params.stop:
            return name
        keep_stop, text = self._params.include_stop_str_in_output, self._tail + new
        for end, character in enumerate(new, len(self._tail) + 1):
            self._stops = self._stops.after(character)
            if may_stop and (stop := self._stops.found):
                self.pieces.append(text[: end if keep_stop else end - len(stop)])
                self._closed = True
                return str(stop)
        ready = len(text) - (0 if keep_stop else self._stops.depth)
        self.pieces.append(text[:ready])
        self._tail = text[ready:]
        return None

    def close(self) -> None:
        if not self._closed and self._detokenizer is not None:
            self.pieces.append(self._tail + self._detokenizer.flush())
        self._closed = True
