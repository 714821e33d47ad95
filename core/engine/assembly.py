"""Builds an engine's parts from its settings, and sizes their memory."""

import dataclasses
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeAlias

import torch
from torch import Tensor

from forerun.core.api.plugin import Setup
from forerun.core.api.tensor_proposer import TensorProposer
from forerun.core.attention.buffers import InputBuffers
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.chat.dialect import dialects
from forerun.core.config.settings import Settings
from forerun.core.config.spelling import fold
from forerun.core.device import hardware
from forerun.core.device.graphs import CudaGraphRunner
from forerun.core.device.stopwatch import Stopwatch
from forerun.core.engine.cache_assembly import Tables, affordable_nodes, holdings_of
from forerun.core.engine.capturing import capture_usual_steps
from forerun.core.engine.core import EngineCore
from forerun.core.engine.observing import Observers
from forerun.core.engine.overlap import Overlap
from forerun.core.engine.replacing import HeadReplacer
from forerun.core.engine.summary import log_summary
from forerun.core.engine.trace import Trace
from forerun.core.engine.warm_up_writer import WarmUpWriter, for_writing
from forerun.core.errors import logger
from forerun.core.loader.hub import HubAccess
from forerun.core.logits.compiler import RuleCompiler
from forerun.core.parallel.follower import follow_if_launched
from forerun.core.registry.plugin_set import (
    PluginSet,
    Target,
    backend_of,
    close_plugin,
    load_target,
    make_setup,
    start_plugins,
)
from forerun.core.registry.registry import Choice, Registry
from forerun.core.registry.selection import Selection, select, select_observer
from forerun.core.registry.volunteers import start_with_volunteers
from forerun.core.scheduler.counters import SpecDecodeCounters
from forerun.core.scheduler.input_processor import InputProcessor
from forerun.core.scheduler.scheduler import SCORED_ROWS, DraftPolicy, Scheduler
from forerun.core.spec_decode.ahead_drafter import AheadDrafter
from forerun.core.spec_decode.budget import STEP_NODES, Budget, Role
from forerun.core.spec_decode.costs import PRICINGS, share_of_experts
from forerun.core.spec_decode.device_drafter import DeviceDrafter
from forerun.core.spec_decode.draft_sampler import DraftSampler
from forerun.core.spec_decode.proposer_runner import ProposerRunner, prepare_request
from forerun.core.spec_decode.speculator import Speculator
from forerun.core.warm_up import teach
from forerun.core.warm_up.store import WAITING_SECONDS, SampleStore
from forerun.core.worker.logprobs import LogprobScorer
from forerun.core.worker.memory import Demand, fit_slots
from forerun.core.worker.model_runner import ModelRunner
from forerun.core.worker.sampler import Sampler
from forerun.core.worker.verifier import Verifier

_SEEDED_NODES = 4  # in the drafts of a request that must replay, when the budget otherwise sets itself
_MIXED_PROMPT_ROWS = 128  # a CPU reads no faster in larger chunks, and every stream waits for each chunk

_Parts: TypeAlias = tuple[EngineCore, WarmUpWriter | None]  # a writer only if a proposer learns from the warm-up


@dataclass(frozen=True)
class _Builder:
    """Builds an `EngineCore` from a loaded model and started plugins."""

    settings: Settings
    target: Target
    plugins: PluginSet
    setup: Setup
    used: int  # bytes of the device's memory that loading the models took

    @property
    def _graphs(self) -> bool:
        split = self.target.split
        capturable = self.target.kernels.capturable and (split is None or split.ranks.capturable)
        return capturable and not self.settings.enforce_eager

    @property
    def _overlaps(self) -> bool:
        return self._graphs and self.target.kernels.device.type == "cuda"

    def _step_nodes(self, nodes: int, seeded: int) -> int:
        slots = self.settings.max_num_seqs
        return slots * nodes if self.plugins.fixed_nodes else min(slots * nodes, STEP_NODES + slots * seeded)

    def _demand(self) -> tuple[Demand, int]:
        """Return the sizes of the largest step, and `DraftPolicy.seeded_nodes`."""
        model = self.target.model
        acceptor, fixed = self.plugins.acceptor, self.plugins.fixed_nodes
        slots = self.settings.max_num_seqs
        rows = min(model.max_rows, self.settings.max_num_batched_tokens)  # a shared model may have room for more
        wanted = fixed or max((one.max_nodes for one in self.plugins.proposers), default=0)
        nodes = min(wanted, rows - 1, model.max_context)
        sampled = any(one.needs.probs for one in self.plugins.proposers)
        replays = acceptor.follows_picks or (acceptor.follows_unsampled and not sampled)
        seeded = 0 if replays else nodes if fixed else min(nodes, _SEEDED_NODES)
        longest = nodes
        if not fixed and (acceptor.follows_picks or not sampled):  # or every node would need a distribution
            wanted = max((one.long_nodes for one in (*self.plugins.proposers, *self.plugins.standby)), default=0)
            longest = affordable_nodes(self.target, nodes, min(wanted, rows - 1, model.max_context, STEP_NODES))
        logit_rows = min(rows, slots + self._step_nodes(longest, seeded) + SCORED_ROWS)
        sizes = model.hidden_size, model.vocab_size, self.target.kernels.dtype.itemsize
        return Demand(rows, logit_rows, slots, nodes, sampled, *sizes, longest), seeded

    def _with_slots(self, slots: int) -> Self:
        return dataclasses.replace(self, settings=self.settings.model_copy(update={"max_num_seqs": slots}))

    def fitted(self) -> Self:
        """Return a builder with no more slots than there is memory for recurrent states."""
        holdings = holdings_of(self.target, self.used, self._demand()[0], self.plugins.proposers)
        device = self.target.kernels.device
        return self._with_slots(fit_slots(self.settings, device, holdings, lambda n: self._with_slots(n)._demand()[0]))

    def _speculator(
        self, demand: Demand, context: int, tables: Tables, sampler: DraftSampler, counters: SpecDecodeCounters
    ) -> Speculator:
        runners: list[ProposerRunner] = []
        chosen = self.plugins.proposers if demand.nodes else ()
        for loaded in (*chosen, *self.plugins.standby) if chosen else ():
            nodes = min(loaded.max_nodes, demand.nodes)
            reach = loaded.method.reach(loaded.needs.max_context, context)
            on_device = own_cache = None
            if isinstance(loaded.proposer, TensorProposer):
                on_device = (AheadDrafter if self._overlaps else DeviceDrafter)(
                    name=loaded.name,
                    proposer=loaded.proposer,
                    sampler=sampler,
                    kv=PagedKV(
                        loaded.needs.kv_layers,
                        tables.blocks,
                        self.target.kernels,
                        room=DeviceDrafter.room(nodes, loaded.needs),
                    ),
                    demand=dataclasses.replace(demand, nodes=nodes),
                    no_slot=self.setup.max_num_seqs,
                    max_context=reach,
                    graphs=self._graphs,
                    shortlist=backend_of(self.setup).shortlist,
                    fixed_width=self.plugins.fixed_nodes is not None,
                )
            elif loaded.needs.kv_layers:
                own_cache = tables.own_cache(loaded.needs, nodes, demand.rows, self.target.kernels)
                loaded.proposer.kv_cache = own_cache
            runner = ProposerRunner(
                proposer=loaded.proposer,
                label=loaded.method.label,
                name=loaded.name,
                vocab_size=demand.vocab_size,
                max_nodes=nodes,
                long_nodes=min(loaded.long_nodes, demand.longest),
                reaches=bool(loaded.needs.long_nodes),
                standby=len(runners) >= len(chosen),
                max_context=reach,
                sampler=sampler,
                on_device=on_device,
                own_cache=own_cache,
                counters=counters,
                caching=self.settings.enable_prefix_caching,
                advises=self.plugins.acceptor.lossless and not self.target.checkpoint.dummy,
                warns_at_limit=reach < context and not loaded.method.max_model_len,  # the user has not asked for it
            )
            runners.append(runner)
        device, widths = self.target.kernels.device, [one.max_nodes for one in runners if not one.standby]
        pricing = PRICINGS[device.type, self._graphs and self.target.model.capturable]
        pricing = dataclasses.replace(pricing, picked=share_of_experts(self.target.checkpoint.text_config))
        roles: list[Role] = ["helped" if one.needs.target_kv else "head" if one.needs.taps else None for one in chosen]
        budget = Budget(widths, pricing, demand.longest, roles) if runners and not self.plugins.fixed_nodes else None
        return Speculator(runners, budget, demand, not self.plugins.trees, Stopwatch(device))

    def _model_runner(self, demand: Demand, tables: Tables, probs: Tensor, only: ProposerRunner | None) -> ModelRunner:
        model, kernels = self.target.model, self.target.kernels
        plugins, blocks = self.plugins, tables.blocks
        if split := self.target.split:
            kv, copy_accepted_kv = split.open_cache(blocks, tables.windows, tables.room)
        else:
            kv = PagedKV(model.kv_layers, blocks, kernels, tables.windows, tables.room)
            copy_accepted_kv = kv.copy_accepted
        sampler = Sampler(demand.logit_rows, model.vocab_size, kernels)
        taps = [*(one.needs.taps for one in plugins.proposers), *(one.taps for one in plugins.observers.values())]
        ahead = bool(only and isinstance(only.on_device, AheadDrafter))
        return ModelRunner(
            model=model.causal_lm,
            kernels=kernels,
            buffers=InputBuffers(demand.rows, demand.nodes if plugins.trees else 0, blocks, kernels),
            kv=kv,
            sampler=sampler,
            verifier=Verifier(
                plugins.acceptor_name, plugins.acceptor, kernels, sampler, copy_accepted_kv, probs, ahead
            ),
            scorer=LogprobScorer(kernels, model.tokenizer, self.settings.logprobs_mode),
            taps=tuple(sorted(set[int]().union(*taps))),
            graph_runner=CudaGraphRunner("the model's pass", kernels.device),
            graph_limits=demand if self._graphs and model.capturable else None,
        )

    def build(self, cleanup: ExitStack) -> EngineCore:
        settings = self.settings
        device = self.target.kernels.device
        model, kernels = self.target.model, self.target.kernels
        proposers, acceptor = self.plugins.proposers, self.plugins.acceptor
        demand, seeded = self._demand()
        holdings = holdings_of(self.target, self.used, demand, proposers)
        lookahead = max((one.needs.lookahead for one in proposers), default=0)
        tables = Tables(settings, self.target, holdings, demand, lookahead)
        blocks, tokens, context = tables.blocks, tables.size.tokens, tables.size.context

        shape = (demand.requests if demand.sampled else 0, demand.nodes, model.vocab_size)
        sampler = DraftSampler(kernels, hardware.zeros(shape, torch.float32, device), acceptor.follows_picks)
        counters = SpecDecodeCounters()
        speculator = self._speculator(demand, context, tables, sampler, counters)
        running = zip(proposers, speculator.runners, strict=False)
        if heads := {fold(runner.label): (loaded, runner) for loaded, runner in running if loaded.has_head}:
            self.target.identify.settle()  # for checking a later head

        observers = dict(self.plugins.observers)
        if settings.trace:
            observers["the trace"] = Trace(settings.trace)
            cleanup.callback(close_plugin, observers["the trace"])
        # An observer of hidden states must be shown every position, so the target must run them all.
        caching = not any(observer.taps for observer in observers.values())
        runner = self._model_runner(demand, tables, sampler.probs, speculator.only)
        cache = tables.manager(runner.kv, speculator.runners, caching)
        reach = max((runner.max_context for runner in speculator.runners), default=context)
        policy = DraftPolicy(demand.nodes, lookahead, reach, seeded)
        inputs = InputProcessor(
            model,
            RuleCompiler(model),
            kernels,
            context,
            tokens,
            settings.max_logprobs,
            acceptor.lossless,
            partial(prepare_request, speculator.runners),
        )
        chosen = device.type != "cpu" or "max_num_batched_tokens" in settings.model_fields_set
        mixed = demand.rows if chosen else _MIXED_PROMPT_ROWS
        scheduler = Scheduler(cache, demand.requests, speculator.release, demand.rows, mixed, policy)
        for drafter in (one.on_device for one in speculator.runners if one.on_device):
            if drafter.proposer.needs.taps or drafter.proposer.needs.target_kv:
                drafter.target_kv = runner.kv
        return EngineCore(
            input_processor=inputs,
            dialect=dialects(model, settings),
            scheduler=scheduler,
            speculator=speculator,
            runner=runner,
            overlap=Overlap(scheduler, speculator, runner, self._overlaps, observed=not caching),
            head_replacer=HeadReplacer(heads, self.setup, speculator, blocks) if heads else None,
            observers=Observers(observers),
            counters=counters,
            kv_bytes_per_token=tables.bytes_per_token,
            check_ranks=self.target.split.ranks.check if self.target.split else lambda: None,
            cleanup=cleanup.pop_all(),
        )

    def capture(self, core: EngineCore) -> None:
        if self._overlaps:
            demand, seeded = self._demand()
            capture_usual_steps(core, demand, self._step_nodes(demand.nodes, seeded), self.plugins.trees)

    def writer(self, core: EngineCore, store: SampleStore, learners: Sequence[ProposerRunner]) -> WarmUpWriter:
        silent = Speculator((), None, self._demand()[0], True, Stopwatch(self.target.kernels.device))
        return WarmUpWriter(core, silent, store, learners)

    def show_warm_up(self) -> SampleStore | None:
        """Show the proposers what is stored. Only one that must have all of its text at once makes the start wait."""
        settings, target = self.settings, self.target
        learners = [one for one in self.plugins.proposers if one.needs.warm_up]
        if not (learners and settings.warm_up) or target.checkpoint.dummy or target.model.tokenizer is None:
            return None
        store = SampleStore(target, settings.cache_dir)
        waiting = [one.name for one in learners if not one.needs.warm_up_in_parts]
        if waiting and not store.state.finished and store.seconds < WAITING_SECONDS:
            plain = PluginSet(self.plugins.acceptor_name, self.plugins.acceptor)
            builder = dataclasses.replace(self, settings=for_writing(settings, target), plugins=plain).fitted()
            writer = builder.writer(builder.build(ExitStack()), store, ())
            label = f"Warming up for {waiting[0]}, once for this model (--no-warm-up skips it)"
            writer.write(WAITING_SECONDS - store.seconds, writer.step, label)
            writer.rest()
        teach({one.name: one.proposer for one in learners}, store.samples())
        return store


def _start(
    settings: Settings, target: Target, registry: Registry, watchers: Sequence[Choice], selection: Selection
) -> _Parts:
    device = target.kernels.device
    with ExitStack() as cleanup:
        before = hardware.used_bytes(device) - target.used
        setup = make_setup(settings, target, registry)
        plugins = start_plugins(setup, target, selection, watchers, cleanup)
        builder = _Builder(settings, target, plugins, setup, max(hardware.used_bytes(device) - before, 0))
        store = builder.show_warm_up()
        builder = builder.fitted()
        core = builder.build(cleanup)
        running = zip(plugins.proposers, core.speculator.runners, strict=False)
        learners = [runner for loaded, runner in running if loaded.needs.warm_up_in_parts]
        writer = builder.writer(core, store, learners) if store else None
        log_summary(builder.settings, target, plugins, core)
        if store:
            logger.info("Warm-up: %s", store.state)
        if settings.warm_up:
            cleanup.push(core.cleanup)  # in case it fails
            builder.capture(core)
            cleanup.pop_all()
        return core, writer


def assemble(
    settings: Settings, extra_plugins: Iterable[object], loaded: Target | None = None, volunteers: bool = True
) -> _Parts:
    follow_if_launched(settings)  # before the drafter is looked for, which only rank 0 needs to have
    # Whatever can be refused without the model is refused first.
    registry = Registry(extra_plugins)
    with HubAccess.of(settings).in_force():
        selection = select(registry, settings.speculative_config)
    watchers = [select_observer(registry, name, given) for name, given in settings.observers.items()]
    target = loaded or load_target(settings)
    with hardware.current(target.kernels.device), ExitStack() as cleanup:
        if target.split and not loaded:  # the ranks of a shared target end when it is dropped
            cleanup.callback(target.split.ranks.close)
        start = partial(_start, settings, target, registry, watchers)
        team = partial(start_with_volunteers, registry, selection, target.checkpoint)
        core, writer = team(make_setup(settings, target, registry), start) if volunteers else start(selection)
        cleanup.push(core.cleanup)
        return dataclasses.replace(core, cleanup=cleanup.pop_all()), writer
