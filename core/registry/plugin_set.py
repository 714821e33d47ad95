"""Loads the target, and starts the chosen plugins on it."""

import dataclasses
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel

from forerun.core.api.acceptor import Acceptor
from forerun.core.api.observer import Observer
from forerun.core.api.options import HeadOptions
from forerun.core.api.plugin import Plugin, Setup
from forerun.core.api.proposer import Needs, Proposer
from forerun.core.api.tensor_proposer import TensorProposer
from forerun.core.attention.states import recurrent
from forerun.core.config.settings import Settings
from forerun.core.config.user_files import cache_folder
from forerun.core.device import hardware
from forerun.core.errors import ConfigError, ForerunError, describe, key_error, logger, setting_error
from forerun.core.loader.checkpoint import Checkpoint, weight_dtype
from forerun.core.loader.hub import HubAccess
from forerun.core.loader.identity import Identifier
from forerun.core.loader.tokenizer_choice import choose_tokenizer
from forerun.core.models.loaded import LoadedModel
from forerun.core.models.native.model import NativeModel
from forerun.core.models.positions import context_limit, short_context
from forerun.core.models.shortlist import Shortlist
from forerun.core.parallel.follower import follow_if_launched
from forerun.core.parallel.split_model import SplitModel, started_ranks
from forerun.core.registry.generation_config import GenerationSettings
from forerun.core.registry.registry import Choice, Registry
from forerun.core.registry.selection import Method, Selection
from forerun.core.registry.setup_backend import SetupBackend
from forerun.kernels.interface import Kernels


@dataclass(frozen=True)
class Target:
    """The loaded target model, with its checkpoint and kernels."""

    checkpoint: Checkpoint
    model: LoadedModel
    kernels: Kernels
    used: int  # bytes of the device's memory that loading it took
    identify: Identifier

    @property
    def split(self) -> SplitModel | None:
        """The model, if it is on several ranks."""
        return self.model.causal_lm if isinstance(self.model.causal_lm, SplitModel) else None


@dataclass(frozen=True)
class LoadedProposer:
    """A proposer that has started."""

    method: Method
    name: str
    proposer: Proposer
    needs: Needs
    cleanup: ExitStack  # closes the proposer

    @property
    def has_head(self) -> bool:
        return isinstance(self.method.choice.options, HeadOptions)

    @property
    def max_nodes(self) -> int:
        """The most nodes that the proposer is asked for."""
        return self.method.num_speculative_tokens or self.needs.max_nodes

    @property
    def long_nodes(self) -> int:
        """The same, for a draft that is nearly certain."""
        return self.method.num_speculative_tokens or max(self.needs.max_nodes, self.needs.long_nodes)


@dataclass(frozen=True)
class PluginSet:
    """The acceptor, proposers and observers that one engine has started."""

    acceptor_name: str
    acceptor: Acceptor
    proposers: tuple[LoadedProposer, ...] = ()
    observers: dict[str, Observer] = dataclasses.field(default_factory=dict)
    fixed_nodes: int | None = None  # the size of every draft; None lets the budget set itself
    chains: bool = False  # trees are cut to their best path
    standby: tuple[LoadedProposer, ...] = ()  # they need only tokens, and never make a step's drafts branch

    @property
    def trees(self) -> bool:
        return not self.chains and (len(self.proposers) > 1 or any(one.needs.trees for one in self.proposers))


def _warn_unless_invariant(model: LoadedModel, kernels_name: str) -> None:
    if kernels_name == "reference":
        logger.warning("batch_invariant has no effect on the reference kernels, so bits may still differ")
    elif not isinstance(model.causal_lm, NativeModel):
        logger.warning("batch_invariant does not reach transformers' code in %s, so bits may still differ", model.name)


def load_target(settings: Settings, approximate: bool = False) -> Target:
    """On a rank above 0 that a launcher has started, this serves rank 0 and then exits.

    With `approximate`, kernels that are quicker in 8 bits round the weights, and the model keeps its identity.
    """
    launch = follow_if_launched(settings)
    device = launch.device(settings) if launch else hardware.choose_device(settings.device, settings.kernels)
    kernels_name = hardware.choose_kernels(settings.kernels, device)
    hardware.fit_threads()
    with hardware.current(device), torch.no_grad(), HubAccess.of(settings).in_force(), ExitStack() as loading:
        before = hardware.used_bytes(device)
        dummy = settings.load_format == "dummy"
        checkpoint = Checkpoint(settings.model, settings.revision, dummy, settings.hf_overrides, settings.quantization)
        if settings.load_format == "gguf" and checkpoint.stored_as != "gguf":
            raise setting_error("load_format", f"{checkpoint.name!r} is not a GGUF file; name one, or drop the setting")
        limit, reason = context_limit(checkpoint.text_config)
        context = settings.max_model_len or min(limit, short_context(checkpoint.text_config) or limit)
        if context > limit:
            raise setting_error("max_model_len", f"{checkpoint.name!r} allows at most {limit} ({reason}); lower it")
        generation = GenerationSettings(settings)
        ranks = loading.enter_context(started_ranks(settings.tensor_parallel_size, checkpoint, device, launch))
        tokenizer = choose_tokenizer(checkpoint, settings)
        # Every rank makes the same kernels.
        recipe: dict[str, Any] = {"name": kernels_name, "batch_invariant": settings.batch_invariant}
        recipe["weight_dtype"] = weight_dtype(settings.dtype, checkpoint.stored_dtype)
        recipe["quantised"] = checkpoint.quantised or bool(checkpoint.rounding)
        kernels = hardware.make_kernels(device=device, **recipe)
        if approximate and not (ranks or recipe["quantised"]):
            with_small_cache: dict[str, Any] = recipe | {"quantised": True}
            kernels = hardware.make_kernels(device=device, **with_small_cache).rounding_to(8) or kernels
        max_rows = min(settings.max_num_batched_tokens, settings.max_num_seqs * context)
        split = SplitModel(ranks, checkpoint, settings.dtype, kernels, recipe, context, max_rows) if ranks else None
        model = LoadedModel(checkpoint, tokenizer, settings.dtype, kernels, context, max_rows, split)
        generation.apply(checkpoint, model)
        if settings.batch_invariant and "batch_invariant" in settings.model_fields_set:
            _warn_unless_invariant(model, kernels_name)
        if checkpoint.dummy:
            logger.warning("the weights of %s are random, so its text means nothing", model.name)
        used = hardware.used_bytes(device) - before
        identifier = Identifier(checkpoint, model.vocabulary, partial(cache_folder, settings.cache_dir))
        return Target(checkpoint, model, kernels, used, identifier)


def make_setup(settings: Settings, target: Target, registry: Registry) -> Setup:
    model, kernels, checkpoint = target.model, target.kernels, target.checkpoint
    backend = SetupBackend(
        target=model,
        checkpoint=(lambda: checkpoint) if checkpoint.module is None else weakref.ref(checkpoint),
        kernels=kernels,
        dtype=settings.dtype,
        dummy=target.checkpoint.dummy,
        identify=target.identify,
        shortlist=Shortlist(model.vocab_size),
        registry=registry,
        hub=HubAccess.of(settings),
        skip_tokenizers=settings.skip_tokenizer_init,
        quantised=checkpoint.quantised or bool(checkpoint.rounding),
    )
    return Setup(None, model, None, settings.max_num_seqs, kernels.device, settings.share_history, backend)


def check_taps(name: str, taps: Any, model: LoadedModel) -> None:
    if not isinstance(taps, tuple):
        raise ConfigError(f"{name}: `taps` must be a tuple of layer numbers, not {taps!r:.80}")
    for tap in taps:
        if tap not in range(model.num_layers + 1):
            raise ConfigError(f"{name} taps hidden state {tap}, but {model.name!r} has only 0 to {model.num_layers}")


def _checked_needs(method: Method, name: str, proposer: Proposer, model: LoadedModel) -> Needs:
    if not isinstance(needs := proposer.needs, Needs):
        raise ConfigError(f"{name}: `needs` must be a forerun.Needs, not {needs!r:.80}")
    if needs.target_kv and (needs.kv_layers or needs.taps or not isinstance(proposer, TensorProposer)):
        raise ConfigError(f"{name}: `target_kv` is for a forerun.TensorProposer with no KV layers or taps of its own")
    if needs.target_kv and (
        recurrent(model.kv_layers) or model._kernels.capturable or isinstance(model.causal_lm, SplitModel)
    ):
        raise ConfigError(f"{name} drafts in the target's KV, which needs a CPU, one rank and no recurrent layers")
    if needs.long_nodes and (needs.probs or isinstance(proposer, TensorProposer)):
        raise ConfigError(f"{name}: `long_nodes` is for drafts that are made on the host, and not sampled; drop it")
    if not (isinstance(options := proposer.RequestOptions, type) and issubclass(options, BaseModel)):
        raise ConfigError(f"{name}: `RequestOptions` must be a pydantic model, not {options!r:.80}")
    for key in (key for key, field in options.model_fields.items() if field.is_required()):
        raise ConfigError(f"{name}: a request may leave out {key!r} of `RequestOptions`; give it a default")
    check_taps(name, needs.taps, model)
    if (method.max_model_len or 0) > (most := min(model.max_context, needs.max_context or model.max_context)):
        problem = f"speculative_config: 'max_model_len' exceeds the {most} that the models allow; lower it"
        raise key_error(problem, "max_model_len")
    return needs


def _check_light(one: LoadedProposer) -> None:
    """Refuse a proposer on standby that would cost the requests that it leaves alone anything."""
    costly = ("taps", "logits", "likeliest", "warm_up", "lookahead", "probs", "kv_layers")
    heavy = [need for need in costly if getattr(one.needs, need)]
    if heavy or isinstance(one.proposer, TensorProposer):
        raise ConfigError(f"it needs {heavy[0] if heavy else 'the device'}, and one on standby is shown only tokens")


def _check_fit(plugin_set: PluginSet) -> None:
    """Refuse proposers whose drafts the acceptor cannot verify."""
    acceptor, proposers = plugin_set.acceptor, plugin_set.proposers
    merged = len(proposers) > 1
    for one in proposers:
        with one.method.choice.blamed():
            if plugin_set.trees and not acceptor.trees:
                what = " and ".join(other.name for other in proposers) + (" together draft" if merged else " drafts")
                raise ConfigError(
                    f"{what} trees, which {plugin_set.acceptor_name} cannot judge as it is set; "
                    "change that, or set 'method' to one that drafts chains"
                )
            if one.needs.probs and merged and not acceptor.follows_picks:
                raise ConfigError(
                    f"{one.name} samples its drafts, which {plugin_set.acceptor_name} cannot judge in a merged tree; "
                    "use it alone, drop its 'draft_sample_method', or drop 'acceptance'"
                )


def backend_of(setup: Setup) -> SetupBackend:
    assert isinstance(setup._backend, SetupBackend)
    return setup._backend


def build_plugin(choice: Choice, setup: Setup, nodes: int | None) -> Any:
    with backend_of(setup).hub.in_force():  # for a `CheckpointInfo` that the plugin makes itself
        return choice.build(dataclasses.replace(setup, num_speculative_tokens=nodes))


def close_plugin(plugin: Plugin) -> None:
    try:
        plugin.close()
    except Exception as error:
        logger.warning("%s failed to close: %s", type(plugin).__name__, describe(error))


def start_plugins(
    setup: Setup, target: Target, selection: Selection, observer_choices: Sequence[Choice], cleanup: ExitStack
) -> PluginSet:
    nodes = selection.num_speculative_tokens

    def start(choice: Choice, nodes: int | None, stack: ExitStack = cleanup) -> tuple[str, Any]:
        plugin = build_plugin(choice, setup, nodes)
        stack.callback(close_plugin, plugin)
        return str(choice.registration), plugin

    def load(method: Method) -> LoadedProposer:
        own_cleanup = cleanup.enter_context(ExitStack())
        name, proposer = start(method.choice, method.num_speculative_tokens, own_cleanup)
        if isinstance(proposer.substitute, Proposer):
            own_cleanup.callback(close_plugin, proposer.substitute)
            proposer = proposer.substitute
        with method.choice.blamed():
            needs = _checked_needs(method, name, proposer, target.model)
        return LoadedProposer(method, name, proposer, needs, own_cleanup)

    acceptor_name, acceptor = start(selection.acceptor, nodes)
    proposers, standby = [*map(load, selection.methods)], []
    for one in selection.standby:
        try:
            loaded = load(Method(one.name, one.choose({}), selection.most_nodes, selection.max_model_len))
            _check_light(loaded)
            standby.append(loaded)
        except ForerunError as error:
            logger.warning("speculation goes without %s, as: %s", one, error)
    observers = {}
    for choice in observer_choices:
        name, observer = start(choice, nodes)
        with choice.blamed():
            check_taps(name, observer.taps, target.model)
        observers[name] = observer
    chains = selection.by_default and not acceptor.trees  # the user did not ask for trees, so cut them, not refuse
    plugin_set = PluginSet(acceptor_name, acceptor, tuple(proposers), observers, nodes, chains, tuple(standby))
    _check_fit(plugin_set)
    return plugin_set
