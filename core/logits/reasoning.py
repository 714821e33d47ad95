"""Leaves a model's reasoning free of its reply's form, and ends reasoning that has used up its tokens."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from forerun.core.api.rule import LogitsRule
from forerun.core.api.structured import StructuredOutputsParams
from forerun.core.attention.tree import Tree
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.logits.unique import Mask

if TYPE_CHECKING:
    from forerun.core.logits.grammar import GrammarState

_NOT_ALLOWED = "the structured output cannot go on from a token that it does not allow"


class Place(NamedTuple):
    """Where a reply stands: in the marker that opens its reasoning, in that, in what follows it, or in the answer."""

    stage: Literal["opening", "reasoning", "after", "answer"]
    tokens: int = 0  # in this stage
    tail: bytes = b""  # the last of their text


@dataclass(frozen=True, eq=False)
class Reasoning:
    """The tokens around one model's reasoning."""

    tokenizer: Tokenizer = field(repr=False)
    markers: frozenset[int]  # the tokens that differ from the text that spells them
    opening: tuple[int, ...]
    closing: tuple[int, ...]
    is_optional: bool  # if not, a reply with a form is made to begin with `opening`

    def _text(self, *tokens: int) -> bytes:
        return b"".join(b"\xff%d;" % one if one in self.markers else self.tokenizer.bytes_of(one) for one in tokens)

    @cached_property
    def _texts(self) -> tuple[bytes, bytes]:
        return self._text(*self.opening), self._text(*self.closing)

    def after(self, place: Place, token: int, following: int) -> Place:
        """`following` tokens stand between the reasoning and the answer."""
        (opening, closing), count = self._texts, place.tokens + 1
        if place.stage == "opening":
            if (text := (place.tail + self._text(token)).lstrip()).startswith(opening):
                return Place("reasoning")
            return Place("opening", count, text) if opening.startswith(text) else Place("answer")
        if place.stage == "reasoning":
            if closing not in (text := place.tail + self._text(token)):
                return Place("reasoning", count, text[-len(closing) :])
            count = 0
        return Place("after", count) if place.stage != "answer" and count < following else Place("answer")

    @cached_property
    def _running_on(self) -> dict[int, bytes]:
        """The tokens that could complete a closing marker of plain text, and go on past it."""
        if self.closing[-1] in self.markers:
            return {}
        last, tokens = self._texts[1][-1:], range(len(self.tokenizer.wrapped))
        return {token: text for token in tokens if last in (text := self._text(token))[:-1]}

    def running_on(self, place: Place) -> list[int]:
        """The tokens that would close the reasoning here, and hold a part of the answer too."""
        return [token for token, text in self._running_on.items() if self._texts[1] in (place.tail + text)[:-1]]


class ReplyForm(StructuredOutputsParams):
    """The form of a chat's reply, with what a request cannot say of it."""

    _markers: frozenset[int] = frozenset()  # added tokens that the grammar takes as special
    _reasoning: Reasoning | None = None  # if some may come first
    _schemas: tuple[tuple[str, Any], ...] = ()  # of the tools in the grammar, by name
    _is_familiar: bool = False  # whether the model was trained on this form, and so knows best how to spell it
    _start: Place = Place("opening")
    _following: tuple[int, ...] = ()  # what is written between the reasoning and the answer


class AfterReasoning:
    """A `GrammarState` that binds only once the reasoning is over."""

    def __init__(self, form: ReplyForm, reasoning: Reasoning, answer: "GrammarState", vocab_size: int) -> None:
        self._reasoning, self._following, self._answer = reasoning, form._following, answer
        self._place, self._size, self.ends = form._start, vocab_size, answer.ends
        self._held: list[int] = []  # tokens that may yet turn out to begin the answer, and not the opening marker

    def _after(self, path: Sequence[int]) -> tuple[Place, list[int]]:
        """Return the place after `path`, and the tokens that the answer's grammar has yet to read there."""
        place, held = self._place, self._held.copy()
        for token in path:
            before, place = place, self._reasoning.after(place, token, len(self._following))
            if before.stage == "opening" and [*held, token] != list(self._reasoning.opening[: len(held) + 1]):
                place = Place("answer")
            held = [*held, token] if before.stage in ("opening", "answer") and place.stage != "reasoning" else []
        return place, held

    def _only(self, token: int) -> Mask:
        mask = np.zeros(self._size, bool)
        mask[token] = True
        return mask

    def _mask(self, path: list[int]) -> Mask | str:
        place, held = self._after(path)
        if place.stage == "after":
            return self._only(self._following[place.tokens])
        if place.stage == "reasoning":
            mask = np.ones(self._size, bool)
            mask[[*self.ends, *(token for token in self._reasoning.running_on(place) if token < self._size)]] = False
            return mask
        if place.stage == "answer":
            return self._answer._mask_or_problem(held)
        marker = self._only(self._reasoning.opening[len(held)])
        if not self._reasoning.is_optional:
            return marker
        answer = self._answer.masks(Tree(tuple(held), tuple(range(-1, len(held) - 1))))[-1]
        return marker if isinstance(answer, str) else marker | answer

    @property
    def _has_begun(self) -> bool:
        return self._place.stage == "answer"

    def masks(self, draft: Tree) -> list[Mask | str]:
        if self._has_begun:
            return self._answer.masks(draft)
        masks = [self._mask([])]
        for row, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True), 1):
            is_allowed = not isinstance(before := masks[parent + 1], str) and before[token] and token not in self.ends
            masks.append(self._mask(draft.tokens_to(row)) if is_allowed else _NOT_ALLOWED)
        return masks

    def prune(self, draft: Tree) -> Tree:
        return self._answer.prune(draft) if self._has_begun else draft

    def forced(self, drafted: Sequence[int]) -> tuple[int, ...]:
        if self._has_begun:
            return self._answer.forced(drafted)
        if not all(0 <= token < self._size for token in drafted):
            return ()
        place, held = self._after(drafted)
        if place.stage == "opening" and not self._reasoning.is_optional:
            return (self._reasoning.opening[len(held)],)
        if place.stage == "after":
            return (self._following[place.tokens],)
        return self._answer.forced(held) if place.stage == "answer" else ()

    def advance(self, token: int) -> None:
        self._place, self._held = self._after([token])
        while self._has_begun and self._held:
            self._answer.advance(self._held.pop(0))

    def is_finished_by(self, token: int) -> bool:
        return self._has_begun and self._answer.is_finished_by(token)


FormState: TypeAlias = "GrammarState | AfterReasoning"


class ThinkingBudget(LogitsRule):
    """Makes the model close its reasoning once that has `most` tokens."""

    def __init__(self, reasoning: Reasoning, start: Place, most: int) -> None:
        self._reasoning, self._place, self._most = reasoning, start, most

    def fork(self) -> Self:
        return copy.copy(self)

    def advance(self, token: int) -> None:
        self._place = self._reasoning.after(self._place, token, 0)

    def apply(self, logits: Tensor) -> Tensor:
        closing, over = self._reasoning.closing, self._place.tokens - self._most
        if self._place.stage != "reasoning" or over < 0:
            return logits
        only = torch.full_like(logits, -torch.inf)
        only[closing[over % len(closing)]] = 0
        return only
