"""An engine on a GPU captures the usual steps before any request, and no request can tell."""

import dataclasses
import logging
from unittest import mock

import pytest
import torch
from tiny_drafters import METHODS, Wandering, drafting

import forerun
from forerun import LLM, Engine, SamplingParams
from forerun.core.device.graphs import captures, cold_runs
from support import PLAIN, PROMPT, Branching, baseline, drain, greedy, ids, plugin, read_trace, tiny

HOST_METHODS = {"default": {}, "default, whole": {"num_speculative_tokens": 5}, "ngram": {"method": "ngram"}}


def usual_traffic(engine):
    """Batches that grow and shrink, greedy and sampled."""
    results = {}
    for number in range(9):
        params = SamplingParams(seed=number, temperature=[0, 0, 0.7, 1][number % 4], max_tokens=5 + 3 * number)
        engine.add_request(str(number), ids(PROMPT[: 2 + number] * 2), params)
        for _ in range(number % 4):
            results |= {one.request_id: one for one in engine.step() if one.finished}
    return {key: one.outputs for key, one in (results | drain(engine)).items()}


@pytest.mark.parametrize("method", [*METHODS, *HOST_METHODS, "model, budget"])
def test_usual_traffic_meets_no_new_bucket_and_cannot_tell_that_stand_ins_ran(method, regions, tmp_path, caplog):
    config = HOST_METHODS[method] if method in HOST_METHODS else drafting(method, tmp_path)
    timed = method in ("default", "ngram", "model, budget")  # so the drafts differ between runs
    config = config | {"num_speculative_tokens": None} if timed else config

    def run(warm_up):
        settings = {"speculative_config": config, "plugins": [plugin(branching=Branching, wandering=Wandering)]}
        settings |= {"max_num_seqs": 6, "max_num_batched_tokens": 48, "trace": (trace := tmp_path / str(warm_up))}
        with Engine(tiny("qwen3"), warm_up=warm_up, **settings) as engine:
            fresh, before = engine.stats, cold_runs()
            results = usual_traffic(engine)
            used = dataclasses.replace(engine.stats, phase_seconds={})
        return cold_runs() - before, fresh, results, None if timed else (used, read_trace(trace))

    (cold, *expected), (warm, *found) = run(False), run(True)
    assert warm == 0 < cold and found == expected


def test_a_plugin_is_shown_only_padding_and_only_if_it_is_capturable(regions):
    seen = []

    class Drafter(Branching):
        def draft(self, frontier, state):
            seen.append((set(frontier.slots.tolist()), int(frontier.limits.max())))
            return super().draft(frontier, state)

    class Judge(Wandering):
        def accept(self, verification):
            seen.append(int(verification.draft.lengths.max()))
            return super().accept(verification)

    config = {"method": "drafter", "model": tiny(), "acceptance": "judge", "num_speculative_tokens": 3}
    settings = {"speculative_config": config, "plugins": [plugin(drafter=Drafter, judge=Judge)], "max_num_seqs": 2}
    Engine(tiny(), warm_up=True, **settings)
    assert set(map(str, seen)) == {"({2}, 0)", "0"}
    seen.clear()
    Drafter.capturable = Judge.capturable = False
    Engine(tiny(), warm_up=True, **settings)
    assert not seen


def test_plugins_that_fail_on_padding_alone_still_serve_requests(regions):
    class Drafter(Branching):
        def draft(self, frontier, state):
            assert frontier.limits.any()
            return super().draft(frontier, state)

    class Judge(forerun.Acceptor):
        trees = capturable = True

        def accept(self, verification):
            assert verification.draft.lengths.any()
            return verification.follow_picks()

    config = {"method": "drafter", "model": tiny(), "acceptance": "judge", "num_speculative_tokens": 3}
    plugins = [plugin(drafter=Drafter, judge=Judge)]
    with LLM(tiny(), warm_up=True, speculative_config=config, plugins=plugins, max_num_seqs=2) as llm:
        result, stats = llm.generate([ids()], greedy(9))[0], llm.engine.stats
    assert result.outputs[0].token_ids == baseline(tiny(), PROMPT, 9)[0]
    assert stats.acceptor_faults == stats.speculation.proposer_faults == 0 < stats.speculation.accepted


@pytest.mark.parametrize(
    "limits",
    [
        {"max_model_len": 2},
        {"max_model_len": 5, "max_num_seqs": 1},
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 3, "max_logprobs": 0},
        {"kv_cache_tokens": 4, "max_num_seqs": 70},
    ],
)
@pytest.mark.parametrize("method", ["default", "model"])
def test_stand_ins_fit_the_smallest_limits(limits, method, regions, tmp_path, caplog):
    caplog.set_level(logging.INFO, "forerun")
    config = {} if method == "default" else drafting(method, tmp_path)
    with LLM(tiny("qwen3"), warm_up=True, speculative_config=config, **{"max_num_seqs": 4} | limits) as llm:
        assert llm.generate([ids([5])], greedy(1))[0].outputs[0].token_ids == baseline(tiny("qwen3"), [5], 1)[0]
    assert "CUDA graphs in" in caplog.text and "could not" not in caplog.text


def small():
    return tiny("qwen3", num_key_value_heads=1, num_hidden_layers=1)


@pytest.mark.parametrize("method", ["model", "suffix"])
def test_on_a_gpu_requests_only_replay_what_start_up_has_captured(gpu, method, caplog):
    caplog.set_level(logging.INFO, "forerun")
    config = {"model": small()} if method == "model" else {"method": method}
    settings = {"speculative_config": config | {"num_speculative_tokens": 2}, "kv_cache_tokens": 128}
    settings |= {"max_num_seqs": 1 if gpu else 4, "max_num_batched_tokens": 4 if gpu else 64}
    prompts, params = [ids([5, 9, 5, 3, 5])] * 2, [greedy(6), SamplingParams(seed=1, temperature=0.7, max_tokens=4)]
    expected = LLM(small(), speculative_config=PLAIN).generate(prompts, params)
    before = captures()
    with LLM(small(), device="cuda", warm_up=True, **settings) as llm:
        assert f"Captured {captures() - before} CUDA graphs" in caplog.text and captures() > before
        before = cold_runs()
        results = llm.generate(prompts, params)
    assert cold_runs() == before and [one.outputs for one in results] == [one.outputs for one in expected]
    assert results[0].speculation.drafted and all(record.levelno == logging.INFO for record in caplog.records)


@pytest.mark.parametrize("sudden", [False, True])
def test_an_engine_whose_graphs_use_up_the_memory_still_starts(gpu, sudden, caplog):
    """The device is full after one graph. If that is `sudden`, nothing tells of it until an allocation fails."""
    before, reading, empty = captures(), torch.cuda.mem_get_info(), torch.empty

    def memory(*_):
        return (0, reading[1]) if captures() > before else reading

    def allocate(*arguments, **options):
        if captures() > before:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return empty(*arguments, **options)

    settings = {"speculative_config": PLAIN, "max_num_seqs": 2, "max_num_batched_tokens": 4, "kv_cache_tokens": 64}
    with mock.patch("torch.empty", allocate) if sudden else mock.patch("torch.cuda.mem_get_info", memory):
        llm = LLM(small(), device="cuda", warm_up=True, **settings)
    assert captures() == before + 1 and caplog.text.count("memory is short") == 1
    with llm:
        assert llm.generate([ids([5, 9])], greedy(4))[0].outputs[0].token_ids == baseline(small(), [5, 9], 4)[0]
