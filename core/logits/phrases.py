"""Finds many phrases at once in a growing sequence: stop strings in a text, or bad words among its tokens.

This is the Aho-Corasick automaton, with each state built when it is first reached. Setting it up therefore reads only
the first item of each phrase, and a step costs the same however long the sequence is.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

_Item = TypeVar("_Item", bound=Hashable)


class PhraseState(Generic[_Item]):
    """Stands for the longest ending of a sequence that begins some phrase. Make the first from the phrases alone."""

    def __init__(
        self, phrases: Iterable[Sequence[_Item]], depth: int = 0, shorter: "PhraseState[_Item] | None" = None
    ) -> None:
        self.depth = depth  # the length of that ending
        # The longest phrase that the sequence ends with.
        self.found: Sequence[_Item] | None = shorter.found if shorter else None
        self._shorter = shorter  # the state of the next longest such ending
        self._longer: dict[_Item, PhraseState[_Item]] = {}
        self._continued: dict[_Item, list[Sequence[_Item]]] = {}  # the phrases that go on, by their next item
        last = set()
        for phrase in phrases:
            if len(phrase) == depth:
                self.found = phrase
            else:
                self._continued.setdefault(phrase[depth], []).append(phrase)
                if len(phrase) == depth + 1:
                    last.add(phrase[depth])
        inherited = shorter.completing if shorter else ()
        self.completing: tuple[_Item, ...] = tuple(last.union(inherited)) if last else inherited  # as the next item

    def after(self, item: _Item) -> "PhraseState[_Item]":
        """Return the state that one more item leads to."""
        state, unbuilt = self, []
        while item not in state._longer:
            if item in state._continued:
                unbuilt.append(state)
            if state._shorter is None:
                break
            state = state._shorter
        state = state._longer.get(item, state)
        for parent in reversed(unbuilt):
            state = parent._longer[item] = PhraseState(parent._continued[item], parent.depth + 1, state)
        return state
