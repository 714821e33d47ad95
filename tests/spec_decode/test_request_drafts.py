"""Drafts that come from the request: its options, its prediction, and the text that its form dictates."""

import asyncio
import json
import threading
from collections import Counter

import pytest
import transformers
from pydantic import BaseModel, Field
from scipy import stats
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import forerun
from forerun import LLM, AsyncEngine, Engine, ProposerCounts, RequestError, SamplingParams
from support import PLAIN, PROMPT, ROOT, baseline, drain, forcing, greedy, ids, logits_of, plugin, run, tiny
from vocabularies import byte_level, sentencepiece

FILE = "".join((ROOT / "benchmarks/rewrites/stock.py.txt").read_text().splitlines(True)[8:46])
LINES = FILE.splitlines(True)
RECORDS = [f'{{\n  "enabled": true,\n  "retries": 3,\n  "id": {number}\n}},\n' for number in range(12)]
WIDE = 16  # nodes


@pytest.fixture(scope="module")
def merging():
    """A tokenizer with long tokens, some of which hold line ends."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=399, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator([FILE, FILE.replace("\n", "\r\n"), *RECORDS], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


def text_llm(tokenizer, **config):
    model = tiny(vocab_size=400, eos_token_id=tokenizer.eos_token_id, max_position_embeddings=1024, num_hidden_layers=1)
    return LLM(model, tokenizer=tokenizer, speculative_config=config, warm_up=False)


@pytest.fixture(scope="module")
def predicting(merging):
    return text_llm(merging, method="prediction", num_speculative_tokens=WIDE)


def say(llm, reply, prediction):
    tokens = llm.get_tokenizer().encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
    [result] = llm.generate(ids([1]), greedy(len(tokens), logits_processors=[forcing(tokens)], prediction=prediction))
    assert result.outputs[0].token_ids == tokens and not result.speculation.proposer_faults
    return result


def crlf(text):
    return text.replace("\n", "\r\n")


EDITS = {  # a prediction, the reply, and the text in it that is new
    "none": (FILE, FILE, ""),
    "fence": (FILE, f"Sure:\n```\n{FILE}```", "Sure:\n```\n```"),
    "reasoning": (FILE, f"<think>{LINES[22]}{LINES[23]}?</think>{FILE}", "<think>?</think>"),
    "replaced": (FILE, FILE.replace("restock", "add"), "add"),
    "inside a token": (FILE, FILE.replace("def remove", "def unremove"), "un"),
    "inserted": (FILE, "".join([*LINES[:19], "    # 新\n", *LINES[19:]]), "    # 新\n"),
    "deleted": (FILE, "".join(LINES[:10] + LINES[27:]), ""),
    "swapped": (FILE, "".join(LINES[19:] + LINES[:19]), ""),
    "far away": ("q = 1\n" * 3000 + FILE, FILE, "dataclass"),
    "crlf predicted": (crlf(FILE), FILE, ""),
    "crlf written": (FILE, crlf(FILE), ""),
    "crlf in both": (crlf(FILE), crlf(FILE.replace("restock", "add")), "add"),
    "repeats, replaced": ("".join(RECORDS), "".join([*RECORDS[:5], RECORDS[5].replace("3", "7"), *RECORDS[6:]]), "7"),
    "repeats, deleted": ("".join(RECORDS), "".join(RECORDS[:3] + RECORDS[8:]), ""),
    "repeats, doubled": ("".join(RECORDS), "".join(RECORDS[:6] + RECORDS[5:]), ""),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_prediction_finds_its_place_again_within_a_few_passes(predicting, edit):
    prediction, reply, new = EDITS[edit]
    result = say(predicting, reply, prediction)
    length, unforeseeable = len(result.outputs[0].token_ids), len(predicting.get_tokenizer().encode(new))
    assert result.speculation.target_passes <= length / (WIDE + 1) + unforeseeable + (1 if edit == "none" else 7)


def test_a_prediction_is_followed_when_the_model_spells_it_in_other_tokens(predicting, merging):
    cut = FILE.index("minimum") + 3
    result = say(predicting, merging.encode(FILE[:cut]) + merging.encode(FILE[cut:]), FILE)
    assert result.speculation.target_passes <= len(merging.encode(FILE)) / (WIDE + 1) + 4


def test_sentencepiece_puts_no_space_before_a_prediction():
    tokenizer, text = sentencepiece(), "def a b\n  é a\n" * 2
    reply = tokenizer.encode("\n" + text, add_special_tokens=False)[2:]
    result = say(text_llm(tokenizer, method="prediction", num_speculative_tokens=40), reply, text)
    assert result.speculation.target_passes == 1


def test_counts_are_of_predicted_tokens_whoever_else_drafted_them():
    answer = baseline(tiny(), PROMPT, 21)[0]

    class Surer(forerun.Proposer):
        def propose(self, proposal):
            tokens = answer[proposal.positions[0] + 1 - len(PROMPT) :][: min(proposal.limits[0], 2)]
            return forerun.Draft.from_lists([tokens], confidence=[[1.0] * len(tokens)])

    settings = {
        "speculative_config": {"method": "surer", "num_speculative_tokens": 4},
        "plugins": [plugin(surer=Surer)],
    }
    counts = run(tiny(), greedy(21, prediction=answer), **settings).speculation
    assert (counts.target_passes, counts.accepted, counts.of("prediction")) == (4, 16, ProposerCounts(16, 0))
    assert counts.of("surer") == ProposerCounts(8, 0) and counts.accepted_by["prediction"] < 16
    # It ends on the third token of a draft of four, and the fourth is one that the model would not write.
    stop = next(index for index in (3, 8, 13) if answer[index] not in answer[:index])
    params = greedy(21, prediction=[*answer[: stop + 1], answer[stop + 1] ^ 1], stop_token_ids=[answer[stop]])
    assert run(tiny(), params, **settings).speculation.of("prediction") == ProposerCounts(stop - stop // 5, 1)
    assert run(tiny(), params).speculation.of("prediction") == ProposerCounts(0, 0)


METHODS = {
    "default": {},
    "chains": {"method": "ngram", "num_speculative_tokens": 4},
    "model": {"model": tiny(seed=1), "num_speculative_tokens": 4},
    "model under the budget": {"model": tiny(seed=1)},
    "sampled": {"model": tiny(seed=1), "num_speculative_tokens": 4, "draft_sample_method": "probabilistic"},
}


@pytest.mark.parametrize("method", METHODS)
def test_a_prediction_serves_beside_any_method_and_only_its_own_request(method, regions):
    answer = baseline(tiny(), PROMPT, 40)[0]
    with Engine(tiny(), speculative_config=METHODS[method], share_history=False, max_num_seqs=2) as engine:
        params = {"beside": greedy(60), "own": greedy(40, prediction=answer), "after": greedy(40)}
        for name, own in params.items():
            engine.add_request(name, ids(), own)
        results = drain(engine)
    assert all(result.outputs[0].token_ids[:40] == answer for result in results.values())
    assert [name for name, result in results.items() if "prediction" in result.speculation.by_proposer] == ["own"]
    assert results["own"].speculation.of("prediction").accepted >= 25
    assert not any(result.speculation.proposer_faults for result in results.values())
    assert bool(regions["_draft_ahead"]) == (method in ("model", "sampled"))  # once the prediction has gone


def test_the_ratio_test_keeps_the_distribution_when_predictions_and_sampled_drafts_share_a_step():
    model = tiny(vocab_size=4)
    config = {"model": tiny(seed=1, vocab_size=4), "draft_sample_method": "probabilistic", "acceptance": "rejection"}
    llm = LLM(model, speculative_config=config | {"num_speculative_tokens": 2})
    params = SamplingParams(n=600, seed=0, max_tokens=4, prediction=[1, 2, 2, 1])
    [result] = llm.generate(ids([1, 3]), params)
    assert min(result.speculation.of(name).rejected for name in ("prediction", "draft_model")) > 20
    seen = Counter(tuple(output.token_ids[:2]) for output in result.outputs)
    chances = {
        (a, b): float(logits_of(model, [1, 3])[-1].softmax(0)[a] * logits_of(model, [1, 3, a])[-1].softmax(0)[b])
        for a in range(4)
        for b in range(4)
    }
    assert all(stats.binomtest(seen[pair], 600, chance).pvalue > 1e-4 for pair, chance in chances.items())


def test_a_seed_replays_a_prediction_beside_sampled_drafts_whatever_else_runs():
    llm = LLM(
        tiny(vocab_size=4),
        speculative_config=METHODS["sampled"] | {"model": tiny(seed=1, vocab_size=4), "acceptance": "rejection"},
    )
    own, other = (
        SamplingParams(seed=3, max_tokens=60, prediction=[0, 1, 2, 3, 3, 2, 1, 0] * 9),
        SamplingParams(max_tokens=99),
    )
    alone, beside = llm.generate(ids([1]), own)[0], llm.generate([ids([1])] * 2, [own, other])[0]
    assert alone.outputs == beside.outputs and alone.speculation.of("prediction").rejected > 10


def test_a_prediction_is_read_in_each_of_its_forms_or_refused():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    for given in ("ab", {"type": "content", "content": "ab"}, {"type": "content", "content": parts}):
        assert SamplingParams(prediction=given).prediction == "ab"
    llm = LLM(tiny())
    for given, message in [
        ({"content": "a"}, "as a table"),
        ({"type": "content", "content": [{"type": "image"}]}, "its content must be"),
        ("a" * (2**21 + 1), "over 2,097,152"),
        ("\ud800", "not valid Unicode"),
        ([1, "a"], "only token ids"),
        ([64], "outside the vocabulary"),
        ("text", "needs a tokenizer"),
    ]:
        with pytest.raises(RequestError, match=message):
            llm.generate(ids(), greedy(prediction=given))


class Told(forerun.TokenProposer):
    """Drafts the token that a request names."""

    class RequestOptions(BaseModel):
        token: int | None = Field(default=None, ge=0)

    def prepare_request(self, arrival):
        Told.thread = threading.get_ident()
        return None if arrival.options.token is None else [64 // arrival.options.token]

    def add(self, admission):
        super().add(admission)
        assert admission.params.extra_args == {"token": admission.options.token}
        self.tokens = admission.prepared

    def guess(self, tokens, limit):
        return self.tokens


class OnStandby:
    def __init__(self, proposer):
        self.proposer = proposer

    @forerun.hookimpl
    def register_proposers(self, register):
        register("told", self.proposer, standby=True)


def test_a_proposer_reads_a_requests_options_and_one_that_none_reads_is_refused():
    config = {"method": "ngram", "num_speculative_tokens": 1}
    llm = LLM(tiny(), speculative_config=config, plugins=[OnStandby(Told)])
    params = [greedy(5, logit_bias={8: 100}, extra_args=own) for own in ({"token": 8}, None, {"token": 0})]
    told, untold, failing = (one.speculation for one in llm.generate([ids([1])] * 3, params))
    assert told.accepted_by == {"told": 2} and not untold.by_proposer and not failing.by_proposer
    assert (told.proposer_faults, failing.proposer_faults) == (0, 1)
    for own, message in (({"tokn": 1}, "did you mean 'token'"), ({"token": -1}, "for proposer 'told'.*token")):
        with pytest.raises(RequestError, match=message):
            llm.generate(ids(), greedy(extra_args=own))
    for off in (PLAIN, config | {"standby": False}):
        with pytest.raises(RequestError, match="no running proposer reads"):
            run(tiny(), params[0], speculative_config=off, plugins=[OnStandby(Told)])


def test_a_request_is_prepared_off_the_thread_that_steps():
    def note(output, logits):
        stepping.add(threading.get_ident())
        return logits

    async def main():
        async with AsyncEngine(tiny(), plugins=[OnStandby(Told)]) as engine:
            async for _ in engine.generate(ids(), greedy(2, logits_processors=[note]), "a"):
                pass

    stepping, Told.thread = set(), None
    asyncio.run(main())
    assert stepping and Told.thread not in {None, *stepping}


def test_a_proposer_that_would_cost_other_requests_is_not_put_on_standby(caplog):
    heavy = type("Heavy", (Told,), {"needs": forerun.Needs(taps=(1,))})
    assert run(tiny(), greedy(3), speculative_config={}, plugins=[OnStandby(heavy)]).finished
    assert "goes without proposer 'told', as: it needs taps" in caplog.text


SCHEMA = {
    "type": "object",
    "properties": {"enabled": {"type": "boolean"}, "retries": {"enum": [3, 7]}, "minimum_takings": {"const": "items"}},
    "required": ["enabled", "retries", "minimum_takings"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("bans", [{}, {"logit_bias": {5: -1}}])  # a ban leaves every spelling open
def test_dictated_text_is_drafted_and_forbidden_drafts_take_no_rows(merging, bans):
    params = SamplingParams(seed=1, max_tokens=100, structured_outputs={"json": SCHEMA}, **bans)
    [plain] = text_llm(merging, **PLAIN).generate("a", params)
    [fast] = text_llm(merging, method="filler", num_speculative_tokens=WIDE).generate("a", params)
    assert fast.outputs == plain.outputs and json.loads(fast.outputs[0].text).keys() == set(SCHEMA["required"])
    assert fast.speculation.of("filler").rejected == 0
    assert fast.speculation.tokens_per_pass > (1.5 if bans else 3)


def test_a_special_token_that_a_grammar_dictates_is_drafted():
    tokenizer = byte_level()
    turn = tokenizer.convert_tokens_to_ids("<|turn|>")
    form = {"grammar": f'start: /[cd]/ "go" <[{turn}]> "on" /[cd]/'}
    [result] = text_llm(tokenizer, method="forced", num_speculative_tokens=8).generate(
        "a", greedy(structured_outputs=form)
    )
    assert result.outputs[0].token_ids[3] == turn and result.outputs[0].drafted_by[1:6] == ["forced"] * 5
