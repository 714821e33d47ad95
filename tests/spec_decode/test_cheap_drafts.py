"""What makes drafts cheap: guesses within a draft, rounded heads, a cut output layer, and stopping early."""

import math
import random

import pytest
import torch

import forerun
from forerun import LLM, ConfigError
from forerun.core.spec_decode.guessing import Guessing
from forerun.plugins.dflash import DFlash
from forerun.plugins.draft_model import DraftModel
from forerun.plugins.eagle import Eagle3
from oracles import specforge_eagle3, zlab_dflash
from support import PROMPT, WHOLE, baseline, build, greedy, ids, logits_of, plugin, run, tiny

WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}  # so that rows are whole blocks of 32
COMMON, VOCABULARY = 8192, 16400


def follower(logits, passes):
    """Drafts with the target itself, through `run_next`."""

    class Follower(forerun.TensorProposer):
        needs = forerun.Needs(target_kv=True)

        def __init__(self, setup):
            self.target = setup.target

        def run(self, places, tokens):
            passes.append(len(tokens))
            return self.target.run(places, tokens)

        def draft(self, frontier, state):
            tokens = frontier.last_tokens.tolist()
            for _ in range(frontier.width):
                logits.append(frontier.run_next(self, tokens[-1]))
                tokens.append(int(logits[-1].argmax()))
            return forerun.Draft(torch.tensor([tokens[1:]]), frontier.limits)

    return Follower


@pytest.mark.parametrize("own_nodes", [12, 3])  # the tree of guesses may be larger than the draft
def test_a_head_reads_the_drafting_models_states_and_its_right_guesses_spare_passes_but_change_no_logit(own_nodes):
    model, logits, passes = tiny(), [], []
    text = PROMPT + baseline(model, PROMPT, 44)[0]
    with torch.no_grad():
        states = model(torch.tensor([text]), output_hidden_states=True).hidden_states[1][0]

    class Seer(forerun.TensorProposer):
        """Finds its place in the text by the state that it is shown. Its right guesses are never the first children."""

        needs = forerun.Needs(taps=(1,), trees=True)

        def read(self, reading):
            errors, places = torch.cdist(reading.hidden, states).min(1)
            assert errors.max() < 1e-2 * states.norm(dim=1).mean()
            assert [text[place + 1] for place in places] == reading.tokens.tolist()
            return int(places[-1])

        def draft(self, frontier, place):
            one, two = text[place + 2 : place + 4]
            size = frontier.width
            tokens, parents, chances = [one ^ 1, one, two ^ 1, two], [-1, -1, 1, 1], [0.55, 0.44, 0.55, 0.44]
            return forerun.Draft.from_lists([tokens[:size]], [parents[:size]], [chances[:size]])

    config = {
        "method": [{"method": "follower", "num_speculative_tokens": own_nodes}, "seer"],
        "num_speculative_tokens": 12,
    }
    plugins = [plugin(follower=follower(logits, passes), seer=Seer)]
    result = run(model, greedy(40), speculative_config=config, plugins=plugins)
    assert list(result.outputs[0].token_ids) == text[len(PROMPT) :][:40] and not result.speculation.proposer_faults
    assert len(passes) < 0.7 * len(logits)
    expected = logits_of(model, text)
    assert all((expected - row).abs().amax(1).min() < 1e-3 for row in logits)


def test_a_proposer_that_continues_is_asked_after_the_tokens_drafted_so_far():
    model, logits, passes = tiny(), [], []
    text = PROMPT + baseline(model, PROMPT, 44)[0]

    class Reader(forerun.Proposer):
        needs = forerun.Needs(continues=True)

        def propose(self, proposal):
            end = proposal.positions[0] + 1 + len(proposal.drafted)
            assert text[proposal.positions[0] : end] == [*proposal.last_tokens, *proposal.drafted]
            return forerun.Draft.from_lists([text[end : end + 1]], confidence=[[0.9]])

    config = {"method": ["follower", "reader"], "num_speculative_tokens": 12}
    plugins = [plugin(follower=follower(logits, passes), reader=Reader)]
    assert not run(model, greedy(27), speculative_config=config, plugins=plugins).speculation.proposer_faults
    assert len(logits) == 24 and passes == [2] * 12


def test_a_real_head_guesses_within_a_draft_as_it_would_draft_there(tmp_path):
    model, seen = tiny("qwen3", num_hidden_layers=8), []
    specforge_eagle3(tmp_path, model, ())

    class Spy(Eagle3):
        def draft(self, frontier, state):
            seen.append(state[0])
            return super().draft(frontier, state)

    head = {"method": "spy", "model": tmp_path, "tree_top_k": 2}
    plugins = [plugin(spy=Spy, follower=follower([], []))]
    never = {"method": "spy", "model": tmp_path, "num_speculative_tokens": 1}
    alone = run(model, greedy(40), speculative_config=never, plugins=plugins)
    expected, seen[:] = torch.stack(seen), []
    config = {"method": [head, "follower"], "num_speculative_tokens": 6}
    result = run(model, greedy(36), speculative_config=config, plugins=plugins)
    assert result.outputs[0].token_ids == alone.outputs[0].token_ids[:36] and not result.speculation.proposer_faults
    strays = sum((expected - state).abs().amax(1).min() > 1e-3 for state in seen)
    assert len(seen) > 2 * result.speculation.target_passes and strays <= alone.speculation.accepted


@pytest.mark.parametrize("fault", ["raises", "strays"])
def test_a_head_that_fails_within_anothers_draft_costs_only_its_guesses(fault):
    class Fragile(forerun.TensorProposer):
        needs = forerun.Needs(taps=(1,))
        calls = 0

        def draft(self, frontier, state):
            self.calls += 1  # the first call of a step is for its own draft
            assert self.calls == 1 or fault != "raises"
            return forerun.Draft.from_lists([[0 if self.calls == 1 else 10**6]])

    config = {"method": ["follower", "fragile"], "num_speculative_tokens": 5}
    result = run(
        tiny(), greedy(19), speculative_config=config, plugins=[plugin(follower=follower([], []), fragile=Fragile)]
    )
    assert result.outputs == run(tiny(), greedy(19)).outputs
    assert result.speculation.proposer_faults and result.speculation.tokens_per_pass > 4


@pytest.mark.parametrize(("price", "worth"), [(0.03, 4), (0.3, 1)])
def test_the_price_of_a_guess_is_learnt_through_drift_and_stalls(price, worth):
    guessing, rng = Guessing(0), random.Random(0)
    for number in range(400):
        guesses, noise = rng.randrange(6), rng.gauss(1, 0.05) * (3 if rng.random() < 0.05 else 1)
        guessing.count_pass(guesses, (1 + price * guesses) * (1.5 + math.sin(number / 40)) * noise, not number % 5)
    assert guessing.worth_running([0.5, 0.2, 0.15, 0.1, 0.01]) == worth


def test_run_next_is_refused_for_several_requests():
    config = {"method": "follower", "num_speculative_tokens": 2}
    llm = LLM(tiny(), speculative_config=config, plugins=[plugin(follower=follower([], []))])
    assert all(one.speculation.proposer_faults for one in llm.generate([ids(), ids([3, 4])], greedy(8)))


def test_a_head_runs_in_4_bits_unless_the_drafts_length_is_given(tmp_path):
    model, seen = tiny("qwen3", num_hidden_layers=8, **WIDE), []
    specforge_eagle3(tmp_path, model, (), **WIDE)

    class Spy(Eagle3):
        def draft(self, frontier, state):
            seen.append(state[0])
            return super().draft(frontier, state)

    def first_state(**options):
        seen.clear()
        config = {"method": "spy", "model": tmp_path, **options}
        assert run(model, greedy(6), speculative_config=config, plugins=[plugin(spy=Spy)]).outputs == expected
        return seen[0]

    expected = run(model, greedy(6)).outputs
    exact = first_state(quantization="none")
    options = [WHOLE, {"quantization": "int8"}, {}, WHOLE | {"quantization": "int4"}]
    whole, in_8, default, in_4 = (float((first_state(**one) - exact).norm() / exact.norm()) for one in options)
    assert 0 == whole < in_8 < default == in_4 < 0.6
    with pytest.raises(ConfigError, match="'int4' needs the cpu kernels"):
        LLM(model, kernels="reference", speculative_config={"model": tmp_path, "quantization": "int4"})


@pytest.mark.parametrize("options", [{}, {"tree_top_k": 3}])
def test_a_head_that_doubts_its_tokens_goes_no_deeper(tmp_path, options):
    model, depths = tiny("qwen3", num_hidden_layers=8), []
    specforge_eagle3(tmp_path, model, ())

    class Spy(Eagle3):
        def draft(self, frontier, state):
            predict, calls = self._network.predict, []
            self._network.predict = lambda state: (calls.append(1) or predict(state)[0] * 0, state)
            draft = super().draft(frontier, state)
            del self._network.predict
            depths.append((frontier.width, len(calls)))
            return draft

    config = {"method": "spy", "model": tmp_path, **options}
    assert not run(model, greedy(8), speculative_config=config, plugins=[plugin(spy=Spy)]).speculation.proposer_faults
    assert any(depth < min(width, 3) for width, depth in depths)


def test_a_draft_model_scores_only_common_tokens_and_those_of_a_lone_request():
    model, seen = build(vocab_size=VOCABULARY), []

    class Spy(DraftModel):
        def draft(self, frontier, state):
            seen.append(state[0].clone())
            return super().draft(frontier, state)

    def first_logits(prompts, **options):
        seen.clear()
        llm = LLM(model, speculative_config={"method": "spy", "model": model, **options}, plugins=[plugin(spy=Spy)])
        results = llm.generate([ids(one) for one in prompts], greedy(6))
        assert list(results[0].outputs[0].token_ids) == baseline(model, prompts[0], 6)[0]
        return seen[0]

    prompt = [*PROMPT, 9000, 16399, *PROMPT]
    text = prompt + baseline(model, prompt, 1)[0]
    scored = (logits := first_logits([prompt])) > -1e4
    assert set(scored.nonzero()[:, 0].tolist()) == {*range(COMMON), *text}
    torch.testing.assert_close(logits[scored], logits_of(model, text)[-1][scored], atol=1e-3, rtol=0)
    assert first_logits([list(range(9000, 9030))]).min() > -1e4  # as in a language whose tokens are all rare
    assert first_logits([prompt, PROMPT]).min() > -1e4
    assert first_logits([prompt], quantization="none").min() > -1e4
    assert first_logits([prompt], **WHOLE).min() > -1e4


def test_a_head_that_borrows_the_targets_output_layer_gets_the_same_cut(tmp_path):
    model, seen = build("qwen3", num_hidden_layers=8, vocab_size=VOCABULARY, **WIDE), []
    zlab_dflash(tmp_path, model, (2, 6), vocab_size=VOCABULARY, **WIDE)

    class Spy(DFlash):
        def _run_block(self, frontier):
            seen.append(found := super()._run_block(frontier))
            return found

    config, prompt = {"method": "spy", "model": tmp_path}, [*PROMPT, 9000]
    result = run(model, greedy(6), ids(prompt), speculative_config=config, plugins=[plugin(spy=Spy)])
    assert list(result.outputs[0].token_ids) == baseline(model, prompt, 6)[0]
    states, logits = seen[0][0][0, 1], seen[0][1][0, 0]
    scored, exact = logits > -1e4, model.lm_head(states).detach()
    assert scored[9000] and scored.sum() <= COMMON + 2
    assert 0 < (logits - exact)[scored].norm() < 0.15 * exact[scored].norm()
