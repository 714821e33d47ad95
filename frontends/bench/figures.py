"""Turns the trials' timings into figures, as plain data for JSON."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from forerun.frontends.bench.backends import Reply
from forerun.frontends.bench.intervals import Rounds, speedup_interval
from forerun.frontends.bench.trials import Run, Trial
from forerun.frontends.bench.verdicts import verdict


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _decode_rate(replies: Iterable[Reply]) -> float | None:
    """The tokens after each reply's first, over the time after it."""
    spans = [(r.tokens - r.first_tokens, r.end - r.first) for r in replies if r.tokens and r.first is not None]
    return _ratio(sum(tokens for tokens, _ in spans), sum(seconds for _, seconds in spans))


def _overall_rate(run: Run) -> float | None:
    return _ratio(run.tokens, run.clock.now())


def _by_round(run: Run, replies: Iterable[Reply], decoding: bool) -> Rounds:
    """Divide among the rounds what `_decode_rate` adds up, or else `_overall_rate`."""
    marks = np.array(run.marks)
    tokens, seconds = np.zeros(len(marks)), np.zeros(len(marks)) if decoding else marks
    for reply in replies:
        if reply.tokens and reply.first is not None:
            times, counts = zip((0.0, 0), *reply.arrivals, strict=True)
            so_far = np.array(counts)[np.searchsorted(times, marks, "right") - 1]
            tokens += (so_far - reply.first_tokens).clip(min=0) if decoding else so_far
            if decoding:
                seconds += marks.clip(reply.first, reply.end) - reply.first
    return Rounds(np.diff(tokens, prepend=0), np.diff(seconds, prepend=0))


def _speculation(replies: Sequence[Reply]) -> dict[str, Any]:
    counts = [reply.speculation for reply in replies if reply.speculation]
    passes = sum(one.target_passes for one in counts)
    accepted = map(sum, zip_longest(*(one.accepted_per_position for one in counts), fillvalue=0))
    return {
        "tokens_per_pass": _ratio(sum(one.emitted for one in counts), passes),
        "nodes_per_pass": _ratio(sum(one.drafted for one in counts), passes),
        "acceptance_by_position": [count / passes for count in accepted],
        "accepted_by": dict(sum((Counter(one.accepted_by) for one in counts), Counter[str]())),
        "lossless": all(one.lossless for one in counts) if counts else None,
    }


def _figures(trial: Trial, run: Run) -> dict[str, Any]:
    plain = trial.runs[0]
    replies = run.replies
    pairs = list(zip(replies, plain.replies, strict=True))
    # Side by side with other requests, a reply's own rate cannot be compared with that of one which ran alone.
    comparable = run.backend.batches or trial.load.concurrency == 1

    def speedup(some: Sequence[tuple[Reply, Reply]]) -> float | None:
        return _ratio(*(_decode_rate(side) for side in zip(*some, strict=True))) if comparable else None

    def interval(some: Sequence[tuple[Reply, Reply]], decoding: bool = True) -> list[float] | None:
        own, other = zip(*some, strict=True)
        found = speedup_interval(_by_round(run, own, decoding), _by_round(plain, other, decoding))
        return found if comparable or not decoding else None

    overall = interval(pairs, decoding=False)
    each = sorted(filter(None, (speedup([pair]) for pair in pairs)))
    kinds: dict[str, list[tuple[Reply, Reply]]] = {}
    for task, pair in zip(trial.tasks, pairs, strict=True):
        if task.question.category:
            kinds.setdefault(task.question.category, []).append(pair)
    same = [one.text.strip() == other.text.strip() if one.ids is None else one.ids == other.ids for one, other in pairs]
    return {
        "engine": run.backend.name,
        **run.backend.describe(),
        "one_at_a_time": not run.backend.batches,
        "tokens": run.tokens,
        "seconds": run.clock.now(),
        "decode_tokens_per_second": _decode_rate(replies),
        "overall_tokens_per_second": _overall_rate(run),
        "speedup": speedup(pairs),
        "speedup_interval": interval(pairs),
        "speedup_spread": [each[0], statistics.median(each), each[-1]] if each else None,
        "overall_speedup": _ratio(_overall_rate(run), _overall_rate(plain)),
        "overall_speedup_interval": overall,
        "verdict": None if run is plain else verdict(overall),
        "speedup_by_category": {kind: speedup(some) for kind, some in kinds.items()},
        "speedup_interval_by_category": {kind: interval(some) for kind, some in kinds.items()},
        "first_token_seconds": statistics.mean((reply.first or reply.end) - reply.start for reply in replies),
        **_speculation(replies),
        "phase_seconds": run.phase_seconds,
        # Another engine draws other random numbers.
        "same_text": sum(same) if not trial.load.temperature or replies[0].ids is not None else None,
    }


def summarise(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    return [
        {
            **vars(trial.load),
            "task": trial.group,
            "rounds": len(trial.runs[0].marks),
            "prompts": [task.question.id for task in trial.tasks],
            "engines": [_figures(trial, run) for run in trial.runs],
        }
        for trial in trials
    ]
