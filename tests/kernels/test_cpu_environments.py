"""The CPU kernels on machines unlike this one. Code for another processor is compiled in a process of its own."""

import functools
import importlib
import json
import os
import platform
import runpy
import subprocess
import sys
import threading

import numba
import pytest
import torch

from forerun.kernels.cpu import machine, program
from forerun.kernels.cpu.cache import compile_cached
from support import PROMPT, TESTS, baseline, build, greedy, ids, run, save

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"


def tile_rows_for(features):
    """The most rows in a tile of one panel, and of two, on a processor with these features."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numba.config, "CPU_FEATURES", features)
        chosen = runpy.run_path(machine.__file__)
    return chosen["TILE_ROWS"], chosen["WIDE_TILE_ROWS"]


def check_in_a_process(tmp_path, *tile_rows, **environment):
    """Check that the tuned kernels, without Triton, give transformers' answer. Returns the report and the warnings."""
    model = build()
    for parameter in model.parameters():  # the same weights in every dtype
        parameter.data = parameter.data.bfloat16().half().float()
    command = [sys.executable, "-m", "generate_and_report", save(tmp_path / "model", model)]
    command += map(str, [PROMPT, *tile_rows])
    environment["NUMBA_OPT"] = "1"  # it compiles sooner
    done = subprocess.run(command, env=os.environ | environment, cwd=TESTS / "kernels", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    tokens, logits, _ = baseline(model, PROMPT, 16)
    assert report["outputs"] == [[tokens, pytest.approx(float(logits.log_softmax(1).amax(1).sum()), abs=2e-3)]] * 3
    assert {"torch.float32", "torch.bfloat16", "torch.float16", "paged_attention_task"} <= set(report["ran"])
    assert not report["has_triton"]
    return report, done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for the oldest x86-64")
def test_a_processor_without_avx2_is_still_right_with_no_triton_and_an_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder inside a file
    report, warnings = check_in_a_process(
        tmp_path,
        NUMBA_CPU_NAME="generic",
        NUMBA_CPU_FEATURES="",
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
    )
    assert (report["instructions"], report["tile_shapes"]) == (["sse"], sum(tile_rows_for("")))
    assert "cannot use the kernel cache" in warnings


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_a_damaged_kernel_cache_is_rebuilt(tmp_path, monkeypatch, caplog, suffix):
    (tmp_path / f"tripling_{suffix}.py").write_text("def triple(x):\n    return 3 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    function = importlib.import_module(f"tripling_{suffix}").triple
    compile_ = functools.partial(compile_cached, function, functools.partial(numba.cfunc, "int64(int64)"))
    compile_()
    [path] = tmp_path.rglob(f"*.{suffix}")
    data = path.read_bytes()
    path.write_bytes(data[:300] + bytes(20) + data[320:] if suffix == "nbc" else data[:40])
    assert [(one.ctypes(4), one.cache_hits) for one in (compile_(), compile_())] == [(12, 0), (12, 1)]
    assert caplog.text.count("is damaged") == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for x86-64")
@pytest.mark.parametrize(
    ("processor", "features", "register", "weights"),
    [
        ("znver3", AVX2, "ymm", ["bfloat16", "float32", "float16"]),
        ("znver4", AVX512, "zmm", ["bfloat16", "float32", "float16"]),
        ("sapphirerapids", AVX512, "zmm", ["bfloat16"]),
    ],
)
def test_a_tile_keeps_its_sums_in_registers(processor, features, register, weights):
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    output = subprocess.check_output([sys.executable, "-m", "inspect_tiles", *weights], env=environment, cwd=TESTS)
    loops = [json.loads(line) for line in output.splitlines()]
    assert {loop["weights"] for loop in loops if loop["fmas"] >= 12} == set(weights)
    assert [loop for loop in loops if loop["spills"] or loop["registers"] != [register]] == []


@pytest.mark.skipif(machine.HAS_AVX512, reason="every other test runs these tiles")
def test_the_tiles_for_avx512_are_right(tmp_path):
    rows, cache = tile_rows_for(AVX512), str(tmp_path / "cache")
    assert rows != tile_rows_for(AVX2)
    report, _ = check_in_a_process(tmp_path, *rows, NUMBA_CACHE_DIR=cache)
    assert report["tile_shapes"] == sum(rows)


@pytest.fixture
def launches(monkeypatch):
    """For each launch of the CPU kernels: how many threads did tasks, and how many threads Python started for it."""
    launches, started = [], []
    run_program, start_thread = program.ThreadPool.run, threading.Thread.start

    def watched(pool, jobs):
        # Each thread has a row of the working space, to which only its tasks write.
        pool._scratch = scratch = torch.full((torch.get_num_threads(), jobs.scratch), torch.nan)
        started.clear()
        run_program(pool, jobs)
        launches.append((int((~scratch.isnan()).any(1).sum()), len(started)))

    monkeypatch.setattr(program.ThreadPool, "run", watched)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(start_thread(thread)))
    before = torch.get_num_threads()
    yield launches
    torch.set_num_threads(before)
    program._openmp.cache_clear()


@pytest.mark.parametrize(
    "openmp", [pytest.param(True, marks=pytest.mark.skipif(sys.platform != "linux", reason="no GNU OpenMP")), False]
)
def test_the_number_of_threads_changes_no_bit_with_pytorchs_threads_or_our_own(launches, monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(torch._C, "__file__", "missing.so")
        program._openmp.cache_clear()
    # The prompt's pass is long enough that the first thread to start cannot do it all before the others wake.
    model, prompt = build(hidden_size=256, intermediate_size=2048), PROMPT * 12
    generate = functools.partial(run, model, greedy(4, logprobs=3), ids(prompt))
    torch.set_num_threads(1)
    alone = generate().outputs
    assert list(alone[0].token_ids) == baseline(model, prompt, 4)[0]
    assert max(launches) == (1, 0)
    for threads in (2, 5):
        torch.set_num_threads(threads)
        launches.clear()
        for _ in range(30):  # the system decides which threads run, so one try might prove nothing
            assert generate().outputs == alone
            if (busy := max(busy for busy, _ in launches)) > 1:
                break
        assert busy > 1
        assert max(started for _, started in launches) == (0 if openmp else threads - 1)
