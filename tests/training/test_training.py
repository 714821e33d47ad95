"""Training: that it learns, lines up with the engine and with speculators, resumes, and loses nothing."""

import errno
import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import forerun
from forerun import LLM, ConfigError, FeatureError, ModelError, SamplingParams
from forerun.plugins.dflash.trainer import DFlashTrainer
from forerun.plugins.eagle.trainer import Eagle3Trainer
from forerun.training.train.examples import examples_of
from oracles import load_with_speculators
from support import build, greedy, ids, plugin, run
from training_support import OPTIONS, QUICK, edit, head, prompts, store, target, train, vime_batch

METHODS = pytest.mark.parametrize("method", ["eagle3", "dflash"])


def weights(folder):
    return {name: one.tolist() for name, one in safetensors.torch.load_file(folder / "model.safetensors").items()}


@METHODS
def test_the_three_commands_make_a_head_whose_acceptance_has_risen(cli, method, tmp_path):
    common, out = ["--model", target(), "--method", method], tmp_path / "head"
    assert cli("collect", *common, "--out", tmp_path / "f", "--max-tokens", 40, "--max-size", "8MB")[0] == 0
    flags = ["--features", tmp_path / "f", "--out", out, "--batch-tokens", 256, "--learning-rate", 0.02]
    code, said, progress = cli("train", *common, *flags, "--steps", 80)
    assert code == 0 and "tokens per pass" in said and progress.count("held-out loss") > 3
    first, *_, last = map(json.loads, (tmp_path / "head.training/history.jsonl").read_text().splitlines())
    assert first["tokens_per_pass"] < 1.1 < 1.5 < last["tokens_per_pass"] and last["loss"] < first["loss"] - 2
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]
    asked = ["generate", "--model", target(), "--temperature", 0, "--max-tokens", 60, "--json", "Something new"]
    drafted = json.loads(cli(*asked, "-sc", json.dumps({"model": str(out), "num_speculative_tokens": 3}))[1])
    assert drafted["speculation"]["tokens_per_pass"] > 1.4
    assert drafted["outputs"][0]["text"] == json.loads(cli(*asked, "--spec-method", "none")[1])["outputs"][0]["text"]


@pytest.mark.parametrize(
    ("method", "options", "depth"), [("eagle3", {}, 4), ("dflash", {}, 3), ("dflash", {"num_hidden_layers": 2}, 2)]
)
def test_training_measures_the_acceptance_that_the_engine_has_on_the_same_text(method, options, depth, tmp_path):
    params = [SamplingParams(temperature=number % 2, seed=number, max_tokens=40 + number) for number in range(20)]
    observers = {"collect": {"out": tmp_path / "unseen", "method": method, "feature_dtype": "float32"}}
    with LLM(target(), observers=observers, warm_up=False) as llm:
        llm.generate(prompts(20, 1), params)
    given = {"held_out": tmp_path / "unseen", "num_speculative_tokens": depth, "options": OPTIONS | options}
    best = train(tmp_path / "head", method, steps=40, **given).best
    llm = LLM(target(), speculative_config={"model": tmp_path / "head", "num_speculative_tokens": depth})
    llm.generate(prompts(20, 1), params)
    counts = llm.engine.stats.speculation
    assert 1.1 < counts.tokens_per_pass == pytest.approx(best.tokens_per_pass, abs=0.004)
    assert counts.accepted_per_position[0] / counts.target_passes == pytest.approx(best.acceptance[0], abs=0.04)


@METHODS
@pytest.mark.parametrize("pruned", [True, False])
def test_speculators_loads_our_head_and_computes_the_same_logits(method, pruned, tmp_path):
    train(tmp_path / "head", method, steps=10, options={"draft_vocab_size": 96 if pruned else 257})
    seen = []

    class Spy(forerun.Acceptor):
        def accept(self, verification):
            seen.append((verification.draft.tokens[0].tolist(), verification.draft.probs[0].clone()))
            return verification.follow_picks()

    config = {"model": tmp_path / "head", "num_speculative_tokens": 3, "draft_sample_method": "probabilistic"}
    prompt, spy = prompts(1, 5)[0], {"speculative_config": config | {"acceptance": "spy"}, "plugins": [plugin(spy=Spy)]}
    result = run(target(), SamplingParams(seed=0, max_tokens=5), prompt, **spy)
    predict = load_with_speculators(tmp_path / "head", transformers.AutoModelForCausalLM.from_pretrained(target()))
    logits = predict(prompt["prompt_token_ids"] + result.outputs[0].token_ids[:1], seen[0][0])
    assert_close(seen[0][1].log(), logits.log_softmax(1), atol=1e-3, rtol=1e-3)


def test_the_gradient_that_is_worked_out_by_hand_is_autograds(tmp_path):
    class Checked(Eagle3Trainer):
        def attempt(self, batch):
            anchors = batch.anchors
            states = torch.randn(len(anchors), 1, 40, requires_grad=True)
            if self.module.training:
                logits = states[:, 0] @ self.module.lm_head.weight.T
                expected = functional.cross_entropy(
                    logits, (batch.final[anchors] @ self.module.lm_head.weight.T).softmax(1)
                )
                found = self.module.judge(states, batch, decay=0.5).loss
                assert_close(*((one, *torch.autograd.grad(one, states)) for one in (found, expected)))
                checked.append(True)
            return super().attempt(batch)

    checked = []
    train(tmp_path / "head", "checked", plugins=[plugin(checked=Checked)], steps=1, options={})
    assert checked


@pytest.mark.parametrize("base", [Eagle3Trainer, DFlashTrainer])
def test_an_interrupted_run_resumes_and_a_finished_one_goes_further(base, tmp_path):
    calls = []

    class Interrupted(base):
        def attempt(self, batch):
            if self.module.training and len(calls) == 9:
                calls.append(None)
                raise KeyboardInterrupt
            calls.extend([None] * self.module.training)
            return super().attempt(batch)

    given = {"method": "mine", "plugins": [plugin(mine=Interrupted)], "steps": 30}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "head", **given)
    assert LLM(target(), speculative_config={"model": tmp_path / "head"})  # what has been published so far
    assert train(tmp_path / "head", **given).history[-1].step == 30 == len(calls) - 1
    train(tmp_path / "straight", **given)
    assert weights(tmp_path / "head") == weights(tmp_path / "straight")
    assert train(tmp_path / "head", **given | {"steps": 5}).history[-1].step == 35


def test_minutes_end_a_run(tmp_path):
    assert train(tmp_path / "head", minutes=0.01).history[-1].seconds >= 0.6


@pytest.mark.parametrize("first_failure", [1, 5, 7, 9, 12, 16])
def test_after_a_full_disk_the_head_is_whole_or_absent_and_training_resumes(tmp_path, monkeypatch, first_failure):
    calls, sync, _ = iter(range(1, 999)), os.fsync, store()

    def fill_up(handle):
        if next(calls) >= first_failure:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(handle)

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="No space left on device"):
        patch.setattr(os, "fsync", fill_up)
        train(tmp_path / "head", steps=6)
    assert not list(tmp_path.rglob("*.tmp"))
    assert not (tmp_path / "head").exists() or LLM(target(), speculative_config={"model": tmp_path / "head"})
    assert train(tmp_path / "head", steps=6).history[-1].step == 6


def test_nothing_that_is_there_already_is_overwritten(tmp_path):
    train(out := tmp_path / "head", steps=2)
    before = weights(out)
    for changes in ({"method": "dflash"}, {"options": {}}, {"num_speculative_tokens": 2}, {"layer_ids": [0]}):
        with pytest.raises(ConfigError, match="is for another method, options"):
            train(out, steps=2, **changes)
    with pytest.raises(ConfigError, match="another weight version"):
        forerun.train(target(1), method="eagle3", features=store(), out=out)
    train(tmp_path / "other", steps=2)
    with pytest.raises(ConfigError, match="holds another head"):
        train(out, steps=2, checkpoint_dir=tmp_path / "other.training")
    whole = (checkpoint := tmp_path / "head.training/checkpoint.pt").read_bytes()
    checkpoint.write_bytes(whole[:40_000] + bytes(999) + whole[40_999:])
    with pytest.raises(ConfigError, match="is damaged"):
        train(out, steps=2)
    shutil.rmtree(tmp_path / "head.training")
    with pytest.raises(ConfigError, match="is not empty, and has no checkpoint"):
        train(out, steps=2)
    assert weights(out) == before


def test_a_run_that_makes_the_head_worse_leaves_the_better_one_even_on_other_held_out_text(tmp_path):
    good, before = train(out := tmp_path / "head", steps=40).best, weights(out)
    worse = train(out, steps=3, learning_rate=0.5)
    assert worse.best == good and worse.history[-1].tokens_per_pass < good.tokens_per_pass
    forerun.collect(target(), prompts(12, 7), out=tmp_path / "other", method="eagle3", max_tokens=40)
    train(out, steps=1, learning_rate=1e-3, held_out=tmp_path / "other")
    assert weights(out) == before
    (out / "model.safetensors").write_bytes(b"no")
    assert train(out, steps=1).best.step == 45 and weights(out).keys() == before.keys()


@pytest.mark.parametrize("earlier_steps", [0, 20])
def test_after_diverging_a_lower_rate_trains_a_sound_head(tmp_path, earlier_steps):
    if earlier_steps:
        train(tmp_path / "head", steps=earlier_steps)
    with pytest.raises(ConfigError, match="lower --learning-rate"):
        train(tmp_path / "head", steps=30, learning_rate=300)
    assert train(tmp_path / "head", steps=40 - earlier_steps).history[-1].tokens_per_pass > 1.5


def test_resuming_on_a_store_that_has_outgrown_the_vocabulary_says_so(tmp_path, caplog):
    forerun.collect(target(), prompts(3, 9), out=tmp_path / "few", method="eagle3", max_tokens=4)
    train(
        tmp_path / "head", steps=1, features=tmp_path / "few", options=(options := OPTIONS | {"draft_vocab_size": 32})
    )
    assert not caplog.text
    train(tmp_path / "head", steps=1, options=options)
    assert "keeps the vocabulary of its first run" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "eagle"}, "did you mean 'eagle3'"),
        ({"minutes": 1}, "both minutes and steps"),
        ({"options": {"draft_vocab_size": 999}}, "exceeds the model's vocabulary"),
        ({"options": {"layers": 2}}, "unknown option 'layers'"),
        ({"layer_ids": [2]}, r"holds the layers \[0, 1, 3\]"),
        ({"features": "nowhere"}, "not a folder of features"),
        ({"layer_ids": []}, "'layer_ids'"),
        ({"features": "here", "held_out": "here/within"}, "would be trained on too"),
        ({"max_num_seqs": 2}, "no part in training"),
    ],
)
def test_bad_arguments_are_refused_and_leave_nothing(keywords, message, tmp_path):
    with pytest.raises(forerun.ForerunError, match=message):
        train(tmp_path / "head", **{"steps": 1} | keywords)
    assert not os.listdir(tmp_path)


def test_a_bad_batch_or_another_model_is_refused_before_any_training(tmp_path):
    with pytest.raises(FeatureError, match="another weight version"):
        forerun.train(target(1), method="eagle3", features=store(), out=tmp_path / "head")
    edit(max(shutil.copytree(store(), tmp_path / "f").rglob("*.json")), checksum="0" * 64)
    with pytest.raises(FeatureError, match="fails its checksum"):
        train(tmp_path / "head", features=tmp_path / "f")
    forerun.collect(target(), [ids()], out=tmp_path / "one", method="eagle3")
    with pytest.raises(FeatureError, match="too few"):
        train(tmp_path / "head", features=tmp_path / "one")


@METHODS
def test_a_fine_tuned_model_starts_from_the_head_that_it_has_outgrown(method, tmp_path):
    tuned = transformers.AutoModelForCausalLM.from_pretrained(target())
    tuned.model.layers[0].mlp.down_proj.weight.data *= 1.05
    with pytest.raises(ModelError, match=r"another weight version.*allow_other_weights"):
        LLM(tuned, speculative_config={"model": head(method)})
    config = {"model": head(method), "allow_other_weights": True, "num_speculative_tokens": 3}
    assert run(tuned, greedy(40), speculative_config=config).speculation.tokens_per_pass > 1.2
    forerun.collect(tuned, prompts(100, 2), out=tmp_path / "f", method=method, max_tokens=40)
    given = {"method": method, "features": tmp_path / "f", "steps": 1, "init": head(method)}
    assert forerun.train(tuned, out=tmp_path / "head", options=OPTIONS, **given).history[0].tokens_per_pass > 1.2
    with pytest.raises(ModelError, match=r"reads the layers \[0, 1, 3\]"):
        forerun.train(tuned, out=tmp_path / "other", options=OPTIONS, layer_ids=[0], **given)
    with pytest.raises(ModelError, match="cannot start from head"):
        forerun.train(tuned, out=tmp_path / "other", options={"intermediate_size": 8}, **given)


def test_long_sequences_come_in_pieces_that_supervise_each_token_once():
    batch = next(forerun.read_features(store()))
    pieces, tokens = list(examples_of(batch, 12)), batch.manifest.token_map.selected_tokens
    assert max(len(one.tokens) for one in pieces) == 12 and not any(one.supervised[-1] for one in pieces)
    assert torch.cat([one.tokens[1:][one.supervised[:-1]] for one in pieces]).tolist() == [
        one.target_token_id for one in tokens
    ]
    assert torch.equal(torch.cat([one.final for one in pieces]), batch.load().features)


class Linear(forerun.Trainer):
    """Another package's method, which reads only the output layer's input."""

    @classmethod
    def taps(cls, num_layers):
        return ()

    def __init__(self, setup):
        self.module = nn.Linear(40, len(setup.output))

    def attempt(self, batch):
        anchors = (batch.supervised & batch.supervised.roll(1)).nonzero()[:, 0]
        logits = self.module(batch.final[anchors - 1])
        loss = functional.cross_entropy(logits, batch.tokens[anchors + 1], reduction="sum") / max(len(anchors), 1)
        return forerun.Attempt(loss, anchors, logits.argmax(1, keepdim=True))

    def config(self):
        return {"kind": "linear"}


def test_another_packages_trainer_uses_the_same_loop_and_schema_1_serves_only_a_method_without_taps(tmp_path):
    given = {"method": "linear", "plugins": [plugin(linear=Linear)], "num_speculative_tokens": 1}
    assert train(tmp_path / "head", steps=60, options={}, **given).best.tokens_per_pass > 1.2
    assert weights(tmp_path / "head").keys() == {"weight", "bias"}
    vime_batch(folder := tmp_path / "vime", (model := build()).lm_head.weight.detach())
    given |= {"features": folder, "held_out": shutil.copytree(folder, tmp_path / "copy"), "steps": 2}
    assert forerun.train(model, out=tmp_path / "second", **given).history[-1].tokens > 0
    with pytest.raises(FeatureError, match="head snapshot is not the output layer"):
        forerun.train(build(seed=1), out=tmp_path / "third", **given)
    with pytest.raises(FeatureError, match="holds only the output layer's input"):
        forerun.train(model, method="eagle3", features=folder, out=tmp_path / "third")


@pytest.mark.filterwarnings("error:Mismatch dtype")
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_head_wide_enough_for_bfloat16_learns_from_a_store_in_float16(tmp_path, method):
    model, store = build(hidden_size=256, vocab_size=128).half(), tmp_path / "features"
    forerun.collect(model, prompts(20, 0), out=store, method=method, max_tokens=12, feature_dtype="float16")
    given = {"steps": 8, "batch_tokens": 128, "learning_rate": 0.003}
    history = forerun.train(model, method=method, features=store, out=tmp_path / "head", **given).history
    assert history[-1].training_loss < history[1].training_loss - 0.2


def test_a_model_of_another_family_gets_a_head_too(tmp_path):
    model = build("gpt2", intermediate_size="omit", num_key_value_heads="omit", head_dim="omit")
    forerun.collect(model, [ids([token]) for token in range(64)], out=tmp_path / "f", method="eagle3", max_tokens=30)
    forerun.train(model, method="eagle3", features=tmp_path / "f", out=tmp_path / "head", steps=40, **QUICK)
    llm = LLM(model, speculative_config={"model": tmp_path / "head", "num_speculative_tokens": 3})
    results = llm.generate([ids([token, 1]) for token in range(8)], greedy(28))
    assert results[0].outputs == run(model, greedy(28), ids([0, 1])).outputs
    assert llm.engine.stats.speculation.tokens_per_pass > 1.2
