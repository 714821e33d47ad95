"""Collecting features, against transformers' own hidden states; and stores that meet kills and full disks."""

import copy
import errno
import os
import subprocess
import sys
import time

import pytest
import torch
from torch.testing import assert_close

import forerun
from forerun import LLM, ConfigError, FeatureError, SamplingParams
from oracles import features
from support import PROMPT, build, byte_tokenizer, greedy, ids, oracle, run, save, tiny

LAYERS = [0, 1]


def sequences(folder):
    """Each one's tokens and mask, with its rows of taps and of features."""
    for batch in forerun.read_features(folder):
        token_map, tensors = batch.manifest.token_map, batch.load()
        taps = tensors.taps.split([len(one.token_ids) for one in token_map.sequences])
        finals = tensors.features.split([sum(one.loss_mask) for one in token_map.sequences])
        for sequence, rows, final in zip(token_map.sequences, taps, finals, strict=True):
            yield list(sequence.token_ids), sequence.loss_mask, rows, final


def collecting(folder, **options):
    return {"observers": {"collect": {"out": folder, "layer_ids": LAYERS, "feature_dtype": "float32", **options}}}


@torch.no_grad()
def test_it_changes_no_output_and_stores_only_committed_states_through_trees_chunks_and_preemption(tmp_path):
    prompts = [ids(PROMPT * (1 + number % 3) + [number]) for number in range(6)]
    params = SamplingParams(seed=3, n=2, max_tokens=30, logprobs=1)
    plain = [run(tiny(), params, prompt) for prompt in prompts]
    answers = {(str(n), one.index): one.token_ids for n, result in enumerate(plain) for one in result.outputs}
    sizes = {"max_num_batched_tokens": 16, "kv_cache_tokens": 128}
    with LLM(tiny(), **oracle(answers, 5, right=None, trees=True), **sizes, **collecting(tmp_path)) as llm:
        assert [one.outputs for one in llm.generate(prompts, params)] == [one.outputs for one in plain]
        stats = llm.engine.stats
    assert stats.preemptions and 0 < stats.speculation.accepted < stats.speculation.drafted
    stored = list(sequences(tmp_path))
    expected = [result.prompt_token_ids + one.token_ids for result in plain for one in result.outputs]
    assert sorted(tokens for tokens, *_ in stored) == sorted(expected)
    for tokens, mask, taps, final in stored:
        assert mask == (*[0] * (len(tokens) - 31), *[1] * 30, 0)
        assert_close(taps[:-1], features(tiny(), tokens[:-1], LAYERS)[0], atol=1e-4, rtol=1e-4)
        assert_close(final, features(tiny(), tokens[:-1], [2], normed=True)[0, -30:], atol=1e-4, rtol=1e-4)


def test_only_whole_replies_to_token_prompts_are_stored(tmp_path):
    with forerun.Engine(tiny(), **collecting(tmp_path)) as engine:
        engine.add_request("aborted", ids(), greedy(50))
        engine.add_request("embedded", {"prompt_embeds": torch.randn(3, 40)}, greedy(2))
        engine.add_request("kept", ids([1]), greedy(1))
        engine.step(), engine.step(), engine.step()
        assert engine.stats.observer_faults == 0
    assert [mask for _, mask, *_ in sequences(tmp_path)] == [(1, 0)]


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_full_store_stops_growing_and_requests_go_on(tmp_path, caplog):
    for _ in range(2):
        with LLM(tiny(), **collecting(tmp_path / "store", max_size="60kB")) as llm:
            assert all(one.finished for one in llm.generate([ids([n]) for n in range(30)], greedy()))
        assert 30_000 < size(tmp_path / "store") <= 60_000
    assert caplog.text.count("max_size") == 2


def test_the_command_takes_a_users_prompts_and_resumes_with_those_that_are_left(cli, text_model, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("".join(f"Question {number}?\n" for number in range(12)))
    command = ["collect", "--model", text_model, "--method", "eagle3", "--prompts", file, "--out", tmp_path / "f"]
    code, out, err = cli(*command, "--max-tokens", 20, "--temperature", 0, "--max-size", "100kB")
    assert code == 0 and "the store is full" in out and "Collecting" in err
    assert 0 < len(list(sequences(tmp_path / "f"))) < 12
    assert "every prompt" in cli(*command, "--max-tokens", 20, "--temperature", 0)[1]
    assert "Stored 0 replies" in cli(*command)[1]
    chats = [[{"role": "user", "content": f"Question {number}?"}] for number in range(12)]
    replies = LLM(text_model, warm_up=False).chat(chats, greedy(20))
    expected = [one.prompt_token_ids + one.outputs[0].token_ids for one in replies]
    assert sorted(tokens for tokens, *_ in sequences(tmp_path / "f")) == sorted(expected)


@pytest.mark.parametrize("kind", ["chat", "no template", "no tokenizer"])
def test_without_prompts_the_model_writes_varied_ones_and_new_ones_on_resuming(kind, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if kind == "chat" else None
    model = tiny(vocab_size=257, max_position_embeddings=400)
    settings = {"tokenizer": None if kind == "no tokenizer" else tokenizer, "method": "dflash", "max_tokens": 4}
    for limit in (400_000, 800_000):
        assert forerun.collect(model, out=tmp_path, max_size=limit, **settings).stopped_by == "max_size"
    prompts = [tuple(tokens[: mask.index(1) + 1]) for tokens, mask, *_ in sequences(tmp_path)]
    assert len(set(prompts)) > 0.9 * len(prompts) > 12
    if kind == "chat":
        texts = [tokenizer.decode(prompt) for prompt in prompts]
        assert all(text.endswith("[reply]") for text in texts) and any(text.startswith("[user]") for text in texts)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "ngram"}, "unknown method to train 'ngram'; choose from: dflash, eagle3"),
        ({}, "name the method"),
        ({"layer_ids": [9]}, "only 0 to 2"),
        ({"layer_ids": [1, 0]}, "must ascend"),
        ({"method": "eagle3", "minutes": 0}, "'minutes'"),
        ({"method": "eagle3", "prompts": [{"prompt_token_ids": 5}]}, "prompt 1: .*flat list"),
        ({"method": "eagle3", "minuts": 1}, "did you mean 'minutes'"),
        ({"method": "eagle3", "prompts": [ids(), ids([64])]}, "prompt 2: .*outside the vocabulary"),
    ],
)
def test_bad_arguments_are_refused_and_store_nothing(keywords, message, tmp_path):
    with pytest.raises(forerun.ForerunError, match=message):
        forerun.collect(tiny(), out=tmp_path / "f", **keywords)
    assert not list(tmp_path.glob("f/*"))


def test_a_store_takes_only_its_own_model_and_layers_wherever_that_model_lies(tmp_path):
    def add(model, number, **keywords):
        return forerun.collect(model, [ids([number])], out=tmp_path / "f", **{"layer_ids": LAYERS} | keywords)

    model = build(tie_word_embeddings=True).bfloat16()
    add(model, 0), add(save(tmp_path / "model", model), 1), add(copy.deepcopy(model).float(), 2)
    assert len(list(sequences(tmp_path / "f"))) == 3
    with pytest.raises(FeatureError, match=r"holds the layers \[0, 1\], not \[1\]"):
        add(model, 3, layer_ids=[1])
    with pytest.raises(ConfigError, match="either 'method' or 'layer_ids'"):
        LLM(model, observers={"collect": {"out": tmp_path / "f"}})
    mlp = (swapped := copy.deepcopy(model)).model.layers[1].mlp
    mlp.up_proj, mlp.gate_proj = mlp.gate_proj, mlp.up_proj
    model.model.layers[1].mlp.up_proj.weight.data[17, 3] += 0.01
    for other in (model, swapped):
        with pytest.raises(FeatureError, match="another weight version"):
            add(other, 3)


@pytest.mark.parametrize("failing_sync", range(1, 5))
def test_a_full_disk_is_an_error_that_leaves_only_whole_batches(tmp_path, monkeypatch, failing_sync):
    forerun.collect(tiny(), [ids([0])], out=tmp_path, layer_ids=LAYERS)
    calls, sync = iter(range(1, 99)), os.fsync

    def fill_up(handle):
        if next(calls) >= failing_sync:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(handle)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        if failing_sync < 4:  # the last is the folder's, once the batch is in place
            with pytest.raises(FeatureError, match="No space left on device"):
                forerun.collect(tiny(), [ids([1])], out=tmp_path, layer_ids=LAYERS)
            assert len(list(tmp_path.rglob("batch-*"))) == 2
    assert forerun.collect(tiny(), [ids([0]), ids([1])], out=tmp_path, layer_ids=LAYERS).replies == 1


WRITER = """
import sys, torch, forerun
model = forerun.ModelIdentity(name="m", weight_version="w", config_digest="c", tokenizer_digest="t")
writer = forerun.FeatureWriter(sys.argv[1], model, [0])
while writer.add(range(65), 1, torch.ones(64, 8192), torch.ones(64, 8192)):
    writer.flush()
"""


def test_writers_that_are_killed_leave_whole_batches_and_the_next_clears_their_remains(tmp_path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) for _ in range(2)]
    while min([len(list(run.rglob("*.json"))) for run in tmp_path.glob("2*")][1:] or [0]) < 3:
        assert all(writer.poll() is None for writer in writers)
        time.sleep(0.01)
    for writer in writers:
        writer.kill(), writer.wait()
    batches = list(forerun.read_features(tmp_path))
    assert all(batch.load().features.all() for batch in batches)
    (batches[0].path.parent / "batch-999999.safetensors").write_bytes(b"half")
    model = forerun.ModelIdentity(name="m", weight_version="w", config_digest="c", tokenizer_digest="t")
    forerun.FeatureWriter(tmp_path, model, [0]).close()
    assert len(list(tmp_path.rglob("batch-*"))) == 2 * len(batches)


def test_a_program_that_never_closes_its_writer_loses_nothing(tmp_path):
    subprocess.run(
        [sys.executable, "-c", WRITER.replace("while", "if").replace("writer.flush()", "pass"), tmp_path], check=True
    )
    assert [len(batch.load().features) for batch in forerun.read_features(tmp_path)] == [64]


def test_approximate_states_are_near_the_models_own_and_share_its_store(tmp_path):
    model = build(hidden_size=64, intermediate_size=96, head_dim=16)  # rows of whole blocks
    for prompt, approximate in ((PROMPT, False), (PROMPT[1:], True)):
        forerun.collect(
            model,
            [ids(prompt)],
            out=tmp_path,
            layer_ids=[1],
            max_tokens=6,
            feature_dtype="float32",
            approximate=approximate,
        )
    errors = {}
    for tokens, _, taps, _ in sequences(tmp_path):
        exact = features(model, tokens, [1])[0, :-1].detach()
        errors[tokens[0]] = float((taps[:-1].flatten(1) - exact).norm() / exact.norm())
    assert errors[PROMPT[0]] < 1e-4 < errors[PROMPT[1]] < 0.05
