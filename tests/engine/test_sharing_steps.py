"""No request holds up the others, and no prompt is read twice."""

import functools
import random

import pytest

from forerun import Engine, Observer, SamplingParams
from oracles import specforge_eagle3
from support import PLAIN, WHOLE, drain, greedy, ids, plugin, run, tiny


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
    """Run to the end. Return the results, how many prompt rows the model ran, and the most KV tokens in use."""
    rows, used, scheduler = [], [], engine._core.scheduler
    schedule = scheduler.schedule

    def counting(nodes):
        chunks = schedule(nodes)
        rows.extend(chunk.count for chunk in chunks if not chunk.decoding)
        used.append(engine.stats.kv_tokens_used)
        return chunks

    scheduler.schedule = counting
    return drain(engine), sum(rows), max(used)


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


def test_a_prompt_that_waits_for_pages_lets_a_few_short_ones_by():
    engine = Engine(roomy(), kv_cache_tokens=512, speculative_config=PLAIN)
    engine.add_request("running", text(300), greedy(12))
    engine.add_request("waiting", text(300, 1), greedy(1))
    for number in range(20):
        engine.add_request(str(number), text(8, number + 2), greedy(1))
    first = first_results(engine, 16)
    assert first["0"] == 1 and sum(first[str(number)] < first["waiting"] for number in range(20)) == 16


def test_drafts_of_a_fixed_length_leave_rows_for_a_new_prompt():
    config = {"method": "filler", "num_speculative_tokens": 7}
    engine = Engine(roomy(), max_num_batched_tokens=64, speculative_config=config)
    engine.add_request("drafting", ids([1]), greedy(100, n=8))
    engine.step()
    engine.add_request("short", text(8), greedy(4))
    assert first_results(engine, 1) == {"drafting": 1, "short": 1}


@pytest.mark.parametrize(("settings", "steps"), [({}, 5), ({"max_num_batched_tokens": 1024}, 1)])
def test_by_default_a_cpu_reads_a_long_prompt_in_short_steps_while_others_stream(settings, steps):
    engine = Engine(roomy(), speculative_config=PLAIN, **settings)
    engine.add_request("stream", text(640), greedy(100))
    assert first_results(engine, 1) == {"stream": 1}
    engine.add_request("long", text(640, 1), greedy(1))
    assert first_results(engine, 5)["long"] == steps


@pytest.mark.parametrize("limit", [{"max_num_seqs": 8}, {"kv_cache_tokens": 128}])
def test_a_request_with_many_choices_makes_room_for_another_and_keeps_its_answers(limit):
    engine, params = Engine(roomy(), speculative_config=PLAIN, **{"max_num_seqs": 16, **limit}), {"seed": 1, "n": 10}
    engine.add_request("many", ids([1]), SamplingParams(max_tokens=15, **params))
    engine.step()
    engine.add_request("one", ids(), greedy(5))
    assert first_results(engine, 1)["one"] == 1 == engine.stats.preemptions
    assert drain(engine)["many"].outputs == run(roomy(), SamplingParams(max_tokens=15, **params), ids([1])).outputs


def test_sharing_the_slots_preempts_nothing_in_a_batch_that_is_queued_at_once():
    engine = Engine(roomy(), speculative_config=PLAIN, max_num_seqs=8)
    for number in range(6):
        engine.add_request(str(number), text(5, number), greedy(3 + number, n=6))
    assert len(drain(engine)) == 6 and engine.stats.preemptions == 0


def deep():
    return tiny("qwen3", num_hidden_layers=8, max_position_embeddings=256)


@functools.cache
def each_choice_alone(max_tokens):
    """An observer of hidden states has every choice read the whole prompt."""
    watcher = type("Watcher", (Observer,), {"taps": (1,), "observe": lambda self, observation: None})
    params = SamplingParams(n=4, seed=1, max_tokens=max_tokens, logprobs=0)
    return run(deep(), params, text(240), observers={"watcher": {}}, plugins=[plugin(watcher=watcher)]).outputs


@pytest.mark.parametrize(("caching", "max_tokens"), [(True, 6), (False, 6), (False, 1)])
@pytest.mark.parametrize("drafter", ["none", "default", "model", "head", "whole head"])
def test_the_choices_of_a_request_read_its_prompt_once_and_share_its_pages(drafter, caching, max_tokens, tmp_path):
    model = deep()
    if "head" in drafter:
        specforge_eagle3(tmp_path, model, (2, 4, 5), max_position_embeddings=256)
    small = {"model": tiny(seed=1, max_position_embeddings=256)}
    configs = {"none": PLAIN, "default": {}, "model": small, "whole head": {"model": tmp_path, **WHOLE}}
    config = configs.get(drafter, {"model": tmp_path})
    engine = Engine(model, speculative_config=config, enable_prefix_caching=caching)
    engine.add_request("a", text(240), SamplingParams(n=4, seed=1, max_tokens=max_tokens, logprobs=0))
    results, rows, used = prompt_rows(engine)
    assert rows == 240 + 3 * 16  # each choice has a last page of its own
    assert used <= 224 + 4 * 32 and engine.stats.speculation.proposer_faults == 0
    assert results["a"].outputs == each_choice_alone(max_tokens)
    engine.add_request("b", text(240), greedy(1))
    assert drain(engine)["b"].num_cached_tokens == (224 if caching else 0)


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
