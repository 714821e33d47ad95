"""Tools and reasoning on the three routes. The official clients' types say what each reply and event must hold."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from chat_families import model_for, tokenizer_of
from forerun.frontends.server import wire
from serving import KEY

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
FUNCTION = {"name": "write", "description": "Writes.", "parameters": SCHEMA}
BODIES = {
    CHAT: {"messages": HI, "tools": [{"type": "function", "function": FUNCTION}]},
    RESPONSES: {"input": "hi", "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {
        "messages": HI,
        "tools": [{"name": "write", "description": "Writes.", "input_schema": SCHEMA}],
        "max_tokens": 32000,
    },
}
LONG = "潮汐 " * 100
ARGUMENTS = [{"text": "a"}, {"text": LONG}]


def call(name="write", **arguments):
    return f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def saying(text):
    return {"structured_outputs": {"choice": [text]}}


SAID = saying("<think>\nSo.\n</think>\n\nWell." + call(text="a") + call(text=LONG))


@pytest.fixture(scope="module")
def app(app_of):
    tokenizer = tokenizer_of("qwen3")
    with app_of(
        model_for(tokenizer), tokenizer=tokenizer, max_model_len=2048, speculative_config={}, warm_up=False
    ) as own:
        yield own


def claude(app, key=KEY):
    return anthropic.Anthropic(
        base_url="http://127.0.0.1", api_key=key, max_retries=0, http_client=app.http, timeout=99
    )


def prompt_of(app, body, route):
    """The prompt that the engine gets."""
    seen, turn = [], app.service.tokenizing.turn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app.service.tokenizing, "turn", lambda *given: seen.append(turn(*given)) or seen[-1])
        reply = app.reply(body | saying("</think>"), route)
    counting = {RESPONSES: "/input_tokens", MESSAGES: "/count_tokens"}
    if route in counting:
        usage = reply["usage"]["input_tokens"] + reply["usage"].get("cache_read_input_tokens", 0)
        assert app.reply(body, route + counting[route])["input_tokens"] == usage == len(seen[0].token_ids())
    return seen[0].text


def test_a_chat_gives_reasoning_text_and_calls_whole_or_streamed(app):
    body = BODIES[CHAT] | SAID | {"n": 2}
    whole = ChatCompletion.model_validate(app.reply(body), strict=True)
    chunks = [ChatCompletionChunk.model_validate(one, strict=True) for one in app.reply(body | {"stream": True})]
    with app.client.chat.completions.stream(model="m", messages=HI, extra_body=body) as stream:
        streamed = stream.get_final_completion()
    for choice in (*whole.choices, *streamed.choices):
        assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == (
            "So.",
            "Well.",
            "tool_calls",
        )
        assert [json.loads(one.function.arguments) for one in choice.message.tool_calls] == ARGUMENTS
    assert len({one.id for choice in whole.choices for one in choice.message.tool_calls}) == 4
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2 * (2 + len("\nSo.\n"))
    pieces = [one for chunk in chunks for one in chunk.choices[0].delta.tool_calls or () if not chunk.choices[0].index]
    assert [one.index for one in pieces if one.id] == [0, 1]
    for option, keys in (
        ({"include_reasoning": False}, set()),
        ({"reasoning_format": "deepseek"}, {"reasoning_content"}),
    ):
        assert app.reply(body | option)["choices"][0]["message"].keys() == {"role", "content", "tool_calls", *keys}
    raw = app.reply(body | {"reasoning_format": "none"})["choices"][0]["message"]
    assert raw["content"] == "<think>\nSo.\n</think>\n\nWell."


def test_a_response_has_an_item_for_each_part_and_the_events_that_build_it(app):
    body = BODIES[RESPONSES] | SAID
    whole = Response.model_validate(app.reply(body, RESPONSES))
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(app.reply(body | {"stream": True}, RESPONSES))
    assert [one.sequence_number for one in events] == list(range(len(events)))
    assert [events[0].type, events[-1].type] == ["response.created", "response.completed"]
    assert [one.item for one in events if one.type == "response.output_item.done"] == events[-1].response.output
    with app.client.responses.stream(model="m", input="hi", extra_body=body) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("So.", "Well.")
        assert [json.loads(one.arguments) for one in calls] == ARGUMENTS
        assert response.usage.output_tokens_details.reasoning_tokens == 7
    deltas = {}
    for event in (one for one in events if one.type.endswith(".delta")):
        deltas[event.output_index] = deltas.get(event.output_index, "") + event.delta
    assert list(deltas.values()) == ["So.", "Well.", *(json.dumps(one, ensure_ascii=False) for one in ARGUMENTS)]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_message_has_a_block_for_each_part_and_its_thinking_can_be_sent_back(app, display):
    body = BODIES[MESSAGES] | {"thinking": {"type": "adaptive", "display": display}}
    whole = Message.model_validate(app.reply(body | SAID, MESSAGES))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(app.reply(body | SAID | {"stream": True}, MESSAGES))
    with claude(app).messages.stream(model="m", **body, extra_body=SAID) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text) == ("So." * (display != "omitted"), "Well.")
        assert [one.input for one in calls] == ARGUMENTS and message.stop_reason == "tool_use"
        back = [*HI, {"role": "assistant", "content": [one.model_dump() for one in message.content]}]
        assert "<think>\nSo.\n</think>" in prompt_of(app, body | {"messages": back}, MESSAGES)
    assert streamed.usage.cache_read_input_tokens > 0 and streamed.usage.input_tokens <= 16


def test_one_conversation_is_the_same_prompt_on_each_route(app):
    arguments, system = '{"text":"a"}', {"role": "system", "content": "Late."}
    chat = [
        {"role": "developer", "content": "Be brief."},
        *HI,
        {
            "role": "assistant",
            "reasoning_content": "So.",
            "content": "Well.",
            "tool_calls": [{"id": "c", "type": "function", "function": {"name": "write", "arguments": arguments}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "Error: full"},
        *HI,
        system,
    ]
    items = [
        {"type": "message", "role": "user", "id": "m", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "So."}]},
        {"role": "assistant", "status": "completed", "content": [{"type": "output_text", "text": "Well."}]},
        {"type": "function_call", "call_id": "c", "name": "write", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "Error: full"}]},
        *HI,
        system,
    ]
    said = [{"type": "thinking", "thinking": "So.", "signature": ""}, {"type": "text", "text": "Well."}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "full", "is_error": True}
    turns = [
        *HI,
        {
            "role": "assistant",
            "content": [*said, {"type": "tool_use", "id": "c", "name": "write", "input": {"text": "a"}}],
        },
        {"role": "user", "content": [result, {"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}]},
        system,
    ]
    blocks = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cc_version=2", "Be brief.")]
    codex = {
        "instructions": "Be brief.",
        "input": items,
        "store": False,
        "client_metadata": {},
        "prompt_cache_key": "k",
    }
    codex |= {"tools": [*BODIES[RESPONSES]["tools"], {"type": "web_search"}], "reasoning": {"summary": "auto"}}
    code = {"system": blocks, "messages": turns, "context_management": {"edits": []}, "next_years_field": 1}
    expected = prompt_of(app, BODIES[CHAT] | {"messages": chat}, CHAT)
    assert prompt_of(app, codex, RESPONSES) == prompt_of(app, BODIES[MESSAGES] | code, MESSAGES) == expected
    assert all(text in expected for text in ("So.", "Well.", '{"text": "a"}', "Error: full", "Late.", "Writes."))


def test_codexs_namespaces_and_custom_tools_are_called_under_their_own_names(app):
    tools = [{"type": "custom", "name": "patch"}, {"type": "function", **FUNCTION}]
    more = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "namespace", "name": "fs", "tools": tools}],
    }
    body = {"input": [more, *HI], "include": ["reasoning.encrypted_content"]}
    text = "<think>So.</think>" + call("fs__patch", input="+a\n") + call("fs__write", text="a")
    events = app.reply(body | saying(text) | {"stream": True}, RESPONSES)
    reasoning, patch, write = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)[-1].response.output
    assert (patch.type, patch.namespace, patch.name, patch.input) == ("custom_tool_call", "fs", "patch", "+a\n")
    assert (write.type, write.namespace, write.name) == ("function_call", "fs", "write")
    back = [reasoning.model_dump() | {"content": []}, patch.model_dump(), write.model_dump()]
    prompt = prompt_of(app, body | {"input": [more, *HI, *back]}, RESPONSES)
    assert "So.\n</think>" in prompt and text.partition("</think>")[2] in prompt


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_malformed_call_comes_back_as_text(app, route, stream):
    text = "<think></think>" + call(text="a").replace("}}", "}")
    reply = json.dumps(app.reply(BODIES[route] | saying(text) | {"stream": stream}, route))
    assert (
        not any(word in reply for word in ('"tool_calls"', '"function_call"', '"tool_use"')) and "tool_call>" in reply
    )


def test_a_forced_calls_arguments_stream_from_the_start_and_one_that_is_cut_off_is_no_call(app):
    body = BODIES[CHAT] | {"tool_choice": "required", "thinking_token_budget": 0, "max_tokens": 70}
    body |= {"logit_bias": {"65": 100}, "temperature": 0}
    deltas = [one["choices"][0]["delta"] for one in app.reply(body | {"stream": True})]
    [whole] = app.reply(body)["choices"]
    assert "".join(one["function"]["arguments"] for delta in deltas for one in delta.get("tool_calls", ())).startswith(
        '{"text": "bb'
    )
    assert "".join(delta["content"] for delta in deltas) == whole["message"]["content"]
    assert whole["finish_reason"] == "length" and "tool_calls" not in whole["message"]


def test_schemas_limits_and_stops_have_each_apis_names(app):
    form, letters = {"type": "json_schema", "schema": {"const": [7]}}, {"logit_bias": {"65": 100}}
    response = app.reply(
        {"input": "hi", "text": {"format": form | {"name": "n"}}, "thinking_token_budget": 0}, RESPONSES
    )
    assert (
        Response.model_validate(response).output_text == "[7]"
        and response["text"]["format"]["schema"] == form["schema"]
    )
    cut = app.reply({"input": "hi", "max_output_tokens": 3, "stream": True} | letters, RESPONSES)[-1]
    assert (cut["type"], cut["response"]["output"][0]["status"]) == ("response.incomplete", "incomplete")
    for options, text, reason in (
        ({"output_config": {"format": form}, "thinking_token_budget": 0}, "[7]", "end_turn"),
        ({"max_tokens": 3} | letters, "bbb", "max_tokens"),
        ({"stop_sequences": ["cd"]} | saying("<think></think>abcde"), "ab", "stop_sequence"),
        ({"messages": [{"role": "user", "content": "a" * 2025}]} | letters, "b" * 5, "model_context_window_exceeded"),
    ):
        message = app.reply({"messages": HI, "max_tokens": 99} | options, MESSAGES)
        assert (message["content"][-1]["text"], message["stop_reason"]) == (text, reason)
    begun = {"messages": [*HI, {"role": "assistant", "content": "It is"}], "max_tokens": 99}
    assert prompt_of(app, begun, MESSAGES).endswith("assistant:It is")


def test_on_anthropics_route_a_model_reasons_only_if_asked(app_of):
    tokenizer = tokenizer_of("qwen3.5")
    with app_of(model_for(tokenizer), tokenizer=tokenizer) as own:
        for thinking, ending in ((None, "</think>\n\n"), ({"type": "enabled", "budget_tokens": 1024}, ":<think>\n")):
            assert prompt_of(own, BODIES[MESSAGES] | {"thinking": thinking}, MESSAGES).endswith(ending)
        body = {"messages": HI, "max_tokens": 9, "thinking": {"type": "enabled", "budget_tokens": 4}}
        blocks = own.reply(body | {"logit_bias": {"65": 100}}, MESSAGES)["content"]
        assert [blocks[0]["thinking"], blocks[1]["text"]] == ["bbbb", "bbbb"]


@pytest.mark.parametrize(
    "route, fields, problem",
    [
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "rm"}}}, "names 'rm'"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tool 0 must be"),
        (CHAT, {"functions": [FUNCTION]}, "only for a chat's 'tools'"),
        (CHAT, {"prediction": {"type": "file"}}, "prediction"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "'input' must hold the whole conversation"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "nor a reference to a stored one"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "send only text"),
        (RESPONSES, {"tools": BODIES[CHAT]["tools"]}, "'name' beside its 'type'"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "runs no tools"),
        (RESPONSES, {"input": []}, "'input' needs at least 1 item"),
        (RESPONSES, {"n": 2}, "only /v1/chat/completions has it"),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}} | SAID, "give only one"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "type of block is not supported"),
        (MESSAGES, {"temprature": 0}, "temperature"),
        (MESSAGES, {"mcp_servers": [{}]}, "runs no tools"),
        (MESSAGES, {"system": "a" * 3000}, "prompt is too long"),
        (MESSAGES, {"messages": HI * 40_000}, "prompt is too long"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_refused_in_its_apis_shape(app, route, fields, problem):
    status, reply = app.post(BODIES[route] | fields | {"stream": True}, route)
    assert status == 400 and problem in reply["error"]["message"]
    assert reply.get("type") == ("error" if route == MESSAGES else None)


def test_text_like_a_marker_is_counted_and_truncated_as_any_other(app):
    body = {"messages": [{"role": "user", "content": "<end>" * 9}], "prediction": "a", "vllm_xargs": {}}
    tokens = app.reply(body, "/tokenize")["tokens"]
    reply = app.reply(body | {"truncate_prompt_tokens": 30, "max_tokens": 1, "return_token_ids": True})
    assert tokens.count(256) == 1 and reply["prompt_token_ids"] == tokens[-30:]


def test_anthropics_clients_send_the_key_in_a_header_of_their_own(app):
    for key, status in ((KEY, 200), ("wrong", 401)):
        reply = app.http.post(f"{MESSAGES}/count_tokens?beta=true", json={"messages": HI}, headers={"x-api-key": key})
        assert reply.status_code == status
    with pytest.raises(anthropic.AuthenticationError):
        claude(app, "wrong").messages.count_tokens(model="m", messages=HI)


@pytest.mark.parametrize(
    "route, alive, last", [(RESPONSES, "response.in_progress", "response.failed"), (MESSAGES, "ping", "error")]
)
def test_a_stream_shows_that_it_is_alive_and_reports_a_late_failure(app, monkeypatch, route, alive, last):
    monkeypatch.setattr(wire, "_PING_SECONDS", 0.001)
    endless = {"json": {"type": "array", "items": {"enum": ["a" * 200]}, "minItems": 2, "uniqueItems": True}}
    body = BODIES[route] | {"tools": [], "structured_outputs": endless, "thinking_token_budget": 0, "stream": True}
    kinds = [event["type"] for event in app.reply(body, route)]
    assert alive in kinds[2:] and kinds[-1] == last


def test_a_prediction_is_counted_and_changes_no_text(app):
    text = "".join(f"line {number}\n" for number in range(20))
    body = {"messages": HI} | saying("<think></think>" + text)
    for given, accepted in (({}, False), ({"prediction": {"type": "content", "content": text}}, True)):
        reply = ChatCompletion.model_validate(app.reply(body | given))
        assert reply.choices[0].message.content == text
        assert bool(reply.usage.completion_tokens_details.accepted_prediction_tokens) == accepted
