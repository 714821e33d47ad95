"""Work that a step queues for the next one changes no result, and steady steps use it."""

import dataclasses
import random

import pytest
import torch
import transformers
from tiny_drafters import METHODS, Wandering, drafting

from forerun import Engine, SamplingParams
from forerun.core.engine.assembly import _Builder
from support import PLAIN, Branching, build, byte_tokenizer, drain, greedy, ids, plugin, read_trace, tiny


def traffic(engine, seed, name):
    """Requests that arrive, share prefixes, stop and are aborted. Returns the results of those not aborted."""
    draw, results, aborted = random.Random(seed), {}, set()
    prefix = draw.choices(range(64), k=18)
    for number in range(8):
        params = SamplingParams(
            seed=number,
            temperature=draw.choice([0, 1, 3]),
            max_tokens=draw.randint(1, 30),
            stop_token_ids=draw.sample(range(64), 2),
            logprobs=draw.choice([None, 1]),
            presence_penalty=draw.choice([0, 0, 0, 1]),
            n=draw.choice([1, 1, 1, 2]),
            speculation=draw.random() < 0.9,
        )
        prompt = prefix * (draw.random() < 0.5) + draw.choices(range(64), k=draw.randint(1, 6))
        engine.add_request(f"{name}{number}", ids(prompt), params)
        for _ in range(draw.choice([0, 1, 3, 8])):
            results |= {one.request_id: one for one in engine.step() if one.finished}
        if draw.random() < 0.2:
            aborted.add(victim := f"{name}{draw.randint(0, number)}")
            engine.abort(victim)
    return {key: result for key, result in (results | drain(engine)).items() if key not in aborted}


def outcomes(config, trace, seeds, **settings):
    plugins = [plugin(branching=Branching, wandering=Wandering)]
    settings |= {"speculative_config": config, "plugins": plugins, "max_num_seqs": 4, "trace": trace}
    with Engine(tiny("qwen3"), **settings) as engine:
        results = {key: one for seed in seeds for key, one in traffic(engine, seed, f"{seed}-").items()}
        stats = engine.stats
    assert stats.speculation.proposer_faults == stats.kv_tokens_used == 0 < stats.prefix_cache_hits
    drafts = sorted(str(line) for line in read_trace(trace) if line["request"] in results)
    return results, drafts, stats


@pytest.mark.parametrize("method", METHODS)
def test_random_traffic_gets_the_same_tokens_logprobs_drafts_and_counts(method, regions, tmp_path):
    config = drafting(method, tmp_path)
    expected, drafts, _ = outcomes(config, tmp_path / "eager", range(3), enforce_eager=True)
    eager = regions.copy()
    regions.clear()
    results, same_drafts, _ = outcomes(config, tmp_path / "ahead", range(3))
    assert same_drafts == drafts
    for key, result in results.items():
        assert (result.outputs, result.speculation) == (expected[key].outputs, expected[key].speculation)
    assert (
        regions["_draft"] <= eager["_draft"] / 2
        and regions["_draft"] + regions["_draft_ahead"] <= eager["_draft"] * 1.25
    )
    assert regions["_pass"] <= eager["_pass"] * 1.1


@pytest.mark.parametrize("method", ["plain", "model", "model, trees"])
def test_when_pages_run_out_the_answers_stay_the_same(method, regions, tmp_path):
    config = drafting(method, tmp_path)
    expected, _, _ = outcomes(PLAIN, tmp_path / "eager", range(3), enforce_eager=True)
    results, _, stats = outcomes(config, tmp_path / "ahead", range(3), kv_cache_tokens=80)
    assert stats.preemptions > 0
    for key, result in results.items():
        assert [(one.token_ids, one.logprobs) for one in result.outputs] == [
            (one.token_ids, one.logprobs) for one in expected[key].outputs
        ]


SEEDS = range(3)
TEXT = {"vocab_size": 257, "eos_token_id": 256}
RULES = [
    *[{}] * 5,
    {"structured_outputs": {"regex": "[a-c]{3,12}-[0-9]+"}},
    {"structured_outputs": {"choice": ["yes", "not at all"]}},
    {"stop": list("aeiou"), "min_tokens": 3},
    {"bad_words": ["a", "bc"], "logit_bias": {7: 2}},
    {"top_k": 5, "top_p": 0.8, "prompt_logprobs": 1},
]


def text_traffic(config, seed, **settings):
    """Requests with rules, in steps and a cache so small that prompts take turns and completions are preempted."""
    draw, results, model = random.Random(seed), {}, tiny("qwen3", **TEXT)
    settings |= {"max_num_seqs": draw.choice([2, 3, 5]), "max_num_batched_tokens": draw.choice([7, 16, 64])}
    settings |= {"kv_cache_tokens": draw.choice([64, 96, 512]), "plugins": [plugin(branching=Branching)]}
    with Engine(model, tokenizer=byte_tokenizer(), speculative_config=config, **settings) as engine:
        for number in range(10):
            rules = draw.choice(RULES)
            params = {"temperature": draw.choice([0, 0.7, 1]), "logprobs": draw.choice([None, 0, 2]), **rules}
            prompt = ids(tokens := [3] * draw.choice([0, 17]) + draw.choices(range(256), k=draw.randint(1, 9)))
            if draw.random() < 0.2 and not rules:
                prompt = {"prompt_embeds": model.get_input_embeddings().weight[tokens]}
            engine.add_request(
                str(number), prompt, SamplingParams(seed=number, max_tokens=draw.randint(3, 30), **params)
            )
            for _ in range(draw.choice([0, 1, 3, 8])):
                results |= {one.request_id: one for one in engine.step() if one.finished}
            if draw.random() < 0.25:
                results[victim := str(draw.randint(0, number))] = None
                engine.abort(victim)
        results |= drain(engine)
        stats = engine.stats
    assert stats.speculation.proposer_faults == stats.kv_tokens_used == 0
    answers = {
        key: (one.error, one.prompt_logprobs, dataclasses.replace(one.outputs[0], drafted_by=[]))
        for key, one in results.items()
        if one
    }
    return answers, stats.preemptions


@pytest.mark.parametrize("method", ["plain", "model", "model, trees", "eagle3, trees", "dflash"])
def test_requests_with_grammars_and_stop_strings_get_what_they_would_without_overlap(
    method, regions, tmp_path, monkeypatch
):
    config = drafting(method, tmp_path, **TEXT)
    config = {key: value for key, value in config.items() if "acceptance" not in key}  # so that it is lossless
    answers, preemptions = zip(*(text_traffic(config, seed) for seed in SEEDS), strict=True)
    overlapped = regions.copy()
    regions.clear()
    monkeypatch.setattr(_Builder, "_overlaps", False)
    assert list(answers) == [text_traffic(config, seed)[0] for seed in SEEDS]
    assert sum(preemptions) > 0 and (overlapped["_draft_ahead"] or overlapped["_pass"] > overlapped["_sample"])


def test_a_plain_pass_is_queued_once_for_each_token_and_a_newcomer_waits_one_step(regions):
    engine = Engine(tiny(), speculative_config=PLAIN, max_num_seqs=2)
    engine.add_request("a", ids(), greedy(30))
    for _ in range(3):
        engine.step()
    assert regions["_pass"] == 4
    for name in "bc":
        engine.add_request(name, ids(), greedy(8))
    assert [[one.request_id for one in engine.step()] for _ in range(2)] == [["a"], ["a", "b"]]
    for _ in range(3):  # c has no slot, so there is no reason to hold back
        engine.step()
    assert regions["_pass"] == regions["_sample"] + 1
    assert len(drain(engine)) == 3 and regions["_pass"] == regions["_sample"] == 30


def test_a_model_that_gives_nan_is_blamed_though_the_next_pass_has_overwritten_its_logits(regions):
    model = build()
    with Engine(model, speculative_config=PLAIN) as engine:
        engine.add_request("a", ids([1]), greedy(4))
        _, cursed, *_ = answer = drain(engine)["a"].outputs[0].token_ids
    model.model.embed_tokens.weight.data[cursed] = torch.nan
    with Engine(model, speculative_config=PLAIN) as engine:
        engine.add_request("a", ids([1]), greedy(9))
        result = drain(engine)["a"]
    assert result.outputs[0].token_ids == answer[:2] and "the model's logits" in result.error


def test_a_proposer_that_observes_on_the_host_drafts_only_afterwards(regions):
    class Observing(Branching):
        def observe(self, observation):
            pass

    config = {"method": "observing", "model": tiny(), "num_speculative_tokens": 2}
    engine = Engine(tiny(), speculative_config=config, plugins=[plugin(observing=Observing)])
    engine.add_request("a", ids(), greedy(12))
    assert drain(engine) and regions["_draft"] > 0 == regions["_draft_ahead"]


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_on_a_gpu_a_head_drafts_from_the_verdict_what_it_would_from_the_host(gpu, method, regions, tmp_path, caplog):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 64}
    head = {
        "eagle3": transformers.LlamaConfig(**sizes),
        "dflash": transformers.Qwen3Config(**sizes, block_size=3, dflash_config={"mask_token_id": 1}),
    }[method]
    config = {"method": method, "model": head, "layer_ids": [0, 1], "num_speculative_tokens": 2}
    config |= {"acceptance": "synthetic", "synthetic_acceptance_rates": [0.7, 0.4]}

    def drafts(trace, **settings):
        settings |= {"load_format": "dummy", "dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 16}
        settings |= {"speculative_config": config, "kv_cache_tokens": 64, "trace": trace}
        with Engine(transformers.Qwen3Config(**sizes), device="cuda", **settings) as engine:
            for name, length in (("a", 14), ("b", 10)):
                engine.add_request(name, ids([3, length, 5]), greedy(length, seed=length))
            drain(engine)
        return read_trace(trace)

    expected = drafts(tmp_path / "eager", enforce_eager=True, kernels="reference")
    regions.clear()
    assert drafts(tmp_path / "ahead") == expected
    assert regions["_draft"] == 1 and regions["_draft_ahead"] > 3 and "captured" not in caplog.text
