"""Models with recurrent layers give transformers' answer, and the same bits however they are run."""

import functools
import random

import pytest
import torch
import transformers
from hybrids import HYBRIDS, hybrid

import forerun
from forerun import LLM, Engine, SamplingParams
from forerun.core.attention.kv_cache import bytes_per_token
from forerun.core.attention.states import StateRoom, bytes_per_state
from forerun.core.models.native.families import qwen3_5
from forerun.kernels.reference import ReferenceKernels
from support import PLAIN, PROMPT, Branching, Oracle, build, drain, greedy, ids, logits_of, oracle, plugin, run, save

LONG = random.Random(0).choices(range(64), k=90)  # transformers reads it in two chunks
each_family = pytest.mark.parametrize("family", HYBRIDS)
each_kind = pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])


def assert_agrees(result, model, tolerance=2e-3):
    tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
    expected = logits_of(model, tokens[:-1]).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    found = torch.tensor([row[token].logprob for row, token in zip(rows, tokens[1:], strict=True)])
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@each_family
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_saved_model_gives_transformers_logprobs(family, kernels, tmp_path, caplog):
    model, params = hybrid(family), greedy(10, logprobs=0, prompt_logprobs=0)
    assert_agrees(run(save(tmp_path, model), params, ids(LONG), kernels=kernels, max_num_batched_tokens=37), model)
    assert "no use for" not in caplog.text


@each_family
def test_trees_chunks_batches_preemption_and_cache_hits_keep_every_bit(family):
    model, rng = hybrid(family), random.Random(family)
    prompts = {
        name: ids(LONG[: rng.choice([0, 16, 35])] + rng.choices(range(64), k=rng.randint(1, 9))) for name in "abcdef"
    }
    params = {name: SamplingParams(seed=ord(name), max_tokens=30, logprobs=2, n=1 + (name == "c")) for name in prompts}
    with LLM(model, speculative_config=PLAIN, max_num_seqs=1, enable_prefix_caching=False) as solo:
        expected = {name: solo.generate(prompts[name], params[name])[0].outputs for name in prompts}
    answers = {(name, one.index): one.token_ids for name, outputs in expected.items() for one in outputs}
    preemptions = hits = 0
    for rows, tokens, nodes, trees in [(7, 2000, 5, True), (200, 112, 12, True), (24, 96, 3, False)]:
        limits = {"max_num_batched_tokens": rows, "kv_cache_tokens": tokens, "max_num_seqs": 4}
        engine = Engine(model, **limits, **oracle(answers, nodes, right=None, trees=trees))
        for name in prompts:
            engine.add_request(name, prompts[name], params[name])
        assert {name: result.outputs for name, result in drain(engine).items()} == expected
        assert engine.stats.speculation.accepted > 20
        preemptions, hits = preemptions + engine.stats.preemptions, hits + engine.stats.prefix_cache_hits
    assert preemptions and hits


class Scripted(Oracle):
    """Its drafts are right for three tokens, then missing, then all wrong. The right path is never the first."""

    turn = 0

    def draft(self, slot, position, limit):
        self.turn += 1
        truth = [*self.options.answers[position + 1 - self.admissions[slot].prompt_length :], 0, 0, 0]
        wrong = (truth[0] + 1) % self.vocab_size
        drafts = [([wrong] * 4, [-1, 0, 1, 2]), ([wrong, *truth[:3]], [-1, -1, 1, 2]), ([], [])]
        return tuple(part[:limit] for part in drafts[self.turn % 3])


@each_family
@pytest.mark.parametrize("length", [1, 5, 20])  # 5 is one token more than a draft
def test_accepting_three_then_no_draft_then_rejecting_all_keeps_every_bit(family, length):
    model, params, prompt = hybrid(family), greedy(25, logprobs=2), ids(LONG[:length])
    expected = run(model, params, prompt).outputs
    config = oracle(expected[0].token_ids, trees=True)["speculative_config"]
    result = run(model, params, prompt, speculative_config=config, plugins=[plugin(oracle=Scripted)])
    assert result.outputs == expected and result.speculation.accepted == 12


@each_kind
@pytest.mark.parametrize("method", ["draft_model", "branching"])
def test_a_hybrid_that_drafts_for_itself_is_always_right(family, method):
    model, params = hybrid(family), SamplingParams(temperature=0, max_tokens=1 + 4 * 6, logprobs=1)
    config = {"method": method, "model": model, "num_speculative_tokens": 3 if method == "draft_model" else 6}
    with LLM(model, speculative_config=config, plugins=[plugin(branching=Branching)], max_num_batched_tokens=20) as llm:
        for _ in range(2):  # the second finds the first's pages
            [result] = llm.generate(ids(LONG[:40]), params)
            assert result.outputs == run(model, params, ids(LONG[:40])).outputs
            assert result.speculation.accepted >= 17 and not result.speculation.proposer_faults


@each_kind
@pytest.mark.parametrize("drafts", [False, True])
def test_work_that_is_queued_ahead_or_stands_in_changes_nothing(family, drafts, request):
    model = hybrid(family)
    prompts = [ids(LONG[start : start + 9]) for start in range(5)]
    params = [greedy(9 + 4 * index, logprobs=1, stop_token_ids=[index]) for index in range(5)]
    with LLM(model, speculative_config=PLAIN) as llm:
        expected = [result.outputs for result in llm.generate(prompts, params)]
    counts = request.getfixturevalue("regions")
    config = {"model": model, "num_speculative_tokens": 3} if drafts else PLAIN
    with LLM(model, speculative_config=config, max_num_seqs=3, max_num_batched_tokens=16, warm_up=True) as llm:
        counts.clear()
        assert [result.outputs for result in llm.generate(prompts, params)] == expected
        totals = llm.engine.stats.speculation
    assert bool(counts["_draft_ahead"]) == drafts and totals.accepted >= 0.8 * totals.drafted


def test_replayed_graphs_give_the_bits_of_a_plain_run(gpu):
    sizes = {"num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_hidden_layers": 2}
    sizes["layer_types"] = ["linear_attention", "full_attention"]
    model = build("qwen3_5_text", **HYBRIDS["qwen3_5_text"] | sizes)
    settings = {"device": "cuda", "dtype": "float32", "batch_invariant": True, "max_num_seqs": 1, "kv_cache_tokens": 32}
    generate = functools.partial(run, model, greedy(9, logprobs=0, prompt_logprobs=0), ids(PROMPT[:2]), **settings)
    with pytest.importorskip("triton_interpreter").ordered_dots():
        assert_agrees(plain := generate(), model)
        drafted = generate(**oracle(plain.outputs[0].token_ids, 2, right=1, trees=True))
    assert drafted.outputs == plain.outputs and drafted.speculation.accepted


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_next", 3), ("lfm2", 2)])
def test_ranks_keep_every_bit(family, ranks):
    """Of three ranks, two share a key head."""
    model, params = hybrid(family), greedy(20, logprobs=2)
    expected = run(model, params, ids(LONG[:40])).outputs
    with LLM(model, tensor_parallel_size=ranks, **oracle(expected[0].token_ids, 6, trees=True)) as llm:
        for _ in range(2):
            [result] = llm.generate(ids(LONG[:40]), params)
            assert result.outputs == expected and result.speculation.accepted > 5


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "lfm2"])
def test_quantised_weights_stay_near_and_keep_every_bit(family):
    sizes = {"moe_intermediate_size": 32} if family == "qwen3_next" else {}
    model, params = hybrid(family, hidden_size=64, **sizes), greedy(20, logprobs=0, prompt_logprobs=0)
    plain = run(model, params, quantization="q8_0")
    exact = run(model, params).prompt_logprobs
    errors = [
        abs(a[one].logprob - b[one].logprob)
        for one, a, b in zip(PROMPT, plain.prompt_logprobs, exact, strict=True)
        if a
    ]
    assert 0 < sum(errors) / len(errors) < 0.15
    drafted = run(model, params, quantization="q8_0", **oracle(plain.outputs[0].token_ids, 6, trees=True))
    assert drafted.outputs == plain.outputs and drafted.speculation.accepted > 5


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_a_model_in_its_vision_wrapper_gives_the_wrappers_logprobs(kind, tmp_path):
    language = hybrid(f"{kind}_text")
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 40}
    config = transformers.AutoConfig.for_model(kind, text_config=language.config.to_dict(), vision_config=tower)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    assert_agrees(run(save(tmp_path, model), greedy(5, logprobs=0, prompt_logprobs=0)), model)


@each_kind
def test_generate_and_collect_give_what_transformers_does(family, tmp_path):
    model, prompt = hybrid(family), torch.tensor([PROMPT])
    settings = {"observers": {"collect": {"out": tmp_path, "layer_ids": [1, 2], "feature_dtype": "float32"}}}
    expected = model.generate(prompt, max_new_tokens=12, do_sample=False)
    found = model.generate(prompt, max_new_tokens=12, do_sample=False, custom_generate=forerun.custom_generate)
    assert torch.equal(found, expected)
    run(model, greedy(12), **settings, **oracle(expected[0, len(PROMPT) :].tolist(), trees=True))
    [batch] = forerun.read_features(tmp_path)
    states = torch.cat(model(expected[:, :-1], output_hidden_states=True).hidden_states[1:3], 2)[0]
    torch.testing.assert_close(batch.load().taps[: len(states)], states, atol=1e-3, rtol=1e-3)


def test_a_hybrid_with_a_hook_is_refused():
    model = build("qwen3_5_text", **HYBRIDS["qwen3_5_text"])
    model.model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(forerun.ModelError, match=r"recurrent state.*no hooks"):
        LLM(model)


def test_a_tree_of_32_nodes_takes_less_than_one_state_at_the_smallest_published_shape():
    config = transformers.Qwen3_5TextConfig(num_hidden_layers=24, num_key_value_heads=2, linear_num_value_heads=16)
    shapes, kernels = qwen3_5.describe(config).kv_layers(), ReferenceKernels(torch.device("cpu"), torch.float32)
    plain, drafting = (bytes_per_state(shapes, StateRoom(nodes), kernels) for nodes in (0, 32))
    state = 18 * 16 * 128 * 128 * 4
    assert drafting - plain + 32 * bytes_per_token(shapes, kernels) < state < plain < 1.1 * state
