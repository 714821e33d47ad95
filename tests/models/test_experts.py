"""Mixtures of experts on the native back end."""

import pytest
import torch

from forerun import LLM, Engine, ModelError, SamplingParams
from forerun.core.config.settings import load_settings
from forerun.core.models.native.model import NativeModel
from forerun.core.registry.plugin_set import load_target
from quantised_files import rewrite, write
from support import PLAIN, PROMPT, Oracle, build, drain, greedy, ids, logits_of, oracle, plugin, run, save, tiny

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
LOCAL = {"num_local_experts": 5, "num_experts_per_tok": 2}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 24}
WINDOW = {"use_sliding_window": True, "sliding_window": 12}
MODELS = {
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe, sparse": ("qwen3_moe", EXPERTS | WINDOW | {"decoder_sparse_step": 2, "attention_bias": True}),
    "qwen2_moe": ("qwen2_moe", SHARED | WINDOW),
    "mixtral": ("mixtral", LOCAL | {"sliding_window": 9}),
    "gpt_oss": ("gpt_oss", LOCAL | {"sliding_window": 6, "swiglu_limit": 1.5}),
}
LONG = (PROMPT + PROMPT[::-1]) * 2


def model_of(name):
    return tiny(MODELS[name][0], **MODELS[name][1])


def distance(model, reference, prompt=LONG, **settings):
    """The largest error in the logprobs of a prompt that is read in chunks, and of what follows."""
    with LLM(model, speculative_config=PLAIN, max_num_batched_tokens=13, **settings) as llm:
        result = llm.generate([ids(prompt)], greedy(4, logprobs=5, prompt_logprobs=5))[0]
    expected = logits_of(reference, [*prompt, *result.outputs[0].token_ids]).log_softmax(1)
    rows = enumerate([*result.prompt_logprobs[1:], *result.outputs[0].logprobs])
    return max(abs(entry.logprob - float(expected[at, token])) for at, row in rows for token, entry in row.items())


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_transformers_logprobs_from_its_files_and_from_memory(name, tmp_path):
    model = model_of(name)
    target = load_target(load_settings(None, {"model": save(tmp_path, model), "device": "cpu"}))
    assert isinstance(target.model.causal_lm, NativeModel)
    assert distance(tmp_path, model) < 2e-3 and distance(model, model, kernels="reference") < 2e-3


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("quantization", [None, "q4_0"])
def test_trees_chunks_batches_preemption_and_cache_hits_change_no_bit(name, quantization):
    family, sizes = MODELS[name]
    model = tiny(family, **sizes, hidden_size=64, intermediate_size=32)
    prompts = {"a": LONG, "b": [*LONG[:33], 1], "c": PROMPT[:5], "d": [*LONG[:18], 2, 3], "e": LONG}
    params = {key: SamplingParams(seed=ord(key), max_tokens=24, logprobs=3) for key in prompts}
    with LLM(model, quantization=quantization, speculative_config=PLAIN, enable_prefix_caching=False) as solo:
        expected = {key: solo.generate(ids(prompts[key]), params[key])[0].outputs for key in prompts}
    drafting = oracle({(key, 0): one[0].token_ids for key, one in expected.items()}, 7, right=None, trees=True)
    engine = Engine(model, quantization=quantization, max_num_batched_tokens=23, kv_cache_tokens=112, **drafting)
    for key, prompt in prompts.items():
        engine.add_request(key, ids(prompt), params[key])
    results = drain(engine)
    assert {key: one.outputs for key, one in results.items()} == expected
    assert engine.stats.preemptions and engine.stats.speculation.accepted > 20
    assert any(one.num_cached_tokens for one in results.values())


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_hard_orders_of_accepting_and_rejecting_change_no_bit(name):
    class Scripted(Oracle):
        """Accepts three, then has no draft, then is all wrong."""

        def draft(self, slot, position, limit):
            self.turn = getattr(self, "turn", -1) + 1
            self.options.right = 3 * (self.turn % 3 == 0)
            return super().draft(slot, position, limit * (self.turn % 3 != 1))

    model, prompt, params = model_of(name), ids(PROMPT[:5]), greedy(19, logprobs=2)
    expected = run(model, params, prompt).outputs
    drafting = oracle(expected[0].token_ids, 4) | {"plugins": [plugin(oracle=Scripted)]}
    result = run(model, params, prompt, **drafting)
    assert result.outputs == expected and result.speculation.accepted == 9


@pytest.mark.parametrize(
    ("family", "format", "sizes"),
    [
        ("qwen3_moe", "gptq act-order", EXPERTS | {"moe_intermediate_size": 96}),
        ("qwen3_moe", "W4A16 with zero points", EXPERTS),
        ("qwen2_moe", "awq", EXPERTS | {"shared_expert_intermediate_size": 32}),
        ("mixtral", "fp8 per block", LOCAL),
        ("gpt_oss", ({"quant_method": "mxfp4"}, None), LOCAL),
    ],
)
def test_quantised_experts_mean_what_their_formats_say(family, format, sizes, tmp_path):
    folder, reference = write(tmp_path, format, family, **sizes, num_hidden_layers=1)
    assert distance(folder, reference, kernels="reference") < 2e-4
    assert distance(folder, reference, PROMPT[:2]) < 0.1  # it rounds activations, which in time changes a route


def test_fp8_experts_may_be_stacked(tmp_path):
    def stacked(tensors):
        prefix = "model.layers.0.mlp.experts"
        kept = {name: one for name, one in tensors.items() if "experts" not in name}
        for stack, modules in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            for ending in ("", "_scale_inv"):
                each = [torch.cat([tensors[f"{prefix}.{e}.{one}.weight{ending}"] for one in modules]) for e in range(6)]
                kept[f"{prefix}.{stack}{ending}"] = torch.stack(each)
        return kept

    sizes = EXPERTS | {"moe_intermediate_size": 64, "num_hidden_layers": 1}
    folder, reference = write(tmp_path, "fp8 per block", "qwen3_moe", **sizes)
    assert distance(rewrite(folder, stacked), reference, kernels="reference") < 2e-4


def test_an_expert_that_no_row_picks_is_not_used():
    model = build("gpt_oss", **MODELS["gpt_oss"][1])
    for layer in model.model.layers:
        layer.mlp.router.bias.data[1] = -1e4
    expected = run(model, greedy(logprobs=1)).outputs
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj.data[1] = layer.mlp.experts.down_proj.data[1] = torch.nan
    assert run(model, greedy(logprobs=1)).outputs == expected


def test_a_missing_expert_and_a_config_that_picks_too_many_are_refused(tmp_path):
    save(tmp_path, model_of("qwen3_moe"))
    with pytest.raises(ModelError, match="each token 7 of 6 experts"):
        LLM(tmp_path, hf_overrides={"num_experts_per_tok": 7})
    rewrite(tmp_path, lambda tensors: {name: one for name, one in tensors.items() if "experts.4.up" not in name})
    with pytest.raises(ModelError, match=r"lacks the tensor 'layers\.0\.mlp\.experts\.4\.up_proj\.weight'"):
        LLM(tmp_path)


def test_two_ranks_give_the_bits_of_one(tmp_path):
    model, _ = write(tmp_path, "awq", "qwen2_moe", **EXPERTS, shared_expert_intermediate_size=32)
    params, limits = greedy(8, logprobs=3), {"max_num_batched_tokens": 16, "kv_cache_tokens": 96, "warm_up": False}
    expected = run(model, params, ids(LONG), **limits).outputs
    drafting = oracle(expected[0].token_ids, trees=True)
    assert run(model, params, ids(LONG), tensor_parallel_size=2, **limits, **drafting).outputs == expected


def test_a_graph_follows_the_routes_of_each_replay(gpu, monkeypatch):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    model = tiny("qwen2_moe", **SHARED | {"num_experts_per_tok": 2}, num_hidden_layers=1, num_key_value_heads=1)
    expected = run(model, greedy(10, logprobs=1)).outputs[0]
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_tokens": 64, "dtype": "float32"}
    found = run(model, greedy(10, logprobs=1), device="cuda", **limits, **oracle(expected.token_ids, 2, right=0))
    assert found.outputs[0].token_ids == expected.token_ids
    assert found.outputs[0].cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
    assert len(replays) > 3
