import gc
import importlib.util
import logging
import os
import signal
import sys
from collections import Counter

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    gc.disable()  # until the tests have been collected
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, on import
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton_interpreter").hasten()

from forerun.core.device import cgroups
from support import TESTS, build, byte_tokenizer, save

sys.path.append(_children := str(TESTS / "children"))  # ranks are given this process's path
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _children]))


def pytest_configure():
    """A shell's background jobs ignore Ctrl-C, which some tests send."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    if "gpu" in item.fixturenames:
        item.extra_keyword_matches.add("takes_gpu")  # benchmarks/gpu.py chooses by it


def pytest_collection_modifyitems(items):
    """The longest tests go first, or one worker might be left with one of them at the end."""
    longest = ("test_gpu_compilation.py", "test_cpu_environments.py", "test_server_under_stress.py")
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_collection_finish():
    """Imports make a million lasting objects, which every full collection would look through."""
    gc.freeze()
    gc.enable()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def on_the_cpu_and_with_no_other_settings_from_the_environment(monkeypatch, tmp_path):
    for variable in [name for name in os.environ if name.startswith("FORERUN_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("FORERUN_DEVICE", "cpu")
    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path / "forerun-cache"))
    if "PYTEST_XDIST_WORKER" in os.environ:  # reading the container's limits is an eighth of a tiny engine's start
        monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "absent")


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """The folder of a tiny model with a byte tokenizer and a chat template."""
    return save(tmp_path_factory.mktemp("text_model"), build(vocab_size=257, eos_token_id=256), byte_tokenizer())


@pytest.fixture
def cli(monkeypatch, capsys):
    from forerun.frontends.cli import main

    monkeypatch.setattr(logging.getLogger("forerun"), "handlers", [])  # the command adds one

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["forerun", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def gpu(monkeypatch, on_the_cpu_and_with_no_other_settings_from_the_environment):
    """The real GPU if there is one, which gives None; otherwise a simulated one. Graphs are captured as they recur."""
    pytest.importorskip("triton")
    monkeypatch.setenv("FORERUN_WARM_UP", "false")
    if torch.cuda.is_available():
        yield None
        return
    from simulated_gpu import SimulatedGPU

    with SimulatedGPU().installed() as simulated:
        yield simulated


@pytest.fixture
def regions(monkeypatch, on_the_cpu_and_with_no_other_settings_from_the_environment):
    """Counts the runs of each region. The CPU's kernels claim to be capturable, so they take a GPU's path, quickly."""
    from forerun.core.device.graphs import CudaGraphRunner
    from forerun.core.engine.assembly import _Builder
    from forerun.kernels.cpu import CpuKernels

    counts, run = Counter(), CudaGraphRunner.run

    def counting(runner, function, *inputs, **constants):
        counts[function.__name__] += 1
        return run(runner, function, *inputs, **constants)

    monkeypatch.setattr(CudaGraphRunner, "run", counting)
    monkeypatch.setattr(CpuKernels, "capturable", True)
    monkeypatch.setattr(_Builder, "_overlaps", _Builder._graphs)
    monkeypatch.setenv("FORERUN_WARM_UP", "false")
    return counts
