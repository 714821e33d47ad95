"""The target's 4-bit copy, which drafts in the target's own KV cache."""

import pytest
import torch
from gemmas import GEMMAS

import forerun
from forerun import LLM, ConfigError, ModelError, SamplingParams
from forerun.kernels.cpu import CpuKernels
from forerun.kernels.quantised import round_to
from support import PLAIN, PROMPT, SMOL, build, greedy, ids, plugin

WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}  # so that rows are whole blocks of 32
SELF = {"method": "self_draft", "num_speculative_tokens": 6}
KINDS = {"llama": ("llama", {"attention_bias": True}), "gemma3": GEMMAS["3"], "gemma4": GEMMAS["4 small"]}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_rounded_matrix_is_nearer_than_q4_0_and_nearest_on_the_inputs_that_matter(dtype):
    torch.manual_seed(0)
    kernels, weight, bias = CpuKernels(), torch.randn(37, 96).to(dtype), torch.randn(37)
    weight[3], weight[4, :32] = 0, 1e-7
    importance = torch.where(torch.arange(96) % 16 == 0, 100.0, 1.0)
    out = torch.empty(96, 37)
    errors = []
    for weights in (torch.ones(96), importance):
        kernels.linear(torch.eye(96), kernels.in_4_bits(kernels.pack(weight, bias), weights), out)
        errors.append(((out - bias).T - weight.float()).square().mean(0))
    usual = (round_to("q4_0", weight).widen() - weight.float()).square().mean()
    assert errors[0].mean() < 0.9 * usual and errors[1][::16].mean() < 0.6 * errors[0][::16].mean()


@pytest.mark.parametrize("kind", KINDS)
def test_it_changes_no_bit_in_batches_under_preemption_and_from_cached_pages(kind):
    model = build(KINDS[kind][0], **WIDE | KINDS[kind][1])
    embeds = {"prompt_embeds": torch.randn(5, 64)}
    prompts = [ids(PROMPT * 4), ids(PROMPT * 4 + [7]), ids([3]), ids(PROMPT) if kind == "gemma4" else embeds]
    params = [greedy(40, logprobs=2), SamplingParams(seed=1, n=2, temperature=0.7, max_tokens=30, logprobs=2)] * 2
    expected = [one.outputs for one in LLM(model, speculative_config=PLAIN).generate(prompts, params)]
    for config, settings in (
        (SELF, {"kv_cache_tokens": 112}),
        ({"method": ["suffix", "self_draft"]}, {"max_num_seqs": 1}),
    ):
        llm = LLM(model, speculative_config=config, **settings)
        assert [one.outputs for one in llm.generate(prompts, params)] == expected
        stats = llm.engine.stats
        assert not stats.speculation.proposer_faults and stats.prefix_cache_hits
        assert config != SELF or (stats.preemptions and stats.speculation.tokens_per_pass > 2)


def test_a_copy_that_is_exact_is_always_right_whether_or_not_its_guesses_are():
    """No row of this model is a whole block, so nothing is rounded."""
    llm = LLM(build(), speculative_config=SELF)
    for params in (greedy(43), SamplingParams(seed=2, max_tokens=43)):
        for count in (1, 2):
            for result in llm.generate([ids(PROMPT * 3)] * count, params):
                assert result.speculation.tokens_per_pass == 7


def test_a_plugin_that_writes_rubbish_in_the_targets_kv_costs_only_its_drafts():
    class Scribbler(forerun.TensorProposer):
        needs = forerun.Needs(target_kv=True, lookahead=20, max_context=100)

        def __init__(self, setup):
            self.model = setup.target

        def draft(self, frontier, state):
            rows = len(frontier.slots) * (count := frontier.width + 20)
            self.model.run(frontier.place(0, count), torch.arange(rows))
            return forerun.Draft(frontier.limits[:, None].expand(-1, frontier.width), frontier.limits)

    model, prompts = build(), [ids(PROMPT * 4), ids(PROMPT * 4 + [7])]
    config = {"method": "scribbler", "num_speculative_tokens": 3}
    results = LLM(model, plugins=[plugin(scribbler=Scribbler)], speculative_config=config).generate(
        prompts, greedy(logprobs=1)
    )
    expected = LLM(model, speculative_config=PLAIN).generate(prompts, greedy(logprobs=1))
    assert [one.outputs for one in results] == [one.outputs for one in expected] and results[0].speculation.drafted


@pytest.mark.parametrize(
    "model, settings, reason",
    [
        (("llama", {}), {"quantization": "q8_0"}, "quantised already"),
        (("llama", {}), {"kernels": "reference"}, "on the cpu kernels"),
        (GEMMAS["4 with everything"], {}, "experts"),
    ],
)
def test_a_target_that_cannot_be_copied_is_refused_with_the_reason(model, settings, reason):
    with pytest.raises((ModelError, ConfigError), match=f"cannot be copied in 4 bits, as .*{reason}"):
        LLM(build(model[0], **model[1]), speculative_config=SELF, **settings)


def test_it_is_mostly_right_for_a_real_model():
    with LLM(SMOL, speculative_config=SELF) as llm:
        [result] = llm.chat([{"role": "user", "content": "Explain how tides work."}], greedy(24))
    assert result.speculation.tokens_per_pass > 3


def test_it_joins_the_default_only_for_a_model_that_is_large_enough_and_not_quantised():
    large = build(hidden_size=2048, num_hidden_layers=5, intermediate_size=32, head_dim=8)
    for model, settings, joins in ((large, {}, True), (large, {"quantization": "q8_0"}, False), (build(), {}, False)):
        [result] = LLM(model, speculative_config={"num_speculative_tokens": 3}, **settings).generate(ids(), greedy(4))
        assert ("self_draft" in result.speculation.by_proposer) == joins
