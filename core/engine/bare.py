"""Acceptance on bare tensors, for a stack that runs its own model."""

import functools
import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.acceptor import Acceptor, Verification
from forerun.core.api.outputs import TokenLogprobs
from forerun.core.api.params import SamplingParams
from forerun.core.api.plugin import without_a_model
from forerun.core.api.proposer import Draft, Needs
from forerun.core.api.randomness import Stream, completion_seed
from forerun.core.api.untrusted import read_draft
from forerun.core.attention.draft_batch import as_nodes, fit, on_device
from forerun.core.attention.tree import Tree
from forerun.core.device import hardware
from forerun.core.device.transfer import floats, integers
from forerun.core.errors import ConfigError, RequestError
from forerun.core.registry.registry import Registry
from forerun.core.registry.selection import select_acceptor
from forerun.core.worker.logprobs import Scorer
from forerun.core.worker.sampler import NO_DISTRIBUTION, cut_of
from forerun.core.worker.verifier import accepted_path, checked_verdict
from forerun.kernels.interface import Noise

_HONOURED = {"temperature", "top_k", "top_p", "min_p", "seed", "logprobs"}


@dataclass(frozen=True)
class Accepted:
    """What one request keeps of its draft."""

    token_ids: list[int]  # the accepted nodes', then one of the target's own
    path: list[int]  # those nodes
    logprobs: list[TokenLogprobs] | None  # of the raw logits, for each of `token_ids`


@functools.lru_cache(64)
def _acceptor(config: str, device: torch.device, thread: int) -> Acceptor:
    """One for each thread, as a plugin is called from one at a time."""
    choice, nodes = select_acceptor(Registry(), json.loads(config))
    return choice.build(without_a_model(None, nodes, 1, device))


def _each(params: Any, positions: Sequence[int] | None, count: int) -> Sequence[SamplingParams]:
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
    """Judge each request's draft by the target's `logits` [B, 1 + N, V]: after its last token, then after each node.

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
    (count, rows, vocab_size), each = logits.shape, _each(sampling_params, positions, len(logits))
    with hardware.current(device):
        kernels = hardware.make_kernels(hardware.choose_kernels("auto", device), device, torch.float32)
        raw, width = logits.detach().float().flatten(0, 1).contiguous(), max(1, *map(len, trees))
        seeds = integers([completion_seed(one.seed, 0) for one in each]).to(device)
        last = integers([0] * count if positions is None else list(map(int, positions))).to(device)
        greedy = torch.tensor([one.greedy for one in each], device=device)
        depths = integers([[0, *tree.depths, *[0] * (rows - 1 - len(tree))] for tree in trees]).to(device)
        cuts = [cut_of(one, vocab_size) for one in each for _ in range(rows)]
        temperature, min_p, top_p = floats([cut[:3] for cut in cuts]).to(device).T.contiguous()
        kernels.filter_logits(
            cut := raw.clone(), temperature, min_p, integers([cut[3] for cut in cuts]).to(device), top_p
        )
        streams = torch.full((len(raw),), int(Stream.TARGET), device=device)
        noise = Noise(seeds.repeat_interleave(rows), (last[:, None] + depths + 1).flatten(), streams)
        picks, valid = kernels.sample(cut, greedy.repeat_interleave(rows), noise)

        nodes = on_device(fit(as_nodes(trees), count, width), device)
        assert nodes.tokens is not None
        own = torch.arange(width + 1, device=device).minimum(nodes.lengths[:, None])
        own += torch.arange(count, device=device)[:, None] * rows
        probs = draft.probs[:, :width].to(device, torch.float32) if draft.probs is not None and any(trees) else None
        shown = Draft(nodes.tokens.clone(), nodes.lengths.clone(), nodes.parents, probs)

        def keyed(stream: int) -> Noise:
            return Noise(seeds, last, torch.full_like(seeds, stream))

        verdict = acceptor.accept(Verification(shown, picks[own], greedy, nodes, cut, own, keyed, kernels))
        verdict, results = checked_verdict(verdict, count, device), []
        for index, (tree, params) in enumerate(zip(trees, each, strict=True)):
            path, token = tuple[int, ...](), int(picks[index * rows])
            if tree:
                order = range(len(tree)) if verdict.path is None else verdict.path[index].tolist()
                token = int(verdict.next_tokens[index])
                path = accepted_path(tree, order, int(verdict.lengths[index]), token, vocab_size)
            sources = integers([index * rows + 1 + node for node in (-1, *path)]).to(device)
            if not valid[sources].all():
                raise RequestError(f"request {index}: {NO_DISTRIBUTION}")
            tokens, logprobs = [*(tree.tokens[node] for node in path), token], None
            if params.logprobs is not None:
                scorer = Scorer(kernels, None, "raw_logprobs")
                logprobs = scorer.score_now(raw[sources], integers(tokens).to(device), params.logprobs)
            results.append(Accepted(tokens, list(path), logprobs))
        return results
