"""Compiles, with no GPU, every kernel at real models' shapes. Prints a JSON line for each.

usage: compile_kernels.py CAPABILITY DTYPE..., without TRITON_INTERPRET and with benchmarks/ on the path
"""

import itertools
import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from forerun.kernels.triton import TritonKernels
from kernel_calls import MODELS, all_calls


def main(capability, dtypes):
    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(function, *args, **options):
        kernel = run(function, *args, **options | {"warmup": True})
        ptx, report = (
            kernel.asm["ptx"],
            {"model": model, "dtype": dtype, "kernel": kernel.name, "shared": kernel.metadata.shared},
        )
        report |= {"tensor_cores": bool(re.search(r"\b(mma|wgmma)\.", ptx)), "pipelined": "cp.async.cg" in ptx}
        print(json.dumps(report | {"path": kernel.metadata_group[f"{kernel.name}.cubin"]}))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for dtype, (model, shape) in itertools.product(dtypes, MODELS.items()):  # noqa: B007
            kernels = TritonKernels(torch.device("cpu"), getattr(torch, dtype))
            kernels.processors = 132
            for _, call in all_calls(kernels, shape, context=512, crowd=32):
                call()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
