"""Nearly certain chains go beyond the usual size of a draft, on a simulated machine whose rows are cheap."""

import random
import time

import pytest
from hybrids import hybrid
from tiny_drafters import drafting

import forerun
from forerun import Engine
from support import PLAIN, PROMPT, Branching, baseline, drain, forcing, greedy, ids, plugin, run, tiny

LONG = {"max_position_embeddings": 1024}
TEXT = random.Random(0).choices(range(64), k=300)


@pytest.fixture
def start(monkeypatch):
    """Starts an engine whose clock moves only by its passes. It returns that, and the drafts of each of its steps."""
    now, steps = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Passes(forerun.Observer):
        def observe(self, observation):
            steps.append(rounds := [span.round for span in observation.spans if span.round])
            rows = sum(1 + len(span.round.draft) if span.round else len(span.tokens) for span in observation.spans)
            now[0] += max(10 + rows / 50, rows / 10) / 1e3 if rounds else rows / 1e4 + 0.01

    def started(model, **settings):
        steps.clear()
        return Engine(
            model, observers={"passes": {}}, plugins=[plugin(passes=Passes, branching=Branching)], **settings
        ), steps

    return started


def longest(steps):
    return max(len(one.draft) for rounds in steps for one in rounds)


@pytest.mark.parametrize(
    ("config", "most"),
    [
        ({}, range(56, 65)),
        ({"num_speculative_tokens": 10}, [10]),
        ({"num_speculative_tokens": 10, "enable_adaptive_verification": True}, [10]),
        ({"suffix_decoding_max_tree_depth": 24}, range(20, 25)),
    ],
)
def test_a_long_copy_gets_long_drafts_unless_a_setting_caps_them(start, config, most):
    engine, steps = start(tiny(**LONG, num_hidden_layers=1), speculative_config=config)
    engine.add_request("a", ids(TEXT), greedy(250, logits_processors=[forcing(TEXT)]))
    assert drain(engine)["a"].outputs[0].token_ids == TEXT[:250]
    assert longest(steps) in most


def test_text_that_repeats_nothing_gets_no_long_drafts_even_after_a_prediction(start):
    engine, steps = start(tiny(**LONG, num_hidden_layers=1), share_history=False)
    for prediction, sizes in ((TEXT, range(32, 65)), (None, range(25))):
        engine.add_request("a", ids([1]), greedy(200, logits_processors=[forcing(TEXT)], prediction=prediction))
        drain(engine)
        assert longest(steps) in sizes
        steps.clear()


MODELS = {
    "attention": lambda: tiny(**LONG),
    "window": lambda: tiny("mistral", sliding_window=8, **LONG),
    "recurrent": lambda: hybrid("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128, **LONG),
}


@pytest.mark.parametrize("kind", MODELS)
def test_long_drafts_beside_other_requests_change_no_bit(start, regions, kind):
    model, prompts = MODELS[kind](), {"long": ids(), "other": ids([3, 1] * 9)}
    params = forerun.SamplingParams(seed=0, max_tokens=110, logprobs=1)
    plain = {name: run(model, params, prompt, speculative_config=PLAIN).outputs for name, prompt in prompts.items()}
    prediction = plain["long"][0].token_ids.copy()
    prediction[80] ^= 1
    engine, steps = start(model, max_num_seqs=2)
    engine.add_request("long", prompts["long"], params.model_copy(update={"prediction": prediction}))
    engine.add_request("other", prompts["other"], params)
    assert {name: result.outputs for name, result in drain(engine).items()} == plain
    assert longest(steps) > 24


@pytest.mark.parametrize("method", ["model, trees", "eagle3", "dflash"])
def test_a_drafter_keeps_up_with_a_predictions_long_drafts(start, regions, method, tmp_path):
    config = drafting(method, tmp_path)
    config = {key: config[key] for key in ("method", "model", "layer_ids") if key in config}
    answer = baseline(tiny("qwen3"), PROMPT, 100)[0]
    engine, steps = start(tiny("qwen3"), speculative_config=config, max_num_seqs=2)
    engine.add_request("a", ids(), greedy(100, prediction=answer[:70]))
    result = drain(engine)["a"]
    assert result.outputs[0].token_ids == answer and not result.speculation.proposer_faults
    assert longest(steps) > 24


def test_a_long_draft_runs_on_a_gpu(start, gpu):
    model = tiny("qwen3", num_key_value_heads=1, num_hidden_layers=1)
    answer = baseline(model, PROMPT, 45)[0]
    engine, steps = start(model, device="cuda", dtype="float32", max_num_seqs=1, kv_cache_tokens=128)
    engine.add_request("a", ids(), greedy(45, prediction=answer))
    assert drain(engine)["a"].outputs[0].token_ids == answer and longest(steps) > 32


def test_long_drafts_add_little_to_a_slots_recurrent_state():
    def ring_rows(**config):
        return Engine(
            hybrid("lfm2", **LONG), speculative_config=config, max_num_seqs=1
        )._core.runner.kv.states.ring.shape[1]

    assert ring_rows() <= 1.25 * ring_rows(num_speculative_tokens=24)
