"""What the clients of OpenAI, vLLM and llama.cpp send."""

import collections.abc
import json
import re
import shutil
import typing

import pytest
import transformers
import typing_extensions
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from pydantic import BaseModel

from forerun.frontends.server.bodies import ChatBody, CompletionBody
from forerun.frontends.server.bodies.foreign import FORMS, REQUEST
from support import ROOT

HI = [{"role": "user", "content": "hi"}]
CHAT = {"messages": HI, "max_tokens": 4, "temperature": 0}
TEXT = {"prompt": "hi", "max_tokens": 4, "temperature": 0}

# The fields of ChatCompletionRequest and CompletionRequest in vLLM 0.36.
VLLM_BOTH = """add_special_tokens allowed_token_ids bad_words cache_salt ec_transfer_params echo frequency_penalty
    ignore_eos include_stop_str_in_output kv_transfer_params length_penalty logit_bias logprob_token_ids logprobs
    max_tokens min_p min_tokens mm_payload model n presence_penalty priority prompt_logprobs repetition_detection
    repetition_penalty request_id response_format return_mm_kwargs return_token_ids return_token_offsets
    return_tokens_as_token_ids return_weight_versions routed_experts_prompt_start seed session_id skip_special_tokens
    spaces_between_special_tokens stop stop_token_ids stream stream_interval stream_options structured_outputs
    temperature thinking_token_budget top_k top_p truncate_prompt_tokens truncation_side use_beam_search user vllm_xargs
    watermarking"""
VLLM_CHAT = """add_generation_prompt chat_template chat_template_kwargs continue_final_message documents
    include_reasoning max_completion_tokens media_io_kwargs messages mm_processor_kwargs parallel_tool_calls
    reasoning_effort return_prompt_text tool_choice tools top_logprobs"""
VLLM_COMPLETION = "prompt prompt_embeds suffix"


@pytest.fixture(scope="module")
def tokenizer(app_model):
    return transformers.AutoTokenizer.from_pretrained(app_model)


def said(app, body):
    return [choice.get("message", {}).get("content", choice.get("text")) for choice in app.reply(body)["choices"]]


def documented(heading):
    """Each field in the table under a heading, with the code in its second column."""
    section = (ROOT / "docs/vllm/requests.md").read_text().split(f"## Fields that {heading}\n")[1].split("\n## ")[0]
    rows = [[re.findall("`(.+?)`", cell) for cell in line.split("|")[1:3]] for line in re.findall(r"\| `.*", section)]
    return {name: row[1] for row in rows for name in row[0]}


def test_the_page_of_fields_is_true_and_has_all_of_vllms(app):
    works, accepted, refused = map(documented, ("work", "are accepted", "are refused"))
    labels = {"user", "metadata"}
    assert works.keys() == {*ChatBody.model_fields, *CompletionBody.model_fields, *FORMS, *REQUEST.synonyms} - labels
    assert (accepted.keys(), refused.keys()) == (REQUEST.harmless | labels, REQUEST.unsupported.keys())
    for body, kind, own in ((CHAT, ChatBody, VLLM_CHAT), (TEXT, CompletionBody, VLLM_COMPLETION)):
        vllms = f"{VLLM_BOTH} {own}".split()
        assert set(vllms) - kind.model_fields.keys() <= {*accepted, *refused}
        neutral = {name: json.loads(values[-1]) for name, values in refused.items() if values}
        extras = dict.fromkeys(accepted, "x") | {"metadata": {"a": 1}, "parallel_tool_calls": True} | neutral
        assert said(app, body | extras) == said(app, dict.fromkeys(vllms) | body) == said(app, body)
    for name, values in refused.items():
        assert REQUEST.unsupported[name].neutral == tuple(map(json.loads, values)) or name == "repeat_last_n"
        error = app.error(TEXT | {"repeat_penalty": 1.1, name: [7]})
        assert error["param"] == name and f"{name!r} is not supported, as " in error["message"]


def examples(kind):
    """Values of a type of the official client's, which between them take each branch and fill each key."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        each = {key: examples(one) for key, one in typing_extensions.get_type_hints(kind).items()}
        marked = typing_extensions.get_type_hints(kind, include_extras=True)
        least = {key: each[key][0] for key, one in marked.items() if typing.get_origin(one) is typing.Required}
        return [least, *(least | {key: value} for key, values in each.items() for value in values)]
    if origin is typing.Literal:
        return list(arguments)
    if origin is typing.Union:
        return [value for one in arguments for value in examples(one)]
    if origin is dict:
        return [{}] if arguments[1] is object else [{}, *({"5": value} for value in examples(arguments[1]))]
    if origin and issubclass(origin, collections.abc.Iterable):
        return [[value] for value in examples(arguments[0])]
    return {str: ["m"], int: [1], float: [0.5, 0], bool: [False, True], type(None): [None]}[kind]


def asks_for_more_than_text(body):
    wanted = {key for key, value in body.items() if value is not None}
    if wanted & {"audio", "functions", "moderation", "suffix", "web_search_options"}:
        return True
    called = [body.get(key) for key in ("tool_choice", "function_call")]  # with no tool to call
    marks = r'"(custom|image_url|input_audio|file|audio)"(?!: null)|"function_call": \{|"role": "function"'
    return any(one not in (None, "none", "auto") for one in called) or bool(re.search(marks, json.dumps(body)))


@pytest.mark.parametrize("module", [chat_create_params, completion_create_params], ids=["chat", "completion"])
def test_all_that_the_official_clients_types_allow_gets_a_reply_unless_it_needs_media_or_older_forms(app, module):
    bodies = {json.dumps(one) for one in examples(module.CompletionCreateParamsStreaming)}
    replies = 0
    for body in map(json.loads, sorted(bodies)):
        if body["model"] != "m" or body.get("prompt", "m") is None:
            continue
        body = {**body, "max_tokens": body.get("max_tokens") or 1, "stream": len(body) % 2 == 0}
        status, reply = app.post(body | ({"logprobs": True} if "top_logprobs" in body else {}))
        assert status == (400 if asks_for_more_than_text(body) else 200), (body, reply)
        assert status == 200 or re.search("not supported|tool", reply["error"]["message"]), reply
        replies += status == 200
    assert replies > 30


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client warns about its own parsed message
def test_a_reply_can_be_sent_back_in_every_form_that_the_client_gives_it(app):
    class Answer(BaseModel):
        yes: bool

    completions = app.client.chat.completions
    plain = completions.create(model="m", **CHAT).choices[0].message
    parsed = completions.parse(model="m", messages=HI, response_format=Answer, max_tokens=40).choices[0].message
    with completions.stream(model="m", messages=HI, extra_body={"guided_choice": ["so"]}) as stream:
        streamed = stream.get_final_completion().choices[0].message
    refusals = [{"content": None, "refusal": "no"}, {"content": [{"type": "refusal", "refusal": "no"}]}]
    turns = [(form, one.content) for one in (plain, parsed, streamed) for form in (one, one.model_dump())]
    turns += [({"role": "assistant", **form}, "no") for form in refusals] + [
        ({"role": "assistant", "content": None}, "")
    ]
    for turn, content in turns:
        messages = [{"role": "developer", "name": "d", "content": [{"type": "text", "text": "a"}] * 2}, turn, *HI]
        reply = completions.create(model="m", messages=messages, max_tokens=1, extra_body={"return_prompt_text": True})
        assert reply.prompt_text == f"[systemd]a\na[assistant]{content}[user]hi[reply]"


def test_llama_cpps_spellings_mean_what_ours_do(app, tokenizer):
    usual = {"cache_prompt": True, "id_slot": -1, "grammar": "", "typical_p": 1.0, "repeat_last_n": 64, "top_k": 40.0}
    usual |= {"samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"], "stop": [""]}
    for body in (CHAT, TEXT):
        assert said(app, body | usual | {"n_predict": -1}) == said(app, body)
        ours = body | {"repetition_penalty": 0.1, "max_tokens": 12, "n": 2}
        theirs = body | {"repeat_penalty": 0.1, "max_tokens": -1, "n_predict": 12, "n_cmpl": 2}
        assert said(app, theirs) == said(app, ours) != said(app, ours | {"repetition_penalty": 1})
        free = body | {"max_tokens": -1}
        assert said(app, free | {"grammar": 'root ::= "yes" ("!" | "!")'}) == ["yes!"]
        assert said(app, free | {"guided_choice": ["no"]}) == ["no"]
        for form in (
            {"json_schema": {"const": 7}},
            {"response_format": {"type": "json_object", "schema": {"const": 7}}},
        ):
            assert said(app, free | form) == ["7"]
        assert "two names" in app.error(body | {"n_predict": 5})["message"]
        assert "second form" in app.error(body | {"grammar": "a", "json_schema": {}})["message"]
    a, b = tokenizer.encode("ab", add_special_tokens=False)
    for biases, text in (([[a, False]], "bbbb"), ([[b, False]], "aaaa"), ([[a, 100]], "aaaa")):
        assert said(app, TEXT | {"allowed_token_ids": [a, b], "logit_bias": biases}) == [text]
    usage = app.reply({"prompt": [5] * 2028, "max_tokens": -1, "ignore_eos": True})["usage"]
    assert usage["completion_tokens"] == 20


def test_top_p_of_zero_is_greedy_and_a_seed_of_minus_one_is_none(app):
    assert said(app, TEXT | {"temperature": 1, "top_p": 0}) == said(app, TEXT)
    assert len({said(app, {"prompt": "hi", "seed": -1, "ignore_eos": True})[0] for _ in range(4)}) == 4


def test_vllms_prompt_options_shape_the_prompt(app, tokenizer):
    def prompt_ids(body):
        reply = app.reply(body | {"return_token_ids": True})
        return reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]

    chat = tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert prompt_ids(CHAT) == chat and prompt_ids(CHAT | {"add_special_tokens": True}) == [256, *chat]
    assert prompt_ids(TEXT) == tokenizer.encode("hi") == [256, *prompt_ids(TEXT | {"add_special_tokens": False})]
    long = "abcdefg" * 5000
    for body, whole in (
        (TEXT | {"prompt": long, "add_special_tokens": False}, long),
        (CHAT | {"messages": [{"role": "user", "content": long}]}, f"[user]{long}[reply]"),
    ):
        assert tokenizer.decode(prompt_ids(body | {"truncate_prompt_tokens": 9})) == whole[-9:]
        assert (
            tokenizer.decode(prompt_ids(body | {"truncate_prompt_tokens": 9, "truncation_side": "right"})) == whole[:9]
        )
    assert prompt_ids(TEXT | {"prompt": long, "truncate_prompt_tokens": 9}) == tokenizer.encode(long[-8:])
    cut = TEXT | {"prompt": long, "truncate_prompt_tokens": -1, "max_tokens": 2040, "stop_token_ids": [5]}
    assert said(app, cut | {"allowed_token_ids": [5], "echo": True}) == ["<end>" + long[-7:]]
    options = {"documents": [{"text": "d"}], "reasoning_effort": "low", "return_prompt_text": True}
    assert app.reply(CHAT | options)["prompt_text"] == "<d>low[user]hi[reply]"


def test_vllms_reply_options_shape_the_reply(app, tokenizer):
    options = {"max_tokens": 23, "ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = app.reply(TEXT | options | {"logprobs": 1, "request_id": "mine"})
    [choice] = reply["choices"]
    assert tokenizer.decode(choice["token_ids"], skip_special_tokens=True) == choice["text"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert reply["id"] == "cmpl-mine" and said(app, TEXT | {"detokenize": False}) == [""]
    pieces = [chunk["choices"][0] for chunk in app.reply(TEXT | options | {"stream": True, "stream_interval": 5})]
    assert [token for piece in pieces for token in piece["token_ids"]] == choice["token_ids"]
    assert all(len(piece["token_ids"]) >= 5 and "prompt_token_ids" not in piece for piece in pieces[1:-1])
    for body in (CHAT, {"prompt": "hi"}):
        assert app.reply(body | {"max_completion_tokens": 2, "ignore_eos": True})["usage"]["completion_tokens"] == 2


def test_a_models_defaults_fill_each_field_that_is_left_out_or_null(app, app_of, app_model, tmp_path):
    shutil.copytree(app_model, folder := tmp_path / "model")
    defaults = {"top_k": 1, "repetition_penalty": 0.1, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"max_new_tokens": 20}))
    with app_of(str(folder), override_generation_config={"skip_special_tokens": False}) as own:
        ends = {"prompt": "a", "max_tokens": 2, "logprobs": 0, "allowed_token_ids": [256], "ignore_eos": True}
        [choice] = own.reply(ends)["choices"]
        assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<end><end>", [0, 5])
        for body in ({"messages": HI, "ignore_eos": True}, {"prompt": "hi", "ignore_eos": True}):
            body["skip_special_tokens"] = True
            expected = said(app, body | {"temperature": 0, "repetition_penalty": 0.1, "max_tokens": 20})
            assert said(own, body) == said(own, body | {"top_k": None, "max_tokens": None}) == expected
            named = body | {"top_k": 0, "repetition_penalty": 1, "max_tokens": 30, "seed": 1}
            assert said(own, named) == said(app, named)
        assert own.reply({"prompt": [5] * 2045, "ignore_eos": True})["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("stream", [False, True])
def test_every_way_of_being_past_the_context_has_openais_code(app, stream):
    for body in (
        {"prompt": [5] * 2048},
        {"prompt": ["a", "a" * 3000]},
        {"prompt": "a" * 1_000_000},
        {"prompt": "a" * 2_000_000, "truncate_prompt_tokens": 5},
        {"prompt": "a", "max_tokens": 10**30},
        {"prompt": "a", "max_tokens": -1, "min_tokens": 2048},
        {"prompt": [5] * 2048, "max_tokens": -1},
        {"messages": [{"role": "user", "content": "a" * 2048}]},
        {"messages": HI, "max_completion_tokens": 2048, "logprobs": True, "top_logprobs": 20, "n": 128},
        {"messages": HI * 40_000},
    ):
        assert app.error(body | {"stream": stream})["code"] == "context_length_exceeded"
    assert app.error(TEXT | {"prompt": [999]})["code"] is None


def test_the_tokenizers_routes_agree_with_transformers_as_lm_eval_calls_them(app, tokenizer):
    info = json.loads(app.fetch("/tokenizer_info")[1])
    assert (info["eos_token"], info["chat_template"]) == ("<end>", tokenizer.chat_template)
    assert info["tokenizer_class"] == type(tokenizer).__name__ and tokenizer.name_or_path not in json.dumps(info)
    for text in ("", info["eos_token"], "潮汐 , " * 1000):
        ids = tokenizer.encode(text, add_special_tokens=False)
        reply = app.reply({"prompt": text, "add_special_tokens": False}, "/tokenize")
        assert reply == {"tokens": ids, "count": len(ids), "max_model_len": 2048, "token_strs": None}
        assert app.reply({"tokens": ids}, "/detokenize") == {"prompt": text}
    reply = app.reply({"model": "m", "prompt": "a b", "return_token_strs": True}, "/tokenize")
    assert reply["token_strs"] == tokenizer.tokenize("a b", add_special_tokens=True)
    for opening in (False, True):
        expected = tokenizer.apply_chat_template(HI, add_generation_prompt=opening)["input_ids"]
        assert app.reply({"messages": HI, "add_generation_prompt": opening}, "/tokenize")["tokens"] == expected


def test_the_tokenizers_routes_need_the_key_and_refuse_bad_input(app):
    for route, body in (("/tokenizer_info", None), ("/tokenize", '{"prompt": "a"}'), ("/detokenize", '{"tokens": []}')):
        assert app.fetch(route, body, key="wrong")[0] == 401
    for route, body, message in (
        ("/tokenize", {}, "either"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "either"),
        ("/tokenize", {"prompt": "\ud800"}, "nicode"),
        ("/tokenize", {"prompt": "🌊" * 300_000}, "at most 1048576"),
        ("/tokenize", {"messages": HI, "chat_template": "x"}, "only the operator's"),
        ("/detokenize", {"tokens": [2**70]}, "outside the vocabulary"),
        ("/detokenize", {"tokens": [1] * 140_000}, "at most 131072"),
    ):
        assert message in app.error(body, route)["message"]
    assert app.post({"model": "other", "prompt": "a"}, "/tokenize")[0] == 404


def test_what_other_clients_add_to_a_request_changes_nothing(app):
    for message in (
        HI[0] | {"type": "text"},  # lm-eval
        HI[0] | {"id": "1", "provider_specific_fields": {"refusal": None}, "images": []},
        {"role": "user", "content": [{"type": "text", "text": "hi", "id": "lc_1", "index": 0}]},  # LangChain
        {"role": "user", "content": ["hi"]},
    ):
        assert said(app, CHAT | {"messages": [message]}) == said(app, CHAT)
    extras = {"samplers": "edkypmxt", "n_predict": -2, "response_format": {"type": "text", "strict": True}}
    assert said(app, CHAT | extras) == said(app, CHAT)
    assert app.error(CHAT | {"samplers": "tkpm"})["param"] == "samplers"
    assert "only text" in app.error({"messages": [HI[0] | {"images": ["a"]}]})["message"]


def test_llama_cpps_clients_can_tokenize(app, tokenizer):
    for body in ({"content": "hi"}, {"content": "hi", "add_special": True}):
        assert app.reply(body, "/tokenize")["tokens"] == tokenizer.encode("hi", add_special_tokens=len(body) > 1)


def test_a_salt_of_any_length_keeps_prompts_apart(app):
    replies = [app.reply({"prompt": [9] * 40, "max_tokens": 1, "cache_salt": "s" * 5000 + end}) for end in "aba"]
    assert [one["usage"]["prompt_tokens_details"]["cached_tokens"] for one in replies] == [0, 0, 32]
