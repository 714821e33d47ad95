"""Starts programs as a launcher does, with everything on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
from torch import distributed

LOOPBACK = "127.0.0.1"


def store_on_loopback():
    """PyTorch's own store would listen on every address. Another on the same port in this process shares this one."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


@contextmanager
def started(*arguments, variables=None, **options):
    """A Python process with this one's imports, which is ended afterwards with any that it has started."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"} | (variables or {})
    command = [sys.executable, "-u", *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for one in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                    one.kill()
            process.kill()


@contextmanager
def launched(*arguments, variables):
    """A process for each table of `variables`, with those that torchrun would give it."""
    store = store_on_loopback()
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(store.port), "WORLD_SIZE": str(len(variables))}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "LOCAL_RANK": "0"}
    with ExitStack() as stack:
        tables = [shared | {"RANK": str(rank)} | own for rank, own in enumerate(variables)]
        yield [stack.enter_context(started(*arguments, variables=one, stderr=subprocess.STDOUT)) for one in tables]


if __name__ == "__main__":  # torchrun itself
    from torch.distributed import run

    _store = store_on_loopback()
    run.main(["--master-addr", LOOPBACK, "--master-port", str(_store.port), *sys.argv[1:]])
