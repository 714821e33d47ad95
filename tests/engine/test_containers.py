"""Memory and threads under a container's limits, which are folders here, laid out as Linux lays out its cgroups."""

import os

import psutil
import pytest
import torch

from forerun import Engine
from forerun.core.device import cgroups, hardware
from support import tiny

MB = 2**20
CPU = torch.device("cpu")
UNLIMITED = 9223372036854771712
# A limit of 1,000 MB and 3.5 cores. Of 900 MB in use, 100 are anonymous, 200 shared and 600 the page cache's.
V2 = {
    "memory.max": 1000 * MB,
    "memory.high": "max",
    "memory.current": 900 * MB,
    "memory.stat": f"anon {100 * MB}\nfile {800 * MB}\nshmem {200 * MB}\n"
    f"inactive_file {400 * MB}\nactive_file {200 * MB}",
    "cpu.max": "350000 100000",
}
V2_OPEN = {"memory.max": "max", "memory.high": "max", "memory.current": MB, "cpu.max": "max 100000"}
V1_MEMORY = {
    "memory.limit_in_bytes": 1000 * MB,
    "memory.usage_in_bytes": 900 * MB,
    "memory.stat": f"active_file 0\ninactive_file 0\ntotal_inactive_file {400 * MB}\ntotal_active_file {200 * MB}",
}
V1_CPU = {"cpu.cfs_quota_us": 175000, "cpu.cfs_period_us": 50000}
V1_OPEN = {"memory.limit_in_bytes": UNLIMITED, "cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}


def v1(name):
    return f"5:memory:{name}\n4:cpu,cpuacct:{name}\n3:cpuset:/\n1:name=systemd:/other\n0::/\n"


LAYOUTS = {
    "v2, in a namespace": ("0::/\n", {"": V2}),
    "v2, a service": ("0::/system.slice/a:b.service\n", {"system.slice": V2_OPEN, "system.slice/a:b.service": V2}),
    "v2, limited from above": ("0::/pod/box/task\n", {"pod": V2, "pod/box": V2_OPEN, "pod/box/task": V2_OPEN}),
    "v2, looser within": ("0::/box\n", {"": V2, "box": V2 | {"memory.max": 5000 * MB, "cpu.max": "800000 100000"}}),
    "v2, throttled": ("0::/\n", {"": V2 | {"memory.max": "max", "memory.high": 1000 * MB}}),
    "v1, in Docker": (v1("/docker/abc"), {"memory": V1_MEMORY, "cpu": V1_CPU}),
    "v1, within Docker": (v1("/docker/abc/job"), {"memory": V1_OPEN, "memory/job": V1_MEMORY, "cpu/job": V1_CPU}),
    "v1, limited from above": (
        v1("/job/step"),
        {"memory/job": V1_MEMORY, "memory/job/step": V1_OPEN, "cpu/job": V1_CPU, "cpu/job/step": V1_OPEN},
    ),
}


@pytest.fixture
def container(monkeypatch, tmp_path):
    """Puts the process in the given groups, on a host of 64 cores of which it may use 8."""
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path / "groups")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def enter(membership, groups):
        cgroups.MEMBERSHIP.write_text(membership)
        for name, files in groups.items():
            (cgroups.MOUNT / name).mkdir(parents=True, exist_ok=True)
            for file, content in files.items():
                (cgroups.MOUNT / name / file).write_text(f"{content}\n")

    threads = torch.get_num_threads()
    yield enter
    torch.set_num_threads(threads)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_counts_and_the_page_cache_is_free(container, layout):
    container(*LAYOUTS[layout])
    assert (hardware.total_bytes(CPU), hardware.free_bytes(CPU), hardware.usable_cores()) == (1000 * MB, 700 * MB, 3)


def test_without_a_limit_the_host_and_the_affinity_count(container):
    host = (psutil.virtual_memory().total, 8)
    assert (hardware.total_bytes(CPU), hardware.usable_cores()) == host  # there are no cgroups at all
    for layout in (("0::/\n", {"": V2_OPEN}), (v1("/"), {"memory": V1_OPEN, "cpu": V1_OPEN})):
        container(*layout)
        assert (hardware.total_bytes(CPU), hardware.usable_cores()) == host


@pytest.mark.parametrize(("share", "least", "most"), [(None, 349, 350), (0.25, 100, 250)])
def test_the_cache_is_sized_for_the_container(container, share, least, most):
    container(*LAYOUTS["v1, in Docker"])
    with Engine(tiny(max_position_embeddings=2**17), gpu_memory_utilization=share) as engine:
        assert least * MB < engine.stats.kv_tokens_total * engine.stats.kv_bytes_per_token <= most * MB


@pytest.mark.parametrize(("variable", "before", "after"), [(None, 4, 1), ("OMP_NUM_THREADS", 2, 2)])
def test_an_engine_runs_no_more_threads_than_its_quota_unless_told_to(container, monkeypatch, variable, before, after):
    container("0::/\n", {"": {"cpu.max": "50000 100000"}})
    if variable:
        monkeypatch.setenv(variable, str(before))
    torch.set_num_threads(before)
    with Engine(tiny()):
        assert torch.get_num_threads() == after
