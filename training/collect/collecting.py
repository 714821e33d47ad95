"""Fills a feature store: the model replies to prompts while the `collect` observer watches."""

import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from forerun.core.config.settings import Settings, load_settings
from forerun.core.engine.engine import Engine, engine_on
from forerun.core.errors import ConfigError, FeatureError, RequestError
from forerun.core.registry.plugin_set import check_taps, load_target
from forerun.core.registry.registry import Registry, listed
from forerun.core.registry.selection import NO_METHOD
from forerun.core.scheduler.input_processor import Prompt
from forerun.training.collect.own_prompts import OwnPrompts
from forerun.training.collect.replying import Answered, Replying, prompt_key
from forerun.training.options import DEFAULT_MINUTES, CollectOptions, split
from forerun.training.progress import progress_bar
from forerun.training.store.reader import read_features
from forerun.training.store.writer import FeatureWriter

_PLAIN = {"method": NO_METHOD}
_SMALL = {"max_num_seqs": 32, "kv_cache_tokens": 8192, "enforce_eager": True}  # for the engine that writes prompts
_Given = Prompt | Sequence[Mapping[str, Any]]
_Prompts = Iterable[_Given]


@dataclass(frozen=True)
class CollectResult:
    """What a run of `collect` stored, and why it stopped."""

    replies: int  # stored by this run
    tokens: int  # in those replies
    total_tokens: int  # in all the store's replies
    stopped_by: Literal["prompts", "minutes", "max_size"]


def _stored(folder: Path) -> tuple[Answered, int]:
    """Count the store's replies to each prompt, and the tokens in all of them."""
    replies, tokens = Answered(), 0
    for token_map in (batch.manifest.token_map for batch in read_features(folder)):
        prompts = (one.token_ids[: one.loss_mask.index(1) + 1] for one in token_map.sequences if any(one.loss_mask))
        replies.update(map(prompt_key, prompts))
        tokens += len(token_map.selected_tokens)
    return replies, tokens


def _ids(engine: Engine, prompt: _Given) -> list[int]:
    tokenizer = engine.tokenizer
    if isinstance(prompt, list | tuple):
        lone = len(prompt) == 1 and isinstance(prompt[0], Mapping) and isinstance(prompt[0].get("content"), str)
        # A model without a chat template continues the text, as in `forerun generate`.
        as_text = lone and tokenizer and not tokenizer.chat_template
        prompt = prompt[0]["content"] if as_text else engine.chat_prompt(prompt)
    if isinstance(prompt, Mapping) and prompt.get("prompt_token_ids") is not None:
        return prompt["prompt_token_ids"]
    if not isinstance(text := prompt.get("prompt") if isinstance(prompt, Mapping) else prompt, str):
        raise RequestError(f"a prompt to collect is text, token ids or a list of messages, not {prompt!r:.60}")
    if tokenizer is None:
        raise RequestError("a text prompt needs a tokenizer, and this model has none; set `tokenizer`")
    return tokenizer.encode(text, verbose=False)


def _unanswered(engine: Engine, prompts: _Prompts, answered: Answered) -> list["array[int]"]:
    """Check every prompt before any is run, and return the ids of those that the store has no reply for yet."""
    fresh = []
    repeats = answered.copy()
    for number, prompt in enumerate([prompts] if isinstance(prompts, str | Mapping) else prompts, 1):
        try:
            ids = engine._checked_ids(_ids(engine, prompt))
        except RequestError as error:
            raise RequestError(f"prompt {number}: {error}") from None
        repeats[prompt_key(ids)] -= 1
        fresh += [array("i", ids)] * (repeats[prompt_key(ids)] < 0)
    return fresh


def collect(
    model: Any = None,
    prompts: _Prompts | None = None,
    *,
    config: str | Path | None = None,
    plugins: Iterable[object] = (),
    use_tqdm: bool = False,
    **keywords: Any,
) -> CollectResult:
    """`forerun collect`, whose flags are the `keywords`. Prompts are as for `LLM.generate`, or lists of messages."""
    options, given = split(CollectOptions, keywords)
    return collect_with(load_settings(config, {"model": model, **given}), options, prompts, listed(plugins), use_tqdm)


def collect_with(
    settings: Settings, options: CollectOptions, prompts: _Prompts | None, plugins: Sequence[object], use_tqdm: bool
) -> CollectResult:
    if options.method is None and options.layer_ids is None:
        raise ConfigError("name the method to collect for, such as --method eagle3, or give the layers' ids")
    if "collect" in settings.observers:
        raise ConfigError("the observer 'collect' is already in the settings; drop it, as collecting adds its own")
    trainer = None if options.method is None else Registry(plugins).find("trainer", options.method, "method to train")
    target = load_target(settings, options.approximate)
    layers = options.layer_ids or ()
    if trainer and options.layer_ids is None:
        layers = tuple(trainer.plugin.taps(target.model.num_layers) or ())
    check_taps("layer_ids", layers, target.model)
    identity = target.identify()
    with ExitStack() as stack:
        writer = FeatureWriter(options.out, identity, layers, dtype=options.feature_dtype, max_size=options.max_size)
        answered, earlier = _stored(stack.enter_context(writer).folder)
        # A full batch leaves no room for drafts, so they are off unless asked for.
        changes = {"speculative_config": settings.speculative_config or _PLAIN}
        observers = {"observers": settings.observers | {"collect": {"out": writer}}}
        own = None
        if prompts is None:
            # This engine is built first, with a small cache, because the main one takes what is left of a GPU.
            plain = {"speculative_config": _PLAIN, "trace": None, "observers": {}}
            author = engine_on(target, settings.model_copy(update={**_SMALL, **plain}))
            own = OwnPrompts(stack.enter_context(author), target.model.vocab_size, f"{options.seed} {answered.total()}")
        engine = stack.enter_context(engine_on(target, settings.model_copy(update=changes | observers), plugins))
        waiting = _unanswered(engine, () if prompts is None else prompts, answered)
        seconds = 60 * (options.minutes or (DEFAULT_MINUTES if own else math.inf))
        run = Replying(engine, writer, options, slots=settings.max_num_seqs, seconds=seconds)
        replies = 0
        bar = stack.enter_context(progress_bar("Collecting", use_tqdm))
        for reply in run.replies((_ids(engine, one) for one in own) if own else map(list, waiting), answered):
            replies += bool(reply and not reply.error and not writer.full)
            if reply and own and reply.outputs[0].text.strip():
                own.texts.append(reply.outputs[0].text)
            shares = (run.elapsed / seconds, writer.byte_count / options.max_size, replies / (len(waiting) or math.inf))
            bar.set_postfix_str(f"{replies} replies, {writer.tokens} tokens, {writer.byte_count / 1e6:.0f} MB", False)
            bar.update(min(max(shares), 1) - bar.n)
        failed = engine.stats.observer_faults
    if failed:
        raise FeatureError("an observer failed, as the warning says, so collecting stopped; what was stored is whole")
    return CollectResult(replies, writer.tokens, earlier + writer.tokens, run.stopped_by)
