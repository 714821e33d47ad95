"""Builds an engine's parts from its settings: loads the model, starts the plugins and sizes the memory."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from forerun.core import hardware
from forerun.core.buffers import InputBuffers
from forerun.core.drafting import Drafting
from forerun.core.errors import ConfigError, describe
from forerun.core.intake import Intake
from forerun.core.judging import Judge
from forerun.core.kv_cache import BlockTable, PagedKV, bytes_per_token, pages_for
from forerun.core.logprobs import Scorer
from forerun.core.models.backbone import weight_dtype
from forerun.core.models.checkpoint import Checkpoint, load_tokenizer
from forerun.core.models.loaded import LoadedModel
from forerun.core.models.positions import context_limit
from forerun.core.observing import Observing
from forerun.core.protocol.acceptor import Acceptor
from forerun.core.protocol.observer import Observer
from forerun.core.protocol.plugin import KVCache, Plugin, Setup
from forerun.core.protocol.proposer import Needs, Proposer
from forerun.core.registry import Registry
from forerun.core.runner import Runner
from forerun.core.scheduler import DraftPolicy, Scheduler
from forerun.core.selection import select
from forerun.core.settings import Settings
from forerun.core.tally import Tally
from forerun.core.trace import Trace
from forerun.kernels.interface import BLOCK, Kernels

logger = logging.getLogger("forerun")

_Started = TypeVar("_Started", bound=Plugin)
_CACHE_SHARE = 0.5  # of the memory that is free once the models are loaded


@dataclass(frozen=True)
class Parts:
    intake: Intake
    scheduler: Scheduler
    drafting: Drafting | None
    runner: Runner
    observing: Observing
    total: Tally
    kv_bytes_per_token: int
    cleanup: ExitStack


def _context(settings: Settings, checkpoint: Checkpoint) -> int:
    limit, reason = context_limit(checkpoint.text_config)
    if (settings.max_model_len or 0) > limit:
        raise ConfigError(f"setting 'max_model_len': {checkpoint.name!r} allows at most {limit} ({reason}); lower it")
    return settings.max_model_len or limit


def _size_cache(settings: Settings, kernels: Kernels, context: int, slack: int, token_bytes: int) -> tuple[int, int]:
    """The tokens that the cache holds, and the context that is left."""
    if given := settings.kv_cache_tokens:
        what = f"a KV cache of {given} tokens"
        hardware.require_memory(given * token_bytes, kernels.device, what, "lower kv_cache_tokens")
        return given, context
    affordable = int(hardware.free_bytes(kernels.device) * _CACHE_SHARE) // token_bytes // BLOCK * BLOCK
    if settings.max_model_len or affordable < BLOCK:
        what = f"the KV cache for a context of {context} tokens"
        hardware.require_memory(context * token_bytes, kernels.device, what, "lower max_model_len")
        affordable = max(affordable, context)
    elif affordable < context:
        logger.warning(
            "memory limits the context to %d of the model's %d tokens; set max_model_len", affordable, context
        )
    tokens = min(affordable, settings.max_num_seqs * pages_for(context + slack) * BLOCK)
    return tokens, min(context, tokens)


def _check_needs(name: str, needs: Any, model: LoadedModel) -> None:
    if not isinstance(needs, Needs):
        raise ConfigError(f"{name}: `needs` must be a forerun.Needs, not {needs!r:.80}")
    _check_taps(name, needs.taps, model)


def _check_taps(name: str, taps: Any, model: LoadedModel) -> None:
    if not isinstance(taps, tuple):
        raise ConfigError(f"{name}: `taps` must be a tuple of layer numbers, not {taps!r:.80}")
    for tap in taps:
        if tap not in range(model.num_layers + 1):
            raise ConfigError(f"{name} taps hidden state {tap}, but {model.name!r} has only 0 to {model.num_layers}")


def _close(plugin: Plugin) -> None:
    try:
        plugin.close()
    except Exception as error:
        logger.warning("%s failed to close: %s", type(plugin).__name__, describe(error))


def assemble(settings: Settings, plugins: Iterable[object]) -> Parts:
    # Whatever can be refused without the model is refused first.
    registry = Registry(plugins)
    selection = select(registry, settings.speculative_config)
    watchers = [
        registry.find("observer", name, "observer").choose(options) for name, options in settings.observers.items()
    ]
    device = hardware.choose_device(settings.device, settings.kernels)
    checkpoint = Checkpoint(settings.model, settings.revision)
    context = _context(settings, checkpoint)
    tokenizer = checkpoint.tokenizer() if settings.tokenizer is None else load_tokenizer(settings.tokenizer)
    kernels = hardware.make_kernels(settings.kernels, device, weight_dtype(settings.dtype, checkpoint.stored_dtype))
    max_rows = min(settings.max_num_batched_tokens, settings.max_num_seqs * context)
    model = LoadedModel(checkpoint, settings.dtype, kernels, context, max_rows)
    model.tokenizer = tokenizer

    def load_model(source: Any, revision: str | None = None) -> LoadedModel:
        other = Checkpoint(source, revision)
        loaded = LoadedModel(
            other, settings.dtype, kernels, min(context, context_limit(other.text_config)[0]), max_rows
        )
        loaded.tokenizer = other.tokenizer()
        return loaded

    setup = Setup(None, model, selection.num_speculative_tokens, settings.max_num_seqs, device, load_model)
    with ExitStack() as cleanup:

        def started(plugin: _Started) -> _Started:
            cleanup.callback(_close, plugin)
            return plugin

        acceptor: Acceptor = started(selection.acceptor.build(setup))
        proposer: Proposer | None = started(selection.proposer.build(setup)) if selection.proposer else None
        observers: dict[str, Observer] = {str(one.registration): started(one.build(setup)) for one in watchers}
        acceptor_name = str(selection.acceptor.registration)
        proposer_name = str(selection.proposer and selection.proposer.registration)
        needs = proposer.needs if proposer else Needs(default_tokens=0)
        _check_needs(proposer_name, needs, model)
        for name, observer in observers.items():
            _check_taps(name, observer.taps, model)
        if needs.trees and not acceptor.trees:
            raise ConfigError(
                f"{proposer_name} drafts trees, which {acceptor_name} cannot judge as it is set; change one"
            )

        if (selection.max_model_len or 0) > (most := min(context, needs.max_context or context)):
            raise ConfigError(f"speculative_config: 'max_model_len' exceeds the {most} that the models allow; lower it")

        nodes = min(selection.num_speculative_tokens or needs.default_tokens, max_rows - 1, context)
        token_bytes = bytes_per_token(model.kv_layers + tuple(needs.kv_layers), kernels.dtype)
        cache_tokens, context = _size_cache(settings, kernels, context, needs.lookahead, token_bytes)
        blocks = BlockTable(pages_for(cache_tokens), settings.max_num_seqs, context + needs.lookahead, device)
        draft_context = min(limit for limit in (context, needs.max_context, selection.max_model_len) if limit)
        total, drafting = Tally(), None
        if proposer:
            kv = KVCache(PagedKV(needs.kv_layers, blocks, kernels)) if needs.kv_layers else None
            shares_noise = acceptor.follows_picks
            drafting = Drafting(
                proposer_name, proposer, kernels, kv, model.vocab_size, draft_context, shares_noise, total
            )
        policy = DraftPolicy(nodes, needs.lookahead, draft_context, not acceptor.follows_picks)
        scheduler = Scheduler(
            blocks, settings.max_num_seqs, max_rows, policy, drafting.release if drafting else lambda _: None
        )
        runner = Runner(
            model=model.backbone,
            kernels=kernels,
            buffers=InputBuffers(max_rows, nodes if needs.trees else 0, model.hidden_size, blocks, kernels),
            kv=PagedKV(model.kv_layers, blocks, kernels),
            judge=Judge(acceptor_name, acceptor, kernels),
            scorer=Scorer(kernels, tokenizer, settings.logprobs_mode),
            taps=tuple(sorted({*needs.taps, *(tap for observer in observers.values() for tap in observer.taps)})),
        )
        eos = [*checkpoint.eos_token_ids(), tokenizer.wrapped.eos_token_id if tokenizer else None]
        eos_ids = frozenset(token for token in eos if token is not None and 0 <= token < model.vocab_size)
        intake = Intake(model, kernels, eos_ids, context, cache_tokens, settings.max_logprobs, acceptor.lossless)
        if settings.trace:
            observers["the trace"] = started(Trace(settings.trace))
        return Parts(intake, scheduler, drafting, runner, Observing(observers), total, token_bytes, cleanup.pop_all())
