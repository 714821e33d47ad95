"""The model's own text: written once, kept on disk, and shown to proposers."""

import itertools
import shutil
import time

import pytest
import torch

import forerun
from forerun import LLM
from support import WHOLE, build, byte_tokenizer, greedy, logits_of, plugin, save, tiny


def warmed(model, cache, **settings):
    """The samples that a proposer is shown."""
    shown = []

    class Learner(forerun.Proposer):
        needs = forerun.Needs(warm_up=True)

        def warm_up(self, samples):
            shown.extend(samples)

    config, plugins = {"method": "learner"}, [plugin(learner=Learner)]
    with LLM(model, speculative_config=config, plugins=plugins, cache_dir=cache, **settings) as llm:
        assert llm.engine.stats.speculation.target_passes == llm.engine.stats.kv_tokens_used == 0
    return shown


def stamps(cache):
    return {path.name: path.stat().st_mtime_ns for path in cache.iterdir()}


def test_samples_hold_the_models_own_predictions_and_leave_no_trace(text_model, tmp_path):
    samples = warmed(text_model, tmp_path / "cache", trace=tmp_path / "trace", max_num_seqs=1, max_num_batched_tokens=9)
    assert sum(len(sample.likeliest) for sample in samples) >= 257 and not (tmp_path / "trace").read_text()
    for sample in samples[:3]:
        expected = logits_of(build(vocab_size=257), list(sample.tokens[:-1]))[sample.prompt_length - 1 :].softmax(1)
        for row, likeliest in zip(expected, sample.likeliest, strict=True):
            assert likeliest[0][0] == row.argmax()
            assert [chance for _, chance in likeliest] == pytest.approx(
                [float(row[token]) for token, _ in likeliest], abs=1e-4
            )


def test_it_is_written_once_for_each_model(text_model, tmp_path):
    first, before = warmed(text_model, cache := tmp_path / "cache"), stamps(cache)
    assert warmed(text_model, cache) == first and stamps(cache) == before
    assert warmed(shutil.copytree(text_model, tmp_path / "renamed"), cache) == first and stamps(cache) == before
    tuned, folder = build(vocab_size=257, eos_token_id=256), tmp_path / "model"
    for written in (2, 3):  # the same name and config, with other weights
        tuned.model.layers[1].mlp.down_proj.weight.data += 0.1
        assert warmed(save(folder, tuned, byte_tokenizer()), cache) != first and len(stamps(cache)) == written
    for written in (4, 5):
        tuned.model.norm.weight.data += 0.1
        assert warmed(tuned, cache, tokenizer=byte_tokenizer()) and len(stamps(cache)) == written


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-50] + bytes([data[-50] ^ 1]) + data[-49:]]
)
def test_a_damaged_file_is_written_again(text_model, tmp_path, damage, caplog):
    first = warmed(text_model, tmp_path)
    [path] = tmp_path.iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert warmed(text_model, tmp_path) == first and "is damaged" in caplog.text and path.read_bytes() == whole


def test_it_can_be_skipped_and_is_when_it_could_not_be_kept_or_has_no_tokenizer(text_model, tmp_path, caplog):
    assert not warmed(text_model, tmp_path, warm_up=False) and not warmed(tiny(), tmp_path) and not stamps(tmp_path)
    assert not caplog.text
    (tmp_path / "file").touch()
    assert not warmed(text_model, tmp_path / "file" / "cache") and "set cache_dir" in caplog.text


@pytest.mark.parametrize("step", [3, 11])
def test_a_slow_model_stops_within_the_minute(text_model, tmp_path, monkeypatch, step):
    clock = itertools.count(0, step)
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    assert warmed(text_model, tmp_path) and next(clock) - step <= 60


def test_recycle_drafts_better_for_it_and_the_text_is_the_same(tmp_path):
    model = build(vocab_size=257)
    with torch.no_grad():  # a token then mostly decides the next, so a little text teaches a lot
        model.model.embed_tokens.weight *= 30
        model.lm_head.weight[40:] = 0
        model.lm_head.weight *= 3
    folder, config = save(tmp_path, model, byte_tokenizer()), {"method": "recycle", **WHOLE}
    cold, warm = (LLM(folder, speculative_config=config, warm_up=on).generate("a", greedy(12))[0] for on in (0, 1))
    assert warm.outputs == cold.outputs and warm.speculation.accepted > cold.speculation.accepted
