"""The `draft_model` proposer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor
from torch.nn import functional

import forerun


def _check_tokenizers(draft: forerun.Model, target: forerun.Model) -> None:
    """Compare tokens, not sizes: models of one family pad their embeddings differently."""
    theirs, ours = draft.vocabulary(), target.vocabulary()
    if theirs is None or ours is None:
        if draft.vocab_size != target.vocab_size:
            raise forerun.ModelError(
                f"draft model {draft.name!r} has a vocabulary of {draft.vocab_size} and the target one of "
                f"{target.vocab_size}, and one of them has no tokenizer to compare; save the tokenizer beside each"
            )
    elif differing := [token for token in theirs.keys() & ours.keys() if theirs[token] != ours[token]]:
        token = min(differing)
        raise forerun.ModelError(
            f"draft model {draft.name!r} does not share the target's tokenizer (token {token} is {theirs[token]!r} "
            f"there, {ours[token]!r} here); choose one from the target's family"
        )


@dataclass
class _State:
    first: int  # the position of tokens[0]; a prompt of embeddings is of no use to a model of another width
    tokens: list[int] = field(default_factory=list)  # committed
    cached: int = 0  # how many of them have their KV in the cache
    ahead: list[int] = field(default_factory=list)  # drafts whose KV follows that

    def commit(self, tokens: list[int]) -> None:
        for token, guess in zip(tokens, self.ahead, strict=False):
            if token != guess:
                break
            self.cached += 1
        self.tokens += tokens
        self.ahead = []


class DraftModel(forerun.Proposer):
    """Drafts with a smaller language model that shares the target's tokenizer."""

    class Options(BaseModel):
        model: Any = Field(description="The draft model: a Hub name or a folder.")
        revision: str | None = Field(default=None, description="Its branch, tag or commit on the Hub.")
        draft_sample_method: Literal["greedy", "probabilistic"] = Field(
            default="greedy", description="Take its most likely token, or sample at the request's temperature."
        )
        draft_tensor_parallel_size: Literal[1] | None = Field(default=None, description="It runs on one device.")

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> int:
        return 1 if "model_type" in config else 0  # the weakest claim, as any other method's checkpoint has that too

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self._model = setup.load_model(self.options.model, self.options.revision)
        _check_tokenizers(self._model, setup.target)
        self.needs = forerun.Needs(
            kv_layers=self._model.kv_layers, max_context=self._model.max_context, default_tokens=3
        )
        self._vocab_size, self._device = setup.target.vocab_size, setup.device
        self._states: dict[int, _State] = {}

    def add(self, admission: forerun.Admission) -> None:
        self._states[admission.slot] = _State(admission.embedded)

    def remove(self, slot: int) -> None:
        del self._states[slot]

    def _feed(self, slot: int, start: int, tokens: list[int]) -> forerun.Feed:
        first = self._states[slot].first
        readable = [token if token < self._model.vocab_size else 0 for token in tokens]
        return forerun.Feed(slot, first + start, readable, first)

    def observe(self, observation: forerun.Observation) -> None:
        assert observation.kv is not None
        feeds = []
        for span in observation.spans:
            state = self._states[span.slot]
            state.commit(span.new_tokens)
            # Decoded tokens wait for the first pass of the next draft. A prompt is run as it comes, to spread its cost.
            if span.round is None and state.cached < len(state.tokens) - 1:
                feeds.append(self._feed(span.slot, state.cached, state.tokens[state.cached : -1]))
                state.cached = len(state.tokens) - 1
        self._model.extend(observation.kv, feeds)

    def _over_target_vocabulary(self, logits: Tensor) -> Tensor:
        extra = self._vocab_size - logits.shape[1]
        return functional.pad(logits, (0, extra), value=-torch.inf) if extra else logits

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        assert proposal.kv is not None
        states, depth_limit = [self._states[slot] for slot in proposal.slots], max(proposal.limits)
        drafts: list[list[int]] = [[] for _ in states]
        sampled = self.options.draft_sample_method == "probabilistic"
        shape = (len(states), depth_limit, self._vocab_size)
        probs = torch.zeros(shape, dtype=torch.float32, device=self._device) if sampled else None
        for state in states:
            state.cached, state.ahead = min(state.cached, len(state.tokens) - 1), []
        for depth in range(depth_limit):
            rows = [row for row, limit in enumerate(proposal.limits) if limit > depth]
            feeds = []
            for row in rows:
                state = states[row]
                tokens = drafts[row][-1:] or state.tokens[state.cached :]
                feeds.append(self._feed(proposal.slots[row], len(state.tokens) + depth - len(tokens), tokens))
            logits = self._over_target_vocabulary(self._model.extend(proposal.kv, feeds))
            if probs is None:
                drawn = logits.argmax(1)
            else:
                drawn, probs[rows, depth] = proposal.sample(logits, depth, rows)
            for row, token in zip(rows, drawn.tolist(), strict=True):
                drafts[row].append(token)
        for state, draft in zip(states, drafts, strict=True):
            state.cached, state.ahead = len(state.tokens), draft[:-1]
        chains = forerun.Draft.from_lists(drafts)
        return forerun.Draft(chains.tokens, chains.lengths, probs=probs)


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("draft_model", DraftModel)
