"""Tests whether tokens were drawn from given distributions, each of which may depend on the earlier draws."""

import math

from torch import Tensor
from torch.nn import functional

_FALSE_ALARM = 1e-8  # at most, for each comparison
_MOST_FOR_PAIRS = 16  # the largest vocabulary in which pairs of tokens are counted too


def _worst_count(hits: Tensor, chances: Tensor) -> tuple[int, float, float] | None:
    """Return the event of [N, events] that most exceeds Freedman's bound, with its seen and expected counts."""
    seen, expected = hits.sum(0), chances.sum(0)
    variance = (chances * (1 - chances)).sum(0)
    excess = (seen - expected).abs()
    evidence = excess**2 / (2 * variance + 2 * excess / 3 + 1e-9)
    worst = int(evidence.argmax())
    return (worst, float(seen[worst]), float(expected[worst])) if evidence[worst] > math.log(2 / _FALSE_ALARM) else None


def find_bias(probs: Tensor, drawn: Tensor, before: Tensor) -> str | None:
    """Say how [N] draws depart from [N, V] distributions, if they do. `before` [N] is the token before each draw."""
    probs = probs.double()
    size = probs.shape[1]
    hits, after = functional.one_hot(drawn, size).double(), functional.one_hot(before, size)
    ranked, order = probs.sort(dim=1, descending=True, stable=True)

    def among(marked: Tensor) -> tuple[Tensor, Tensor]:
        return (hits * marked).sum(1, keepdim=True), (probs * marked).sum(1, keepdim=True).clamp(max=1)

    events = {
        "a token that has no chance": among(probs == 0),
        "{likeliest}": (hits.gather(1, order).cumsum(1), ranked.cumsum(1).clamp(max=1)),
        "token {token}": (hits, probs),
        "a token with an id up to {token}": (hits.cumsum(1), probs.cumsum(1).clamp(max=1)),
        "the same token as the one before": among(after),
    }
    if size <= _MOST_FOR_PAIRS:
        came, due = ((after[:, :, None] * table[:, None]).flatten(1) for table in (hits, probs))
        events["token {token} after token {earlier}"] = (came, due)
    for name, tables in events.items():
        if worst := _worst_count(*tables):
            index, seen, expected = worst
            likeliest = f"one of the {index + 1} likeliest tokens" if index else "the likeliest token"
            event = name.format(likeliest=likeliest, token=index % size, earlier=index // size)
            return f"{event} came {seen:.0f} times in {len(drawn)} draws, where about {expected:.0f} are due"
    return None
