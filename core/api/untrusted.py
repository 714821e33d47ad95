"""Checks what plugins return. Every error tells the plugin's author what was wrong."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.proposer import Draft, Needs
from forerun.core.attention.tree import Tree
from forerun.kernels.interface import DraftTensors

# The faults that `vet` finds, which it numbers from 1.
REASONS = (
    "a length is negative or above its limit",
    "a token is outside the vocabulary",
    "a parent is neither -1 nor an earlier node",
    "Draft.confidence holds NaN or infinity",
    "a row of Draft.probs is not a distribution, or gives its drafted token no chance",
)


def require_integers(tensor: Any, name: str, rows: int, ndim: int) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be an int64 tensor, not {getattr(tensor, 'dtype', type(tensor).__name__)}")
    if tensor.ndim != ndim or len(tensor) != rows:
        shape = list(tensor.shape)
        raise ValueError(f"{name} has shape {shape}; it needs {ndim} axes, and a row for each of {rows} requests")
    return tensor


def _check_form(draft: Any, rows: int, needs: Needs, vocab_size: int) -> None:
    if not isinstance(draft, Draft):
        raise TypeError(f"it returned {type(draft).__name__}, not a forerun.Draft")
    require_integers(draft.lengths, "Draft.lengths", rows, 1)
    shape = require_integers(draft.tokens, "Draft.tokens", rows, 2).shape
    if draft.parents is not None and require_integers(draft.parents, "Draft.parents", rows, 2).shape != shape:
        raise ValueError("Draft.parents must have the shape of Draft.tokens")
    if draft.confidence is not None and draft.confidence.shape != shape:
        raise ValueError("Draft.confidence must have the shape of Draft.tokens")
    if (probs := draft.probs) is not None:
        if not needs.probs or draft.parents is not None:
            raise ValueError("a draft with probs needs Needs(probs=True), and is a chain, with no parents")
        if probs.dtype not in (torch.float32, torch.float64) or probs.shape != (*shape, vocab_size):
            raise ValueError(f"Draft.probs must be float32 [requests, nodes, {vocab_size}]")


def _drawable(probs: Tensor, tokens: Tensor) -> Tensor:
    whole = ((probs.sum(-1) - 1).abs() < 1e-3) & (probs.amin(-1) >= 0)
    return whole & (probs.gather(-1, tokens[..., None])[..., 0] > 0)


def read_draft(
    draft: Any, limits: Sequence[int], needs: Needs, vocab_size: int, proposer: str
) -> list[tuple[Tree, Tensor | None]]:
    """Check a proposer's draft on the host, and return each request's tree with its probs."""
    _check_form(draft, len(limits), needs, vocab_size)
    all_tokens = draft.tokens.tolist()
    all_parents = None if draft.parents is None else draft.parents.tolist()
    all_confidence = None if draft.confidence is None else draft.confidence.float().tolist()
    drafts = []
    for row, (length, limit) in enumerate(zip(draft.lengths.tolist(), limits, strict=True)):
        if not 0 <= length <= min(limit, len(all_tokens[row])):
            raise ValueError(f"it drafted {length} tokens, with a limit of {min(limit, len(all_tokens[row]))}")
        tokens = all_tokens[row][:length]
        parents = range(-1, length - 1) if all_parents is None else all_parents[row][:length]
        if not all(0 <= token < vocab_size for token in tokens):
            raise ValueError(f"it drafted {tokens}, but ids run from 0 to {vocab_size - 1}")
        if not all(-1 <= parent < node for node, parent in enumerate(parents)):
            raise ValueError(f"its parents are {list(parents)}, but each must be -1 or an earlier node")
        confidence = () if all_confidence is None else tuple(all_confidence[row][:length])
        if not all(map(math.isfinite, confidence)):
            raise ValueError(REASONS[3])
        probs = None if draft.probs is None else draft.probs[row, :length].to(torch.float32, copy=True)
        if probs is not None and not _drawable(probs, draft.tokens[row, :length].to(probs.device).long()).all():
            raise ValueError(REASONS[4])
        tree = Tree(tuple(tokens), tuple(parents), confidence, (proposer,) * length)
        if tree.branches and not needs.trees:
            raise ValueError("a draft that branches needs Needs(trees=True)")
        drafts.append((tree, probs))
    return drafts


def vet(draft: Any, limits: Tensor, width: int, needs: Needs, probs: Tensor) -> tuple[DraftTensors, Tensor]:
    """Make the checks of `read_draft` on the device, without a sync, and copy the draft's distributions to `probs`.

    Returns the drafts, with the bad ones emptied, and the number of each one's fault in `REASONS`, or 0.
    """
    _check_form(draft, len(limits), needs, probs.shape[2])
    if draft.parents is not None and not needs.trees:
        raise ValueError("a draft with parents needs Needs(trees=True)")
    tokens = draft.tokens[:, :width].long()
    order = torch.arange(tokens.shape[1], device=limits.device)
    used = order < draft.lengths[:, None]
    known = tokens.clamp(0, probs.shape[2] - 1)
    parents = None if draft.parents is None else draft.parents[:, :width].long()
    flaws = {1: known != tokens}
    if parents is not None:
        flaws[2] = (parents < -1) | (parents >= order)
    if draft.confidence is not None:
        flaws[3] = ~draft.confidence[:, :width].float().isfinite()
    if draft.probs is not None:
        flaws[4] = ~_drawable(probs[: len(tokens), : len(order)].copy_(draft.probs[:, :width]), known)
    faults = ((draft.lengths < 0) | (draft.lengths > limits.clamp(max=len(order)))).long()
    for reason, flawed in flaws.items():
        faults = faults.masked_fill((flawed & used).any(1), reason + 1)
    used &= (faults == 0)[:, None]
    parents = None if parents is None else parents.masked_fill(~used, -1).contiguous()
    return DraftTensors(used.sum(1), (known * used).contiguous(), parents), faults
