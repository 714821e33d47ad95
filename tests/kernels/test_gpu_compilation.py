"""The Triton kernels as real machine code, which needs no GPU to build."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from support import ROOT

SHARED_MEMORY = {89: 99 << 10, 90: 227 << 10}  # the most for one block; 8.9 has the least of any recent GPU
DTYPES = {89: "float16", 90: "bfloat16"}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_at_real_shapes_within_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "benchmarks"), *sys.path])
    environment |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}  # no check depends on either
    command = [sys.executable, ROOT / "tests/compile_kernels.py", str(capability), DTYPES[capability]]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    builds = [json.loads(line) for line in done.stdout.splitlines()]
    source = "".join(path.read_text() for path in (ROOT / "kernels/triton").glob("*.py"))
    names = re.findall(r"^@kernel\(.*\ndef (\w+)", source, re.MULTILINE)
    assert len(names) == source.count("@kernel")
    assert {build["kernel"] for build in builds} == set(names)
    for build in builds:
        assert build["shared"] <= SHARED_MEMORY[capability] and Path(build["path"]).stat().st_size, build
        multiplies = build["kernel"] in ("_attend", "_linear", "_expert_linear")
        assert not multiplies or (build["tensor_cores"] and build["pipelined"]), build
        assert build["kernel"] != "_quantised_linear" or (build["tensor_cores"] and build["in_registers"]), build
