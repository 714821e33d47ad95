"""Moves a pass's tensors between ranks, with NCCL or gloo. The process groups are private to one model."""

import math
import os
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from forerun.core.device import hardware
from forerun.core.errors import describe
from forerun.kernels.interface import cdiv

Layout = Mapping[str, tuple[torch.dtype, Sequence[int]]]  # the dtype and shape of each tensor in a broadcast
TIMEOUT = timedelta(minutes=10)  # for a rank that hangs in a pass; an idle one waits in no collective
_ABORT_SECONDS = 10
_ALIGNMENT = 16  # bytes; Triton would compile a kernel again for a tensor that is less aligned


class ExchangeError(ConnectionError):
    """A collective has failed, as it does when another rank has gone."""


@dataclass(frozen=True)
class Member:
    """What a rank needs to join a group."""

    store: Any
    rank: int
    size: int
    device: torch.device
    address: str  # at which the others reach it
    confined: bool  # NCCL is to listen only on loopback


class Group(ABC):
    """One rank's end of the collectives."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self._device = backend, device
        self.rank, self.size = backend.rank(), backend.size()

    def broadcast(self, layout: Layout, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give every rank the `tensors` of rank 0, in one exchange."""
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in layout.values()]
        rooms = [cdiv(size, _ALIGNMENT) * _ALIGNMENT for size in sizes]
        packed = torch.empty(sum(rooms), dtype=torch.uint8, device=self._device)
        views = {
            name: room[:size].view(dtype).view(shape)
            for (name, (dtype, shape)), size, room in zip(layout.items(), sizes, packed.split(rooms), strict=True)
        }
        for name, tensor in tensors.items():
            views[name].copy_(tensor)
        self._broadcast(packed)
        return views

    @abstractmethod
    def gather(self, own: Tensor, parts: Sequence[range], out: Tensor) -> None:
        """As `Shard.gather`."""

    @abstractmethod
    def _broadcast(self, data: Tensor) -> None: ...

    def abort(self) -> None:  # noqa: B027
        """Wake a device that waits for a rank that has gone. Any thread may call it, once. It does not wait."""

    def close(self) -> None:
        """Let go of the connections."""
        self._backend = None


class GlooGroup(Group):
    """Collectives through the host's memory. Direct messages take half the time of gloo's own all-gather."""

    def _exchange(self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor]) -> None:
        try:
            works = [self._backend.recv([tensor], rank, 0) for rank, tensor in received.items()]
            works += [self._backend.send([tensor], rank, 0) for rank, tensor in sent.items()]
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise ExchangeError("another rank has stopped answering") from error

    def _broadcast(self, data: Tensor) -> None:
        if self.rank:
            self._exchange({}, {0: (staged := data.cpu())})
            data.copy_(staged)
        else:
            self._exchange(dict.fromkeys(range(1, self.size), data.cpu()), {})

    def gather(self, own: Tensor, parts: Sequence[range], out: Tensor) -> None:
        staged = own.cpu()
        others = {rank: staged.new_empty(len(own), len(part)) for rank, part in enumerate(parts) if rank != self.rank}
        self._exchange(dict.fromkeys(others, staged), others)
        torch.cat([others.get(rank, own).to(out.device) for rank in range(self.size)], 1, out=out)


class NcclGroup(Group):
    """Collectives that are queued on the GPU's current stream, so that a CUDA graph can hold them."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        super().__init__(backend, device)
        # NCCL frees the device at once, but returns only when the graphs that hold its collectives are gone.
        self._aborting = threading.Thread(target=backend.abort, daemon=True)

    def _run(self, collective: Any, options: Any, *tensors: Any) -> None:
        options.asyncOp = False
        if (work := collective(*tensors, options)) is not None:
            work.wait()  # it is the stream that waits, not the host

    def _broadcast(self, data: Tensor) -> None:
        self._run(self._backend.broadcast, distributed.BroadcastOptions(), [data])

    def gather(self, own: Tensor, parts: Sequence[range], out: Tensor) -> None:
        width = max(map(len, parts))
        even = width * self.size == out.shape[1]
        in_place = even and len(out) == 1
        whole = (out if in_place else own.new_empty(self.size * len(own), width)).view(self.size, len(own), width)
        padded = own if own.shape[1] == width else functional.pad(own, (0, width - own.shape[1]))
        options = distributed.distributed_c10d.AllgatherOptions()
        self._run(self._backend._allgather_base, options, whole.view(-1), padded.view(-1))
        if not even:
            torch.cat([piece[:, : len(part)] for piece, part in zip(whole, parts, strict=True)], 1, out=out)
        elif not in_place:
            out.view(len(own), self.size, width).copy_(whole.transpose(0, 1))

    def abort(self) -> None:
        self._aborting.start()

    def close(self) -> None:
        """The graphs that hold its collectives must be gone."""
        if self._aborting.ident is None:
            self._backend.abort()
        else:
            self._aborting.join(_ABORT_SECONDS)
        super().close()


@contextmanager
def _default_variable(name: str, value: str | None) -> Iterator[None]:
    if value is None or name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)


def _connect_nccl(member: Member) -> Group:
    device, size = member.device, member.size
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = TIMEOUT
    with hardware.current(device), _default_variable("NCCL_SOCKET_IFNAME", "lo" if member.confined else None):
        group = NcclGroup(distributed.ProcessGroupNCCL(member.store, member.rank, size, options), device)
        # NCCL connects at its first use, which a graph could not hold.
        group.broadcast({"first": (torch.uint8, [1])}, {})
        parts = [range(one, one + 1) for one in range(size)]
        group.gather(torch.zeros(1, 1, device=device), parts, torch.zeros(1, size, device=device))
        torch.cuda.synchronize(device)
    return group


def _connect_gloo(member: Member) -> Group:
    # gloo's thread polls a lock that a sender holds. If waking it preempts the sender, as happens when no core is
    # idle, an exchange takes a whole time slice. It inherits this thread's policy, under which waking preempts nothing.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [gloo.create_device(hostname=member.address)], TIMEOUT, 1
    return GlooGroup(gloo(member.store, member.rank, member.size, options), member.device)


def connect(member: Member, nccl: bool) -> Future[Group]:
    """Join the group, on a thread of its own, as nothing can interrupt that."""

    def join() -> None:
        try:
            joined.set_result((_connect_nccl if nccl else _connect_gloo)(member))
        except Exception as error:
            joined.set_exception(ExchangeError(describe(error)))

    joined = Future[Group]()
    threading.Thread(target=join, daemon=True).start()
    return joined


def place_of(device: torch.device) -> str:
    """Name a device so that ranks on several machines can tell whether they share it."""
    if device.type != "cuda":
        return socket.gethostname()
    # NCCL takes ranks with different host ids to be on different machines, and so on different GPUs.
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"
