"""Lends an engine's proposers to guess within a draft that is made in the target's KV cache."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from forerun.core.attention.tree import Tree
from forerun.core.scheduler.request import Completion
from forerun.core.scheduler.scheduler import Chunk
from forerun.core.spec_decode.cascade import Guess, Help, Helper
from forerun.core.spec_decode.guessing import MOST_GUESSES
from forerun.core.spec_decode.proposer_runner import ProposerRunner

_LEAST_CHANCE = 0.08  # of a guess that is worth making on the host
_LEAST_PATH = 0.5  # a head goes deeper only along a path that is so likely


def _can_read_on(runner: ProposerRunner, end: int) -> bool:
    """Whether it is a head that can read drafted rows up to the length `end`, and be shown the true ones afterwards."""
    if not (runner.on_device and runner.has_taps) or runner.on_device.kv.states or runner.observes:
        return False
    return end <= runner.max_context


def _guess_of(runner: ProposerRunner, completion: Completion) -> Guess:
    if runner.on_device:
        draft = runner.on_device.read_on(completion, lambda chains: math.prod(chains[0]) >= _LEAST_PATH)

    def guess(drafted: Sequence[int], states: Sequence[Tensor], nodes: int) -> Tree:
        nodes = min(nodes, runner.max_nodes)
        if runner.on_device:
            return runner.guess_on_device(completion, partial(draft, drafted, states, nodes))
        return runner.ask({completion: nodes}, (_LEAST_CHANCE,) * MOST_GUESSES, True, tuple(drafted))[0][0]

    return guess


def gather_help(runners: Sequence[ProposerRunner], chunk: Chunk, offers: Mapping[int, Tree]) -> Help:
    """`offers` has the drafts that the proposers have made for the chunk in this step."""
    completion, helpers = chunk.completion, list[Helper]()
    for number, runner in enumerate(runners):
        needs = runner.proposer.needs
        if runner.on_device:
            is_first = not any(helper.taps for helper in helpers)
            is_able = is_first and _can_read_on(runner, len(completion.tokens) + chunk.draft_limit)
        else:
            is_able = needs.continues
        if is_able := is_able and not needs.probs:
            runner.catch_up([completion])
        if is_able and runner.follows(completion):
            helpers.append(
                Helper(offers.get(number), _guess_of(runner, completion), needs.taps * bool(runner.on_device))
            )
        else:
            helpers.append(Helper(offers.get(number)))
    return Help(chunk.draft_limit, helpers)
