"""The kernels of a mixture of experts, against loops over each row's picks in float64."""

import math

import pytest
import torch
from torch.testing import assert_close

from forerun.kernels.cpu import CpuKernels
from forerun.kernels.quantised import Quantised
from forerun.kernels.reference import ReferenceKernels
from forerun.kernels.routing import Clamp, Router, Routes, most_tiles
from gpu_codings import CODINGS, random_matrix

GPU = torch.cuda.is_available()
TUNED = ["cpu", "triton"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kernels_for(name, dtype=torch.float16):
    if name == "triton":
        pytest.importorskip("triton")
        from forerun.kernels.triton import TritonKernels

        return TritonKernels(torch.device("cuda" if GPU else "cpu"), dtype)
    return CpuKernels() if name == "cpu" else ReferenceKernels(torch.device("cpu"), torch.float32)


def empty_routes(kernels, rows, top_k):
    sizes = ((rows, top_k), (rows, top_k), (rows * top_k,), (4 * rows * top_k,))
    experts, *rest = (torch.full(size, 10**12, device=kernels.device) for size in sizes)
    return Routes(experts, experts.float(), *rest)


def routed(kernels, logits, top_k, padding=(), **router):
    seen, routes = torch.ones(len(logits), dtype=torch.int64), empty_routes(kernels, len(logits), top_k)
    seen[list(padding)] = 0
    router = {name: one.to(kernels.device) if torch.is_tensor(one) else one for name, one in router.items()}
    kernels.route(logits.to(kernels.device), Router(**router), seen.to(kernels.device), routes)
    return routes


def packed(kernels, experts, biases=None):
    """`experts` has each one's list of matrices to fuse."""
    return kernels.pack_experts(list(map(kernels.pack_fused, experts, biases or [None] * len(experts))))


def by_pick(kernels, x, matrices, routes, gating=None):
    """[T, K, outputs]. Nothing may be written around the result."""
    x, picks, width = x.to(kernels.device, kernels.dtype), routes.places.numel(), matrices.outputs // (1 + bool(gating))
    frame = x.new_full((picks + 1, width + 16), math.nan)
    if gating:
        kernels.gated_expert_linear(x, matrices, routes, gating, x.new_zeros(picks, 2 * width), frame[:-1, :width])
    else:
        kernels.expert_linear(x, True, matrices, routes, frame[:-1, :width])
    assert frame[-1].isnan().all() and frame[:, width:].isnan().all()
    return frame[routes.places, :width].cpu()


def products(x, experts, routes, biases=None):
    wide = [
        torch.cat([one.widen() if isinstance(one, Quantised) else one.float() for one in parts]) for parts in experts
    ]
    picked = routes.experts.cpu()
    sums = torch.einsum("ti,tkoi->tko", x.double(), torch.stack(wide).double()[picked])
    return sums if biases is None else sums + torch.stack(biases)[picked]


@pytest.mark.parametrize("backend", ["reference", *TUNED])
@pytest.mark.parametrize("kind", ["softmax", "renormalised", "sigmoid"])
def test_a_row_picks_its_best_experts_and_the_first_of_equals(backend, kind):
    logits, bias, scales = (torch.randn(5, 37) * 2).round(), torch.randn(37), torch.rand(37) + 1
    logits[0] = 0
    router = {"sigmoid": True, "bias": bias, "scales": scales} if kind == "sigmoid" else {}
    routes = routed(kernels_for(backend), logits, 3, renormalise=kind != "softmax", **router)
    for row, experts, weights in zip(logits.double(), routes.experts.tolist(), routes.weights.cpu(), strict=True):
        scores = row.sigmoid() if router else row.exp() / row.exp().sum()
        assert experts == sorted(range(37), key=(-scores - bias * bool(router)).tolist().__getitem__)[:3]
        expected = scores[experts] / (1 if kind == "softmax" else scores[experts].sum() + 1e-6 * bool(router))
        assert_close(weights, (expected * scales[experts] ** bool(router)).float())


@pytest.mark.parametrize(("backend", "rows"), [("cpu", 1), ("cpu", 300), ("triton", 1), ("triton", 140)])
def test_tiles_hold_every_pick_once_and_no_expert_that_was_not_picked(backend, rows):
    kernels, logits = kernels_for(backend), torch.randn(rows + 1, 9) + torch.tensor([9, 0, -99, 1, 0, 0, -2, -99, 0])
    routes = routed(kernels, logits, 4, padding=[1])
    plain = routed(kernels_for("reference"), logits, 4, padding=[1])
    assert routes.places.tolist() == plain.places.tolist() and routes.places[1].tolist() == [-1] * 4
    count, *words = routes.tiles.tolist()
    tiles = torch.tensor(words[: 3 * count]).view(-1, 3).tolist()
    held = [(expert, int(routes.rows[place])) for expert, first, size in tiles for place in range(first, first + size)]
    assert held == sorted((one, row) for row, own in enumerate(plain.experts.tolist()) for one in own if row != 1)
    assert count <= most_tiles(routes, 9, max(size for *_, size in tiles))


@pytest.mark.parametrize("backend", TUNED)
@pytest.mark.parametrize("coding", [torch.bfloat16, torch.float16, torch.float32, *CODINGS], ids=str)
def test_each_pick_is_multiplied_by_its_own_expert_in_every_coding(backend, coding):
    kernels = kernels_for(backend)
    experts = [
        [random_matrix(coding, 38, 160) if coding in CODINGS else (torch.randn(38, 150) / 20).to(coding)]
        for _ in range(3)
    ]
    x, biases = torch.randn(3, experts[0][0].shape[1]).half().float(), list(torch.randn(3, 38).half().float())
    routes = routed(kernels, torch.tensor([[0.0, 1, 2], [0, 2, 1], [0, 1, 2]]), 2)
    found = by_pick(kernels, x, packed(kernels, experts, biases), routes)
    rounded = backend == "cpu" and coding in CODINGS
    assert_close(found.double(), products(x, experts, routes, biases), atol=0.04 if rounded else 0.004, rtol=0.002)


@pytest.mark.parametrize("backend", ["reference", *TUNED])
@pytest.mark.parametrize("gating", ["silu", "gelu", Clamp(0.5, 1.7)], ids=str)
@pytest.mark.parametrize("alike", [True, False])
def test_gates_act_on_their_values_however_each_expert_is_stored(backend, gating, alike):
    kernels, names = kernels_for(backend), [("Q8_0", "Q8_0"), ("FP8", "FP8"), ("Q8_0", "Q8_0" if alike else "GPTQ")]
    experts = [[random_matrix(name, 20, 128) for name in pair] for pair in names]
    x, routes = torch.randn(3, 128).half().float(), routed(kernels, torch.eye(3), 2)
    gate, up = products(x, experts, routes).chunk(2, 2)
    if isinstance(gating, Clamp):
        gate, up = gate.clamp(max=0.5), up.clamp(-0.5, 0.5) + 1
    inner = {"silu": gate, "gelu": (gate + 0.044715 * gate**3) * (8 / math.pi) ** 0.5}.get(gating, 1.7 * gate)
    found = by_pick(kernels, x, packed(kernels, experts), routes, gating)
    assert_close(found.double(), gate * inner.sigmoid() * up, atol=0.02 if backend == "cpu" else 0.003, rtol=0.003)


class Layer:
    """Routing, both products and the sum, which the CPU records once and replays with other routes."""

    def __init__(self, kernels, coding):
        def matrices(outputs, inputs):
            make = (
                (lambda: random_matrix(coding, outputs, inputs)) if coding else lambda: torch.randn(outputs, inputs) / 9
            )
            return packed(kernels, [[make()] for _ in range(4)])

        self.kernels, self.gate_up, self.down, self.runs = kernels, matrices(64, 64), matrices(64, 32), {}

    def _record(self, rows):
        kernels, routes = self.kernels, empty_routes(self.kernels, rows, 3)
        sizes = ((rows, 64), (rows, 64), (3 * rows, 64), (3 * rows, 32), (3 * rows, 64))
        x, out, gates, activated, results = (
            torch.zeros(size, device=kernels.device).to(kernels.dtype) for size in sizes
        )
        logits, seen = torch.zeros(rows, 5, device=kernels.device), torch.ones(rows, device=kernels.device).long()

        def run():
            kernels.route(logits[:, :4], Router(), seen, routes)
            kernels.gated_expert_linear(x, self.gate_up, routes, "silu", gates, activated)
            kernels.expert_linear(activated, False, self.down, routes, results)
            kernels.combine_experts(results, routes, x, logits[:, 4:], out)

        return x, logits, out, kernels.record(run)

    def __call__(self, rows):
        x, logits, out, run = self.runs.get(len(rows)) or self.runs.setdefault(len(rows), self._record(len(rows)))
        x.copy_(rows), logits.copy_(rows[:, :5]), run()
        return out.to("cpu", copy=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy warns of NaN
@pytest.mark.parametrize(("backend", "rows"), [("cpu", 230), ("triton", 22)])
@pytest.mark.parametrize("coding", [None, "Q4_0"])
def test_a_row_has_the_same_bits_alone_and_beside_any_others_even_nan(backend, rows, coding):
    layer, x = Layer(kernels_for(backend), coding), torch.randn(rows, 64).round(decimals=1)
    x[1], x[2], x[3, 0] = math.nan, -math.inf, math.inf
    if backend == "triton":
        from triton_interpreter import ordered_dots
    with ordered_dots() if backend == "triton" else torch.no_grad():
        together, picked = layer(x), [0, 4, rows - 1] if backend == "triton" else [0, *range(4, rows)]
        assert together[1].isnan().all() and together[picked].isfinite().all()
        assert torch.equal(torch.cat([layer(x[row, None]) for row in picked]), together[picked])
    if backend == "cpu":
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(3)
            assert torch.equal(layer(x.flip(0)).flip(0)[picked], together[picked])
        finally:
            torch.set_num_threads(threads)


@pytest.mark.parametrize("backend", ["reference", *TUNED])
def test_results_are_weighed_and_join_the_shared_experts_and_padding_takes_none(backend):
    kernels = kernels_for(backend, torch.float32)
    routes = routed(kernels, torch.randn(3, 5), 2, padding=[2])
    results, shared, gate, out = (
        torch.randn(size, device=kernels.device) for size in ((6, 21), (3, 21), (3, 1), (3, 21))
    )
    results[4:] = math.nan
    kernels.combine_experts(results, routes, shared, gate, out)
    expected = shared * gate.sigmoid()
    expected[:2] += torch.einsum("tk,tkw->tw", routes.weights[:2], results[routes.places[:2]])
    assert_close(out, expected)
