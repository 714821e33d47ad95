"""Checks a prompt and its parameters, and makes a request of them. Nothing reaches the scheduler unchecked."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from forerun.core.api.params import SamplingParams
from forerun.core.api.randomness import completion_seed
from forerun.core.errors import ContextLengthError, RequestError, unknown
from forerun.core.loader.tokenizer import ONLY_TEXT
from forerun.core.logits.compiler import RuleCompiler
from forerun.core.models.loaded import LoadedModel
from forerun.core.scheduler.request import Completion, Progress, Request
from forerun.core.scheduler.text import OutputText
from forerun.kernels.interface import Kernels

Prompt: TypeAlias = str | Mapping[str, Any]
_FORMS = ("prompt", "prompt_token_ids", "prompt_embeds")
_MEDIA = "multi_modal_data"
_ALL = slice(None)
OnDevice: TypeAlias = Callable[[Callable[[], Tensor]], Tensor]  # makes a call at a time when it may use the device
_OPTIONS: dict[str, tuple[Callable[[Any], bool], str]] = {  # for each, its test and what passes it
    "cache_salt": (lambda value: isinstance(value, str), "a string"),
    "add_special_tokens": (lambda value: isinstance(value, bool), "true or false"),
    "truncate_prompt_tokens": (
        lambda value: type(value) is int and (value == -1 or value > 0),
        "a positive number of tokens, or -1 for as many as fit",
    ),
    "truncation_side": (lambda value: value in ("left", "right"), "left or right"),
}


def _checked_fields(prompt: Prompt) -> Mapping[str, Any]:
    fields = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
    if isinstance(media := fields.get(_MEDIA), Mapping) and not media:  # as vLLM's callers pass it for text
        media = None
    if media is not None:
        raise RequestError(f"{ONLY_TEXT}; drop {_MEDIA!r}")
    for key in fields.keys() - {*_FORMS, *_OPTIONS, _MEDIA}:
        raise RequestError(unknown("prompt key", str(key), [*_FORMS, *_OPTIONS]))
    for key, (passes, expected) in _OPTIONS.items():
        if (value := fields.get(key)) is not None and not passes(value):
            raise RequestError(f"{key} must be {expected}, not {value!r:.60}")
    return fields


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
    prepare: Callable[[Request], None]  # shows a request to the proposers

    def make_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        seed: int | None = None,
        on_device: OnDevice = operator.call,
    ) -> Request:
        """`seed` serves if the parameters have none. Given `on_device`, any thread may call this during a step."""
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected forerun.SamplingParams, not {type(params).__name__}")
        params = params._checked_copy(self.model.vocab_size)  # the caller's own may have changed, and may yet
        params.seed = seed if params.seed is None else params.seed
        fields = _checked_fields(prompt)
        text, ids, embeds = self._read_prompt(fields, self._kept(fields, params), on_device)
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
            progress=[Progress()] * params.n,
            cache_salt=fields.get("cache_salt"),
        )
        processors = self.rules.compile(params, ids, request.stop_ids)
        self.prepare(request)
        for choice in range(params.n):
            output = OutputText(self.model.tokenizer, ids, params)
            own_seed = completion_seed(params.seed, choice)
            request.completions.append(Completion(request, choice, own_seed, tokens, output, processors()))
        return request

    def _kept(self, fields: Mapping[str, Any], params: SamplingParams) -> slice:
        """Return which of the prompt's tokens to keep."""
        if (truncate := fields.get("truncate_prompt_tokens")) is None:
            return _ALL
        room = min(self.max_model_len, self.kv_cache_tokens) - (params.max_tokens or max(params.min_tokens, 1))
        count = max(room, 1) if truncate == -1 else truncate
        return slice(count) if fields.get("truncation_side") == "right" else slice(-count, None)

    def _read_prompt(
        self, fields: Mapping[str, Any], kept: slice, on_device: OnDevice
    ) -> tuple[str | None, list[int], Tensor | None]:
        text, ids, embeds = (fields.get(form) for form in _FORMS)
        if embeds is not None and text is None and ids is None:
            return None, [], on_device(lambda: self._check_embeds(embeds, kept))
        if embeds is None and ids is not None and isinstance(text, str | None):
            return text, self.model.checked_ids(ids, "prompt_token_ids")[kept], None
        if embeds is None and isinstance(text, str):
            tokenizer = self.model.require_tokenizer("a text prompt") if text else None
            special, context = fields.get("add_special_tokens") is not False, self.max_model_len if kept is _ALL else 0
            encoded = tokenizer.encode(text, special, context) if tokenizer else []
            cut = encoded[kept]
            if tokenizer and special and kept.start and len(cut) > 1 and tokenizer.encode("", True)[:1] == encoded[:1]:
                cut[0] = encoded[0]  # a model that expects BOS needs it however much is cut
            return text, self.model.checked_ids(cut, "the tokenized prompt"), None
        given = text if fields.keys() == {"prompt"} else fields
        raise RequestError(
            f"a prompt is a string, {{'prompt_token_ids': [...]}} or {{'prompt_embeds': tensor}}, not {given!r:.60}"
        )

    def _check_embeds(self, embeds: Any, kept: slice) -> Tensor:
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
        places = range(len(rows))[kept]
        self._max_tokens(len(places), SamplingParams(max_tokens=1))  # before a sparse tensor is made dense
        if len(places) < len(rows):
            rows = rows.index_select(0, torch.arange(places.start, places.stop, device=rows.device))
        rows = rows.detach().to_dense().to(self.kernels.device, self.kernels.dtype, copy=True)
        if not (finite := torch.isfinite(rows).all(1)).all():
            row = int(finite.int().argmin())
            raise RequestError(f"prompt_embeds has NaN or infinity in row {row}; pass finite values")
        return rows

    def _check_params(self, params: SamplingParams, embedded: bool) -> None:
        self.model.checked_ids(params.logit_bias, "logit_bias")
        self.model.checked_ids(params.stop_token_ids, "stop_token_ids")
        if isinstance(params.prediction, tuple):
            self.model.checked_ids(params.prediction, "prediction")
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
                culprit = "min_tokens" if params.max_tokens is None else "max_tokens"
                way_out = f"set {culprit} to at most {room}" if room > 0 else "shorten the prompt"
                raise ContextLengthError(
                    f"a prompt of {prompt_length} tokens plus {wanted} to generate is too long for {what} "
                    f"({setting} is {limit}); {way_out}"
                )
        return wanted
