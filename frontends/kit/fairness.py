"""Whether draws came from the distributions that they should have, each of which may depend on those before."""

import math

from torch import Tensor
from torch.nn import functional

_FALSE_ALARM = 1e-8  # at most, for each comparison


def _worst_count(hits: Tensor, chances: Tensor) -> tuple[int, float, float] | None:
    """Of [N, events], the event whose count is furthest beyond chance by Freedman's inequality, if any is beyond it."""
    seen, expected, variance = hits.sum(0), chances.sum(0), (chances * (1 - chances)).sum(0)
    excess = (seen - expected).abs()
    evidence = excess**2 / (2 * variance + 2 * excess / 3 + 1e-9)
    worst = int(evidence.argmax())
    return (worst, float(seen[worst]), float(expected[worst])) if evidence[worst] > math.log(2 / _FALSE_ALARM) else None


def unfairness(probs: Tensor, drawn: Tensor, before: Tensor | None = None) -> str | None:
    """How [N] draws depart from [N, V] distributions, if they do. `before` [N] is the token that each followed."""
    probs, size = probs.double(), probs.shape[1]
    hits = functional.one_hot(drawn, size).double()
    ranked, order = probs.sort(dim=1, descending=True, stable=True)
    events = {
        "one of the {count} likeliest tokens": (hits.gather(1, order).cumsum(1), ranked.cumsum(1).clamp(max=1)),
        "token {token}": (hits, probs),
        "a token with an id up to {token}": (hits.cumsum(1), probs.cumsum(1).clamp(max=1)),
    }
    if before is not None:
        after = functional.one_hot(before, size)[:, :, None]
        events["token {token} after token {earlier}"] = (
            (after * hits[:, None]).flatten(1),
            (after * probs[:, None]).flatten(1),
        )
    for name, tables in events.items():
        if worst := _worst_count(*tables):
            index, seen, expected = worst
            event = name.format(count=index + 1, token=index % size, earlier=index // size)
            event = event.replace("one of the 1 likeliest tokens", "the likeliest token")
            return f"{event} came {seen:.0f} times in {len(drawn)} draws, where about {expected:.0f} are due"
    return None
