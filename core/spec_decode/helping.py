"""Lends an engine's proposers to guess within a draft that is made in the target's KV cache."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from forerun.core.attention.tree import Tree
from forerun.core.scheduler.request import Completion
from forerun.core.scheduler.scheduler import Chunk
from forerun.core.spec_decode.cascade import Help, Helper
from forerun.core.spec_decode.guessing import MOST_GUESSES
from forerun.core.spec_decode.proposer_runner import ProposerRunner

_LEAST_CHANCE = 0.08  # of a guess that is worth making on the host
_LEAST_PATH = 0.5  # a head goes deeper only along a path that is so likely


def _can_read_on(runner: ProposerRunner, end: int) -> bool:
    """Whether it is a head that can read drafted rows up to the length `end`, and be shown the true ones afterwards."""
    if not (runner.on_device and runner.has_taps) or runner.on_device.kv.states or runner.observes:
        return False
    return end <= runner.max_context


def _helper(runner: ProposerRunner, completion: Completion, offered: Tree | None) -> Helper:
    """Lend a proposer that has caught up, and that can draft on."""
    if not runner.on_device:

        def on_host(drafted: Sequence[int], states: Sequence[Tensor], nodes: int) -> Tree:
            limits = {completion: min(nodes, runner.max_nodes)}
            return runner.ask(limits, (_LEAST_CHANCE,) * MOST_GUESSES, True, tuple(drafted))[0][0]

        return Helper(offered, on_host)
    draft = runner.on_device.read_on(completion, lambda chains: math.prod(chains[0]) >= _LEAST_PATH)

    def on_device(drafted: Sequence[int], states: Sequence[Tensor], nodes: int) -> Tree:
        return runner.guess_on_device(completion, partial(draft, drafted, states, min(nodes, runner.max_nodes)))

    return Helper(offered, on_device, runner.proposer.needs.taps)


def gather_help(runners: Sequence[ProposerRunner], chunk: Chunk, offers: Mapping[int, Tree]) -> Help:
    """`offers` has the drafts that the proposers have made for the chunk in this step."""
    completion, helpers = chunk.completion, list[Helper]()
    for number, runner in enumerate(runners):
        needs, helper = runner.proposer.needs, Helper(offers.get(number))
        if runner.on_device:
            is_first = not any(one.taps for one in helpers)
            is_able = is_first and _can_read_on(runner, len(completion.tokens) + chunk.draft_limit)
        else:
            is_able = needs.continues
        if is_able and not needs.probs:
            runner.catch_up([completion])
            if runner.follows(completion):  # a fault in catching up loses it the request
                helper = _helper(runner, completion, helper.offered)
        helpers.append(helper)
    return Help(chunk.draft_limit, helpers)
