"""`model.generate(..., custom_generate=forerun.custom_generate)`."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMixin

from forerun.core.api.params import RequestOutputKind, SamplingParams
from forerun.core.engine.engine import Engine
from forerun.core.errors import ConfigError, ContextLengthError, RequestError
from forerun.core.loader.checkpoint import Checkpoint

_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_CACHES = ("cache", "past_key_values")  # its name depends on the version
_HANDLED = {"attention_mask", "position_ids", *_CACHES}
# A wrapper's processor gives these even for text, which is 0. In other models, such as GPT-2, a 0 has an embedding.
_MEDIA_MARKS = ("token_type_ids", "mm_token_type_ids")
# These change no token. `generate` itself uses the tokenizer, for `stop_strings` and `token_healing`.
_HARMLESS = {"use_cache", "logits_to_keep", "cache_position", "labels", "synced_gpus", *_OUTPUTS}
_HARMLESS |= {"tokenizer", "assistant_tokenizer"}
# The other ways to decode, and the arguments that choose them. Assisted generation gives what plain decoding does.
_MODES = {
    "beam_search": "num_beams",
    "beam_sample": "num_beams",
    "group_beam_search": "num_beam_groups",
    "constrained_beam_search": "constraints or force_words_ids",
    "contrastive_search": "penalty_alpha",
    "dola_generation": "dola_layers",
}
# Of transformers' own processors, those that keep state between calls, and those that are made for a whole batch.
_STATEFUL = {
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "ClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "SynthIDTextWatermarkLogitsProcessor": "watermarking_config",
}
_WHOLE_BATCH = {
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty in a batch",
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size in a batch",
}

_own_arguments = GenerationMixin._extract_generation_mode_kwargs


@functools.wraps(_own_arguments)
def _all_arguments(model: Any, decode: Any, *given: Any, **named: Any) -> dict[str, Any]:
    """`generate` drops its tokenizer and streamer for a custom function. For ours, and no other, this keeps them."""
    ours = callable(decode) and "forerun_settings" in inspect.signature(decode).parameters
    usual = _own_arguments(model, None, *given, **named) if ours else {}
    return usual | _own_arguments(model, decode, *given, **named)


# Without a tokenizer, `generate` refuses `stop_strings` before it calls us, so this cannot wait until then.
GenerationMixin._extract_generation_mode_kwargs = _all_arguments


@dataclass
class _CachedEngine:
    """A model's engine, which is used again for as long as neither the weights nor the settings change."""

    lock: Any = field(default_factory=threading.Lock)
    key: Any = None
    engine: Engine | None = None


_engines: WeakKeyDictionary[Any, _CachedEngine] = WeakKeyDictionary()


def _engine(model: Any, cached: _CachedEngine, settings: dict[str, Any]) -> Engine:
    # A write through `.data` changes no version, so the weights are also sampled.
    versions = [(one.data_ptr(), 0 if one.is_inference() else one._version) for one in model.parameters()]
    hooks = [(id(one), *one._forward_hooks, *one._forward_pre_hooks) for one in model.modules()]
    key = (versions, hooks, Checkpoint(model, None).fingerprint(), repr(settings))
    if cached.engine is None or cached.key != key:
        if cached.engine:
            cached.engine.close()
        cached.engine = None
        cached.engine, cached.key = Engine(model, **settings), key
    return cached.engine


def _refuse(what: str) -> ConfigError:
    return ConfigError(f"forerun.custom_generate cannot honour {what}; drop it, or drop custom_generate")


def _check(model: Any, config: Any, processors: Sequence[Any], rows: int, assistant: Any) -> None:
    if assistant is not None:
        raise ConfigError(
            "forerun.custom_generate replaces assisted generation; "
            "instead of assistant_model, pass forerun_settings={'speculative_config': {'model': assistant}}"
        )
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample", "assisted_generation"):
        raise _refuse(f"{_MODES.get(mode, mode)} ({mode.replace('_', ' ')})")
    for name in (name for name in ("assistant_ensemble_weight", "is_assistant") if getattr(config, name, None)):
        raise _refuse(name)
    for name in (name for name in _OUTPUTS if config.return_dict_in_generate and getattr(config, name, None)):
        raise _refuse(name)
    if "quantized" in str(config.cache_implementation):
        raise _refuse("cache_implementation (a quantised cache)")
    if model.training:
        raise ConfigError("forerun.custom_generate applies no dropout; call model.eval() first")
    refused = _STATEFUL | (_WHOLE_BATCH if rows > 1 else {})
    for name in refused.keys() & {type(processor).__name__ for processor in processors}:
        raise _refuse(f"{refused[name]} ({name})")


def _prompts(model: Any, input_ids: Tensor, model_kwargs: dict[str, Any]) -> list[dict[str, Any]]:
    given = {name: value for name, value in model_kwargs.items() if value is not None}
    embeds = given.pop("inputs_embeds", None)
    if given.pop("mm_encoder_outputs", None):  # what `generate` has made of any pixels; it is empty for text
        raise _refuse("images or video")
    wrapped = model.config.get_text_config() is not model.config
    text_marks = {name for name in _MEDIA_MARKS if wrapped and name in given and not given[name].any()}
    for name in given.keys() - _HANDLED - _HARMLESS - text_marks:
        raise _refuse(repr(name))
    for cache in (given[name] for name in _CACHES if name in given):
        if getattr(cache, "_is_user_defined", False) or cache.get_seq_length():
            raise _refuse("a cache or past_key_values of yours")
    rows = input_ids if embeds is None else embeds
    mask = given.get("attention_mask", torch.ones(rows.shape[:2])).to(rows.device).bool()
    if not mask[:, -1].all():
        raise RequestError("the batch is padded on the right; set the tokenizer's padding_side to 'left'")
    positions = given.get("position_ids")  # Qwen's wrappers have several axes, which for text are all alike
    if positions is not None and ((positions != mask.cumsum(1) - 1) & mask).any():
        raise _refuse("'position_ids'")
    if embeds is not None:
        return [{"prompt_embeds": row[kept]} for row, kept in zip(rows, mask, strict=True)]
    return [{"prompt_token_ids": row[kept].tolist()} for row, kept in zip(rows, mask, strict=True)]


def _as_function(shared: Any, input_ids: Tensor, row: int) -> Callable[[list[int], Tensor], Tensor]:
    """Wrap transformers' processors for one row. They see it with its padding, as under plain `generate`."""
    processors = copy.copy(shared)
    prompt = input_ids[row]
    for index, processor in enumerate(shared):
        if isinstance(padding := getattr(processor, "prompt_ignore_length", None), Tensor):  # one for each row
            processors[index] = copy.copy(processor)
            processors[index].prompt_ignore_length = padding[row : row + 1]
        if allowed := getattr(processor, "_prefix_allowed_tokens_fn", None):  # it is told which row it is shown
            processors[index] = copy.copy(processor)
            processors[index]._prefix_allowed_tokens_fn = lambda _, tokens, allowed=allowed: allowed(row, tokens)

    def process(output: list[int], logits: Tensor) -> Tensor:
        return processors(torch.cat([prompt, prompt.new_tensor(output)])[None].to(logits.device), logits[None])[0]

    return process


def custom_generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    forerun_settings: Mapping[str, Any] | None = None,
    **model_kwargs: Any,
) -> Any:
    """Decode for transformers' `generate`, which passes on `forerun_settings`: the keywords of an `Engine`."""
    streamer, assistant = model_kwargs.pop("streamer", None), model_kwargs.pop("assistant_model", None)
    config = generation_config
    _check(model, config, logits_processor, len(input_ids), assistant)
    prompts = _prompts(model, input_ids, model_kwargs)
    most = config.max_length - input_ids.shape[1]
    settings = {"device": str(model.device), "warm_up": False, **(forerun_settings or {})}
    cached = _engines.setdefault(model, _CachedEngine())
    with cached.lock:
        engine = _engine(model, cached, settings)
        try:
            for row, prompt in enumerate(prompts):
                # A limit past the context does no harm to a row that stops before it.
                room = engine.max_model_len - len(*prompt.values())
                # The processors hold the temperature and the cuts. The seed follows torch.manual_seed.
                params = SamplingParams(
                    temperature=float(bool(config.do_sample)),
                    seed=int(torch.randint(2**62, ())) if config.do_sample else None,
                    max_tokens=min(most, max(room, 1)),
                    ignore_eos=True,
                    output_kind=RequestOutputKind.DELTA,
                    logits_processors=[_as_function(logits_processor, input_ids, row)] if logits_processor else [],
                )
                engine.add_request(str(row), prompt, params)
            sequences = _decode(engine, input_ids, stopping_criteria, config._pad_token_tensor, streamer, most)
        finally:
            for row in range(len(prompts)):
                engine.abort(str(row))
            if streamer:
                streamer.end()
    return GenerateDecoderOnlyOutput(sequences=sequences) if config.return_dict_in_generate else sequences


def _decode(engine: Engine, sequences: Tensor, criteria: Any, pad: Tensor | None, streamer: Any, most: int) -> Tensor:
    """Adds a column whenever every open row has a token for it, so the criteria see what they would have seen."""
    written: list[list[int]] = [[] for _ in sequences]
    going = [True] * len(sequences)
    ended: dict[int, str | None] = {}  # with any error, which counts only if the criteria let the row get that far
    # Without an end token, transformers pads nothing, and a row that has stopped writes on beside the others.
    filler = int(pad) if pad is not None and any(hasattr(one, "eos_token_id") for one in criteria) else None
    for column in range(most):
        writing = [open_ or filler is None for open_ in going]
        while any(writes and len(tokens) <= column for writes, tokens in zip(writing, written, strict=True)):
            for row in (row for row in ended if writing[row] and len(written[row]) <= column):
                if ended[row]:
                    raise RequestError(f"row {row}: {ended[row]}")
                problem = f"row {row} has filled the context of {engine.max_model_len} tokens, and has not stopped"
                raise ContextLengthError(f"{problem}; lower max_new_tokens, or shorten the prompt")
            for result in engine.step():
                written[int(result.request_id)] += result.outputs[0].token_ids
                if result.finished:
                    ended[int(result.request_id)] = result.error
        new = [tokens[column] if writes else filler for writes, tokens in zip(writing, written, strict=True)]
        sequences = torch.cat([sequences, sequences.new_tensor(new)[:, None]], 1)
        if streamer:
            streamer.put(sequences[:, -1].cpu())
        for row in criteria(sequences, None).nonzero().flatten().tolist():
            going[row] = False
            if filler is not None:
                engine.abort(str(row))
        if not any(going):
            break
    return sequences
