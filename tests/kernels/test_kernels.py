"""Each back end against the reference and closed forms, on seeded random shapes with poisoned memory.

The Triton kernels run on the GPU if there is one, and otherwise under the interpreter.
"""

import dataclasses
import math
import random

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from forerun.core.attention.buffers import InputBuffers, Segment, lay_out
from forerun.core.attention.draft_batch import as_nodes, fit, on_device
from forerun.core.attention.kv_cache import BlockTable, PagedKV
from forerun.core.attention.tree import Tree
from forerun.kernels import noise
from forerun.kernels.cpu import CpuKernels
from forerun.kernels.interface import DraftTensors, KVLayer, KVShape, Noise, Norm, Pages, Rotary, Scoring
from forerun.kernels.memory import lazy_zeros
from forerun.kernels.reference import ReferenceKernels

GPU = torch.cuda.is_available()
TOLERANCES = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
# The interpreter's bfloat16 arithmetic is wrong.
TRITON = ["triton float32", "triton float16", *["triton bfloat16"] * GPU]
in_float32 = pytest.mark.parametrize("kernels", ["cpu", "triton float32"], indirect=True)


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels()


@pytest.fixture(params=["cpu", *TRITON])
def kernels(request):
    if request.param == "cpu":
        yield request.getfixturevalue("cpu")
        return
    triton = pytest.importorskip("forerun.kernels.triton")
    with torch.device("cuda" if GPU else "cpu") as device:
        yield triton.TritonKernels(device, getattr(torch, request.param.split()[1]))


@pytest.fixture
def both(kernels):
    return kernels, ReferenceKernels(kernels.device, kernels.dtype)


@pytest.fixture(params=range(8))
def rng(request):
    """Each test and back end gets other shapes."""
    rng = random.Random(request.node.name)
    torch.manual_seed(rng.randrange(2**32))
    return rng


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, math.nan, dtype=dtype)


def assert_near(actual, expected):
    assert_close(
        actual,
        expected,
        atol=TOLERANCES[actual.dtype] / (1 + 4 * (actual.itemsize == 4)),
        rtol=TOLERANCES[actual.dtype],
    )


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


@in_float32
def test_the_likeliest_tokens_equal_pytorchs(kernels, rng):
    size = rng.choice([1, 5, 16, 333, 20_000])
    logits, count = torch.randn(4, size) * 3, min(rng.randint(1, 16), size)
    logits[1], logits[2, -1], logits[3] = logits[1].sort().values, math.nan, -math.inf
    (tokens, probs), best = kernels.top(logits, count), logits[:2].softmax(1).topk(count)
    assert_close((tokens[:2], probs[:2]), (best.indices, best.values))
    assert not probs[2:].any() and ((tokens >= 0) & (tokens < size)).all()


def test_norm_and_activation_equal_the_reference(kernels, both, rng):
    rows, width = rng.randint(1, 9), rng.choice([1, 7, 16, 50, 2100])
    x, delta, gates = (torch.randn(rows, n * width).to(kernels.dtype) for n in (1, 1, 2))
    norm = Norm(torch.randn(width).to(rng.choice([kernels.dtype, torch.float32])), 1e-5)
    delta, scale, results = delta if rng.random() < 0.7 else None, rng.choice([1.0, 0.7]), []
    for one in both:
        results.append(poisoned(3, rows + 1, width + 3, dtype=kernels.dtype))
        total, normed, gated = results[-1][:, :rows, :width]
        one.add_rms_norm(x, delta, norm, total, normed, scale)
        one.silu_and_mul(gates * 40, gated)
        assert results[-1].isnan().sum() == results[-1].numel() - 3 * rows * width
    assert_near(*(result.nan_to_num(0) for result in results))


@pytest.mark.parametrize("activation", ["gelu", "sigmoid"])
def test_gates_among_heads_and_the_soft_cap_equal_the_reference(kernels, both, activation):
    torch.manual_seed(0)
    packed, logits, results = (torch.randn(3, 6, 21) * 4).to(kernels.dtype), torch.randn(2, 2100) * 30, []
    logits[0, :2] = torch.tensor([1e9, -1e9])
    for one in both:
        results.append((heads := packed.clone(), capped := logits.clone()))
        one.activate_and_mul(heads[:, 1::2], heads[:, ::2], activation, heads[:, ::2])
        one.soft_cap(capped, 30.0)
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)


def paged(kernels, shapes, slots, entries, tree_width=8):
    blocks = BlockTable(128, slots, entries, kernels.device)
    for held in range(1, entries + 1, 16):  # interleaved, so that no request's pages are adjacent
        for slot in range(slots):
            blocks.reserve(slot, held)
    kv = PagedKV(shapes, blocks, kernels)
    kv.pages.data.fill_(math.nan)
    return kv, InputBuffers(1500, tree_width, blocks, kernels)


def random_tree(rng, size, branching=True):
    parents = [rng.randint(-1, node - 1) if branching else node - 1 for node in range(size)]
    return Tree(tuple(rng.randrange(2) for _ in parents), tuple(parents))


def rows_by_hand(segments, drafts, skip, total, no_slot):
    """Each row's id, slot, position and entry, and the entries that it sees."""
    rows = []
    for one, draft in zip(segments, drafts, strict=True):
        base = one.start + len(one.tokens)
        for entry, token in enumerate(one.tokens, one.start):
            rows.append((token, one.slot, entry - one.first, entry, [*range(one.first, entry + 1)]))
        for node in range(skip, min(skip + one.nodes, len(draft))):
            sees = [*range(one.first, base), *(base + above for above in draft.paths[node + 1])]
            rows.append((draft.tokens[node], one.slot, len(sees) - 1, base + node, sees))
        rows += [(0, no_slot, 0, 0, [])] * min(one.nodes, skip + one.nodes - len(draft))
    return rows + [(0, no_slot, 0, 0, [])] * (total - len(rows))


@in_float32
def test_prepared_rows_are_those_worked_out_by_hand(kernels, both, rng):
    branching, skip, count = rng.random() < 0.6, rng.choice([0, 0, 2]), rng.choice([1, 3, 6, 6, 6, 140])
    drafts = [random_tree(rng, rng.randint(0, 8), branching) for _ in range(count)]
    segments = [
        Segment(rng.randrange(3), rng.randint(5, 50), [7] * rng.choice([0, 1, 1, 3]), rng.randint(1, 4), first=first)
        for first in rng.choices([0, 4], k=count)
    ]
    segments[-1] = dataclasses.replace(segments[-1], nodes=8)  # so that what pads the pass lies beyond its draft
    table, ids, _ = lay_out(segments, count + rng.choice([0, 3]), rng.choice([0, 45]))
    nodes, ends = on_device(fit(as_nodes(drafts), len(table), 8), kernels.device), []
    for one in both:
        buffers, own_ids = paged(one, [], 3, 100)[1], ids.to(kernels.device, copy=True)
        buffers._columns.fill_(-5)
        buffers._tree.fill_(True)
        rows = buffers.place(table.to(kernels.device), len(ids), nodes, skip, own_ids)
        masks = zip(rows.first.tolist(), rows.seen.tolist(), rows.tree.tolist(), strict=True)
        sees = [[*range(first, seen), *(seen + j for j in range(8) if tree[j])] for first, seen, tree in masks]
        found = zip(*(x.tolist() for x in (own_ids, rows.slots, rows.positions, rows.entries)), sees, strict=True)
        assert list(found) == rows_by_hand(segments, drafts, skip, len(ids), 3)
        ends.append(rows.ends)
    assert_close(*ends)


def test_attention_equals_the_reference_on_ragged_batches_with_trees(kernels, both, rng):
    """A prompt, then a pass of drafts, empty drafts, a second chunk and padding. Many processors split the keys."""
    shape = KVShape(rng.randint(1, 2), rng.choice([6, 16, 40, 64]), rng.choice([5, 16, 32, 64]))
    heads, dtype, kernels.processors = shape.heads * rng.choice([1, 3, 4, 7]), kernels.dtype, rng.choice([1, 1, 8])
    drafts = [random_tree(rng, size) for size in (rng.randint(1, 8), 0, rng.randint(0, 8), 0)]
    firsts, lengths = rng.choices([0, 0, 5, 70], k=4), [rng.choice([1, 20, 150]), *rng.choices(range(1, 20), k=3)]
    prompts = [Segment(slot, firsts[slot], [0] * lengths[slot], first=firsts[slot]) for slot in range(4)]
    later = [
        Segment(one.slot, one.first + len(one.tokens), [0] * count, len(draft) + rng.choice([0, 2]), first=one.first)
        for one, draft, count in zip(prompts, drafts, (1, 1, 3, rng.randint(1, 20)), strict=True)
    ]
    sinks = rng.choice([None, torch.randn(heads).to(dtype)])
    scoring = Scoring(0.2, rng.choice([None, None, 1, 3, 20, 90]), rng.choice([None, 2.0]), sinks)
    norms = [Norm(torch.randn(shape.key_dim).to(dtype), 1e-6) for _ in range(rng.choice([0, 2]))]
    norms += [Norm(torch.randn(shape.value_dim), 1e-6)] * bool(norms)
    rotary = rng.choice([None, *(Rotary(torch.rand(260, turned), *norms) for turned in (shape.key_dim, 4))])
    caches = [paged(one, [shape], 4, 260) for one in both]
    for segments, nodes in ((prompts, None), (later, fit(as_nodes(drafts), 4, 8))):
        count, results = sum(len(one.tokens) + one.nodes for one in segments), []
        sizes = ((heads, shape.key_dim), (shape.heads, shape.key_dim), (shape.heads, shape.value_dim))
        queries, keys, values = (torch.randn(count, *size).to(dtype) for size in sizes)
        for one, (kv, buffers) in zip(both, caches, strict=True):
            rows, rotated = buffers.fill(segments, nodes).rows, queries.clone()
            results.append(poisoned(count, heads, shape.value_dim, dtype=dtype))
            one.rotate_and_store(rotated, keys.clone(), values, rotary, kv.layers[0], rows)
            one.rotate_and_store(alone := queries.clone(), None, None, rotary, kv.layers[0], rows)
            assert torch.equal(alone, rotated)
            one.paged_attention(rotated, kv.layers[0], rows, scoring, results[-1])
        assert_near(*results)


@pytest.mark.parametrize("window", [None, 4])
def test_rows_that_see_one_another_match_pytorch_attention(kernels, both, window):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 21, 2, 16).to(kernels.dtype)
    near = (torch.arange(21)[:, None] - torch.arange(21)).abs() < (window or 99)
    heads_first = (x.transpose(0, 1).float() for x in (queries, keys, values))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, near).transpose(0, 1)
    for one in both:
        kv, buffers = paged(one, [KVShape(2, 16, 16)], 1, 32)
        rows, out = buffers.fill([Segment(0, 0, [0] * 21)]).rows, poisoned(21, 2, 16, dtype=kernels.dtype)
        one.rotate_and_store(queries, keys, values, None, kv.layers[0], rows)
        one.paged_attention(
            queries, kv.layers[0], dataclasses.replace(rows, seen=rows.ends), Scoring(0.25, window), out
        )
        assert_near(out, expected.to(kernels.dtype))


def test_an_accepted_path_moves_in_every_layer_and_nothing_else_does(kernels, both, rng):
    shapes = [KVShape(rng.randint(1, 3), rng.choice([6, 700]), rng.choice([5, 32])) for _ in range(2)]
    paths = [rng.choice(random_tree(rng, 8).paths) for _ in range(3)]
    segments = [Segment(slot, rng.randint(0, 30), [0]) for slot in (2, 0, 1)]
    table, path = (
        lay_out(segments)[0].to(kernels.device),
        torch.tensor([[*one, *[0] * (8 - len(one))] for one in paths]),
    )
    for one in both:
        kv, expected = paged(one, shapes, 3, 48)[0], paged(one, shapes, 3, 48)[0]
        expected.pages.data[:10] = kv.pages.data[:10].normal_()
        for segment, nodes in zip(segments, paths, strict=True):
            for depth, node in enumerate(nodes):
                (to, at), (page, offset) = (divmod(segment.start + 1 + index, 16) for index in (depth, node))
                to, page = kv.blocks.table[segment.slot, [to, page]]
                for old, new in zip(kv.layers, expected.layers, strict=True):
                    new.keys[to, :, :, at], new.values[to, :, at] = (
                        old.keys[page, :, :, offset],
                        old.values[page, :, offset],
                    )
        one.copy_accepted_kv(kv.pages, table, path, torch.tensor([len(nodes) for nodes in paths]))
        assert torch.equal(kv.pages.data[:10], expected.pages.data[:10])


def random_noise(rows):
    return Noise(torch.randint(2**62, (rows,)), torch.randint(10**6, (rows,)), torch.randint(40, (rows,)))


@in_float32
def test_sampling_operations_equal_the_reference(both, rng):
    rows, size = 6, rng.choice([1, 5, 16, 333, 5000, 20_000])
    logits = torch.randn(rows, size) * 3
    cuts = [rng.choices(values, k=rows) for values in ([0.5, 1.0], [0.0, 0.1], [0, 1, 4], [1.0, 0.8, 1e-9])]
    greedy, keys, tokens = torch.rand(rows) < 0.3, random_noise(rows), torch.randint(size, (rows,))
    logits[0], logits[1, 1::2], results = logits[0].round(), -math.inf, []  # ties, and banned tokens
    for one in both:
        cut = logits.clone()
        one.filter_logits(cut, *map(torch.tensor, cuts))
        results.append([cut, *one.sample(cut, greedy, keys), *one.score(cut, tokens)])
    assert_close(*results)


@in_float32
def test_rows_that_are_no_distribution_are_flagged_and_ties_go_to_the_first(both):
    logits = torch.zeros(4, 9000)
    logits[0, 35], logits[1, 5000], logits[2] = math.nan, math.inf, -math.inf
    logits[3, [20, 33, 8000]] = 50
    for one in both:
        tokens, valid = one.sample(logits, torch.tensor([False, True, False, True]), random_noise(4))
        assert (tokens.tolist(), valid.tolist()) == ([0, 0, 0, 20], [False, False, False, True])


@in_float32
def test_following_picks_equals_the_reference(kernels, both, rng):
    width, branching = rng.choice([1, 4, 9, 40]), rng.random() < 0.7
    nodes = as_nodes([random_tree(rng, size, branching) for size in (width, 0, *rng.choices(range(width + 1), k=10))])
    nodes, picks = on_device(nodes, kernels.device), torch.randint(2, (12, width + 1))
    assert_close(*(one.verify_tree(nodes, picks) for one in both))


@pytest.mark.parametrize("kernels", ["triton float32"], indirect=True)
@pytest.mark.parametrize("block", [False, True])
def test_the_ratio_test_and_drawn_lengths_equal_the_reference(both, rng, block):
    count, width, size = 6, rng.randint(1, 5), rng.choice([3, 70, 4500])
    lengths = torch.tensor([0, width, *rng.choices(range(width + 1), k=count - 2)])
    rows = torch.randperm(count)[:, None] * (width + 1) + torch.arange(width + 1).minimum(lengths[:, None])
    logits = torch.randn(count * (width + 1), size) * 2
    probs = (logits[rows[:, :-1]] + torch.randn(count, width, size)).softmax(2)
    logits[:, 0] = -math.inf
    nodes = DraftTensors(lengths, torch.multinomial(probs.flatten(0, 1), 1).view(count, width))
    probs[torch.arange(width) >= lengths[:, None]] = math.nan
    keys, rates, results = random_noise(count), torch.rand(width).sort(descending=True).values, []
    for one in both:
        accepted, residual = one.ratio_test(nodes, probs, logits, rows, keys, block)
        results.append([accepted, residual.exp(), one.draw_lengths(lengths, rates, keys)])
    assert_close(*results, atol=1e-6, rtol=1e-4)


def far_apart(rows, width, dtype):
    """Rows 2**30 numbers apart, so that the third lies beyond any int32."""
    size = (rows - 1) * 2**30 + width
    return (torch.empty(size, dtype=dtype) if GPU else lazy_zeros(size, dtype)).as_strided((rows, width), (2**30, 1))


@pytest.mark.parametrize("kernels", ["triton float16"], indirect=True)
def test_offsets_into_the_cache_and_the_logits_do_not_overflow_32_bits(both):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 20, 1, 16).half()
    logits, probs, keyed, results = torch.randn(3, 50), torch.randn(3, 2, 50).softmax(2), random_noise(3), []
    nodes, rows = DraftTensors(torch.tensor([2, 1, 2]), torch.randint(50, (3, 2))), torch.tensor([[2, 1, 0]] * 3)
    for one, make in zip(both, (far_apart, lambda *size, dtype: torch.empty(size, dtype=dtype)), strict=True):
        kv, buffers = paged(one, [KVShape(1, 16, 16)], 1, 32)
        data, placed, out = (
            make(3, 512, dtype=torch.half).zero_(),
            buffers.fill([Segment(0, 0, [0] * 20)]).rows,
            queries * 0,
        )
        layer = KVLayer(*data.unflatten(1, (2, 1, 16, 16)).unbind(1))
        one.rotate_and_store(queries, keys, values, None, layer, placed)
        one.paged_attention(queries, layer, placed, Scoring(0.25), out)
        pages, segments = (
            Pages(data, kv.pages.starts, kv.pages.steps, kv.blocks.table),
            lay_out([Segment(0, 14, [0])])[0],
        )
        one.copy_accepted_kv(pages, segments.to(data.device), torch.tensor([[2, 4]]), torch.tensor([2]))
        x, q = make(3, 50, dtype=torch.float32).copy_(logits), make(3, 100, dtype=torch.float32).copy_(probs.flatten(1))
        one.filter_logits(x, *map(torch.tensor, ([0.5] * 3, [0.0] * 3, [20] * 3, [0.9] * 3)))
        accepted, residual = one.ratio_test(nodes, q.unflatten(1, (2, 50)), x, rows, keyed, True)
        drawn = [*one.sample(x, torch.zeros(3).bool(), keyed), *one.score(x, nodes.lengths), accepted, residual.exp()]
        results.append([out, data.clone(), x.clone(), *drawn])
    assert_close(*results, atol=5e-3, rtol=1e-3)


def test_draws_follow_the_softmax_across_neighbouring_positions(cpu):
    count, logits = 200_000, torch.linspace(0, -7, 40)
    keys = Noise(torch.full((count,), 7), torch.arange(count), torch.zeros(count, dtype=torch.int64))
    tokens, _ = cpu.sample(logits.expand(count, -1), torch.zeros(count, dtype=torch.bool), keys)
    assert stats.chisquare(tokens.bincount(minlength=40), logits.double().softmax(0) * count).pvalue > 1e-3


def test_noise_is_uniform_and_uncorrelated_between_ids_positions_and_streams():
    grid = torch.cartesian_prod(torch.arange(100), torch.arange(4))
    values = noise.uniform(Noise(torch.full((400,), 3), *grid.T), 500).view(100, 4, 500)
    assert stats.kstest(values.flatten(), "uniform").pvalue > 1e-3
    for axis in range(3):
        assert abs(stats.pearsonr(values.flatten(), values.roll(1, axis).flatten()).statistic) < 0.01


@pytest.mark.parametrize("small_cache", [False, True])
def test_cpu_attention_has_work_for_64_threads_and_the_same_bits_however_it_is_split(small_cache, rng, monkeypatch):
    """With a float16 cache, its result is that of a float32 cache on rounded keys and values."""
    shape, group = KVShape(rng.choice([1, 8]), rng.choice([6, 128]), rng.choice([40, 128])), rng.choice([1, 4])
    draft, length, scoring = (
        random_tree(rng, rng.choice([0, 5])),
        rng.randint(1, 300),
        Scoring(0.1, rng.choice([None, 70])),
    )
    queries = torch.randn(length + 1 + len(draft), shape.heads * group, shape.key_dim)
    keys, values = (torch.randn(len(queries), shape.heads, dim) for dim in (shape.key_dim, shape.value_dim))
    values[0, 0, 0], results = 1e6, []
    for threads in (1, 3, 64):
        kernels = CpuKernels(small_cache=small_cache and threads > 1)
        stored = [x.clamp(-65504, 65504).half().float() if small_cache and threads == 1 else x for x in (keys, values)]
        kv, buffers = paged(kernels, [shape], 1, 320)
        for segment, nodes in ((Segment(0, 0, [0] * length), None), (Segment(0, length, [0], len(draft)), [draft])):
            rows = buffers.fill([segment], nodes and fit(as_nodes(nodes), 1, 8)).rows
            own = [x[segment.start :][: len(rows.slots)] for x in (queries, *stored)]
            kernels.rotate_and_store(*own, None, kv.layers[0], rows)
        results.append(poisoned(len(own[0]), shape.heads * group, shape.value_dim))
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            replay = kernels.record(lambda: kernels.paged_attention(own[0], kv.layers[0], rows, scoring, results[-1]))  # noqa: B023
        replay()
        assert torch.equal(results[-1], results[0])
    assert min(job.tasks for job in replay.args[0].jobs) >= min(64, results[0].numel() // 32)
