"""The CPU kernels on machines unlike this one. Each case needs a process of its own."""

import functools
import importlib
import json
import os
import platform
import subprocess
import sys

import numba
import pytest
import torch

from forerun.kernels.cpu.cache import compile_cached
from support import PROMPT, TESTS, baseline, build, greedy, run, save, tiny

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
GENERATE = """
import json, sys
{prepare}
from forerun import LLM, SamplingParams
for dtype in ("float32", "bfloat16", "float16"):
    outputs = []
    for config in ({{"method": "none"}}, {{"model": sys.argv[1], "num_speculative_tokens": 9}}):
        llm = LLM(sys.argv[1], dtype=dtype, speculative_config=config)
        outputs += llm.generate({{"prompt_token_ids": {prompt}}}, SamplingParams(temperature=0, logprobs=2))[0].outputs
    assert outputs[0] == outputs[1]
    print(json.dumps([outputs[0].token_ids, outputs[0].cumulative_logprob]))
"""


def check_in_a_process(tmp_path, prepare="", **environment):
    model = build()
    for parameter in model.parameters():  # the same weights in every dtype
        parameter.data = parameter.data.bfloat16().half().float()
    script = GENERATE.format(prepare=prepare, prompt=PROMPT)
    command = [sys.executable, "-c", script, save(tmp_path / "model", model)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tokens, logits, _ = baseline(model, PROMPT, 16)
    expected = [tokens, pytest.approx(float(logits.log_softmax(1).amax(1).sum()), abs=2e-3)]
    assert [json.loads(line) for line in done.stdout.splitlines()] == [expected] * 3
    return done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for the oldest x86-64")
def test_a_processor_without_avx2_and_an_unwritable_cache_are_still_right(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder inside a file
    warnings = check_in_a_process(
        tmp_path,
        NUMBA_CPU_NAME="generic",
        NUMBA_CPU_FEATURES="",
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
    )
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
        ("znver3", AVX2, "ymm", ["bfloat16", "float32", "float16", "int8"]),
        ("znver4", AVX512, "zmm", ["bfloat16", "float32", "float16", "int8"]),
        ("sapphirerapids", AVX512, "zmm", ["bfloat16"]),
    ],
)
def test_a_tile_keeps_its_sums_in_registers(processor, features, register, weights):
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    output = subprocess.check_output([sys.executable, "-m", "inspect_tiles", *weights], env=environment, cwd=TESTS)
    loops = [json.loads(line) for line in output.splitlines()]
    assert {loop["weights"] for loop in loops if loop["fmas"] >= 12} == set(weights)
    assert [loop for loop in loops if loop["spills"] or loop["registers"] != [register]] == []


def test_the_tiles_for_avx512_are_right_and_triton_is_not_needed(tmp_path):
    prepare = """
sys.modules["triton"] = None
import importlib.util, pathlib, forerun
name, path = "forerun.kernels.cpu.machine", pathlib.Path(forerun.__file__).parent / "kernels/cpu/machine.py"
spec = importlib.util.spec_from_file_location(name, path)
sys.modules[name] = machine = importlib.util.module_from_spec(spec)
spec.loader.exec_module(machine)
machine.TILE_ROWS = machine.WIDE_TILE_ROWS = 8
"""
    check_in_a_process(tmp_path, prepare, NUMBA_CACHE_DIR=str(tmp_path / "cache"))


def test_a_pytorch_without_openmp_gets_threads_of_our_own(tmp_path):
    check_in_a_process(tmp_path, "import torch; torch.set_num_threads(3); torch._C.__file__ = 'missing.so'")


def test_the_number_of_threads_changes_no_bit():
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(run(tiny(), greedy(logprobs=3)).outputs)
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1] == results[2]
