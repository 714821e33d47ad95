"""Builds an engine's parts from its settings, and sizes their memory."""

import dataclasses
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.core import warm_up
from forerun.core.api.plugin import Setup
from forerun.core.api.tensor_proposer import TensorProposer
from forerun.core.attention.buffers import InputBuffers
from forerun.core.attention.kv_cache import BlockTable, PagedKV, bytes_per_token, pages_for
from forerun.core.config.settings import Settings
from forerun.core.device import hardware
from forerun.core.device.graphs import CudaGraphRunner
from forerun.core.engine.observing import Observing
from forerun.core.engine.replacing import Heads
from forerun.core.engine.trace import Trace
from forerun.core.registry.plugin_set import (
    LoadedProposer,
    PluginSet,
    Target,
    close_plugin,
    load_target,
    make_setup,
    start_plugins,
)
from forerun.core.registry.registry import Registry
from forerun.core.registry.selection import select, select_observer
from forerun.core.scheduler.counters import SpecDecodeCounters
from forerun.core.scheduler.input_processor import InputProcessor
from forerun.core.scheduler.prefix_cache import PrefixCache
from forerun.core.scheduler.scheduler import SCORED_ROWS, DraftPolicy, Scheduler
from forerun.core.spec_decode.budget import STEP_NODES, Budget
from forerun.core.spec_decode.device_drafter import DeviceDrafter
from forerun.core.spec_decode.proposer_runner import ProposerRunner
from forerun.core.spec_decode.speculator import Speculator
from forerun.core.worker.logprobs import Scorer
from forerun.core.worker.memory import Demand, size_cache
from forerun.core.worker.model_runner import ModelRunner
from forerun.core.worker.sampler import Sampler
from forerun.core.worker.verifier import Verifier

_SEEDED_NODES = 4  # in the drafts of a request that must replay, when the budget otherwise sets itself
_KEPT_BYTES = 256 << 20  # on a CPU, cached prefixes take no fresh memory beyond this, unless the cache has been sized
_KNEES = {"cpu": 7.0, "cuda": 100.0}  # where `PassCost` starts from


@dataclass(frozen=True)
class Parts:
    input_processor: InputProcessor
    scheduler: Scheduler
    speculator: Speculator | None
    prefix_cache: PrefixCache | None
    heads: Heads | None
    runner: ModelRunner
    observing: Observing
    total: SpecDecodeCounters
    kv_bytes_per_token: int
    cleanup: ExitStack


@dataclass(frozen=True)
class _Builder:
    settings: Settings
    target: Target
    plugin_set: PluginSet
    setup: Setup

    @property
    def _graphs(self) -> bool:
        return self.target.kernels.capturable and not self.settings.enforce_eager

    @property
    def _rows(self) -> int:
        """A model that engines share may have been loaded for more."""
        return min(self.target.model.max_rows, self.settings.max_num_batched_tokens)

    def _source(
        self,
        member: LoadedProposer,
        policy: DraftPolicy,
        context: int,
        blocks: BlockTable,
        probs: Tensor,
        total: SpecDecodeCounters,
    ) -> ProposerRunner:
        model, kernels, acceptor = self.target.model, self.target.kernels, self.plugin_set.acceptor
        name, proposer, needs, shares_noise = member.name, member.proposer, member.needs, acceptor.follows_picks
        most, reach, on_device, notice = (
            min(member.most, policy.nodes),
            member.method.reach(needs.max_context, context),
            None,
            None,
        )
        if isinstance(proposer, TensorProposer):
            own = dataclasses.replace(policy, nodes=most, lookahead=needs.lookahead, max_context=reach)
            sizes = (self.settings.max_num_seqs, self._rows, model.hidden_size)
            manner = (self._graphs, shares_noise, self.plugin_set.fixed_nodes is not None)
            kv = PagedKV(needs.kv_layers, blocks, kernels)
            on_device = DeviceDrafter(name, proposer, kernels, kv, own, *sizes, probs, *manner)
        advises = acceptor.lossless and not self.target.checkpoint.dummy
        if reach < context and not member.method.max_model_len:  # the user has not asked for it
            notice = f"{name} drafts only up to {reach} tokens, its own context; longer requests go on without it"
        label = member.method.label
        return ProposerRunner(
            label, name, proposer, kernels, on_device, probs, most, reach, shares_noise, total, advises, notice
        )

    def build(self, used: int, cleanup: ExitStack) -> Parts:
        """`used` is the memory that loading the models took."""
        settings, plugin_set, model, kernels = self.settings, self.plugin_set, self.target.model, self.target.kernels
        acceptor, members, device, slots = (
            plugin_set.acceptor,
            plugin_set.members,
            kernels.device,
            settings.max_num_seqs,
        )
        rows, vocab_size, needs = self._rows, model.vocab_size, [member.needs for member in members]
        nodes = min(
            plugin_set.fixed_nodes or max((one.most for one in members), default=0), rows - 1, model.max_context
        )
        sampled = any(one.probs for one in needs)
        replays = acceptor.follows_picks or (acceptor.follows_unsampled and not sampled)
        seeded = 0 if replays else nodes if plugin_set.fixed_nodes else min(nodes, _SEEDED_NODES)
        step_nodes = slots * nodes if plugin_set.fixed_nodes else min(slots * nodes, STEP_NODES + slots * seeded)
        logit_rows = min(rows, slots + step_nodes + SCORED_ROWS)
        demand = Demand(rows, logit_rows, slots, nodes, sampled, model.hidden_size, vocab_size, kernels.dtype.itemsize)
        token_bytes = sum(bytes_per_token(kv, kernels) for kv in (model.kv_layers, *(one.kv_layers for one in needs)))
        lookahead = max((one.lookahead for one in needs), default=0)
        cache_tokens, context = size_cache(settings, device, used, demand, model.max_context, lookahead, token_bytes)
        sized = device.type != "cpu" or settings.kv_cache_tokens or settings.gpu_memory_utilization
        keep = None if sized else pages_for(_KEPT_BYTES // token_bytes)
        blocks = BlockTable(pages_for(cache_tokens), slots, context + lookahead, device, keep)
        reach = max((one.method.reach(one.needs.max_context, context) for one in members), default=context)
        policy = DraftPolicy(len(members), nodes, lookahead, reach, seeded)
        probs = hardware.zeros((slots if sampled else 0, nodes, vocab_size), torch.float32, device)
        total, speculator, sources = SpecDecodeCounters(), None, []
        if members and nodes:
            sources = [self._source(member, policy, context, blocks, probs, total) for member in members]
            budget = None if plugin_set.fixed_nodes else Budget([one.most for one in sources], _KNEES[device.type])
            speculator = Speculator(sources, budget, plugin_set.chains)
        kv, sampler = PagedKV(model.kv_layers, blocks, kernels), Sampler(logit_rows, vocab_size, kernels)
        taps = [*(one.taps for one in needs), *(observer.taps for observer in plugin_set.observers.values())]
        runner = ModelRunner(
            model=model.causal_lm,
            kernels=kernels,
            buffers=InputBuffers(rows, nodes if plugin_set.trees else 0, blocks, kernels),
            kv=kv,
            sampler=sampler,
            verifier=Verifier(plugin_set.acceptor_name, acceptor, kernels, sampler, kv.pages, probs),
            scorer=Scorer(kernels, model.tokenizer, settings.logprobs_mode),
            taps=tuple(sorted(set[int]().union(*taps))),
            graph_runner=CudaGraphRunner("the model's pass", device),
            graphs=self._graphs and model.capturable,
            slots=slots,
            nodes=nodes,
        )
        observers = dict(plugin_set.observers)
        if settings.trace:
            observers["the trace"] = Trace(settings.trace)
            cleanup.callback(close_plugin, observers["the trace"])
        # An observer of hidden states must be shown every position, so the target must run them all.
        caching = settings.enable_prefix_caching and not any(observer.taps for observer in observers.values())
        prefix_cache, release = (
            PrefixCache(blocks, sources) if caching else None,
            speculator.release if speculator else lambda _: None,
        )
        scheduler = Scheduler(blocks, slots, rows, policy, release, prefix_cache.find if prefix_cache else lambda _: ())
        input_processor = InputProcessor(
            model, kernels, context, cache_tokens, settings.max_logprobs, acceptor.lossless
        )
        heads, observing = None, Observing(observers)
        if speculator and any(member.has_head for member in members):
            self.target.identify()  # now, as the weights that were loaded may have changed by the time of a new head
            heads = Heads(members, sources, self.setup, speculator, blocks)
        return Parts(
            input_processor,
            scheduler,
            speculator,
            prefix_cache,
            heads,
            runner,
            observing,
            total,
            token_bytes,
            cleanup.pop_all(),
        )


def _warm_up(builder: _Builder, used: int) -> None:
    """The model writes on parts of their own, so the engine's counts, trace, observers and memory show none of it."""
    settings, target, plugin_set = builder.settings, builder.target, builder.plugin_set

    def plain_parts(requests: int, tokens: int) -> warm_up.Writer:
        changes = {"max_num_seqs": requests, "kv_cache_tokens": tokens, "enforce_eager": True, "trace": None}
        plain = PluginSet(plugin_set.acceptor_name, plugin_set.acceptor)
        parts = _Builder(settings.model_copy(update=changes), target, plain, builder.setup).build(used, ExitStack())
        return warm_up.Writer(parts.input_processor, parts.scheduler, parts.runner)

    learners = {member.name: member.proposer for member in plugin_set.members if member.needs.warm_up}
    if learners and settings.warm_up:
        warm_up.teach(learners, target, settings.cache_dir, plain_parts)


def assemble(settings: Settings, extra_plugins: Iterable[object], loaded: Target | None = None) -> Parts:
    # Whatever can be refused without the model is refused first.
    registry = Registry(extra_plugins)
    selection = select(registry, settings.speculative_config)
    watchers = [select_observer(registry, name, given) for name, given in settings.observers.items()]
    target = loaded or load_target(settings)
    with hardware.current(device := target.kernels.device), ExitStack() as cleanup:
        before = hardware.used_bytes(device) - target.used
        setup = make_setup(settings, target, registry)
        plugin_set = start_plugins(setup, target, selection, watchers, cleanup)
        used = max(hardware.used_bytes(device) - before, 0)
        _warm_up(builder := _Builder(settings, target, plugin_set, setup), used)
        return builder.build(used, cleanup)
