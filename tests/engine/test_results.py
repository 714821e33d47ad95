"""What each result holds, what it costs, and what the engine counts."""

import asyncio
import copy
import dataclasses
import pickle
import threading
import time
import tracemalloc

import pytest
import torch

from forerun import LLM, AsyncEngine, ContextLengthError, Engine, RequestError, RequestOutputKind, SamplingParams
from support import PLAIN, PROMPT, baseline, build, byte_tokenizer, drain, greedy, ids, oracle, run, tiny

TEXT = {"tokenizer": byte_tokenizer(), "speculative_config": PLAIN}


def talker():
    return tiny(vocab_size=257)


def sampled(kind, **params):
    return SamplingParams(seed=3, n=3, max_tokens=24, logprobs=1, prompt_logprobs=1, output_kind=kind, **params)


def steps(engine):
    results = []
    while engine.has_unfinished_requests():
        results += engine.step()
    return results


def assert_joins_to(deltas, whole):
    assert [one.prompt_logprobs for one in deltas if one.prompt_logprobs] == [whole.prompt_logprobs]
    for index, output in enumerate(whole.outputs):
        parts = [one.outputs[index] for one in deltas]
        assert "".join(part.text for part in parts) == output.text
        for name in ("token_ids", "logprobs", "drafted_by"):
            assert [item for part in parts for item in getattr(part, name)] == getattr(output, name)
        assert parts[-1].finish_reason == output.finish_reason


def test_deltas_add_up_to_the_only_result_of_final_only():
    engine = Engine(talker(), max_num_batched_tokens=8, max_num_seqs=2, **TEXT)
    engine.add_request("a", "Twenty or more bytes of prompt", sampled(RequestOutputKind.FINAL_ONLY))
    [whole] = steps(engine)
    engine.add_request("a", "Twenty or more bytes of prompt", sampled(RequestOutputKind.DELTA))
    deltas = steps(engine)
    assert len(deltas) > 24 and len(deltas[0].prompt_logprobs) == 30
    assert_joins_to(deltas, whole)


def test_a_slow_reader_misses_no_delta():
    async def read():
        async with AsyncEngine(talker(), **TEXT) as engine:
            [whole] = [one async for one in engine.generate("hello", sampled(RequestOutputKind.FINAL_ONLY))]
            deltas = []
            async for one in engine.generate("hello", sampled(RequestOutputKind.DELTA)):
                deltas.append(one)
                while (await engine.stats()).running:
                    await asyncio.sleep(0.01)
            return deltas, whole

    deltas, whole = asyncio.run(read())
    assert len(deltas) <= 3
    assert_joins_to(deltas, whole)


@pytest.mark.parametrize("view", [vars, dataclasses.asdict, repr, copy.copy, pickle.dumps])
def test_an_early_result_looks_the_same_whenever_it_is_first_read(view):
    def third_output(steps_before_reading):
        engine = Engine(talker(), **TEXT)
        engine.add_request("a", "hello", greedy(logprobs=0))
        results = [engine.step()[0] for _ in range(3 + steps_before_reading)]
        return view(results[2].outputs[0])

    early, late = third_output(0), third_output(9)
    assert early == late and "Deferred" not in str(late)


def test_a_step_allocates_no_more_for_a_long_prompt_than_for_a_short_one():
    def kept_by_ten_steps(length):
        engine = Engine(tiny(max_position_embeddings=2048), speculative_config=PLAIN)
        engine.add_request("a", ids([7] * length), greedy(n=2))
        while len(engine.step()) < 1 or engine.stats.waiting:
            pass
        engine.step()
        tracemalloc.start()
        results = [engine.step() for _ in range(10)]
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert results[-1][0].prompt_token_ids == [7] * length
        return size

    assert kept_by_ten_steps(2000) < 1.5 * kept_by_ten_steps(200)


def test_counts_and_times_move_at_each_step():
    answer = baseline(tiny(), PROMPT * 4, 20)[0]
    engine, start = Engine(tiny(), max_num_batched_tokens=20, **oracle(answer)), time.monotonic()
    engine.add_request("a", ids(PROMPT * 4), greedy())
    counts, results = [], []
    for _ in range(3):
        results += engine.step()
        counts.append((engine.stats.prompt_tokens, engine.stats.generation_tokens))
    assert counts == [(20, 0), (36, 1), (36, 6)]
    first, second = (result.metrics for result in results)
    assert start <= first.queued_ts <= first.scheduled_ts <= first.first_token_ts == first.last_token_ts
    assert second.first_token_ts == first.first_token_ts < second.last_token_ts
    assert (second.num_prompt_tokens, second.num_generation_tokens) == (36, 6)
    engine.add_request("b", ids(PROMPT * 4), greedy(2, n=2))
    drain(engine)
    stats = engine.stats
    assert (stats.prompt_tokens, stats.generation_tokens) == (72, 24)
    assert (stats.prefix_cache_queries, stats.prefix_cache_hits) == (72, 32)


@pytest.mark.parametrize("params", [{}, {"temperature": 0}, {"top_k": 2, "logit_bias": {3: 1}}])
def test_nan_from_the_model_is_not_the_requests_fault(params):
    model = build()
    model.lm_head.weight.data[5] = torch.nan
    result = run(model, SamplingParams(**params))
    assert "the model's logits hold NaN" in result.error and not result.error_is_own
    assert run(tiny(), SamplingParams(logit_bias=dict.fromkeys(range(64), -torch.inf))).error_is_own


def test_an_engines_seed_fixes_its_unseeded_requests_and_keeps_them_apart():
    def replies(**settings):
        llm = LLM(tiny(), speculative_config=PLAIN, **settings)
        params = [SamplingParams(), SamplingParams(), SamplingParams(seed=5)]
        return [result.outputs[0].token_ids for result in llm.generate([ids()] * 3, params)]

    first, other = replies(seed=0), replies(seed=1)
    assert first == replies(seed=0) and first[0] != first[1]
    assert first[0] != other[0] and first[2] == other[2]


def test_a_prompt_is_cut_to_its_last_tokens_only_if_it_asks():
    llm, long = LLM(talker(), max_model_len=32, **TEXT), "abcdefghij" * 60
    with pytest.raises(ContextLengthError, match=r"prompt 1: .*context"):
        llm.generate(["a", long], greedy(4))
    tokens = llm.get_tokenizer().encode(long)
    embeds = talker().model.embed_tokens.weight[tokens]
    for truncate, kept in ((5, 5), (-1, 28)):
        expected = baseline(talker(), tokens[-kept:], 4)[0]
        for prompt in ({"prompt": long}, ids(tokens), {"prompt_embeds": embeds}):
            [result] = llm.generate(prompt | {"truncate_prompt_tokens": truncate}, greedy(4))
            assert (result.outputs[0].token_ids, result.metrics.num_prompt_tokens) == (expected, kept)
    for wrong in (0, -2, True, "3"):
        with pytest.raises(RequestError, match="truncate_prompt_tokens must be a positive number"):
            llm.generate({"prompt": "a", "truncate_prompt_tokens": wrong})


def test_chat_takes_vllms_template_keywords():
    llm, chat = LLM(talker(), **TEXT), [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for options, prompt in (
        ({}, "[user]a[assistant]b[reply]"),
        ({"continue_final_message": True}, "[user]a[assistant]b"),
        ({"chat_template": "{{ messages | length }} {{ add_generation_prompt }}"}, "2 True"),
        ({"chat_template": "{{ add_generation_prompt }}", "add_generation_prompt": False}, "False"),
    ):
        assert llm.chat(chat, greedy(1), **options)[0].prompt == prompt


class SlowIds:
    """Token ids that arrive only when the test lets them, as a long prompt's do."""

    def __init__(self):
        self.started, self.released = threading.Event(), threading.Event()

    def __iter__(self):
        self.started.set()
        assert self.released.wait(20), "the others were held up"
        return iter(PROMPT)


def test_others_go_on_while_a_prompt_is_prepared_and_an_abort_still_reaches_it():
    async def last(results):
        return [one async for one in results][-1].outputs[0]

    async def race():
        async with AsyncEngine(tiny(), speculative_config=PLAIN) as engine:
            slow = SlowIds()
            held = asyncio.create_task(last(engine.generate({"prompt_token_ids": slow}, greedy(), "slow")))
            await asyncio.to_thread(slow.started.wait)
            other = await last(engine.generate(ids(), greedy(5)))
            await engine.abort("slow")
            slow.released.set()
            return other, await held

    other, held = asyncio.run(race())
    assert other.token_ids == baseline(tiny(), PROMPT, 5)[0] and (held.finish_reason, held.token_ids) == ("abort", [])
