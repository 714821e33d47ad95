"""Ranks that a launcher such as torchrun has started, which find each other through its store."""

import atexit
import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
from torch import distributed

from forerun.core.config.settings import Settings
from forerun.core.device import hardware
from forerun.core.errors import describe, setting_error

LOOPBACK = "127.0.0.1"
PATIENCE = timedelta(minutes=30)  # for a rank that is still busy with the script's earlier lines
_POLL_SECONDS = 0.2
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@cache
def _open_store(rank: int, port: str) -> Any:
    """Connect to the launcher's store, once. Rank 0 notes its end there, so that the others leave with it."""
    try:
        store = next(distributed.rendezvous("env://", timeout=PATIENCE))[0]
    except (RuntimeError, ValueError) as error:
        problem = f"the ranks cannot meet on port {port} ({describe(error)}); check MASTER_ADDR and MASTER_PORT"
        raise setting_error("tensor_parallel_size", problem) from error
    store = distributed.PrefixStore(f"forerun/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if rank == 0:
        atexit.register(_note_end, store, os.getpid())
    return store


def _note_end(store: Any, process: int) -> None:
    if os.getpid() == process:  # and not a fork of it
        with suppress(distributed.DistError):
            store.set("ended", "")


@dataclass(frozen=True)
class Launch:
    """This process's place among those that were launched together."""

    rank: int
    address: str  # of rank 0's machine
    store: Any

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """Return None if the engine is to start its own ranks. Without tensor parallelism, each process is alone."""
        wanted = settings.tensor_parallel_size
        if wanted == 1 or not all(map(os.environ.get, _VARIABLES)) or (size := os.environ["WORLD_SIZE"]) == "1":
            return None
        if size != str(wanted):
            problem = f"it is {wanted}, but {size} processes were launched; make the two equal"
            raise setting_error("tensor_parallel_size", f"{problem}, or unset WORLD_SIZE to start ranks of its own")
        if not (rank := os.environ["RANK"]).isdecimal() or int(rank) >= wanted:
            raise setting_error("tensor_parallel_size", f"RANK is {rank!r}; set it to a number below {wanted}")
        address = os.environ["MASTER_ADDR"]
        local = os.environ.get("LOCAL_WORLD_SIZE") == size or address == "localhost"
        return cls(int(rank), LOOPBACK if local else address, _open_store(int(rank), os.environ["MASTER_PORT"]))

    def device(self, settings: Settings) -> torch.device:
        device = hardware.choose_device(settings.device, settings.kernels)
        if device.type != "cuda" or ":" in settings.device:
            return device
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", self.rank)) % torch.cuda.device_count())

    def invite(self, invitation: dict[str, Any]) -> None:
        self.store.set(f"model {self.store.add('models', 1)}", json.dumps(invitation))

    def invitations(self) -> Iterator[dict[str, Any]]:
        """On another rank, yield an invitation for each model that rank 0 loads, until its process ends."""
        store = self.store
        try:
            for key in (f"model {number}" for number in itertools.count(1)):
                while not store.check([key]):
                    if store.check(["ended"]):
                        return
                    time.sleep(_POLL_SECONDS)
                yield json.loads(store.get(key)) | {"rank": self.rank, "address": self.address}
        except distributed.DistError:  # the store has gone with rank 0
            return
