"""Checks a prompt and its parameters, and makes a request of them. Nothing reaches the scheduler unchecked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from forerun.core.api.params import SamplingParams
from forerun.core.api.randomness import completion_seed
from forerun.core.errors import ContextLengthError, RequestError, unknown
from forerun.core.logits.compiler import RuleCompiler
from forerun.core.models.loaded import LoadedModel
from forerun.core.scheduler.request import Completion, Request
from forerun.core.scheduler.text import OutputText
from forerun.kernels.interface import Kernels

Prompt: TypeAlias = str | Mapping[str, Any]
_FORMS = ("prompt", "prompt_token_ids", "prompt_embeds")
_SALT = "cache_salt"


@dataclass(frozen=True)
class InputProcessor:
    """Validates and tokenizes a prompt, and turns it into a `Request`."""

    model: LoadedModel
    rules: RuleCompiler
    kernels: Kernels
    max_model_len: int
    kv_cache_tokens: int
    max_logprobs: int
    lossless: bool

    def make_request(self, request_id: str, prompt: Prompt, params: SamplingParams) -> Request:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected forerun.SamplingParams, not {type(params).__name__}")
        params = params._checked_copy(self.model.vocab_size)  # the caller's own may have changed, and may yet
        text, ids, embeds = self._read_prompt(prompt)
        tokens = ids if embeds is None else [0] * len(embeds)
        if not tokens:
            raise RequestError("the prompt is empty; give at least one token")
        self._check_params(params, embeds is not None)
        request = Request(
            id=request_id,
            params=params,
            prompt=text,
            prompt_ids=ids or None,
            prompt_embeds=embeds,
            max_tokens=self._max_tokens(len(tokens), params),
            stop_ids=frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self.model.eos_ids),
            lossless=self.lossless or not params.speculation,
            prompt_logprobs=None if params.prompt_logprobs is None else [None],
            cache_salt=prompt.get(_SALT) if isinstance(prompt, Mapping) else None,
        )
        processors = self.rules.compile(params, ids, request.stop_ids)
        for choice in range(params.n):
            seed = completion_seed(params.seed, choice)
            output = OutputText(self.model.tokenizer, ids, params)
            request.completions.append(Completion(request, choice, seed, tokens.copy(), output, processors()))
        return request

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, list[int], Tensor | None]:
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if isinstance(fields, Mapping):
            for key in fields.keys() - {*_FORMS, _SALT}:
                raise RequestError(unknown("prompt key", str(key), [*_FORMS, _SALT]))
            if not isinstance(fields.get(_SALT), str | None):
                raise RequestError(f"{_SALT} must be a string, not {fields[_SALT]!r:.60}")
            text, ids, embeds = (fields.get(form) for form in _FORMS)
            if embeds is not None and text is None and ids is None:
                return None, [], self._check_embeds(embeds)
            if embeds is None and ids is not None and isinstance(text, str | None):
                return text, self.model.checked_ids(ids, "prompt_token_ids"), None
            if embeds is None and isinstance(text, str):
                tokenizer = self.model.require_tokenizer("a text prompt") if text else None
                encoded = tokenizer.encode(text, True, self.max_model_len) if tokenizer else []
                return text, self.model.checked_ids(encoded, "the tokenized prompt"), None
        raise RequestError(
            f"a prompt is a string, {{'prompt_token_ids': [...]}} or {{'prompt_embeds': tensor}}, not {prompt!r:.60}"
        )

    def _check_embeds(self, embeds: Any) -> Tensor:
        width = self.model.hidden_size
        if not self.model.causal_lm.takes_embeddings:
            raise RequestError(f"{self.model.name!r} reads token ids beyond its embedding table; pass prompt_token_ids")
        if not isinstance(embeds, Tensor) or not embeds.is_floating_point():
            found = embeds.dtype if isinstance(embeds, Tensor) else type(embeds).__name__
            raise RequestError(f"prompt_embeds must be a torch tensor of floats, not {found}")
        rows = embeds[0] if embeds.ndim == 3 and len(embeds) == 1 else embeds
        if rows.ndim != 2 or rows.shape[1] != width:
            raise RequestError(
                f"prompt_embeds has shape {list(embeds.shape)}; it must be [tokens, {width}], the model's width"
            )
        self._max_tokens(len(rows), SamplingParams(max_tokens=1))  # before a sparse tensor is made dense
        rows = rows.detach().to_dense().to(self.kernels.device, self.kernels.dtype, copy=True)
        if not (finite := torch.isfinite(rows).all(1)).all():
            row = int(finite.int().argmin())
            raise RequestError(f"prompt_embeds has NaN or infinity in row {row}; pass finite values")
        return rows

    def _check_params(self, params: SamplingParams, embedded: bool) -> None:
        self.model.checked_ids(params.logit_bias, "logit_bias")
        self.model.checked_ids(params.stop_token_ids, "stop_token_ids")
        if params.stop:
            self.model.require_tokenizer("`stop`")
        for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if count is not None and count > self.max_logprobs:
                raise RequestError(
                    f"{name}={count} exceeds max_logprobs ({self.max_logprobs}); lower it, or raise that setting"
                )
        if embedded and params.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs needs token ids, which prompt_embeds lacks; drop one of the two")

    def _max_tokens(self, prompt_length: int, params: SamplingParams) -> int:
        end = min(self.max_model_len, self.kv_cache_tokens)
        wanted = params.max_tokens or max(end - prompt_length, params.min_tokens, 1)
        for what, setting in (("the context", "max_model_len"), ("the KV cache", "kv_cache_tokens")):
            if prompt_length + wanted > (limit := getattr(self, setting)):
                room = limit - prompt_length
                way_out = f"set max_tokens to at most {room}" if room > 0 else "shorten the prompt"
                raise ContextLengthError(
                    f"a prompt of {prompt_length} tokens plus {wanted} to generate is too long for {what} "
                    f"({setting} is {limit}); {way_out}"
                )
        return wanted
