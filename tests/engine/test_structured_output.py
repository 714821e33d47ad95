import json
import re

import jsonschema_rs
import pytest

from forerun import LLM, RequestError, SamplingParams, StructuredOutputsParams
from support import PLAIN, SMOL, WHOLE, ids, oracle, run, tiny

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["red", "绿", 3]}, "maxItems": 3},
        "ok": {"type": "boolean"},
    },
    "required": ["name", "tags", "ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("form", "fits"),
    [
        ({"json": SCHEMA}, lambda text: jsonschema_rs.is_valid(SCHEMA, json.loads(text))),
        ({"json": json.dumps(SCHEMA)}, lambda text: jsonschema_rs.is_valid(SCHEMA, json.loads(text))),
        ({"regex": r"[a-c]{3,9}-[0-9]"}, re.compile(r"[a-c]{3,9}-[0-9]").fullmatch),
        ({"choice": ["yes", 'a "b"\n', "不"]}, lambda text: text in ("yes", 'a "b"\n', "不")),
    ],
)
def test_the_text_has_its_form_and_equals_plain_decodings_whatever_is_drafted(text_model, form, fits):
    params = SamplingParams(seed=0, n=4, max_tokens=110, logprobs=1, structured_outputs=form)
    plain = run(text_model, params, "a").outputs
    assert all(output.finish_reason == "stop" and fits(output.text) for output in plain)
    trees = oracle({("0", one.index): one.token_ids for one in plain}, 7, right=None, trees=True)
    result = run(text_model, params, "a", **trees)
    assert result.outputs == plain and result.speculation.accepted > 0
    assert run(text_model, params, "a", speculative_config=WHOLE, max_num_batched_tokens=9).outputs == plain


def test_a_choice_may_hold_any_character(text_model):
    texts = ["a\x7fb", "".join(map(chr, range(32))), "\x80\x9f\u2028", "\"'", "\\", "\\u0041\\n", "é不😀", "/a|b*/"]
    params = [SamplingParams(max_tokens=40, structured_outputs={"choice": [text]}) for text in texts]
    results = LLM(text_model, speculative_config=PLAIN).generate(["a"] * len(texts), params)
    assert [(one.outputs[0].text, one.outputs[0].finish_reason) for one in results] == [(t, "stop") for t in texts]


def test_a_published_model_writes_json_with_speculation_on():
    messages = [{"role": "user", "content": 'Repeat this as JSON: {"city": "Rome", "country": "Italy"}'}]
    params = SamplingParams(temperature=0, max_tokens=60, structured_outputs=StructuredOutputsParams(json_object=True))
    plain, fast = (LLM(SMOL, speculative_config=c, warm_up=False).chat(messages, params)[0] for c in (PLAIN, WHOLE))
    assert isinstance(json.loads(fast.outputs[0].text), dict) and fast.outputs == plain.outputs
    assert fast.speculation.tokens_per_pass > 1.3


def nested(depth, inner=None):
    return {"type": "array", "items": nested(depth - 1, inner)} if depth else inner or {"type": "integer"}


def chained(links, depth=1):
    chain = {f"d{n}": nested(depth, {"$ref": f"#/$defs/d{n + 1}"}) for n in range(links)}
    return {"$defs": chain | {f"d{links}": nested(0)}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(("links", "depth"), [(370, 1), (22, 60)])
def test_the_longest_chains_of_references_that_are_allowed_compile(text_model, links, depth):
    params = SamplingParams(max_tokens=1, structured_outputs={"json": chained(links, depth)})
    assert run(text_model, params, "a").outputs[0].text == "["


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"structured_outputs": {}}, "exactly one of"),
        ({"structured_outputs": {"json": {"type": "thing"}}}, "cannot be used"),
        ({"structured_outputs": {"json": {"$ref": "#/$defs/missing"}}}, "cannot be used"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"json": nested(70)}}, "nested more than"),
        ({"structured_outputs": {"json": chained(2000)}}, "distinct"),
        ({"structured_outputs": {"choice": ["a"] * 2000}}, "at most 1024"),
        ({"structured_outputs": {"regex": "a" * 200_000}}, "shorten it"),
        ({"structured_outputs": {"self": 1}}, "'self'"),
        ({"structured_outputs": {"regex": "("}}, "cannot be used"),
    ],
)
def test_a_form_that_cannot_be_honoured_is_refused(text_model, params, message):
    with pytest.raises(RequestError, match=message):
        run(text_model, SamplingParams(**params), "a")


def test_it_needs_a_tokenizer():
    with pytest.raises(RequestError, match="needs a tokenizer"):
        run(tiny(), SamplingParams(structured_outputs={"regex": "a"}), ids())
