"""Rank 0's share of a model, which looks to the engine and to plugins like the whole."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from forerun.core.attention.kv_cache import BlockTable, PagedKV, WindowTable
from forerun.core.attention.states import StateRoom
from forerun.core.device import hardware
from forerun.core.device.hardware import Holding
from forerun.core.errors import setting_error
from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.loader.files import failing_as
from forerun.core.models.causal_lm import as_rows
from forerun.core.models.native.architecture import Architecture, to_json
from forerun.core.models.native.families import describe
from forerun.core.models.native.model import NativeModel, open_source
from forerun.core.parallel.launcher import LOOPBACK, Launch
from forerun.core.parallel.ranks import Ranks
from forerun.kernels.interface import SLOT, AttentionMetadata, Kernels

_SETTING = "tensor_parallel_size"


def _divisible(checkpoint: Checkpoint, size: int) -> Architecture:
    if not (described := describe(checkpoint)):
        raise setting_error(
            _SETTING,
            f"{checkpoint.name!r} runs on transformers' code, which cannot be split; set it to 1, or choose "
            "an unmodified model of a native family, such as Llama, Qwen or Gemma 3",
        )
    if size > (most := described.most_ranks):
        problem = f"each rank needs an attention head, and {checkpoint.name!r} has enough for {most}; lower it"
        raise setting_error(_SETTING, problem)
    return described


def _own_devices(first: torch.device, size: int) -> list[torch.device]:
    if first.type != "cuda":
        return [first] * size
    if first.index + size > (count := torch.cuda.device_count()):
        problem = f"{size} ranks need a GPU each, from {first} on, and PyTorch finds {count} in all"
        raise setting_error(_SETTING, f"{problem}; lower it, or span several machines with torchrun")
    return [torch.device("cuda", first.index + rank) for rank in range(size)]


@contextmanager
def started_ranks(
    size: int, checkpoint: Checkpoint, device: torch.device, launch: Launch | None
) -> Iterator[Ranks | None]:
    """Start any other ranks, or call those of a `launch`. They end if the body fails."""
    if size == 1:
        yield None
        return
    if not distributed.is_available():
        raise setting_error(_SETTING, "this build of PyTorch has no torch.distributed; set it to 1")
    _divisible(checkpoint, size)
    devices = [] if launch else _own_devices(device, size)
    threads = max(torch.get_num_threads() // size, 1)
    ranks = Ranks(size, launch.address if launch else LOOPBACK, None if launch or device.type != "cpu" else threads)
    with ExitStack() as on_error:
        on_error.callback(ranks.close)
        if launch:
            launch.invite(ranks.peers.invitation)
        ranks.peers.start(devices, threads)
        yield ranks
        on_error.pop_all()


class SplitModel(NativeModel):
    """A model on several ranks. A pass's inputs reach the others as tensors, and only its shapes as an order."""

    def __init__(
        self,
        ranks: Ranks,
        checkpoint: Checkpoint,
        dtype: str,
        kernels: Kernels,
        recipe: dict[str, Any],  # what `make_kernels` made `kernels` from
        max_context: int,
        max_rows: int,
    ) -> None:
        with failing_as(f"cannot load model {checkpoint.name!r}"), ranks.starting():
            ranks.connect(kernels.device)
            here = [rank for rank, place in enumerate(ranks.places) if place == ranks.places[0]]
            described = _divisible(checkpoint, ranks.size)
            described, source = open_source(described, checkpoint, dtype, kernels, max_context, ranks.size, here)
            limits = {"max_context": max_context, "max_rows": max_rows}
            ranks.tell("load", architecture=to_json(described), itemsize=source.itemsize, kernels=recipe, **limits)
            super().__init__(described, source, kernels, max_context, max_rows, ranks)
            ranks.ask("memory")  # which a rank answers only once it has loaded
        self.ranks = ranks
        self._caches = weakref.WeakKeyDictionary[PagedKV, int]()

    def open_cache(
        self, blocks: BlockTable, windows: WindowTable | None, room: StateRoom
    ) -> tuple[PagedKV, Callable[[Tensor, Tensor, Tensor], None]]:
        """Allocate a KV cache on every rank. Return rank 0's pages, and `copy_accepted_kv` for them all."""
        self._twin(kv := PagedKV(self.architecture.kv_layers(0, self.ranks.size), blocks, self._kernels, windows, room))
        return kv, partial(self._copy_accepted_kv, kv)

    def holdings(self, used: int) -> list[Holding]:
        """Describe each rank's device, given that rank 0 has `used` bytes. Ranks on one device get the same object."""
        device = self._kernels.device
        readings = [(hardware.total_bytes(device), hardware.free_bytes(device), used), *self.ranks.ask("memory")]
        found: dict[str, Holding] = {}
        for place, (total, free, taken) in zip(self.ranks.places, readings, strict=True):
            found.setdefault(place, Holding(total, free, 0)).used += taken
        return [found[place] for place in self.ranks.places]

    def _twin(self, kv: PagedKV) -> int:
        """Have the other ranks allocate their heads' pages of a cache, unless they have. Return its number."""
        if kv not in self._caches:
            number, blocks = self.ranks.number(kv), kv.blocks
            sizes = {"pages": blocks.pages, "slots": len(blocks.table) - 1, "max_entries": blocks.max_entries}
            windows = kv.windows and (kv.windows.window, kv.windows.pages)
            self.ranks.ask("allocate", cache=number, windows=windows, room=vars(kv.room), **sizes)
            self._caches[kv] = number
        return self._caches[kv]

    def decode(
        self,
        rows: AttentionMetadata,
        kv: PagedKV,
        logit_rows: Tensor | None,
        logits: Tensor | None,
        tapped: dict[int, Tensor],
    ) -> None:
        given = vars(rows) | {"logit_rows": logit_rows} | self.embedded(len(rows.slots))
        del given["block_table"]  # only the rows of this pass's requests are sent
        given["pages"] = rows.block_table.index_select(0, rows.segments[:, SLOT])
        given["window_pages"] = kv.windows and kv.windows.table.index_select(0, rows.segments[:, SLOT])
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        plain = {name: value for name, value in given.items() if name not in tensors}
        count = 0 if logits is None else len(logits)
        with self.ranks.together("decode", tensors, cache=self._twin(kv), logits=count, **plain):
            super().decode(rows, kv, logit_rows, logits, tapped)

    def head(self, hidden: Tensor) -> Tensor:
        if not len(rows := as_rows(self._kernels, hidden, self.hidden_size)):
            return super().head(hidden)
        with self.ranks.together("head", {"hidden": rows}):
            return super().head(rows).view(*hidden.shape[:-1], self.vocab_size)

    def _copy_accepted_kv(self, kv: PagedKV, segments: Tensor, path: Tensor, lengths: Tensor) -> None:
        tensors = {"segments": segments, "path": path, "lengths": lengths}
        with self.ranks.together("copy_accepted_kv", tensors, cache=self._twin(kv)):
            kv.copy_accepted(segments, path, lengths)

    def copy_state(self, kv: PagedKV, source: int, target: int) -> None:
        with self.ranks.together("copy_state", {}, cache=self._twin(kv), source=source, target=target):
            super().copy_state(kv, source, target)
