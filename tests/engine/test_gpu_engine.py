"""The engine on CUDA: on the GPU if there is one, and otherwise on a simulated one under Triton's interpreter."""

import contextlib
import copy
import itertools
import math
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from gemmas import gemma

import forerun
from forerun import LLM, ConfigError, Engine, SamplingParams
from forerun.core.device.graphs import (
    CudaGraphRunner,
    being_captured,
    capture,
    captures,
    cold_runs,
    padded_rows,
    power_of_two,
)
from forerun.core.device.host_use import HostUse
from forerun.kernels.quantised import Quantised
from support import (
    PLAIN,
    PROMPT,
    Branching,
    baseline,
    build,
    drain,
    greedy,
    ids,
    logits_of,
    oracle,
    plugin,
    read_trace,
    run,
    tiny,
)

pytest.importorskip("triton")
from triton_interpreter import ordered_dots

from simulated_gpu import Tape

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "kv_cache_tokens": 128}
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")


def small(family="qwen3", seed=0, **overrides):
    """One KV head and few layers, as the interpreter takes milliseconds for each program."""
    return tiny(family, seed, **{"num_key_value_heads": 1, "num_hidden_layers": 1} | overrides)


def similar():
    model = build("qwen3", num_key_value_heads=1, num_hidden_layers=1)
    model.model.layers[0].mlp.down_proj.weight.data *= 0.3
    return model


def sampled(seed, max_tokens=12, **params):
    return SamplingParams(seed=seed, max_tokens=max_tokens, **params)


def drafting(name):
    model = {"model": similar(), "num_speculative_tokens": 3}
    sampling = model | {"draft_sample_method": "probabilistic"}
    synthetic = {"acceptance": "synthetic", "synthetic_acceptance_rates": [0.8, 0.4], "num_speculative_tokens": 2}
    return {
        "plain": PLAIN,
        "ngram": {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 4},
        "draft model": model,
        "rejection": sampling | {"rejection_sample_method": "standard"},
        "blocks": sampling | {"rejection_sample_method": "block"},
        "synthetic": synthetic | {"method": "filler"},
        "trees": {"method": "branching", "model": similar(), "num_speculative_tokens": 5},
    }[name]


def mixed_run(model, config, tmp_path, **settings):
    """Requests that start and end at different times, one of them beside a prompt in mid-prefill."""
    prompts = [ids(), {"prompt_embeds": model.get_input_embeddings().weight[PROMPT[:4]]}, ids(PROMPT[::-1] * 2)]
    cuts = {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "temperature": 0.8}
    params = [
        greedy(26 if config != PLAIN else 12, seed=0, logprobs=2, prompt_logprobs=1),
        sampled(1, logprobs=0),
        sampled(2, 4, presence_penalty=1, **cuts),
    ]
    settings = SMALL | {"trace": tmp_path / "trace", "plugins": [plugin(branching=Branching)]} | settings
    with LLM(model, speculative_config=config, **settings) as llm:
        results = llm.generate(prompts, params)
        assert llm.engine.stats.speculation.proposer_faults == 0
    rows = [row for one in results for row in (*(one.outputs[0].logprobs or ()), *(one.prompt_logprobs or ())) if row]
    logprobs = [entry.logprob for row in rows for entry in row.values()]
    drafts = sorted(read_trace(tmp_path / "trace"), key=lambda line: line["request"])
    return [one.outputs[0].token_ids for one in results], [list(row) for row in rows], drafts, logprobs


def assert_same_run(model, config, tmp_path, **settings):
    *expected, logprobs = mixed_run(model, config, tmp_path, device="cpu", kernels="reference")
    assert mixed_run(model, config, tmp_path, **settings) == (*expected, pytest.approx(logprobs, abs=2e-3))
    assert any(line["accepted"] for line in expected[2]) == (config != PLAIN)


@pytest.mark.parametrize("method", ["plain", "ngram", "draft model", "rejection", "blocks", "synthetic", "trees"])
def test_replayed_graphs_give_the_references_tokens_logprobs_and_drafts(gpu, method, tmp_path, monkeypatch, caplog):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    assert_same_run(small(), drafting(method), tmp_path, device="cuda")
    assert len(replays) > len(set(replays)) > 0 and not caplog.text


def test_gemma_4_gives_transformers_logprobs_in_replayed_graphs(gpu, caplog):
    model = copy.deepcopy(gemma("4 with everything")).half()
    output = run(model, greedy(4, logprobs=0), device="cuda", **SMALL).outputs[0]
    expected = logits_of(model.float(), PROMPT + output.token_ids)[len(PROMPT) - 1 :].log_softmax(1)
    for token, row, logprobs in zip(output.token_ids, output.logprobs, expected, strict=False):
        assert row[token].logprob == pytest.approx(float(logprobs[token]), abs=0.05)
    assert len(output.token_ids) == 4 and not caplog.text


def test_a_team_under_the_budget_gives_the_references_tokens(gpu, caplog):
    config, params = {"method": [{"model": similar()}, "suffix", "recycle"]}, [greedy(14), sampled(1, 6)]
    with LLM(small(), device="cuda", speculative_config=config, **SMALL) as llm:
        results = llm.generate([ids(), ids([3, 1])], params)
    expected = LLM(small(), speculative_config=PLAIN).generate([ids(), ids([3, 1])], params)
    assert [one.outputs for one in results] == [one.outputs for one in expected]
    assert results[0].speculation.drafted > 0 and not caplog.text


def test_a_thread_that_has_never_used_cublas_captures_graphs_that_do(gpu, caplog):
    """A server builds its engine on one thread and steps it on another. Here every step has a fresh one."""
    config = drafting("draft model") | {"model": small(seed=1)}
    engine = Engine(small(), device="cuda", batch_invariant=False, speculative_config=config, **SMALL)
    engine.add_request("a", ids(), greedy(10))

    def step():
        with gpu or contextlib.nullcontext():
            return engine.step()[0], captures()

    steps = []
    with contextlib.ExitStack() as threads:  # they stay alive, or each would inherit the handle of the last
        while engine.has_unfinished_requests():
            steps.append(threads.enter_context(ThreadPoolExecutor(1)).submit(step).result())
    assert steps[-1][0].outputs[0].token_ids == baseline(small(), PROMPT, 10)[0]
    assert sum(count for _, count in steps) >= 4 and not caplog.text


def test_enforce_eager_uses_no_graph_and_the_callers_default_device_changes_nothing(gpu, tmp_path, monkeypatch):
    model, config = small(), drafting("trees")
    monkeypatch.delattr(torch.cuda, "CUDAGraph")
    expected = run(model, greedy(6), device="cpu").outputs
    with torch.device("cuda"):
        settings = {"speculative_config": config, "plugins": [plugin(branching=Branching)], **SMALL}
        assert run(model, greedy(6), device="cuda", enforce_eager=True, **settings).outputs == expected


@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_a_bridged_model_runs_on_the_gpu(gpu, kernels, tmp_path):
    model = small("gemma2", sliding_window=6, attn_logit_softcapping=0.5)
    assert_same_run(model, {"model": model, "num_speculative_tokens": 2}, tmp_path, device="cuda", kernels=kernels)


@pytest.mark.parametrize("dtype", [torch.float16, *[torch.bfloat16] * torch.cuda.is_available()])
@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_in_sixteen_bits_a_token_can_differ_only_at_a_near_tie(gpu, family, dtype):
    model = build(family, num_key_value_heads=1, num_hidden_layers=1).to(dtype)
    output = run(model, greedy(10, logprobs=0), device="cuda", speculative_config={"model": model}, **SMALL).outputs[0]
    with torch.no_grad():
        logits = model.float()(torch.tensor([PROMPT + output.token_ids])).logits[0, len(PROMPT) - 1 :]
    tolerance = 0.02 if dtype == torch.float16 else 0.2
    for token, row, expected in zip(output.token_ids, output.logprobs, logits.log_softmax(1), strict=False):
        assert expected.max() - expected[token] < tolerance > abs(row[token].logprob - expected[token])


def quantisable(**overrides):
    """All of its matrices have whole blocks of inputs, but for attention's output, which stays as it is."""
    return build("qwen3", num_key_value_heads=1, num_hidden_layers=1, hidden_size=32, intermediate_size=64, **overrides)


@pytest.mark.parametrize(("scheme", "tied"), [("q4_0", False), ("q8_0", True)])
def test_packed_weights_in_replayed_graphs_give_the_references_answer(gpu, scheme, tied, monkeypatch, caplog):
    model, params = quantisable(tie_word_embeddings=tied), greedy(7, logprobs=0)
    expected = run(model, params, quantization=scheme, kernels="reference").outputs[0]
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    monkeypatch.delattr(Quantised, "widen")
    output = run(model, params, quantization=scheme, device="cuda", **SMALL).outputs[0]
    assert output.token_ids == expected.token_ids and len(replays) > len(set(replays)) and not caplog.text
    assert output.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, *[torch.bfloat16] * torch.cuda.is_available()])
def test_with_packed_weights_drafts_and_chunks_change_no_bit(gpu, dtype):
    model, params = quantisable().to(dtype), greedy(7, logprobs=3)
    settings = SMALL | {"device": "cuda", "quantization": "q4_0", "batch_invariant": True}
    with ordered_dots():
        expected = run(model, params, **settings)
        settings |= {"max_num_batched_tokens": 5} | oracle({(expected.request_id, 0): expected.outputs[0].token_ids}, 3)
        drafted = run(model, params, **settings)
    assert drafted.outputs == expected.outputs and drafted.speculation.accepted


@pytest.mark.parametrize("dtype", [torch.float16, *[torch.bfloat16] * torch.cuda.is_available()])
def test_with_batch_invariance_trees_chunks_and_a_batch_change_no_bit(gpu, dtype):
    """The first reply crosses the end of a block of keys."""
    model = build("qwen3", num_key_value_heads=1, num_hidden_layers=1, max_position_embeddings=128).to(dtype)
    prompts, params = [ids((PROMPT * 9)[:60]), ids()], [greedy(9, logprobs=3), sampled(1, 6, logprobs=3, top_p=0.9)]
    settings = {"device": "cuda", "batch_invariant": True, "kv_cache_tokens": 192, "max_num_batched_tokens": 64}
    with ordered_dots():
        with LLM(model, speculative_config=PLAIN, max_num_seqs=1, **settings) as llm:
            expected = llm.generate(prompts, params)
        answers = {(one.request_id, 0): one.outputs[0].token_ids for one in expected}
        settings |= {"max_num_batched_tokens": 23} | oracle(answers, 7, right=3, trees=True)
        with LLM(model, max_num_seqs=2, **settings) as llm:
            assert [one.outputs for one in llm.generate(prompts, params)] == [one.outputs for one in expected]
            assert llm.engine.stats.speculation.accepted > 4


@pytest.mark.parametrize(("family", "kernels"), [("qwen3", "triton"), ("qwen3", "reference"), ("gemma2", "triton")])
def test_batch_invariance_that_cannot_be_had_is_warned_of(gpu, family, kernels, caplog):
    Engine(small(family), device="cuda", kernels=kernels, batch_invariant=True, **SMALL)
    assert ("bits may still differ" in caplog.text) == ((family, kernels) != ("qwen3", "triton"))


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_logits_are_not_rounded_to_sixteen_bits(gpu, family, batch_invariant):
    model = build(family, num_key_value_heads=1, num_hidden_layers=1, final_logit_softcapping=None).half()
    settings = SMALL | {"device": "cuda", "batch_invariant": batch_invariant, "logprobs_mode": "raw_logits"}
    row = run(model, greedy(1, logprobs=9), **settings).outputs[0].logprobs[0]
    logits = torch.tensor([entry.logprob for entry in row.values()])
    assert (logits.half() != logits).sum() > 5


def test_the_host_waits_once_in_a_step_or_twice_if_a_processor_needs_the_draft(gpu, monkeypatch):
    event, waits = torch.cuda.Event, []
    monkeypatch.setattr(torch.cuda, "Event", lambda: waits.append(1) or event())
    engine = Engine(small(), device="cuda", speculative_config=drafting("blocks") | {"model": small(seed=1)}, **SMALL)
    engine.add_request("a", ids(), sampled(0, 100, top_k=9, logprobs=2))
    for _ in range(4):
        engine.step()
    before, _ = gpu and gpu.waits, waits.clear()
    with contextlib.ExitStack() as stack:
        if gpu is None:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        for _ in range(3):
            engine.step()
    assert len(waits) == 3 and (gpu is None or gpu.waits - before == 3)
    engine.add_request("b", ids(), greedy(logit_bias={3: 1}))
    engine.step()
    waits.clear()
    engine.step()
    assert len(waits) == 2


def test_a_regions_integers_from_the_host_arrive_in_one_upload_beside_its_other_inputs(gpu):
    class Uploads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, _, args=(), kwargs=None):
            self.count += function.__name__ == "pin_memory" and args[0].dtype == torch.int64
            return function(*args, **kwargs or {})

    runner, draw = CudaGraphRunner("a copy", torch.device("cuda", 0)), torch.Generator().manual_seed(0)

    def copy(*buffers):
        assert all(x.data_ptr() % 16 == 0 for x in buffers if x is not None)
        return [x.clone() for x in buffers if x is not None]

    for turn in range(6):
        inputs = [torch.randint(99, shape, generator=draw) for shape in ((3,), (5, 3), (1,))]
        inputs = [inputs[0], inputs[1].T, torch.rand(3, generator=draw), inputs[2]]
        given = [x.to("cuda") if index == turn else x for index, x in enumerate(inputs)]
        with Uploads() as uploads:
            results = runner.run(copy, True, None, *given)
        assert [x.tolist() for x in results] == [x.tolist() for x in inputs] and uploads.count == 1


def test_a_size_whose_capture_runs_out_of_memory_runs_uncaptured_and_the_others_are_captured(gpu, caplog):
    def double(x):
        doubled = 2 * x
        if being_captured() and len(x) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return doubled

    runner, before = CudaGraphRunner("doubling", torch.device("cuda", 0)), captures()
    for turn in range(4):
        cold = cold_runs()
        for size in (4, 2, 3, 1):
            assert runner.run(double, True, torch.full([size], turn)).tolist() == [2 * turn] * size
    assert captures() - before == 2 and cold_runs() == cold and caplog.text.count("for lack of memory") == 1


def test_graphs_that_come_and_go_never_take_the_stream_of_one_that_lasts(gpu):
    """PyTorch would free the cuBLAS workspace of the one that lasts. Each new head brings graphs of its own."""
    x, streams = torch.ones(1, device="cuda"), itertools.cycle(range(32))

    def captured():
        with capture(x.device, None) as graph:
            x.add_(1)
        return graph

    with mock.patch("torch.cuda.Stream", lambda _: next(streams)) if gpu else contextlib.nullcontext():
        lasting = captured()
        assert all(captured().stream != lasting.stream for _ in range(40))


def test_a_short_prompt_that_runs_alone_replays_a_graph(gpu, caplog):
    prompts = [PROMPT[start : start + length] for start, length in enumerate((5, 8, 6, 7))]
    before = captures()
    with LLM(small(), device="cuda", speculative_config=PLAIN, **SMALL) as llm:
        firsts = [llm.generate([ids(prompt)], greedy(1))[0].outputs[0].token_ids for prompt in prompts]
    assert firsts == [baseline(small(), prompt, 1)[0] for prompt in prompts]
    assert captures() - before == 1 and not caplog.text


def test_bad_drafts_and_verdicts_are_contained_before_the_host_has_seen_them(gpu):
    answer = baseline(small(), PROMPT, 6)[0]

    class Faulty(Branching):
        def draft(self, frontier, state):
            draft = super().draft(frontier, state)
            return forerun.Draft(draft.tokens + 10**9 * (frontier.slots == 1)[:, None], draft.lengths, draft.parents)

    class Wild(forerun.Acceptor):
        trees = capturable = True

        def accept(self, verification):
            verdict, wild = verification.follow_picks(), 10**12 * ~verification.greedy
            return forerun.Verdict(verdict.lengths + wild, verdict.next_tokens - wild, verdict.path - wild[:, None])

    config = drafting("trees") | {"acceptance": "wild"}
    llm = LLM(small(), device="cuda", speculative_config=config, plugins=[plugin(branching=Faulty, wild=Wild)], **SMALL)
    good, undrafted, failed = llm.generate([ids()] * 3, [greedy(6), greedy(6), sampled(0, logprobs=1)])
    assert good.outputs[0].token_ids == undrafted.outputs[0].token_ids == answer and "acceptor 'wild'" in failed.error
    assert (
        good.speculation.proposer_faults == 0 == undrafted.speculation.drafted < undrafted.speculation.proposer_faults
    )


def test_a_drafted_token_that_gives_nan_harms_no_one(gpu):
    model = build("qwen3", num_key_value_heads=1, num_hidden_layers=1)
    model.lm_head.weight.data[0] = 0
    answer = baseline(model, PROMPT, 8)[0]
    cursed = next(token for token in range(1, 64) if token not in PROMPT + answer)
    model.model.embed_tokens.weight.data[[0, cursed]] = math.nan  # padding has the id 0
    drafts = [cursed if index % 3 == 2 else token for index, token in enumerate(answer)]
    assert run(model, greedy(8), device="cuda", **SMALL, **oracle(drafts, 5, trees=True)).outputs[0].token_ids == answer


def test_a_plugin_that_cannot_be_captured_runs_eagerly_after_one_warning(gpu, caplog):
    class Peeking(forerun.TensorProposer):
        def draft(self, frontier, state):
            return forerun.Draft(frontier.last_tokens[:, None].repeat(1, int(frontier.limits.max())), frontier.limits)

    settings = {
        "speculative_config": {"method": "peek", "num_speculative_tokens": 4},
        "plugins": [plugin(peek=Peeking)],
        **SMALL,
    }
    result = run(small(), greedy(9), device="cuda", **settings)
    assert result.outputs[0].token_ids == baseline(small(), PROMPT, 9)[0] and result.speculation.proposer_faults == 0
    assert caplog.text.count("proposer 'peek' cannot be captured") == 1 and "__int__ needs the host" in caplog.text


@on_a_cpu
@pytest.mark.parametrize("method", ["blocks", "trees", "synthetic"])
def test_a_captured_region_reads_nothing_and_repeats_its_operations_on_the_same_buffers(method, monkeypatch):
    """The padded path on a plain CPU, with every use of a region watched, rather than replayed."""
    tapes, run_region = defaultdict(list), CudaGraphRunner.run

    def watch(region, function, static, *inputs, **constants):
        def watched(*buffers, **_):
            shapes = [None if x is None else x.shape for x in buffers]
            tapes[function.__name__, str((shapes, constants))].append(tape := Tape())
            with tape.recording():
                return function(*buffers, **constants)

        return run_region(region, watched if static else function, static, *inputs, **constants)

    settings = {"speculative_config": drafting(method), "plugins": [plugin(branching=Branching)], **SMALL}
    params = [greedy(14, seed=0), sampled(3, 14, temperature=0.7), greedy(14, speculation=False)]
    expected = LLM(small(), kernels="reference", **settings).generate([ids([4, 2])] * 3, params)
    monkeypatch.setattr(CudaGraphRunner, "run", watch)
    assert LLM(small(), kernels="triton", **settings).generate([ids([4, 2])] * 3, params) == expected
    repeated = {name for (name, _), uses in tapes.items() if len(uses) > 1}
    assert repeated == {"_pass", "_sample", "_accept", *["_draft"] * (method != "synthetic")}
    for first, *later in tapes.values():
        assert first.steps and all(tape.signature() == first.signature() for tape in later)


@on_a_cpu
@pytest.mark.parametrize(
    "mistake",
    [lambda x: x.tolist(), lambda x: int(x[0]), lambda x: x[x > 0], torch.nonzero, lambda _: torch.tensor([1])],
)
def test_the_watcher_catches_each_kind_of_mistake(mistake):
    with pytest.raises(RuntimeError, match="reads a value"), Tape().recording():
        mistake(torch.ones(3))
    with HostUse() as use:
        mistake(torch.ones(3))
    assert use.found


def test_padding_writes_only_to_the_scratch_page(gpu):
    engine = Engine(small(), device="cuda", **SMALL, **oracle([1] * 9, 2, right=0))
    pages = engine._core.runner.kv.pages.data.fill_(7)
    for name in "abc":  # 9 rows are padded to 16, and 3 requests to 4
        engine.add_request(name, ids([1, 2]), greedy(5))
    drain(engine)
    assert (pages != 7).any(1).tolist() == [True] * 4 + [False] * 5
    keys = engine._core.runner.kv.layers[0].keys
    assert (keys[1:4] != 7).any(2)[:, 0].tolist() == [[True] * 6 + [False] * 10] * 3


def test_buckets_are_few_and_waste_little():
    assert {power_of_two(count, 48) for count in range(1, 49)} == {1, 2, 4, 8, 16, 32, 48}
    buckets = {count: padded_rows(count, 1000) for count in range(1, 1001)}
    assert len(set(buckets.values())) < 45
    assert all(count <= rows <= min(max(count + 15, count * 1.125), 1000) for count, rows in buckets.items())


def test_without_triton_the_gpu_falls_back_to_the_reference_unless_triton_was_asked_for(gpu, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert run(small(), greedy(3), device="cuda", **SMALL).finished and "slow reference kernels" in caplog.text
    with pytest.raises(ConfigError, match="Triton is not installed"):
        Engine(small(), device="cuda", kernels="triton")


def test_triton_on_a_cpu_is_refused_without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ConfigError, match="TRITON_INTERPRET=1"):
        Engine(small(), device="cpu", kernels="triton")
