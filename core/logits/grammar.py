"""Structured output: llguidance says which tokens may come next, for each node of a draft as for committed text."""

import json
from collections.abc import Collection
from typing import Any, Self

import numpy as np
import torch
from llguidance import LLMatcher, hf
from torch import Tensor

from forerun.core.api.params import StructuredOutputsParams
from forerun.core.api.rule import LogitsRule
from forerun.core.errors import RequestError, describe
from forerun.core.loader.tokenizer import Tokenizer

# With free whitespace, a small model may write nothing else until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _first_lines(problem: str) -> str:
    return " ".join(problem.split())[:300]


class _Grammar(LogitsRule):
    def __init__(self, matcher: LLMatcher, ends: list[int]) -> None:
        self._matcher, self._ends = matcher, ends

    def apply(self, logits: Tensor) -> Tensor:
        if self._matcher.is_stopped():
            allowed = np.zeros(len(logits), bool)
            allowed[self._ends] = True
        else:
            allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little").view(
                bool
            )
        self._check()
        return logits.masked_fill_(torch.from_numpy(~allowed[: len(logits)]).to(logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)
            self._check()

    def fork(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._ends)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the structured output cannot go on: {_first_lines(self._matcher.get_error())}")


class Grammars:
    """For one model. Making it takes about a second."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Collection[int]) -> None:
        if not ends:
            raise RequestError("structured output ends with the end-of-sequence token, which this model lacks; drop it")
        self._ends = sorted(ends)
        try:
            self._tokenizer = hf.from_tokenizer(tokenizer.wrapped, max(vocab_size, len(tokenizer.wrapped)), self._ends)
        except Exception as error:
            raise RequestError(f"structured output cannot use this tokenizer ({describe(error)}); drop it") from error

    def rule(self, wanted: StructuredOutputsParams) -> LogitsRule:
        try:
            if wanted.regex is not None:
                grammar = LLMatcher.grammar_from_regex(wanted.regex)
            elif wanted.choice is not None:
                grammar = "start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in wanted.choice)
            else:
                schema = {"type": "object"} if wanted.json_object else wanted._schema_table()
                grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
            matcher.compute_bitmask()
            problem = matcher.get_error() if matcher.is_error() else None
        except (ValueError, TypeError) as error:
            problem = str(error)
        if problem:
            raise RequestError(f"the structured output's format cannot be used ({_first_lines(problem)}); simplify it")
        return _Grammar(matcher, self._ends)
