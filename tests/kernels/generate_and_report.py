"""Generates in every dtype, with and without drafts, and prints as JSON the outputs and which kernels made them.

usage: generate_and_report.py MODEL PROMPT [TILE_ROWS WIDE_TILE_ROWS], in a process that has to compile the kernels
"""

import importlib.util
import json
import re
import sys
from pathlib import Path

import forerun


def set_tile_rows(rows, wide_rows):
    """Load machine.py ahead of its package, whose other files copy its sizes as they are imported."""
    name, path = "forerun.kernels.cpu.machine", Path(forerun.__file__).parent / "kernels/cpu/machine.py"
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = machine = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(machine)
    machine.TILE_ROWS, machine.WIDE_TILE_ROWS = int(rows), int(wide_rows)


def watch_jobs():
    """A set that grows by each task that the CPU kernels run, and by the dtype of each matrix that they multiply by."""
    from forerun.kernels.cpu.program import ThreadPool

    seen, run = set(), ThreadPool.run

    def watched(pool, program):
        run(pool, program)
        seen.update(job.function.__name__ for job in program.jobs)
        seen.update(str(job.arguments[3].dtype) for job in program.jobs if job.function.__name__ == "linear_task")

    ThreadPool.run = watched
    return seen


def generate(model, prompt, dtype):
    outputs, params = [], forerun.SamplingParams(temperature=0, logprobs=2)
    for config in ({"method": "none"}, {"model": model, "num_speculative_tokens": 9}):
        llm = forerun.LLM(model, dtype=dtype, speculative_config=config)
        outputs += llm.generate({"prompt_token_ids": prompt}, params)[0].outputs
    assert outputs[0] == outputs[1]
    return outputs[0].token_ids, outputs[0].cumulative_logprob


def compiled_tile():
    """What the machine code of the float16 tile, which depends most on the processor, holds."""
    from forerun.kernels.cpu.tile import tile_float16

    [code], [assembly] = tile_float16.inspect_llvm().values(), tile_float16.inspect_asm().values()
    marks = {"sse": r"\tmulps", "avx": r"\tv\w+\t.*%[xyz]mm", "fma": "vfmadd|fmaf", "half": "vcvtph2ps|extendhf|h2f"}
    return {
        "tile_shapes": re.search(r"switch i64 .*? \[(.*?)\]", code, re.DOTALL)[1].count("label"),
        "instructions": [name for name, mark in marks.items() if re.search(mark, assembly)],
    }


def main(model, prompt, *tile_rows):
    sys.modules["triton"] = None  # the CPU must do without it
    if tile_rows:
        set_tile_rows(*tile_rows)
    ran = watch_jobs()
    outputs = [generate(model, json.loads(prompt), dtype) for dtype in ("float32", "bfloat16", "float16")]
    report = {"outputs": outputs, "ran": sorted(ran), "has_triton": importlib.util.find_spec("triton") is not None}
    print(json.dumps(report | (compiled_tile() if ran else {})))


if __name__ == "__main__":
    main(*sys.argv[1:])
