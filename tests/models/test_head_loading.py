"""Heads load strictly both ways, and a head of a kind that is not supported is refused by name."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM, ConfigError, ModelError
from oracles import specforge_eagle3, speculators_dflash, speculators_eagle3, zlab_dflash
from support import greedy, read_trace, run, tiny

BUILDERS = {
    "flat": lambda folder: specforge_eagle3(folder, target(), (), fc_norm=True),
    "eagle": lambda folder: speculators_eagle3(folder, target(), (), "qwen3", norm_before_fc=True),
    "z-lab": lambda folder: zlab_dflash(folder, target(), (2, 6)),
    "dflash": lambda folder: speculators_dflash(folder, target(), (2, 6)),
}


def target(**overrides):
    return tiny("qwen3", **{"num_hidden_layers": 8} | overrides)


def edit(folder, config=None, tensors=None):
    """Change keys and tensors. None removes one, and a table is merged."""
    old = json.loads((folder / "config.json").read_text())
    merged = {
        key: old.get(key, {}) | value if isinstance(value, dict) else value for key, value in (config or {}).items()
    }
    (folder / "config.json").write_text(json.dumps({k: v for k, v in (old | merged).items() if v is not None}))
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | (
        tensors or {}
    )
    save_file({name: tensor for name, tensor in stored.items() if tensor is not None}, folder / "model.safetensors")
    return stored


def drafts(folder, **config):
    config = {"model": folder, "num_speculative_tokens": 3, **config}
    run(target(), greedy(), speculative_config=config, trace=folder / "trace")
    return [line["draft"] for line in read_trace(folder / "trace")]


@pytest.mark.parametrize("kind", BUILDERS)
def test_each_missing_tensor_is_named_unless_a_rule_supplies_it_and_an_unknown_one_is_too(kind, tmp_path):
    BUILDERS[kind](tmp_path)
    for name, tensor in edit(tmp_path).items():
        edit(tmp_path, tensors={name: None})
        if name in ("embed_tokens.weight", "lm_head.weight", "t2d"):
            assert any(drafts(tmp_path))
        else:
            with pytest.raises(ModelError, match=f"lacks the tensor '{re.escape(name)}'"):
                drafts(tmp_path)
        edit(tmp_path, tensors={name: tensor})
    edit(tmp_path, tensors={"verifier_norm.weight": torch.ones(3), "layers.0.gate": torch.ones(3)})
    with pytest.raises(ModelError, match=r"unknown tensor 'layers\.0\.gate' \(1 such"):
        drafts(tmp_path)


def test_without_an_output_layer_a_head_takes_the_targets_rows_for_its_vocabulary(tmp_path):
    BUILDERS["eagle"](tmp_path)
    edit(tmp_path, tensors={"lm_head.weight": target().lm_head.weight.data[edit(tmp_path)["t2d"]]})
    expected = drafts(tmp_path)
    edit(tmp_path, tensors={"lm_head.weight": None})
    assert drafts(tmp_path) == expected


@pytest.mark.parametrize("draft_vocabulary", [24, None])
def test_the_original_layout_is_known_by_its_contents_and_no_code_in_it_is_run(tmp_path, draft_vocabulary):
    specforge_eagle3(tmp_path, target(), (), own_embedding=False, draft_vocab_size=draft_vocabulary or 64)
    expected = drafts(tmp_path)
    old = {"rope_parameters": None, "rope_theta": 300, "rope_scaling": None, "draft_vocab_size": draft_vocabulary}
    state = edit(tmp_path, old | {"architectures": ["LlamaForCausalLM"], "auto_map": {"AutoConfig": "code.Config"}})
    (tmp_path / "code.py").write_text("raise SystemExit")
    (tmp_path / "model.safetensors").unlink()
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=bool(draft_vocabulary))
    assert drafts(tmp_path) == drafts(tmp_path, method="eagle3") == expected
    torch.save(
        state | {"fc.weight": re.compile("an object, which a pickle may build with any code")},
        tmp_path / "pytorch_model.bin",
    )
    with pytest.raises(ModelError, match="is damaged"):
        drafts(tmp_path)


def test_either_prefix_loads_and_defaults_and_overrides_are_as_documented(tmp_path):
    speculators_eagle3(tmp_path, target(), (), norm_before_residual=True, eagle_aux_hidden_state_layer_ids=[1, 3, 6])
    expected, state = drafts(tmp_path), edit(tmp_path)
    renamed = dict.fromkeys(state) | {name.replace("layers.0.", "midlayer."): tensor for name, tensor in state.items()}
    edit(
        tmp_path, {"norm_before_residual": None, "eagle_aux_hidden_state_layer_ids": None, "logit_scale": 0.5}, renamed
    )
    assert drafts(tmp_path, layer_ids=[1, 3, 6]) == expected != drafts(tmp_path)


def test_vllms_keys_for_dflashs_masks_mean_what_the_authors_keys_do(tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention"] * 2}
    for theirs, vllms in (
        ({"is_causal": True}, {"causal": True}),
        (sliding | {"is_causal": False}, {"use_swa": True, "swa_window_size": 3}),
    ):
        zlab_dflash(tmp_path, target(), (2, 6), **theirs)
        expected = drafts(tmp_path)
        zlab_dflash(tmp_path, target(), (2, 6))
        assert drafts(tmp_path) != expected
        edit(tmp_path, {"dflash_config": vllms})
        assert drafts(tmp_path) == expected


def test_a_flat_config_may_name_the_targets_type_and_doubtful_keys_get_a_warning(tmp_path, caplog):
    BUILDERS["flat"](tmp_path)
    expected = drafts(tmp_path)
    edit(tmp_path, {"model_type": "qwen3"})
    assert drafts(tmp_path) == expected and not caplog.text
    edit(
        tmp_path,
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}, "layer_types": ["sliding_attention"]},
    )
    assert (
        drafts(tmp_path) == expected
        and "set layer_ids to [3, 5, 6]" in caplog.text
        and "no sliding_window" in caplog.text
    )


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("kind", "config", "tensors", "message"),
    [
        ("z-lab", {"dflash_config": {"conv_group_size": 8}}, {}, "lacks the tensor 'layers.0.attention_conv"),
        ("z-lab", {"architectures": ["DFlash2DraftModel"]}, {}, "conv_group_size of 16, which does not divide"),
        ("z-lab", {}, {"layers.0.mlp_conv.base_kernel": ONE}, "unknown tensor 'layers.0.mlp_conv"),
        ("dflash", {"speculators_model_type": "dspark"}, {}, "lacks the tensor 'markov_head"),
        ("z-lab", {"markov_rank": 4, "markov_head_type": "rnn_hidden"}, {}, "'markov_head_type'"),
        ("z-lab", {"markov_rank": 4, "selector_rank": 4}, {}, "a mixture of DFlash2 and DSpark"),
        ("z-lab", {"architectures": ["K3DSparkModel"], "model_type": "k3_dspark"}, {}, "made of k3_dspark layers"),
        ("z-lab", {}, {"confidence_head.weight": ONE}, "unknown tensor 'confidence_head"),
        ("dflash", {"speculators_model_type": "dspine", "architectures": None}, {}, "a DSpine head"),
        ("z-lab", {"dflash_config": {"projector_type": "domino"}}, {}, "a Domino head"),
        ("z-lab", {"architectures": ["LiLiCorrDraftModel"]}, {}, "a LiLiCorr head"),
        ("dflash", {"speculators_model_type": "xpress", "architectures": None}, {}, "an XPress head"),
        ("z-lab", {"architectures": ["DFlashLagunaForCausalLM"]}, {}, "Laguna"),
        ("z-lab", {"dflash_config": {"attention_sink_bias": True}}, {}, "attention_sink_bias"),
        ("z-lab", {"attention_value_scale": 0.7}, {}, "attention_value_scale"),
        ("z-lab", {"is_neox_style": False}, {}, "is_neox_style"),
        ("z-lab", {"dflash_config": {"attention_mode": "mla"}}, {}, "attention_mode = 'mla'"),
        ("z-lab", {"rope_parameters": {"partial_rotary_factor": 0.5}}, {}, "partial_rotary_factor"),
        ("z-lab", {}, {"layers.0.self_attn.qkv_proj.weight": ONE}, "fused qkv_proj"),
        ("eagle", {"speculators_model_type": "peagle"}, {}, "a P-EAGLE head"),
        ("flat", {}, {"mask_hidden": ONE}, "a P-EAGLE head"),
        ("flat", {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, {}, "latent attention"),
        ("flat", {"eagle_config": {"use_aux_hidden_state": False}}, {}, "without taps"),
        ("flat", {}, {"midlayer.hidden_norm.weight": None, "norm.weight": None}, "an EAGLE 1 or 2 head"),
        ("flat", {"fc_norm": False}, {}, "unknown tensor 'fc_norm.0.weight'"),
        ("flat", {"intermediate_size": 50}, {}, r"gate_proj.weight' as torch.float32 \[48, 40\].*\[50, 40\]"),
        ("flat", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, {}, "another depth"),
        ("flat", {"eagle_aux_hidden_state_layer_ids": "all"}, {}, "cannot be used.*valid list"),
        ("flat", {"hidden_act": "relu2"}, {}, "'hidden_act'"),
        ("flat", {"num_attention_heads": None}, {}, "'num_attention_heads' is required"),
        ("flat", {"rope_parameters": {"rope_type": "novel"}}, {}, "rotary settings"),
        ("flat", {"quantization_config": {"bits": 4}}, {}, "is quantised"),
        ("flat", {}, {"norm.weight": torch.ones(40).to(torch.float8_e4m3fn)}, "is quantised"),
        ("flat", {}, {"d2t": torch.zeros(24)}, "'d2t' as torch.float32.*whole numbers"),
        ("flat", {}, {"d2t": torch.arange(24) * 2}, "it must hold offsets"),
        ("flat", {}, {"t2d": torch.arange(64) < 24}, "disagree"),
        ("flat", {}, {"norm.weight": torch.full((40,), math.nan)}, "NaN or infinity in 'norm.weight'"),
        ("z-lab", {"dflash_config": {"mask_token_id": None}}, {}, "'mask_token_id' is required"),
        ("z-lab", {"dflash_config": {"mask_token_id": 64}}, {}, "outside the vocabulary"),
        ("dflash", {"aux_hidden_state_layer_ids": None}, {}, "set the option 'layer_ids'"),
        ("dflash", {"transformer_layer_config": 3}, {}, "cannot be used"),
    ],
)
def test_a_relative_or_a_damaged_head_is_refused_by_name(kind, config, tensors, message, tmp_path):
    BUILDERS[kind](tmp_path)
    edit(tmp_path, config, tensors)
    with pytest.raises(ModelError, match=message):
        drafts(tmp_path)


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        *((kind, {"hidden_size": 24}, "hidden size of 40, but .* has 24") for kind in BUILDERS),
        *((kind, {"vocab_size": 72}, "vocabulary of 64, but .* has 72") for kind in BUILDERS),
        ("z-lab", {"num_hidden_layers": 9}, "depth of 8, but .* has 9"),
        ("dflash", {"num_hidden_layers": 2}, "another depth"),
    ],
)
def test_a_head_for_another_target_is_refused_before_its_weights_are_needed(kind, overrides, message, tmp_path):
    BUILDERS[kind](tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=message):
        LLM(target(**overrides), speculative_config={"model": tmp_path})


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("z-lab", {"num_speculative_tokens": 6}, "at most 5"),
        ("z-lab", {"method": "eagle3"}, "another method"),
        ("flat", {"method": "draft_model"}, "is a head, not a whole language model"),
        ("z-lab", {"method": "draft_model"}, "is a head, not a whole language model"),
        ("flat", {"layer_ids": [1, 2, 99]}, "correct the option 'layer_ids'"),
        ("flat", {"method": "dflash"}, "an EAGLE head"),
        ("z-lab", {"method": "dspark"}, "set 'method' to 'dflash'"),
        ("flat", {"tree_top_k": 2, "draft_sample_method": "probabilistic"}, "never sampled"),
        ("flat", {"tree_depth": 2}, "needs a tree_top_k"),
        ("flat", {"tree_top_k": 25}, "vocabulary of 24"),
        ("flat", {"tree_top_k": 2, "tree_depth": 2, "num_speculative_tokens": 7}, "fewer than the 7 nodes"),
        ("flat", {"tree_top_k": 2, "rejection_sample_method": "block"}, "drafts trees"),
    ],
)
def test_options_that_a_head_cannot_honour_are_refused(kind, config, message, tmp_path):
    BUILDERS[kind](tmp_path)
    with pytest.raises((ConfigError, ModelError), match=message):
        drafts(tmp_path, **config)


def test_a_mask_embedding_a_whole_model_and_a_shallow_target_are_refused(tmp_path):
    BUILDERS["z-lab"](tmp_path)
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(ModelError, match=r"mask_embedding\.pt"):
        drafts(tmp_path)
    with pytest.raises(ModelError, match="a whole language model"):
        LLM(target(), speculative_config={"method": "eagle3", "model": target()})
    BUILDERS["flat"](tmp_path)
    with pytest.raises(ModelError, match="depth 6; set the option 'layer_ids'"):
        LLM(target(num_hidden_layers=6), speculative_config={"model": tmp_path})


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_head_loads_in_sixteen_bits_or_from_its_config_alone(kind, tmp_path):
    BUILDERS[kind](tmp_path)
    state = edit(tmp_path)
    edit(tmp_path, tensors={name: x.bfloat16().float() for name, x in state.items() if x.is_floating_point()})
    expected = drafts(tmp_path)
    edit(tmp_path, tensors={name: x.bfloat16() for name, x in state.items() if x.is_floating_point()})
    assert drafts(tmp_path) == expected
    rounded = drafts(tmp_path, quantization="int8")
    assert sum(ours[:1] == theirs[:1] for ours, theirs in zip(rounded, expected, strict=False)) > 0.7 * len(expected)
    (tmp_path / "model.safetensors").unlink()
    config = {"model": tmp_path, "num_speculative_tokens": 2}
    counts = run(target().config, greedy(), load_format="dummy", speculative_config=config).speculation
    assert counts.drafted > 0 == counts.proposer_faults
