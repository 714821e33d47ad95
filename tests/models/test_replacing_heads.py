"""A running engine takes a new head. Replies cannot show which head drafted, so these compare the drafts."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import forerun
from forerun import LLM, ConfigError, Engine, ModelError, SamplingParams
from support import PLAIN, drain, greedy, ids, read_trace, run
from training_support import OPTIONS, head, prompts, target, train

SHARED = [number * 7 % 128 for number in range(50)]


def drafting(model):
    return {"model": model, "num_speculative_tokens": 3}


def drafts(engine, trace, name, prompt, tokens=25):
    engine.add_request(name, prompt, greedy(tokens))
    cached = drain(engine)[name].num_cached_tokens
    return cached, [(line["position"], line["draft"]) for line in read_trace(trace) if line["request"] == name]


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
@pytest.mark.parametrize("pages", [None, 256], ids=["roomy", "preempting"])
def test_under_load_no_reply_changes_and_new_requests_draft_as_on_a_fresh_engine(method, pages, tmp_path):
    old, new, trace = head(method, 8), head(method), tmp_path / "trace"
    engine = Engine(
        target(), speculative_config=drafting(old), trace=trace, kv_cache_tokens=pages, max_num_batched_tokens=40
    )
    before = drafts(engine, trace, "before", ids(SHARED))[1]
    load = {str(n): (ids([*SHARED, n]), SamplingParams(seed=n, temperature=n % 2, max_tokens=60)) for n in range(8)}
    for number, (name, request) in enumerate(load.items()):
        engine.add_request(name, *request)
        assert not any(result.finished for _ in range(2) for result in engine.step())
        engine.replace_head(new if number % 2 else old)
    fresh = Engine(target(), speculative_config=drafting(new), trace=tmp_path / "fresh")
    expected = drafts(fresh, tmp_path / "fresh", "fresh", ids(SHARED))[1]
    engine.add_request("during", ids(SHARED), greedy(25))
    for name, result in drain(engine).items():
        assert name == "during" or result.outputs == run(target(), load[name][1], load[name][0]).outputs
    during = [(line["position"], line["draft"]) for line in read_trace(trace) if line["request"] == "during"]
    assert pages or during == expected  # a crowded cache shortens drafts
    drafts(engine, trace, "warming", ids(SHARED))
    assert drafts(engine, trace, "after", ids(SHARED)) == (48, expected) and expected != before
    assert engine.stats.speculation.proposer_faults == engine.stats.kv_tokens_used == 0


def test_pages_that_the_old_head_filled_are_not_drafted_from(tmp_path):
    engine = Engine(target(), speculative_config=drafting(head("eagle3", 8)), trace=tmp_path / "trace")
    assert [drafts(engine, tmp_path / "trace", name, ids(SHARED))[0] for name in "ab"] == [0, 48]
    engine.replace_head(head("eagle3"))
    fresh = Engine(target(), speculative_config=drafting(head("eagle3")), trace=tmp_path / "fresh")
    assert drafts(engine, tmp_path / "trace", "c", ids(SHARED)) == drafts(fresh, tmp_path / "fresh", "c", ids(SHARED))


def test_an_incompatible_head_is_refused_and_the_old_one_goes_on_drafting(tmp_path):
    forerun.collect(target(1), prompts(20, 0), out=tmp_path / "f", method="eagle3", max_tokens=8)
    forerun.train(
        target(1), method="eagle3", features=tmp_path / "f", out=tmp_path / "foreign", steps=1, options=OPTIONS
    )
    train(tmp_path / "taps", steps=1, layer_ids=[0, 3])
    cut = shutil.copytree(head("eagle3"), tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    refused = {
        tmp_path / "foreign": "another weight version",
        tmp_path / "taps": "differs from the running one in its tapped layers",
        tmp_path / "cut": "damaged",
        tmp_path / "f": "no config.json",
        head("dflash"): "another method",
    }
    engine = Engine(target(), speculative_config=drafting(head("eagle3")))
    engine.add_request("0", ids(), greedy(60))
    for model, reason in refused.items():
        engine.step()
        with pytest.raises(ModelError, match=reason):
            engine.replace_head(model)
    assert (
        drain(engine)["0"].speculation
        == run(target(), greedy(60), speculative_config=drafting(head("eagle3"))).speculation
    )
    with pytest.raises(ConfigError, match="no head to replace"):
        LLM(target(), speculative_config=PLAIN).replace_head(head("eagle3"))


def test_one_head_of_a_team_is_replaced_from_another_thread_while_generating():
    team = {"method": ["ngram", {"model": head("eagle3", 8)}, {"model": head("dflash", 8)}]}
    llm, done = LLM(target(), speculative_config=team, max_num_seqs=2), threading.Event()
    with pytest.raises(ConfigError, match="set `method` to one of eagle3, dflash"):
        llm.replace_head(head("eagle3"))

    def replace():
        while not done.wait(0.02):
            llm.replace_head(head("dflash"), method="dflash")

    with ThreadPoolExecutor() as pool:
        replacing = pool.submit(replace)
        try:
            results = llm.generate(prompts(12, 3), greedy(40))
        finally:
            done.set()
        replacing.result()
    plain = LLM(target(), speculative_config=PLAIN).generate(prompts(12, 3), greedy(40))
    assert [one.outputs for one in results] == [one.outputs for one in plain]
    assert llm.engine.stats.speculation.proposer_faults == 0


def test_a_server_collects_and_takes_heads_from_its_folder_alone(tmp_path):
    from serving import serving  # the other tests also run on machines without a client or a server

    shutil.copytree(head("eagle3"), tmp_path / "heads/new")
    shutil.copytree(head("dflash"), tmp_path / "heads/wrong")
    (tmp_path / "heads/link").symlink_to(head("eagle3"))
    flags = ["-sc", json.dumps(drafting(head("eagle3", 1))), "--heads-dir", tmp_path / "heads"]
    flags += ["--observers", json.dumps({"collect": {"out": str(tmp_path / "f"), "method": "eagle3"}})]
    with serving(tmp_path, target(), *flags) as server:

        def ask():
            before = server.metrics().get("spec_decode_num_accepted_tokens_total", 0)
            body = json.dumps({"prompt": "abc", "temperature": 0, "max_tokens": 60}).encode()
            text = json.loads(server.fetch("/v1/completions", body)[1])["choices"][0]["text"]
            return text, server.metrics()["spec_decode_num_accepted_tokens_total"] - before

        def replace(name, **options):
            return server.fetch("/v1/replace_head", json.dumps({"head": name}).encode(), **options)

        text, few = ask()
        for name in ("wrong", "link", "..", head("eagle3"), "no/such", "a\0", "\ud800", "x" * 999):
            assert replace(name)[0] == 400
        assert replace("new", key="guess")[0] == 401 and ask() == (text, few)
        assert replace("new")[0] == 200
        assert (after := ask())[0] == text and after[1] > few + 10
        server.process.terminate(), server.process.wait()
    assert sum(len(batch.manifest.token_map.sequences) for batch in forerun.read_features(tmp_path / "f")) == 3


def test_on_a_gpu_the_new_head_gets_graphs_of_its_own(request, tmp_path):
    head("dflash"), head("dflash", 8), request.getfixturevalue("gpu")  # trained first, on the CPU
    sizes = {
        "device": "cuda",
        "max_num_seqs": 1,
        "max_num_batched_tokens": 16,
        "kv_cache_tokens": 64,
        "dtype": "float32",
    }
    engine = Engine(target(), speculative_config=drafting(head("dflash", 8)), trace=tmp_path / "trace", **sizes)
    old = drafts(engine, tmp_path / "trace", "old", ids([1, 2]), 9)
    engine.replace_head(head("dflash"))
    fresh = Engine(target(), speculative_config=drafting(head("dflash")), trace=tmp_path / "fresh")
    assert (
        drafts(engine, tmp_path / "trace", "new", ids([1, 2]), 9)
        == drafts(fresh, tmp_path / "fresh", "new", ids([1, 2]), 9)
        != old
    )
