"""Forced and strict calls, and forms that wait for the reasoning, on random models that would write anything."""

import json

import jsonschema_rs
import pytest
from pydantic import BaseModel, Field

from chat_families import (
    ALL,
    FAMILIES,
    Family,
    called,
    function,
    llm_of,
    model_for,
    new_llm,
    reply_text,
    saying,
    tokenizer_of,
)
from forerun import LLM, RequestError, SamplingParams
from support import PLAIN

HI = [{"role": "user", "content": "hi"}]
REASONERS = [name for name, family in FAMILIES.items() if family.reasons]
YES = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"], "additionalProperties": False}


class Node(BaseModel):
    size: int = Field(ge=3, le=9)
    next: "Node | None" = None


class Order(BaseModel):
    code: str = Field(pattern="^[a-c]{2}$")
    first: Node
    note: str | None
    tags: list[str] = []
    either: bool | str = False


TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": Order.model_json_schema()}},
    function("pick", colour={"enum": ["red", "redder", None]}, flag_={"type": "boolean"}, any_={}),
    {"type": "function", "function": {"name": "now"}},
]
SCHEMAS = {one["function"]["name"]: one["function"].get("parameters", {"maxProperties": 0}) for one in TOOLS}


def chat(name, text=None, llm=None, params=None, **options):
    """The reply of a model that wants to write `text`."""
    llm = llm or llm_of(name)
    leads = [] if text is None else [saying(llm.get_tokenizer().encode(text, add_special_tokens=False))]
    params = SamplingParams(**{"temperature": 0, "max_tokens": 300, "logits_processors": leads} | (params or {}))
    [result] = llm.chat(HI, params, **options)
    assert not result.error
    return result.outputs[0]


def calls_of(output):
    calls = [one["function"] for one in output.message.get("tool_calls", ())]
    return [(one["name"], json.loads(one["arguments"])) for one in calls]


def hurrying(name):
    """A logits processor under which a random model soon ends what it has begun."""
    tokenizer = tokenizer_of(name)
    ends = ['"', "}", "]", ",", "\n", "<end>", '<|"|>', "<|end|>", "<channel|>", "[/THINK]", "</think>", "</parameter>"]
    spelt = [tokenizer.encode(one, add_special_tokens=False) for one in ends]

    def hurry(output, logits):
        logits *= 0.1
        for tokens in spelt:
            begun = max(size for size in range(len(tokens)) if output[len(output) - size :] == tokens[:size])
            logits[tokens[begun]] = 20 if begun else 3.5
        return logits

    return hurry


@pytest.mark.parametrize("name", ALL)
def test_a_required_or_named_call_is_made_and_matches_its_schema(name):
    params = SamplingParams(seed=1, n=3, max_tokens=900, logits_processors=[hurrying(name)])
    for choice in ("required", {"type": "function", "function": {"name": "order"}}):
        [result] = llm_of(name).chat(HI, params, tools=TOOLS, tool_choice=choice)
        for output in result.outputs:
            assert output.finish_reason == "stop" and output.message["content"] is None, output.text
            names = [called for called, _ in calls_of(output)]
            assert names == ["order"] or (choice == "required" and names)
            for tool, arguments in calls_of(output):
                jsonschema_rs.validate(SCHEMAS[tool], arguments)


@pytest.mark.parametrize("name", ALL)
def test_a_grammar_lets_a_model_write_as_its_template_does_and_nothing_against_a_strict_schema(name):
    family = FAMILIES.get(name, Family(""))
    tools = [function("add", strict=True, rows={"type": "array", "items": YES}, text={"type": "string"})]
    tools += [function("loose", size={"type": "integer"})]
    good = [("add", {"rows": [{"yes": True}, {"yes": False}], "text": ' a\n"b"'}), ("loose", {"other": "x"})]
    good = good[: 1 + family.parallel]
    said = {"role": "assistant", "reasoning": "So." * family.reasons, "content": "Well." * family.talks}
    text = reply_text(name, said | {"tool_calls": [called(tool, **arguments) for tool, arguments in good]})
    output = chat(name, text, tools=tools)
    assert calls_of(output) == good and (output.message["content"] or "") == said["content"]
    assert output.message.get("reasoning", "") == said["reasoning"]
    assert chat(name, reply_text(name, said | {"content": "No."}), tools=tools).message["content"] == "No."
    bad = reply_text(name, said | {"tool_calls": [called("add", rows=[7], text="")]})
    assert calls_of(chat(name, bad, tools=tools)) != [("add", {"rows": [7], "text": ""})]
    tools[0]["function"]["strict"] = False
    assert calls_of(chat(name, bad, tools=tools)) == [("add", {"rows": [7], "text": ""})]
    assert len(calls_of(chat(name, text, tools=tools, parallel_tool_calls=False))) == 1
    refused = chat(name, text, tools=tools, tool_choice="none", params={"max_tokens": 90})
    assert not calls_of(refused) and "rows" not in refused.text


def as_written(name, tool, arguments, **options):
    """The calls of a model that wants to give a tool these arguments."""
    said = {"role": "assistant", "reasoning": "So." * FAMILIES[name].reasons, "content": ""}
    text = reply_text(name, said | {"tool_calls": [called(tool["name"], **arguments)]})
    return calls_of(chat(name, text, tools=[tool], **options))


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "lfm2"])
def test_a_set_has_each_item_once(name):
    class Sets(BaseModel):
        groups: dict[str, set[frozenset[float]]]
        plain: list[int]

    tool = {"name": "f", "parameters": Sets.model_json_schema()}
    calls = as_written(name, tool, {"groups": {"a": [[1, 1.0], [2], [1]]}, "plain": [3, 3]}, tool_choice="required")
    assert calls == [("f", {"groups": {"a": [[1], [2]]}, "plain": [3, 3]})]


@pytest.mark.parametrize("name, key", [("qwen3.5", "-i 名"), ("gemma4", "-i.名"), ("lfm2", "dry-run")])
@pytest.mark.parametrize("strict", [False, True])
def test_a_held_call_can_have_any_parameter_that_its_format_can_write(name, key, strict):
    tool = function("f", strict, **{key: {"type": "boolean"} if name != "qwen3.5" else {"type": "string"}})["function"]
    arguments = {key: name != "qwen3.5" or "a"}
    assert as_written(name, tool, arguments, parallel_tool_calls=False) == [("f", arguments)]


_TEXTS = {"type": "object", "properties": {"a": {"type": "string"}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"additionalProperties": {"type": "string"}},
        {"type": "object", "$ref": "#/$defs/T", "$defs": {"T": _TEXTS}},
        _TEXTS | {"$id": "urn:a"},
    ],
)
def test_a_bare_string_of_digits_is_read_by_the_schema_that_held_it(schema):
    assert as_written("qwen3.5", {"name": "f", "parameters": schema}, {"a": "12"}, tool_choice="f") == [
        ("f", {"a": "12"})
    ]


def test_a_model_spells_its_own_format_in_its_own_tokens():
    """Qwen3.5 writes "<" and "function", though its vocabulary has the longer "<f"."""
    tokenizer = tokenizer_of("qwen3.5")
    tokens = tokenizer.encode(reply_text("qwen3.5", {"reasoning": "So.", "tool_calls": [called("now")]}))
    tokenizer.add_tokens(["<f"])
    with LLM(model_for(tokenizer), tokenizer=tokenizer, speculative_config=PLAIN) as llm:
        output = chat(None, None, llm, {"logits_processors": [saying(tokens)]}, tools=TOOLS, tool_choice="now")
    assert list(output.token_ids[: len(tokens)]) == tokens


def test_a_held_call_that_could_not_be_read_back_is_refused():
    with pytest.raises(RequestError, match="cannot call a tool named 'a/b'"):
        chat("lfm2", tools=[function("a/b")], tool_choice="required")
    assert calls_of(chat("lfm2", tools=[function("a.b-c")], tool_choice="a.b-c")) == [("a.b-c", {})]


def test_a_small_schema_that_asks_for_a_huge_grammar_is_refused_at_once():
    rows = {"$ref": "#/$defs/rows"}
    row = {"type": "object", "properties": {f"k{index}": rows for index in range(100)}}
    schema = {"properties": {"a": rows}, "$defs": {"rows": {"type": "array", "items": row}}}
    with pytest.raises(RequestError, match="the tools are too large"):
        chat("gemma4", tools=[{"name": "f", "parameters": schema}], tool_choice="required")


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_a_call_of_any_of_the_most_tools_can_be_held(name):
    tools = [function(f"f{index}") for index in range(1024)]
    text = reply_text(name, {"reasoning": "So.", "tool_calls": [called("f1023")]})
    unshown = FAMILIES[name].template.replace("tools | tojson", "tools[0] | tojson")
    assert calls_of(chat(name, text, tools=tools, parallel_tool_calls=False, chat_template=unshown)) == [("f1023", {})]


@pytest.mark.parametrize("name", REASONERS)
def test_a_form_binds_only_after_the_reasoning(name):
    thinking = reply_text(name, {"role": "assistant", "reasoning": 'Free {"text', "content": "Oh, anything."})
    distinct = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "uniqueItems": True}
    for form, answers in (
        ({"json": YES}, ['{"yes": true}', '{"yes": false}']),
        ({"json": distinct}, ["[1, 2]", "[2, 1]"]),
        ({"choice": ["<a>", "b"]}, ["<a>", "b"]),
    ):
        output = chat(name, thinking, params={"structured_outputs": form})
        assert output.message["reasoning"] == 'Free {"text' and output.message["content"] in answers
        assert output.finish_reason == "stop" and output.reasoning_tokens >= len('Free {"text')


@pytest.mark.parametrize("name", ["qwen3", "hermes, in plain text"])
def test_a_model_that_does_not_reason_begins_its_form_at_once(name):
    for text in ("<a>", "<thin", "b"):
        output = chat(name, text, params={"structured_outputs": {"choice": ["<a>", "<thin", "b"]}})
        assert output.message == {"role": "assistant", "content": text}
    whole = "<think>a</think>b"  # a form that has the markers describes the reasoning too
    assert chat(name, params={"structured_outputs": {"regex": whole}}).text == whole


def test_the_effort_reaches_the_template_and_a_prompt_that_closes_the_reasoning_leaves_none():
    output = chat("qwen3.5", "<think>a", params={"structured_outputs": {"choice": ["b"]}}, reasoning_effort="none")
    assert (output.text, output.reasoning_tokens) == ("b", 0)


@pytest.mark.parametrize("name", REASONERS)
def test_a_thinking_budget_ends_the_reasoning(name):
    text = reply_text(name, {"role": "assistant", "reasoning": "abcdefghijklmnop", "content": "No."})
    output = chat(name, text, params={"structured_outputs": {"choice": ["Yes."]}}, thinking_token_budget=6)
    assert output.message["content"] == "Yes." and output.message["reasoning"] in ("abcde", "abcdef")


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "llama3"])
def test_with_tools_and_a_schema_a_model_may_call_or_must_answer_by_the_schema(name):
    said = {"role": "assistant", "reasoning": "So." * FAMILIES[name].reasons, "content": ""}
    options = {"tools": TOOLS, "params": {"structured_outputs": {"json": YES}}}
    assert calls_of(chat(name, reply_text(name, said | {"tool_calls": [called("now")]}), **options)) == [("now", {})]
    answer = chat(name, reply_text(name, said | {"content": '{"yes": maybe'}), **options)
    jsonschema_rs.validate(YES, json.loads(answer.message["content"]))


@pytest.mark.parametrize("name", ["qwen3", "hermes, in plain text", "gpt-oss"])
def test_drafts_change_no_token_of_a_held_reply(name):
    drafting = new_llm(
        name, speculative_config={"method": ["ngram", "recycle"], "num_speculative_tokens": 6}, warm_up=False
    )
    start = tokenizer_of(name).encode(reply_text(name, {"role": "assistant", "reasoning": "aaaaa", "content": ""}))
    params = SamplingParams(seed=3, n=3, max_tokens=200, logits_processors=[hurrying(name), saying(start[:-4])])
    options = {"tools": TOOLS, "tool_choice": "required", "thinking_token_budget": 20}
    for _ in range(2):  # the second time, the drafts are good
        [plain], [drafted] = (llm.chat(HI, params, **options) for llm in (llm_of(name), drafting))
        assert [one.token_ids for one in drafted.outputs] == [one.token_ids for one in plain.outputs]
    assert drafted.speculation.accepted


def test_the_operator_can_hold_every_call_and_name_the_formats():
    tools, text = [function("add", size={"enum": [1]})], '<tool_call>\n{"name": "add", "arguments": {"size": 2}}'
    for level, size in (("function", 2), ("parameter", 1)):
        llm = new_llm("qwen3", tool_strict_level=level)
        output = chat(None, text + "oops", llm, {"logit_bias": {256: 100}}, tools=tools)
        assert calls_of(output) == [("add", {"size": size})]
    llm = new_llm("qwen3", tool_call_parser="qwen3_xml", reasoning_parser="none", enable_auto_tool_choice=True)
    output = chat(None, "<think>a</think><tool_call><function=add></function></tool_call>", llm, tools=tools)
    assert (output.message["content"], calls_of(output)) == ("<think>a</think>", [("add", {})])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tools": [{"name": "a b"}]}, "use at most 128 letters"),
        ({"tools": [{"type": "web_search"}]}, "must be a Python function, or"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "with the type 'object'"),
        ({"tools": [{"name": "a"}, {"name": "a", "description": "b"}]}, "two different tools are named 'a'"),
        ({"tools": [lambda x: x]}, "needs type hints"),
        ({"tools": TOOLS, "tool_choice": "any"}, "names 'any', which is not among the tools"),
        ({"tool_choice": "required"}, "there is no tool to call"),
        ({"tools": [function("a", True, b={"pattern": "(?=a)"})]}, "the tool 'a' .*cannot look around"),
        ({"tools": [function("a", True, b={"uniqueItems": True, "minItems": 2})]}, "the tool 'a' .*uniqueItems"),
        ({"tools": TOOLS, "tool_choice": "now", "params": {"structured_outputs": {"regex": "a"}}}, "drop one"),
        ({"thinking_token_budget": 1.5}, "a whole number"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, message):
    with pytest.raises(RequestError, match=message):
        chat("qwen3", **options)
