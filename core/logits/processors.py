"""The rules that change a completion's logits before temperature, in vLLM's order.

Each row is processed with exactly the committed tokens plus the drafted ones that lead to it. Only `commit` changes
lasting state, so a rejected draft leaves no trace.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.params import SamplingParams
from forerun.core.api.rule import LogitsRule
from forerun.core.attention.tree import Tree
from forerun.core.errors import RequestError, describe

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


class Processors:
    """One completion's logit bias, penalties, banned tokens and custom processors."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: list[int],
        stop_ids: Collection[int],
        banned: Sequence[list[int]],
        last: Sequence[LogitsRule],
    ) -> None:
        """The `last` rules run after the user's processors, so that those cannot undo them."""
        self._params, self._prompt = params, prompt
        self._stop_ids, self._banned = list(stop_ids), banned
        self._output: list[int] = []
        self._penalised = bool(params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty)
        self._counts = Counter(dict.fromkeys(prompt if self._penalised else (), 0))  # uses in the output
        self._custom = [_start(processor) for processor in (*params.logits_processors, *last)]

    @property
    def active(self) -> bool:
        early = len(self._output) < self._params.min_tokens
        listed = self._params.logit_bias or self._params.allowed_token_ids
        return bool(early or listed or self._penalised or self._banned or self._custom)

    def commit(self, token: int) -> None:
        self._output.append(token)
        self._counts[token] += 1
        for processor in self._custom:
            if isinstance(processor, LogitsRule):
                processor.advance(token)

    def apply(self, logits: Tensor, draft: Tree) -> dict[int, str]:
        """Process [1 + nodes, V] in place. Returns the rows at which a user's processor failed.

        Such a row fails the request only if it is reached: plain decoding would never have shown it to the processor.
        """
        paths = [draft.tokens_to(row) for row in range(len(logits))]
        if allowed := list(self._params.allowed_token_ids or ()):
            kept = logits[:, allowed]
            logits.fill_(-torch.inf)[:, allowed] = kept
        if bias := self._params.logit_bias:
            logits[:, list(bias)] += logits.new_tensor(list(bias.values()))
        if self._penalised:
            self._penalise(logits, paths)
        for row, path in enumerate(paths):
            if excluded := self._excluded(path):
                logits[row, excluded] = -torch.inf
        failures: dict[int, str] = {}
        for processor in self._custom:
            self._apply_one(processor, logits, draft, failures)
        return failures

    def _penalise(self, logits: Tensor, paths: list[list[int]]) -> None:
        params = self._params
        ids = list(dict.fromkeys([*self._counts, *(path[-1] for path in paths[1:])]))
        fresh = len(ids) - len(self._counts)
        counts = logits.new_tensor([*self._counts.values(), *[0] * fresh]).repeat(len(paths), 1)
        index = torch.tensor(ids, dtype=torch.int64, device=logits.device)
        for row, path in enumerate(paths[1:], 1):
            counts[row] += (index[:, None] == index.new_tensor(path)).sum(1)
        used = counts > 0
        used[:, : len(self._counts)] = True
        chosen = logits[:, index]
        repeated = torch.where(chosen > 0, chosen / params.repetition_penalty, chosen * params.repetition_penalty)
        chosen = torch.where(used, repeated, chosen)
        logits[:, index] = chosen - counts * params.frequency_penalty - (counts > 0) * params.presence_penalty

    def _excluded(self, path: list[int]) -> list[int]:
        excluded = self._stop_ids.copy() if len(self._output) + len(path) < self._params.min_tokens else []
        for *lead, last in self._banned:
            if not lead or (self._output[-len(lead) :] + path)[-len(lead) :] == lead:
                excluded.append(last)
        return excluded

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
                    _replace(logits[row], rule(self._prompt, self._output + draft.tokens_to(row), logits[row]))
            except Exception as error:
                failures[row] = processor_failure(error)


def processor_failure(error: Exception) -> str:
    return f"a logits processor failed ({describe(error)})"
