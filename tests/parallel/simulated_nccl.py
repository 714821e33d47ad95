"""A stand-in for NCCL on the simulated GPU. Its collectives go over gloo, and a simulated graph records them."""

import threading
import types
from contextlib import contextmanager
from unittest import mock

import torch
from torch import distributed

from simulated_gpu import on_gpu, unwatched

_backends = []
_library = torch.library.Library("simulated_nccl", "DEF")
_library.define("collective(Tensor(a!) out, Tensor? own, int group) -> ()")


def _collective(out, own, group):
    gloo = _backends[group]
    with unwatched():
        (gloo.broadcast([out]) if own is None else gloo.allgather([list(out.chunk(gloo.size()))], [own])).wait()


_library.impl("collective", _collective, "CPU")


class ProcessGroupNCCL:
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, _):
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._number, gloo = len(_backends), distributed.ProcessGroupGloo(store, rank, size, options)
        self.rank, self.size = gloo.rank, gloo.size
        _backends.append(gloo)

    def broadcast(self, tensors, options):
        assert on_gpu(tensors[0]) and tensors[0].is_contiguous() and not options.asyncOp
        torch.ops.simulated_nccl.collective(tensors[0], None, self._number)

    def _allgather_base(self, out, own, options):
        assert all(on_gpu(one) and one.is_contiguous() for one in (out, own)) and not options.asyncOp
        assert (out.dtype, out.numel()) == (own.dtype, own.numel() * self.size())
        torch.ops.simulated_nccl.collective(out, own, self._number)

    def abort(self):
        pass


@contextmanager
def installed(gpu):
    """Add it to a simulated `gpu`, which new threads then see too. On a real one, do nothing."""
    if gpu is None:
        yield
        return
    run, properties = threading.Thread.run, torch.cuda.get_device_properties(0)
    properties.uuid = "simulated"

    def run_on_the_gpu(thread):
        with gpu:
            run(thread)

    with (
        mock.patch.object(distributed, "ProcessGroupNCCL", ProcessGroupNCCL, create=True),
        mock.patch.object(threading.Thread, "run", run_on_the_gpu),
        mock.patch.object(torch.cuda, "get_device_properties", lambda *_: properties),
        mock.patch.object(torch.cuda.CUDAGraph, "reset", lambda _: None, create=True),
    ):
        yield
