"""Bad requests and broken plugins cost only themselves."""

import math

import pytest
import torch

import forerun
from forerun import LLM, Draft, Engine, RequestError, SamplingParams, Verdict
from support import PROMPT, WHOLE, Oracle, baseline, build, drain, greedy, ids, oracle, plugin, run, tiny


def answer():
    return baseline(tiny(), PROMPT, 20)[0]


def fail(*_):
    raise RuntimeError("out of order")


def with_probs(row):
    return lambda: Draft(torch.tensor([[1]]), torch.tensor([1]), probs=row.view(1, 1, -1))


BAD_GUESSES = [
    fail,
    lambda: None,
    lambda: [-1],
    lambda: [64],
    lambda: [1] * 9,
    lambda: [1.5],
    lambda: "ab",
    lambda: [2**70],
]
BAD_DRAFTS = [
    lambda: [[1]],
    lambda: Draft.from_lists([[1], [2]]),
    lambda: Draft(torch.tensor([[1]]), torch.tensor([2])),
    lambda: Draft(torch.tensor([[1]]), torch.tensor([-1])),
    lambda: Draft(torch.tensor([[1.0]]), torch.tensor([1])),
    lambda: Draft.from_lists([[1]], [[0]]),
    lambda: Draft.from_lists([[1, 2]], [[-1, -1]]),
    lambda: Draft(torch.tensor([[1]]), torch.tensor([1]), confidence=torch.tensor([[math.nan]])),
    with_probs(torch.full((64,), math.nan)),
    with_probs(torch.ones(64)),
    with_probs(torch.eye(64)[0]),
    with_probs(torch.ones(8) / 8),
]


@pytest.mark.parametrize(
    ("method", "result"), [*(("guess", one) for one in BAD_GUESSES), *(("propose", one) for one in BAD_DRAFTS)]
)
def test_a_proposer_that_raises_or_returns_nonsense_costs_only_its_drafts(method, result, caplog):
    broken = type("Broken", (forerun.TokenProposer,), {method: lambda *_: result(), "needs": forerun.Needs(probs=True)})
    params, config = (
        SamplingParams(seed=0, temperature=0.7, logprobs=1),
        {"method": "broken", "acceptance": "rejection"},
    )
    outcome = run(tiny(), params, speculative_config=config, plugins=[plugin(broken=broken)])
    assert outcome.outputs == run(tiny(), params).outputs
    assert (outcome.speculation.drafted, outcome.speculation.proposer_faults) == (0, 14)
    assert caplog.text.count("proposer 'broken' failed in propose()") == 1


@pytest.mark.parametrize("method", ["add", "observe", "remove"])
def test_a_proposer_that_raises_elsewhere_is_counted(method, caplog):
    settings = oracle(answer()) | {"plugins": [plugin(oracle=type("Broken", (Oracle,), {method: fail}))]}
    result = run(tiny(), greedy(), **settings)
    assert result.outputs[0].token_ids == answer() and result.speculation.proposer_faults == 1
    assert f"failed in {method}()" in caplog.text and "out of order" in caplog.text


def test_one_request_that_trips_the_proposer_leaves_the_others_their_drafts():
    class Picky(forerun.TokenProposer):
        def guess(self, tokens, limit):
            return answer()[len(tokens) - len(PROMPT) :][:limit] if tokens[0] == PROMPT[0] else fail()

    llm = LLM(tiny(), speculative_config={"method": "picky", **WHOLE}, plugins=[plugin(picky=Picky)])
    good, bad = (result.speculation for result in llm.generate([ids(), ids([1, 2])], greedy()))
    assert (good.accepted, good.proposer_faults, bad.drafted) == (15, 0, 0) and bad.proposer_faults > 0


def chain(frontier, token=1, **parts):
    return Draft(frontier.limits.new_full((len(frontier.limits), frontier.width), token), frontier.limits, **parts)


def everywhere(frontier, value, *shape):
    return torch.full((len(frontier.limits), frontier.width, *shape), value)


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        (lambda _, f: None, "not a forerun.Draft"),
        (lambda _, f: chain(f, 64), "outside the vocabulary"),
        (lambda _, f: chain(f, -1), "outside the vocabulary"),
        (lambda _, f: Draft(chain(f).tokens, f.limits + 1), "above its limit"),
        (lambda _, f: chain(f, parents=everywhere(f, 0)), "an earlier node"),
        (lambda _, f: chain(f, confidence=everywhere(f, math.nan)), "holds NaN"),
        (lambda _, f: chain(f, probs=everywhere(f, 0.5, 64)), "not a distribution"),
        (lambda _, f: f.place(0, 5), "raise Needs.lookahead"),
        (lambda _, f: f.place(-1), "place"),
        (lambda model, f: model.run(f.place(0), f.limits.repeat(2)), "an id for each of 1 places"),
        (lambda model, f: model.run(None, f.limits), "the places of a TensorProposer"),
    ],
)
def test_a_tensor_proposer_that_returns_nonsense_costs_only_its_drafts(draft, message, caplog):
    class Broken(forerun.TensorProposer):
        def __init__(self, setup):
            self.model = setup.target
            self.needs = forerun.Needs(kv_layers=setup.target.kv_layers, trees=True, probs=True)

        def draft(self, frontier, state):
            return draft(self.model, frontier)

    result = run(tiny(), greedy(), speculative_config={"method": "broken", **WHOLE}, plugins=[plugin(broken=Broken)])
    assert result.outputs[0].token_ids == answer() and message in caplog.text
    assert (result.speculation.drafted, result.speculation.proposer_faults) == (0, 18)


def test_wild_ids_and_parents_cannot_take_a_lent_model_outside_its_memory():
    class Wild(forerun.TensorProposer):
        def __init__(self, setup):
            self.model = setup.target
            self.needs = forerun.Needs(kv_layers=setup.target.kv_layers, trees=True)

        def draft(self, frontier, state):
            wild = frontier.limits.new_tensor([[10**12, -(10**12), 2, 3]])
            logits = self.model.run(frontier.place(0, 4, wild), wild, wild[0])
            return Draft(logits.argmax(1)[None], frontier.limits)

    result = run(tiny(), greedy(), speculative_config={"method": "wild", **WHOLE}, plugins=[plugin(wild=Wild)])
    assert result.outputs[0].token_ids == answer() and result.speculation.proposer_faults == 0


@pytest.mark.parametrize("method", ["observe", "finish"])
def test_an_observer_that_raises_is_dropped(method, caplog):
    llm = LLM(tiny(), observers={"bad": {}}, plugins=[plugin(bad=type("Bad", (forerun.Observer,), {method: fail}))])
    assert [result.outputs[0].token_ids for result in llm.generate([ids()] * 2, greedy())] == [answer()] * 2
    assert llm.engine.stats.observer_faults == 1 and "observer 'bad' failed, and is dropped" in caplog.text


def one(*values):
    return torch.tensor([*values])


@pytest.mark.parametrize(
    "verdict",
    [
        fail,
        lambda: None,
        lambda: Verdict(one(5), one(1)),
        lambda: Verdict(one(-1), one(1)),
        lambda: Verdict(one(0), one(64)),
        lambda: Verdict(one(0), one(-1)),
        lambda: Verdict(one(0.0), one(1)),
        lambda: Verdict(one(0, 0), one(1, 1)),
        lambda: Verdict(one(2), one(1), one([0, 2, 0, 0])),
    ],
)
def test_a_broken_acceptor_fails_its_requests_and_not_the_engine(verdict):
    settings = oracle(answer(), acceptance="bad")
    settings["plugins"].append(plugin(bad=type("Bad", (forerun.Acceptor,), {"accept": lambda *_: verdict()})))
    llm = LLM(tiny(), **settings)
    for attempt in (1, 2):
        failed, spared = llm.generate([ids()] * 2, [greedy(), greedy(speculation=False)])
        assert failed.finished and failed.outputs[0].finish_reason == "error" and "acceptor 'bad'" in failed.error
        assert failed.outputs[0].token_ids == answer()[:1] and spared.outputs[0].token_ids == answer()
        assert (llm.engine.stats.acceptor_faults, llm.engine.stats.kv_tokens_used) == (attempt, 0)


@pytest.mark.parametrize("bad", [fail, lambda _: None, lambda x: x[:3], lambda x: x * math.nan, lambda x: x - math.inf])
def test_a_failing_logits_processor_fails_its_request_at_the_token_where_plain_decoding_would(bad):
    params = greedy(
        n=2, logprobs=0, logits_processors=[lambda output, logits: bad(logits) if len(output) == 3 else logits]
    )
    llm = LLM(tiny(), **oracle(answer()))
    failed, spared = llm.generate([ids()] * 2, [params, greedy()])
    assert [(output.token_ids, output.finish_reason) for output in failed.outputs] == [(answer()[:3], "error")] * 2
    assert failed.error and spared.outputs[0].token_ids == answer() and llm.engine.stats.kv_tokens_used == 0


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("trees", [False, True])
def test_a_token_that_gives_nan_harms_only_a_request_that_commits_it(kernels, trees):
    model, cursed = build(), next(token for token in range(64) if token not in PROMPT + answer())
    model.model.embed_tokens.weight.data[cursed] = math.nan
    drafts = [cursed if index % 3 == 2 else token for index, token in enumerate(answer())]
    llm = LLM(model, kernels=kernels, kv_cache_tokens=64, **oracle(drafts, 6, trees=trees))
    for _ in range(2):  # the second time, its pages hold NaN
        failed, spared = llm.generate([ids([cursed] * 20), ids()], greedy())
        assert "NaN" in failed.error and spared.outputs[0].token_ids == answer()


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "prompt is empty"),
        (ids([]), {}, "prompt is empty"),
        ({"prompt_embeds": torch.zeros(0, 40)}, {}, "prompt is empty"),
        (ids([1] * 128), {"max_tokens": None}, "128 tokens .* too long for the context .* shorten the prompt"),
        (ids([1] * 120), {"max_tokens": 9}, "max_model_len is 128.*at most 8"),
        (ids([1] * 60), {"max_tokens": 5}, "kv_cache_tokens is 64.*at most 4"),
        (ids([257]), {}, "token id 257, which is outside the vocabulary"),
        (ids([-1]), {}, "token id -1"),
        (ids([1.0]), {}, "whole numbers"),
        (ids([[1]]), {}, "flat list"),
        ({"prompt_tokens": [1]}, {}, "did you mean 'prompt_token_ids'"),
        ({"prompt_embeds": torch.zeros(1, 40), "prompt_token_ids": [1]}, {}, "a prompt is a string"),
        (7, {}, "a prompt is a string"),
        ("\ud800", {}, "not valid Unicode"),
        ({"prompt_embeds": torch.zeros(3, 41)}, {}, r"\[3, 41\]; it must be \[tokens, 40\]"),
        ({"prompt_embeds": torch.zeros(3, 40).index_fill(0, one(1), math.nan)}, {}, "NaN or infinity in row 1"),
        ({"prompt_embeds": torch.zeros(3, 40).long()}, {}, "tensor of floats"),
        ({"prompt_embeds": torch.zeros(3, 40)}, {"prompt_logprobs": 0}, "prompt_logprobs needs token ids"),
        ("a", {"logit_bias": {300: 1}}, "logit_bias holds the token id 300"),
        ("a", {"stop_token_ids": [300]}, "stop_token_ids holds the token id 300"),
        ("a", {"logprobs": 21}, "exceeds max_logprobs"),
        ("a", {"logits_processors": [3]}, "logits_processors holds 3"),
    ],
)
def test_a_bad_request_is_refused_on_entry_and_harms_no_other(text_model, prompt, params, message):
    engine = Engine(text_model, kv_cache_tokens=64)
    engine.add_request("good", "hello", greedy())
    engine.step()
    with pytest.raises(RequestError, match=message):
        engine.add_request("bad", prompt, SamplingParams(**params))
    assert [result.outputs for result in drain(engine).values()] == [run(text_model, greedy(), "hello").outputs]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"temprature": 0}, "did you mean 'temperature'"),
        ({"temperature": -1}, "'temperature'.*greater than or equal to 0"),
        ({"temperature": math.nan}, "'temperature'"),
        ({"top_p": -0.1}, "'top_p'"),
        ({"top_k": -2}, "'top_k'"),
        ({"min_p": 1.5}, "'min_p'"),
        ({"repetition_penalty": 0}, "'repetition_penalty'"),
        ({"presence_penalty": 3}, "'presence_penalty'"),
        ({"n": 0}, "'n'"),
        ({"max_tokens": 0}, "'max_tokens'"),
        ({"min_tokens": 17}, "exceeds max_tokens"),
        ({"logprobs": False}, "not true or false"),
        ({"stop": [""]}, "'stop"),
        ({"logit_bias": {1: math.nan}}, "NaN"),
    ],
)
def test_a_parameter_out_of_range_is_named(params, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**params)


def test_a_batch_with_a_bad_prompt_runs_none_and_leaves_the_engine_clean():
    llm = LLM(tiny())
    with pytest.raises(RequestError, match="prompt 1: the prompt is empty"):
        llm.generate([ids(), ids([])])
    with pytest.raises(RequestError, match="2 prompts and 1 SamplingParams"):
        llm.generate([ids(), ids()], [greedy()])
    assert llm.engine.stats.waiting == 0 and llm.generate(ids(), greedy())[0].outputs[0].token_ids == answer()


def test_a_request_keeps_a_checked_copy_of_its_parameters():
    engine, params = Engine(tiny()), greedy()
    engine.add_request("first", ids(), params)
    params.max_tokens, params.logit_bias[7] = 3, 100
    engine.add_request("second", ids(), params)
    params.logit_bias[999] = 1
    with pytest.raises(RequestError, match="'max_tokens'"):
        engine.add_request("third", ids(), params.model_copy(update={"max_tokens": 0}))
    assert {name: one.outputs[0].token_ids for name, one in drain(engine).items()} == {
        "first": answer(),
        "second": [7] * 3,
    }


def test_a_processor_that_aborts_in_mid_step_fails_only_its_request():
    llm = LLM(tiny())
    failed, spared = llm.generate(
        [ids()] * 2, [greedy(logits_processors=[lambda _, x: llm.engine.abort("1")]), greedy()]
    )
    assert "between steps" in failed.error and spared.outputs[0].token_ids == answer()


def test_generate_does_not_swallow_the_results_of_requests_added_to_its_engine():
    llm = LLM(tiny())
    llm.engine.add_request("mine", ids(), greedy())
    with pytest.raises(RequestError, match="holds other requests"):
        llm.generate(ids())
    assert drain(llm.engine)["mine"].outputs[0].token_ids == answer()


def test_a_plugin_that_fails_to_recognise_a_checkpoint_is_passed_over(caplog):
    nosy = plugin(nosy=type("Nosy", (forerun.Proposer,), {"recognises": fail}))
    assert run(tiny(), greedy(), speculative_config={"model": tiny()}, plugins=nosy).speculation.accepted > 0
    assert "'nosy' failed in recognises()" in caplog.text
