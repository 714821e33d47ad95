"""An index of a growing token sequence that finds repeats of its ending in amortised constant time per token."""


class SuffixAutomaton:
    """An automaton whose states are the substrings that end at the same places, each linked to its shorter suffixes."""

    def __init__(self, longest: int) -> None:
        self.tokens: list[int] = []
        self._longest = longest
        self._edges: list[dict[int, int]] = [{}]
        self._links, self._lengths, self._first_ends = [-1], [0], [0]
        self._whole = 0  # the state of the whole sequence
        self._match, self._matched = 0, 0  # the state and length of the longest repeated ending, up to `longest`

    def repeat(self) -> tuple[int, int]:
        """The length of the longest ending that also occurs earlier, and where its earliest occurrence ends."""
        return self._matched, self._first_ends[self._match]

    def append(self, token: int) -> None:
        self._advance_match(token)
        self.tokens.append(token)
        self._extend(token)
        while self._match and self._lengths[self._links[self._match]] >= self._matched:
            self._match = self._links[self._match]

    def _advance_match(self, token: int) -> None:
        while self._match and token not in self._edges[self._match]:
            self._match = self._links[self._match]
            self._matched = self._lengths[self._match]
        if token in self._edges[self._match]:
            self._match, self._matched = self._edges[self._match][token], min(self._matched + 1, self._longest)

    def _new_state(self, edges: dict[int, int], link: int, length: int, first_end: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        self._first_ends.append(first_end)
        return len(self._edges) - 1

    def _extend(self, token: int) -> None:
        edges, links, lengths = self._edges, self._links, self._lengths
        state, self._whole = self._whole, self._new_state({}, 0, len(self.tokens), len(self.tokens))
        while state >= 0 and token not in edges[state]:
            edges[state][token] = self._whole
            state = links[state]
        if state < 0:
            return
        old = edges[state][token]
        if lengths[old] == lengths[state] + 1:
            links[self._whole] = old
            return
        # Only the shorter substrings of `old` end here too, so they get a state of their own.
        shorter = self._new_state(edges[old].copy(), links[old], lengths[state] + 1, self._first_ends[old])
        links[old] = links[self._whole] = shorter
        while state >= 0 and edges[state].get(token) == old:
            edges[state][token] = shorter
            state = links[state]
