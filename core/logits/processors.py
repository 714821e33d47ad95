"""The rules that change a completion's logits before temperature, in vLLM's order.

Each row is processed with exactly the committed tokens plus the drafted ones that lead to it. Only `commit` changes
lasting state, so a rejected draft leaves no trace.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from forerun.core.api.params import SamplingParams
from forerun.core.api.rule import LogitsRule
from forerun.core.attention.tree import Tree
from forerun.core.errors import RequestError, describe
from forerun.core.logits.penalties import Penalties
from forerun.core.logits.phrases import PhraseState

if TYPE_CHECKING:
    from forerun.core.logits.reasoning import FormState

_Function = Callable[[list[int], list[int], Tensor], Tensor]  # (prompt, output, logits)


def _as_function(processor: Any) -> _Function:
    try:
        parameters = inspect.signature(processor).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    positional = [one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    names = [one.name for one in positional if one.default is one.empty]
    if names == ["input_ids", "scores"]:  # a transformers LogitsProcessor
        return lambda prompt, output, x: processor(torch.tensor([prompt + output], device=x.device).long(), x[None])[0]
    if len(names) == 2 and not isinstance(processor, type):
        return lambda _, output, logits: processor(output, logits)
    if len(names) == 3 and not isinstance(processor, type):
        return lambda prompt, output, logits: processor(prompt.copy(), output, logits)
    raise RequestError(
        f"logits_processors holds {processor!r:.60}; each must be an instance of forerun.LogitsRule, or a function of "
        "(output_ids, logits) or (prompt_ids, output_ids, logits)"
    )


def _start(rule: Any) -> LogitsRule | _Function:
    """Make one completion's own copy of a rule, or give a function the common signature."""
    if not isinstance(rule, LogitsRule):
        return _as_function(rule)
    try:
        return rule.fork()
    except Exception as error:
        raise RequestError(f"the logits rule {type(rule).__name__} cannot be forked ({describe(error)})") from error


def _replace(row: Tensor, result: Any) -> None:
    if not isinstance(result, Tensor) or result.shape != row.shape:
        raise TypeError(f"it must return a tensor of shape {list(row.shape)}")
    row.copy_(result.clone())


@dataclass(frozen=True)
class Rules:
    """What the processors of a request's completions share. A rule that it does not use is None."""

    params: SamplingParams
    prompt: list[int]
    ends: list[int]  # the tokens that wait for min_tokens
    ignored: list[int]  # the end-of-sequence tokens, under ignore_eos
    prompt_ids: Tensor | None  # its distinct tokens
    bias: tuple[Tensor, Tensor] | None  # ids and amounts
    forbidden: Tensor | None  # [V] bool
    banned: PhraseState[int] | None
    form: Callable[[], "FormState"] | None


class Processors:
    """One completion's logit bias, penalties, banned tokens, custom processors and form."""

    def __init__(self, rules: Rules) -> None:
        self._rules, params = rules, rules.params
        self._output: list[int] = []
        penalised = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        self._penalties = Penalties(params, rules.prompt_ids) if penalised else None
        self._banned = rules.banned
        self._custom = [_start(processor) for processor in params.logits_processors]
        self._form = rules.form() if rules.form else None
        self._lasting = any(
            (rules.bias, rules.forbidden is not None, penalised, rules.banned, self._custom, self._form)
        )

    @property
    def active(self) -> bool:
        return self._lasting or len(self._output) < self._rules.params.min_tokens

    def forced(self, path: Sequence[int]) -> tuple[int, ...]:
        """As `Proposal.forced`."""
        return self._form.forced(path) if self._form else ()

    def prune(self, draft: Tree) -> Tree:
        """Drop the nodes that the form forbids."""
        return self._form.prune(draft) if self._form and draft else draft

    def ends_form(self, token: int) -> bool:
        """Whether the token is a form's end, which counts whatever min_tokens and ignore_eos say."""
        return self._form is not None and token in self._form.ends

    def finishes_form(self, token: int) -> bool:
        """Whether only an end could follow the token."""
        return self._form is not None and self._form.is_finished_by(token)

    def commit(self, token: int) -> None:
        self._output.append(token)
        self._banned = self._banned and self._banned.after(token)
        if self._penalties:
            self._penalties.commit(token)
        if self._form:
            self._form.advance(token)
        for processor in self._custom:
            if isinstance(processor, LogitsRule):
                processor.advance(token)

    def apply(self, logits: Tensor, draft: Tree) -> dict[int, str]:
        """Process [1 + nodes, V] in place. Returns the rows at which a user's processor or the form failed.

        Such a row fails the request only if it is reached: plain decoding would never have shown it to the processor.
        """
        rules, device = self._rules, logits.device
        if rules.forbidden is not None:
            logits.masked_fill_(rules.forbidden.to(device), -torch.inf)
        if rules.bias:
            logits.index_add_(1, rules.bias[0].to(device), rules.bias[1].to(logits).expand(len(logits), -1))
        if self._penalties:
            self._penalties.apply(logits, draft)
        self._exclude(logits, draft)
        failures: dict[int, str] = {}
        for processor in self._custom:
            self._apply_one(processor, logits, draft, failures)
        if self._form:
            self._keep_to_form(self._form, logits, draft, failures)
        return failures

    def _waiting(self, row: int, draft: Tree) -> list[int]:
        """The tokens that would stop the completion too early at this row."""
        rules = self._rules
        early = len(self._output) + len(draft.paths[row]) < rules.params.min_tokens
        return rules.ends if early else rules.ignored if self._form else []

    def _exclude(self, logits: Tensor, draft: Tree) -> None:
        states = [self._banned]
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            states.append((state := states[parent + 1]) and state.after(token))
        for row, state in enumerate(states):
            waiting = () if self._form else self._waiting(row, draft)
            if excluded := [*waiting, *(state.completing if state else ())]:
                logits[row].index_fill_(0, torch.from_numpy(np.array(excluded)).to(logits.device), -torch.inf)

    def _keep_to_form(self, form: "FormState", logits: Tensor, draft: Tree, failures: dict[int, str]) -> None:
        """Mask what the form does not allow. If that leaves nothing, a whole form ends and min_tokens gives way."""
        for row, mask in enumerate(form.masks(draft)):
            if isinstance(mask, str):
                failures.setdefault(row, mask)
                continue
            allowed = logits[row].masked_fill_(torch.from_numpy(~mask).to(logits.device), -torch.inf)
            waiting, ends = self._waiting(row, draft), [end for end in form.ends if mask[end]]
            if not (waiting or ends):
                continue
            timely = allowed.clone()
            timely[waiting] = -torch.inf
            if ends:
                own = allowed[ends]
                allowed.fill_(-torch.inf)[ends] = torch.where(own.amax() == -torch.inf, 0.0, own)  # if all are banned
            allowed.copy_(torch.where(timely.amax() == -torch.inf, allowed, timely))

    def _apply_one(self, rule: LogitsRule | _Function, logits: Tensor, draft: Tree, failures: dict[int, str]) -> None:
        forks: dict[int, LogitsRule] = {}
        for row, parent in enumerate((None, *(node + 1 for node in draft.parents))):
            if row in failures or parent in failures:
                failures.setdefault(row, failures.get(parent or 0, ""))
                continue
            try:
                if isinstance(rule, LogitsRule):
                    forks[row] = (rule if parent is None else forks[parent]).fork()
                    if row:
                        forks[row].advance(draft.tokens[row - 1])
                    _replace(logits[row], forks[row].fork().apply(logits[row]))
                else:
                    _replace(logits[row], rule(self._rules.prompt, self._output + draft.tokens_to(row), logits[row]))
            except Exception as error:
                failures[row] = processor_failure(error)


def processor_failure(error: Exception) -> str:
    return f"a logits processor failed ({describe(error)})"
