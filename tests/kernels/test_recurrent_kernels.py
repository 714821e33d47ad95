"""Recurrent kernels give transformers' results, and the same bits however a row's history reached them."""

import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from forerun.core.attention.buffers import InputBuffers, Segment, lay_out
from forerun.core.attention.draft_batch import as_nodes, on_device
from forerun.core.attention.kv_cache import BlockTable, PagedKV
from forerun.core.attention.states import StateRoom
from forerun.core.attention.tree import Tree
from forerun.kernels.cpu import CpuKernels
from forerun.kernels.interface import StateShape
from forerun.kernels.recurrent import Convolution, DeltaRule
from forerun.kernels.reference import ReferenceKernels

NODES, SLOTS = 5, 2
TREE = Tree((0,) * 5, (-1, -1, 1, 0, 2))


class Rig:
    """One recurrent layer. A *token* is a row of a table of random inputs."""

    def __init__(self, kernels, kind, sizes, unfolded):
        torch.manual_seed(0)
        self.kernels, device = kernels, kernels.device
        key_heads, heads, key_dim, value_dim, taps = sizes
        self.width, mixed = heads * value_dim, 2 * key_heads * key_dim + heads * value_dim
        if kind == "delta":
            shape = StateShape(heads, key_dim, value_dim, channels=mixed + 2 * heads, history=taps - 1)
            weights = torch.randn(taps, mixed), -torch.rand(heads), torch.randn(heads), torch.randn(value_dim)
            self.weights = DeltaRule(*sizes[:4], *(one.to(device) for one in weights), 1e-6)
        else:
            shape = StateShape(0, 0, 0, channels=2 * self.width, history=taps - 1)
            self.weights = Convolution(torch.randn(taps, self.width).to(device), torch.randn(self.width).to(device))
        self.table = torch.randn(64, self.width + shape.channels).to(device, kernels.dtype)
        blocks = BlockTable(1, SLOTS, 64, device)
        self.kv = PagedKV([shape], blocks, kernels, room=StateRoom(NODES, unfolded, spare=1))
        self.buffers, [self.layer] = InputBuffers(80, NODES, blocks, kernels), self.kv.states.layers
        self.layer.states.fill_(torch.nan)
        self.layer.ring.fill_(torch.nan)

    def run(self, segments, tokens, trees=None, skip=0):
        """Run the segments, padded as a graph's are."""
        device = self.kernels.device
        table, ids, _ = lay_out(segments, len(segments) + 1, len(tokens) + 1)
        nodes = trees and on_device(as_nodes(trees, len(table)), device)
        self.rows = rows = self.buffers.place(table.to(device), len(ids), nodes, skip)
        gates, x = self.table[[*tokens, 0]].tensor_split([self.width], 1)
        operation = self.kernels.gated_delta if isinstance(self.weights, DeltaRule) else self.kernels.short_convolution
        operation(x, gates, self.weights, self.layer, rows, out := torch.full_like(gates, torch.nan))
        self.kernels.store_inputs(x, self.layer, rows)
        assert not out[-1].any()
        return out[:-1]

    def accept(self, path):
        tables = (torch.tensor(one, device=self.kernels.device) for one in ([[*path, 0]], [len(path)]))
        self.kernels.copy_accepted_inputs(self.kv.states.ring, self.rows.segments, *tables)

    def whole(self, tokens):
        return self.run([Segment(1, 0, tokens)], tokens)

    def expected(self, tokens):
        (gates, x), weights = self.table[tokens].float().tensor_split([self.width], 1), self.weights
        length, channels = weights.taps.shape

        def convolve(x, bias=None):
            padded = functional.pad(x.T, (length - 1, 0))
            return functional.conv1d(padded, weights.taps.T[:, None], bias, groups=channels).T

        if isinstance(weights, Convolution):
            return gates * convolve(x[:, :channels] * x[:, channels:], weights.bias)
        keys, counts = weights.key_heads * weights.key_dim, (weights.key_heads, weights.key_heads, weights.value_heads)
        q, k, v = functional.silu(convolve(x[:, :channels]))[None].split([keys, keys, self.width], 2)
        q, k, v = (one.unflatten(2, (heads, -1)) for one, heads in zip((q, k, v), counts, strict=True))
        b, a = x[None, :, channels:].chunk(2, 2)
        decays = weights.rates * functional.softplus(a + weights.dt_bias)
        result, _ = torch_recurrent_gated_delta_rule(q, k, v, decays, b.sigmoid(), use_qk_l2norm_in_kernel=True)
        normed = functional.rms_norm(result[0], [weights.value_dim], weights.norm, weights.eps)
        return normed.flatten(1) * functional.silu(gates)


def make(name, kind, sizes, unfolded=1):
    if name.startswith("triton"):
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        kernels = pytest.importorskip("forerun.kernels.triton").TritonKernels(device, getattr(torch, name.split()[1]))
    else:
        kernels = CpuKernels() if name == "cpu" else ReferenceKernels(torch.device("cpu"), torch.float32)
    return Rig(kernels, kind, sizes, unfolded)


both_kinds = pytest.mark.parametrize("kind", ["delta", "convolution"])
each_back_end = pytest.mark.parametrize(
    ("name", "sizes"), [("reference", (2, 4, 6, 5, 4)), ("cpu", (2, 4, 22, 37, 4)), ("triton float32", (1, 1, 6, 5, 3))]
)


@both_kinds
@pytest.mark.parametrize("name", ["reference", "cpu", "triton float32", "triton float16"])
@pytest.mark.parametrize("sizes", [(2, 4, 20, 40, 4), (1, 1, 128, 3, 1)])
def test_a_prompt_gives_transformers_results(name, kind, sizes):
    rig, tokens = make(name, kind, sizes), list(range(5 if "triton" in name else 40))
    tolerance = 1e-2 if "16" in name else 1e-4
    assert_close(rig.whole(tokens).float(), rig.expected(tokens), atol=tolerance, rtol=tolerance)


@both_kinds
@each_back_end
def test_chunks_trees_repeats_and_snapshots_give_the_bits_of_one_prompt(name, kind, sizes):
    rig, text = make(name, kind, sizes), list(range(20))
    whole, states = rig.whole(text), rig.kv.states
    assert torch.equal(rig.run([Segment(0, 0, text[:10])], text[:10]), whole[:10])
    # The right path is nodes 1, 2 and 4. Another request, and a stand-in, share the pass.
    others = [Segment(1, 0, text[:2]), Segment(SLOTS, 0, [0])]
    out = rig.run([Segment(0, 10, [10], 5), *others], [10, 50, 11, 12, 51, 13, 0, 1, 0], [TREE])
    assert torch.equal(out[[0, 2, 3, 5]], whole[10:14]) and torch.equal(out[6:8], whole[:2]) and not out[8].any()
    assert_close(out[[1, 4]], rig.expected([*text[:11], 50, 51])[-2:], atol=1e-4, rtol=1e-4)
    rig.accept([1, 2, 4])
    states.copy(0, states.spare(0))
    for _ in range(2):  # no draft, as a pass that was queued ahead and then run again
        assert torch.equal(rig.run([Segment(0, 14, [14])], [14]), whole[14:15])
    assert torch.equal(rig.run([Segment(0, 15, [15], 2)], [15, 52, 53], [Tree((0, 0), (-1, 0))])[0], whole[15])
    assert torch.equal(rig.run([Segment(0, 16, text[16:])], text[16:]), whole[16:])
    states.copy(states.spare(0), 1)
    assert torch.equal(rig.run([Segment(1, 12, text[12:14])], text[12:14]), whole[12:14])  # inside the accepted path


@both_kinds
@each_back_end
def test_a_drafter_may_read_rows_twice_and_grow_a_tree_over_several_passes(name, kind, sizes):
    rig, text, first = make(name, kind, sizes, unfolded=3), list(range(8)), 7
    whole = rig.whole(text)
    rig.run([Segment(0, first, text[:2], first=first)], text[:2])
    for _ in range(2):
        assert torch.equal(rig.run([Segment(0, first + 2, text[2:5], first=first)], text[2:5]), whole[2:5])
        for skip, tokens, row, position in ((0, [50, 5], 1, 5), (2, [6, 51], 0, 6), (4, [7], 0, 7)):
            tree = Tree(TREE.tokens[: skip + len(tokens)], TREE.parents[: skip + len(tokens)])
            out = rig.run([Segment(0, first + 5, [], len(tokens), first=first)], tokens, [tree], skip)
            assert torch.equal(out[row], whole[position])


@both_kinds
def test_every_node_of_random_trees_has_the_bits_of_its_path(kind):
    rig, rng, text = make("cpu", kind, (1, 2, 16, 32, 4)), random.Random(0), []
    for _ in range(40):
        start, count = len(text), rng.randint(1, NODES)
        tree = Tree(tuple(rng.choices(range(64), k=count)), tuple(rng.randint(-1, node - 1) for node in range(count)))
        text.append(rng.randrange(64))
        out = rig.run([Segment(0, start, text[-1:], count)], [text[-1], *tree.tokens], [tree])
        rig.accept(tree.paths[kept := rng.choice([0, 0, rng.randint(0, count)])])
        for row in range(count + 1):
            assert torch.equal(out[row], rig.whole(text + tree.tokens_to(row))[-1])
        text += tree.tokens_to(kept)
