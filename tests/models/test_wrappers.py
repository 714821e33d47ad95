"""A language model that is saved inside a vision wrapper gives the wrapper's text, and no image is taken."""

import functools
import json

import pytest
import torch
import transformers
from gemmas import gemma
from hybrids import hybrid
from safetensors.torch import load_file, save_file

import forerun
from forerun import LLM, RequestError
from support import PLAIN, PROMPT, assert_matches, build, byte_tokenizer, greedy, ids, run, save, tiny

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURES = TOWER | {"image_size": 8, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 40}
AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 1, 1]}}
WRAPPERS = {
    "qwen3.5": ("qwen3_5", lambda: hybrid("qwen3_5_text"), QWEN_TOWER),
    "qwen2.5-vl": ("qwen2_5_vl", lambda: build("qwen2", **AXES), QWEN_TOWER),
    "qwen3-vl": ("qwen3_vl", lambda: build("qwen3", **AXES), QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "gemma3": ("gemma3", lambda: gemma("3"), PICTURES),
    "gemma4": ("gemma4", lambda: gemma("4 small"), TOWER | {"num_key_value_heads": 2, "head_dim": 8}),
    "mistral3": ("mistral3", lambda: tiny("mistral"), PICTURES | {"model_type": "pixtral"}),
    "llava": ("llava", lambda: tiny(vocab_size=257), PICTURES | {"model_type": "clip_vision_model"}),
    "llava, not native": ("llava", lambda: tiny("olmo2"), PICTURES | {"model_type": "clip_vision_model"}),
}
PARTS_ONLY = "{% for m in messages %}<{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}>{% endfor %}"


@functools.cache
def wrapped(name):
    kind, make, tower = WRAPPERS[name]
    text = (language := make()).config
    settings = {"text_config": text.to_dict(), "vision_config": tower, "tie_word_embeddings": text.tie_word_embeddings}
    if kind.startswith("qwen"):
        del settings["text_config"]["model_type"]
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    return model


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", WRAPPERS)
def test_text_is_the_wrappers_own_under_old_and_new_names_and_no_tower_is_read(name, tmp_path, caplog):
    model, params = wrapped(name), greedy(8, logprobs=2)
    assert_matches(run(model, params), model, PROMPT, 8)
    for original in (True, False):
        folder = save(tmp_path / str(original), model, save_original_format=original)
        tensors = load_file(path := f"{folder}/model.safetensors")
        assert any("vis" in key for key in tensors)
        unreadable = torch.zeros(1, dtype=torch.int8)
        tensors = {key: (unreadable if "vis" in key else one).clone() for key, one in tensors.items()}
        save_file(tensors | {"mtp.fc.weight": unreadable}, path)
        assert_matches(run(folder, params), model, PROMPT, 8)
    assert not [record for record in caplog.records if record.name == "forerun"]


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("mistral3", {"rope_theta": 30.0}, {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0}}),
        ("gemma3", {"text_config": {"sliding_window": 3}}, {"sliding_window": 3}),
        (
            "gemma3",
            {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
            {
                "rope_parameters": {
                    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1000.0},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
                }
            },
        ),
    ],
)
def test_overrides_reach_the_language_model(name, changes, expected, tmp_path):
    folder, params = save(tmp_path, wrapped(name)), greedy(8, logprobs=2)
    found = run(folder, params, hf_overrides=changes)
    assert found.outputs != run(folder, params).outputs
    edit(path := tmp_path / "config.json", text_config=json.loads(path.read_text())["text_config"] | expected)
    assert_matches(found, transformers.AutoModelForImageTextToText.from_pretrained(folder), PROMPT, 8)


def test_an_override_keeps_the_rest_of_a_config_that_is_stored_flat(tmp_path):
    folder, params = save(tmp_path, wrapped("qwen2.5-vl")), greedy(4, logprobs=1)
    expected = run(folder, params, hf_overrides={"rms_norm_eps": 0.5}).outputs
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config.pop("text_config") | config))
    assert run(folder, params, hf_overrides={"rms_norm_eps": 0.5}).outputs == expected != run(folder, params).outputs


def test_the_processors_template_and_the_wrappers_stop_tokens_are_found_and_images_are_refused(tmp_path):
    (tokenizer := byte_tokenizer()).chat_template = None
    folder = save(tmp_path, wrapped("llava"), tokenizer)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    (tmp_path / "generation_config.json").unlink()
    tokens = run(folder, greedy(4)).outputs[0].token_ids
    edit(tmp_path / "config.json", eos_token_id=[tokens[0]])
    with LLM(folder, speculative_config=PLAIN) as llm:
        assert llm.generate(ids() | {"multi_modal_data": {}}, greedy(4))[0].outputs[0].token_ids == tokens[:1]
        assert llm.chat([{"role": "user", "content": "hi"}], greedy(1))[0].prompt == "<hi>"
        with pytest.raises(RequestError, match="not images"):
            llm.chat([{"role": "user", "content": [{"type": "text", "text": "hi"}, {"type": "image"}]}])
        with pytest.raises(RequestError, match=r"not images.*drop 'multi_modal_data'"):
            llm.generate({"prompt": "hi", "multi_modal_data": {"image": object()}})


@pytest.mark.parametrize(("name", "marks"), [("qwen3.5", "mm_token_type_ids"), ("gemma3", "token_type_ids")])
def test_custom_generate_takes_what_a_processor_gives_for_text_and_refuses_other_marks_and_positions(name, marks):
    tokens = torch.tensor([[0, 0, *PROMPT[:4]], PROMPT[1:7]])
    batch = {"input_ids": tokens, "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6]), marks: tokens * 0}
    plain = functools.partial(wrapped(name).generate, **batch, max_new_tokens=4, do_sample=False, pad_token_id=0)
    ours = functools.partial(plain, custom_generate=forerun.custom_generate)
    assert torch.equal(ours(), plain())
    for key, value in {marks: tokens * 0 + 1, "position_ids": torch.arange(1, 7).expand(4, 2, -1)}.items():
        with pytest.raises(forerun.ConfigError, match=f"cannot honour '{key}'"):
            ours(**{key: value})


def test_custom_generate_refuses_an_image_and_token_types_that_have_an_embedding():
    tokens, ours = torch.tensor([PROMPT]), {"max_new_tokens": 1, "custom_generate": forerun.custom_generate}
    image = {"pixel_values": torch.zeros(4, 1536), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    with pytest.raises(forerun.ConfigError, match="cannot honour images"):
        wrapped("qwen3.5").generate(tokens, **image, **ours)
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1)).eval()
    with pytest.raises(forerun.ConfigError, match="cannot honour 'token_type_ids'"):
        gpt2.generate(tokens, token_type_ids=tokens * 0, **ours)
