"""Reads what plugins return. Every check raises an error that tells the plugin's author what was wrong."""

from typing import Any

import torch
from torch import Tensor

from forerun.core.protocol.proposer import Draft
from forerun.core.tree import Tree


def read_integers(tensor: Any, name: str, rows: int, ndim: int) -> list[Any]:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be an int64 tensor, not {getattr(tensor, 'dtype', type(tensor).__name__)}")
    if tensor.ndim != ndim or len(tensor) != rows:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; it needs {ndim} axes, and a row for each of {rows} requests"
        )
    return tensor.tolist()


def _read_probs(probs: Tensor, tokens: list[int], vocab_size: int) -> Tensor:
    if probs.dtype not in (torch.float32, torch.float64) or probs.shape != (len(tokens), vocab_size):
        raise ValueError(f"Draft.probs must be float32 [requests, nodes, {vocab_size}]")
    probs = probs.to(torch.float32, copy=True)
    if not (((probs.sum(1) - 1).abs() < 1e-3).all() and probs.min() >= 0):
        raise ValueError("a row of Draft.probs is not a distribution")
    if not (probs[range(len(tokens)), tokens] > 0).all():
        raise ValueError("Draft.probs gives a drafted token no chance, so it cannot have been drawn from it")
    return probs


def read_draft(draft: Any, limits: list[int], vocab_size: int, may_branch: bool) -> list[Tree]:
    if not isinstance(draft, Draft):
        raise TypeError(f"it returned {type(draft).__name__}, not a forerun.Draft")
    lengths = read_integers(draft.lengths, "Draft.lengths", len(limits), 1)
    all_tokens = read_integers(draft.tokens, "Draft.tokens", len(limits), 2)
    all_parents = None if draft.parents is None else read_integers(draft.parents, "Draft.parents", len(limits), 2)
    trees = []
    for row, (length, limit) in enumerate(zip(lengths, limits, strict=True)):
        if not 0 <= length <= min(limit, len(all_tokens[row])):
            raise ValueError(f"it drafted {length} tokens, with a limit of {min(limit, len(all_tokens[row]))}")
        tokens = all_tokens[row][:length]
        parents = range(-1, length - 1) if all_parents is None else all_parents[row][:length]
        if not all(0 <= token < vocab_size for token in tokens):
            raise ValueError(f"it drafted {tokens}, but ids run from 0 to {vocab_size - 1}")
        if len(parents) != length or not all(-1 <= parent < node for node, parent in enumerate(parents)):
            raise ValueError(f"its parents are {list(parents)}, but each must be -1 or an earlier node")
        if draft.confidence is not None and not draft.confidence[row, :length].isfinite().all():
            raise ValueError("Draft.confidence holds NaN or infinity")
        probs = (
            _read_probs(draft.probs[row, :length], tokens, vocab_size) if length and draft.probs is not None else None
        )
        trees.append(Tree(tuple(tokens), tuple(parents), probs))
        if trees[-1].branches and (probs is not None or not may_branch):
            raise ValueError("a draft that branches needs Needs(trees=True), and cannot carry probs")
    return trees
