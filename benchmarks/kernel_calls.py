"""A call of every kernel at a model's shapes, for timing them and for compiling them ahead of time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.core.attention.buffers import InputBuffers, Segment
from forerun.core.attention.kv_cache import BlockTable, PagedKV, pages_for
from forerun.kernels.interface import DraftTensors, Kernels, KVShape, Matrix, Noise, Norm, Rotary, Scoring

Calls = Iterator[tuple[str, Callable[[], object]]]

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "Qwen3-8B": {"model_type": "qwen3", **dict(zip(SIZES, (4096, 12288, 36, 32, 8), strict=True))}
    | {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960, "tie_word_embeddings": False},
    "SmolLM2-360M": {"model_type": "llama", **dict(zip(SIZES, (960, 2560, 32, 15, 5), strict=True))}
    | {"head_dim": 64, "vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True},
}
CHAIN, TREE = 4, 16


def _draft(requests: int, width: int, device: torch.device, tree: bool) -> DraftTensors:
    order = torch.arange(width, device=device).repeat(requests, 1)
    return DraftTensors(order.new_full((requests,), width), order, order // 2 - 1 if tree else None)


def matrices(model: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The outputs and the inputs of each of a model's matrices."""
    hidden, inner, _, heads, kv_heads = (model[name] for name in SIZES)
    return {
        "queries, keys and values": ((heads + 2 * kv_heads) * model["head_dim"], hidden),
        "attention's output": (hidden, heads * model["head_dim"]),
        "gate and up": (2 * inner, hidden),
        "down": (hidden, inner),
        "logits": (model["vocab_size"], hidden),
    }


def product_call(kernels: Kernels, name: str, rows: int, matrix: Matrix) -> Callable[[], None]:
    """The product with one of `matrices`, made as a model makes it."""
    x = torch.randn(rows, matrix.inputs, dtype=kernels.dtype, device=kernels.device)
    out = x.new_empty(rows, matrix.outputs, dtype=torch.float32 if name == "logits" else x.dtype)
    if name == "gate and up":
        return partial(kernels.gated_linear, x, matrix, out, x.new_empty(rows, matrix.outputs // 2))
    return partial(kernels.linear, x, matrix, out)


def product_calls(kernels: Kernels, model: dict[str, Any]) -> Calls:
    for name, shape in matrices(model).items():
        matrix = kernels.pack(torch.randn(shape, dtype=kernels.dtype, device=kernels.device))
        yield f"{name}, 5 rows", product_call(kernels, name, 1 + CHAIN, matrix)


def layer_calls(kernels: Kernels, model: dict[str, Any], context: int, crowd: int) -> Calls:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=kernels.dtype, device=kernels.device)

    hidden, inner, _, heads, kv_heads = (model[name] for name in SIZES)
    x, norm, dim = random(1 + CHAIN, hidden), Norm(random(hidden), 1e-6), model["head_dim"]
    yield "norm, 5 rows", partial(kernels.add_rms_norm, x, None, norm, x.clone(), x.clone())
    yield "residual and norm, 5 rows", partial(kernels.add_rms_norm, x, x, norm, x.clone(), x.clone())
    yield "gated activation, 5 rows", partial(kernels.silu_and_mul, random(len(x), 2 * inner), random(len(x), inner))

    entries = context + 1 + TREE
    blocks = BlockTable(crowd * pages_for(entries), crowd, entries, kernels.device)
    for slot in range(crowd):
        blocks.reserve(slot, entries)
    cache = PagedKV([KVShape(kv_heads, dim, dim)], blocks, kernels)
    head_norms = [Norm(random(dim), 1e-6)] * 2 if model["model_type"] == "qwen3" else []
    rotary, plain = Rotary(random(entries, dim).float().cos() * 0.7, *head_norms), Scoring(dim**-0.5)
    trees = [Segment(slot, context, [0], TREE) for slot in range(crowd)]
    passes = {
        "one token": ([Segment(0, context, [0])], plain),
        f"{crowd} chains": ([Segment(slot, context, [0], CHAIN) for slot in range(crowd)], plain),
        "a prompt": ([Segment(0, 0, [0] * context)], plain),
        f"{crowd} trees": (trees, plain),
        f"{crowd} trees with a window, a cap and sinks": (trees, Scoring(dim**-0.5, context // 2, 50.0, random(heads))),
    }
    for name, (segments, scoring) in passes.items():
        width = segments[0].nodes
        nodes = _draft(crowd, width, kernels.device, tree=width == TREE) if width else None
        inputs = InputBuffers(context + crowd * (1 + TREE), TREE * (width == TREE), blocks, kernels).fill(
            segments, nodes
        )
        rows, layer = inputs.rows, cache.layers[0]
        queries, keys, values = random(len(inputs.ids), heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], 1)
        yield f"prepare, {name}", partial(kernels.prepare, rows, nodes, 0, inputs.ids)
        yield f"rotate and store, {name}", partial(kernels.rotate_and_store, queries, keys, values, rotary, layer, rows)
        yield f"attend, {name}", partial(kernels.paged_attention, queries, layer, rows, scoring, random(*queries.shape))
    path = _draft(crowd, 3, kernels.device, tree=False)
    moves = (cache.pages, rows.segments, path.tokens * 2 + 1, path.lengths)
    yield f"move {crowd} paths of 3, one layer", partial(kernels.copy_accepted_kv, *moves)


def sampling_calls(kernels: Kernels, model: dict[str, Any]) -> Calls:
    rows = torch.arange(1 + CHAIN, device=kernels.device)
    logits, ones = torch.randn(len(rows), model["vocab_size"], device=kernels.device), torch.ones_like(rows).float()
    noise, one_noise = Noise(rows, rows, rows), Noise(*[rows[:1]] * 3)
    cut, cuts = logits.clone(), (ones, ones * 0, rows + 20, ones * 0.95)
    yield "copy, top-k and top-p, 5 rows", lambda: kernels.filter_logits(cut.copy_(logits), *cuts)
    yield "soft cap, 5 rows", partial(kernels.soft_cap, logits.clone(), 30.0)
    yield "Gumbel pick, 5 rows", partial(kernels.sample, logits, rows < 0, noise)
    yield "logprob and rank, 5 rows", partial(kernels.score, logits, rows)
    yield "the 4 likeliest tokens, 5 rows", partial(kernels.top, logits, 4)
    chain, tree = _draft(1, CHAIN, kernels.device, tree=False), _draft(1, TREE, kernels.device, tree=True)
    yield "greedy acceptance, a chain", partial(kernels.verify_tree, chain, rows[None])
    yield "greedy acceptance, a tree", partial(kernels.verify_tree, tree, rows.new_zeros(1, 1 + TREE))
    yield "synthetic acceptance", partial(kernels.draw_lengths, chain.lengths, ones[1:] / 2, one_noise)
    ratios = partial(kernels.ratio_test, chain, logits[None, 1:].softmax(2), logits, rows[None], one_noise)
    yield "ratio test", partial(ratios, False)
    yield "block ratio test", partial(ratios, True)


def all_calls(kernels: Kernels, model: dict[str, Any], context: int, crowd: int) -> Calls:
    yield from product_calls(kernels, model)
    yield from layer_calls(kernels, model, context, crowd)
    yield from sampling_calls(kernels, model)
