"""Structured output: llguidance says which tokens may come next, for each node of a draft as for committed text."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from llguidance import LLMatcher, grammar_from, hf
from torch import Tensor

from forerun.core.api.rule import LogitsRule
from forerun.core.api.structured import StructuredOutputsParams
from forerun.core.errors import RequestError, describe
from forerun.core.loader.tokenizer import Tokenizer

# With free whitespace, a small model may write nothing else until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _one_line(problem: str) -> str:
    return " ".join(problem.split())[:300]


def _closed(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_closed(one) for one in schema]
    if not isinstance(schema, dict):
        return schema
    listed = {"additionalProperties": False} if "properties" in schema else {}
    return listed | {key: _closed(value) for key, value in schema.items()}


@dataclass
class _Grammar(LogitsRule):
    """Masks the tokens that a grammar does not allow next. Once it is complete, only end-of-sequence tokens remain."""

    matcher: LLMatcher

    def apply(self, logits: Tensor) -> Tensor:
        bias = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8)  # 0 for a token that is not allowed
        self._check()
        return logits.masked_fill_(torch.from_numpy(bias[: len(logits)] == 0).to(logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        if not self.matcher.is_stopped():
            self.matcher.consume_token(token)
            self._check()

    def fork(self) -> Self:
        return type(self)(self.matcher.deep_copy())

    def _check(self) -> None:
        if self.matcher.is_error():
            raise ValueError(f"the structured output cannot go on: {_one_line(self.matcher.get_error())}")


class Grammars:
    """Compiles structured-output formats for one model's tokenizer. Making an instance takes about a second."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Collection[int]) -> None:
        if not ends:
            raise RequestError("structured output ends with the end-of-sequence token, which this model lacks; drop it")
        size = max(vocab_size, len(tokenizer.wrapped))
        try:
            self._tokenizer = hf.from_tokenizer(tokenizer.wrapped, size, sorted(ends))
        except Exception as error:
            raise RequestError(f"structured output cannot use this tokenizer ({describe(error)}); drop it") from error

    def rule(self, wanted: StructuredOutputsParams) -> LogitsRule:
        try:
            if wanted.regex is not None:
                grammar = LLMatcher.grammar_from_regex(wanted.regex)
            elif wanted.choice is not None:
                grammar = grammar_from("choice", json.dumps(wanted.choice))
            elif wanted.grammar is not None:
                grammar = grammar_from("grammar", wanted.grammar)
            else:
                schema = (
                    _closed(wanted._schema_table()) if wanted.disable_additional_properties else wanted._schema_table()
                )
                layout: Any = (
                    {"whitespace_pattern": wanted.whitespace_pattern} if wanted.whitespace_pattern else _LAYOUT
                )
                grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=layout)
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
            matcher.compute_bitmask()
            problem = matcher.get_error() if matcher.is_error() else None
        except (ValueError, TypeError) as error:
            problem = str(error)
        if problem:
            raise RequestError(f"the structured output's format cannot be used ({_one_line(problem)}); simplify it")
        return _Grammar(matcher)
