"""Builds an engine's parts from its settings: loads the model, starts the plugins and sizes the memory."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from forerun.core import hardware
from forerun.core.buffers import InputBuffers
from forerun.core.drafting import Drafting
from forerun.core.errors import ConfigError, describe
from forerun.core.graphs import Region
from forerun.core.heads.loader import HeadLoader
from forerun.core.intake import Intake
from forerun.core.judging import Judge
from forerun.core.kv_cache import BlockTable, PagedKV, bytes_per_token, pages_for
from forerun.core.logprobs import Scorer
from forerun.core.memory import Demand, size_cache
from forerun.core.models.backbone import weight_dtype
from forerun.core.models.checkpoint import Checkpoint, load_tokenizer
from forerun.core.models.loaded import LoadedModel
from forerun.core.models.positions import context_limit
from forerun.core.observing import Observing
from forerun.core.protocol.acceptor import Acceptor
from forerun.core.protocol.observer import Observer
from forerun.core.protocol.plugin import Plugin, Setup
from forerun.core.protocol.proposer import Needs, Proposer
from forerun.core.protocol.tensor_proposer import TensorProposer
from forerun.core.registry import Choice, Registry
from forerun.core.runner import Runner
from forerun.core.sampler import Sampler
from forerun.core.scheduler import SCORED_ROWS, DraftPolicy, Scheduler
from forerun.core.selection import Selection, select
from forerun.core.settings import Settings
from forerun.core.tally import Tally
from forerun.core.tensor_drafting import TensorDrafting
from forerun.core.trace import Trace
from forerun.kernels.interface import Kernels

logger = logging.getLogger("forerun")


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


def _needs_of(name: str, proposer: Proposer, model: LoadedModel) -> Needs:
    if not isinstance(needs := proposer.needs, Needs):
        raise ConfigError(f"{name}: `needs` must be a forerun.Needs, not {needs!r:.80}")
    if needs.kv_layers and not isinstance(proposer, TensorProposer):
        raise ConfigError(f"{name} needs KV layers, which only a forerun.TensorProposer can use")
    _check_taps(name, needs.taps, model)
    return needs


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


@dataclass(frozen=True)
class _Plugins:
    acceptor_name: str
    acceptor: Acceptor
    proposer_name: str
    proposer: Proposer | None
    needs: Needs
    observers: dict[str, Observer]


def _load_target(settings: Settings, kernels_name: str, device: torch.device) -> tuple[Setup, LoadedModel, Kernels]:
    dummy = settings.load_format == "dummy"
    checkpoint = Checkpoint(settings.model, settings.revision, dummy)
    context = _context(settings, checkpoint)
    tokenizer = checkpoint.tokenizer() if settings.tokenizer is None else load_tokenizer(settings.tokenizer)
    kernels = hardware.make_kernels(kernels_name, device, weight_dtype(settings.dtype, checkpoint.stored_dtype))
    max_rows = min(settings.max_num_batched_tokens, settings.max_num_seqs * context)
    model = LoadedModel(checkpoint, tokenizer, settings.dtype, kernels, context, max_rows)
    if dummy:
        logger.warning("the weights of %s are random, so its text means nothing", model.name)

    def load_model(source: Any, revision: str | None = None) -> LoadedModel:
        other = Checkpoint(source, revision, dummy)
        limit = min(context, context_limit(other.text_config)[0])
        return LoadedModel(other, other.tokenizer(), settings.dtype, kernels, limit, max_rows)

    open_head = partial(HeadLoader, _target=model, _kernels=kernels, _dtype=settings.dtype, _dummy=dummy)
    return Setup(None, model, None, settings.max_num_seqs, device, load_model, open_head), model, kernels


def _start_plugins(
    selection: Selection, watchers: Sequence[Choice], setup: Setup, model: LoadedModel, cleanup: ExitStack
) -> _Plugins:
    def start(choice: Choice) -> tuple[str, Any]:
        plugin = choice.build(dataclasses.replace(setup, num_speculative_tokens=selection.num_speculative_tokens))
        cleanup.callback(_close, plugin)
        return str(choice.registration), plugin

    acceptor_name, acceptor = start(selection.acceptor)
    proposer_name, proposer = start(selection.proposer) if selection.proposer else ("", None)
    observers = dict(map(start, watchers))
    needs = _needs_of(proposer_name, proposer, model) if proposer else Needs(default_tokens=0)
    for name, observer in observers.items():
        _check_taps(name, observer.taps, model)
    if needs.trees and not acceptor.trees:
        raise ConfigError(f"{proposer_name} drafts trees, which {acceptor_name} cannot judge as it is set; change one")
    if (selection.max_model_len or 0) > (most := min(model.max_context, needs.max_context or model.max_context)):
        raise ConfigError(f"speculative_config: 'max_model_len' exceeds the {most} that the models allow; lower it")
    return _Plugins(acceptor_name, acceptor, proposer_name, proposer, needs, observers)


def _connect(
    settings: Settings,
    selection: Selection,
    plugins: _Plugins,
    model: LoadedModel,
    kernels: Kernels,
    used: int,
    cleanup: ExitStack,
) -> Parts:
    needs, acceptor, device, slots = plugins.needs, plugins.acceptor, kernels.device, settings.max_num_seqs
    rows, vocab_size = model.max_rows, model.vocab_size
    nodes = min(selection.num_speculative_tokens or needs.default_tokens, rows - 1, model.max_context)
    logit_rows = min(rows, slots * (nodes + 1) + SCORED_ROWS)
    demand = Demand(rows, logit_rows, slots, nodes, needs.probs, model.hidden_size, vocab_size, kernels.dtype.itemsize)
    token_bytes = bytes_per_token(model.kv_layers, kernels) + bytes_per_token(needs.kv_layers, kernels)
    cache_tokens, context = size_cache(settings, device, used, demand, model.max_context, needs.lookahead, token_bytes)
    blocks = BlockTable(pages_for(cache_tokens), slots, context + needs.lookahead, device)
    draft_context = min(limit for limit in (context, needs.max_context, selection.max_model_len) if limit)
    policy = DraftPolicy(nodes, needs.lookahead, draft_context, not acceptor.follows_picks)
    probs = hardware.zeros((slots if needs.probs else 0, nodes, vocab_size), torch.float32, device)
    graphs, total, drafting = kernels.capturable and not settings.enforce_eager, Tally(), None
    if proposer := plugins.proposer:
        name, shares_noise, on_device = plugins.proposer_name, acceptor.follows_picks, None
        if isinstance(proposer, TensorProposer):
            own_kv = PagedKV(needs.kv_layers, blocks, kernels)
            sizes = (slots, rows, model.hidden_size)
            on_device = TensorDrafting(name, proposer, kernels, own_kv, policy, *sizes, probs, graphs, shares_noise)
        advice = proposer.advice if acceptor.lossless and settings.load_format != "dummy" else None
        notice = None
        if draft_context < context and not selection.max_model_len:  # the user has not asked for it
            notice = (
                f"{name} drafts only up to {draft_context} tokens, its own context; longer requests go on without it"
            )
        drafting = Drafting(
            name, proposer, kernels, on_device, probs, draft_context, shares_noise, total, advice, notice
        )
    kv, sampler = PagedKV(model.kv_layers, blocks, kernels), Sampler(logit_rows, vocab_size, kernels)
    runner = Runner(
        model=model.backbone,
        kernels=kernels,
        buffers=InputBuffers(rows, nodes if needs.trees else 0, blocks, kernels),
        kv=kv,
        sampler=sampler,
        judge=Judge(plugins.acceptor_name, acceptor, kernels, sampler, kv.pages, probs),
        scorer=Scorer(kernels, model.tokenizer, settings.logprobs_mode),
        taps=tuple(sorted({*needs.taps, *(tap for observer in plugins.observers.values() for tap in observer.taps)})),
        region=Region("the model's pass", device),
        graphs=graphs and model.capturable,
        slots=slots,
        nodes=nodes,
    )
    observers = dict(plugins.observers)
    if settings.trace:
        observers["the trace"] = Trace(settings.trace)
        cleanup.callback(_close, observers["the trace"])
    scheduler = Scheduler(blocks, slots, rows, policy, drafting.release if drafting else lambda _: None)
    intake = Intake(model, kernels, context, cache_tokens, settings.max_logprobs, acceptor.lossless)
    return Parts(intake, scheduler, drafting, runner, Observing(observers), total, token_bytes, cleanup.pop_all())


def assemble(settings: Settings, extra_plugins: Iterable[object]) -> Parts:
    # Whatever can be refused without the model is refused first.
    registry = Registry(extra_plugins)
    selection = select(registry, settings.speculative_config)
    watchers = [registry.find("observer", name, "observer").choose(given) for name, given in settings.observers.items()]
    device = hardware.choose_device(settings.device, settings.kernels)
    kernels_name = hardware.choose_kernels(settings.kernels, device)
    with hardware.current(device), ExitStack() as cleanup:
        before = hardware.used_bytes(device)
        setup, model, kernels = _load_target(settings, kernels_name, device)
        plugins = _start_plugins(selection, watchers, setup, model, cleanup)
        used = max(hardware.used_bytes(device) - before, 0)
        return _connect(settings, selection, plugins, model, kernels, used, cleanup)
