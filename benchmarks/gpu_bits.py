"""The stage that compares each token and logprob with those of plain decoding, alone and with its prompt whole."""

from argparse import Namespace
from itertools import zip_longest
from typing import Any

import forerun
from gpu_methods import DEFAULT, PLAIN
from gpu_results import Stage
from gpu_rig import Rig

Requests = dict[str, tuple[dict[str, list[int]], forerun.SamplingParams]]
Outputs = dict[str, forerun.CompletionOutput]
_COUNTS = ("tokens", "differing tokens", "logprobs", "differing logprobs")


def _requests(rig: Rig) -> Requests:
    """Replies cross the context and its double, where attention is likeliest to split its keys in another way."""
    context, count = rig.sizes.context, rig.sizes.compared
    greedy, seeded = {"temperature": 0}, {"temperature": 0.8, "seed": 1}
    kinds = {
        "greedy": (context - count // 2, greedy),
        "seeded": (2 * context - count // 3, seeded),
        "greedy, short": (context // 14, greedy),
        "seeded, with cuts": (context // 2 - count // 4, seeded | {"top_k": 40, "top_p": 0.9}),
    }
    return {
        name: (rig.prompt(max(length, 1)), forerun.SamplingParams(max_tokens=count, logprobs=5, **params))
        for name, (length, params) in kinds.items()
    }


def _run(engine: forerun.Engine, requests: Requests) -> Outputs:
    for name, request in requests.items():
        engine.add_request(name, *request)
    outputs = {}
    while engine.has_unfinished_requests():
        for result in engine.step():
            if result.error:
                raise RuntimeError(result.error)
            outputs[result.request_id] = result.outputs[0]
    return outputs


def compare(expected: Outputs, found: Outputs) -> dict[str, Any]:
    """Count what differs. After a token that differs, so does nearly everything, so the first places are given too."""
    counts, first = dict.fromkeys(_COUNTS, 0), {}
    for name, ours in expected.items():
        theirs = found[name]
        places = zip_longest(ours.token_ids, theirs.token_ids, ours.logprobs or (), theirs.logprobs or ())
        for place, (token, other, row, other_row) in enumerate(places):
            entries = list(zip_longest((row or {}).items(), (other_row or {}).items()))
            differing = sum(one != two for one, two in entries)
            for key, count in zip(_COUNTS, (1, token != other, len(entries), differing), strict=True):
                counts[key] += count
            if differing or token != other:
                first.setdefault(name, place)
    return counts | {"first difference": first}


def bits(stage: Stage, args: Namespace) -> None:
    rig = Rig(args, batch_invariant=True)
    requests = _requests(rig)
    sizes = {"context": 2 * rig.sizes.context, "enable_prefix_caching": False}
    with rig.engine(**sizes) as engine:  # it runs one request at a time
        expected = _run(engine, requests)
    answers = {name: output.token_ids for name, output in expected.items()}
    known = {"method": "foresight", "answers": answers}
    trees, chains = (known | {"trees": one, "num_speculative_tokens": n} for one, n in ((True, 16), (False, 4)))
    chunk = {"max_num_batched_tokens": rig.sizes.context // 9 + 3}
    runs = {
        "trees": (trees, 1, {}),
        "chains": (chains, 1, {}),
        "default drafter": (DEFAULT, 1, {}),
        "chunked prompts": (PLAIN, 1, chunk),
        "a batch": (PLAIN, len(requests), {}),
        "a batch of trees": (trees, len(requests), {}),
    }
    for name, (method, batch, settings) in runs.items():
        with stage.attempt(name), rig.engine(method, batch, **sizes, **settings) as engine:
            figure, counts = compare(expected, _run(engine, requests)), engine.stats.speculation
            stage.record(name, figure | {"tokens per pass": counts.tokens_per_pass})
            if "answers" in method and not counts.accepted:
                raise RuntimeError("no drafted token was accepted, so this compared too little")
    totals = {key: sum(figure[key] for figure in stage.figures.values()) for key in _COUNTS}
    if len(stage.figures) == len(runs) or totals["differing logprobs"]:  # a part can miss the aim, but not meet it
        stage.record("in all", totals)
