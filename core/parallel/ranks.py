"""Rank 0's way to have every rank do the same thing at the same time."""

import itertools
import os
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, distributed

from forerun.core.device.graphs import Graph, being_captured
from forerun.core.errors import EngineDeadError, ForerunError, ModelError, describe, logger
from forerun.core.models.shard import Dealt, Shard
from forerun.core.parallel.collectives import TIMEOUT, Group, Member, connect, place_of
from forerun.core.parallel.launcher import LOOPBACK
from forerun.core.parallel.peers import Peers, listen


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Let Ctrl-C wait for the end of a pass, so that the ranks stay in step and a notebook's engine lives on."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pressed: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: pressed.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(*pressed[0])


@contextmanager
def _with_threads(count: int | None) -> Iterator[None]:
    if count in (None, before := torch.get_num_threads()):
        yield
        return
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _close(process: int, peers: Peers, graphs: Mapping[int, Graph], groups: list[Group]) -> None:
    if os.getpid() == process:  # a fork of rank 0 does not own its ranks
        for graph in list(graphs.values()):
            graph.cuda.reset()  # NCCL would wait for it
        peers.close()
        for group in groups:
            group.close()


class Ranks(Shard):
    """All the ranks of one model. They end when it is closed or dropped, or when one of them fails."""

    def __init__(self, size: int, address: str, threads: int | None) -> None:
        """`threads` is rank 0's share of the CPU while the others work too."""
        self.size, self._threads = size, threads
        self.peers = Peers(size, address)
        self.places: list[str] = []  # ranks with the same one share a device's memory
        self.capturable = False
        self._groups: list[Group] = []  # the one group, once it is connected
        self._graphs = weakref.WeakValueDictionary[int, Graph]()
        self._numbers = itertools.count()
        self._dropped = deque[int]()
        self._lock = threading.RLock()
        self.close = weakref.finalize(self, _close, os.getpid(), self.peers, self._graphs, self._groups)

    def connect(self, device: torch.device) -> None:
        """Meet the other ranks, and form a process group with them."""
        peers = self.peers
        peers.accept()
        self.places = [place_of(device), *self.ask("start", kind=device.type)]
        self.capturable = device.type == "cuda" and len(set(self.places)) == self.size
        if device.type == "cuda" and not self.capturable:
            logger.warning("several ranks share a GPU, so they run slowly, over gloo and without CUDA graphs")
        # A rank on this machine may have come over loopback, where those on others could not reach it.
        ends = [channel.socket.getsockname()[0] for channel in peers.orders.values()]
        own = min(ends, key=lambda one: one.startswith(("127.", "::1")), default=LOOPBACK)
        listener = listen(peers.address)
        port = listener.getsockname()[1]
        store = distributed.TCPStore(own, port, is_master=True, timeout=TIMEOUT, master_listen_fd=listener.detach())
        # NCCL chooses its network once for a process, so a program with groups of its own keeps that choice.
        confined = peers.address == LOOPBACK and not distributed.is_initialized()
        self.tell("connect", size=self.size, nccl=self.capturable, confined=confined, port=port, leader=own)
        joining = connect(Member(store, 0, self.size, device, own, confined), self.capturable)
        while not wait([joining], 0.1).done:
            if peers.failure:
                raise ConnectionError(peers.failure)
        self._groups.append(joining.result())
        peers.on_failure.append(self._groups[0].abort)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Report a rank's failure as a reason why the engine cannot start."""
        try:
            yield
        except (ConnectionError, TimeoutError, distributed.DistError) as error:
            raise ModelError(self.peers.blame(f"the ranks cannot reach each other ({describe(error)})")) from None

    def check(self) -> None:
        if self.peers.failure:
            raise EngineDeadError(f"{self.peers.failure}; every rank has been stopped, so start the engine again")

    def number(self, owner: object) -> int:
        """Name something that the other ranks are to keep for as long as `owner` lives here."""
        weakref.finalize(owner, self._dropped.append, number := next(self._numbers))
        return number

    def _send(self, order: dict[str, Any]) -> None:
        order["dropped"] = [self._dropped.popleft() for _ in range(len(self._dropped))]
        for channel in self.peers.orders.values():
            channel.send(order)

    def tell(self, do: str, **arguments: Any) -> None:
        with self._lock:
            self._send({"do": do, **arguments})

    def ask(self, do: str, **arguments: Any) -> list[Any]:
        """Give an order, and wait for each of the other ranks to answer."""
        with self._lock, _interrupt_deferred(), self.starting():
            self._send({"do": do, "reply": True, **arguments})
            return [self.peers.orders[rank].receive() for rank in range(1, self.size)]

    @contextmanager
    def together(self, do: str, tensors: Mapping[str, Tensor], **arguments: Any) -> Iterator[None]:
        """Have the others carry out an order on `tensors`, while the body does rank 0's share of it.

        If a CUDA graph is being captured, they capture their share too, and replay it whenever that graph is replayed.
        """
        layout = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        order = {"do": do, "layout": layout, **arguments}
        if graph := being_captured():
            order["capture"] = number = self.number(graph)
            self._graphs[number] = graph
            graph.escorts.append(partial(self._in_step, {"do": "replay", "graph": number}))
        with self._in_step(order):
            if layout:
                self._groups[0].broadcast(layout, tensors)
            yield

    @contextmanager
    def _in_step(self, order: dict[str, Any]) -> Iterator[None]:
        with self._lock, _interrupt_deferred(), _with_threads(self._threads):
            self.check()
            if not self.close.alive:
                raise ForerunError("this model's engine is closed; make a new one")
            try:
                self._send(order)
                yield
            except ConnectionError:
                self.peers.blame("a rank has stopped answering")
            except Exception as error:
                self.peers.blame(f"rank 0 failed: {describe(error)}")
            except BaseException:
                self.peers.fail("rank 0 was stopped in the middle of a pass")
                raise
            self.check()

    def deal(self, read: Callable[[], Dealt], parts: Sequence[range]) -> Dealt:
        whole = read()
        for rank, channel in self.peers.orders.items():
            channel.send_weight(whole[parts[rank].start : parts[rank].stop])
        return cast(Dealt, whole[parts[0].start : parts[0].stop])

    def gather(self, own: Tensor, parts: Sequence[range], out: Tensor) -> None:
        self._groups[0].gather(own, parts, out)
