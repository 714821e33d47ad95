"""From a conversation with tools to a prompt."""

import json
import re

import pytest

from chat_families import ALL, FAMILIES, NO_TOOLS, called, function, llm_of, model_for, new_llm, tokenizer_of
from forerun import LLM, RequestError, SamplingParams
from support import PLAIN
from vocabularies import sentencepiece

TOOLS = [function("read", path={"enum": ["a", "b"]})]
HI = [{"role": "user", "content": "hi"}]
ONE = SamplingParams(max_tokens=1)


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def prompt_of(llm, messages, **options):
    return llm.chat(messages, ONE, **options)[0]


def with_template(template):
    return {"chat_template": "{% for m in messages %}" + template + "{% endfor %}"}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_template_that_knows_tools_writes_the_prompt_as_in_transformers(name):
    call = called("read", path="a")
    said = {"role": "assistant", "content": "", "tool_calls": [call]}
    theirs = [*HI, said | dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "So."), result(call["id"], "A")]
    expected = tokenizer_of(name).apply_chat_template(theirs, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    as_text = {"tool_calls": [call | {"function": {"name": "read", "arguments": '{"path":"a"}'}}], "content": None}
    for key in ("reasoning", "reasoning_content"):
        ours = [*HI, said | as_text | {key: "So."}, theirs[-1]]
        assert prompt_of(llm_of(name), ours, tools=TOOLS).prompt_token_ids == expected


@pytest.mark.parametrize("name", ALL)
def test_every_call_and_result_is_shown_in_the_order_of_the_calls(name):
    calls = [called("read", path=f"P{index}!") | {"id": f"call_{index}"} for index in (1, 2)]
    messages = [*HI, {"role": "assistant", "tool_calls": calls}, result("call_2", "R2!"), result("call_1", "R1!")]
    prompt = prompt_of(llm_of(name), messages, tools=TOOLS).prompt
    parallel = name == NO_TOOLS or FAMILIES[name].parallel
    assert re.findall(r"(\w\d)!", prompt) == (["P1", "P2", "R1", "R2"] if parallel else ["P1", "R1", "P2", "R2"])
    assert json.dumps(TOOLS) in prompt


def test_a_python_function_is_a_tool():
    def read(path: str):
        """Read a file.

        Args:
            path: Where it is.
        """

    assert '"description": "Where it is."' in prompt_of(llm_of(NO_TOOLS), HI, tools=[read]).prompt


@pytest.mark.parametrize(
    "refusal, shown",
    [
        ("false", "system:a|system:b|user:c|user:d|system:e|"),
        ("m.role == 'system' and not loop.first", "system:a\n\nb|user:c|user:d|user:e|"),
        ("m.role == 'system' or (not loop.first and m.role == loop.previtem.role)", "user:a\n\nb\n\nc\n\nd\n\ne|"),
    ],
)
def test_roles_that_a_template_refuses_are_given_to_it_as_the_users(refusal, shown):
    template = with_template(
        "{% if " + refusal + " %}{{ raise_exception('no') }}{% endif %}{{ m.role }}:{{ m.content }}|"
    )
    roles = ["system", "system", "user", "user", "system"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcde", strict=True)]
    assert prompt_of(llm_of("qwen3"), messages, **template).prompt == shown


@pytest.mark.parametrize("name", ALL)
def test_a_users_or_a_tools_text_that_looks_like_a_marker_stays_text(name):
    llm = llm_of(name)
    tokenizer = llm.get_tokenizer()
    controls = set(tokenizer.added_tokens_decoder)

    def prompt(text):
        tools = [function("read", **{text: {"description": text}})]
        said = {
            "role": "assistant",
            "content": "a" + text,
            "reasoning": text,
            "tool_calls": [called("read", **{text: text})],
        }
        return prompt_of(llm, [{"role": "user", "content": text}, said, result("a1b2c3d4e", text)], tools=tools)

    markers = "".join(tokenizer.convert_ids_to_tokens(sorted(controls))) + "\U000f0001<think>"
    plain, marked = prompt("a"), prompt(markers)
    assert [one for one in marked.prompt_token_ids if one in controls] == [
        one for one in plain.prompt_token_ids if one in controls
    ]
    assert tokenizer.decode(marked.prompt_token_ids) == marked.prompt and markers in marked.prompt


@pytest.mark.parametrize("shown", ["[m.content]", "m.content | tojson(ensure_ascii=true)"])
def test_a_marker_stays_the_same_text_where_a_template_quotes_it(shown):
    reply = prompt_of(llm_of("qwen3"), [{"role": "user", "content": "<end>"}], **with_template("{{ " + shown + " }}"))
    assert reply.prompt.strip("[]'\"") == "<end>" and 256 not in reply.prompt_token_ids


def test_sentencepiece_adds_no_space_where_a_marker_is_kept_as_text():
    tokenizer = sentencepiece()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"
    with LLM(model_for(tokenizer), tokenizer=tokenizer, speculative_config=PLAIN) as llm:
        ids = prompt_of(llm, [{"role": "user", "content": "a<|turn|>b <s> true"}]).prompt_token_ids
    assert tokenizer.decode(ids) == "a<|turn|>b <s> true<|turn|>"
    assert [one for one in ids if one in tokenizer.added_tokens_decoder] == tokenizer.convert_tokens_to_ids(
        ["true", "<|turn|>"]
    )


def test_a_programs_own_markers_are_kept():
    llm = llm_of("qwen3")
    [think] = llm.get_tokenizer().encode("<think>")
    for messages, options in (
        ([{"role": "system", "content": "<think>"}, *HI], {}),
        ([*HI, {"role": "assistant", "content": "<think>a</think>b"}, *HI], {}),
        ([*HI, {"role": "assistant", "content": "<think>a"}], {"continue_final_message": True}),
    ):
        assert think in (reply := prompt_of(llm, messages, **options)).prompt_token_ids
        assert reply.outputs[0].reasoning_tokens == bool(options)


@pytest.mark.parametrize("name", ALL)
def test_the_tenth_turn_reads_only_its_new_tokens(name):
    llm, messages, known = llm_of(name), list(HI), 0
    params = SamplingParams(temperature=0, max_tokens=200)
    for turn in range(10):
        options = {"tool_choice": "read" if turn < 9 else "none", "thinking_token_budget": 0}
        [reply] = llm.chat(messages, params, tools=TOOLS, **options)
        assert reply.num_cached_tokens >= known - 16  # the cache holds whole pages
        message, written = reply.outputs[0].message, len(reply.outputs[0].token_ids)
        # The templates of the others leave out empty reasoning or a marker, so that the last reply is new text too.
        known = len(reply.prompt_token_ids) + written * (name in (NO_TOOLS, "lfm2", "mistral, as a list"))
        known -= len("<think>\n") * (name == "qwen3.5")
        messages += [message, *(result(call["id"], f"turn {turn}") for call in message.get("tool_calls", ()))]
    assert len(messages) == 20


def test_the_tools_of_a_request_that_forbids_calls_can_be_left_out():
    llm = new_llm("qwen3", exclude_tools_when_tool_choice_none=True)
    assert "read" not in prompt_of(llm, HI, tools=TOOLS, tool_choice="none").prompt


@pytest.mark.parametrize(
    "message, problem",
    [
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "needs a 'function' with a 'name'"),
        ({"role": "user", "content": "\udfff"}, "not valid Unicode"),
        (
            {"role": "assistant", "tool_calls": [{"name": "a", "arguments": '{"a":' + "[" * 200 + "]" * 200 + "}"}]},
            "nested",
        ),
    ],
)
def test_a_faulty_message_is_refused(message, problem):
    with pytest.raises(RequestError, match=problem):
        prompt_of(llm_of("qwen3"), [message])
