"""Spells the text that a form dictates, such as a JSON key, in long tokens.

A model that did not mean to write that text would pick its letters almost at random, which takes more steps and reads
like nothing that it was trained on.
"""

from collections.abc import Callable, Sequence

import numpy as np

from forerun.core.logits.unique import Mask

_MOST_TOKENS = 512  # a mask with more leaves the model a real choice


class Speller:
    """Narrows masks over one vocabulary. Every text that a mask allowed can still be written."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        """`tokens` are empty where they are not text."""
        self._tokens = tokens
        self._first = np.array([one[0] if one else -1 for one in tokens], np.int16)
        self._of_byte = {one[0]: token for token, one in enumerate(tokens) if len(one) == 1}

    def _dictated(self, mask: Mask) -> int | None:
        """Return the token of the next byte, if no other byte and no special token may come."""
        if not 0 < np.count_nonzero(mask) <= _MOST_TOKENS:
            return None
        first, *others = set(self._first[np.flatnonzero(mask)].tolist())
        return None if others else self._of_byte.get(first)

    def narrow(self, mask: Mask, mask_after: Callable[[list[int]], Mask]) -> None:
        """Clear the tokens that are shorter than some token of dictated text. `mask_after` looks further on."""
        if (byte := self._dictated(mask)) is None:
            return
        allowed = {token: self._tokens[token] for token in np.flatnonzero(mask).tolist()}
        path, dictated = [], b""
        while byte is not None:
            path.append(byte)
            dictated += self._tokens[byte]
            goes_on = any(len(text) > len(dictated) and text.startswith(dictated) for text in allowed.values())
            byte = self._dictated(mask_after(path.copy())) if goes_on else None
        longest = max((len(text) for text in allowed.values() if dictated.startswith(text)), default=0)
        mask[[token for token, text in allowed.items() if len(text) < longest]] = False
