"""Shares the device's memory between a step's working space, the KV cache and any recurrent states."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from forerun.core.attention.kv_cache import WindowTable, pages_for
from forerun.core.config.settings import Settings
from forerun.core.device import hardware
from forerun.core.device.hardware import Holding
from forerun.core.errors import ModelError, logger, setting_error
from forerun.core.scheduler.state_snapshots import PER_COMPLETION
from forerun.kernels.interface import BLOCK

FEW_REQUESTS = 8  # a step with more has no long drafts, whose padding would take much memory
_GPU_SHARE = 0.9  # of all its memory
_CPU_SHARE = 0.5  # of the memory that is free once the models are loaded
_CUDA_RESERVE = 768 << 20  # the graphs themselves, compiled kernels, cuBLAS's workspaces and split attention
_WIDTHS_PER_ROW = 32  # a layer's activations and the taps, in hidden sizes
_WINDOW_SHARE = 0.5  # of the cache's memory: more would suit short requests, and less long ones
_STATE_SHARE, _SET_STATE_SHARE = 0.5, 0.75  # of what the models and a step leave; more if max_num_seqs was asked for
_SNAPSHOT_SHARE = 0.25  # of what the states leave
_FEWEST_CHATS = 4  # that snapshots are wanted for, however few run at once


@dataclass(frozen=True)
class Demand:
    """The sizes of the largest step that the scheduler can make."""

    rows: int
    logit_rows: int
    requests: int
    nodes: int
    sampled: bool
    hidden_size: int
    vocab_size: int
    itemsize: int  # of an activation
    long_nodes: int = 0  # the most in a nearly certain chain, in a step of up to `FEW_REQUESTS`

    @property
    def longest(self) -> int:
        return max(self.nodes, self.long_nodes)

    @property
    def _padded_rows(self) -> int:
        usual, long = self.requests * (self.nodes + 1), min(self.requests, FEW_REQUESTS) * (self.long_nodes + 1)
        return max(usual, long) if self.nodes else 0

    @property
    def passing_bytes(self) -> int:
        """The most that a step takes only while it runs."""
        # In vocabulary-sized rows of float32: the output layer's result or the rows gathered for logprobs, and what an
        # acceptor is shown. A sampled draft's distributions are also built, checked and compared.
        logits = 2 * self.logit_rows + self._padded_rows * (5 if self.sampled else 1)
        activations = max(self.rows, self._padded_rows) * self.hidden_size * self.itemsize * _WIDTHS_PER_ROW
        return logits * self.vocab_size * 4 + activations

    def working_bytes(self, device: torch.device) -> int:
        # The raw and processed logits last, and so do the drafts' distributions.
        lasting = (2 * self.logit_rows + self._padded_rows * self.sampled) * self.vocab_size * 4
        if device.type != "cuda":
            return lasting + self.passing_bytes
        # Graphs keep passing memory of their own, beside that of the passes that are not captured.
        return lasting + 2 * self.passing_bytes + _CUDA_RESERVE


class CacheSize(NamedTuple):
    """What an engine's memory affords."""

    tokens: int
    window_tokens: int  # in the layers with a sliding window
    snapshots: int
    context: int


@dataclass(frozen=True)
class _Split:
    """Divides one device's bytes between the pages that are kept for a whole request and those of sliding windows."""

    holding: Holding
    enough: int  # tokens: a whole context for each slot
    least: int = 0  # tokens of windows: those of one request, with a whole chunk
    most: int = 0

    def cost(self, tokens: int) -> int:
        return tokens * self.holding.per_token + min(tokens, self.least) * self.holding.per_window_token

    def tokens(self, size: int) -> int:
        whole, sliding = self.holding.per_token, self.holding.per_window_token
        rest = size - max(self.least * sliding, min(self.most * sliding, int(size * _WINDOW_SHARE)))
        tokens = max(size // (whole + sliding or 1), rest // whole if whole else self.enough * (rest >= 0))
        return tokens // BLOCK * BLOCK

    def window_tokens(self, size: int, tokens: int) -> int:
        affordable = (size - tokens * self.holding.per_token) // (self.holding.per_window_token or 1) // BLOCK * BLOCK
        return min(tokens, self.most, max(self.least, affordable))


def _window_range(settings: Settings, demand: Demand, slack: int, window: int) -> tuple[int, int]:
    """Return `_Split.least` and `most`. For the prefix cache, a slot has room for a second window."""
    ahead = max(2 * (demand.nodes + 1), demand.longest + 1) + slack  # a draft and one queued behind it, or a long one
    windows = 2 * demand.requests + 1 if settings.enable_prefix_caching else demand.requests
    most = windows * WindowTable.most_held(window, ahead) + pages_for(demand.rows)
    return WindowTable.most_held(window, max(demand.rows, ahead)) * BLOCK, most * BLOCK


def _share(settings: Settings, device: torch.device) -> float | None:
    return settings.gpu_memory_utilization or (_GPU_SHARE if device.type == "cuda" else None)


def _allowed(share: float | None, holding: Holding) -> int:
    """The most that the engine may take of a device, with what it has taken."""
    return min(int((share or 1) * holding.total), holding.used + holding.free)


def fit_slots(
    settings: Settings, device: torch.device, holdings: Sequence[Holding], demand_of: Callable[[int], Demand]
) -> int:
    """Lower `max_num_seqs` until its recurrent states leave enough memory for the KV cache and the snapshots."""
    asked, share = settings.max_num_seqs, _share(settings, device)
    part = _SET_STATE_SHARE if "max_num_seqs" in settings.model_fields_set else _STATE_SHARE

    def overflows(slots: int) -> bool:
        working = demand_of(slots).working_bytes(device) if share else 0
        rooms = ((one.per_slot, _allowed(share, one) - one.used - working) for one in holdings if one.per_slot)
        return any(slots * size > part * room for size, room in rooms)

    slots = max(bisect.bisect_left(range(1, asked + 1), True, key=overflows), 1)
    if slots < asked:
        message = "max_num_seqs is lowered from %d to %d, as each completion needs %.1f MB for recurrent state; %s"
        way_out = "for more, lower num_speculative_tokens" + (" or raise gpu_memory_utilization" if share else "")
        logger.warning(message, asked, slots, max(one.per_slot for one in holdings) / 1e6, way_out)
    return slots


def size_cache(
    settings: Settings,
    device: torch.device,
    holdings: Sequence[Holding],
    demand: Demand,
    context: int,
    slack: int,
    window: int | None,
) -> CacheSize:
    """Return what the tightest device affords."""
    sizes = []
    windows = _window_range(settings, demand, slack, window) if window else ()
    # The tightest goes first, so that one warning is enough.
    for holding in sorted(holdings, key=lambda one: one.free / (one.per_token or 1)):
        split = _Split(holding, demand.requests * pages_for(context + slack) * BLOCK, *windows)
        sizes.append(_size_on(settings, device, split, demand, context))
        context = sizes[-1].context
    return CacheSize(*map(min, zip(*sizes, strict=True)))


def _room(settings: Settings, device: torch.device, holding: Holding, demand: Demand, page_bytes: int) -> int:
    """The bytes that the weights, a step and the slots' recurrent states leave."""
    states = demand.requests * holding.per_slot
    if (share := _share(settings, device)) is None:
        what = f"the recurrent state of {demand.requests} completions"
        hardware.require_memory(states, device, what, "lower max_num_seqs or num_speculative_tokens", holding.free)
        return holding.free - states
    allowed, working = _allowed(share, holding), demand.working_bytes(device)
    if (room := allowed - holding.used - working - states) < page_bytes:
        recurrent = f", recurrent states {states / 1e9:.1f} GB" if states else ""
        raise ModelError(
            f"the KV cache does not fit: of the {allowed / 1e9:.1f} GB that gpu_memory_utilization={share} leaves, "
            f"the weights take {holding.used / 1e9:.1f} GB{recurrent} and a step {working / 1e9:.1f} GB; "
            "raise it, or lower max_num_seqs, max_num_batched_tokens or num_speculative_tokens"
        )
    return room


def _snapshots(settings: Settings, holding: Holding, demand: Demand, size: int) -> int:
    """Count the snapshots that are wanted and fit `size` bytes. Without prefix caching they serve only `n` choices."""
    wanted = max(demand.requests, _FEWEST_CHATS) * (PER_COMPLETION if settings.enable_prefix_caching else 1)
    return min(wanted, max(size, 0) // holding.per_snapshot) if holding.per_snapshot else 0


def _size_on(settings: Settings, device: torch.device, split: _Split, demand: Demand, context: int) -> CacheSize:
    holding, shared = split.holding, _share(settings, device) is not None
    room = _room(settings, device, holding, demand, split.cost(BLOCK))
    budget = int(room * (1 if shared else _CPU_SHARE))
    promised = settings.kv_cache_memory_bytes or split.cost(settings.kv_cache_tokens or settings.max_model_len or BLOCK)
    snapshots = _snapshots(settings, holding, demand, min(int(budget * _SNAPSHOT_SHARE), room - promised))
    room, budget = (size - snapshots * holding.per_snapshot for size in (room, budget))

    def require(size: int, what: str, setting: str) -> None:
        way_out = f"lower {setting}, or raise gpu_memory_utilization" if shared else f"lower {setting}"
        hardware.require_memory(size, device, what, way_out, room)

    if tokens := settings.kv_cache_tokens:
        require(split.cost(tokens), f"a KV cache of {tokens} tokens", "kv_cache_tokens")
    elif settings.kv_cache_memory_bytes:
        if not (tokens := split.tokens(budget := settings.kv_cache_memory_bytes)):
            raise setting_error("kv_cache_memory_bytes", f"one page takes {split.cost(BLOCK)} bytes; raise it")
        if settings.max_model_len and split.cost(whole := pages_for(context) * BLOCK) <= budget:
            tokens = max(tokens, whole)
        taken = tokens * holding.per_token + split.window_tokens(budget, tokens) * holding.per_window_token
        require(taken, f"a KV cache of {tokens} tokens", "kv_cache_memory_bytes")
        context = settings.max_model_len or min(context, tokens)
    else:
        affordable = split.tokens(budget)
        if settings.max_model_len or affordable < BLOCK:
            require(split.cost(context), f"the KV cache for a context of {context} tokens", "max_model_len")
            affordable = max(affordable, context)
        elif affordable < context:
            message = "memory limits the context to %d of the model's %d tokens; set max_model_len"
            logger.warning(message, affordable, context)
        tokens = min(affordable, split.enough)
        context = min(context, tokens)
    return CacheSize(tokens, split.window_tokens(budget, tokens), snapshots, context)
