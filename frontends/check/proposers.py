"""The checks of a proposer."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.params import SamplingParams
from forerun.core.engine.engine import Engine
from forerun.frontends.check.fairness import unfairness
from forerun.frontends.check.findings import NEVER_DRAFTED
from forerun.frontends.check.proposer_runs import Drafts, ProposerRuns, Requests, run_all
from forerun.frontends.check.stage import CONTEXT, NODES, VOCABULARY, WIDTH

_COMPARISONS = ("repetition", "chunking", "slots", "batching", "preemption", "caching")
_PROMPT_LENGTHS, _REPLY_LENGTH = (37, 1, 20, 50), 28
_ADVICE = {
    "repetition": "Draw only with the `sample` that you are given, and keep no state outside the instance",
    "chunking": "A span may hold any number of positions, of a prompt or a reply",
    "slots": "Clear a slot's state in add() or remove(), and share text only if setup.share_history",
    "batching": "Keep state by slot, not by place in the batch",
    "preemption": "A preempted request is added and observed afresh, its reply so far included, in any slot",
    "caching": "After a cache hit, rows that the KV pages hold are not read again",
}


def _request(prompt: Sequence[int], reply: Sequence[int], number: int) -> tuple[dict[str, Any], SamplingParams]:
    """The target is made to say `reply`. Every other request is sampled, which only a sampling proposer can tell."""

    def force(output: list[int], logits: Tensor) -> Tensor:
        return logits.index_fill(0, torch.tensor(reply[min(len(output), len(reply) - 1)]), 1e4)

    params = SamplingParams(temperature=number % 2, seed=number, max_tokens=len(reply), logits_processors=[force])
    return {"prompt_token_ids": list(prompt)}, params


def _repetitive_requests() -> Requests:
    """Phrases recur within each text and between them, with different sequels, so that lookups find something."""
    rng = random.Random(0)
    phrases, requests = [rng.sample(range(VOCABULARY), length) for length in (3, 6, 8, 11)], {}
    for number, length in enumerate(_PROMPT_LENGTHS):
        text = [token for _ in range(40) for token in rng.choice(phrases)[: rng.choice([2, 99, 99, 99])]]
        requests[str(number)] = _request(text[:length], text[length : length + _REPLY_LENGTH], number)
    return requests


def _singly(requests: Requests) -> Callable[[Engine], None]:
    def script(engine: Engine) -> None:
        for name, request in requests.items():
            run_all(engine, {name: request})

    return script


def _each_alone(runs: ProposerRuns, circumstances: str, requests: Requests, **settings: Any) -> Drafts:
    drafts: Drafts = {}
    for name, request in requests.items():
        runs.play(circumstances, _singly({name: request}), **settings)
        drafts |= runs.drafts
    return drafts


def _compare(runs: ProposerRuns, check: str, expected: Drafts, found: Drafts) -> None:
    runs.notes.ran(check)
    for key in (key for key in found if key in expected and found[key] != expected[key]):
        (tokens, parents), (usual, usual_parents) = found[key], expected[key]
        shown = (list(tokens), list(usual)) if tokens != usual else (f"parents {list(parents)}", list(usual_parents))
        detail = f"after token {key[1]} of a request it drafted {shown[0]}, but {shown[1]} when that ran alone"
        runs.notes.fail(check, f"{detail}. {_ADVICE[check]}. If it is meant to learn, set `learns = True`")
        return


def _variations(runs: ProposerRuns, requests: Requests) -> list[tuple[str, Callable[[], Drafts]]]:
    """Other ways to run the same requests, each of which differs from the usual in one respect."""

    def one_engine(circumstances: str, script: Callable[[Engine], Any], **settings: Any) -> Drafts:
        runs.play(circumstances, script, **settings)
        return runs.drafts

    def after_an_abort(engine: Engine) -> None:
        engine.add_request("aborted", *requests["3"])
        engine.step(), engine.step(), engine.abort("aborted")
        _singly(requests)(engine)

    def together(engine: Engine) -> None:
        run_all(engine, requests)

    def with_choices(engine: Engine) -> None:
        prompt, params = requests["0"]
        run_all(engine, {**requests, "0": (prompt, params.model_copy(update={"n": 2}))})

    def twice(engine: Engine) -> None:
        run_all(engine, {"first": requests["3"]}), run_all(engine, {"3": requests["3"]})

    tight = {"kv_cache_tokens": 128 + runs.proposer.needs.lookahead}
    return [
        ("chunking", lambda: _each_alone(runs, "with prompts in chunks of 5", requests, max_num_batched_tokens=5)),
        ("slots", lambda: one_engine("with one slot, used again and again", after_an_abort, max_num_seqs=1)),
        ("batching", lambda: one_engine("with several requests at once, one with two choices", with_choices)),
        ("preemption", lambda: one_engine("with a cache so small that requests are preempted", together, **tight)),
        ("caching", lambda: one_engine("with a prompt that was cached", twice, enable_prefix_caching=True)),
    ]


def _check_consistency(runs: ProposerRuns) -> None:
    notes, requests = runs.notes, _repetitive_requests()
    # A random model seldom says what was drafted, so the replies are first bent to follow the drafts, some of the way.
    bent = runs.play("with drafts accepted in part", lambda engine: run_all(engine, requests), "varied")
    requests = {
        name: _request(bent[name].prompt_token_ids, bent[name].outputs[0].token_ids, int(name)) for name in requests
    }
    usual = _each_alone(runs, "with one request alone", requests)
    if any(tokens for tokens, _ in usual.values()):
        notes.ran("drafts")
        excuse = "it declares that it learns" if runs.proposer.learns else None
    else:
        notes.skip(excuse := NEVER_DRAFTED, "drafts")
    if not excuse:
        runs.asks_twice = True
        _compare(
            runs,
            "repetition",
            usual,
            _each_alone(runs, "run a second time", {"0": requests["0"], "1": requests["1"]}),
        )
        runs.asks_twice = False
        excuse = "its drafts differ even between identical runs" if notes.failed("repetition") else None
    if excuse:
        notes.skip(excuse, *_COMPARISONS)
    else:
        singly = _each_alone(runs, "with every draft rejected, so that tokens come singly", requests, acceptor="none")
        _compare(runs, "chunking", usual, singly)
        usual = singly | usual  # a draft for every position
    for check, run in _variations(runs, requests):
        found = run()  # even if it cannot be compared, it may raise
        if not excuse:
            _compare(runs, check, usual, found)


def _check_odd_requests(runs: ProposerRuns) -> None:
    rng = random.Random(1)
    embeds = torch.tensor([[rng.gauss(0, 1) for _ in range(WIDTH)] for _ in range(7)])
    requests: Requests = {
        "embeddings": ({"prompt_embeds": embeds}, SamplingParams(seed=0, max_tokens=12)),
        "choices": ({"prompt_token_ids": [0, 0]}, SamplingParams(seed=0, n=3, max_tokens=12)),
        "brief": ({"prompt_token_ids": [VOCABULARY - 1]}, SamplingParams(temperature=0, max_tokens=3)),
        "long": (
            {"prompt_token_ids": [5, 6, 7] * ((CONTEXT - 8) // 3)},
            SamplingParams(temperature=0, max_tokens=None),
        ),
        "0": _repetitive_requests()["0"],
    }
    odd = "with prompt embeddings, several choices and the context's end"
    runs.play(odd, lambda engine: run_all(engine, requests), max_num_batched_tokens=4 * NODES)
    budget = "with shared history, a warm-up and a budget that sets itself"
    runs.play(budget, _singly(requests), nodes=None, share_history=True, warm_up=True)


def _check_distribution(runs: ProposerRuns) -> None:
    for temperature in (0.5, 1.0, 2.0) if runs.proposer.needs.probs else ():
        requests: Requests = {
            str(seed): (
                {"prompt_token_ids": [seed, 9, 4] * 3},
                SamplingParams(temperature=temperature, seed=seed, max_tokens=24),
            )
            for seed in range(48)
        }
        runs.play(f"at temperature {temperature}", partial(run_all, requests=requests), "independent")
        if runs.draws:
            runs.notes.ran("distribution")
            if found := unfairness(*(torch.cat(column) for column in zip(*runs.draws, strict=True))):
                runs.notes.fail(
                    "distribution",
                    f"by its own Draft.probs, {found}. Under `rejection` that changes the answer. Give `sample` "
                    "each node's own depth, report the very distribution that it returns, and never drop a token for "
                    "what it turned out to be",
                )
                return
    runs.notes.skip("its drafts are not sampled", "distribution")


def check_proposer(runs: ProposerRuns) -> None:
    _check_consistency(runs)
    _check_odd_requests(runs)
    _check_distribution(runs)
