"""However a checkpoint was saved, it gives the tokens that transformers gives from the same folder."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from forerun import LLM, ModelError
from support import PROMPT, baseline, build, byte_tokenizer, greedy, run, save, tiny
from training_support import edit

WEIGHTS, TABLE, HEAD = "model.safetensors", "model.embed_tokens.weight", "lm_head.weight"
SPARE = {
    "v_head.summary.weight": torch.ones(1, 40),
    "model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(3),
    "lm_head.bias": torch.arange(64.0),
}
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def negated(state):
    return {name: -tensor for name, tensor in state.items()}


def shards(state, pattern):
    halves = {pattern.format(half): dict(list(state.items())[half::2]) for half in (0, 1)}
    return halves, {"metadata": {}, "weight_map": {name: file for file, half in halves.items() for name in half}}


def pickled_shards_beside_a_stale_one(state):
    halves, index = shards(state, "pytorch_model-{}.bin")
    return halves | {"pytorch_model.bin.index.json": index, "pytorch_model-9.bin": negated(state)}


def sharded_variant(state):
    halves, index = shards(state, "model.fp16-0000{}-of-00002.safetensors")
    return halves | {"model.safetensors.index.fp16.json": index}


def without(state, left_out):
    return {name: tensor for name, tensor in state.items() if name != left_out}


def renamed(state, old, new):
    return {name.replace(old, new, 1): tensor for name, tensor in state.items()}


def write(folder, model, files, **config):
    model.config.save_pretrained(folder)
    edit(folder / "config.json", **config)
    for name, content in files({name: tensor.clone() for name, tensor in model.state_dict().items()}).items():
        if isinstance(content, str) or name.endswith(".json"):
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        else:
            (torch.save if name.endswith(".bin") else save_file)(content, folder / name)
    return folder


def whole(state):
    return {WEIGHTS: state}


TIED = {"tie_word_embeddings": True}
OLD_ROPE = {"rope_parameters": None, "rope_theta": 77, "rope_scaling": {"type": "linear", "factor": 2}}
LAYOUTS = {
    "pickled shards": (pickled_shards_beside_a_stale_one, {}),
    "a pickle with other values": (lambda s: {"pytorch_model.bin": s | {"step": 3, "model._extra_state": None}}, {}),
    "a file named by the config": (
        lambda s: {"new.safetensors": s, WEIGHTS: negated(s)},
        {"transformers_weights": "new.safetensors"},
    ),
    "the base model alone": (lambda s: whole(renamed(without(s, HEAD), "model.", "")), TIED),
    "a doubled prefix": (lambda s: whole(renamed(s, "", "model.")), {}),
    "tied, as the output layer": (lambda s: whole(without(s, TABLE)), TIED),
    "tied, but stored apart": (lambda s: whole(s | {HEAD: s[HEAD].flip(0)}), TIED),
    "spare tensors": (lambda s: whole(s | SPARE), {}),
    "mixed dtypes": (lambda s: whole({k: s[k].to(DTYPES[n % 4]) for n, k in enumerate(s)}), {"dtype": "float16"}),
    "old keys": (whole, OLD_ROPE | {"dtype": None, "torch_dtype": "auto"}),
    "keys for training": (whole, {"return_dict": False, "attn_implementation": "flash_attention_2"}),
    "an empty generation config": (lambda s: whole(s) | {"generation_config.json": ""}, {}),
}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("llama", layout) for layout in LAYOUTS),
        ("olmo2", "keys for training"),
        ("olmo2", "a file named by the config"),
    ],
)
def test_a_saved_layout_gives_transformers_tokens(family, layout, tmp_path):
    files, config = LAYOUTS[layout]
    write(tmp_path, tiny(family), files, **config)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "return_dict": True}
    expected = baseline(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options), PROMPT, 8)[0]
    assert run(tmp_path, greedy(8)).outputs[0].token_ids == expected


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize("files", [sharded_variant, lambda s: whole(renamed(s, "", "module._orig_mod."))])
def test_a_lone_variant_and_wrapped_names_give_the_tokens_of_the_model_that_was_saved(family, files, tmp_path):
    folder = write(tmp_path, tiny(family), files)
    assert run(folder, greedy(8)).outputs[0].token_ids == baseline(tiny(family), PROMPT, 8)[0]


def test_what_is_left_out_is_named_and_a_model_in_memory_never_loses_a_part(tmp_path, caplog):
    write(tmp_path, tiny(), lambda s: whole(s) | {"adapter_config.json": {"r": 8}})
    shallow = run(tmp_path, greedy(8), hf_overrides={"num_hidden_layers": 1}).outputs[0].token_ids
    assert (
        shallow == baseline(transformers.LlamaForCausalLM.from_pretrained(tmp_path, num_hidden_layers=1), PROMPT, 8)[0]
    )
    assert "stores 'layers.1.input_layernorm.weight' (9 such" in caplog.text and "PEFT adapter" in caplog.text
    caplog.clear()
    transformers.LlamaConfig.from_pretrained(tmp_path, num_hidden_layers=1).save_pretrained(tmp_path)
    assert run(tmp_path, greedy(8)).outputs[0].token_ids == shallow
    assert "stores 'layers.1.input_layernorm.weight' (9 such" in caplog.text
    model = build()
    model.value_head = torch.nn.Linear(40, 1)
    assert run(model, greedy(8)).outputs[0].token_ids == baseline(model, PROMPT, 8)[0]
    model.lm_head.bias = torch.nn.Parameter(torch.ones(64))
    with pytest.raises(ModelError, match=r"unknown tensor 'lm_head\.bias'"):
        LLM(model)


def test_a_tokenizer_of_plain_bytes_needs_no_vocabulary_file(tmp_path):
    folder = save(tmp_path, tiny(vocab_size=384), transformers.ByT5Tokenizer())
    assert run(folder, greedy(1), "hi").prompt_token_ids == transformers.AutoTokenizer.from_pretrained(folder).encode(
        "hi"
    )


CUSTOM = {"auto_map": {"AutoTokenizer": ["code.Own", None]}, "tokenizer_class": "Own"}


@pytest.mark.parametrize(
    ("family", "files", "config", "message"),
    [
        ("llama", lambda s: {"pytorch_model.bin": {"code": shutil.copy}}, {}, "cannot be read safely"),
        ("olmo2", lambda s: {"pytorch_model.bin": "version https://git-lfs.github.com/spec/v1"}, {}, "git lfs pull"),
        ("olmo2", whole, {"vocab_size": 60}, r"stores 'lm_head.weight' as \[64, 40\], but needs \[60, 40\]"),
        ("llama", whole, {"hidden_size": "wide"}, "'hidden_size' expected int"),
        ("llama", whole, {"model_type": None}, "has no model_type"),
        ("llama", lambda s: {"model.a.safetensors": s, "model.b.safetensors": s}, {}, "variants a, b; keep only one"),
        ("llama", lambda s: whole(s) | {"tokenizer.model": "?"}, {}, "pip install sentencepiece"),
    ],
)
def test_a_refusal_names_no_other_librarys_option(family, files, config, message, tmp_path):
    with pytest.raises(ModelError, match=message) as caught:
        LLM(write(tmp_path, tiny(family), files, **config))
    assert not any(option in str(caught.value) for option in ("weights_only", "ignore_mismatched", "\n"))


def test_an_adapter_and_a_tokenizer_with_its_own_code_are_refused_with_the_way_out(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "tiny/base"}')
    with pytest.raises(ModelError, match="only a PEFT adapter for 'tiny/base'; merge it"):
        LLM(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer_config.json", **CUSTOM)
    with pytest.raises(ModelError, match="needs code from the checkpoint, which is never run; set `tokenizer`"):
        LLM(tiny(), tokenizer=tmp_path)
