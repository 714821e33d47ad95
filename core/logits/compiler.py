"""Prepares the part of a request's rules that its completions share."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from forerun.core.api.params import SamplingParams
from forerun.core.logits.processors import Processors
from forerun.core.models.loaded import LoadedModel

if TYPE_CHECKING:
    from forerun.core.logits.grammar import Grammars


class RuleCompiler:
    """Tokenizes bad words and compiles grammars for one model."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    @cached_property
    def _grammars(self) -> "Grammars":
        from forerun.core.logits.grammar import Grammars  # few engines need it

        model = self._model
        return Grammars(model.require_tokenizer("structured output"), model.vocab_size, model.eos_ids)

    def compile(self, params: SamplingParams, prompt: list[int], stop_ids: Collection[int]) -> Callable[[], Processors]:
        """Return a function that makes one completion's processors."""
        banned = self._banned(params.bad_words)
        self._model.checked_ids(params.allowed_token_ids or (), "allowed_token_ids")
        grammar = [self._grammars.rule(params.structured_outputs)] if params.structured_outputs else []
        return partial(Processors, params, prompt, {*stop_ids, *self._model.eos_ids}, banned, grammar)

    def _banned(self, words: Iterable[str]) -> list[list[int]]:
        model = self._model
        spellings = {ids for word in words for ids in model.require_tokenizer("`bad_words`").spellings(word)}
        return [model.checked_ids(ids, "bad_words") for ids in spellings]
