"""The `ngram` proposer, also known as prompt lookup."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

import forerun
from forerun.plugins.ngram.automaton import SuffixAutomaton

_DEFAULT_LENGTH = 5


class Ngram(forerun.Proposer):
    """Finds the request's last few tokens earlier in its own text, and drafts what followed them there."""

    class Options(BaseModel):
        """The options of the `ngram` proposer."""

        prompt_lookup_min: int | None = Field(
            default=None, ge=1, description=f"Shortest match; if unset, prompt_lookup_max, or else {_DEFAULT_LENGTH}."
        )
        prompt_lookup_max: int | None = Field(
            default=None, ge=1, description=f"Longest match; if unset, prompt_lookup_min, or else {_DEFAULT_LENGTH}."
        )
        draft_sample_method: Literal["greedy"] = Field(default="greedy", description="Its drafts are never sampled.")

        @model_validator(mode="after")
        def _ordered(self) -> Self:
            low, high = self.prompt_lookup_min, self.prompt_lookup_max
            if low and high and low > high:
                raise ValueError(f"prompt_lookup_min ({low}) exceeds prompt_lookup_max ({high}); lower it")
            return self

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self._shortest = self.options.prompt_lookup_min or self.options.prompt_lookup_max or _DEFAULT_LENGTH
        self._longest = self.options.prompt_lookup_max or self._shortest
        self._indexes: dict[int, SuffixAutomaton] = {}

    def add(self, admission: forerun.Admission) -> None:
        self._indexes[admission.slot] = SuffixAutomaton(self._longest)

    def remove(self, slot: int) -> None:
        del self._indexes[slot]

    def observe(self, observation: forerun.Observation) -> None:
        for span in observation.spans:
            for token in span.new_tokens:
                self._indexes[span.slot].append(token)

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        drafts = []
        for slot, limit in zip(proposal.slots, proposal.limits, strict=True):
            length, end = self._indexes[slot].repeat()
            drafts.append(self._indexes[slot].tokens[end : end + limit] if length >= self._shortest else [])
        return forerun.Draft.from_lists(drafts)


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("ngram", Ngram, spellings={("model", "ngram"): {}, ("model", "[ngram]"): {}})
