"""Counts what an engine's caches take of each device, and makes the tables that the memory affords."""

from collections.abc import Sequence
from functools import partial

from forerun.core.api.proposer import Needs
from forerun.core.attention.kv_cache import BlockTable, PagedKV, WindowTable, count_cache, pages_for, widest_window
from forerun.core.attention.states import StateRoom, bytes_per_state
from forerun.core.config.settings import Settings
from forerun.core.device import hardware
from forerun.core.device.hardware import Holding
from forerun.core.errors import logger
from forerun.core.registry.plugin_set import LoadedProposer, Target
from forerun.core.scheduler.cache_manager import CacheManager
from forerun.core.scheduler.prefix_cache import Drafter, PrefixCache
from forerun.core.scheduler.state_snapshots import PER_COMPLETION, StateSnapshots
from forerun.core.spec_decode.device_drafter import DeviceDrafter
from forerun.core.spec_decode.own_cache import OwnCache
from forerun.core.worker.memory import Demand, size_cache
from forerun.kernels.interface import BLOCK, Kernels

_KEPT_BYTES = 256 << 20  # on a CPU, cached prefixes take no fresh memory beyond this, unless the cache has been sized
_STATE_GROWTH = 1.25  # a recurrent layer keeps the inputs of every node, in every slot
_KEPT_WINDOWS = 2  # however large they are: the one at the end of a prompt, and the one at the end of its reply


def affordable_nodes(target: Target, nodes: int, wanted: int) -> int:
    """Return the longest draft, from `nodes` to `wanted`, that adds little to each slot's recurrent state."""

    def size(count: int) -> int:
        return bytes_per_state(target.model.kv_layers, StateRoom(count), target.kernels)

    return next((count for count in range(wanted, nodes, -1) if size(count) <= _STATE_GROWTH * size(nodes)), nodes)


def holdings_of(target: Target, used: int, demand: Demand, proposers: Sequence[LoadedProposer]) -> list[Holding]:
    """Describe each device that the engine is on. Rank 0 has `used` bytes, and the proposers' caches."""
    model, kernels, split = target.model, target.kernels, target.split
    window = widest_window(model.kv_layers, model.max_context)
    if split:
        by_rank = split.holdings(used)
    else:
        by_rank = [Holding(hardware.total_bytes(kernels.device), hardware.free_bytes(kernels.device), used)]
    for rank, holding in enumerate(by_rank):
        own = split.architecture.kv_layers(rank, len(by_rank)) if split else model.kv_layers
        count_cache(holding, own, StateRoom(demand.longest), kernels, window)
        holding.per_snapshot += bytes_per_state(own, StateRoom(demand.longest), kernels)
        for one in proposers:
            layers, room = one.needs.kv_layers, DeviceDrafter.room(min(one.max_nodes, demand.nodes), one.needs)
            if not rank or layers == model.kv_layers:  # one that may run the target has pages on every rank
                count_cache(holding, own if rank else layers, room, kernels)
    return list({id(holding): holding for holding in by_rank}.values())


class Tables:
    """An engine's block tables, and the sizes that come with them."""

    def __init__(
        self, settings: Settings, target: Target, holdings: Sequence[Holding], demand: Demand, lookahead: int
    ) -> None:
        model, device = target.model, target.kernels.device
        window = widest_window(model.kv_layers, model.max_context)
        self.size = size = size_cache(settings, device, holdings, demand, model.max_context, lookahead, window)
        whole, sliding = sum(one.per_token for one in holdings), sum(one.per_window_token for one in holdings)
        self.bytes_per_token = max(whole + sliding * pages_for(size.window_tokens) // pages_for(size.tokens), 1)
        sized = settings.kv_cache_tokens or settings.kv_cache_memory_bytes or settings.gpu_memory_utilization
        self._sparing = not sized and device.type == "cpu"
        shape = (demand.requests, size.context + lookahead, device)
        self._new_table = partial(BlockTable, pages_for(size.tokens), *shape)
        self._kept_pages = self._kept(whole * BLOCK)
        self.blocks = self._new_table(self._kept_pages)
        self.room = StateRoom(demand.longest, spare=size.snapshots)
        self._kept_snapshots = self._kept(sum(one.per_snapshot for one in holdings), PER_COMPLETION)
        self._model, self._across_requests = model.causal_lm, settings.enable_prefix_caching
        self.windows = None
        if window:
            kept = self._kept(sliding * BLOCK, _KEPT_WINDOWS * WindowTable.most_held(window, 0))
            self.windows = WindowTable(window, pages_for(size.window_tokens), *shape, kept)

    def manager(self, kv: PagedKV, drafters: Sequence[Drafter], caching: bool) -> CacheManager:
        """Make the scheduler's view of the target's cache `kv`. Without `caching`, no pages are ever shared."""
        snapshots = None
        if kv.states and self.room.spare:
            spares = range(kv.states.spare(0), kv.states.spare(self.room.spare))
            snapshots = StateSnapshots(partial(self._model.copy_state, kv), spares, self._kept_snapshots)
        elif kv.states:
            logger.warning("no snapshot of the recurrent state fits, so no prefix is cached; lower max_num_seqs")
            caching = False
        prefix_cache = PrefixCache(self.blocks, self.windows, snapshots, drafters, self._across_requests)
        return CacheManager(self.blocks, self.windows, prefix_cache if caching else None)

    def own_cache(self, needs: Needs, nodes: int, rows: int, kernels: Kernels) -> OwnCache:
        """Make a proposer's `kv_cache`. It takes what `holdings_of` has counted for the proposer's layers."""
        blocks = self._new_table(self._kept_pages if self._across_requests else 0)
        return OwnCache(needs.kv_layers, blocks, kernels, DeviceDrafter.room(nodes, needs), rows, self._across_requests)

    def _kept(self, size: int, fewest: int = 1) -> int | None:
        """Count the things of `size` bytes that the prefix cache may take fresh memory for, if there is a limit."""
        return max(_KEPT_BYTES // size, fewest) if self._sparing and size else None
