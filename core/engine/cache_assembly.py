"""Counts what an engine's caches take of each device, and makes the tables that the memory affords."""

from collections.abc import Sequence

from forerun.core.attention.kv_cache import BlockTable, WindowTable, count_cache, pages_for, widest_window
from forerun.core.config.settings import Settings
from forerun.core.device import hardware
from forerun.core.device.hardware import Holding
from forerun.core.registry.plugin_set import Target
from forerun.core.worker.memory import Demand, size_cache
from forerun.kernels.interface import BLOCK, KVShape

_KEPT_BYTES = 256 << 20  # on a CPU, cached prefixes take no fresh memory beyond this, unless the cache has been sized
_KEPT_WINDOWS = 2  # however large they are: the one at the end of a prompt, and the one at the end of its reply


def holdings_of(target: Target, used: int, drafters: Sequence[Sequence[KVShape]]) -> list[Holding]:
    """Describe each device that the engine is on. Rank 0 has `used` bytes, and the drafters' caches."""
    model, kernels, split = target.model, target.kernels, target.split
    window = widest_window(model.kv_layers, model.max_context)
    if split:
        by_rank = split.holdings(used)
    else:
        by_rank = [Holding(hardware.total_bytes(kernels.device), hardware.free_bytes(kernels.device), used)]
    for rank, holding in enumerate(by_rank):
        own = split.architecture.kv_layers(rank, len(by_rank)) if split else model.kv_layers
        count_cache(holding, own, kernels, window)
        for layers in drafters:
            if not rank or layers == model.kv_layers:  # one that may run the target has pages on every rank
                count_cache(holding, own if rank else layers, kernels)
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
        self.blocks = BlockTable(pages_for(size.tokens), *shape, self._kept(whole * BLOCK))
        self.windows = None
        if window:
            kept = self._kept(sliding * BLOCK, _KEPT_WINDOWS * WindowTable.most_held(window, 0))
            self.windows = WindowTable(window, pages_for(size.window_tokens), *shape, kept)

    def _kept(self, size: int, fewest: int = 1) -> int | None:
        """Count the things of `size` bytes that the prefix cache may take fresh memory for, if there is a limit."""
        return max(_KEPT_BYTES // size, fewest) if self._sparing and size else None
