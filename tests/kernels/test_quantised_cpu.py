"""The CPU's kernels for quantised weights, against the same arithmetic in float64."""

import dataclasses
import functools
import math
import platform

import pytest
import torch
from llvmlite import binding, ir
from torch.testing import assert_close

from forerun.kernels.cpu import CpuKernels, quantised
from forerun.kernels.cpu.quantised import layout, tasks
from forerun.kernels.cpu.quantised.emitter import I8, I32, Emitter, vector
from forerun.kernels.cpu.quantised.target import Target
from forerun.kernels.quantised import Quantised

IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
CODINGS = {
    "Q8_0": {"bits": 8, "zero": 128},
    "Q4_0": {"bits": 4, "zero": 8},
    "Q5_0": {"bits": 5, "zero": 16},
    "Q5_1": {"bits": 5, "mins": True},
    "Q4_K": {"bits": 4, "mins": True, "dtype": torch.int8},
    "Q6_K": {"bits": 6, "zero": 32, "group": 16, "dtype": torch.int8},
    "IQ4_XS": {"bits": 4, "levels": IQ4, "dtype": torch.int8},
    "IQ5_K": {"bits": 8, "zero": 128, "group": 16, "dtype": torch.int8},
    "MXFP4": {"bits": 4, "levels": E2M1, "dtype": torch.float8_e8m0fnu},
    "W8A8": {"bits": 8, "zero": 128, "group": 512, "dtype": torch.float32},
    "GPTQ, 8 bits": {"bits": 8, "mins": True, "group": 96, "dtype": torch.float32, "ordered": True},
    "W4A16": {"bits": 4, "zero": 8, "group": 128, "dtype": torch.bfloat16},
    "FP8": {"bits": 8, "fp8": True, "group": 160, "dtype": torch.float32},
}
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
X86 = "x86_64-unknown-linux-gnu"


def random_weight(outputs, inputs, bits, group=32, dtype=torch.float16, mins=False, fp8=False, ordered=False, **rest):
    def table():
        shape = (outputs, -(-inputs // group))
        if dtype == torch.float8_e8m0fnu:
            return torch.randint(118, 124, shape, dtype=torch.uint8).view(dtype)
        return (
            torch.randint(-64, 64, shape, dtype=dtype) if dtype == torch.int8 else (torch.randn(shape) / 64).to(dtype)
        )

    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    codes[0], codes[1] = 0, (1 << bits) - 1
    codes = torch.where(codes % 128 == 127, 3, codes).view(torch.float8_e4m3fn) if fp8 else codes  # 127 is its NaN
    for name in ("super_scales", "super_mins")[: (dtype == torch.int8) * (1 + mins)]:
        rest[name] = (torch.randn(outputs, inputs // 256) / 4096).half()
    order = torch.randperm(inputs) if ordered else None
    return Quantised(codes, bits, group, table(), mins=table() if mins else None, order=order, **rest)


def rounded(x, weight):
    if weight.coding.fp8:
        return x.double()
    order = torch.arange(x.shape[1]) if weight.order is None else weight.order
    blocks = x[:, order].unflatten(1, (-1, 32))
    peaks = blocks.abs().amax(2, keepdim=True).clamp(min=2.0**-100)
    levels = (blocks * (torch.tensor(127.0) / peaks)).round()
    return (levels.double() * peaks / 127).flatten(1)[:, order.argsort()]


def product(kernels, x, matrix):
    frame = torch.full((len(x) + 1, matrix.outputs + 3), math.inf)
    kernels.linear(x, matrix, frame[:-1, :-3])
    assert frame[-1].isinf().all() and frame[:, -3:].isinf().all()
    return frame[:-1, :-3]


class EmulatedVnni(Target):
    """What AVX-512 is given, down to the last step: unsigned weights, 16 outputs at a time."""

    products, width = "vnni", 16

    def look_up(self, e, table, codes):
        halves = [
            Target.look_up(self, e, table, e.pick(codes, range(at, at + 32))) for at in (0, 32) if codes.type.count > 4
        ]
        return (
            e.shuffle_vector(*halves, ir.Constant(vector(I32, 64), list(range(64))))
            if halves
            else Target.look_up(self, e, table, codes)
        )

    def in_order(self, e, value):
        return value


def emulating_vnni(e, name, kind, *operands, real=Emitter.intrinsic):
    """The instruction as Intel's manual defines it."""
    if "vpdpbusd" not in name:
        return real(e, name, kind, *operands)
    total, w, x = operands[0], *(e.recast(one, I8) for one in operands[1:])
    each = e.mul(e.zext(w, vector(I32, 64)), e.sext(x, vector(I32, 64)))
    return functools.reduce(e.add, [e.pick(each, range(at, 64, 4)) for at in range(4)], total)


@pytest.fixture(params=["this processor", "AVX2", "no extensions", "emulated VNNI"])
def kernels(request, monkeypatch):
    host = quantised.HOST
    if request.param == "emulated VNNI":
        if host.products != "pairs":
            pytest.skip("only AVX2 emulates it")
        monkeypatch.setattr(Emitter, "intrinsic", emulating_vnni)
    elif request.param == "AVX2" and host.products != "vnni":
        pytest.skip("this processor has nothing more")
    others = {
        "AVX2": Target(host.triple, "generic", AVX2),
        "no extensions": Target(host.triple, "generic", ""),
        "emulated VNNI": EmulatedVnni(*dataclasses.astuple(host)),
    }
    monkeypatch.setattr(quantised, "HOST", others.get(request.param, host))
    torch.manual_seed(0)
    return CpuKernels()


@pytest.mark.parametrize("name", CODINGS)
def test_a_product_is_exact_for_rounded_inputs_and_a_row_ignores_the_others(kernels, name):
    weight, bias, x = random_weight(37, 512, **CODINGS[name]), torch.randn(37), torch.randn(101, 600)[:, :512]
    x[0], x[1], x[2], x[3, 5] = 1, -1, 0, 1e4  # the largest sums, no scale, and an outlier
    matrix, wide = kernels.pack(weight, bias), weight.widen().double()
    whole = product(kernels, x, matrix)
    error = whole - (rounded(x, weight) @ wide.T + bias)
    assert (error.abs() <= 3e-7 * (x.abs().sum(1, keepdim=True) * wide.abs().max() + 1)).all()
    for rows in (slice(0, 0), slice(4, 5), slice(2, 9), slice(60, 101)):
        assert torch.equal(product(kernels, x[rows], matrix), whole[rows])
    assert torch.equal(product(kernels, x, kernels.pack(weight[5:21], bias[5:21])), whole[:, 5:21])
    assert torch.equal(product(kernels, x, kernels.first_outputs(matrix, 18)), whole[:, :18])
    if weight.order is None:
        kernels.lookup(matrix, torch.arange(37), table := torch.empty(37, 512))
        assert torch.equal(table, weight.widen())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_input_that_is_no_number_spoils_its_own_row_alone(kernels, bad):
    x = torch.randn(3, 64)
    x[1, 40] = bad
    out = product(kernels, x, kernels.pack(random_weight(16, 64, **CODINGS["Q4_0"])))
    assert out.isfinite().sum(1).tolist() == [16, 0, 16]


def test_matrices_of_different_codings_fuse_and_a_recording_outlives_a_larger_product():
    kernels, x, bias = CpuKernels(), torch.randn(3, 256), torch.randn(70)
    weights = [random_weight(20, 256, **CODINGS[name]) for name in ("Q4_K", "Q4_K", "Q6_K")] + [torch.randn(10, 256)]
    apart = [product(kernels, x, kernels.pack(*one)) for one in zip(weights, bias.split(20), strict=True)]
    fused, out = kernels.pack_fused(weights, bias), torch.empty(3, 70)
    replay = kernels.record(lambda: kernels.linear(x, fused, out))
    product(kernels, torch.randn(200, 256), fused)
    replay()
    assert len(fused.parts) == 3 and torch.equal(out, torch.cat(apart, 1))


@pytest.mark.parametrize(
    ("name", "stored"), [("Q8_0", 272), ("Q4_0", 144), ("Q5_1", 192), ("Q4_K", 144), ("Q6_K", 210), ("MXFP4", 136)]
)
def test_packed_weights_are_within_three_percent_of_their_size_in_a_file(name, stored):
    matrix = CpuKernels().pack(random_weight(32, 256, **CODINGS[name]))
    assert stored <= sum(one.nbytes for one in matrix.groups.tensors().values()) / 32 <= 1.03 * stored


def test_a_drafters_weights_in_8_bits_are_within_half_a_step():
    kernels, weight, table = CpuKernels().rounding_to(8), torch.randn(40, 96).bfloat16(), torch.empty(40, 96)
    kernels.lookup(matrix := kernels.pack(weight), torch.arange(40), table)
    assert matrix.data.nbytes == 48 * 96
    assert_close(table, weight.float(), atol=float(weight.abs().max()) / 220, rtol=0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for x86-64")
@pytest.mark.parametrize(("processor", "features"), [("znver4", AVX512), ("alderlake", f"{AVX2},+avxvnni")])
def test_each_kind_of_coding_compiles_to_vnni(processor, features):
    machine = binding.Target.from_triple(X86).create_target_machine(processor, features, 3)
    for name in ("Q8_0", "Q5_1", "Q6_K", "IQ4_XS", "FP8"):
        coding = random_weight(2, 512, **CODINGS[name]).coding
        module = tasks.build(layout.Layout(coding, Target(X86, processor, features)))
        assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
        assert assembly.count("vpdpbusd") == (0 if coding.fp8 else 8 * 78 if processor == "znver4" else 16 * 21)
