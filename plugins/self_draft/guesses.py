"""Guesses from a request's own text, which the copy checks in the pass that it makes anyway."""

from collections.abc import Iterable, Sequence

_CHANCES = {4: 0.8, 3: 0.55, 2: 0.35, 1: 0.17}  # that a guess is right, by the tokens that match before it
_LONGEST = max(_CHANCES)
_LEAST_CHANCE = 0.2  # of a chain that is worth another guess


class Guesser:
    """Knows what last followed each run of a few tokens."""

    def __init__(self) -> None:
        self._next: dict[tuple[int, ...], int] = {}
        self._ending: tuple[int, ...] = ()
        self._unread: list[int] = []  # under load no guess is asked for, so the text waits

    def extend(self, tokens: Iterable[int]) -> None:
        self._unread += tokens

    def _read(self) -> None:
        ending = self._ending
        for token in self._unread:
            for start in range(len(ending)):
                self._next[ending[start:]] = token
            ending = (*ending, token)[-_LONGEST:]
        self._ending, self._unread = ending, []

    def guess(self, drafted: Sequence[int]) -> list[tuple[int, float]]:
        """Return the tokens that may follow the text and the `drafted` ones, each with its chance."""
        self._read()
        ending, reach, guesses = (*self._ending, *drafted)[-_LONGEST:], 1.0, list[tuple[int, float]]()
        while reach >= _LEAST_CHANCE:
            known = next((ending[start:] for start in range(len(ending)) if ending[start:] in self._next), None)
            if known is None:
                break
            guesses.append((self._next[known], _CHANCES[len(known)]))
            reach *= guesses[-1][1]
            ending = (*ending, guesses[-1][0])[-_LONGEST:]
        return guesses
