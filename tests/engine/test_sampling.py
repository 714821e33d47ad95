"""Each sampling parameter does, with drafts, what transformers' processors or its definition say."""

import math
from collections import Counter

import pytest
import torch
import transformers
from scipy import stats

import forerun
from forerun import LLM, SamplingParams
from support import PLAIN, PROMPT, baseline, byte_tokenizer, forcing, greedy, ids, logits_of, oracle, run, tiny


def through(processor):
    return lambda tokens, logits: processor(torch.tensor([tokens]), logits[None])[0]


def subtracting(amount):
    def process(tokens, logits):
        for token, count in Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= amount(count)
        return logits

    return process


def plain_answer(count=30):
    return baseline(tiny(), PROMPT, count)[0]


@pytest.mark.parametrize(
    ("params", "process"),
    [
        ({"repetition_penalty": 1.8}, through(transformers.RepetitionPenaltyLogitsProcessor(1.8))),
        ({"frequency_penalty": 0.7}, subtracting(lambda count: 0.7 * count)),
        ({"presence_penalty": 1.5}, subtracting(lambda count: 1.5)),
        ({"logit_bias": {7: 3.0}}, through(transformers.SequenceBiasLogitsProcessor([[[7], 3.0]]))),
        (
            {"logits_processors": [transformers.NoRepeatNGramLogitsProcessor(1)]},
            through(transformers.NoRepeatNGramLogitsProcessor(1)),
        ),
    ],
)
@pytest.mark.parametrize("trees", [False, True])
def test_a_processor_changes_drafted_rows_as_it_changes_plain_ones(params, process, trees):
    tokens, _, processed = baseline(tiny(), PROMPT, 30, process)
    assert tokens != plain_answer()
    for drafts in (tokens, plain_answer()):
        settings = oracle(drafts, 6, trees=trees) | {"logprobs_mode": "processed_logits", "max_logprobs": 64}
        [output] = run(tiny(), greedy(30, logprobs=64, **params), **settings).outputs
        assert output.token_ids == tokens
        reported = torch.tensor([[row[token].logprob for token in range(64)] for row in output.logprobs])
        torch.testing.assert_close(reported, processed, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize(
    "cuts", [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"min_p": 0.02, "top_k": 9, "top_p": 0.9}]
)
def test_draws_follow_the_distribution_that_transformers_warpers_give(cuts, kernels):
    warpers = {"min_p": transformers.MinPLogitsWarper, "top_k": transformers.TopKLogitsWarper}
    warpers["top_p"] = transformers.TopPLogitsWarper
    logits = logits_of(tiny(), PROMPT)[-1:] / 1.6
    for name, value in cuts.items():
        logits = warpers[name](value)(None, logits)
    expected = logits[0].double().softmax(0)
    params = SamplingParams(n=1500, seed=0, temperature=1.6, max_tokens=1, logprobs=0, **cuts)
    outputs = run(tiny(), params, kernels=kernels, logprobs_mode="processed_logprobs").outputs
    for [token], [row] in ((output.token_ids, output.logprobs) for output in outputs):
        assert row[token].logprob == pytest.approx(math.log(expected[token]), abs=1e-4)
    counts = torch.tensor([output.token_ids[0] for output in outputs]).bincount(minlength=64)
    assert stats.chisquare(counts[expected > 0], expected[expected > 0] * 1500).pvalue > 1e-3


@pytest.mark.parametrize(
    "acceptance", [{}, {"rejection_sample_method": "standard"}, {"rejection_sample_method": "block"}]
)
def test_a_drafted_token_that_is_biased_away_or_under_the_cut_never_appears(acceptance):
    best = plain_answer(2)[1]
    biased = SamplingParams(n=20, seed=1, max_tokens=12, logit_bias={best: -math.inf})
    result = run(tiny(), biased, **oracle([best] * 12, **acceptance))
    assert result.speculation.drafted > 0 and all(best not in output.token_ids for output in result.outputs)
    only_the_best = SamplingParams(seed=1, max_tokens=12, min_p=1)
    assert run(tiny(), only_the_best, **oracle(plain_answer(), right=1, **acceptance)).outputs[
        0
    ].token_ids == plain_answer(12)


@pytest.mark.parametrize("offset", range(7))
def test_a_banned_phrase_is_caught_wherever_the_draft_begins(text_model, offset):
    wanted = byte_tokenizer().encode("x" * offset + "bad bat ad bad")
    params = greedy(len(wanted), bad_words=["bad"], logits_processors=[forcing(wanted)], ignore_eos=True)
    [output] = run(text_model, params, **oracle(wanted)).outputs
    assert output == run(text_model, params).outputs[0]
    changed = [index - offset for index, token in enumerate(output.token_ids) if token != wanted[index]]
    assert changed == [2, 13]


@pytest.mark.parametrize("offset", range(6))
def test_min_tokens_masks_a_drafted_end_token_only_below_the_threshold(text_model, offset):
    wanted = [70] * offset + [256, 70, 70, 70, 70, 70, 70]
    params = greedy(8, min_tokens=3, logits_processors=[forcing(wanted)])
    [output] = run(text_model, params, **oracle(wanted)).outputs
    if offset < 3:
        assert output.finish_reason == "length" and 256 not in output.token_ids
    else:
        assert (output.finish_reason, output.token_ids) == ("stop", wanted[: offset + 1])


def test_a_users_function_sees_the_exact_history_and_its_token_lands_in_place():
    def at_five(prompt, output, logits):
        assert prompt == PROMPT
        return logits + 100 * (torch.arange(64) == 33) * (len(output) == 5)

    expected = baseline(tiny(), PROMPT, 14, lambda tokens, logits: at_five(PROMPT, tokens[9:], logits))[0]
    result = run(tiny(), greedy(14, logits_processors=[at_five]), **oracle(expected, 8))
    assert result.outputs[0].token_ids == expected and expected[5] == 33 and result.speculation.accepted >= 8


class RunningSum(forerun.LogitsRule):
    """Allows only tokens that differ in parity from the sum so far, and refuses any other, as a grammar would."""

    total = 0

    def apply(self, logits):
        logits[self.total % 2 :: 2] = -math.inf
        return logits

    def advance(self, token):
        if token % 2 == self.total % 2:
            raise ValueError("not allowed here")
        self.total += token // 2


@pytest.mark.parametrize("trees", [False, True])
def test_a_rule_with_state_is_forked_along_drafts_and_advanced_only_by_commits(trees):
    def process(tokens, logits):
        logits[sum(token // 2 for token in tokens[len(PROMPT) :]) % 2 :: 2] = -math.inf
        return logits

    rule, expected = RunningSum(), baseline(tiny(), PROMPT, 30, process)[0]
    result = run(tiny(), greedy(30, n=2, logits_processors=[rule]), **oracle(expected, 6, right=None, trees=trees))
    assert [output.token_ids for output in result.outputs] == [expected] * 2
    assert result.speculation.accepted > 0 and rule.total == 0


def test_penalties_skip_embedded_positions():
    rows, penalty = tiny().model.embed_tokens.weight[PROMPT], transformers.RepetitionPenaltyLogitsProcessor(0.3)

    def on_output(tokens, logits):
        return penalty(torch.tensor([tokens[len(PROMPT) :]], dtype=torch.int64), logits[None])[0]

    params = greedy(6, repetition_penalty=0.3, logprobs=64)
    [output] = run(tiny(), params, {"prompt_embeds": rows}, logprobs_mode="processed_logits", max_logprobs=64).outputs
    expected = baseline(tiny(), PROMPT, 6, on_output)[2][:, 0]  # 0 is the id that stands in at those positions
    assert [row[0].logprob for row in output.logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_unseeded_requests_and_choices_differ_and_a_seed_repeats():
    llm = LLM(tiny(), speculative_config=PLAIN)

    def sample(**params):
        return [tuple(one.token_ids) for one in llm.generate(ids(), SamplingParams(temperature=2, **params))[0].outputs]

    assert len({sample()[0] for _ in range(20)}) == len(set(sample(n=20))) == len(set(sample(n=20, seed=0))) == 20
    assert sample(seed=0, n=3)[:1] == sample(seed=0) != sample(seed=1)


def test_speculation_can_be_off_for_one_request():
    with LLM(tiny(), **oracle(plain_answer())) as llm:
        on, off = llm.generate([ids(), ids()], [greedy(), greedy(speculation=False)])
    assert on.outputs == off.outputs and on.speculation.accepted > 0
    assert (off.speculation.drafted, off.speculation.tokens_per_pass) == (0, 1)
