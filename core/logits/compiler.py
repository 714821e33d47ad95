"""Prepares the part of a request's rules that its completions share, and keeps it for requests that ask the same."""

import json
import threading
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from forerun.core.api.params import SamplingParams
from forerun.core.api.structured import StructuredOutputsParams
from forerun.core.errors import RequestError
from forerun.core.logits.phrases import PhraseState
from forerun.core.logits.processors import Processors, Rules
from forerun.core.logits.reasoning import AfterReasoning, ReplyForm, ThinkingBudget
from forerun.core.models.loaded import LoadedModel

if TYPE_CHECKING:
    from forerun.core.logits.grammar import Grammar, Grammars
    from forerun.core.logits.reasoning import FormState

_Value = TypeVar("_Value")
_KEPT = 16  # of each kind of rule


class _Recent:
    """Keeps the last few results, refusals included. Threads that ask for the same one wait for the first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: dict[Hashable, Future[Any]] = {}

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        own: Future[Any] = Future()
        with self._lock:
            future = self._results[key] = self._results.pop(key, own)
            if len(self._results) > _KEPT:
                del self._results[next(iter(self._results))]
        if future is own:
            try:
                own.set_result(make())
            except RequestError as error:
                own.set_result(RequestError(str(error)))  # without the frames, which hold the whole request
            except BaseException as error:
                with self._lock:
                    self._results.pop(key, None)
                own.set_exception(error)
        if isinstance(result := future.result(), RequestError):
            raise RequestError(str(result))
        return result


def _compiled(grammars: "Grammars", form: StructuredOutputsParams, bad_words: tuple[str, ...]) -> "Grammar":
    """Compile a form. If it is that of several tools, a refusal names the one at fault."""
    try:
        return grammars.compile(form, bad_words)
    except RequestError as together:
        if not (isinstance(form, ReplyForm) and form._schemas):
            raise
        for name, schema in form._schemas:
            try:
                grammars.compile(StructuredOutputsParams(grammar=f"start: %json {json.dumps(schema)}"))
            except RequestError as error:
                raise RequestError(f"the tool {name!r} is strict or must be called, and {error}") from None
        raise RequestError(f"with the schemas of the tools that are strict or must be called, {together}") from None


class RuleCompiler:
    """Tokenizes bad words and compiles grammars for one model. Several threads may call it at once.

    It computes with numpy, as torch would give each of those threads a pool of its own, which slows the steps.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._vocabulary, self._forms, self._bad_words, self._allowed = _Recent(), _Recent(), _Recent(), _Recent()

    def compile(self, params: SamplingParams, prompt: list[int], stop_ids: Collection[int]) -> Callable[[], Processors]:
        """Return a function that makes one completion's processors."""
        words, allowed, bias = params.bad_words, params.allowed_token_ids, params.logit_bias
        penalised = params.repetition_penalty != 1
        rules = Rules(
            params,
            prompt,
            ends=sorted({*stop_ids, *self._model.eos_ids}),
            ignored=sorted(self._model.eos_ids.difference(stop_ids)),
            prompt_ids=torch.from_numpy(np.unique(np.array(prompt, np.int64))) if penalised else None,
            bias=(torch.tensor(list(bias)), torch.tensor(list(bias.values()))) if bias else None,
            forbidden=self._allowed.get(allowed, partial(self._all_but, allowed)) if allowed else None,
            banned=self._bad_words.get(words, partial(self._banned, words)) if words else None,
            form=self._form(params, params.structured_outputs) if params.structured_outputs else None,
        )
        return partial(Processors, rules)

    def _all_but(self, allowed: tuple[int, ...]) -> torch.Tensor:
        others = np.ones(self._model.vocab_size, bool)
        others[self._model.checked_ids(allowed, "allowed_token_ids")] = False
        return torch.from_numpy(others)

    def _banned(self, words: tuple[str, ...]) -> PhraseState[int]:
        spellings = self._model.require_tokenizer("`bad_words`").spellings(words)
        self._model.checked_ids(set().union(*spellings), "bad_words")
        return PhraseState(spellings)

    def _grammars(self, markers: frozenset[int]) -> "Grammars":
        from forerun.core.logits.grammar import Grammars  # few engines need it

        model = self._model
        return Grammars(model.require_tokenizer("structured output"), model.vocab_size, model.eos_ids, markers)

    def _form(self, params: SamplingParams, form: StructuredOutputsParams) -> Callable[[], "FormState"]:
        from forerun.core.logits.grammar import GrammarState

        markers = form._markers if isinstance(form, ReplyForm) else frozenset()
        grammars = self._vocabulary.get(markers, partial(self._grammars, markers))
        words = params.bad_words
        grammar = self._forms.get((repr(vars(form)), markers, words), partial(_compiled, grammars, form, words))
        ends = self._model.eos_ids | grammars.special.intersection(params.stop_token_ids)
        # A rule that bans a long token must leave its shorter spellings open.
        bans = (
            words
            or params.allowed_token_ids
            or any(not isinstance(rule, ThinkingBudget) for rule in params.logits_processors)
            or min(params.logit_bias.values(), default=0) < 0
        )
        is_familiar = isinstance(form, ReplyForm) and form._is_familiar
        answer = partial(GrammarState, grammar, ends, None if bans or is_familiar else grammars.speller)
        if not isinstance(form, ReplyForm) or (reasoning := form._reasoning) is None:
            return answer
        return lambda: AfterReasoning(form, reasoning, answer(), self._model.vocab_size)
