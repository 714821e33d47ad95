"""No request holds up the others, and no prompt is read twice."""

import random

import pytest

from forerun import Engine, SamplingParams
from oracles import specforge_eagle3
from support import PLAIN, WHOLE, drain, greedy, ids, run, tiny


def roomy():
    return tiny(max_position_embeddings=2048)


def text(length, seed=0):
    return ids(random.Random(seed).choices(range(64), k=length))


def first_results(engine, most=1000):
    """The step that gave each request its first result."""
    first = {}
    for step in range(1, most + 1):
        for result in engine.step():
            first.setdefault(result.request_id, step)
    return first


def prompt_rows(engine):
    """Run to the end. Return the results, and how many prompt rows the model ran."""
    rows, scheduler = [], engine._core.scheduler
    schedule = scheduler.schedule

    def counting(nodes):
        chunks = schedule(nodes)
        rows.extend(chunk.count for chunk in chunks if not chunk.decoding)
        return chunks

    scheduler.schedule = counting
    return drain(engine), sum(rows)


@pytest.mark.parametrize(
    ("ahead", "long_params", "length", "within"),
    [(1, {}, 8, 1), (1, {}, 200, 7), (100, {}, 8, 1), (1, {"prompt_logprobs": 0}, 8, 1), (1, {"n": 40}, 8, 1)],
)
def test_a_short_prompt_does_not_wait_for_long_ones(ahead, long_params, length, within):
    engine = Engine(roomy(), max_num_batched_tokens=64, speculative_config=PLAIN)
    for number in range(ahead):
        engine.add_request(str(number), text(1920, number), greedy(2, **long_params))
    engine.step()
    engine.add_request("short", text(length, -1), greedy(4))
    assert first_results(engine, 8) == {"short": within}


def test_a_stream_of_short_prompts_at_most_doubles_a_long_ones_wait():
    engine = Engine(roomy(), max_num_batched_tokens=64, speculative_config=PLAIN)
    engine.add_request("long", text(640), greedy(1))
    for number in range(200):
        engine.add_request(str(number), text(8, number + 1), greedy(1))
    assert first_results(engine, 20)["long"] > 10


def test_a_request_with_many_choices_leaves_slots_for_the_others():
    engine = Engine(roomy(), max_num_seqs=4, speculative_config=PLAIN)
    engine.add_request("many", ids(), greedy(5, n=40))
    engine.step()
    engine.add_request("one", ids(), greedy(5))
    assert first_results(engine, 5)["one"] == 5


@pytest.mark.parametrize("max_tokens", [1, 6])
@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("drafter", ["none", "default", "model", "head", "whole head"])
def test_the_choices_of_a_request_read_its_prompt_once_and_share_its_pages(drafter, caching, max_tokens, tmp_path):
    model = tiny("qwen3", num_hidden_layers=8, max_position_embeddings=256)
    if "head" in drafter:
        specforge_eagle3(tmp_path, model, (2, 4, 5), max_position_embeddings=256)
    small = {"model": tiny(seed=1, max_position_embeddings=256)}
    configs = {"none": PLAIN, "default": {}, "model": small, "whole head": {"model": tmp_path, **WHOLE}}
    config = configs.get(drafter, {"model": tmp_path})
    engine = Engine(model, speculative_config=config, enable_prefix_caching=caching, kv_cache_tokens=400)
    params = SamplingParams(n=4, seed=1, max_tokens=max_tokens, logprobs=0)
    engine.add_request("a", text(240), params)
    results, rows = prompt_rows(engine)
    assert rows == 240 + 3 * 16  # each choice has a last page of its own
    assert engine.stats.preemptions == engine.stats.speculation.proposer_faults == 0
    for choice, output in enumerate(results["a"].outputs):
        assert output == run(model, params, text(240), max_num_seqs=1).outputs[choice]
    engine.add_request("b", text(240), greedy(1))
    assert drain(engine)["b"].num_cached_tokens == (
        224 if caching and not ("head" in drafter and max_tokens == 1) else 0
    )


def test_prompts_that_arrive_together_read_their_common_beginning_once():
    engine = Engine(roomy(), speculative_config=PLAIN)
    for number in range(6):
        engine.add_request(str(number), ids([*text(96)["prompt_token_ids"], number]), greedy(2))
    assert prompt_rows(engine)[1] == 96 + 6


@pytest.mark.parametrize("seed", range(3))
def test_mixed_traffic_under_pressure_gets_the_answers_that_it_would_get_alone(seed):
    rng = random.Random(seed)
    limits = {"max_num_batched_tokens": rng.choice([7, 24]), "max_num_seqs": 5, "kv_cache_tokens": 256}
    engine = Engine(roomy(), enable_prefix_caching=seed > 0, speculative_config={"model": roomy(), **WHOLE}, **limits)
    alone = Engine(roomy(), speculative_config=PLAIN, enable_prefix_caching=False, max_num_seqs=1)
    results = {}
    for name in map(str, range(16)):
        scored = rng.choice([None, None, 1])
        params = greedy(rng.randint(1, 30), n=rng.choice([1, 1, 4]), logprobs=0, prompt_logprobs=scored)
        for one in (engine, alone):
            one.add_request(name, text([3, 17, 40, 200][int(name) % 4], int(name) % 3), params)
        for _ in range(rng.randint(0, 6)):
            results |= {result.request_id: result for result in engine.step()}
    results |= drain(engine)
    for name, expected in drain(alone).items():
        assert (results[name].outputs, results[name].prompt_logprobs) == (expected.outputs, expected.prompt_logprobs)
    assert engine.stats.kv_tokens_used == engine.stats.waiting == 0
