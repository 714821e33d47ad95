"""MTP heads and assistants against transformers. A wrong head gives the right text, so these compare drafts."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from test_heads import SAMPLED, spying, steered, traced
from torch.testing import assert_close
from transformers import AutoConfig, Qwen3_5Config

from forerun import LLM, ForerunError, SamplingParams
from forerun.plugins.mtp import Mtp
from mtp_heads import TARGETS, with_assistant, with_inner_head
from quantised_files import FORMATS, SIZES, rewrite
from support import PROMPT, byte_tokenizer, greedy, ids, run, tiny

CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 3}
ASSISTANTS = {
    "assistant": {"tie_word_embeddings": False},
    "small assistant": CLUSTERS
    | {"target_only": {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 64}},
    "unified assistant": {
        "family": "gemma4_unified",
        "both": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    },
}
BOTH = ["qwen3_5_moe_text", "small assistant"]


def make(name, folder, **more):
    """The target's folder, the head's options, and `predict`."""
    if name in TARGETS:
        return str(folder), {"method": "mtp", "model": None}, with_inner_head(folder, name, **more)[1]
    return str(folder / "target"), {"model": folder}, with_assistant(folder, **ASSISTANTS[name] | more)[1]


def warned(caplog):
    return [one.message for one in caplog.records if one.name == "forerun"]


def logits_at_every_step(tmp_path, model, config, params, **settings):
    seen, config = [], config | SAMPLED | {"method": "spy"}
    lines = traced(tmp_path, model, config, [ids()], params, plugins=spying(Mtp, seen), **settings)
    return [(tokens, line, torch.stack(logits)) for (_, tokens, line), logits in zip(lines, seen, strict=True)]


@pytest.mark.parametrize("name", [*TARGETS, *ASSISTANTS])
def test_draft_logits_are_transformers_at_every_step(name, tmp_path, caplog):
    model, config, predict = make(name, tmp_path)
    params = steered(predict, PROMPT, 3, 14)
    steps = logits_at_every_step(tmp_path, model, config, params)
    assert {0, 1, 3} <= {line["accepted"] for _, line, _ in steps}
    for tokens, line, logits in steps:
        assert_close(logits, predict(tokens, line["draft"]), atol=2e-4, rtol=0)
    assert [line for _, line, _ in steps] == [line for *_, line in traced(tmp_path, model, config, [ids()], params)]
    assert not warned(caplog)


@pytest.mark.parametrize("name", BOTH)
def test_the_answer_keeps_its_bits_and_drafts_stay_right_in_chunks_batches_preemption_and_cache_hits(name, tmp_path):
    model, config, predict = make(name, tmp_path)
    params = SamplingParams(n=3, seed=0, temperature=3, max_tokens=24, logprobs=2)
    prompt, tight = ids(PROMPT * 4), {"max_num_batched_tokens": 11, "kv_cache_tokens": 96}
    result = run(model, params, prompt, speculative_config=config | SAMPLED | {"num_speculative_tokens": 3}, **tight)
    assert result.outputs == run(model, params, prompt).outputs
    assert result.speculation.accepted > 0 == result.speculation.proposer_faults
    lines = traced(tmp_path, model, config, [prompt, ids(PROMPT[::-1] * 3), prompt], greedy(24), **tight)
    assert all(line["draft"] == predict(tokens, line["draft"]).argmax(1).tolist() for _, tokens, line in lines[::5])


def test_after_an_ascii_token_only_the_leading_ids_are_scored(tmp_path):
    model, config, predict = make("qwen3", tmp_path, vocab_size=257)
    (tokenizer := byte_tokenizer()).save_pretrained(model)
    kinds = set()
    for tokens, line, logits in logits_at_every_step(
        tmp_path, model, config | {"draft_vocab_size": 48}, SamplingParams(seed=0, temperature=9, max_tokens=12)
    ):
        expected = predict(tokens, line["draft"])
        for row, before in zip(expected, [tokens[-1], *line["draft"]], strict=False):
            kinds.add(short := tokenizer.decode([before]).isascii() and tokenizer.decode([before]).isprintable())
            row[48:] = -torch.inf if short else row[48:]
        assert_close(logits, expected, atol=2e-4, rtol=0)
    assert kinds == {False, True}


@pytest.mark.parametrize(("quantization", "acceptance"), [(None, "greedy"), ("q8_0", "rejection")])
def test_the_default_drafts_with_the_checkpoints_own_head(quantization, acceptance, tmp_path, caplog):
    model, _, predict = make("qwen3_5_text", tmp_path, hidden_size=64, intermediate_size=64)
    # As it is published, inside a vision wrapper.
    Qwen3_5Config(text_config=AutoConfig.from_pretrained(model), tie_word_embeddings=True).save_pretrained(model)
    rewrite(tmp_path, lambda all_: {name.replace("model.", "model.language_model."): all_[name] for name in all_})
    config = {"acceptance": acceptance, "num_speculative_tokens": 8}
    with LLM(model, warm_up=False, quantization=quantization, speculative_config=config) as llm:
        [result] = llm.generate([ids()], steered(predict, PROMPT, 3, 25))
        [turn] = llm.generate([ids([*PROMPT, *result.outputs[0].token_ids, 7])], greedy(3))
    assert turn.num_cached_tokens == 32
    assert "mtp" in result.outputs[0].drafted_by and not warned(caplog)


@pytest.mark.parametrize("method", ["mtp", "qwen3_next_mtp", "qwen3_5_mtp"])
def test_vllms_configs_work_and_a_model_without_a_head_can_take_another_checkpoints(method, tmp_path):
    target, predict = with_inner_head(tmp_path, "qwen3")
    params, config = steered(predict, PROMPT, 2, 8), {"method": method, "num_speculative_tokens": 2}
    own = run(str(tmp_path), params, speculative_config=config)
    lent = run(target, params, speculative_config=config | {"model": str(tmp_path)})
    assert own.speculation.accepted == lent.speculation.accepted >= 3


def test_a_head_in_a_quantised_checkpoint_drafts_as_with_the_weights_that_it_means(tmp_path):
    with_inner_head(tmp_path / "quantised", "qwen3", **SIZES)
    shutil.copytree(tmp_path / "quantised", tmp_path / "meant")
    (config, encode), stored, meant = FORMATS["gptq act-order"], {}, {}
    for name, weight in load_file(tmp_path / "meant/model.safetensors").items():
        module = name.removesuffix(".weight")
        torch.manual_seed(0)
        parts, meant[name] = (
            encode(module, weight) if module.endswith(("_proj", "fc")) else ({"weight": weight}, weight)
        )
        stored |= {f"{module}.{part}": one for part, one in parts.items()}
    rewrite(tmp_path / "quantised", lambda _: stored, **config)
    rewrite(tmp_path / "meant", lambda _: meant)
    found, expected = (
        logits_at_every_step(tmp_path, str(tmp_path / name), {"model": None}, greedy(6), kernels="reference")[0][2]
        for name in ("quantised", "meant")
    )
    assert_close(found, expected, atol=1e-3, rtol=0)


def without(part):
    return lambda tensors: {name: one for name, one in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (without("mtp.layers.0.mlp.up_proj"), "lacks the tensor 'mtp.layers.0.mlp.up_proj.weight'"),
        (lambda tensors: tensors | {"mtp.layers.1.norm.weight": torch.ones(3)}, "unknown tensor 'mtp.layers.1"),
        (lambda tensors: tensors | {"mtp.norm.weight": torch.full((40,), torch.nan)}, "NaN"),
        (without("mtp."), "has no MTP head"),
    ],
)
def test_a_damaged_head_is_refused_when_chosen_and_left_out_of_the_default(change, words, tmp_path, caplog):
    model, config, _ = make("qwen3", tmp_path)
    rewrite(tmp_path, change)
    with pytest.raises(ForerunError, match=words):
        LLM(model, speculative_config=config)
    assert len(run(model, greedy(3), speculative_config={}).outputs[0].token_ids) == 3
    assert not warned(caplog) if "no MTP" in words else caplog.text.count(words) == 1


def test_a_head_or_an_assistant_for_another_model_is_refused(tmp_path):
    with_inner_head(tmp_path / "head", "qwen3")
    with_assistant(tmp_path / "assistant")
    other_keys = tiny("qwen3", use_sliding_window=True, sliding_window=4, max_window_layers=1)
    for target, head, words in [
        (tiny(hidden_size=48), "head", "hidden size of 40"),
        (tiny(vocab_size=80), "assistant", "vocabulary of 64"),
        (tiny(), "assistant", "reads a layer of sliding_attention"),
        (other_keys, "assistant", "shape of keys"),
    ]:
        with pytest.raises(ForerunError, match=words):
            LLM(target, speculative_config={"method": "mtp", "model": tmp_path / head})


@pytest.mark.parametrize("name", ["qwen3", "small assistant"])
def test_it_is_captured_in_a_graph_and_drafts_the_same(name, tmp_path, request, caplog):
    small = {"both": {"num_attention_heads": 1, "num_key_value_heads": 1}}
    small |= {"target_only": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}}
    model, config, _ = make(name, tmp_path, **{"num_key_value_heads": 1} if name in TARGETS else small)
    config |= {"num_speculative_tokens": 2}
    arguments = (tmp_path, model, config, [ids([4, 2]), ids()], SamplingParams(seed=0, max_tokens=5))
    expected = traced(*arguments, device="cpu")
    request.getfixturevalue("gpu")
    assert traced(*arguments, device="cuda", max_num_seqs=2, kv_cache_tokens=128) == expected and not warned(caplog)
