"""The Triton kernels for quantised weights against the widened weights, on the GPU if there is one."""

import dataclasses
import math

import pytest
import torch
from torch.testing import assert_close

from forerun.kernels.interface import MixedMatrix
from forerun.kernels.quantised import Quantised
from gpu_codings import CODINGS, E2M1, random_matrix

pytest.importorskip("triton")
from launches import quantised_tiles
from triton_interpreter import ordered_dots

from forerun.kernels.triton import TritonKernels, quantised

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPES = ["float16", *["bfloat16"] * GPU]  # the interpreter's bfloat16 is wrong


@pytest.fixture(autouse=True)
def seeded_and_sensitive_to_order():
    torch.manual_seed(0)
    with ordered_dots():
        yield


def kernels_for(dtype, batch_invariant=True):
    return TritonKernels(DEVICE, getattr(torch, dtype), batch_invariant)


def product(kernels, x, matrix, kind="plain"):
    width = matrix.outputs // (1 + (kind == "gated"))
    dtype, x = torch.float32 if kind == "logits" else x.dtype, x.to(DEVICE)
    frame = torch.full((len(x) + 1, width + 16), math.nan, dtype=dtype, device=DEVICE)
    if kind == "gated":
        kernels.gated_linear(x, matrix, x.new_empty(len(x), matrix.outputs), frame[:-1, :width])
    else:
        kernels.linear(x, matrix, frame[:-1, :width])
    assert frame[-1].isnan().all() and frame[:, width:].isnan().all()
    return frame[:-1, :width].cpu()


def rows_of(kernels, matrix, ids):
    frame = torch.full((len(ids), matrix.inputs + 16), math.nan, dtype=kernels.dtype, device=DEVICE)
    kernels.lookup(matrix, ids.to(DEVICE), frame[:, :-16])
    assert frame[:, -16:].isnan().all()
    return frame[:, :-16].cpu()


def assert_product(actual, x, weight, bias=None, kind="plain"):
    """Roundings of the weights, which are about 0.1 at most, add up as a random walk."""
    expected, eps = x.double() @ weight.double().T + (0 if bias is None else bias), torch.finfo(x.dtype).eps
    error = max(eps, 2e-6) * (x.shape[1] ** 0.5 * 0.2)
    if kind == "gated":
        gate, up = expected.chunk(2, 1)
        expected, error = torch.nn.functional.silu(gate) * up, error * expected.abs().max().item()
    assert_close(actual.double(), expected, atol=error, rtol=2 * eps)


@pytest.mark.parametrize("dtype", [*DTYPES, "float32"])
@pytest.mark.parametrize("name", CODINGS)
def test_every_coding_gives_the_rows_and_products_of_its_widened_weights(name, dtype):
    """The rows end inside a chunk, in the middle of a turn, and where they can, inside a group."""
    kernels, weight = kernels_for(dtype), random_matrix(name, 38, 1312 if GPU else 352)
    x, bias = torch.randn(3, weight.shape[1]).to(kernels.dtype), torch.randn(38).to(kernels.dtype)
    matrix, ids = kernels.pack(weight, bias), torch.tensor([37, 0])
    assert_close(
        rows_of(kernels, matrix, ids),
        weight.widen()[ids].to(kernels.dtype),
        atol=2e-8,
        rtol=torch.finfo(kernels.dtype).eps,
    )
    assert_product(product(kernels, x, matrix, "logits"), x, weight.widen(), bias)


@pytest.mark.parametrize("name", CODINGS)
def test_a_packed_matrix_keeps_its_size(name):
    weight = random_matrix(name, 4, 3072)
    groups = sum(tensor.nbytes for field, tensor in weight.tensors().items() if field != "codes")
    packed = kernels_for("float16").pack(weight)
    assert packed.data.nbytes == weight.codes.numel() * weight.bits // 8
    size = sum(tensor.untyped_storage().nbytes() for tensor in packed.groups.tensors().values())
    assert size <= (packed.data.nbytes + groups) * (1.15 if name == "by_96" else 1.03)


def test_the_least_and_greatest_numbers_of_fp8_and_of_exponents_are_exact():
    kernels, codes = kernels_for("float32"), torch.arange(256, dtype=torch.uint8)
    fp8 = Quantised(torch.where(codes & 127 == 127, 0, codes).view(torch.float8_e4m3fn)[None], 8, 256, torch.ones(1, 1))
    exponents = codes[None, :250].view(torch.float8_e8m0fnu)
    mxfp4 = Quantised((codes % 16).repeat(32)[None, :8000], 4, 32, exponents, levels=E2M1)
    for weight in (fp8, mxfp4):
        assert torch.equal(rows_of(kernels, kernels.pack(weight), torch.tensor([0])), weight.widen())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "kind"), [("Q4_0", "gated"), ("Q8_0", "logits"), ("GPTQ", "plain")])
def test_a_rows_bits_ignore_the_other_rows_and_outputs_whatever_the_setting(name, kind, dtype):
    counts, shape = ((1, 17, 40, 150, 1100), (4100, 2080)) if GPU else ((1, 17, 70), (76, 288))
    kernels, weight = kernels_for(dtype, batch_invariant=False), random_matrix(name, *shape)
    x, matrix = torch.randn(counts[-1], shape[1]).to(kernels.dtype), kernels.pack(weight)
    whole = product(kernels, x, matrix, kind)
    assert_product(whole, x, weight.widen(), kind=kind)
    for count in (0, *counts[:-1]):
        assert torch.equal(product(kernels, x[len(x) - count :], matrix, kind), whole[len(x) - count :])
    if kind != "gated":
        assert torch.equal(product(kernels, x[:3], kernels.first_outputs(matrix, 21), kind), whole[:3, :21])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "kind"), [("Q5_K", "logits"), ("FP8", "gated"), *[("Q4_0", "logits")] * GPU])
def test_every_tile_that_can_be_chosen_gives_the_same_bits(name, kind, dtype, monkeypatch):
    kernels, weight = kernels_for(dtype), random_matrix(name, 48, 2048 if GPU else 512)
    x, matrix = torch.randn(5, weight.shape[1]).to(kernels.dtype), kernels.pack(weight)
    expected = product(kernels, x, matrix, kind)
    for tile in quantised_tiles(weight.bits, quantised.is_hopper() if GPU else weight.bits < 8):
        monkeypatch.setattr(quantised, "choose_tile", lambda *_, tile=tile: tile)
        assert torch.equal(product(kernels, x, matrix, kind), expected), tile


@pytest.mark.parametrize("batch_invariant", [True, False])
@pytest.mark.parametrize("kind", ["plain", "gated", "logits"])
def test_fused_matrices_may_be_stored_in_different_ways(kind, batch_invariant):
    kernels, first = kernels_for("float16", batch_invariant), random_matrix("Q4_0", 10, 256)
    weights = [first, first[:6], torch.randn(8, 256) / 32, random_matrix("Q6_K", 12, 256)]
    x, bias = torch.randn(3, 256).half(), torch.randn(36).half()
    matrix = kernels.pack_fused(weights, bias)
    assert isinstance(matrix, MixedMatrix) and len(matrix.parts) == 3
    wide = torch.cat([one.widen() if isinstance(one, Quantised) else one for one in weights])
    assert_product(product(kernels, x, matrix, kind), x, wide, bias, kind)


def test_a_matrix_is_packed_in_pieces_from_views_of_any_stride(monkeypatch):
    monkeypatch.setattr(quantised.packing, "_AT_ONCE", 3000)
    kernels, weight = kernels_for("float32"), random_matrix("Q5_0", 7, 1280)
    turned = dataclasses.replace(weight, **{name: one.T.contiguous().T for name, one in weight.tensors().items()})
    assert torch.equal(rows_of(kernels, kernels.pack(turned), torch.arange(7)), weight.widen())
