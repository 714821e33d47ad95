"""Everything that needs a GPU, in stages, on random weights. It needs no network, and forerun need not be installed.

Each stage has a process of its own and a time limit, so that a fault or a hang costs only that stage. The JSON file is
rewritten after each figure. Prints Markdown, and exits non-zero if anything failed. A missed aim is no failure.
"""

import argparse
import importlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from gpu_results import Results, Stage

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("torch", "triton", "transformers", "pydantic", "pydantic_settings", "pluggy")
# Each stage's module, which has a function of the stage's name, and its summary. They run in this order.
STAGES = {
    "aims": ("gpu_speed", "at batch 1: the memory floor, steps of 1 and 17 rows, EAGLE3 and DFlash"),
    "bits": ("gpu_bits", "whether drafts, chunks or a batch change a token or a logprob"),
    "invariance": ("gpu_speed", "what batch_invariant costs: steps and prompts with our matmul, and with cuBLAS"),
    "quantised": ("gpu_speed", "q8_0 and q4_0 at batch 1: steps of 1 and 17 rows against their floors, and a prompt"),
    "batches": ("gpu_speed", "the same methods as in aims, at batches of 8 and 32"),
    "drafters": ("gpu_speed", "the default drafter, and EAGLE3's trees"),
    "prompts": ("gpu_speed", "the time to the first token, and a step after a long prompt"),
    "transformers": ("gpu_baselines", "transformers' generate"),
    "kernels": ("gpu_baselines", "each kernel beside its PyTorch reference"),
    "startup": ("gpu_speed", "starting an engine with the default settings"),
    "tests": ("gpu_tests", "the tests that use a GPU; skipped without pytest"),
    "profile": ("gpu_profile", "only if named: where a step's time goes, on the device and on the host"),
}


def setting(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    with suppress(ValueError):
        return key, json.loads(value)
    return key, value


def parse(arguments: list[str]) -> argparse.Namespace:
    listing = "stages:\n" + "\n".join(f"  {name:14}{summary}" for name, (_, summary) in STAGES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, metavar="STAGE", help="those to run, in this order")
    add("--output", type=Path, default=Path("gpu-results.json"), help="the JSON file (default: %(default)s)")
    add("--set", type=setting, nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="engine settings")
    add("--rehearse", action="store_true", help="use a tiny model on a simulated GPU; the times mean nothing")
    add("--timeout", type=float, default=450, help="seconds that a stage may take (default: %(default)s)")
    add("--model", choices=["Qwen3-8B", "SmolLM2-360M"], default="Qwen3-8B", help="whose shape to take")
    add("--override", type=json.loads, default={}, help="JSON that changes its config")
    add("--dtype", choices=["bfloat16", "float16"], help="default: bfloat16, and in a rehearsal float16")
    add("--batches", type=int, nargs="+", help="to time, besides 1 (default: 8 32)")
    add("--rows", type=int, nargs="+", default=[], help="other lengths of a chain to time, the committed row included")
    add("--context", type=int, help="tokens in each prompt (default: 512)")
    add("--steps", type=int, help="in each timed block (default: 12)")
    add("--no-tests", action="store_true", help="leave out that stage")
    add("--as-stage", help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    usual = [name for name in STAGES if name != "profile"]
    args.stages = [name for name in dict.fromkeys(args.stages or usual) if not (args.no_tests and name == "tests")]
    return args


def environment(folder: Path, rehearse: bool) -> dict[str, str]:
    """Lead Python to this checkout, and to its plugins through the metadata that installing it would have written."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (metadata := folder / f"forerun-{project['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: forerun\nVersion: {project['version']}\n")
    entries = [f"{name} = {module}\n" for name, module in project["entry-points"]["forerun"].items()]
    (metadata / "entry_points.txt").write_text("".join(["[forerun]\n", *entries]))
    path = [folder, ROOT / "src", *[ROOT / "tests"] * rehearse, *filter(None, [os.environ.get("PYTHONPATH")])]
    ours = {"PYTHONPATH": os.pathsep.join(map(str, path)), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    return os.environ | ours | ({"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if rehearse else {})


def run_stage(name: str, args: argparse.Namespace) -> None:
    """The life of a stage's process. It imports while the stage before it runs, and leaves the GPU alone until told."""
    with ExitStack() as stack:
        try:
            function = getattr(importlib.import_module(STAGES[name][0]), name)
        finally:
            if not sys.stdin.readline():
                sys.exit()
        stage = Stage(Results.read(args.output), name)
        with stage.attempt("the stage"):
            if name != "tests":
                stack.enter_context(importlib.import_module("gpu_rig").on_the_gpu(stage, args.rehearse))
            function(stage, args)


@contextmanager
def started(name: str, arguments: list[str], env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-X", "faulthandler", __file__, *arguments, "--as-stage", name]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=sys.stderr, process_group=0) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started


def supervise(process: subprocess.Popen[bytes], name: str, args: argparse.Namespace) -> None:
    Results.read(args.output).begin(name)
    start, problem = time.monotonic(), None
    try:
        process.communicate(b"\n", args.timeout)
        problem = process.returncode and f"its process ended with the status {process.returncode}"
    except subprocess.TimeoutExpired:
        problem = f"it was stopped after {args.timeout:g} seconds"
        process.send_signal(signal.SIGABRT)  # faulthandler prints where it hung
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
    Results.read(args.output).end(name, time.monotonic() - start, problem)


def main(arguments: list[str]) -> int:
    args = parse(arguments)
    if args.as_stage:
        run_stage(args.as_stage, args)
        return 0
    if missing := [name.replace("_", "-") for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"This needs {' and '.join(missing)}; bring the wheels along, and install them with pip --no-index.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the stages' processes are stopped too
    Results(args.output, {"arguments": arguments, "rehearsal": args.rehearse, "stages": {}}).write()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as everything:
        env, waiting = environment(Path(folder), args.rehearse), {}
        for index, name in enumerate(args.stages):
            for soon in (one for one in args.stages[index : index + 2] if one not in waiting):
                own = everything.enter_context(ExitStack())
                waiting[soon] = own, own.enter_context(started(soon, arguments, env))
            with waiting[name][0]:
                supervise(waiting[name][1], name, args)
    results = Results.read(args.output)
    print(results.summary())
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
