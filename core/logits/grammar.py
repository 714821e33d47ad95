"""Structured output: llguidance says which tokens may come next, for each node of a draft as for committed text."""

import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from forerun.core.api.structured import StructuredOutputsParams
from forerun.core.attention.tree import Tree
from forerun.core.errors import RequestError
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.logits.lark import to_lark
from forerun.core.logits.spelling import Speller
from forerun.core.logits.subschemas import Table
from forerun.core.logits.unique import JsonPlace, Mask, RepeatFinder

_LIMITS = LLParserLimits(
    max_items_in_row=10_000,  # four for each optional key of an object
    step_max_items=250_000,  # for a grammar of single characters
    step_lexer_fuel=1_000_000,  # for repeats within repeats
    verbose_errors=False,
)
_REPLAYED = 64  # tokens that a fresh matcher reads at a time; each mask renews its allowance of work
# Those limits miss the cubic work of an ambiguous grammar, so masks are also timed, in seconds of CPU.
_SLOW_MASK = 0.05  # over ten times what llama.cpp's JSON grammar takes with 50,000 tokens
_MOST_OVERRUN = 0.5
_SPELLINGS = 16  # the most tokens that a proposer is offered for dictated text
_SPECIAL = b"\xff"  # how llguidance begins a special token's bytes
_TOO_COMPLEX = "it takes too much work to enforce"
# What llguidance says, and what that means for the author of the form. The first match counts.
_PROBLEMS = {
    r"unknown name: (.{0,60})": r"the rule \1 is not defined",
    r"^(\d+)\(\d+\): lexer error": r"line \1 has a character that is out of place",
    r"look-around|backreferences|(?i:word.?boundar|lookaround)": "a regex cannot look around, or refer back to a group",
    r"oneOf": "the branches of a 'oneOf' may overlap, so write 'anyOf', or give each a tag of its own",
    r"min/maxProperties": "'minProperties' and 'maxProperties' cannot be enforced beside optional keys",
    r"[Uu]nimplemented keys: \[(.*?)\]": r"the keywords \1 cannot be enforced",
    r"Unsatisfiable|Regex is empty|NoExtension": "no text can match it",
    r"circular references": "a recursive $ref cannot have other keywords beside it",
    r"(?s)regex parse error.*\nerror: ([^\n]*)": r"a regex is not valid: \1",
    r"Failed to generate regex for|multipleOf": "a number's limits have too many digits",
    r"panic|fuel|[Tt]oo (many|big|large|complex|deep)|limit|max is|Unable to determine": _TOO_COMPLEX,
    r"Pointer '(.{0,60})' does not|Resource '(.{0,60})' is not": r"a $ref leads to '\1\2', which is not in the schema",
    r"failed to compile JSON schema: ([^\n]{0,120})": r"the schema is not valid: \1",
    r"^(?:at )?(\d+)\(\d+\): ([^\n]{0,120})": r"line \1: \2",
    r"^[^\n]{0,120}": r"\g<0>",
}


def _problem(matcher: LLMatcher) -> str:
    error = re.split(r"\n +\d+ \| ", matcher.get_error())[0]  # what follows quotes the grammar
    return next(found.expand(words) for said, words in _PROBLEMS.items() if (found := re.search(said, error)))


@dataclass
class _Vocabulary:
    """The tokens' bytes, as llguidance asks for them."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize nothing: llguidance would do so only to force a spelling, which is the `Speller`'s job here."""
        return []


class Grammars:
    """Compiles forms of output for one model's tokens. Making an instance reads the whole vocabulary."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, ends: Collection[int], markers: Collection[int] = ()
    ) -> None:
        """`markers` count as special tokens, which no text matches."""
        if not ends:
            raise RequestError("structured output ends with the end-of-sequence token, which this model lacks; drop it")
        self.special = frozenset(token for token in (*tokenizer.special, *ends, *markers) if token < vocab_size)
        tokens = [tokenizer.bytes_of(token) for token in range(vocab_size)]
        self.texts = [b"" if token in self.special else one for token, one in enumerate(tokens)]
        self.speller = Speller(self.texts)
        self._added = {tokenizer.piece(token) for token in tokenizer.added - self.special}
        vocabulary: Any = TokenizerWrapper(_Vocabulary(tokens, sorted(self.special), min(ends)))
        self._tokenizer = LLTokenizer(vocabulary, eos_token=sorted(ends))

    @cached_property
    def repeats(self) -> RepeatFinder:
        return RepeatFinder(self.texts)

    def compile(self, form: StructuredOutputsParams, bad_words: Sequence[str] = ()) -> "Grammar":
        try:
            lark, schema = to_lark(form, self._added, bad_words)
            matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()
            if matcher.is_error():
                raise ValueError(_problem(matcher))
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(
                f"the structured output's form cannot be used ({error}); correct or simplify it"
            ) from None
        return Grammar(matcher, self.texts, (schema, self.repeats) if schema else None)


@dataclass
class Grammar:
    """A compiled form, which any number of completions share."""

    start: LLMatcher  # it is only ever copied
    texts: Sequence[bytes]  # each token's, which are empty for a special one
    unique: tuple[Table, RepeatFinder] | None  # if the schema has unique items
    overrun: float = 0.0  # the time that slow masks have taken, less what quick ones have since made up

    def charge(self, seconds: float) -> None:
        """Record a mask's time. Slow masks fail once they have held up other requests for too long."""
        self.overrun = min(max(self.overrun + seconds - _SLOW_MASK, 0.0), 2 * _MOST_OVERRUN)
        if seconds > _SLOW_MASK and self.overrun > _MOST_OVERRUN:
            raise ValueError(_TOO_COMPLEX)


class GrammarState:
    """One completion's place in its form. It walks each draft and rolls back, as a copy would grow with the text."""

    def __init__(self, grammar: Grammar, ends: Collection[int], speller: Speller | None = None) -> None:
        """Any of `ends` may come wherever the form is whole. Without a `speller`, any spelling of a text will do."""
        self._grammar, self.ends, self._speller = grammar, sorted(ends), speller
        self._matcher: LLMatcher | None = None
        self._committed: list[int] = []
        self._ahead: list[int] = []  # the further tokens that the matcher has read
        self._known: dict[tuple[int, ...], Mask | str] = {}  # by path: masks that were found for a proposer
        self._place = grammar.unique and JsonPlace(grammar.unique[0])

    def _matcher_after(self, path: list[int]) -> LLMatcher:
        if self._matcher is None or self._matcher.is_error():
            self._matcher, self._ahead = self._grammar.start.deep_copy(), []
            for start in range(0, len(self._committed), _REPLAYED):
                self._matcher.compute_bitmask()
                self._matcher.consume_tokens(self._committed[start : start + _REPLAYED])
        shared = min(len(path), len(self._ahead))
        while path[:shared] != self._ahead[:shared]:
            shared -= 1
        self._matcher.rollback(len(self._ahead) - shared)
        if path[shared:]:
            self._matcher.consume_tokens(path[shared:])
        self._ahead = path
        return self._matcher

    def _grammar_mask(self, path: list[int]) -> Mask:
        for _ in range(2):  # a fresh matcher has the last word, so that earlier drafts cannot cause a failure
            matcher, began = self._matcher_after(path), time.thread_time()
            mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(self._grammar.texts)] != 0
            self._grammar.charge(time.thread_time() - began)
            if not matcher.is_error():
                mask[self.ends] |= matcher.is_accepting()
                return mask
        raise ValueError(_problem(matcher))

    def _mask(self, path: list[int]) -> Mask:
        def mask_after(more: list[int]) -> Mask:
            return self._grammar_mask(path + more)

        mask = mask_after([])
        if self._speller:
            self._speller.narrow(mask, mask_after)
        if self._grammar.unique:
            place = self._place and self._place.after(b"".join(self._grammar.texts[token] for token in path))
            if place:
                self._grammar.unique[1].refuse(place, mask, mask_after)
            if not (place and mask.any()):
                raise ValueError("an array needs more distinct items than there are")
        return mask

    def _mask_or_problem(self, path: list[int]) -> Mask | str:
        if (known := self._known.get(tuple(path))) is not None:
            return known
        try:
            return self._mask(path)
        except (ValueError, LookupError, RecursionError) as error:  # a layout can make JSON unreadable
            return f"the structured output cannot go on ({error}); simplify its form"

    def _allowed_length(self, path: list[int]) -> int:
        """Count the leading tokens that the form could go on from. It is far quicker than their masks, and laxer."""
        for depth, token in enumerate(path):
            known = self._known.get(tuple(path[:depth])) if self._known else None
            if token in self.ends or isinstance(known, str) or (known is not None and not known[token]):
                path = path[:depth]
                break
        shared = self._ahead if path[: len(self._ahead)] == self._ahead else []
        rest = path[len(shared) :]
        return len(shared) + (self._matcher_after(shared).validate_tokens(rest) if rest else 0)

    def prune(self, draft: Tree) -> Tree:
        """Drop the nodes that are forbidden, and the ends, after which there is nothing to verify."""
        kept: set[int] = set()
        for leaf in set(range(len(draft))).difference(draft.parents):
            kept.update(draft.paths[leaf + 1][: self._allowed_length(draft.tokens_to(leaf + 1))])
        return draft if len(kept) == len(draft) else draft.keep(sorted(kept))

    def forced(self, drafted: Sequence[int]) -> tuple[int, ...]:
        """As `Proposal.forced`."""
        path, texts = list(drafted), self._grammar.texts
        if not all(0 <= token < len(texts) for token in path) or self._allowed_length(path) < len(path):
            return ()
        if not (dictated := self._matcher_after(path).compute_ff_bytes()):
            return ()
        mask = self._known[tuple(path)] = self._mask_or_problem(path)
        allowed = [] if isinstance(mask, str) else np.flatnonzero(mask).tolist()
        fitting = [token for token in allowed if dictated.startswith(texts[token] or _SPECIAL)]
        # Of two with the same bytes, the first is SentencePiece's fallback, which a model hardly ever writes.
        best = max(reversed(fitting), key=lambda token: len(texts[token]), default=None)
        if best is None or best in self.ends:
            return ()
        return (best, *(token for token in allowed[:_SPELLINGS] if token != best))[:_SPELLINGS]

    def masks(self, draft: Tree) -> list[Mask | str]:
        """Return for each row the tokens that may come next, or why the form cannot go on there."""
        masks: list[Mask | str] = ["the structured output cannot go on from a token that it does not allow"]
        masks *= 1 + len(draft)
        for row in sorted(range(len(masks)), key=draft.paths.__getitem__):  # depth first
            path = draft.tokens_to(row)
            before = masks[draft.parents[row - 1] + 1] if row else None
            if before is None or (not isinstance(before, str) and before[path[-1]] and path[-1] not in self.ends):
                masks[row] = self._mask_or_problem(path)
        return masks

    def advance(self, token: int) -> None:
        if self._ahead[:1] != [token]:
            self._matcher_after([token])
        self._ahead = self._ahead[1:]
        self._committed.append(token)
        self._known = {path[1:]: mask for path, mask in self._known.items() if path[:1] == (token,)}
        self._place = self._place and self._place.after(self._grammar.texts[token])

    def is_finished_by(self, token: int) -> bool:
        """Whether the form is whole after this token, and can take no more."""
        matcher = self._matcher_after([token])
        return matcher.is_stopped() and not matcher.is_error()
