"""Budgets, pages, aborts and the engine's life."""

import weakref

import psutil
import pytest

from forerun import LLM, Engine, ForerunError, RequestError, SamplingParams
from support import PROMPT, baseline, drain, greedy, ids, oracle, read_trace, run, tiny


def answer(count=30):
    return baseline(tiny(), PROMPT, count)[0]


@pytest.mark.parametrize("rows", [1, 2, 3, 9, 100])
def test_a_draft_is_as_long_as_asked_unless_the_token_budget_is_smaller(tmp_path, rows):
    result = run(tiny(), greedy(30), max_num_batched_tokens=rows, trace=tmp_path / "t", **oracle(answer(), 8, right=0))
    assert result.outputs[0].token_ids == answer()
    assert [len(line["draft"]) for line in read_trace(tmp_path / "t")] == [
        min(8, rows - 1, left) for left in range(28, -1, -1)
    ]


def test_a_request_that_fills_the_cache_exactly_runs_with_drafts():
    result = run(tiny(), greedy(23), kv_cache_tokens=32, **oracle(answer(), 8, trees=True))
    assert result.outputs[0].token_ids == answer(23) and result.speculation.accepted > 0


@pytest.mark.parametrize("steps", range(14))
def test_an_abort_at_any_step_spares_the_rest_and_frees_every_page(steps):
    engine = Engine(tiny(), max_num_batched_tokens=12, kv_cache_tokens=64, **oracle(answer(), right=1, trees=True))
    for name in "abc":
        engine.add_request(name, ids(), greedy(30, n=2))
    for _ in range(steps):
        engine.step()
    aborted = engine.abort("ab"[steps % 2])
    assert aborted.finished and engine.abort(aborted.request_id) is None
    for output in aborted.outputs:
        assert output.finish_reason == "abort" and output.token_ids == answer()[: len(output.token_ids)]
    engine.add_request(aborted.request_id, ids(), greedy(30, n=2))
    assert [output.token_ids for result in drain(engine).values() for output in result.outputs] == [answer()] * 6
    stats = engine.stats
    assert stats.kv_tokens_used == stats.running == stats.waiting == 0 and engine.step() == []


@pytest.mark.parametrize("acceptance", ["greedy", "rejection", "synthetic"])
def test_empty_short_and_full_drafts_share_a_pass_with_a_prompt_in_mid_prefill(acceptance):
    options = {"synthetic_acceptance_length": 5} if acceptance == "synthetic" else {}
    engine = Engine(tiny(), max_num_batched_tokens=30, **oracle(answer(), acceptance=acceptance, **options))
    requests = {"empty": greedy(6, speculation=False), "short": greedy(3), "full": greedy(6)}
    for name, params in requests.items():
        engine.add_request(name, ids(), params)
    engine.add_request("long", ids(PROMPT * 10), greedy(1))
    engine.step()
    second = {result.request_id: result.outputs[0].token_ids for result in engine.step()}
    assert second == {"empty": answer(2), "short": answer(3), "full": answer(6)}
    assert drain(engine)["long"].outputs[0].token_ids == baseline(tiny(), PROMPT * 10, 1)[0]


def test_a_late_request_joins_the_running_batch_and_earlier_results_do_not_change():
    engine = Engine(tiny(), speculative_config={"method": "none"})
    engine.add_request("early", ids(), greedy(logprobs=0))
    [first] = engine.step()
    engine.add_request("late", ids(), greedy())
    assert [result.request_id for result in engine.step()] == ["early", "late"]
    assert len(first.outputs[0].token_ids) == len(first.outputs[0].logprobs) == 1 and not first.finished
    with pytest.raises(RequestError, match="no unfinished request has"):
        engine.add_request("late", ids())


def test_an_interrupt_leaves_the_engine_usable():
    def interrupt(output, logits):
        raise KeyboardInterrupt

    llm = LLM(tiny())
    with pytest.raises(KeyboardInterrupt):
        llm.generate([ids()] * 3, SamplingParams(logits_processors=[interrupt]))
    assert llm.engine.stats.kv_tokens_used == 0 and llm.generate(ids(), greedy(30))[0].outputs[0].token_ids == answer()


def test_kv_memory_is_taken_as_it_is_used_and_close_returns_it():
    run(tiny(), greedy())
    process = psutil.Process()
    before = process.memory_info()
    engine = Engine(tiny(), kv_cache_tokens=2_000_000, speculative_config={"model": tiny()})
    engine.add_request("r", ids(), greedy())
    engine.step()
    size = engine.stats.kv_tokens_total * engine.stats.kv_bytes_per_token
    during = process.memory_info()
    assert during.rss - before.rss < size / 10
    engine.close()
    assert during.vms - process.memory_info().vms > size
    with pytest.raises(ForerunError, match="closed"):
        engine.step()


def test_a_dropped_engine_is_freed_without_a_garbage_collection():
    llm = LLM(tiny())
    llm.generate(ids(), greedy())
    cache = weakref.ref(llm.engine._core.runner.kv)
    del llm
    assert cache() is None
