"""The checks of a proposer."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.core.api.params import SamplingParams
from forerun.core.engine.engine import Engine
from forerun.frontends.check.fairness import find_bias
from forerun.frontends.check.harness import Requests, run_all
from forerun.frontends.check.proposer_harness import Drafts, ProposerHarness
from forerun.frontends.check.tiny_model import CONTEXT, NODES, VOCABULARY, WIDTH

_PROMPT_LENGTHS = (37, 1, 20, 50)
_REPLY_LENGTH = 28
# The checks that compare drafts between runs, each with its advice on a failure.
_ADVICE = {
    "repetition": "Draw only with the `sample` that you are given, and keep no state outside the instance",
    "chunking": "A span may hold any number of positions, of a prompt or a reply",
    "slots": "Clear a slot's state in add() or remove(), and share text only if setup.share_history",
    "batching": "Keep state by slot, not by place in the batch",
    "preemption": "A preempted request is added and observed afresh, its reply so far included, in any slot",
    "caching": "After a cache hit, rows that the KV pages hold are not read again",
}


def _request(prompt: Sequence[int], reply: Sequence[int], number: int) -> tuple[dict[str, Any], SamplingParams]:
    """A request that forces the target to say `reply`. Odd ones are sampled, which only a sampling proposer sees."""

    def force(output: list[int], logits: Tensor) -> Tensor:
        return logits.index_fill(0, torch.tensor(reply[min(len(output), len(reply) - 1)]), 1e4)

    params = SamplingParams(temperature=number % 2, seed=number, max_tokens=len(reply), logits_processors=[force])
    return {"prompt_token_ids": list(prompt)}, params


def _repetitive_requests() -> Requests:
    """Requests whose phrases recur within and between texts, with different sequels, so that lookups find some."""
    rng = random.Random(0)
    phrases = [rng.sample(range(VOCABULARY), length) for length in (3, 6, 8, 11)]
    requests = {}
    for number, length in enumerate(_PROMPT_LENGTHS):
        text = [token for _ in range(40) for token in rng.choice(phrases)[: rng.choice([2, 99, 99, 99])]]
        requests[str(number)] = _request(text[:length], text[length : length + _REPLY_LENGTH], number)
    return requests


def _run_singly(engine: Engine, requests: Requests) -> None:
    for name, request in requests.items():
        run_all(engine, {name: request})
        engine.warm_up()  # a proposer that takes it in parts gets them between requests


def _each_alone(harness: ProposerHarness, circumstances: str, requests: Requests, **settings: Any) -> Drafts:
    """Run each request in an engine of its own, and return all their drafts."""
    drafts: Drafts = {}
    for name, request in requests.items():
        harness.run(circumstances, partial(run_all, requests={name: request}), **settings)
        drafts |= harness.drafts
    return drafts


def _compare(harness: ProposerHarness, check: str, expected: Drafts, found: Drafts) -> None:
    harness.log.ran(check)
    for key in (key for key in found if key in expected and found[key] != expected[key]):
        (tokens, parents), (usual, usual_parents) = found[key], expected[key]
        shown = (list(tokens), list(usual)) if tokens != usual else (f"parents {list(parents)}", list(usual_parents))
        detail = f"after token {key[1]} of a request it drafted {shown[0]}, but {shown[1]} when that ran alone"
        harness.log.fail(check, f"{detail}. {_ADVICE[check]}. If it is meant to learn, set `learns = True`")


def _variations(harness: ProposerHarness, requests: Requests) -> Iterator[tuple[str, Drafts]]:
    """Run the requests in ways that each differ from the usual in one respect. Yield each check with its drafts."""

    def after_an_abort(engine: Engine) -> None:
        engine.add_request("aborted", *requests["3"])
        engine.step()
        engine.step()
        engine.abort("aborted")
        _run_singly(engine, requests)

    prompt, params = requests["0"]
    with_choices = {**requests, "0": (prompt, params.model_copy(update={"n": 2}))}
    twice = {"first": requests["3"], "3": requests["3"]}
    tight = {"kv_cache_tokens": 128 + harness.instance.needs.lookahead}
    yield "chunking", _each_alone(harness, "with prompts in chunks of 5", requests, max_num_batched_tokens=5)
    harness.run("with one slot, used again and again", after_an_abort, max_num_seqs=1)
    yield "slots", harness.drafts
    harness.run("with several requests at once, one with two choices", partial(run_all, requests=with_choices))
    yield "batching", harness.drafts
    harness.run("with a cache so small that requests are preempted", partial(run_all, requests=requests), **tight)
    yield "preemption", harness.drafts
    harness.run("with a prompt that was cached", partial(_run_singly, requests=twice), enable_prefix_caching=True)
    yield "caching", harness.drafts


def _check_consistency(harness: ProposerHarness) -> None:
    # A random model seldom says what was drafted, so first make replies that follow the drafts some of the way.
    requests = _repetitive_requests()
    results = harness.run("with drafts accepted in part", partial(run_all, requests=requests), "check:varied")
    requests = {
        name: _request(results[name].prompt_token_ids, results[name].outputs[0].token_ids, int(name))
        for name in requests
    }
    usual = _each_alone(harness, "with one request alone", requests)
    if any(tokens for tokens, _ in usual.values()):
        harness.log.ran("drafts")
        why_skip = "it declares that it learns" if harness.instance.learns else None
    else:
        why_skip = "it never drafted; give it options under which it does"
        harness.log.skip(why_skip, "drafts")
    if not why_skip:
        harness.asks_twice = True
        again = _each_alone(harness, "run a second time", {"0": requests["0"], "1": requests["1"]})
        harness.asks_twice = False
        _compare(harness, "repetition", usual, again)
        why_skip = "its drafts differ even between identical runs" if harness.log.failed("repetition") else None
    if why_skip:
        harness.log.skip(why_skip, *_ADVICE)
    else:
        circumstances = "with every draft rejected, so that tokens come singly"
        singly = _each_alone(harness, circumstances, requests, acceptor="check:none")
        _compare(harness, "chunking", usual, singly)
        usual = singly | usual  # a draft for every position
    for check, found in _variations(harness, requests):  # run even if they cannot be compared, as they may raise
        if not why_skip:
            _compare(harness, check, usual, found)


def _check_odd_requests(harness: ProposerHarness) -> None:
    rng = random.Random(1)
    embeds = torch.tensor([[rng.gauss(0, 1) for _ in range(WIDTH)] for _ in range(7)])
    nearly_full = [5, 6, 7] * ((CONTEXT - 8) // 3)
    requests: Requests = {
        "embeddings": ({"prompt_embeds": embeds}, SamplingParams(seed=0, max_tokens=12)),
        "choices": ({"prompt_token_ids": [0, 0]}, SamplingParams(seed=0, n=3, max_tokens=12)),
        "brief": ({"prompt_token_ids": [VOCABULARY - 1]}, SamplingParams(temperature=0, max_tokens=3)),
        "long": ({"prompt_token_ids": nearly_full}, SamplingParams(temperature=0, max_tokens=None)),
        "0": _repetitive_requests()["0"],
    }
    odd = "with prompt embeddings, several choices and the context's end"
    harness.run(odd, partial(run_all, requests=requests), max_num_batched_tokens=4 * NODES)
    budget = "with shared history, a warm-up and a budget that sets itself"
    harness.run(budget, partial(_run_singly, requests=requests), nodes=None, share_history=True, warm_up=True)


def _check_distribution(harness: ProposerHarness) -> None:
    for temperature in (0.5, 1.0, 2.0) if harness.instance.needs.probs else ():
        params = partial(SamplingParams, temperature=temperature, max_tokens=24)
        requests = {str(seed): ({"prompt_token_ids": [seed, 9, 4] * 3}, params(seed=seed)) for seed in range(48)}
        harness.run(f"at temperature {temperature}", partial(run_all, requests=requests), "check:independent")
        if not harness.draws:
            continue
        harness.log.ran("distribution")
        if found := find_bias(*(torch.cat(column) for column in zip(*harness.draws, strict=True))):
            detail = (
                f"by its own Draft.probs, {found}. Under `rejection` that changes the answer. Give `sample` "
                "each node's own depth, report the very distribution that it returns, and never drop a token for "
                "what it turned out to be"
            )
            harness.log.fail("distribution", detail)
            return
    harness.log.skip("its drafts are not sampled", "distribution")


def check_proposer(harness: ProposerHarness) -> None:
    _check_consistency(harness)
    _check_odd_requests(harness)
    _check_distribution(harness)
