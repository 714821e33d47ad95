"""Every operation in plain PyTorch: slow, for any device, and the standard that the other back ends are tested by."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.kernels.interface import BLOCK, Kernels, KVLayer, Matrix, Noise, Norm, Rotary, Rows, Scoring
from forerun.kernels.noise import gumbel


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    wide = x.float()
    return norm.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)).to(x.dtype)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, -1)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _visible(rows: Rows, chosen: Tensor, window: int | None) -> Tensor:
    """[chosen rows, entries]: the keys that each of one request's rows sees."""
    seen, tree = rows.seen[chosen, None], rows.tree[chosen]
    entries = torch.arange(int(seen.max()) + tree.shape[1], device=seen.device)
    visible = (entries < seen).scatter(1, seen + entries[: tree.shape[1]], tree)
    if window is not None:
        place = visible.cumsum(1)  # a tree node's ancestors are not adjacent in the cache, so count them
        visible &= (place - place.gather(1, rows.entries[chosen, None])).abs() < window
    visible &= entries >= rows.first[chosen, None]
    return visible[:, : int(visible.any(0).nonzero().max()) + 1]


class ReferenceKernels(Kernels):
    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return Matrix(weight.to(self.device, copy=True), bias, weight.shape[0], weight.shape[1])

    def lookup(self, matrix: Matrix, ids: Tensor, out: Tensor) -> None:
        out.copy_(matrix.data[ids])

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.copy_(functional.linear(x, matrix.data.to(x.dtype), matrix.bias))

    def add_norm(self, x: Tensor, delta: Tensor | None, norm: Norm, total: Tensor, out: Tensor) -> None:
        total.copy_(x if delta is None else x + delta)
        out.copy_(_normalise(total, norm))

    def gated_silu(self, x: Tensor, out: Tensor) -> None:
        gate, up = x.chunk(2, -1)
        out.copy_(functional.silu(gate) * up)

    def rotate_and_store(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotary: Rotary | None, layer: KVLayer, rows: Rows
    ) -> None:
        if rotary is not None:
            angles = rotary.table[rows.positions]
            queries.copy_(_rotate(_normalise(queries, rotary.query_norm), angles))
            keys.copy_(_rotate(_normalise(keys, rotary.key_norm), angles))
        pages, offsets = rows.block_table[rows.slots, rows.entries // BLOCK], rows.entries % BLOCK
        layer.keys[pages, :, :, offsets] = keys
        layer.values[pages, :, offsets, : values.shape[-1]] = values

    def attend(self, queries: Tensor, layer: KVLayer, rows: Rows, scoring: Scoring, out: Tensor) -> None:
        group = queries.shape[1] // layer.keys.shape[1]
        for slot in rows.slots.unique().tolist():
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

    def truncate(self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        logits /= temperature[:, None]
        ranked = logits.sort(-1, descending=True).values
        kth = torch.where(top_k > 0, top_k, logits.shape[1]).clamp(max=logits.shape[1]) - 1
        floor = torch.maximum(ranked[:, :1] + min_p.log()[:, None], ranked.gather(1, kth[:, None]))
        mass = ranked.masked_fill(ranked < floor, -torch.inf).double().softmax(-1).cumsum(-1)
        last = (mass < top_p[:, None]).sum(-1, keepdim=True).clamp(max=logits.shape[1] - 1)
        floor = torch.where(top_p[:, None] < 1, torch.maximum(floor, ranked.gather(1, last)), floor)
        logits.masked_fill_(logits < floor, -torch.inf)

    def pick(self, logits: Tensor, greedy: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        valid = logits.amax(-1).isfinite()
        noisy = torch.where(greedy[:, None], logits, logits + gumbel(noise, logits.shape[1]))
        return noisy.argmax(-1) * valid, valid

    def score(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return logits.logsumexp(-1), (logits >= logits.gather(1, tokens[:, None])).sum(-1)

    def follow(self, tokens: Tensor, parents: Tensor, lengths: Tensor, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        nodes = torch.arange(tokens.shape[1], device=tokens.device)
        matches = (tokens == picks.gather(1, parents + 1)) & (nodes < lengths[:, None])
        depths = torch.zeros_like(picks)  # by row, the root first; -1 where the row is not reached
        for node in range(len(nodes)):
            above = depths.gather(1, parents[:, node, None] + 1)[:, 0]
            depths[:, node + 1] = torch.where(matches[:, node] & (above >= 0), above + 1, -1)
        end = depths.argmax(1, keepdim=True)
        path, row = torch.zeros_like(picks), end
        for _ in range(len(nodes)):
            node_of_row = (row - 1).clamp(min=0)
            path.scatter_(1, depths.gather(1, row), node_of_row)  # the root lands in column 0, which is cut off
            row = torch.where(row > 0, parents.gather(1, node_of_row) + 1, 0)
        return path[:, 1:], depths.gather(1, end)[:, 0], picks.gather(1, end)[:, 0]
