"""`forerun check`: every built-in passes, and one broken plugin for each failure is caught for that reason."""

import itertools
import json
import math
from collections import defaultdict

import pytest
import torch
from pydantic import BaseModel
from scipy import stats

import forerun
from forerun import Draft, Needs, Verdict
from forerun.core.registry.registry import Registry
from forerun.frontends.check.fairness import find_bias
from forerun.plugins.acceptance.rejection import Rejection
from support import plugin

BUILT_IN = [name for kind in ("proposer", "acceptor") for name in Registry().registered[kind]]


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_passes(name):
    report = forerun.check(name)
    assert report.passed, str(report)
    passed = {finding.check for finding in report.findings if finding.status == "passed"}
    assert passed >= {"recycle": {"drafts"}, "synthetic": {"verdicts"}, "greedy": {"bias"}, "rejection": {"bias"}}.get(
        name,
        {
            "preemption",
            *["distribution"] * (name in ("draft_model", "eagle3", "dflash", "dspark", "mtp", "self_draft")),
        },
    )


def guessing(guess):
    return type("Guessing", (forerun.TokenProposer,), {"guess": lambda self, tokens, limit: guess(tokens, limit)})


class Summing(forerun.Proposer):
    """Right as it stands: it drafts the sum of the text. Each subclass breaks one thing."""

    def __init__(self, setup):
        self.sums = defaultdict(int)

    def add(self, admission):
        self.sums[admission.slot] = 0

    def observe(self, observation):
        for span in observation.spans:
            self.sums[span.slot] += sum(span.new_tokens)

    def propose(self, proposal):
        return Draft.from_lists(
            [self.sums[slot] % 256] * limit for slot, limit in zip(proposal.slots, proposal.limits, strict=True)
        )


class ReadsOnlyTheEndOfASpan(Summing):
    def observe(self, observation):
        for span in observation.spans:
            self.sums[span.slot] += sum(span.new_tokens[-8:])


class NeverResets(Summing):
    def add(self, admission):
        pass


class KeepsStateByRow(Summing):
    def propose(self, proposal):
        return Draft.from_lists([self.sums[row] % 256] * limit for row, limit in enumerate(proposal.limits))


class KeepsStateByRequest(Summing):
    def __init__(self, setup):
        super().__init__(setup)
        self.known, self.names = defaultdict(int), {}

    def add(self, admission):
        self.names[admission.slot] = (admission.request_id, admission.choice)
        self.sums[admission.slot] = self.known[self.names[admission.slot]]

    def remove(self, slot):
        self.known[self.names[slot]] = self.sums[slot]


class CountsItsCalls(Summing):
    def propose(self, proposal):
        self.sums[proposal.slots[0]] += 1
        return super().propose(proposal)


class CannotTakeEmbeddings(Summing):
    def observe(self, observation):
        super().observe(observation)
        assert all(sum(span.tokens) >= 0 for span in observation.spans)


class FailsToStart(Summing):
    def __init__(self, setup):
        raise OSError("no table")


class NormalisesInPlace(Summing):
    needs = Needs(taps=(2,))

    def observe(self, observation):
        super().observe(observation)
        observation.spans[0].hidden.mul_(2)


class Undeclared(Summing):
    def propose(self, proposal):
        return Draft.from_lists(*([[value] * limit for limit in proposal.limits] for value in (1, -1)))


class TooWide(forerun.TensorProposer):
    def draft(self, frontier, state):
        return Draft(frontier.last_tokens[:, None].expand(-1, 9), frontier.limits + 1)


class RemembersWhatItReads(forerun.TensorProposer):
    """It has no KV pages, so a cached prefix leaves it short."""

    def __init__(self, setup):
        self.longest = 0

    def add(self, admission):
        self.longest = 0

    def read(self, reading):
        self.longest = max(self.longest, len(reading.tokens))

    def draft(self, frontier, state):
        return Draft(torch.full_like(frontier.limits, self.longest % 256)[:, None], frontier.limits.clamp(max=1))


class Sampling(forerun.Proposer):
    needs = Needs(probs=True)

    def draw(self, proposal, logits, depth):
        return proposal.sample(logits, depth)

    def propose(self, proposal):
        logits = -0.4 * (torch.arange(256.0) - torch.tensor(proposal.last_tokens)[:, None]).abs()
        draws = [self.draw(proposal, logits, depth) for depth in range(max(proposal.limits))]
        tokens, probs = (torch.stack(column, 1) for column in zip(*draws, strict=True))
        return Draft(tokens, torch.tensor(proposal.limits), probs=probs)


class DrawsFromTheTopFew(Sampling):
    def draw(self, proposal, logits, depth):
        return proposal.sample(logits.masked_fill(logits < -2.1, -math.inf), depth)[0], proposal.sample(logits, depth)[
            1
        ]


class ForgetsTheTemperature(Sampling):
    def draw(self, proposal, logits, depth):
        return proposal.sample(logits, depth)[0], logits.softmax(1)


class DrawsEveryDepthAlike(Sampling):
    def draw(self, proposal, logits, depth):
        return proposal.sample(logits, 0)


class MixesChoices(Summing):
    def add(self, admission):
        self.sums[admission.slot] = admission.choice


class IgnoresTheCut(forerun.Acceptor):
    lossless = True

    def accept(self, verification):
        drawn = verification.sample(verification.logits[:, 0].nan_to_num(neginf=0))
        return Verdict(
            verification.draft.lengths * 0, torch.where(verification.greedy, verification.picks[:, 0], drawn)
        )


class Lenient(forerun.Acceptor):
    """It keeps a first token that has a fifth of the probability."""

    lossless = True

    def accept(self, verification):
        first, followed = verification.draft.tokens[:, :1], verification.follow_picks()
        extra = (verification.logits[:, 0].softmax(1).gather(1, first)[:, 0] > 0.2) & ~verification.greedy
        lengths = followed.lengths.maximum(extra.long()).minimum(verification.draft.lengths)
        return Verdict(lengths, verification.picks.gather(1, lengths[:, None])[:, 0])


class NoResidual(Rejection):
    def accept(self, verification):
        verdict = super().accept(verification)
        return (
            Verdict(verdict.lengths, verification.picks.gather(1, verdict.lengths[:, None])[:, 0])
            if verification.draft.probs is not None
            else verdict
        )


class Redraws(forerun.Acceptor):
    """Lossless, but a seed no longer fixes the text."""

    lossless = follows_picks = True

    def accept(self, verification):
        tokens = torch.where(
            verification.greedy, verification.picks[:, 0], verification.sample(verification.logits[:, 0])
        )
        return Verdict(verification.draft.lengths * 0, tokens)


def accepting(accept):
    return type("Accepting", (forerun.Acceptor,), {"accept": lambda self, verification: accept(verification)})


BROKEN = {
    "too long": (guessing(lambda tokens, limit: [1] * (limit + 1)), "drafts", "with a limit of"),
    "outside the vocabulary": (guessing(lambda tokens, limit: [256]), "drafts", "ids run from 0 to 255"),
    "an undeclared tree": (Undeclared, "drafts", "Needs(trees=True)"),
    "too long on the device": (TooWide, "drafts", "with a limit of"),
    "raises": (guessing(lambda tokens, limit: [tokens[-3]]), "exceptions", "guess() raised IndexError"),
    "raises on embeddings": (CannotTakeEmbeddings, "exceptions", "test_kit.py, line"),
    "fails to start": (FailsToStart, "exceptions", "OSError: no table"),
    "changes its tokens": (guessing(lambda tokens, limit: [tokens.pop()]), "inputs", "guess() changed tokens"),
    "changes hidden states": (NormalisesInPlace, "inputs", "observation.spans[0].hidden"),
    "counts its calls": (CountsItsCalls, "repetition", "asked twice"),
    "chunking": (ReadsOnlyTheEndOfASpan, "chunking", "in chunks"),
    "slot reuse": (NeverResets, "slots", "one slot"),
    "batching": (KeepsStateByRow, "batching", "several requests"),
    "preemption": (KeepsStateByRequest, "preemption", "preempted"),
    "caching": (RemembersWhatItReads, "caching", "cached"),
    "a cut distribution": (DrawsFromTheTopFew, "distribution", "Draft.probs"),
    "an unheated distribution": (ForgetsTheTemperature, "distribution", "temperature 0.5"),
    "shared noise": (DrawsEveryDepthAlike, "distribution", "own depth"),
    "choices": (MixesChoices, "batching", "two choices"),
    "ignores top_k": (IgnoresTheCut, "bias", "no chance"),
    "lenient": (Lenient, "bias", "with chains"),
    "no residual": (NoResidual, "bias", "with sampled chains"),
    "does not follow": (Redraws, "picks", "declares that it follows"),
    "no path": (accepting(lambda seen: Verdict(seen.draft.lengths + 1, seen.picks[:, 0])), "verdicts", "not a path"),
    "an acceptor raises": (accepting(lambda seen: 1 / 0), "exceptions", "ZeroDivisionError"),
    "an acceptor scribbles": (
        accepting(lambda seen: Verdict(seen.draft.lengths.zero_(), seen.picks[:, 0])),
        "inputs",
        "draft.lengths",
    ),
}
# One fault can show in other ways too.
ALSO = {"chunking": {"preemption"}, "slot reuse": {"preemption", "caching"}, "batching": {"preemption"}}
ALSO["caching"] = {"chunking", "batching", "preemption"}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_fails_the_check_for_its_fault(fault):
    broken, check, words = BROKEN[fault]
    report = forerun.check("mine", plugins=[plugin(mine=broken)])
    failures = {finding.check: finding.detail for finding in report.failures}
    assert words in failures.get(check, "") and failures.keys() <= {check, *ALSO.get(fault, ())}, str(report)
    assert not report.passed and f"FAILED  {check}" in str(report)


@pytest.mark.parametrize("sound", [Sampling, type("Learner", (CountsItsCalls,), {"learns": True})])
def test_their_sound_relatives_pass(sound):
    assert forerun.check("mine", plugins=[plugin(mine=sound)]).passed


class TestSumming(forerun.PluginSuite):
    name, plugins = "summing", [plugin(summing=Summing)]


def test_the_suite_fails_just_the_test_for_the_fault():
    suite = type("Suite", (TestSumming,), {"plugins": [plugin(summing=KeepsStateByRequest)]})()
    suite.test_plugin("chunking")
    with pytest.raises(pytest.fail.Exception, match="preempted"):
        suite.test_plugin("preemption")


def test_the_command_reports_and_exits(cli, monkeypatch):
    monkeypatch.setenv("FORERUN_SPECULATIVE_CONFIG", '{"method": "none"}')  # the kit has settings of its own
    code, out, _ = cli("check", "NGram", "--options", '{"prompt-lookup-min": "99"}', "--json")
    assert code == 0 and "never drafted" in {one["check"]: one["detail"] for one in json.loads(out)}["slots"]
    code, out, _ = cli("check", "synthetic", "--options", '{"synthetic_acceptance_length": 9}')
    assert code == 1 and "FAILED" in out and "allow at most 5" in " ".join(out.split())
    assert "did you mean 'rejection'" in cli("check", "rejecton")[2]
    assert cli("check", "ngram", "--options", "[]")[0] == cli("check", "ngram", "--options", '{"a": 1}')[0] == 2

    class Needy(Summing):
        class Options(BaseModel):
            table: str

    with pytest.raises(forerun.ConfigError, match="'table' is required; give --options, or define options_to_check"):
        forerun.check("needy", plugins=[plugin(needy=Needy)])


def test_the_words_of_a_plugins_own_error_bring_no_hint_and_are_not_rewritten():
    class Picky(Summing):
        class Options(BaseModel):
            size: int = 0

            def model_post_init(self, _):
                if self.size % 2:
                    raise ValueError("an even size is required")

    with pytest.raises(forerun.ConfigError, match=r"an even size is required$"):
        forerun.check("picky", {"size": 1}, plugins=[plugin(picky=Picky)])
    odd = type("Odd", (Summing,), {"needs": "check:proposer"})
    [failure] = forerun.check("recorder", plugins=[plugin(recorder=odd)]).failures
    assert "recorder'" in failure.detail and "not 'check:proposer'" in failure.detail


def test_fair_draws_pass_and_the_smallest_error_that_the_manual_states_does_not():
    generator = torch.Generator().manual_seed(0)
    for size, _ in itertools.product((2, 8, 256), range(10)):
        probs = (2 * torch.randn(2000, size, generator=generator)).softmax(1)
        assert find_bias(probs, probs.multinomial(1, generator=generator)[:, 0], torch.arange(2000) % size) is None
    drawn, before = torch.arange(19_200) % 8, torch.arange(19_200) // 8 % 8
    assert find_bias(even := torch.full((19_200, 8), 1 / 8), drawn, before) is None
    drawn[torch.randperm(19_200, generator=generator)[:440]] = 0  # 2 points more
    assert stats.binomtest(int((drawn == 0).sum()), 19_200, 1 / 8).pvalue < 1e-8 and find_bias(even, drawn, before)
