"""Compiles, with no GPU, every kernel at real models' shapes. Prints a JSON line for each.

usage: compile_kernels.py CAPABILITY DTYPE, without TRITON_INTERPRET and with benchmarks/ on the path
"""

import dataclasses
import json
import re
import sys
from unittest import mock

import torch
import triton
from launches import PROCESSORS, attention_launches, tiles
from triton.backends.compiler import GPUTarget

from forerun.core.attention.buffers import InputBuffers, Segment
from forerun.core.attention.draft_batch import as_nodes
from forerun.core.attention.kv_cache import BlockTable, PagedKV
from forerun.core.attention.states import StateRoom
from forerun.core.attention.tree import Tree
from forerun.kernels.interface import Matrix, StateShape
from forerun.kernels.recurrent import Convolution, DeltaRule
from forerun.kernels.routing import Clamp, Router, Routes
from forerun.kernels.triton import TritonKernels, attention, linear
from gpu_codings import random_matrix
from kernel_calls import MODELS, layer_calls, matrices, product_call, sampling_calls

# For each dtype, some codings with the rows and the outputs that choose their tiles. They include the largest tiles.
QUANTISED = {
    torch.bfloat16: [("Q4_0", 1, 4096), ("Q8_0", 512, 24576), ("Q6_K", 17, 4096)],
    torch.float16: [("Q5_K", 1, 24576), ("MXFP4", 17, 24576), ("FP8", 64, 4096)],
}


def launch_quantised(kernels):
    for name, rows, outputs in QUANTISED[kernels.dtype]:
        matrix = dataclasses.replace(kernels.pack(random_matrix(name, 16, 4096)), outputs=outputs)
        product_call(kernels, "gate and up" if outputs > 4096 else "down", rows, matrix)()
    kernels.lookup(matrix, torch.zeros(1, dtype=torch.int64), torch.empty(1, 4096, dtype=kernels.dtype))


def launch_experts(kernels):
    """At Qwen3-30B-A3B's sizes, with both heights of tile."""
    coding, gating = (None, "silu") if kernels.dtype == torch.bfloat16 else ("MXFP4", Clamp(7.0, 1.702))
    one = kernels.pack(random_matrix(coding, 16, 2048) if coding else torch.empty(16, 2048), torch.empty(16))
    matrices = kernels.pack_experts([dataclasses.replace(one, outputs=1536)] * 128)
    for rows, gated in ((1, True), (512, False)):
        indices, shares = torch.empty(rows, 8, dtype=torch.int64), torch.empty(rows, 8)
        routes, x = Routes(indices, shares, indices, indices, indices), torch.empty(8 * rows, 2048, dtype=kernels.dtype)
        kernels.route(torch.empty(rows, 128), Router(sigmoid=bool(coding), scales=shares), indices, routes)
        if gated:
            kernels.gated_expert_linear(x, matrices, routes, gating, x, x[:, :768])
        else:
            kernels.expert_linear(x, False, matrices, routes, x[:, :1536])
    kernels.clamped_swiglu(x, Clamp(7.0, 1.702), x[:, :1024])
    kernels.combine_experts(x, routes, x, shares, x[:rows])


def launch_recurrent(kernels):
    """A tree at Qwen3.5-27B's sizes, and at LFM2-1.2B's."""
    shapes = [StateShape(48, 128, 128, channels=10336, history=3), StateShape(0, 0, 0, channels=4096, history=2)]
    kv = PagedKV(shapes, blocks := BlockTable(1, 1, 16, kernels.device), kernels, room=StateRoom(2))
    nodes = as_nodes([Tree((0, 0), (-1, -1))])
    rows = InputBuffers(3, 2, blocks, kernels).fill([Segment(0, 0, [0], 2)], nodes).rows
    x, vector = torch.empty(3, 10336, dtype=kernels.dtype), torch.empty(2048)
    rule = DeltaRule(16, 48, 128, 128, torch.empty(4, 10240), vector, vector, vector, 1e-6)
    kernels.gated_delta(x, x, rule, kv.states.layers[0], rows, x)
    kernels.short_convolution(x, x, Convolution(torch.empty(3, 2048), vector), kv.states.layers[1], rows, x)
    kernels.store_inputs(x, kv.states.layers[0], rows)
    kernels.copy_accepted_inputs(kv.states.ring, rows.segments, nodes.tokens, nodes.lengths)


def launch_everything(kernels, shape):
    """A few usual passes, and then every launch that the matmul and attention can choose."""
    calls = dict([*layer_calls(kernels, shape, context=512, crowd=32), *sampling_calls(kernels, shape)])
    for call in calls.values():
        call()
    for name, (outputs, inputs) in matrices(shape).items():
        matrix = Matrix(torch.empty(outputs, inputs, dtype=kernels.dtype), None, outputs, inputs)
        for tile in tiles(outputs, kernels.dtype.itemsize):
            with mock.patch.object(linear, "choose_tile", return_value=tile):
                product_call(kernels, name, 1, matrix)()
    heads = (shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"])
    for launch, trees in attention_launches(*heads, kernels.dtype.itemsize):
        with mock.patch.object(attention, "choose_launch", return_value=launch):
            calls["attend, 32 trees" if trees else "attend, 32 chains"]()


def main(capability, dtype):
    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(function, *args, **options):
        kernel = run(function, *args, **options | {"warmup": True})
        ptx, report = kernel.asm["ptx"], {"kernel": kernel.name, "shared": kernel.metadata.shared}
        report |= {"tensor_cores": bool(re.search(r"\b(mma|wgmma)\.", ptx)), "pipelined": "cp.async" in ptx}
        turn = ptx[ptx.find("cp.async.wait_group") : ptx.rfind("mma.")]  # from a loop's start to its last product
        report["in_registers"] = bool(turn) and not re.search(r"st\.shared|stmatrix|shfl|ld\.global", turn)
        print(json.dumps(report | {"path": kernel.metadata_group[f"{kernel.name}.cubin"]}))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        kernels = TritonKernels(torch.device("cpu"), getattr(torch, dtype))
        kernels.processors = PROCESSORS
        launch_everything(kernels, MODELS["Qwen3-8B"])
        launch_quantised(kernels)
        launch_experts(kernels)
        launch_recurrent(kernels)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
