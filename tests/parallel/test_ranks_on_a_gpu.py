"""As much of tensor parallelism as one GPU can run. Without one, NCCL and the GPU are simulated.

Run as a program, this file is one of two ranks that share the GPU.
"""

import dataclasses
import faulthandler
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import launching
import psutil
import pytest
import torch

from forerun import LLM, ConfigError, EngineDeadError, SamplingParams
from forerun.core.config.settings import load_settings
from forerun.core.device.graphs import capture
from forerun.core.engine.engine import engine_on
from forerun.core.parallel.collectives import Member, NcclGroup, connect
from forerun.core.registry.plugin_set import load_target
from support import PLAIN, PROMPT, build, drain, greedy, ids, oracle, tiny

REAL = torch.cuda.is_available()
SECONDS = 180 if REAL else 400  # after which a rank that hangs shows where, and exits
SETTINGS = {"device": "cuda", "batch_invariant": True, "warm_up": False}
SETTINGS |= {"max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_tokens": 128}
on_a_real_gpu = pytest.mark.skipif(not REAL, reason="it needs a GPU")


@pytest.fixture
def nccl(gpu, monkeypatch):
    import simulated_nccl

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with simulated_nccl.installed(gpu):
        yield


def model():
    """Its KV heads do not divide by two. Triton's interpreter is slow, and has no bfloat16."""
    if not REAL:
        return build("qwen3", num_attention_heads=3, num_key_value_heads=3, num_hidden_layers=1, vocab_size=65)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64, "vocab_size": 4099}
    return build("qwen3", num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, **sizes).bfloat16()


def outputs(target, speculative_config, plugins=()):
    settings = load_settings(None, {"model": "m", "speculative_config": speculative_config, **SETTINGS})
    with engine_on(target, settings, plugins) as engine:
        engine.add_request("a", ids(PROMPT[:4]), greedy(40 if REAL else 7, logprobs=2, prompt_logprobs=1))
        if REAL:
            engine.add_request("b", ids(PROMPT * 3), SamplingParams(seed=1, temperature=3, max_tokens=20, logprobs=2))
        results = drain(engine)
        assert (engine.stats.speculation.accepted > 0) == (speculative_config != PLAIN)
    return {name: (one.outputs, one.prompt_logprobs) for name, one in results.items()}


def assert_same_bits(split, whole):
    """Compare plain decoding, whose passes are queued ahead, and trees. Return the number of graphs replayed."""
    expected = outputs(whole, PLAIN)
    answers = {(name, 0): one[0].token_ids for name, (one, _) in expected.items()}
    replay, replays = torch.cuda.CUDAGraph.replay, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(None) or replay(graph))
        assert outputs(split, PLAIN) == expected
        assert outputs(split, **oracle(answers, 3, trees=True, right=1)) == expected
    return len(replays)


def test_too_few_gpus_are_refused(gpu):
    count = torch.cuda.device_count()
    with pytest.raises(ConfigError, match=f"2 ranks need a GPU each, from cuda:{count - 1} on, .* finds {count}"):
        LLM(tiny(), device=f"cuda:{count - 1}", tensor_parallel_size=2)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_cuda_graph_replays_nccls_broadcast_and_gather_in_a_world_of_one(gpu, nccl, rows):
    device = torch.device("cuda", 0)
    group = connect(Member(torch.distributed.HashStore(), 0, 1, device, "127.0.0.1", True), True).result(SECONDS)
    source, out = (torch.zeros(rows, 24, dtype=torch.bfloat16, device=device) for _ in range(2))
    with capture(device, None) as graph:
        given = group.broadcast({"odd": (torch.bool, [3]), "x": (source.dtype, source.shape)}, {"x": source})
        group.gather(given["x"], [range(24)], out)
    graph.replay()
    for _ in range(2):
        source.copy_(torch.randn(rows, 24))
        graph.replay()
        assert torch.equal(out, source) and out.any()
    graph.cuda.reset()
    group.close()
    assert isinstance(group, NcclGroup) and not torch.distributed.is_initialized()


@on_a_real_gpu
def test_an_engine_whose_graphs_hold_nccls_collectives_keeps_its_bits_in_a_world_of_one(gpu, nccl):
    from forerun.core.models.loaded import LoadedModel
    from forerun.core.parallel.ranks import Ranks
    from forerun.core.parallel.split_model import SplitModel

    whole = load_target(load_settings(None, {"model": model(), **SETTINGS}))
    sizes, ranks = (whole.model.max_context, whole.model.max_rows), Ranks(1, "127.0.0.1", None)
    with torch.no_grad():
        split = SplitModel(ranks, whole.checkpoint, "auto", whole.kernels, {}, *sizes)
    alone = LoadedModel(whole.checkpoint, None, "auto", whole.kernels, *sizes, split)
    assert assert_same_bits(dataclasses.replace(whole, model=alone), whole) > 0 and ranks.capturable
    ranks.close()


@pytest.mark.parametrize("collectives", [pytest.param("gloo", marks=on_a_real_gpu), "nccl"])
def test_two_ranks_on_one_gpu_give_one_ranks_bits_and_a_death_is_an_error(gpu, collectives, tmp_path):
    """NCCL takes two ranks on a GPU only if they claim to be on different machines. It then uses sockets."""
    shared = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
    shared |= {"NCCL_RAS_ENABLE": "0", "NCCL_DEBUG": "WARN"}
    variables = [shared | {"NCCL_HOSTID": host} for host in ("ab" if collectives == "nccl" else "aa")]
    with launching.launched(__file__, tmp_path / "pid", variables=variables) as (first, second):
        said = first.communicate(timeout=SECONDS + 60)[0]
        second.kill()
        said += f"\nRank 1 said:\n{second.stdout.read()}"
    stages = [line.removeprefix("stage: ") for line in said.splitlines() if line.startswith("stage: ")]
    assert stages == ["loaded", f"same bits, graphs: {collectives == 'nccl'}", "death noticed", "closed"], said
    assert first.returncode == 0


def be_a_rank(pid):
    split = {"model": "on rank 0", "tensor_parallel_size": 2, **SETTINGS}
    if os.environ["RANK"] != "0":
        pid.write_text(str(os.getpid()))
        LLM(**split)
    whole = load_target(load_settings(None, {"model": (weights := model()), **SETTINGS}))
    target = load_target(load_settings(None, split | {"model": weights}))
    print("stage: loaded")
    print(f"stage: same bits, graphs: {assert_same_bits(target, whole) > 0}")
    with engine_on(target, load_settings(None, split | {"speculative_config": PLAIN})) as engine:
        engine.add_request("a", ids([1]), greedy(100))
        for _ in range(8 if REAL else 1):
            engine.step()
        psutil.Process(int(pid.read_text())).kill()
        with pytest.raises(EngineDeadError, match="rank 1 has died"):
            drain(engine)
        print("stage: death noticed")
    target.split.ranks.close()
    torch.cuda.synchronize()
    print("stage: closed")


if __name__ == "__main__":
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    with ExitStack() as simulation:
        if not REAL:
            import simulated_nccl
            import triton_interpreter

            from simulated_gpu import SimulatedGPU

            triton_interpreter.hasten()
            simulation.enter_context(triton_interpreter.ordered_dots())
            simulation.enter_context(simulated_nccl.installed(simulation.enter_context(SimulatedGPU().installed())))
        be_a_rank(Path(sys.argv[1]))
