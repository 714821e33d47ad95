"""Every operation in plain PyTorch: slow, for any device, and the standard that the other back ends are tested by."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from forerun.kernels import reference_experts, reference_recurrent
from forerun.kernels.interface import (
    BLOCK,
    SIZE,
    Activation,
    AttentionMetadata,
    DraftTensors,
    Kernels,
    KVLayer,
    Matrix,
    Noise,
    Norm,
    Pages,
    Rotary,
    Scoring,
    parts_of,
)
from forerun.kernels.noise import gumbel, uniform
from forerun.kernels.quantised import Quantised, Weight

ACTIVATE: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def _rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    wide = x.float()
    return norm.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)).to(norm.weight.dtype)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, -1)
    low, high = x[..., : angles.shape[1]].chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., angles.shape[1] :]], -1)


def _visible(rows: AttentionMetadata, chosen: Tensor, window: int | None) -> Tensor:
    """[chosen rows, entries]: the keys that each of one request's rows sees."""
    seen, tree = rows.seen[chosen, None], rows.tree[chosen]
    entries = torch.arange(int(seen.max()) + tree.shape[1], device=seen.device)
    visible = (entries < seen).scatter(1, seen + entries[: tree.shape[1]], tree)
    if window is not None:
        place = visible.cumsum(1)  # a tree node's ancestors are not adjacent in the cache, so count them
        visible &= (place - place.gather(1, rows.entries[chosen, None])).abs() < window
    visible &= entries >= rows.first[chosen, None]
    return visible[:, : int(visible.any(0).nonzero().max()) + 1]


def _by_block(ratios: Tensor, draws: Tensor, valid: Tensor, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Block verification: return the length of the longest prefix that passes, and its weight."""
    weight = kept_weight = torch.ones_like(ratios[:, 0])
    lengths = torch.zeros_like(weight, dtype=torch.int64)
    for node in range(ratios.shape[1]):
        weight = (weight * ratios[:, node]).clamp(max=1)
        # Past a draft's end q is 0, so there `rest` is the weight itself, and so is the chance.
        rest = (weight[:, None] * p[:, node + 1] - q[:, node + 1]).clamp(min=0).sum(1)
        chance = torch.where(weight == 1, 1, rest / (rest + (1 - weight)))
        passes = (draws[:, node] < chance) & valid[:, node]
        lengths, kept_weight = torch.where(passes, node + 1, lengths), torch.where(passes, weight, kept_weight)
    return lengths, kept_weight


class ReferenceKernels(Kernels):
    """The back end in plain PyTorch."""

    route = staticmethod(reference_experts.route)
    expert_linear = staticmethod(reference_experts.expert_linear)
    clamped_swiglu = staticmethod(reference_experts.clamped_swiglu)
    combine_experts = staticmethod(reference_experts.combine_experts)
    gated_delta = staticmethod(reference_recurrent.gated_delta)
    short_convolution = staticmethod(reference_recurrent.short_convolution)
    store_inputs = staticmethod(reference_recurrent.store_inputs)
    copy_accepted_inputs = staticmethod(reference_recurrent.copy_accepted_inputs)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        weight = weight.widen() if isinstance(weight, Quantised) else weight
        return Matrix(weight.to(self.device, copy=True), bias, weight.shape[0], weight.shape[1])

    def prepare(self, rows: AttentionMetadata, nodes: DraftTensors | None, skip: int, ids: Tensor | None) -> None:
        owners = torch.repeat_interleave(rows.segments[:, SIZE])
        begin, _, slot, entry, count, first = rows.segments[owners].T
        index = torch.arange(len(owners), device=owners.device)
        length = torch.zeros_like(index) if nodes is None else nodes.lengths[owners]
        committed = index - begin < count
        node = skip + index - begin - count
        drafted = ~committed & (node < length)
        own = torch.where(committed, entry + index - begin, entry + count + node)
        position, seen = own - first, own + 1
        node = node * drafted
        rows.tree.zero_()
        if nodes is not None and nodes.parents is not None:
            above = torch.where(drafted, node, -1)
            while (climbing := above >= 0).any():
                rows.tree[index[climbing], above[climbing]] = True
                above[climbing] = nodes.parents[owners[climbing], above[climbing]]
            seen = torch.where(drafted, entry + count, seen)
            position = seen - first - 1 + rows.tree.sum(1)
        if ids is not None:
            tokens = 0 if nodes is None or nodes.tokens is None else nodes.tokens[owners, node] * drafted
            ids.copy_(torch.where(committed, ids, tokens))
        valid = committed | drafted
        rows.slots.copy_(torch.where(valid, slot, len(rows.block_table) - 1))
        columns = (rows.positions, rows.entries, rows.first, rows.seen, rows.ends)
        for column, values in zip(columns, (position, own, first, seen, entry + count + length), strict=True):
            column.copy_(values * valid)

    def lookup(self, matrix: Matrix, ids: Tensor, out: Tensor) -> None:
        out.copy_(matrix.data[ids])

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        for part, columns in parts_of(matrix, out):
            bias = None if part.bias is None else part.bias.to(out.dtype)
            columns.copy_(functional.linear(x.to(out.dtype), part.data.to(out.dtype), bias))

    def add_rms_norm(
        self, x: Tensor, delta: Tensor | None, norm: Norm, total: Tensor, out: Tensor, scale: float = 1.0
    ) -> None:
        total.copy_((x if delta is None else x + delta) * scale)
        out.copy_(_rms_norm(total, norm))

    def activate_and_mul(self, gates: Tensor, values: Tensor, activation: Activation, out: Tensor) -> None:
        out.copy_(ACTIVATE[activation](gates) * values)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def rotate_and_store(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        rotary: Rotary | None,
        layer: KVLayer,
        rows: AttentionMetadata,
    ) -> None:
        if rotary is not None:
            query.copy_(_rotate(_rms_norm(query, rotary.query_norm), rotary.table[rows.positions]))
        if key is None or value is None:
            return
        if rotary is not None:
            key = _rotate(_rms_norm(key, rotary.key_norm), rotary.table[rows.positions]).to(key.dtype)
            value = _rms_norm(value, rotary.value_norm).to(value.dtype)
        pages, offsets = rows.block_table[rows.slots, rows.entries // BLOCK], rows.entries % BLOCK
        layer.keys[pages, :, :, offsets] = key
        layer.values[pages, :, offsets, : value.shape[-1]] = value

    def paged_attention(
        self, queries: Tensor, layer: KVLayer, rows: AttentionMetadata, scoring: Scoring, out: Tensor
    ) -> None:
        group = queries.shape[1] // layer.keys.shape[1]
        out.zero_()
        for slot in rows.slots[rows.seen > 0].unique().tolist():
            chosen = (rows.slots == slot).nonzero()[:, 0]
            visible = _visible(rows, chosen, scoring.window)
            entries = torch.arange(visible.shape[1], device=visible.device)
            pages, offsets = rows.block_table[slot, entries // BLOCK], entries % BLOCK
            keys = layer.keys[pages, :, :, offsets].repeat_interleave(group, 1).float()
            values = layer.values[pages, :, offsets, : out.shape[-1]].repeat_interleave(group, 1).float()
            scores = torch.einsum("thd,ehd->hte", queries[chosen].float(), keys) * scoring.scale
            if scoring.softcap is not None:
                scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
            # A weight of 0 does not silence a NaN value, so a bad value is carried by its score, which the mask drops.
            scores = scores.masked_fill(~values.isfinite().all(-1).T[:, None], torch.nan)
            scores = scores.masked_fill(~visible, -torch.inf)
            if scoring.sinks is not None:
                scores = torch.cat([scores, scoring.sinks.float()[:, None, None].expand(-1, len(chosen), 1)], -1)
            weights = scores.softmax(-1)[..., : len(entries)]
            out[chosen] = torch.einsum("hte,ehd->thd", weights, values.nan_to_num(0, 0, 0)).to(out.dtype)

    def filter_logits(self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        logits /= temperature[:, None]
        ranked = logits.sort(-1, descending=True).values
        kth = torch.where(top_k > 0, top_k, logits.shape[1]).clamp(max=logits.shape[1]) - 1
        floor = torch.maximum(ranked[:, :1] + min_p.log()[:, None], ranked.gather(1, kth[:, None]))
        mass = ranked.masked_fill(ranked < floor, -torch.inf).double().softmax(-1).cumsum(-1)
        last = (mass < top_p[:, None]).sum(-1, keepdim=True).clamp(max=logits.shape[1] - 1)
        floor = torch.where(top_p[:, None] < 1, torch.maximum(floor, ranked.gather(1, last)), floor)
        logits.masked_fill_(logits < floor, -torch.inf)

    def sample(self, logits: Tensor, greedy: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        valid = logits.amax(-1).isfinite()
        noisy = torch.where(greedy[:, None], logits, logits + gumbel(noise, logits.shape[1]))
        return noisy.argmax(-1) * valid, valid

    def score(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return logits.logsumexp(-1), (logits >= logits.gather(1, tokens[:, None])).sum(-1)

    def verify_tree(self, nodes: DraftTensors, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        order = torch.arange(picks.shape[1] - 1, device=picks.device)
        parents = (order - 1).expand(len(picks), -1) if nodes.parents is None else nodes.parents
        matches = (picks.gather(1, parents + 1) == nodes.tokens) & (order < nodes.lengths[:, None])
        depths = torch.zeros_like(picks)  # by row, the root first; -1 where the row is not reached
        for node in range(len(order)):
            above = depths.gather(1, parents[:, node, None] + 1)[:, 0]
            depths[:, node + 1] = torch.where(matches[:, node] & (above >= 0), above + 1, -1)
        end = depths.argmax(1, keepdim=True)
        path, row = torch.zeros_like(picks), end
        for _ in range(len(order)):
            node_of_row = (row - 1).clamp(min=0)
            path.scatter_(1, depths.gather(1, row), node_of_row)  # the root lands in column 0, which is cut off
            row = torch.where(row > 0, parents.gather(1, node_of_row) + 1, 0)
        return path[:, 1:], depths.gather(1, end)[:, 0], picks.gather(1, end)[:, 0]

    def ratio_test(
        self, nodes: DraftTensors, probs: Tensor, logits: Tensor, rows: Tensor, noise: Noise, block: bool
    ) -> tuple[Tensor, Tensor]:
        assert nodes.tokens is not None
        valid = torch.arange(probs.shape[1], device=rows.device) < nodes.lengths[:, None]
        p, q = logits[rows].softmax(2), functional.pad(probs.where(valid[..., None], 0), (0, 0, 0, 1))
        tokens = (nodes.tokens * valid)[..., None]
        draws = uniform(noise, probs.shape[1])
        ratios = (p.gather(2, tokens) / q.gather(2, tokens))[..., 0]
        if block:
            lengths, weight = _by_block(ratios, draws, valid, p, q)
        else:
            lengths, weight = ((draws < ratios) & valid).cumprod(1).sum(1), torch.ones_like(ratios[:, 0])
        requests = torch.arange(len(rows), device=rows.device)
        return lengths, (weight[:, None] * p[requests, lengths] - q[requests, lengths]).clamp(min=0).log()

    def draw_lengths(self, lengths: Tensor, rates: Tensor, noise: Noise) -> Tensor:
        return (uniform(noise, 1) < rates).sum(1).minimum(lengths)

    def copy_accepted_kv(self, pages: Pages, segments: Tensor, path: Tensor, lengths: Tensor) -> None:
        depths = torch.arange(path.shape[1], device=path.device)
        request, depth = ((depths < lengths[:, None]) & (path != depths)).nonzero().T
        _, _, slot, entry, count, _ = segments[request].T

        def places(entries: Tensor) -> Tensor:
            page = pages.block_table[slot, entries // BLOCK]
            return page[:, None] * pages.data.stride(0) + pages.starts + entries[:, None] % BLOCK * pages.steps

        pages.data.put_(places(entry + count + depth), pages.data.take(places(entry + count + path[request, depth])))
