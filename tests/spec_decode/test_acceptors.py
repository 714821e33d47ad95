"""Acceptors against closed-form probabilities."""

import dataclasses
import functools
import itertools
from collections import Counter

import pytest
import torch
from pydantic import BaseModel
from scipy import stats

import forerun
from forerun import LLM, ConfigError, SamplingParams
from forerun.core.api.randomness import Stream
from forerun.plugins.acceptance.rejection import Rejection
from support import PROMPT, baseline, greedy, ids, oracle, plugin, run, tiny

VOCABULARY, LENGTH, DRAWS, TEMPERATURE, START = 3, 5, 5000, 2.0, [0, 1, 2]
STANDARD, BLOCK = {"rejection_sample_method": "standard"}, {"rejection_sample_method": "block"}


def target():
    return tiny(vocab_size=VOCABULARY)


@functools.cache
def joint_law():
    texts = torch.tensor([[*START, *text] for text in itertools.product(range(VOCABULARY), repeat=LENGTH)])
    with torch.no_grad():
        logprobs = (target()(texts).logits[:, len(START) - 1 : -1].double() / TEMPERATURE).log_softmax(2)
    chances = logprobs.gather(2, texts[:, len(START) :, None]).sum((1, 2)).exp()
    return dict(zip(map(tuple, texts[:, len(START) :].tolist()), chances.tolist(), strict=True))


class Lopsided(forerun.Proposer):
    """Samples from a distribution far from the target's, which depends on the last token and may exclude one."""

    class Options(BaseModel):
        top_two: bool = False

    needs = forerun.Needs(probs=True)

    def propose(self, proposal):
        table = torch.tensor([[0.0, 3, -1], [-2, 0, 2], [2, -1, 0]])
        if self.options.top_two:
            table[table < 0] = -torch.inf
        tokens, probs = [torch.tensor(proposal.last_tokens)], []
        for depth in range(max(proposal.limits)):
            drawn, q = proposal.sample(table[tokens[-1]], depth)
            tokens.append(drawn)
            probs.append(q)
        return forerun.Draft(torch.stack(tokens[1:], 1), torch.tensor(proposal.limits), probs=torch.stack(probs, 1))


class Bushy(forerun.Proposer):
    needs = forerun.Needs(trees=True)

    def propose(self, proposal):
        return forerun.Draft.from_lists(*([nodes[:k] for k in proposal.limits] for nodes in ([0, 2, 1], [-1, -1, 1])))


class ResamplesFromTarget(Rejection):
    """The classic mistake: after a rejection it draws from p, not from the residual."""

    def accept(self, verification):
        lengths = super().accept(verification).lengths
        return forerun.Verdict(lengths, verification.picks.gather(1, lengths[:, None])[:, 0])


class SharesNoise(Rejection):
    """Draws from the residual with the noise that drew the first drafted token."""

    follows_picks = True  # so the draft is drawn with the target's noise

    def accept(self, verification):
        def noise(stream):
            keys = verification._noise(Stream.TARGET if stream == Stream.RESIDUAL else stream)
            return dataclasses.replace(keys, positions=keys.positions + 1)

        return super().accept(dataclasses.replace(verification, _noise=noise))


PLUGINS = [plugin(lopsided=Lopsided, bushy=Bushy, from_target=ResamplesFromTarget, shares_noise=SharesNoise)]


def p_value(config):
    """Chi-square of the joint law of five tokens, and the tokens per pass."""
    params = SamplingParams(n=DRAWS, seed=11, temperature=TEMPERATURE, max_tokens=LENGTH)
    config = {"num_speculative_tokens": 3, **config}
    result = run(
        target(),
        params,
        ids(START),
        speculative_config=config,
        plugins=PLUGINS,
        max_num_seqs=1000,
        max_num_batched_tokens=4000,
    )
    assert result.speculation.accepted > DRAWS / 5 and result.speculation.proposer_faults == 0
    counts, law = Counter(tuple(output.token_ids) for output in result.outputs), joint_law()
    common = [text for text, chance in law.items() if chance * DRAWS >= 5]
    observed, expected = [counts[text] for text in common], [law[text] * DRAWS for text in common]
    test = stats.chisquare([*observed, DRAWS - sum(observed)], [*expected, DRAWS - sum(expected)])
    return test.pvalue, result.speculation.tokens_per_pass


@pytest.mark.parametrize(
    "config",
    [
        {"method": "lopsided"},
        {"method": "lopsided", "top_two": True, **STANDARD},
        {"method": "lopsided", "top_two": True, **BLOCK},
        {"method": "bushy", **STANDARD},
        {"method": "ngram", "prompt_lookup_min": 1, **BLOCK},
        {"model": "another", "draft_sample_method": "probabilistic", **STANDARD},
        {"model": "another", "draft_sample_method": "probabilistic", **BLOCK},
    ],
    ids=str,
)
def test_lossless_acceptors_give_the_targets_joint_law(config):
    model = {"model": tiny(seed=5, vocab_size=VOCABULARY)} if "model" in config else {}
    assert p_value(config | model)[0] > 1e-3


class ByHand(Rejection):
    """The ratio test as a third party would write it, from the public logits and draws."""

    def accept(self, verification):
        draft, tokens = verification.draft, verification.draft.tokens[..., None]
        ratios = (verification.logits.softmax(2).gather(2, tokens) / draft.probs.gather(2, tokens))[..., 0]
        lengths = (verification.uniform() < ratios).cumprod(1).sum(1).minimum(draft.lengths)
        return dataclasses.replace(super().accept(verification), lengths=lengths)


def test_an_acceptors_own_logits_and_draws_are_those_of_the_built_in_ratio_test():
    params, plugins = SamplingParams(n=20, seed=0, temperature=2), [*PLUGINS, plugin(by_hand=ByHand)]
    ours, theirs = (
        run(
            target(), params, ids(START), speculative_config={"method": "lopsided", "acceptance": name}, plugins=plugins
        )
        for name in ("rejection", "by_hand")
    )
    assert ours == theirs and 0 < ours.speculation.accepted < ours.speculation.drafted


def test_block_verification_keeps_the_law_and_accepts_more():
    (p_token, by_token), (p_block, by_block) = (p_value({"method": "lopsided", **way}) for way in (STANDARD, BLOCK))
    assert min(p_token, p_block) > 1e-3 and by_block > by_token


@pytest.mark.parametrize("acceptance", ["from_target", "shares_noise"])
@pytest.mark.parametrize("block", [False, True])
def test_the_same_test_fails_a_biased_acceptor(acceptance, block):
    assert p_value({"method": "lopsided", "acceptance": acceptance, "block_verification": block})[0] < 1e-6


@pytest.mark.parametrize("acceptance", [{}, STANDARD, BLOCK])
def test_a_drafter_equal_to_the_target_is_always_accepted(acceptance):
    config = {"model": tiny(), "draft_sample_method": "probabilistic", "num_speculative_tokens": 3, **acceptance}
    counts = run(tiny(), SamplingParams(n=10, seed=0, max_tokens=30), speculative_config=config).speculation
    assert counts.accepted == counts.drafted > 0


@pytest.mark.parametrize("acceptance", [STANDARD, BLOCK])
def test_rejection_replays_a_seed_through_crowds_and_preemption_and_is_greedy_at_temperature_zero(acceptance):
    config = {"model": tiny(seed=1), "draft_sample_method": "probabilistic", "num_speculative_tokens": 3, **acceptance}
    params = [greedy(30), *(SamplingParams(seed=seed, temperature=2, max_tokens=30) for seed in range(6))]
    expected = [run(tiny(), one, speculative_config=config).outputs for one in params]
    assert expected[0][0].token_ids == baseline(tiny(), PROMPT, 30)[0]
    with LLM(tiny(), speculative_config=config, kv_cache_tokens=80, max_num_batched_tokens=10) as llm:
        assert [result.outputs for result in llm.generate([ids()] * 7, params)] == expected
        assert llm.engine.stats.preemptions > 0


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"synthetic_acceptance_rates": [0.8, 0.5, 0.1]}, [0.8, 0.5, 0.1]),
        ({"synthetic_acceptance_length": 2.6}, [1, 0.6, 0]),
        ({"synthetic_acceptance_length": 1}, [0, 0, 0]),
        ({"synthetic_acceptance_length": 4}, [1, 1, 1]),
    ],
)
@pytest.mark.parametrize("temperature", [0, 1])
def test_synthetic_achieves_its_rates_and_says_that_the_text_is_not_the_models(options, rates, temperature):
    params = SamplingParams(n=50, seed=0, temperature=temperature, max_tokens=110)
    result = run(tiny(), params, **oracle([1] * 110, 3, rejection_sample_method="synthetic", **options))
    counts = result.speculation
    achieved = [
        hit / tried for hit, tried in zip(counts.accepted_per_position, counts.drafted_per_position, strict=True)
    ]
    assert achieved == pytest.approx(rates, abs=0.03)
    assert counts.tokens_per_pass == pytest.approx(1 + sum(rates), abs=0.12)
    assert not counts.lossless and run(tiny(), greedy()).speculation.lossless


@pytest.mark.parametrize("acceptance", [BLOCK, {"acceptance": "synthetic", "synthetic_acceptance_length": 2}])
def test_acceptors_of_chains_refuse_a_tree_proposer_at_start_up(acceptance):
    with pytest.raises(ConfigError, match="drafts trees"):
        LLM(tiny(), **oracle([], trees=True, **acceptance))
