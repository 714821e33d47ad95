"""Grows a draft tree by confidence, as EAGLE-2 does."""

import torch
from torch import Tensor

import forerun
from forerun.plugins.eagle.network import Network


def candidates(top_k: int, depth: int) -> int:
    """How many nodes `grow` considers for a tree of this width and depth."""
    return top_k + (depth - 1) * top_k**2


def _most_likely_first(scores: Tensor, count: int) -> Tensor:
    # The sort is stable, so that a child that ties with its parent still comes after it.
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :count]


def grow(network: Network, frontier: forerun.Frontier, output: Tensor, top_k: int, depth: int) -> forerun.Draft:
    """At each depth, the `top_k` nodes with the likeliest paths each offer their `top_k` best children.

    The draft is all of those in order of their paths' likelihood, so whatever limit cuts it, what is left is a tree.
    """
    requests = len(output)
    # For the nodes that were last run, at first the root: their indices as candidates and as rows, and their scores.
    nodes = rows = frontier.limits.new_full((requests, 1), -1)
    reached = torch.zeros_like(nodes, dtype=torch.float32)
    row_parents = rows[:, :0]
    found: list[tuple[Tensor, ...]] = []
    for level in range(min(depth, frontier.width)):
        logits, states = network.predict(output)
        best = logits.log_softmax(1).topk(top_k)
        tokens, own = network.output.tokens(best.indices).view(requests, -1), best.values.view(requests, -1)
        owners = torch.arange(own.shape[1], device=own.device).expand_as(own) // top_k
        scores = own + reached.gather(1, owners)
        found.append((tokens, nodes.gather(1, owners), own, scores))
        if level + 1 == min(depth, frontier.width):
            break
        kept = _most_likely_first(scores, top_k)
        # The likeliest path's chance is spread evenly over its nodes.
        if not frontier.promising((scores.gather(1, kept[:, :1]) / (level + 1)).exp().expand(-1, level + 1)):
            break
        row_parents = torch.cat([row_parents, rows.gather(1, kept // top_k)], 1)
        nodes, reached = kept + (candidates(top_k, level) if level else 0), scores.gather(1, kept)
        rows = torch.arange(level * top_k, (level + 1) * top_k, device=own.device).expand(requests, -1)
        states = states.view(requests, -1, states.shape[1]).take_along_dim((kept // top_k)[..., None], 1)
        places = frontier.place(level * top_k, top_k, row_parents)
        output = network.run(network.embed(tokens.gather(1, kept).flatten()), states.flatten(0, 1), places)

    tokens, parents, own, scores = (torch.cat(column, 1) for column in zip(*found, strict=True))
    order = _most_likely_first(scores, scores.shape[1])
    chosen, ranks = order[:, : frontier.width], order.argsort(1)
    parents = parents.gather(1, chosen)
    parents = torch.where(parents < 0, -1, ranks.gather(1, parents.clamp(min=0)))
    lengths = frontier.limits.clamp(max=chosen.shape[1])
    return forerun.Draft(tokens.gather(1, chosen), lengths, parents, confidence=own.gather(1, chosen).exp())
