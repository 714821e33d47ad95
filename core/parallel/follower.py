"""A rank above 0. It holds a share of a model, and carries out rank 0's orders until it is let go."""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, distributed

from forerun.core.attention.kv_cache import BlockTable, PagedKV, WindowTable
from forerun.core.attention.states import StateRoom
from forerun.core.config.settings import Settings
from forerun.core.device import hardware
from forerun.core.device.graphs import Graph, capture
from forerun.core.errors import ForerunError, ModelError, describe
from forerun.core.models.native import families  # noqa: F401 (it defines the layers that `from_json` builds)
from forerun.core.models.native.architecture import from_json
from forerun.core.models.native.model import NativeModel
from forerun.core.models.shard import Dealt, Shard
from forerun.core.parallel.channel import Channel
from forerun.core.parallel.collectives import TIMEOUT, Group, Member, connect, place_of
from forerun.core.parallel.launcher import Launch
from forerun.kernels.interface import SLOT, AttentionMetadata, Kernels

_GRACE_SECONDS = 3


class _Follower(Shard):
    """One rank's share of a model. Each order names one of the public methods, and holds its arguments."""

    _group: Group
    _kernels: Kernels
    _model: NativeModel

    def __init__(self, orders: Channel, rank: int, device: torch.device) -> None:
        self._orders, self.rank, self._device = orders, rank, device
        self._caches: dict[int, PagedKV] = {}
        self._graphs: dict[int, Graph] = {}
        self._used = 0  # bytes of the device's memory that loading took

    def serve(self) -> NoReturn:
        while True:
            order = self._orders.receive()
            for number in order.pop("dropped"):
                self._caches.pop(number, None)
                self._graphs.pop(number, None)
            if (number := order.pop("capture", None)) is None:
                self._carry_out(**order)
                continue
            with capture(self._device, next(iter(self._graphs.values()), None)) as self._graphs[number]:
                self._carry_out(**order)

    def _carry_out(self, do: str, reply: bool = False, layout: Any = None, **arguments: Any) -> None:
        result = getattr(self, do)(**arguments, **self._group.broadcast(layout, {}) if layout else {})
        if reply:
            self._orders.send(result)

    def leave(self) -> None:
        self._graphs.clear()
        if hasattr(self, "_group"):
            self._group.close()

    def deal(self, read: Callable[[], Dealt], parts: Sequence[range]) -> Dealt:
        return cast(Dealt, self._orders.receive_weight())

    def gather(self, own: Tensor, parts: Sequence[range], out: Tensor) -> None:
        self._group.gather(own, parts, out)

    def start(self, kind: str) -> str:
        if kind != self._device.type:
            raise ModelError(f"it runs on {self._device.type}, and rank 0 on {kind}; give them the same `device`")
        return place_of(self._device)

    def connect(self, size: int, nccl: bool, confined: bool, port: int, leader: str) -> None:
        own, peer = self._orders.socket.getsockname()[0], self._orders.socket.getpeername()[0]
        store = distributed.TCPStore(peer, port, timeout=TIMEOUT)
        beside_leader = own == peer or own.startswith("127.")
        member = Member(store, self.rank, size, self._device, leader if beside_leader else own, confined)
        self._group = connect(member, nccl).result()
        self.size = size

    def load(
        self, architecture: Any, itemsize: float, kernels: dict[str, Any], max_context: int, max_rows: int
    ) -> None:
        before, described = hardware.used_bytes(self._device), from_json(architecture)
        size = int(described.weights(self.rank, self.size) * itemsize)
        hardware.require_memory(size, self._device, "its share of the model", "choose a smaller model, or more ranks")
        self._kernels = hardware.make_kernels(device=self._device, **kernels)
        self._model = NativeModel(described, None, self._kernels, max_context, max_rows, self)
        self._used = hardware.used_bytes(self._device) - before

    def memory(self) -> tuple[int, int, int]:
        return hardware.total_bytes(self._device), hardware.free_bytes(self._device), self._used

    def allocate(
        self,
        cache: int,
        pages: int,
        slots: int,
        max_entries: int,
        windows: tuple[int, int] | None,
        room: dict[str, int],
    ) -> None:
        blocks = BlockTable(pages, slots, max_entries, self._device)
        sliding = WindowTable(*windows, slots, max_entries, self._device) if windows else None
        shapes = self._model.architecture.kv_layers(self.rank, self.size)
        self._caches[cache] = PagedKV(shapes, blocks, self._kernels, sliding, StateRoom(**room))

    def decode(self, cache: int, pages: Tensor, logits: int, logit_rows: Tensor | None = None, **rows: Any) -> None:
        kv, window_pages = self._caches[cache], rows.pop("window_pages")
        kv.blocks.table.index_copy_(0, rows["segments"][:, SLOT], pages)
        if kv.windows:
            kv.windows.table.index_copy_(0, rows["segments"][:, SLOT], window_pages)
        for name, buffer in self._model.embedded(len(rows["slots"])).items():
            buffer.copy_(rows.pop(name))
        out = pages.new_empty(logits, self._model.vocab_size, dtype=torch.float32) if logits else None
        self._model.decode(AttentionMetadata(block_table=kv.blocks.table, **rows), kv, logit_rows, out, {})

    def head(self, hidden: Tensor) -> None:
        self._model.head(hidden)

    def copy_accepted_kv(self, cache: int, segments: Tensor, path: Tensor, lengths: Tensor) -> None:
        self._caches[cache].copy_accepted(segments, path, lengths)

    def copy_state(self, cache: int, source: int, target: int) -> None:
        self._model.copy_state(self._caches[cache], source, target)

    def replay(self, graph: int) -> None:
        self._graphs[graph].replay()


def _dial(invitation: dict[str, Any], is_lifeline: bool) -> Channel:
    channel = Channel(socket.create_connection((invitation["address"], invitation["port"])))
    channel.send([invitation["token"], invitation["rank"], is_lifeline])
    return channel


def _follow(invitation: dict[str, Any], device: torch.device, abandon: Callable[[str], NoReturn]) -> None:
    """Serve one model until rank 0 says goodbye. Anything else ends in `abandon`, even if this thread is stuck."""

    def watch() -> None:
        try:
            lifeline.receive()
        except OSError:
            abandon("rank 0 has died, or has stopped because another rank did")

    try:
        lifeline, orders = _dial(invitation, True), _dial(invitation, False)
    except OSError as error:
        abandon(f"cannot reach rank 0 at {invitation['address']} ({describe(error)}); allow any port between the ranks")
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    follower = _Follower(orders, invitation["rank"], device)
    try:
        with hardware.current(device), torch.no_grad():
            follower.serve()
    except Exception as error:
        # If another rank has gone, rank 0 is about to say so, and must not take this one for the cause.
        watcher.join(_GRACE_SECONDS if isinstance(error, ConnectionError) else 0)
        if watcher.is_alive():
            words = str(error) if isinstance(error, ForerunError) else describe(error)
            with suppress(OSError):
                lifeline.send(words)
            abandon(words)
    follower.leave()
    lifeline.socket.close()
    orders.socket.close()


def follow_if_launched(settings: Settings) -> Launch | None:
    """Return any launch on rank 0. On another launched rank, serve each model that rank 0 loads, and exit with it."""
    if (launch := Launch.of(settings)) is None or launch.rank == 0:
        return launch

    def abandon(reason: str) -> NoReturn:
        print(f"error on rank {launch.rank}: {reason}", file=sys.stderr, flush=True)
        os._exit(1)

    device, threads = launch.device(settings), []
    hardware.fit_threads()
    for invitation in launch.invitations():
        threads.append(threading.Thread(target=_follow, args=(invitation, device, abandon), daemon=True))
        threads[-1].start()
    for thread in threads:
        thread.join()
    sys.exit(0)


def _outlive_no_parent(parent: int) -> None:
    """A fork of rank 0 would keep the lifeline open after rank 0's death."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_outlive_no_parent, args=[os.getppid()], daemon=True).start()
    _given = json.loads(sys.stdin.read() or sys.exit(1))
    _follow(_given, torch.device(_given["device"]), lambda _: os._exit(1))
