"""Target models against transformers in float32."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from forerun import LLM, ConfigError, ModelError, RequestError
from support import (
    PLAIN,
    PROMPT,
    SMOL,
    assert_matches,
    baseline,
    build,
    greedy,
    ids,
    logits_of,
    oracle,
    run,
    save,
    tiny,
)

ALTERNATING = ["sliding_attention", "full_attention"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
NO_GROUPS = {"num_key_value_heads": "omit", "head_dim": "omit"}


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}


FAMILIES = {
    "llama": ("llama", {}),
    "llama with biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama 3 rope": ("llama", rope("llama3", **LLAMA3)),
    "llama with gelu": ("llama", {"hidden_act": "gelu"}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3 with yarn": ("qwen3", rope("yarn", factor=4.0, original_max_position_embeddings=32)),
    "gemma2": ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", {"sliding_window": 6, "layer_types": ALTERNATING}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, **NO_GROUPS}),
    "gpt_neox": ("gpt_neox", {"hidden_size": 64, **NO_GROUPS}),
    "gpt_oss": ("gpt_oss", {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "granite": ("granite", {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.4}),
    "opt": ("opt", {"ffn_dim": 56, "word_embed_proj_dim": 24, **NO_GROUPS}),
    "phi3": ("phi3", {"sliding_window": 7}),
    "olmo2": ("olmo2", {}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "qwen2_moe": ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 12, **EXPERTS}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_transformers_tokens_and_logprobs_through_trees_and_chunks(name, tmp_path):
    family, overrides = FAMILIES[name]
    model = build(family, **overrides)
    answer, params = baseline(model, PROMPT, 30)[0], greedy(30, logprobs=3)
    with torch.no_grad():
        embeds = {"prompt_embeds": model.get_input_embeddings()(torch.tensor(PROMPT))}
    assert_matches(run(save(tmp_path, model), params), model, PROMPT, 30)
    for kernels in ("cpu", "reference"):
        with LLM(model, kernels=kernels, max_num_batched_tokens=13, **oracle(answer, 6, trees=True)) as llm:
            for result in llm.generate([ids(), embeds], params):
                assert result.speculation.accepted > 5
                assert_matches(result, model, PROMPT, 30)


def test_shared_keys_and_per_layer_embeddings_also_run_on_transformers_code_from_ids_alone():
    per_layer = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
    layers = {"num_hidden_layers": 4, "layer_types": ALTERNATING * 2, "sliding_window": 6}
    model = build("gemma4_text", head_dim=8, global_head_dim=16, hidden_activation="relu", **layers, **per_layer)
    drafting = oracle(baseline(model, PROMPT, 20)[0], trees=True)
    assert_matches(run(model, greedy(logprobs=2), **drafting), model, PROMPT, 20)
    with pytest.raises(RequestError, match="pass prompt_token_ids"):
        run(model, greedy(), {"prompt_embeds": torch.zeros(3, 40)})


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_published_models_give_transformers_tokens_and_logprobs(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = "One, two, three, four, five, six. " * 3 + "One, two,"
    result = run(
        name,
        greedy(24, logprobs=3, ignore_eos=True),
        text,
        speculative_config={"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 2},
    )
    assert result.speculation.accepted > 0
    assert_matches(result, model, result.prompt_token_ids, 24)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert result.prompt_token_ids == tokenizer.encode(text)
    assert result.outputs[0].text == tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_weights_are_computed_with_in_float32(family, dtype, tmp_path):
    folder = save(tmp_path, build(family).to(getattr(torch, dtype)))
    widened = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    stored = run(folder, greedy(logprobs=2))
    assert_matches(stored, widened, PROMPT, 20)
    assert run(tiny(family), greedy(logprobs=2), dtype=dtype).outputs == stored.outputs


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_model_in_memory_is_left_as_it_was(family):
    model = build(family).double().train()
    config, before = copy.deepcopy(model.config.to_dict()), logits_of(model, PROMPT)
    assert run(model, greedy(5)).outputs[0].token_ids == baseline(model, PROMPT, 5)[0]
    assert model.training and model.dtype == torch.float64 and model.config.to_dict() == config
    assert torch.equal(logits_of(model, PROMPT), before)


@pytest.mark.parametrize("layer", ["model.layers.0", "model.layers.1.mlp.down_proj"])
def test_a_users_hook_on_a_model_in_memory_is_honoured(layer):
    model = build()
    model.get_submodule(layer).register_forward_hook(lambda _, __, x: x * 0.1 + 1)
    assert_matches(run(model, greedy(logprobs=1)), model, PROMPT, 20)


def test_the_callers_autocast_changes_nothing():
    expected = run(tiny("gemma2"), greedy(logprobs=1)).outputs
    with torch.autocast("cpu"):
        assert run(tiny("gemma2"), greedy(logprobs=1), dtype=torch.float32).outputs == expected


def test_sharded_and_pickled_weights_load(tmp_path):
    expected = run(tiny(), greedy(logprobs=1)).outputs
    assert run(save(tmp_path / "shards", tiny(), max_shard_size="20KB"), greedy(logprobs=1)).outputs == expected
    tiny().config.save_pretrained(tmp_path / "pickled")
    torch.save(tiny().state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    assert run(tmp_path / "pickled", greedy(logprobs=1)).outputs == expected


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("lfm2", {"layer_types": ["conv", "conv"]}),
        ("mamba", {}),
        ("bloom", NO_GROUPS),
        ("bert", NO_GROUPS),
        ("llama4_text", {"attention_chunk_size": 16, "num_local_experts": 2, "intermediate_size_mlp": 56}),
    ],
)
def test_architectures_that_cannot_be_run_exactly_are_refused_by_name(family, overrides):
    with pytest.raises(ModelError, match=f"unsupported architecture '{family}'"):
        LLM(build(family, **overrides))


def test_state_outside_attention_is_found_by_the_probe_whatever_the_model_declares():
    model = build("olmo2")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + x.cumsum(1) * 0.05)
    with pytest.raises(ModelError, match="state outside attention"):
        LLM(model)


def test_dynamic_rope_is_held_to_the_length_where_it_is_fixed():
    model = build(max_position_embeddings=32, **rope("dynamic", factor=4.0))
    assert_matches(run(model, greedy(None, logprobs=1)), model, PROMPT, 32 - len(PROMPT))
    with pytest.raises(ConfigError, match="dynamic"):
        LLM(model, max_model_len=33)


def test_linear_rope_reaches_its_factor_times_as_far():
    model = build(max_position_embeddings=16, **rope("linear", factor=2.0))
    assert_matches(run(model, greedy(None, logprobs=1)), model, PROMPT, 32 - len(PROMPT))


@pytest.mark.parametrize(("family", "turned"), [("phi3", 0.6), ("olmo2", 1.0)])
def test_longrope_takes_its_factors_from_max_model_len_whatever_the_batch(family, turned):
    def model_with(short):
        factors = {"short_factor": [short] * int(5 * turned), "long_factor": [4.0] * int(5 * turned)}
        table = rope("longrope", partial_rotary_factor=turned, original_max_position_embeddings=16, **factors)
        return build(family, original_max_position_embeddings=16, **table)

    model, always_long, params = model_with(1.5), model_with(4.0), greedy(12, logprobs=2)
    assert_matches(run(model, greedy(None, logprobs=1)), model, PROMPT, 16 - len(PROMPT))
    with LLM(model, max_model_len=128, speculative_config=PLAIN) as llm:
        [alone], (beside, far) = llm.generate(ids(), params), llm.generate([ids(), ids(PROMPT * 3)], params)
    assert_matches(alone, always_long, PROMPT, 12)
    assert_matches(beside, always_long, PROMPT, 12)
    assert_matches(far, model, PROMPT * 3, 12)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_missing_tensor_is_named(family, tmp_path):
    folder = save(tmp_path, tiny(family))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for name in [name for name in tensors if ".layers.0." not in name]:
        save_file({key: value for key, value in tensors.items() if key != name}, tmp_path / "model.safetensors")
        with pytest.raises(ModelError, match="lacks the tensor"):
            LLM(folder)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "damage", "message"),
    [
        ("llama", lambda f: edit_config(f, intermediate_size=48), r"gate_proj.weight.*\[56, 40\].*\[48, 40\]"),
        ("llama", lambda f: edit_config(f, vocab_size=10**11), "does not fit: it needs .* GB"),
        ("gemma2", lambda f: edit_config(f, vocab_size=10**11), "does not fit: it needs .* GB"),
        ("llama", lambda f: edit_config(f, model_type="new_thing"), "unsupported architecture 'new_thing'"),
        ("llama", lambda f: edit_config(f, model_type="t5", is_encoder_decoder=True), "unsupported architecture 't5'"),
        ("llama", lambda f: edit_config(f, quantization_config={"quant_method": "hqq"}), "quantised.*hqq"),
        ("llama", lambda f: (f / "config.json").write_text("{"), "config.json is damaged"),
        ("llama", lambda f: (f / "config.json").unlink(), "has no config.json"),
        ("llama", lambda f: (f / "model.safetensors").unlink(), "has no weights"),
        ("llama", lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "is damaged"),
    ],
)
def test_a_bad_checkpoint_gets_one_clear_error(family, damage, message, tmp_path):
    save(tmp_path, tiny(family))
    damage(tmp_path)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


def test_a_path_that_is_not_there_is_named(tmp_path):
    with pytest.raises(ModelError, match="absent' is not a folder"):
        LLM(tmp_path / "absent")


def test_a_model_without_a_tokenizer_refuses_only_what_needs_text(text_model):
    llm = LLM(tiny(), speculative_config=PLAIN)
    for prompt, params in (("hi", greedy()), (ids(), greedy(stop="x")), (ids(), greedy(bad_words=["x"]))):
        with pytest.raises(RequestError, match="needs a tokenizer"):
            llm.generate(prompt, params)
    assert run(tiny(vocab_size=257), greedy(), "hi", tokenizer=text_model).outputs[0].text
