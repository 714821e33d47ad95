"""The CPU kernels against the reference and closed forms, on seeded random shapes with poisoned memory."""

import math
import random

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from forerun.core.buffers import InputBuffers, Segment
from forerun.core.kv_cache import BlockTable, PagedKV
from forerun.core.tree import Tree
from forerun.kernels import noise
from forerun.kernels.cpu import CpuKernels
from forerun.kernels.interface import KVShape, Noise, Norm, Rotary, Scoring
from forerun.kernels.reference import ReferenceKernels

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels()


@pytest.fixture(scope="module")
def reference():
    return ReferenceKernels(CPU, torch.float32)


@pytest.fixture(params=range(12))
def rng(request):
    torch.manual_seed(request.param)
    return random.Random(request.param)


def poisoned(*shape):
    return torch.full(shape, math.nan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_linear_is_the_product_and_a_row_ignores_its_neighbours(cpu, rng, dtype):
    rows, inputs, outputs = rng.choice([1, 2, 5, 7, 13, 210]), rng.randint(1, 90), rng.randint(1, 130)
    weight, bias, x = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs), torch.randn(rows, inputs)
    weight[0, 0] = 3e-6  # subnormal in float16
    bias = bias if rng.random() < 0.5 else None
    matrix, frame = cpu.pack(weight, bias), poisoned(rows + 1, outputs + 3)
    cpu.linear(x, matrix, frame[:rows, :outputs])
    expected = x.double() @ weight.double().T + (0 if bias is None else bias)
    assert_close(frame[:rows, :outputs], expected.float(), atol=1e-4, rtol=1e-5)
    assert frame[rows].isnan().all() and frame[:, outputs:].isnan().all()
    for row in {0, rows // 2, rows - 1}:
        alone = poisoned(1, outputs)
        cpu.linear(x[row : row + 1], matrix, alone)
        assert torch.equal(alone[0], frame[row, :outputs])
    table = poisoned(outputs, inputs)
    cpu.lookup(matrix, torch.arange(outputs), table)
    assert torch.equal(table, weight.float())


def test_norm_and_activation_equal_the_reference(cpu, reference, rng):
    rows, width = rng.randint(1, 9), rng.choice([1, 7, 16, 50, 2100])
    x, delta, gates = torch.randn(rows, width), torch.randn(rows, width), torch.randn(rows, 2 * width) * 40
    norm, delta = Norm(torch.randn(width), 1e-5), delta if rng.random() < 0.7 else None
    results = []
    for kernels in (cpu, reference):
        results.append(poisoned(3, rows, width))
        kernels.add_norm(x, delta, norm, results[-1][0], results[-1][1])
        kernels.gated_silu(gates, results[-1][2])
    assert_close(*results)


def paged(kernels, shape, slots, entries):
    blocks = BlockTable(64, slots, entries, CPU)
    for held in range(1, entries + 1):  # interleaved, so that no request's pages are adjacent
        for slot in range(slots):
            blocks.reserve(slot, held)
    kv = PagedKV([shape], blocks, kernels)
    kv.layers[0].keys.fill_(math.nan)
    kv.layers[0].values.fill_(math.nan)
    return kv, InputBuffers(400, 8, 1, blocks, kernels)


def test_attention_equals_the_reference_on_ragged_batches_with_trees(cpu, reference, rng):
    shape = KVShape(rng.randint(1, 3), rng.choice([6, 16, 40, 64]), rng.choice([5, 16, 32, 64]))
    heads, segments = shape.heads * rng.choice([1, 3, 4, 7]), []
    for slot in range(3):
        parents = tuple(rng.randint(-1, node - 1) for node in range(rng.randint(0, 8)))
        first = rng.choice([0, 0, 5])
        segments.append(Segment(slot, first, [0] * rng.randint(1, 70), Tree((0,) * len(parents), parents), first=first))
    count = sum(len(segment.tokens) + len(segment.draft) for segment in segments)
    sinks = rng.choice([None, torch.randn(heads)])
    scoring = Scoring(0.3, rng.choice([None, 1, 3, 20]), rng.choice([None, 2.0]), sinks)
    norms = [Norm(torch.randn(shape.key_dim), 1e-6) for _ in range(rng.choice([0, 2]))]
    rotary = rng.choice([None, Rotary(torch.rand(100, shape.key_dim), *norms)])
    queries, keys = torch.randn(count, heads, shape.key_dim), torch.randn(count, shape.heads, shape.key_dim)
    values, results = torch.randn(count, shape.heads, shape.value_dim), []
    for kernels in (cpu, reference):
        kv, buffers = paged(kernels, shape, 3, 100)
        rows, rotated = buffers.fill(segments).rows, queries.clone()
        results.append(poisoned(count, heads, shape.value_dim))
        kernels.rotate_and_store(rotated, keys.clone(), values, rotary, kv.layers[0], rows)
        kernels.attend(rotated, kv.layers[0], rows, scoring, results[-1])
    assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 4])
def test_rows_that_see_one_another_match_pytorch_attention(cpu, reference, window):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 21, 2, 16)
    near = (torch.arange(21)[:, None] - torch.arange(21)).abs() < (window or 99)
    heads_first = (x.transpose(0, 1) for x in (queries, keys, values))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, near).transpose(0, 1)
    for kernels in (cpu, reference):
        kv, buffers = paged(kernels, KVShape(2, 16, 16), 1, 32)
        rows, out = buffers.fill([Segment(0, 0, [0] * 21)]).rows, poisoned(21, 2, 16)
        rows.seen.fill_(21)
        kernels.rotate_and_store(queries, keys, values, None, kv.layers[0], rows)
        kernels.attend(queries, kv.layers[0], rows, Scoring(0.25, window), out)
        assert_close(out, expected)


def random_noise(rows):
    return Noise(torch.randint(2**62, (rows,)), torch.randint(10**6, (rows,)), torch.randint(40, (rows,)))


def test_sampling_operations_equal_the_reference(cpu, reference, rng):
    rows, size = 8, rng.choice([1, 5, 16, 333, 5000])
    logits = torch.randn(rows, size) * 3
    cuts = [
        [rng.choice(values) for _ in range(rows)] for values in ([0.5, 1.0], [0.0, 0.1], [0, 1, 4], [1.0, 0.8, 1e-9])
    ]
    greedy, keys, tokens = torch.rand(rows) < 0.3, random_noise(rows), torch.randint(size, (rows,))
    results = []
    for kernels in (cpu, reference):
        cut = logits.clone()
        kernels.truncate(cut, *map(torch.tensor, cuts))
        results.append([cut, *kernels.pick(cut, greedy, keys), *kernels.score(cut, tokens)])
    assert_close(*results)


def test_rows_that_are_no_distribution_are_flagged_and_ties_go_to_the_first(cpu, reference):
    logits = torch.zeros(4, 37)
    logits[0, 35], logits[1, 2], logits[2] = math.nan, math.inf, -math.inf
    logits[3, [20, 33]] = 50
    for kernels in (cpu, reference):
        tokens, valid = kernels.pick(logits, torch.tensor([False, True, False, True]), random_noise(4))
        assert (tokens.tolist(), valid.tolist()) == ([0, 0, 0, 20], [False, False, False, True])


def test_following_picks_equals_the_reference(cpu, reference, rng):
    nodes = rng.randint(1, 9)
    parents = torch.tensor([[rng.randint(-1, node - 1) for node in range(nodes)] for _ in range(30)])
    draft = torch.randint(2, (30, nodes)), parents, torch.randint(nodes + 1, (30,)), torch.randint(2, (30, nodes + 1))
    assert_close(cpu.follow(*draft), reference.follow(*draft))


def test_draws_follow_the_softmax_across_neighbouring_positions(cpu):
    count, logits = 200_000, torch.linspace(0, -7, 40)
    keys = Noise(torch.full((count,), 7), torch.arange(count), torch.zeros(count, dtype=torch.int64))
    tokens, _ = cpu.pick(logits.expand(count, -1), torch.zeros(count, dtype=torch.bool), keys)
    assert stats.chisquare(tokens.bincount(minlength=40), logits.double().softmax(0) * count).pvalue > 1e-3


def test_noise_is_uniform_and_uncorrelated_between_ids_positions_and_streams():
    grid = torch.cartesian_prod(torch.arange(100), torch.arange(4))
    values = noise.uniform(Noise(torch.full((400,), 3), *grid.T), 500).view(100, 4, 500)
    assert stats.kstest(values.flatten(), "uniform").pvalue > 1e-3
    for axis in range(3):
        assert abs(stats.pearsonr(values.flatten(), values.roll(1, axis).flatten()).statistic) < 0.01
