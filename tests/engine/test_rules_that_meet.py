"""What wins when a form meets each other rule. Every case runs plainly and with drafts, on two kinds of tokenizer."""

import itertools
import json
import math
import re

import pytest

from forerun import LLM, RequestError, SamplingParams
from support import Oracle, build, forcing, plugin
from vocabularies import byte_level, sentencepiece

BOOLEAN = {"json": {"type": "boolean"}}
THOUGHT = r"<think>[a-z]{3,8}</think>(left|right)"
ANSWERS = {}


class Knowing(Oracle):
    """Drafts trees around whatever `ANSWERS` holds by now."""

    def draft(self, slot, position, limit):
        self.options.answers = ANSWERS[self.admissions[slot].choice]
        return super().draft(slot, position, limit)


class Writer:
    """A model with two end tokens and some padding, whose text must not depend on drafts."""

    def __init__(self, tokenizer):
        self.tokenizer, self.id = tokenizer, tokenizer.convert_tokens_to_ids
        self.ends = [self.id("<end>"), self.id("<|pad|>")]
        model = build(vocab_size=len(tokenizer) + 5, eos_token_id=self.ends)
        config = {"method": "knowing", "answers": [], "num_speculative_tokens": 5, "right": None, "trees": True}
        self.llm = LLM(
            model, tokenizer=tokenizer, device="cpu", speculative_config=config, plugins=[plugin(knowing=Knowing)]
        )

    def ids(self, characters):
        return [self.id(one) for one in characters]

    def __call__(self, form, prompt="a", **params):
        params = {"seed": 0, "n": 3, "max_tokens": 60, "structured_outputs": form} | params
        plain = self.llm.generate(prompt, SamplingParams(**params, speculation=False))[0]
        ANSWERS.update({output.index: output.token_ids for output in plain.outputs})
        drafted = self.llm.generate(prompt, SamplingParams(**params))[0]
        assert plain.error is None and drafted.outputs == plain.outputs
        return plain.outputs


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def write(request):
    return Writer(request.param())


def ended(outputs):
    return {(output.text, output.finish_reason, output.stop_reason) for output in outputs}


def test_a_form_takes_an_added_token_as_its_text_and_never_a_special_one(write):
    liking = dict.fromkeys(write.ids(["<think>", "</think>", "<|turn|>"]), 20)
    for form in ({"regex": THOUGHT}, {"grammar": 'start: <think> /[a-z]{3,8}/ </think> ("left" | "right")'}):
        for output in write(form, logit_bias=liking):
            assert re.fullmatch(THOUGHT, output.text) and output.finish_reason == "stop"
            assert output.token_ids[0] == write.id("<think>") and write.id("</think>") in output.token_ids
    for text in ("<|turn|>", "<end>"):
        assert ended(write({"choice": [text]}, logit_bias=liking)) == {(text, "stop", None)}
    [output] = write({"grammar": 'start: "a" <|turn|> "b"'}, n=1, skip_special_tokens=False)
    assert output.text == "a<|turn|>b" and write.id("<|turn|>") in output.token_ids


def test_dictated_text_takes_long_tokens_unless_a_rule_bans_them(write):
    long = write.ids(["<think>", "true", "</think>"])
    form = {"regex": "<think>true</think>"}
    assert all(output.token_ids[:-1] == long for output in write(form))
    assert ended(write(form, logit_bias=dict.fromkeys(long, -math.inf))) == {(form["regex"], "stop", None)}
    assert {output.text for output in write({"regex": "tr(ue)?"}, n=24, temperature=1e4)} == {"tr", "true"}


def test_a_forms_leading_space_is_kept_even_where_no_text_comes_before(write):
    assert ended(write({"regex": " a  b"}, {"prompt_token_ids": write.ends[:1]})) == {(" a  b", "stop", None)}


def rules(write):
    """Each of these bears on a boolean, and leaves "false" open."""
    letters = [token for token in write.ids(["t", "true", "<0x74>"]) if token is not None]
    return {
        "min_tokens": {"min_tokens": 20},
        "ignore_eos": {"ignore_eos": True},
        "stop": {"stop": ["x", "false!"]},
        "stop_token_ids": {"stop_token_ids": write.ids(["<|turn|>", "x"])},
        "bad_words": {"bad_words": ["true", "<end>"]},
        "logit_bias": {"logit_bias": dict.fromkeys(letters + write.ends, -math.inf) | {write.id("x"): 100}},
        "allowed_token_ids": {"allowed_token_ids": write.ids("falsex")},
        "penalties": {"repetition_penalty": 50, "frequency_penalty": 2, "presence_penalty": -2},
        "cuts": {"top_k": 1, "top_p": 0.01, "min_p": 0.9},
        "greedy": {"temperature": 0},
        "processors": {"logits_processors": [forcing(write.ends)]},
    }


def test_a_form_is_written_whole_whichever_two_rules_it_meets(write):
    for (first, one), (second, other) in itertools.combinations_with_replacement(rules(write).items(), 2):
        for output in write(BOOLEAN, n=2, **one | other):
            banned = {first, second} & {"bad_words", "logit_bias", "allowed_token_ids"}
            assert output.text in (["false"] if banned else ["true", "false"]), (first, second)
            assert output.finish_reason == "stop", (first, second)


def test_the_other_rules_hold_wherever_the_form_leaves_a_choice(write):
    form, eager = {"regex": "[a-d]{1,9}"}, dict.fromkeys(write.ends, 100)
    assert {len(output.text) for output in write(form, logit_bias=eager)} == {1}
    assert {len(output.text) for output in write(form, logit_bias=eager, min_tokens=4)} == {4}
    for holding in ({"min_tokens": 20}, {"ignore_eos": True}):
        assert {(len(one.text), one.finish_reason) for one in write(form, logit_bias=eager, **holding)} == {(9, "stop")}
    assert ended(write(form, allowed_token_ids=write.ids("cx"))) == {("c" * 9, "stop", None)}
    assert ended(write(form, logits_processors=[forcing(write.ids("dad") + write.ends)])) == {("dad", "stop", None)}
    for output in write(form, min_tokens=9, bad_words=["ab", "c"], allowed_token_ids=write.ids("abcd")):
        assert len(output.text) == 9 and "ab" not in output.text and "c" not in output.text
    liking = dict.fromkeys(write.ids("abcd"), 100)  # which the penalty then divides
    for output in write({"regex": "[a-d]{4}"}, "x", logit_bias=liking, repetition_penalty=50):
        assert sorted(output.text) == list("abcd")


def test_where_every_way_on_is_banned_a_whole_form_ends(write):
    assert ended(write({"regex": "ab*"}, min_tokens=9, allowed_token_ids=write.ids("a"))) == {("a", "stop", None)}


def test_bans_that_leave_an_unfinished_form_no_token_fail_its_request(write):
    params = SamplingParams(structured_outputs={"regex": "ab"}, allowed_token_ids=write.ids("a"))
    [result] = write.llm.generate("a", params)
    assert "exclude every token" in result.error and result.error_is_own and result.outputs[0].text == "a"


def test_a_form_does_not_lead_into_a_bad_word(write):
    texts = ["yes sir", "no"]
    for form in ({"choice": texts}, {"regex": "|".join(texts)}, {"json": {"enum": texts}}):
        assert {
            output.text.strip('"') for output in write(form, n=6, bad_words=["sir"], logit_bias={write.id("y"): 9})
        } == {"no"}
    with pytest.raises(RequestError, match="each choice holds"):
        write({"choice": ["yes"]}, bad_words=["yes"])


def test_each_end_token_and_a_special_stop_token_may_end_a_whole_form(write):
    turn = write.id("<|turn|>")
    for end in (*write.ends, turn):
        [output] = write({"regex": "ab+"}, n=1, logit_bias={end: 100}, stop_token_ids=[turn])
        assert (output.text, output.token_ids[-1], output.stop_reason) == ("ab", end, turn if end == turn else None)


def test_a_stop_string_a_stop_token_of_text_and_max_tokens_cut_a_form_and_say_so(write):
    form, spelt = {"regex": "abcd"}, {"allowed_token_ids": write.ids("abcd")}
    assert ended(write(form, stop="c")) == {("ab", "stop", "c")}
    assert ended(write(form, stop_token_ids=write.ids("c"), **spelt)) == {("ab", "stop", write.id("c"))}
    assert ended(write(form, stop="c", stop_token_ids=write.ids("b"), min_tokens=3, **spelt)) == {
        ("abcd", "stop", None)
    }
    assert ended(write(form, max_tokens=3)) == {("abc", "length", None)}
    assert ended(write(form, max_tokens=4)) == {("abcd", "stop", None)}


def test_a_long_json_text_is_the_same_with_drafts(write):
    schema = {
        "type": "array",
        "items": {"type": "array", "items": {"enum": ["left", "潮", 1]}, "maxItems": 2},
        "minItems": 5,
        "maxItems": 5,
    }
    assert all(len(json.loads(output.text)) == 5 for output in write({"json": schema}, max_tokens=120))
