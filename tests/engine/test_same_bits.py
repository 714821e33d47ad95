"""Nothing about how a request is run changes one bit of its tokens or logprobs."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from forerun import LLM, Engine, SamplingParams
from support import PLAIN, PROMPT, SMOL, WHOLE, build, drain, greedy, ids, oracle, run, tiny

MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


def random_params(rng, embedded):
    optional = {
        "top_k": rng.randint(1, 20),
        "top_p": rng.uniform(0.3, 1),
        "min_p": rng.uniform(0, 0.3),
        "repetition_penalty": rng.uniform(0.7, 1.5),
        "frequency_penalty": rng.uniform(-0.5, 1),
        "presence_penalty": rng.uniform(-0.5, 1),
        "logit_bias": {rng.randrange(64): rng.uniform(-5, 3)},
        "stop_token_ids": [rng.randrange(64)],
        "min_tokens": 3,
        "n": 2,
        "speculation": False,
        "prompt_logprobs": None if embedded else rng.randint(0, 3),
    }
    return SamplingParams(
        temperature=rng.choice([0, 1e-8, 0.6, 1.0, 1.7]),
        seed=rng.randrange(1000),
        max_tokens=rng.randint(3, 30),
        logprobs=rng.randint(0, 4),
        **{name: value for name, value in optional.items() if rng.random() < 0.25},
    )


def random_drafting(rng, kind, model, answers):
    k = rng.randint(1, 8)
    if kind in ("chains", "trees"):
        return oracle(answers, k, right=None, trees=kind == "trees")
    sampled = {"draft_sample_method": "probabilistic"}
    options = {
        "none": PLAIN,
        "ngram": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3},
        "default": {},
        "team": {"method": ["suffix", "recycle", {"model": model}, {"model": tiny(seed=1), **sampled}]},
        "greedy model": {"method": "draft_model", "model": model},
        "sampled model": {"model": tiny(seed=1, hidden_size=24), **sampled},
    }[kind]
    fixed = kind != "none" and rng.random() < 0.7
    return {"speculative_config": options | {"num_speculative_tokens": k} if fixed else options}


@pytest.mark.parametrize(
    "kind", ["none", "ngram", "chains", "trees", "default", "team", "greedy model", "sampled model"]
)
def test_any_proposer_batch_chunk_or_preemption_gives_the_bits_of_a_plain_solo_run(kind):
    preemptions = accepted = 0
    for seed in range(12):
        rng = random.Random(f"{kind}{seed}")
        family, overrides = rng.choice(
            [("llama", {}), ("mistral", {"sliding_window": 5}), ("qwen2", {}), ("qwen3", {})]
        )
        model = build(
            family, seed, head_dim=rng.choice([6, 32]), num_key_value_heads=rng.choice([1, 2, 4]), **overrides
        )
        model, mode = model.to(rng.choice([torch.float32, torch.bfloat16, torch.float16])), rng.choice(MODES)
        requests = {}
        for name in "abcdef":
            tokens, embedded = [rng.randrange(64) for _ in range(rng.randint(1, 34))], rng.random() < 0.3
            prompt = {"prompt_embeds": model.model.embed_tokens.weight[tokens]} if embedded else ids(tokens)
            requests[name] = prompt, random_params(rng, embedded)
        with LLM(model, speculative_config=PLAIN, logprobs_mode=mode, max_num_seqs=1) as solo:
            expected = {name: solo.generate(*request)[0] for name, request in requests.items()}
        answers = {(name, one.index): one.token_ids for name, result in expected.items() for one in result.outputs}

        limits = {
            "max_num_batched_tokens": rng.choice([1, 3, 7, 16, 200, 200]),
            "max_num_seqs": rng.choice([2, 4, 16]),
            "kv_cache_tokens": rng.choice([64, 96, 2000]),
        }
        engine = Engine(model, logprobs_mode=mode, **limits, **random_drafting(rng, kind, model, answers))
        results = {}
        for name, request in rng.sample(sorted(requests.items()), len(requests)):
            engine.add_request(name, *request)
            for _ in range(rng.choice([0, 0, 3])):
                results |= {result.request_id: result for result in engine.step()}
        results |= drain(engine)
        for name, result in expected.items():
            assert results[name].outputs == result.outputs, (seed, name)
            assert results[name].prompt_logprobs == result.prompt_logprobs, (seed, name)
        stats = engine.stats
        assert stats.kv_tokens_used == stats.speculation.proposer_faults == 0
        preemptions, accepted = preemptions + stats.preemptions, accepted + stats.speculation.accepted
    assert preemptions > 0 and (accepted > 0) == (kind != "none")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_embeddings_give_the_bits_of_their_ids_beside_token_prompts_and_a_prompt_in_mid_prefill(method, dtype):
    model, params = build().bfloat16(), SamplingParams(seed=4, temperature=0.3, max_tokens=25, logprobs=3)
    options = {"prompt_lookup_min": 1} if method == "ngram" else {"model": tiny(seed=1, hidden_size=24)}
    engine = Engine(model, max_num_batched_tokens=24, speculative_config={"method": method, **options, **WHOLE})
    engine.add_request("ids", ids(), params)
    engine.add_request("rows", {"prompt_embeds": model.model.embed_tokens.weight[PROMPT].to(dtype)}, params)
    engine.add_request("long", ids(PROMPT * 10), params)
    assert [result.request_id for result in engine.step()] == ["ids", "rows"] and engine.stats.running == 3
    results = drain(engine)
    assert results["rows"].outputs == results["ids"].outputs == run(model, params).outputs
    assert results["long"].outputs == run(model, params, ids(PROMPT * 10)).outputs
    assert results["rows"].speculation.drafted > 0 == results["rows"].speculation.proposer_faults


def test_a_published_model_keeps_its_bits_under_trees_batches_and_chunks():
    texts = ["Once upon a time", "def fibonacci(n):\n", "The capital of France is Paris. " * 6]
    params = [greedy(24, logprobs=5), *(SamplingParams(seed=1, top_p=p, max_tokens=24, logprobs=5) for p in (1, 0.8))]
    with LLM(SMOL, speculative_config=PLAIN, max_num_seqs=1) as llm:
        expected = llm.generate(texts, params)
    answers = {(result.request_id, 0): result.outputs[0].token_ids for result in expected}
    with LLM(SMOL, max_num_batched_tokens=17, kv_cache_tokens=96, **oracle(answers, 7, trees=True)) as llm:
        assert [result.outputs for result in llm.generate(texts, params)] == [result.outputs for result in expected]
        assert llm.engine.stats.speculation.accepted > 20


def test_engines_in_different_threads_share_nothing():
    models = [tiny(), tiny("qwen3"), tiny("gemma2"), tiny("gemma2")]

    def generate(model):
        return run(model, greedy(60, logprobs=1), speculative_config={"method": "suffix", **WHOLE}).outputs

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, models)) == list(map(generate, models))
