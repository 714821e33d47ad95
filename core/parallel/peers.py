"""The other ranks as rank 0 sees them: it starts them, notices when one dies, and ends them."""

import json
import os
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from forerun.core.errors import logger
from forerun.core.parallel.channel import Channel
from forerun.core.parallel.launcher import LOOPBACK, PATIENCE

_GRACE_SECONDS = 5
_QUIET_SECONDS = 60  # before a wait for a rank is reported


def listen(address: str) -> socket.socket:
    """Listen on a free port: on loopback, unless ranks on other machines are to reach this one at `address`."""
    if address == LOOPBACK:
        return socket.create_server((LOOPBACK, 0))
    return socket.create_server(("", 0), family=socket.getaddrinfo(address, None)[0][0])


class Peers:
    """The connections to the other ranks, and their processes if this one started them.

    Each has a channel for orders and a lifeline. A lifeline is silent until one end leaves, with last words or none.
    """

    def __init__(self, size: int, address: str) -> None:
        self.size, self.address = size, address
        self.orders: dict[int, Channel] = {}
        self.failure = ""  # what became of the first rank to fail
        self.failed = threading.Event()
        self.on_failure: list[Callable[[], None]] = []
        self._lifelines: dict[int, Channel] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._listener = listen(address)
        self.invitation = {"port": self._listener.getsockname()[1], "token": secrets.token_hex(16)}
        self._watcher = threading.Thread(target=self._watch, name="forerun-ranks", daemon=True)
        self._ending = threading.Lock()  # taken for good by whatever comes first, a failure or `close`

    def start(self, devices: Sequence[torch.device], threads: int) -> None:
        """Start a process for each device after the first. It runs none of the caller's code."""
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        for rank, device in list(enumerate(devices))[1:]:
            self._processes[rank] = process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.follower"],
                stdin=subprocess.PIPE,
                env=os.environ
                | {"PYTHONPATH": paths, "OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)},
                start_new_session=True,  # Ctrl-C is for rank 0, which may want to finish its requests
            )
            own = {"rank": rank, "address": self.address, "device": str(device)}
            with suppress(OSError), process.stdin or open(os.devnull, "wb") as pipe:
                pipe.write(json.dumps(self.invitation | own).encode())

    def accept(self) -> None:
        """Wait for every rank to connect, and watch them from then on."""
        began, warned = time.monotonic(), False
        self._listener.settimeout(0.1)
        with self._listener:
            while absent := set(range(1, self.size)) - (self.orders.keys() & self._lifelines.keys()):
                for rank in (rank for rank, process in self._processes.items() if process.poll() is not None):
                    self.fail(self._fate_of(rank))
                late = f"rank {min(absent)} has not arrived; under a launcher, every rank must make the engine"
                if (waited := time.monotonic() - began) > PATIENCE.total_seconds():
                    self.fail(late)
                elif waited > _QUIET_SECONDS and not warned:
                    logger.warning("still waiting, as %s", late)
                    warned = True
                if self.failure:
                    raise ConnectionError(self.failure)
                with suppress(TimeoutError):
                    self._greet(Channel(self._listener.accept()[0]))
        if self._lifelines:
            self._watcher.start()

    def _greet(self, channel: Channel) -> None:
        channel.socket.settimeout(_GRACE_SECONDS)
        with suppress(Exception):  # anything on the machine may connect to a port
            token, rank, is_lifeline = channel.receive()
            if secrets.compare_digest(token, self.invitation["token"]):
                channel.socket.settimeout(None)
                (self._lifelines if is_lifeline else self.orders)[rank] = channel
                return
        channel.socket.close()

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, lifeline in self._lifelines.items():
                selector.register(lifeline.socket, selectors.EVENT_READ, rank)
            rank = selector.select()[0][0].data
        if not self._ending.locked():
            try:
                self.fail(f"rank {rank} failed: {self._lifelines[rank].receive()}")
            except OSError:
                self.fail(self._fate_of(rank))

    def _fate_of(self, rank: int) -> str:
        status = None
        with suppress(KeyError, subprocess.TimeoutExpired):
            status = self._processes[rank].wait(_GRACE_SECONDS)
        if status is None:
            return f"rank {rank} has died or cannot be reached; see its own log"
        name = f"rank {rank} (process {self._processes[rank].pid})"
        if status >= 0:
            return f"{name} exited with status {status}; see what it wrote to standard error"
        advice = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        return f"{name} was ended by signal {-status} ({signal.strsignal(-status)}){advice}"

    def fail(self, reason: str) -> None:
        """End every rank, which also frees a thread that waits for one. Only the first reason is kept."""
        if self._ending.acquire(blocking=False):
            self.failure = reason
            self._dismiss()
            self.failed.set()
            for callback in self.on_failure:
                callback()

    def blame(self, reason: str) -> str:
        """Return why an exchange broke off. A rank's death, which is noticed a little later, comes before `reason`."""
        self.failed.wait(_GRACE_SECONDS)
        self.fail(reason)
        return self.failure or reason

    def _dismiss(self) -> None:
        for channel in (*self._lifelines.values(), *self.orders.values()):
            channel.hang_up()
        for process in self._processes.values():
            process.kill()  # it holds nothing that must be saved
        for process in self._processes.values():
            process.wait()

    def close(self) -> None:
        if self._ending.acquire(blocking=False):
            for lifeline in self._lifelines.values():
                with suppress(OSError):
                    lifeline.send("goodbye")
        self._dismiss()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join(_GRACE_SECONDS)
        for one in (self._listener, *(one.socket for one in (*self._lifelines.values(), *self.orders.values()))):
            one.close()
