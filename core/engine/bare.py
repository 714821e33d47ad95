"""Acceptance on bare tensors, for a stack that runs its own model."""

import functools
import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.acceptor import Acceptor
from forerun.core.api.outputs import TokenLogprobs
from forerun.core.api.params import SamplingParams
from forerun.core.api.plugin import without_a_model
from forerun.core.api.proposer import Draft, Needs
from forerun.core.api.randomness import completion_seed
from forerun.core.api.untrusted import read_draft
from forerun.core.attention.draft_batch import as_nodes, on_device
from forerun.core.attention.tree import Tree
from forerun.core.device import hardware
from forerun.core.device.transfer import integers
from forerun.core.errors import ConfigError, RequestError
from forerun.core.registry.registry import Registry
from forerun.core.registry.selection import select_acceptor
from forerun.core.worker.logprobs import LogprobScorer
from forerun.core.worker.sampler import NO_DISTRIBUTION, SamplingMetadata, sample_rows, sampling_metadata
from forerun.core.worker.verifier import accepted_path, run_acceptor

_HONOURED = {"temperature", "top_k", "top_p", "min_p", "seed", "logprobs"}


@dataclass(frozen=True)
class Accepted:
    """What one request keeps of its draft."""

    token_ids: list[int]  # the accepted nodes', then one of the target's own
    path: list[int]  # those nodes
    logprobs: list[TokenLogprobs] | None  # of the raw logits, for each of `token_ids`


@functools.lru_cache(64)
def _acceptor(config: str, device: torch.device, thread: int) -> Acceptor:
    """Build an acceptor for each thread, because a plugin is called from one thread at a time."""
    choice, nodes = select_acceptor(Registry(), json.loads(config))
    return choice.build(without_a_model(None, nodes, 1, device))


def _params_for_each(params: Any, positions: Sequence[int] | None, count: int) -> Sequence[SamplingParams]:
    each = params if isinstance(params, Sequence) else [SamplingParams() if params is None else params] * count
    if len(each) != count or not all(isinstance(one, SamplingParams) for one in each):
        raise RequestError(f"pass one forerun.SamplingParams, or one for each of the {count} requests")
    for one in each:
        for name in one.model_dump(exclude_defaults=True).keys() - _HONOURED:
            raise RequestError(f"verify() sees no history, so it cannot honour {name!r}; apply that yourself")
        if one.seed is not None and not one.greedy and positions is None:
            raise RequestError("with a seed, every step would meet the same noise; pass `positions` too")
    if positions is not None and len(positions) != count:
        raise RequestError(f"`positions` needs one for each of the {count} requests")
    return each


def _trees(logits: Any, draft: Any, acceptor: Acceptor) -> list[Tree]:
    if not (isinstance(logits, Tensor) and logits.ndim == 3 and logits.is_floating_point() and logits.numel()):
        raise RequestError("`logits` must be floats of shape [requests, 1 + nodes, vocabulary]")
    try:
        limits = [logits.shape[1] - 1] * len(logits)
        trees = [tree for tree, _ in read_draft(draft, limits, Needs(trees=True, probs=True), logits.shape[2], "")]
    except (TypeError, ValueError) as error:
        raise RequestError(f"the draft does not fit logits of shape {list(logits.shape)}: {error}") from None
    if not acceptor.trees and any(tree.branches for tree in trees):
        raise RequestError("this acceptor cannot judge a draft that branches; choose another, or draft chains")
    return trees


@torch.no_grad()
def verify(
    logits: Tensor,
    draft: Draft,
    sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    acceptance: str | Mapping[str, Any] | Acceptor | None = None,
    positions: Sequence[int] | None = None,
) -> list[Accepted]:
    """Verify each request's draft by the target's `logits` [B, 1 + N, V]: after its last token, then after each node.

    `acceptance` is an acceptor, its name, or its keys of a speculative config. `positions` are those of each request's
    last token, which a seed needs.
    """
    device = logits.device if isinstance(logits, Tensor) else torch.device("cpu")
    if not isinstance(acceptor := acceptance, Acceptor):
        if not isinstance(acceptance, str | Mapping | None):
            raise ConfigError(f"`acceptance` is an acceptor, its name or a table of its keys, not {acceptance!r:.60}")
        config = dict(acceptance) if isinstance(acceptance, Mapping) else {"acceptance": acceptance}
        acceptor = _acceptor(json.dumps(config, sort_keys=True), device, threading.get_ident())
    trees = _trees(logits, draft, acceptor)
    count, rows, vocab_size = logits.shape
    each = [one._checked_copy(vocab_size) for one in _params_for_each(sampling_params, positions, count)]
    seeds = [completion_seed(params.seed, 0) for params in each]
    starts = range(0, count * rows + 1, rows)
    last = [0] * count if positions is None else list(map(int, positions))
    with hardware.current(device):
        kernels = hardware.make_kernels(hardware.choose_kernels("auto", device), device, torch.float32)
        raw = logits.detach().float().flatten(0, 1).contiguous()
        filtered = raw.clone()
        depths = integers([[0, *tree.depths, *[0] * (rows - 1 - len(tree))] for tree in trees])
        keys, filters = sampling_metadata(list(zip(seeds, each, strict=True)), starts, len(raw), vocab_size)
        metadata = SamplingMetadata(keys.to(device), None if filters is None else filters.to(device))
        picks, valid = sample_rows(kernels, filtered, (integers(last)[:, None] + depths).flatten().to(device), metadata)

        nodes = on_device(as_nodes(trees, count, 1), device)
        probs = draft.probs.to(device, torch.float32) if draft.probs is not None and any(trees) else None
        table = integers([starts[:-1], seeds, last, [params.greedy for params in each]]).to(device)
        verdict = run_acceptor(acceptor, kernels, nodes, probs, filtered, picks, table)
        results = []
        for index, (tree, params) in enumerate(zip(trees, each, strict=True)):
            token = int(verdict.next_tokens[index] if tree else picks[starts[index]])
            order = range(len(tree)) if verdict.path is None else verdict.path[index].tolist()
            path = accepted_path(tree, order, int(verdict.lengths[index]), token, vocab_size) if tree else ()
            sources = integers([starts[index] + 1 + node for node in (-1, *path)]).to(device)
            if not valid[sources].all():
                raise RequestError(f"request {index}: {NO_DISTRIBUTION}")
            tokens = [*(tree.tokens[node] for node in path), token]
            logprobs = None
            if params.logprobs is not None:
                scorer = LogprobScorer(kernels, None, "raw_logprobs")
                logprobs = scorer.score_now(raw[sources], integers(tokens).to(device), params.logprobs)
            results.append(Accepted(tokens, list(path), logprobs))
        return results
