"""Guesses from a request's own text, which the copy checks in the pass that it makes anyway."""

from collections.abc import Iterable, Sequence

_CHANCES = {4: 0.8, 3: 0.55, 2: 0.35, 1: 0.17}  # that a guess is right, by the tokens that match before it
_LONGEST = max(_CHANCES)
_LEAST_CHANCE = 0.15  # a further row costs a pass about so much of its time


class Guesser:
    """Knows what last followed each run of a few tokens."""

    def __init__(self) -> None:
        self._next: dict[tuple[int, ...], int] = {}
        self._ending: tuple[int, ...] = ()

    def extend(self, tokens: Iterable[int]) -> None:
        ending = self._ending
        for token in tokens:
            for start in range(len(ending)):
                self._next[ending[start:]] = token
            ending = (*ending, token)[-_LONGEST:]
        self._ending = ending

    def guess(self, drafted: Sequence[int], most: int) -> list[int]:
        """Return up to `most` tokens that are likely enough to follow the text and the `drafted` ones."""
        ending, reach, guesses = (*self._ending, *drafted)[-_LONGEST:], 1.0, list[int]()
        while len(guesses) < most:
            known = next((ending[start:] for start in range(len(ending)) if ending[start:] in self._next), None)
            if known is None or (reach := reach * _CHANCES[len(known)]) < _LEAST_CHANCE:
                break
            guesses.append(self._next[known])
            ending = (*ending, guesses[-1])[-_LONGEST:]
        return guesses
