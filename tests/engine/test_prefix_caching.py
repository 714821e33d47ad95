"""A cached prefix changes neither a bit of the answer nor a draft."""

import random

import pytest
import torch

import forerun
from forerun import LLM, Engine, SamplingParams
from oracles import specforge_eagle3, zlab_dflash
from support import PLAIN, WHOLE, drain, greedy, ids, plugin, read_trace, run, tiny

TEXT = random.Random(0).choices(range(64), k=90)


def target():
    return tiny("qwen3", num_hidden_layers=8, max_position_embeddings=256)


def drafting(name, folder):
    if name == "eagle":
        specforge_eagle3(folder, target(), (2, 4, 5), max_position_embeddings=256)
    elif name in ("dflash", "team"):
        zlab_dflash(folder, target(), (2, 6), max_position_embeddings=256)
    small = {"model": tiny(seed=1, max_position_embeddings=256)}
    configs = {
        "suffix": {"method": "suffix"},
        "model": small,
        "team": {"method": [one | {"num_speculative_tokens": 4} for one in (small, {"model": folder})]},
    }
    return configs.get(name, {"model": folder}) | {"num_speculative_tokens": 8 if name == "team" else 3}


def turn(llm, trace, prompt):
    """Its result, and the set of its drafts' tokens at each position."""
    [result] = llm.generate(prompt, greedy(30, logprobs=2))
    lines = [line for line in read_trace(trace) if line["request"] == result.request_id][:-8]
    return result, [(line["position"], sorted(line["draft"])) for line in lines]


@pytest.mark.parametrize("name", ["suffix", "model", "eagle", "dflash", "team"])
def test_later_turns_run_only_what_is_new_and_draft_as_a_cold_engine_does(name, tmp_path):
    settings = {"speculative_config": drafting(name, tmp_path), "share_history": False, "max_num_batched_tokens": 24}
    warm = LLM(target(), trace=tmp_path / "warm", **settings)
    first, _ = turn(warm, tmp_path / "warm", ids(TEXT[:40]))
    rows, heads = target().model.embed_tokens.weight[TEXT[:50]], name in ("eagle", "dflash", "team")
    changed = torch.cat([rows[:20], rows[20:] * 2])
    for prompt, cached in (
        (ids(TEXT[:40] + first.outputs[0].token_ids + TEXT[:9]), 64),
        (ids([*TEXT[:32], TEXT[32] ^ 1, 5, 6]), 16 if heads else 32),  # a head's last row saw the other token
        (ids(TEXT[:32]), 16),
        ({"prompt_embeds": rows}, 0),
        ({"prompt_embeds": rows}, 48),
        ({"prompt_embeds": changed}, 16),
        (ids(TEXT[:40]) | {"cache_salt": "another user"}, 0),
    ):
        result, drafts = turn(warm, tmp_path / "warm", prompt)
        cold = LLM(target(), trace=tmp_path / "cold", enable_prefix_caching=False, **settings)
        expected, expected_drafts = turn(cold, tmp_path / "cold", prompt)
        assert (result.outputs, result.num_cached_tokens, expected.num_cached_tokens) == (expected.outputs, cached, 0)
        assert result.speculation.proposer_faults == 0
        assert drafts == expected_drafts


@pytest.mark.parametrize("name", ["model", "eagle"])
def test_pages_that_a_drafter_never_filled_are_not_drafted_from(name, tmp_path):
    config = drafting(name, tmp_path)
    warm = LLM(target(), speculative_config=config, trace=tmp_path / "warm")
    warm.generate(ids(TEXT), greedy(2, speculation=False))
    expected = turn(LLM(target(), speculative_config=config, trace=tmp_path / "cold"), tmp_path / "cold", ids(TEXT))[1]
    for cached in (80 if name == "model" else 0, 80):
        result, drafts = turn(warm, tmp_path / "warm", ids(TEXT))
        assert (result.num_cached_tokens, drafts) == (cached, expected)


def test_prompt_logprobs_and_plugins_that_watch_hidden_states_get_every_position():
    llm, params = LLM(tiny(), speculative_config=PLAIN), greedy(2, prompt_logprobs=1)
    assert llm.generate(ids(TEXT), params)[0].prompt_logprobs == llm.generate(ids(TEXT), params)[0].prompt_logprobs
    rows = []

    def observe(self, observation):
        rows.extend(len(span.hidden) for span in observation.spans if not span.round)

    watcher = type("Watcher", (forerun.Observer,), {"taps": (1,), "observe": observe})
    reader = type("Reader", (forerun.TensorProposer,), {"needs": forerun.Needs(taps=(1,)), "observe": observe})
    reader.draft = lambda self, frontier, state: forerun.Draft(
        frontier.limits[:, None] * 0, frontier.limits.clamp(max=1)
    )
    for settings in ({"observers": {"watcher": {}}}, {"speculative_config": {"method": "reader", **WHOLE}}):
        llm = LLM(tiny(), plugins=[plugin(watcher=watcher, reader=reader)], **settings)
        rows.clear(), llm.generate(ids(TEXT), greedy(5)), llm.generate(ids(TEXT), greedy(5))
        assert rows == [len(TEXT)] * 2


@pytest.mark.parametrize("config", [PLAIN, {}, {"model": tiny(), **WHOLE}], ids=["plain", "default", "model"])
def test_shared_pages_survive_eviction_preemption_and_aborts_and_all_come_back(config):
    rng, hits = random.Random(1), 0
    engine, requests, results = Engine(tiny(), speculative_config=config, kv_cache_tokens=160), {}, {}
    for name in map(str, range(60)):
        prompt = [*TEXT[rng.choice([0, 0, 3]) :][: rng.randint(1, 70)], rng.randrange(64)]
        requests[name] = (
            ids(prompt),
            SamplingParams(seed=1, n=rng.choice([1, 2]), max_tokens=rng.randint(1, 40), logprobs=0),
        )
        engine.add_request(name, *requests[name])
        for _ in range(rng.randint(0, 20)):
            results |= {result.request_id: result for result in engine.step() if result.finished}
        if rng.random() < 0.2:
            engine.abort(rng.choice(sorted(requests)))
    for name, result in (results | drain(engine)).items():
        assert result.outputs == run(tiny(), requests[name][1], requests[name][0]).outputs
        hits += result.num_cached_tokens > 0
    stats = engine.stats
    assert hits > 10 and stats.preemptions > 0 and stats.kv_tokens_used == stats.speculation.proposer_faults == 0
