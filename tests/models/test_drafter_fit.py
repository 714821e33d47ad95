"""Drafters that differ harmlessly from their target are taken, and a head is checked and replaced at little cost."""

import gc
import hashlib
import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import forerun
from forerun import LLM, ModelError
from forerun.plugins.eagle import Eagle3
from oracles import specforge_eagle3, zlab_dflash
from support import PROMPT, WHOLE, baseline, build, byte_tokenizer, greedy, ids, plugin, run, save, tiny
from training_support import edit, head, target


def with_spares(*names):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(names), special_tokens=True)
    return tokenizer


def assert_drafts(model, drafter, **settings):
    """Returns the counts, having checked the answer and that nothing failed."""
    result = run(model, greedy(12, ignore_eos=True), speculative_config={"model": drafter, **WHOLE}, **settings)
    assert result.outputs[0].token_ids == baseline(model, PROMPT, 12)[0]
    assert result.speculation.drafted > 0 == result.speculation.proposer_faults
    return result.speculation


def test_a_draft_model_with_other_names_for_spare_special_tokens_drafts(tmp_path):
    model, spares = tiny(vocab_size=272), [f"<|reserved_{number}|>" for number in range(12)]
    drafter = save(tmp_path, model, with_spares("<think>", "[TOOL]", *spares[:10]))
    counts = assert_drafts(model, drafter, tokenizer=with_spares(*spares))
    assert counts.accepted == counts.drafted


def test_a_padded_draft_model_drafts_even_if_its_tokenizer_cannot_be_loaded(tmp_path, caplog):
    drafter = save(tmp_path, tiny(vocab_size=320), byte_tokenizer())
    (tmp_path / "tokenizer.json").write_text("{")
    assert_drafts(tiny(vocab_size=257), drafter)
    assert "runs without its tokenizer" in caplog.text


@pytest.mark.parametrize(("size", "method"), [(60, "greedy"), (60, "probabilistic"), (72, "probabilistic")])
def test_a_head_drafts_for_a_target_that_is_padded_otherwise(size, method, tmp_path):
    tokenizer = transformers.GPT2Tokenizer(vocab={f"t{number}": number for number in range(50)}, merges=[])
    model = tiny("qwen3", num_hidden_layers=8, vocab_size=size)
    if method == "greedy":
        zlab_dflash(tmp_path, model, (2, 6))
    else:
        specforge_eagle3(tmp_path, model, (), draft_vocab_size=64)
    config = {"model": tmp_path, "draft_sample_method": method, **WHOLE}
    params = forerun.SamplingParams(seed=0, max_tokens=30, ignore_eos=True)
    result = run(model, params, speculative_config=config, tokenizer=tokenizer)
    assert result.outputs == run(model, params, tokenizer=tokenizer).outputs
    assert result.speculation.drafted > 0 == result.speculation.proposer_faults


def in_memory():
    return transformers.AutoModelForCausalLM.from_pretrained(target())


def test_a_trained_head_serves_its_weights_under_another_tokenizer_config_or_padding(caplog):
    trained = head("eagle3", 8)
    assert_drafts(model := in_memory(), trained, tokenizer=with_spares("<think>"))
    LLM(target(), speculative_config={"model": trained}, hf_overrides={"rope_theta": 5000.0})
    assert "on these weights with another config" in caplog.text
    model.resize_token_embeddings(264, mean_resizing=False)
    with pytest.raises(ModelError, match=r"another weight version.*allow_other_weights"):
        LLM(model, speculative_config={"model": trained})
    LLM(model, speculative_config={"model": trained, "allow_other_weights": True})
    with pytest.raises(ModelError, match="another model config"):
        LLM(
            build(vocab_size=257, num_hidden_layers=4),
            speculative_config={"model": trained, "allow_other_weights": True},
        )


def share_hashed(monkeypatch, model, trained):
    """How much of the target is hashed to start with a head, and to replace it."""
    hashed, sha256 = [], hashlib.sha256

    class Counting:
        def __init__(self, *data):
            self.digest = sha256(*data)
            self.hexdigest = self.digest.hexdigest

        def update(self, data):
            hashed.append(len(data))
            self.digest.update(data)

    with monkeypatch.context() as patch:
        patch.setattr(hashlib, "sha256", Counting)
        LLM(model, speculative_config={"model": trained}).replace_head(trained)
    return sum(hashed) / (Path(target()) / "model.safetensors").stat().st_size


def test_starting_with_a_head_hashes_a_small_part_of_the_target(monkeypatch):
    assert 0 < share_hashed(monkeypatch, target(), head("eagle3", 8)) < 0.05


def as_first_released(folder, tmp_path):
    config = Path(shutil.copytree(folder, tmp_path / "old")) / "config.json"
    table = json.loads(config.read_text())
    del table["forerun_target_sample"]
    config.write_text(json.dumps(table))
    return config.parent


def test_a_head_with_no_sample_has_the_target_hashed_only_until_it_is_known_to_match(monkeypatch, tmp_path):
    old, folder = as_first_released(head("eagle3", 8), tmp_path), shutil.copytree(target(), tmp_path / "model")
    for model in (folder, in_memory()):
        assert share_hashed(monkeypatch, model, old) > 0.9
        assert share_hashed(monkeypatch, model, old) < 0.1
    model.lm_head.weight.data[1, 0] += 1  # which the sample misses
    save(folder, model)
    with pytest.raises(ModelError, match="another weight version"):
        LLM(folder, speculative_config={"model": old})


def test_a_later_head_is_checked_against_the_weights_that_were_loaded(tmp_path, caplog):
    trained = head("eagle3", 8)
    old, model = as_first_released(trained, tmp_path), in_memory()
    with pytest.raises(ModelError, match="another weight version"):
        LLM(target(1), speculative_config={"model": old})
    edit((foreign := shutil.copytree(trained, tmp_path / "foreign")) / "config.json", forerun_target_sample="0")
    llm = LLM(model, speculative_config={"model": trained})
    model.lm_head.weight.data += 1
    llm.replace_head(trained)
    with pytest.raises(ModelError, match="another weight version"):
        llm.replace_head(foreign)
    assert not caplog.text
    llm.replace_head(old)
    assert "taken on trust" in caplog.text
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def head_in_memory(folder):
    module = torch.nn.Module()
    module.config = transformers.LlamaConfig.from_json_file(f"{folder}/config.json")
    module.state_dict = lambda: load_file(f"{folder}/model.safetensors")
    return module


def test_a_revision_beside_a_head_in_memory_or_in_a_folder_is_refused():
    trained = head("eagle3", 8)
    llm = LLM(target(), speculative_config={"model": head_in_memory(trained)})
    for given in (head_in_memory(trained), trained):
        for method in ("eagle3", None):
            with pytest.raises(ModelError, match="has no revisions; drop 'revision'"):
                LLM(target(), speculative_config={"model": given, "revision": "v2", "method": method})
        with pytest.raises(ModelError, match="has no revisions; drop 'revision'"):
            llm.replace_head(given, revision="v2")


def test_each_replaced_head_is_freed_without_a_garbage_collection(tmp_path):
    alive = weakref.WeakSet()

    class Watched(Eagle3):
        def __init__(self, setup):
            super().__init__(setup)
            alive.update([self, self._network])

    trained = head("eagle3", 8)
    alive.add(first := head_in_memory(trained))
    config = {"method": "watched", "model": first, **WHOLE}
    llm = LLM(target(), speculative_config=config, plugins=[plugin(watched=Watched)])
    del first, config
    edit((longer := shutil.copytree(trained, tmp_path / "longer")) / "config.json", max_position_embeddings=4096)
    gc.disable()
    try:
        for new in (trained, longer, trained):
            assert llm.generate([ids()], greedy(6))[0].speculation.drafted
            llm.replace_head(new)
            assert len(alive) == 2
    finally:
        gc.enable()
