"""Rehearses benchmarks/gpu.py, so that time on a GPU is not spent on finding the script's own faults."""

import importlib
import json
import os
import subprocess
import sys

import pytest
import torch

import gpu as script
from gpu_results import AIMS, Results, Stage

pytest.importorskip("triton")

# What forerun or its tests install, but torch, transformers and pydantic-settings do not.
NOT_ON_A_BARE_MACHINE = "fastapi llguidance matplotlib numba platformdirs prometheus_client psutil pytest scipy tomli"
NOT_ON_A_BARE_MACHINE += " tomlkit uvicorn"


def rehearse(folder, *arguments):
    """Run the script where only a bare machine's packages can be imported. Returns its status, summary and stages."""
    hidden = dict.fromkeys(NOT_ON_A_BARE_MACHINE.split())
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update({hidden})\n")
    command = [sys.executable, script.__file__, "--rehearse", "--output", folder / "results.json", *arguments]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}, stdout=subprocess.PIPE, text=True)
    return run.returncode, run.stdout, json.loads((folder / "results.json").read_text())["stages"]


def test_the_default_engine_runs_on_a_bare_machine(tmp_path):
    status, summary, stages = rehearse(tmp_path, "--stages", "startup", "tests")
    assert status == 0, summary
    assert {name: stage["status"] for name, stage in stages.items()} == {"startup": "done", "tests": "skipped"}
    assert "| third reply of 5 tokens |" in summary


def test_a_stage_that_outlasts_its_limit_fails_the_run_and_the_next_is_still_tried(tmp_path):
    status, summary, stages = rehearse(tmp_path, "--stages", "aims", "tests", "--timeout", "0.01")
    assert status == 1 and "it was stopped after 0.01 seconds" in summary
    assert stages["aims"]["status"] == "failed" and stages["tests"]["status"] != "running"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the script itself is the test there")
@pytest.mark.parametrize("name", [name for name in script.STAGES if name not in ("startup", "tests")])
def test_each_stage_gives_figures_and_no_error(tmp_path, gpu, name):
    """Triton's interpreter would take minutes, so the engines here use the reference kernels."""
    args = script.parse(["--rehearse", *["--set", "kernels=reference"] * (name != "kernels")])
    (results := Results(tmp_path / "results.json", {"stages": {}})).begin(name)
    getattr(importlib.import_module(script.STAGES[name][0]), name)(Stage(results, name), args)
    written = json.loads(results.path.read_text())
    assert written["stages"][name]["figures"] and not written["stages"][name]["errors"]
    assert all(written["aims"][aim]["value"] is not None for aim, (stage, *_) in AIMS.items() if stage == name)
