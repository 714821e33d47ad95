"""Ranks start by themselves or under torchrun, and none outlives the engine."""

import asyncio
import contextlib
import signal
import subprocess
import time

import launching
import psutil
import pytest
import safetensors.torch

from forerun import LLM, AsyncEngine, ConfigError, EngineDeadError, ModelError
from support import PLAIN, PROMPT, build, greedy, ids, run, save, tiny

SPLIT = {"tensor_parallel_size": 2, "speculative_config": PLAIN}


def ranks_of(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * ("forerun.core.parallel.follower" in child.cmdline())
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # an orphan may have nobody to collect it
    except psutil.NoSuchProcess:
        return True


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def new_ranks():
    """Lists the ranks that the test has started. None may be left at its end."""
    before = set(ranks_of())
    yield lambda: sorted(set(ranks_of()) - before, key=lambda one: one.pid)
    assert set(ranks_of()) <= before


def test_tp_on_the_command_line_gives_the_same_text(cli, text_model, new_ranks):
    words = ["generate", "--model", text_model, "--temperature", 0, "--max-tokens", 12, "--no-warm-up", "Hello"]
    code, out, _ = cli(*words, "-tp", 2, "--distributed-executor-backend", "mp", "--disable-custom-all-reduce")
    assert (code, out) == cli(*words)[:2] and code == 0


def test_ctrl_c_in_a_pass_spares_the_engine_and_a_rank_that_dies_in_one_is_named(new_ranks, monkeypatch):
    earlier = {one.laddr for one in psutil.Process().net_connections()}  # such as another test's download
    with LLM(tiny(), **SPLIT) as llm:
        [rank] = new_ranks()
        listening = [one for process in (rank, psutil.Process()) for one in process.net_connections()]
        assert {one.laddr.ip for one in listening if one.laddr not in earlier} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        kernels = llm.engine._core.runner.kernels
        attend, events = kernels.paged_attention, [lambda: signal.raise_signal(signal.SIGINT)]
        monkeypatch.setattr(kernels, "paged_attention", lambda *given: (events and events.pop()(), attend(*given)))
        with pytest.raises(KeyboardInterrupt):
            llm.generate([ids()], greedy())
        assert llm.generate([ids()], greedy(logprobs=1))[0].outputs == run(tiny(), greedy(logprobs=1)).outputs
        events.append(rank.kill)
        for _ in range(2):
            with pytest.raises(EngineDeadError, match=rf"rank 1 \(process {rank.pid}\) was ended by signal 9"):
                llm.generate([ids()], greedy())
        assert not new_ranks()


def test_an_idle_async_engine_fails_its_health_check_when_a_rank_dies_and_the_others_end(new_ranks):
    async def main():
        async with AsyncEngine(tiny(), **SPLIT | {"tensor_parallel_size": 3}) as engine:
            engine.check_health()
            (victim := new_ranks()[-1]).terminate()
            with pytest.raises(EngineDeadError, match=rf"process {victim.pid}\) was ended by signal 15"):
                eventually(engine.check_health)
            assert not new_ranks()

    asyncio.run(main())


def test_a_checkpoint_that_fails_half_way_leaves_no_rank(new_ranks, tmp_path):
    folder, file = save(tmp_path, build()), tmp_path / "model.safetensors"
    weights = {name: one.clone() for name, one in safetensors.torch.load_file(file).items()}
    del weights["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, file)
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj"):
        LLM(folder, **SPLIT)


def test_a_rank_that_cannot_start_is_reported(new_ranks, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModelError, match=r"rank 1 \(process \d+\) exited with status 3"):
        LLM(tiny(), **SPLIT)


OWN_GROUP = f"""
import os, sys, torch, forerun
from torch import distributed

def generate():
    params = forerun.SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    [output] = llm.generate([{ids()}], params)[0].outputs
    print(output.token_ids, output.cumulative_logprob)

def sum_of_ones():
    distributed.all_reduce(ones := torch.ones(1))
    return int(ones)

os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
settings = {SPLIT}
"""


@pytest.fixture
def saved(tmp_path):
    """A model's folder, and what the scripts' `generate` prints for it on one rank."""
    [output] = run(tiny(), greedy(8, logprobs=0), ids(PROMPT)).outputs
    return save(tmp_path / "model", tiny()), f"{output.token_ids} {output.cumulative_logprob}"


def test_a_script_with_no_main_guard_keeps_its_own_group_and_its_ranks_end_when_it_is_killed(saved, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""{OWN_GROUP}
print("began")
llm = forerun.LLM(sys.argv[1], **settings)
print(distributed.is_initialized())
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
print(sum_of_ones())
distributed.destroy_process_group()
generate()
input()
""")
    with launching.started(script, saved[0], stdin=subprocess.PIPE) as process:
        assert [process.stdout.readline().strip() for _ in range(4)] == ["began", "False", "1", saved[1]]
        [rank] = ranks_of(process.pid)
        process.kill()
        eventually(lambda: has_ended(rank))


def test_under_torchrun_rank_0_runs_the_script_and_the_other_serves_each_of_its_engines(saved, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""{OWN_GROUP}
distributed.init_process_group("gloo")
total = sum_of_ones()
for _ in range(2):
    with forerun.LLM(sys.argv[1] if distributed.get_rank() == 0 else "absent", **settings) as llm:
        generate()
print(total, distributed.get_world_size())
""")
    with launching.started(launching.__file__, "--nproc-per-node", 2, script, saved[0]) as process:
        assert process.communicate(timeout=300)[0].splitlines() == [saved[1], saved[1], "2 2"]
        assert process.returncode == 0


@pytest.mark.parametrize(
    ("rank", "size", "message"), [("0", "4", "4 processes were launched; make the two equal"), ("2", "2", "RANK is")]
)
def test_a_launch_that_does_not_match_is_refused(rank, size, message, monkeypatch):
    for name, value in {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        LLM(tiny(), **SPLIT)
    assert run(tiny(), greedy(2)).outputs[0].token_ids  # without the setting, each process is on its own
