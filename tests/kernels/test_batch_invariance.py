"""A row's bits from the Triton kernels, alone and among others. With no GPU, `tl.dot` is made sensitive to order."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from forerun.core.attention.buffers import InputBuffers, Segment
from forerun.core.attention.draft_batch import as_nodes, fit
from forerun.core.attention.kv_cache import BlockTable, PagedKV, pages_for
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.kernels.interface import KVShape, Scoring

pytest.importorskip("triton")
from launches import attention_launches, tiles
from triton_interpreter import ordered_dots

from forerun.kernels.triton import TritonKernels, linear
from forerun.kernels.triton import attention as attention_kernels

GPU = torch.cuda.is_available()


@pytest.fixture(params=["float32", "float16", *["bfloat16"] * GPU])
def kernels(request):
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu") as device, ordered_dots():
        yield TritonKernels(device, getattr(torch, request.param))


def product(kernels, x, matrix, kind):
    width = matrix.outputs // (1 + (kind == "gated"))
    frame = torch.full((len(x) + 1, width + 16), math.nan, dtype=torch.float32 if kind == "logits" else x.dtype)
    if kind == "gated":
        kernels.gated_linear(x, matrix, x.new_empty(len(x), matrix.outputs), frame[:-1, :width])
    else:
        kernels.linear(x, matrix, frame[:-1, :width])
    assert frame[-1].isnan().all() and frame[:, width:].isnan().all()
    return frame[:-1, :width]


@pytest.mark.parametrize("kind", ["plain", "gated", "logits"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "biased"), [(38, 50, True), (4096, 2048, False) if GPU else (70, 272, False)]
)
def test_a_product_is_right_and_ignores_the_other_rows_and_outputs(kernels, kind, outputs, inputs, biased):
    counts = (1, 17, 40, 70, 150, 300, 1100) if GPU else (1, 17, 40, 150)
    x, weight = torch.randn(counts[-1], inputs).to(kernels.dtype), torch.randn(outputs, inputs).to(kernels.dtype) / 32
    bias = torch.randn(outputs).to(kernels.dtype) if biased else None
    whole = product(kernels, x, kernels.pack(weight, bias), kind)
    expected = x.double() @ weight.double().T + (bias if biased else 0)
    if kind == "gated":
        expected = torch.nn.functional.silu(expected[:, : outputs // 2]) * expected[:, outputs // 2 :]
    assert_close(whole, expected.to(whole.dtype), atol=1e-4, rtol=max(torch.finfo(whole.dtype).eps, 1e-4))
    for count in counts[:-1]:
        assert torch.equal(product(kernels, x[-count:].clone(), kernels.pack(weight, bias), kind), whole[-count:])
    if kind != "gated":
        assert torch.equal(
            product(kernels, x[:3], kernels.pack(weight[:16], bias[:16] if biased else None), kind), whole[:3, :16]
        )


@pytest.mark.parametrize("kind", ["plain", "gated"])
def test_every_tile_that_can_be_chosen_gives_the_same_bits(kernels, kind, monkeypatch):
    x, matrix = torch.randn(19, 1024).to(kernels.dtype), kernels.pack(torch.randn(96, 1024) / 32)
    expected = product(kernels, x, matrix, kind)
    for tile in {tile for outputs in (512, 4096, 6144, 24576, 151936) for tile in tiles(outputs, x.itemsize)}:
        monkeypatch.setattr(linear, "choose_tile", lambda *_, tile=tile: tile)
        assert torch.equal(product(kernels, x, matrix, kind), expected), tile


class Attention:
    """One layer's cache, filled from one text's queries, keys and values."""

    def __init__(self, kernels, length, scoring, dim=128 if GPU else 16):
        self.kernels, self.scoring, heads = kernels, scoring, 8 if GPU else 1
        self.text = [torch.randn(2 * length, heads * group, dim).to(kernels.dtype) for group in (4, 1, 1)]
        blocks = BlockTable(2 * pages_for(length + 32), 2, length + 32, kernels.device)
        for slot in range(2):
            blocks.reserve(slot, length + 32)
        self.kv = PagedKV([KVShape(heads, dim, dim)], blocks, kernels)
        self.kv.pages.data.fill_(math.nan)
        self.buffers = InputBuffers(2 * length, 32, blocks, kernels)

    def run(self, segments, sources, drafts=None, attend=True):
        rows = self.buffers.fill(segments, drafts and fit(as_nodes(drafts), len(drafts), 32)).rows
        queries, keys, values = (x[list(sources)] for x in self.text)
        out = torch.full_like(queries, math.nan)
        self.kernels.rotate_and_store(queries, keys, values, None, self.kv.layers[0], rows)
        if attend:
            self.kernels.paged_attention(queries, self.kv.layers[0], rows, self.scoring, out)
        return out


@pytest.mark.parametrize("blocks", [1, 2, 5, 18, *[40, 130] * GPU])
def test_attention_gives_a_row_the_same_bits_alone_in_a_chunk_and_in_a_tree(kernels, blocks):
    """The accepted path crosses the end of a block, and in most cases of a run, and skips nodes on its way."""
    rng, depth = random.Random(blocks), 7
    start = blocks * (16 if kernels.dtype == torch.float32 else 64) - rng.randint(2, depth)
    end = start + 1 + depth
    scoring = Scoring(0.3, {2: 3, 5: start // 2}.get(blocks), 4.0 if blocks == 5 else None)
    attention = Attention(kernels, end + 32, scoring)
    attention.run([Segment(0, 0, [0] * start)], range(start), attend=False)
    alone = torch.cat([attention.run([Segment(0, at, [0])], [at]) for at in range(start, end)])
    assert alone.isfinite().all()

    parents, path = [], [-1]
    for _ in range(depth):
        parents += [rng.randint(-1, len(parents) - 1) for _ in range(rng.randint(1, 3))]
        path.append(len(parents))
        parents.append(path[-2])
    tree = Tree((0,) * len(parents), tuple(parents))
    sources = [start + path.index(node) if node in path else end + node for node in range(-1, len(tree))]
    for kernels.processors in (1, 1000):  # keys are split only when the processors would be idle
        first = 0 if GPU else max(start - 20, 0)
        assert torch.equal(
            attention.run([Segment(0, first, [0] * (end - first))], range(first, end))[start - first :], alone
        )
        segments = [Segment(1, 0, [0] * 3), Segment(0, start, [0], len(tree))]
        out = attention.run(segments, [5, 6, 7, *sources], [NO_DRAFT, tree])
        assert torch.equal(out[[4 + node for node in path]], alone)


def test_every_launch_that_can_be_chosen_for_heads_of_128_gives_the_same_and_the_right_bits(kernels, monkeypatch):
    start = 2 * attention_kernels.block_length(128, 128, kernels.dtype.itemsize) + 3
    attention = Attention(kernels, start + 32, Scoring(128**-0.5), dim=128)
    attention.run([Segment(0, 0, [0] * start)], range(start), attend=False)
    rows = range(start, start + 3)
    alone = attention.run([Segment(0, start, [0] * 3)], rows)
    queries, keys, values = (x[: rows.stop].transpose(0, 1).float() for x in attention.text)
    exact = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    assert_close(alone.float(), exact.transpose(0, 1)[start:], atol=torch.finfo(alone.dtype).eps + 1e-5, rtol=0)
    for launch, trees in attention_launches(32, 8, 128, kernels.dtype.itemsize):
        monkeypatch.setattr(attention_kernels, "choose_launch", lambda *_, launch=launch: launch)
        if trees:
            out = attention.run([Segment(0, start, [0], 3)], [start, 0, *rows[1:]], [Tree((0, 0, 0), (-1, -1, 1))])
        else:
            out = attention.run([Segment(0, start, [0] * 3)], rows)
        assert torch.equal(out[[0, -2, -1]], alone), launch
