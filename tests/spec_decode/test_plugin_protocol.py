"""What plugins are shown and lent."""

import pytest
import torch

import forerun
from forerun import LLM, ConfigError, Engine
from support import PROMPT, Oracle, baseline, drain, greedy, ids, logits_of, oracle, plugin, run, tiny


@torch.no_grad()
def streams(model, tokens):
    """The residual stream entering layers 0 and 1, and leaving the last, side by side."""
    last = []
    hook = model.model.norm.register_forward_pre_hook(lambda _, args: last.append(args[0]))
    states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    hook.remove()
    return torch.cat([states[0], states[1], last[0]], 2)[0]


def assert_seen_once_and_in_order(spans, model, tokens, embedded):
    shown = [None] * embedded + tokens[embedded:]
    position = 0
    for span in spans:
        end = position + len(span.tokens)
        assert (span.start, [*span.tokens, span.next_token]) == (position, shown[position : end + 1])
        torch.testing.assert_close(span.hidden, streams(model, tokens)[position:end], atol=1e-4, rtol=1e-4)
        position = end
    assert [token for span in spans for token in span.new_tokens] == tokens[embedded : position + 1]
    return position


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize("rows", [1, 3, 7, 100])
def test_proposers_and_observers_see_each_committed_position_with_its_features(family, rows):
    model, admissions, live, watched, finished = tiny(family), [], {}, {"ids": [], "rows": []}, []
    answer, embeds = baseline(model, PROMPT, 30)[0], model.model.embed_tokens.weight[PROMPT]

    class Tapping(Oracle):
        def __init__(self, setup):
            super().__init__(setup)
            self.needs = forerun.Needs(taps=(0, 1, 2), trees=True, logits=True, prompt_embeds=True)

        def add(self, admission):
            super().add(admission)
            assert admission.slot not in live
            live[admission.slot] = []
            admissions.append((admission, live[admission.slot]))

        def remove(self, slot):
            del live[slot]

        def observe(self, observation):
            for span in observation.spans:
                live[span.slot].append(span)

        def propose(self, proposal):
            for slot, position, token in zip(proposal.slots, proposal.positions, proposal.last_tokens, strict=True):
                assert (live[slot][-1].start + len(live[slot][-1].tokens), live[slot][-1].next_token) == (
                    position,
                    token,
                )
            return super().propose(proposal)

    class Watching(forerun.Observer):
        taps = (0, 1, 2)

        def observe(self, observation):
            for span in observation.spans:
                watched[span.request_id].append(span)

        def finish(self, result):
            finished.append(result)

    settings = oracle(answer, 5, right=None, trees=True) | {"plugins": [plugin(oracle=Tapping, watch=Watching)]}
    engine = Engine(model, observers={"watch": {}}, max_num_batched_tokens=rows, kv_cache_tokens=48, **settings)
    engine.add_request("ids", ids(), greedy(30))
    engine.add_request("rows", {"prompt_embeds": embeds}, greedy(30))
    assert list(drain(engine).values()) == finished and not live
    assert engine.stats.speculation.proposer_faults == engine.stats.observer_faults == 0
    assert engine.stats.preemptions > 0 or rows < 7

    for name, spans in watched.items():
        assert assert_seen_once_and_in_order(spans, model, PROMPT + answer, len(PROMPT) * (name == "rows")) == 38
    for admission, spans in admissions:
        assert_seen_once_and_in_order(spans, model, PROMPT + answer, admission.embedded)
        assert torch.equal(admission.prompt_embeds, embeds) if admission.embedded else admission.prompt_embeds is None
        for done in (span.round for span in spans if span.round):
            for node, parent in enumerate(done.parents):
                if parent == -1:  # rejected rows too
                    expected = logits_of(model, [*(PROMPT + answer)[: done.position + 1], done.draft[node]])[-1]
                    torch.testing.assert_close(done.logits[node + 1], expected, atol=1e-4, rtol=1e-4)


def test_a_token_proposer_is_given_the_tokens_so_far_and_never_a_placeholder():
    calls = []

    class Repeat(forerun.TokenProposer):
        def guess(self, tokens, limit):
            calls.append((tokens.copy(), limit))
            tokens.clear()
            return [1] * limit

    # With one row to spare, the long prompt goes through in single columns beside a request that is decoding.
    config = {"method": "repeat", "num_speculative_tokens": 2}
    llm = LLM(tiny(), speculative_config=config, plugins=[plugin(repeat=Repeat)], max_num_batched_tokens=4)
    prompts = [[7], PROMPT * 3]
    results = llm.generate([ids(prompt) for prompt in prompts], greedy(40))
    texts = [prompt + baseline(tiny(), prompt, 40)[0] for prompt in prompts]
    assert [result.prompt_token_ids + result.outputs[0].token_ids for result in results] == texts
    for tokens, limit in calls:
        which = tokens[0] != 7
        assert tokens == texts[which][: len(tokens)] and len(tokens) > len(prompts[which]) and 1 <= limit <= 2
    assert {tokens[0] for tokens, _ in calls} == {7, PROMPT[0]}


def test_a_proposer_that_scribbles_on_all_it_is_handed_changes_nothing():
    class Scribbler(Oracle):
        needs = property(lambda _: forerun.Needs(taps=(1,), logits=True, prompt_embeds=True), lambda *_: None)

        def add(self, admission):
            super().add(admission)
            admission.params.logit_bias[999], admission.params.temperature = 1, 5
            if admission.embedded:
                admission.prompt_embeds.fill_(torch.nan)

        def observe(self, observation):
            for span in observation.spans:
                span.hidden.fill_(torch.nan)
                if span.round:
                    span.round.logits.fill_(torch.nan)

    prompts = [ids(), {"prompt_embeds": tiny().model.embed_tokens.weight[PROMPT]}]
    params = [greedy(logprobs=2, prompt_logprobs=2), greedy(logprobs=2)]
    expected = run(tiny(), params[0])
    settings = oracle(expected.outputs[0].token_ids) | {"plugins": [plugin(oracle=Scribbler)]}
    first, second = LLM(tiny(), max_num_batched_tokens=6, **settings).generate(prompts, params)
    assert first.outputs == second.outputs == expected.outputs and first.prompt_logprobs == expected.prompt_logprobs
    assert first.speculation.accepted > 0 == first.speculation.proposer_faults


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_the_targets_embedding_and_head_are_lent_and_plugins_are_closed(family):
    model, events = tiny(family), []

    class Borrower(forerun.Observer):
        def __init__(self, setup):
            events.append(setup.target)

        def close(self):
            events.append("closed")

    with Engine(model, observers={"borrow": {}}, plugins=[plugin(borrow=Borrower)]):
        [target], hidden = events, torch.randn(3, 40)
        assert torch.equal(target.embed(torch.tensor(PROMPT)), model.model.embed_tokens.weight[PROMPT])
        torch.testing.assert_close(target.head(hidden), model.lm_head(hidden))
        assert torch.equal(target.embed(torch.tensor([-1, 64])), model.model.embed_tokens.weight[[0, 63]])
    assert events[1:] == ["closed"]


def test_a_tap_beyond_the_last_layer_is_refused():
    class Deep(forerun.TokenProposer):
        needs = forerun.Needs(taps=(3,))

    with pytest.raises(ConfigError, match="taps hidden state 3"):
        LLM(tiny(), speculative_config={"method": "deep"}, plugins=[plugin(deep=Deep)])
