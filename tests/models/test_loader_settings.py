"""The settings, under vLLM's names, that change which config, tokenizer and sampling defaults a model loads with."""

import json
import shutil

import pytest
import torch
import transformers

from forerun import LLM, ConfigError, ContextLengthError, ModelError, RequestError
from forerun.core.config.settings import load_settings
from forerun.core.registry.plugin_set import load_target
from support import PLAIN, PROMPT, baseline, build, byte_tokenizer, greedy, ids, run, save, tiny

HELLO = [{"role": "user", "content": "hi"}]
TEMPLATE = "{% for m in messages %}\n<é>{{ m.content }}{% endfor %}"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def loaded(model, **settings):
    return load_target(load_settings(None, {"model": model, **settings})).model


@pytest.fixture
def folder(text_model, tmp_path):
    return shutil.copytree(text_model, tmp_path / "model")


def write_generation_config(folder, **table):
    (folder / "generation_config.json").write_text(json.dumps(table))


@pytest.mark.parametrize(
    ("stored", "settings", "expected"),
    [
        ({"do_sample": True, "top_k": 1, "max_new_tokens": 7, "num_beams": 1}, {}, {"top_k": 1, "max_tokens": 7}),
        ({"temperature": 0.6, "top_p": None}, {}, {"temperature": 0.6}),
        ({"do_sample": False, "temperature": 0.6}, {}, {"temperature": 0}),
        ({"do_sample": False}, {"override_generation_config": {"temperature": 0.5}}, {"temperature": 0.5}),
        ({"do_sample": False}, {"override_generation_config": {"do_sample": True}}, {}),
        ({"top_k": 1}, {"generation_config": "vllm"}, {}),
        ({"top_k": 1}, {"generation_config": "none", "override_generation_config": {"min_p": 0.1}}, {"min_p": 0.1}),
        ({"top_k": 1, "top_p": 0.5}, {"override_generation_config": '{"top_k": null}'}, {"top_p": 0.5}),
    ],
)
def test_sampling_defaults_come_from_the_generation_config(folder, stored, settings, expected):
    write_generation_config(folder, **stored)
    assert loaded(folder, **settings).sampling_defaults == expected


def test_a_default_length_yields_to_the_context():
    model = build()
    model.generation_config.update(max_new_tokens=6)
    with LLM(model, max_model_len=12, speculative_config=PLAIN) as llm:
        results = llm.generate([ids([5] * 2), ids([5] * 9)])
        assert [len(result.outputs[0].token_ids) for result in results] == [6, 3]
        with pytest.raises(ContextLengthError, match="shorten the prompt"):
            llm.generate([ids([5] * 12)])


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_the_config_of_a_model_that_has_been_saved_gives_random_weights(family, tmp_path):
    (model := build(family).bfloat16()).save_pretrained(tmp_path)
    assert loaded(model.config, load_format="dummy").weight_dtype == torch.bfloat16


def test_defaults_and_stop_tokens_come_from_a_model_in_memory_or_another_folder(folder, caplog):
    model = build()
    model.generation_config.update(do_sample=True, top_k=3, eos_token_id=[4, 5])
    assert loaded(model).sampling_defaults == {"top_k": 3}
    assert loaded(model, generation_config="none").eos_ids == {4, 5}
    write_generation_config(folder, top_p=1.5, repetition_penalty=1.1, eos_token_id=6)
    other = loaded(model, generation_config=str(folder))
    assert (other.sampling_defaults, other.eos_ids) == ({"repetition_penalty": 1.1}, {6})
    assert "is left out: sampling parameter 'top_p'" in caplog.text


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16", "json"])
def test_a_chat_template_is_text_or_a_file_as_users_save_it(encoding, tmp_path):
    path = tmp_path / ("template.json" if encoding == "json" else "template.jinja")
    if encoding == "json":
        path.write_text(json.dumps({"chat_template": TEMPLATE}))
    else:
        path.write_text(TEMPLATE, encoding, newline="\r\n")
    tokenizer, template = byte_tokenizer(), str(path) if encoding else TEMPLATE
    with LLM(tiny(vocab_size=257), tokenizer=tokenizer, chat_template=template, speculative_config=PLAIN) as llm:
        assert llm.chat(HELLO, greedy(1))[0].prompt_token_ids == tokenizer.encode("<é>hi")
    assert tokenizer.chat_template == byte_tokenizer().chat_template


def test_without_its_tokenizer_a_model_takes_ids_and_never_reads_the_tokenizers_files(folder):
    (folder / "tokenizer.json").write_text("{")
    assert run(folder, greedy(3), skip_tokenizer_init=True).outputs[0].text == ""
    with pytest.raises(RequestError, match="needs a tokenizer"):
        run(folder, greedy(3), "hi", skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("family", "overrides", "rope"),
    [
        ("llama", {"rope_scaling": YARN}, YARN),
        ("llama", {"rope_parameters": YARN, "max_position_embeddings": 128}, YARN),
        ("olmo2", {"rope_theta": 7.0}, {"rope_theta": 7.0}),
    ],
)
def test_config_overrides_give_the_tokens_of_a_model_saved_with_them(family, overrides, rope, tmp_path):
    own = {"rope_type": "default", "rope_theta": 50.0}
    folder = save(tmp_path, build(family, rope_parameters=dict(own)))
    expected = baseline(build(family, rope_parameters=own | rope), PROMPT, 20)[0]
    assert run(folder, greedy(), hf_overrides=overrides).outputs[0].token_ids == expected
    assert run(folder, greedy()).outputs[0].token_ids != expected


def test_overrides_reach_a_config_in_memory_and_leave_it_as_it_was():
    config = transformers.Qwen3Config.from_dict(tiny("qwen3").config.to_dict())
    model = loaded(config, load_format="dummy", hf_overrides={"num_hidden_layers": 1, "max_position_embeddings": 999})
    assert (model.num_layers, model.max_context, config.num_hidden_layers) == (1, 999, 2)
    with pytest.raises(ModelError, match="hf_overrides cannot change it"):
        loaded(tiny(), hf_overrides={"rope_theta": 7.0})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat_template": "chatml.jinga"}, "cannot read chat template chatml.jinga"),
        ({"chat_template": "{% for m in messages %}"}, "line 1 is not valid Jinja"),
        ({"chat_template": TEMPLATE, "skip_tokenizer_init": True}, "needs a tokenizer"),
        ({"generation_config": "./no/such/folder"}, "expected auto, none or a folder"),
        ({"override_generation_config": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"override_generation_config": {"top_p": 2}}, "'top_p'.*less than or equal to 1"),
        ({"hf_overrides": {"rope_thetta": 5}}, "did you mean 'rope_theta'"),
        ({"hf_overrides": {"hidden_size": "wide"}}, "do not make a valid config"),
        ({"tokenizer_revision": "v2"}, "has no revisions; drop 'tokenizer_revision'"),
        ({"tokenizer": byte_tokenizer(), "tokenizer_revision": "v2"}, "in memory has no revisions"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(text_model, settings, message):
    with pytest.raises((ConfigError, ModelError), match=message):
        loaded(text_model, **settings)
