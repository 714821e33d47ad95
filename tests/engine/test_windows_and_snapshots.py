"""Sliding windows free what they pass, and they and recurrent states are resumed from the prefix cache, to the bit."""

import functools
import math
import random
from collections import Counter

import pytest
import torch
from hybrids import hybrid

from forerun import LLM, Engine, SamplingParams
from forerun.core.engine import cache_assembly
from oracles import specforge_eagle3
from support import PLAIN, baseline, drain, greedy, ids, oracle, run, tiny

WINDOW = 21
TEXT = random.Random(0).choices(range(64), k=700)
LONG = {"max_position_embeddings": 1024}
MODELS = {
    "mistral": lambda: tiny("mistral", sliding_window=WINDOW, **LONG),
    "qwen3": lambda: tiny(
        "qwen3", num_hidden_layers=4, use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1, **LONG
    ),
    "qwen3_5": lambda: hybrid("qwen3_5_text", **LONG),
    "lfm2": lambda: hybrid("lfm2", **LONG),
}
WINDOWED = ["mistral", "qwen3"]


@functools.cache
def cold(name):
    return LLM(MODELS[name](), speculative_config=PLAIN, enable_prefix_caching=False, max_num_seqs=1)


def audit(engine):
    """Every page is in exactly one place. What no one may read any more is then filled with NaN."""
    core = engine._core
    cache, kv = core.scheduler.cache, core.runner.kv
    for table, pages in ((cache.blocks, kv.pages), (cache.windows, kv.window_pages)):
        if table is None:
            continue
        owned = [list(table.owned(slot)) for slot in range(core.scheduler.slots)]
        assert table.table[:-1].tolist() == [row + [0] * (table.table.shape[1] - len(row)) for row in owned]
        owners = Counter(page for row in owned for page in row if page)
        assert sorted([*owners, *table._idle, *table._returned]) == list(range(1, table._ever_used + 1))
        assert all(entry.owners == owners[page] for page, entry in table._published.items())
        assert all(table._published[page].key == key for key, page in table._by_key.items())
        assert all(count == 1 or page in table._published for page, count in owners.items())
        pages.data[[0, *table._returned]] = math.nan
    if snapshots := cache.prefix_cache.snapshots:
        replies = [spare for taken in snapshots._running.values() for *_, spare in taken.reply]
        places = [*replies, *snapshots._pool.values(), *snapshots._returned, *snapshots.spares[snapshots._ever_used :]]
        assert sorted(places) == list(snapshots.spares) and len(replies) == snapshots._in_replies <= len(places) // 2
        assert snapshots._running.keys() == {one.slot for one in core.scheduler.running}


@functools.cache
def traffic(name):
    """Requests of which many begin alike, or continue an earlier one, with a cold engine's replies."""
    rng, texts, found = random.Random(1), [TEXT[:100], TEXT[300:370]], {}
    for number in range(18):
        earlier = rng.choice(texts)[: rng.choice([200, 200, 70, rng.randint(0, 100)])]
        prompt, stops = earlier + rng.choices(range(64), k=rng.randint(1, 20)), rng.sample(range(64), rng.randint(0, 1))
        sizes = {"n": rng.choice([1, 1, 3]), "max_tokens": rng.randint(1, 50)}
        params = SamplingParams(seed=number, temperature=2, logprobs=1, stop_token_ids=stops, **sizes)
        outputs = cold(name).generate(ids(prompt), params)[0].outputs
        found[str(number)] = prompt, params, outputs
        texts.append(prompt + outputs[0].token_ids)
    return found


def said(outputs):
    return [(one.token_ids, one.logprobs, one.finish_reason) for one in outputs]


def tight(name):
    """Settings under which pages run out: those of the windows, if there are any."""
    return {"kv_cache_memory_bytes": 330_000} if name == "qwen3" else {"kv_cache_tokens": 320}


WAYS = {
    "mistral": ["model"],
    "qwen3": ["trees", "overlap", "no caching"],
    "qwen3_5": ["trees", "overlap", "model", "no caching"],
}


@pytest.mark.parametrize(("name", "way"), [(name, way) for name, ways in WAYS.items() for way in ways])
def test_hits_chunks_trees_preemption_and_aborts_change_no_bit_and_lose_no_page(name, way, request):
    requests, rng, results = traffic(name), random.Random(way), {}
    answers = {(key, one.index): one.token_ids for key, (*_, outputs) in requests.items() for one in outputs}
    settings = {
        "trees": oracle(answers, 7, right=None, trees=True),
        "overlap": {"speculative_config": PLAIN, "warm_up": True},
        "model": {"speculative_config": {"model": MODELS[name](), "num_speculative_tokens": 2}, "kv_cache_tokens": 320},
        "no caching": oracle(answers, 2) | {"enable_prefix_caching": False},
    }[way]
    if way in ("overlap", "model"):
        request.getfixturevalue("regions")
    settings |= {"max_num_seqs": 8, "max_num_batched_tokens": 37} | ({} if way == "model" else tight(name))
    with Engine(MODELS[name](), **settings) as engine:
        for key, (prompt, params, _) in requests.items():
            engine.add_request(key, ids(prompt), params)
            for _ in range(rng.choice([0, 0, 3, 25])):
                results |= {one.request_id: one for one in engine.step() if one.finished}
                audit(engine)
            if rng.random() < 0.2:
                engine.abort(str(rng.randint(0, int(key))))
        results |= drain(engine)
        audit(engine)
        stats = engine.stats
    finished = {key: one for key, one in results.items() if all(x.finish_reason != "abort" for x in one.outputs)}
    assert len(finished) > 10 and all(said(one.outputs) == said(requests[key][2]) for key, one in finished.items())
    assert stats.kv_tokens_used == stats.window_tokens_used == stats.speculation.proposer_faults == 0
    assert stats.preemptions > 0 and (stats.prefix_cache_hits > 300 or way == "no caching")


def counting_rows(llm, monkeypatch):
    """Returns a list that gets the number of prompt rows in each step."""
    scheduler, rows = llm.engine._core.scheduler, []
    finish = scheduler.finish_step

    def counting(chunks):
        rows.append(sum(chunk.count for chunk in chunks if not chunk.decoding))
        finish(chunks)

    monkeypatch.setattr(scheduler, "finish_step", counting)
    return rows


@pytest.mark.parametrize(("name", "head"), [("mistral", False), ("qwen3", True), ("lfm2", False), ("qwen3_5", True)])
def test_later_turns_other_choices_and_a_shared_system_prompt_are_not_read_again(name, head, tmp_path, monkeypatch):
    config = PLAIN
    if head:
        specforge_eagle3(tmp_path, MODELS[name](), (0, 1, 2), **LONG)
        config = {"model": tmp_path, "layer_ids": [0, 1, 2], "num_speculative_tokens": 3}
    llm = LLM(MODELS[name](), speculative_config=config, max_num_seqs=3, max_num_batched_tokens=50)
    rows = counting_rows(llm, monkeypatch)

    def turn(prompt, max_tokens=5, n=1):
        rows.clear()
        params = SamplingParams(seed=0, max_tokens=max_tokens, logprobs=1, n=n)
        [result] = llm.generate(ids(prompt), params)
        assert said(result.outputs) == said(cold(name).generate(ids(prompt), params)[0].outputs)
        assert sum(rows) == len(prompt) - result.num_cached_tokens + (n - 1) * ((len(prompt) - 1) % 16 + 1)
        assert result.speculation.proposer_faults == 0
        return result

    first = TEXT[:194]
    reply = turn(first, 150).outputs[0].token_ids
    turn([1, *TEXT], n=3)  # it passes more windows than there is room for
    assert turn(first + reply + TEXT[:9]).num_cached_tokens == 336
    assert turn(first + reply[:-12] + TEXT[:19]).num_cached_tokens == 320
    assert turn(first[:-5] + TEXT[:30]).num_cached_tokens == 176  # the template has dropped the reply's reasoning
    turn(first[:100] + TEXT[:70])
    turn([2, *TEXT])
    assert turn(first[:100] + TEXT[5:70]).num_cached_tokens == 96

    rows.clear()
    llm.generate([ids([3, *TEXT[:130], user, *TEXT[:40]]) for user in range(6)], greedy(3))
    assert sum(rows) <= 2 * 128 + 6 * 44


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("name", WINDOWED)
def test_a_long_request_holds_a_window_and_a_draft_and_never_reads_what_it_has_freed(name, kernels):
    tokens, logits, _ = baseline(MODELS[name](), TEXT[:150], 30)
    settings = {"max_num_batched_tokens": 32, "kernels": kernels, "enable_prefix_caching": False, "max_num_seqs": 1}
    with Engine(MODELS[name](), **oracle(tokens, 6, right=None, trees=True), **settings) as engine:
        engine.add_request("r", ids(TEXT[:150]), greedy(30, logprobs=0))
        while not ((results := engine.step()) and results[0].finished):
            audit(engine)
            assert 0 < engine.stats.window_tokens_used <= WINDOW + 6 + 4 * 16
        assert engine.stats.window_tokens_total <= 128
    [output] = results[0].outputs
    found = torch.tensor([row[token].logprob for row, token in zip(output.logprobs, tokens, strict=True)])
    assert output.token_ids == tokens and torch.allclose(found, logits.log_softmax(1).amax(1), atol=2e-3)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_two_ranks_resume_from_their_own_shares(name):
    first, params = TEXT[:90], greedy(30, logprobs=1)
    reply = cold(name).generate(ids(first), params)[0].outputs[0].token_ids
    settings = {"tensor_parallel_size": 2, "max_num_batched_tokens": 32, "max_num_seqs": 1}
    with LLM(MODELS[name](), **oracle(reply, 7, trees=True), **settings) as llm:
        for prompt, cached in ((first, 0), (first + reply + [1], 112)):
            [result], [expected] = (one.generate(ids(prompt), params) for one in (llm, cold(name)))
            assert (said(result.outputs), result.num_cached_tokens) == (said(expected.outputs), cached)


def test_triton_is_not_poisoned_by_freed_pages(gpu):
    model, params = tiny("mistral", sliding_window=5, num_hidden_layers=1, num_key_value_heads=1), greedy(5, logprobs=0)
    [expected] = run(model, params, ids(TEXT[:60])).outputs
    # In 16 bits a block of keys spans four pages, so it takes in a freed one.
    settings = {
        "device": "cuda",
        "dtype": "float16",
        "max_num_seqs": 1,
        "max_num_batched_tokens": 56,
        "max_model_len": 80,
    }
    with Engine(model, **oracle(expected.token_ids, 3, trees=True), **settings) as engine:
        engine.add_request("r", ids(TEXT[:60]), params)
        while not ((results := engine.step()) and results[0].finished):
            engine._core.runner.kv.window_pages.data[0] = math.nan
    [output] = results[0].outputs
    assert output.token_ids == expected.token_ids
    assert output.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=0.05)


def test_the_memory_that_windows_save_buys_context_and_requests():
    def running(model):
        with Engine(model, kv_cache_memory_bytes=800_000, max_num_batched_tokens=64, speculative_config=PLAIN) as one:
            assert 760_000 < one.stats.kv_tokens_total * one.stats.kv_bytes_per_token <= 800_000
            for number in range(8):
                one.add_request(str(number), ids([number, *TEXT[:200]]), greedy(40))
            most = max((one.step(), one.stats.running)[1] for _ in range(30))
            return one.max_model_len, most

    context, most = running(tiny("qwen3", num_hidden_layers=4, **LONG))
    longer, more = running(MODELS["qwen3"]())
    assert longer > 1.3 * context and more > 1.3 * most
    with Engine(MODELS["mistral"](), kv_cache_memory_bytes=200_000, max_num_batched_tokens=64) as engine:
        assert engine.max_model_len == 1024


def test_a_snapshot_is_taken_inside_an_accepted_draft_and_before_a_stop():
    first = TEXT[:40]
    reply = cold("qwen3_5").generate(ids(first), greedy(60))[0].outputs[0].token_ids
    llm = LLM(MODELS["qwen3_5"](), **oracle(reply, 20))
    [result] = llm.generate(ids(first), greedy(45))  # its steps end at 61, 82 and 84
    assert result.speculation.target_passes == 3
    prompt, params = ids(first + reply[:45] + [1]), greedy(5, logprobs=1)
    [result], [expected] = (one.generate(prompt, params) for one in (llm, cold("qwen3_5")))
    assert (said(result.outputs), result.num_cached_tokens) == (said(expected.outputs), 80)


def test_on_a_gpu_max_num_seqs_is_lowered_until_states_and_snapshots_fit(gpu, caplog):
    config = hybrid(
        "qwen3_5_text", linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128
    ).config
    allowed, state = 1 << 30, 2 * 32 * 128 * 128 * 4
    share = allowed / torch.cuda.mem_get_info()[1]
    settings = {"device": "cuda", "load_format": "dummy", "gpu_memory_utilization": share, "speculative_config": PLAIN}
    for asked in ({"max_num_seqs": 8}, {}, {"max_num_seqs": 1000}):
        caplog.clear()
        with Engine(config, **settings, **asked) as engine:
            slots, spare = engine._core.scheduler.slots, engine._core.runner.kv.room.spare
            pages = engine.stats.kv_tokens_total * engine.stats.kv_bytes_per_token
            assert spare > 0 and (slots + spare) * state + pages < allowed - (768 << 20)
            assert engine.max_model_len == 128
        wanted = asked.get("max_num_seqs", 64)
        assert slots == 8 if wanted == 8 else slots > 20 and f"lowered from {wanted} to {slots}," in caplog.text


@pytest.mark.parametrize("name", ["qwen3", "lfm2"])
def test_a_cpu_keeps_a_chats_boundaries_however_large_they_are_but_little_else(name, monkeypatch):
    monkeypatch.setattr(cache_assembly, "_KEPT_BYTES", 1)
    llm = LLM(MODELS[name](), speculative_config=PLAIN, max_num_batched_tokens=32)
    for chat in range(8):
        llm.generate(ids([chat, *TEXT[:193]]), greedy(1 if chat < 7 else 150))
    assert llm.generate(ids([7, *TEXT[:188], 1, 1, 1]), greedy(1))[0].num_cached_tokens == 176
    cache = llm.engine._core.scheduler.cache
    assert cache.windows._ever_used <= 20 if cache.windows else cache.prefix_cache.snapshots._ever_used <= 8
