"""The `suffix` proposer, after SuffixDecoding (Oliaro et al., arXiv 2411.04975)."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from pydantic import BaseModel, Field

import forerun
from forerun.plugins.suffix.index import END, Index

_OWN_TOKENS, _SHARED_TOKENS = 2**17 - 1, 2**19 - 1  # the most recent that are indexed
# An occurrence votes with a weight that grows with its match, against a weight of 1 for anything else coming next.
_SCALE, _POWER = 0.2, 1.7
_IN_OTHERS = 0.3  # the base weight of an occurrence in another reply; one in the request's own text has 1

_Occurrence: TypeAlias = tuple[Index, int, int, float]  # the place of its next token, its match, and its base weight
_Node: TypeAlias = tuple[list[_Occurrence], int, float]  # the occurrences on its path, its depth, and its chance


@dataclass
class _Text:
    """One request's text."""

    index: Index
    prompt_length: int  # not counting positions that were given as embeddings
    ending: deque[int]
    reply: list[int] = field(default_factory=list)


class Suffix(forerun.Proposer):
    """Finds the request's ending in its own text and in earlier replies, and drafts a tree of what followed."""

    class Options(BaseModel):
        """The options of the `suffix` proposer."""

        suffix_decoding_max_tree_depth: int = Field(
            default=24, ge=1, le=1024, description="The longest match that counts; if set, a draft's greatest depth."
        )
        suffix_decoding_max_cached_requests: int | None = Field(
            default=None, ge=0, description=f"Earlier replies to keep, within {_SHARED_TOKENS:,} tokens."
        )
        suffix_decoding_max_spec_factor: float | None = Field(
            default=None, gt=0, allow_inf_nan=False, description="The most nodes for each token of the longest match."
        )
        suffix_decoding_min_token_prob: float = Field(
            default=0, ge=0, le=1, description="Leave out nodes whose path is less likely than this."
        )
        draft_sample_method: Literal["greedy"] = Field(default="greedy", description="Its drafts are never sampled.")

    needs = forerun.Needs(trees=True, max_nodes=24, long_nodes=64)

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        kept = self.options.suffix_decoding_max_cached_requests
        if kept and not setup.share_history:
            raise forerun.ConfigError(
                "suffix_decoding_max_cached_requests needs share_history; turn it on, or drop that"
            )
        self._shared = Index(_SHARED_TOKENS) if setup.share_history and kept != 0 else None
        self._starts: deque[int] = deque(maxlen=min(kept or 0, _SHARED_TOKENS))  # of the replies that are kept
        limited = "suffix_decoding_max_tree_depth" in self.options.model_fields_set
        self._deepest = self.options.suffix_decoding_max_tree_depth if limited else self.needs.long_nodes
        self._texts: dict[int, _Text] = {}

    def add(self, admission: forerun.Admission) -> None:
        index = Index(min(admission.max_length, _OWN_TOKENS), growing=True)
        ending = deque[int](maxlen=self.options.suffix_decoding_max_tree_depth)
        self._texts[admission.slot] = _Text(index, admission.prompt_length - admission.embedded, ending)

    def remove(self, slot: int) -> None:
        reply = self._texts.pop(slot).reply
        if self._shared and reply:
            self._starts.append(self._shared.count)
            self._shared.extend([*reply[-_SHARED_TOKENS:], END])
            if len(self._starts) == self._starts.maxlen != 0:
                self._shared.oldest = max(self._shared.oldest, self._starts[0])

    def observe(self, observation: forerun.Observation) -> None:
        for span in observation.spans:
            text, tokens = self._texts[span.slot], span.new_tokens
            if self._shared:
                text.reply += tokens[max(text.prompt_length + 1 - text.index.count, 0) :]
            text.index.extend(tokens)
            text.ending += tokens

    def _occurrences(self, text: _Text) -> list[_Occurrence]:
        ending = list(text.ending)
        found = [(text.index, place, length, 1.0) for place, length in text.index.matches(ending).items()]
        if shared := self._shared:
            found += ((shared, place, length, _IN_OTHERS) for place, length in shared.matches(ending).items())
        return found

    def _children(self, node: _Node) -> Iterator[tuple[int, float, _Node]]:
        occurrences, depth, reach = node
        if not occurrences or depth >= self._deepest:
            return
        longest = max(length for _, _, length, _ in occurrences) + depth
        total = 1.0
        groups: dict[int, list[_Occurrence]] = {}
        weights: dict[int, float] = {}
        for one in occurrences:
            index, place, length, base = one
            if (token := index.at(place + depth)) != END:
                # A match fades beside a longer one.
                weight = base * _SCALE * (length + depth) ** _POWER * (length + depth) / longest
                groups.setdefault(token, []).append(one)
                weights[token] = weights.get(token, 0) + weight
                total += weight
        for token, weight in weights.items():
            if (path := reach * weight / total) >= self.options.suffix_decoding_min_token_prob:
                yield token, weight / total, (groups[token], depth + 1, path)

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        found = [self._occurrences(self._texts[slot]) for slot in proposal.slots]
        limits = None
        if factor := self.options.suffix_decoding_max_spec_factor:
            limits = [int(min(factor * max((one[2] for one in each), default=0), 2**31)) for each in found]
        return proposal.grow([(occurrences, 0, 1.0) for occurrences in found], self._children, limits)


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("suffix", Suffix, default=True)
