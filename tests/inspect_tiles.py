"""Compiles the register tiles for the processor that NUMBA_CPU_NAME names, without running them.

Prints a JSON line for each innermost loop: its multiply-adds, and how many of its vector instructions touch the stack.
"""

import importlib.util
import json
import re
import sys

from numba import types

# The package's own code is not run, as it imports torch, which takes as long as a tile does to compile.
sys.modules["forerun.kernels.cpu"] = importlib.util.module_from_spec(importlib.util.find_spec("forerun.kernels.cpu"))
tile = importlib.import_module("forerun.kernels.cpu.tile")

WORD, FLOATS = types.int64, types.CPointer(types.float32)
JOB = types.Tuple(
    [WORD, WORD, FLOATS, *[WORD] * 5, FLOATS, WORD, FLOATS, *[WORD] * 4, types.CPointer(WORD), *[WORD] * 3]
)


def inner_loops(assembly):
    """The blocks that end by jumping back to their own label."""
    parts = re.split(r"^(\.LBB\w+):", assembly, flags=re.MULTILINE)
    for label, block in zip(parts[1::2], parts[2::2], strict=True):
        if jump := re.search(rf"\bj\w+\s+{re.escape(label)}\b", block):
            yield block[: jump.start()].splitlines()


for name in sys.argv[1:]:
    function = getattr(tile, f"tile_{name}")
    function.compile((JOB,))
    assembly = function.inspect_asm((JOB,))
    # Without a frame pointer, %rbp is an ordinary register.
    stack = r"\(%r[sb]p" if "movq\t%rsp, %rbp" in assembly else r"\(%rsp"
    for loop in inner_loops(assembly):
        fmas = [line for line in loop if "vfmadd" in line]
        spills = [line for line in loop if re.search(r"%[xyz]mm", line) and re.search(stack, line)]
        registers = sorted({width for line in fmas for width in re.findall(r"%([xyz]mm)", line)})
        print(json.dumps({"weights": name, "fmas": len(fmas), "registers": registers, "spills": len(spills)}))
