"""The official client against a real server process. The Python API says what each reply must be."""

import base64
import io
import json
import runpy
import sys
import zipfile
from pathlib import Path

import openai
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from forerun import LLM, SamplingParams
from forerun.frontends.server.vocabulary import Vocabulary
from serving import KEY, serving
from support import PLAIN, ROOT, build, greedy

HI = [{"role": "user", "content": "hi"}]
SAID = "潮汐 🌊👩‍🔬 tides, 潮汐 🌊 STOP now"
FORCED = {"structured_outputs": {"choice": [SAID]}}


@pytest.fixture(scope="module")
def server(text_model, tmp_path_factory):
    flags = ["--spec-method", "suffix", "--spec-tokens", 5, "--enable-prompt-embeds", "--max-body-bytes", 100_000]
    with serving(tmp_path_factory.mktemp("server"), text_model, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def llm(text_model):
    return LLM(text_model, speculative_config=PLAIN, device="cpu")


def chat(server, extra=None, messages=HI, **options):
    return server.client.chat.completions.create(model="m", messages=messages, extra_body=extra, **options)


def complete(server, prompt, extra=None, **options):
    return server.client.completions.create(model="m", prompt=prompt, extra_body=extra, **options)


def test_every_sampling_parameter_reaches_the_engine_streamed_or_not(server, llm):
    openais = {"n": 2, "seed": 1, "temperature": 0.8, "top_p": 0.9, "max_tokens": 40, "stop": ["zz"]}
    openais |= {"frequency_penalty": 0.3, "presence_penalty": -0.5, "logit_bias": {"70": 3}}
    vllms = {"top_k": 30, "min_p": 0.02, "repetition_penalty": 1.1, "min_tokens": 5, "bad_words": ["gg"]}
    [expected] = llm.chat(HI, SamplingParams(logprobs=2, **openais, **vllms))
    reply = chat(server, vllms, logprobs=True, top_logprobs=2, **openais)
    chunks = list(
        chat(
            server, vllms, logprobs=True, top_logprobs=2, stream=True, stream_options={"include_usage": True}, **openais
        )
    )
    assert chunks[-1].usage.total_tokens == reply.usage.total_tokens and not chunks[-1].choices
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids) and {chunk.usage for chunk in chunks[:-1]} == {
        None
    }
    assert reply.usage.completion_tokens == sum(len(output.token_ids) for output in expected.outputs)
    for choice, output in zip(reply.choices, expected.outputs, strict=True):
        assert (choice.message.content, choice.finish_reason) == (output.text, output.finish_reason)
        for entry, token, row in zip(choice.logprobs.content, output.token_ids, output.logprobs, strict=True):
            assert entry.logprob == row[token].logprob
            assert [top.logprob for top in entry.top_logprobs] == sorted(
                (x.logprob for x in row.values()), reverse=True
            )[:2]
        pieces = [chunk.choices[0] for chunk in chunks[:-1] if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == output.text and pieces[0].delta.role == "assistant"
        assert [entry for piece in pieces for entry in piece.logprobs.content] == choice.logprobs.content
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == [output.finish_reason]


@pytest.mark.parametrize("top", [{}, {"top_logprobs": 0}])
def test_chinese_and_emoji_stream_whole_and_their_tokens_bytes_are_exact(server, top):
    pieces = [chunk.choices[0] for chunk in chat(server, FORCED, stream=True, logprobs=True, **top)]
    entries = [entry for piece in pieces for entry in piece.logprobs.content]
    assert "".join(piece.delta.content for piece in pieces) == SAID
    assert bytes(byte for entry in entries for byte in entry.bytes) == SAID.encode() + b"<end>"
    assert all(entry.logprob < 0 and entry.top_logprobs == [] for entry in entries)


@pytest.mark.parametrize("stop", ["🌊 STOP", "tides, 潮", "P n"])
def test_a_stop_string_that_spans_steps_is_never_sent(server, stop):
    chunks = list(chat(server, FORCED, stream=True, stop=stop))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == SAID[: SAID.index(stop)]
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].choices[0].stop_reason) == ("stop", stop)


def test_sentencepiece_tokens_have_their_exact_bytes_too():
    core = Tokenizer(models.BPE({"<0xE6>": 0, "▁a": 1, "é": 2}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    words = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=core))
    assert [words.bytes_of(token) for token in (0, 1, 2, 99)] == [b"\xe6", b" a", "é".encode(), b""]


def test_completions_echo_score_prompts_and_number_their_choices(server, llm):
    expected = llm.generate(["ab", "cde"], greedy(6, logprobs=1, prompt_logprobs=1, logit_bias={70: 9}))
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 1, "echo": True, "logit_bias": {"70": 9}}
    reply = complete(server, ["ab", "cde"], n=2, **options)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3] and reply.usage.prompt_tokens == 5
    for choice, result in zip(reply.choices[::2], expected, strict=True):
        output, table = result.outputs[0], choice.logprobs
        pairs = zip(result.prompt_token_ids + output.token_ids, result.prompt_logprobs + output.logprobs, strict=True)
        assert choice.text == result.prompt + output.text == "".join(table.tokens)
        assert table.token_logprobs == [row and row[token].logprob for token, row in pairs]
        assert table.text_offset == list(range(len(choice.text)))
    streamed = complete(server, expected[1].prompt_token_ids, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in streamed) == reply.choices[2].text
    scored = complete(server, "cde", {"prompt_logprobs": 0}, **options | {"max_tokens": 0})
    assert (scored.choices[0].text, scored.usage.completion_tokens) == ("cde", 0)
    [(token, entry)] = scored.choices[0].prompt_logprobs[2].items()
    assert (
        entry["logprob"]
        == expected[1].prompt_logprobs[2][int(token)].logprob
        == scored.choices[0].logprobs.token_logprobs[2]
    )


def test_a_special_token_that_the_text_leaves_out_takes_no_place_in_its_offsets(server):
    [choice] = complete(
        server, "a", {"ignore_eos": True}, max_tokens=3, logprobs=0, echo=True, logit_bias={"256": 100}
    ).choices
    assert (choice.text, choice.logprobs.text_offset) == ("a", [0, 1, 1, 1])


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return base64.b64encode(buffer.getvalue()).decode()


def test_embeddings_in_vllms_form_give_the_text_of_their_ids(server):
    rows, options = build(vocab_size=257).model.embed_tokens.weight[[5, 9, 14]], {"max_tokens": 9, "temperature": 0}
    embeds = [saved(rows), saved(rows.detach().double()[None]), saved(rows.detach().to_sparse())]
    reply = complete(server, [5, 9, 14], {"prompt_embeds": embeds}, **options)
    assert len({choice.text for choice in reply.choices}) == 1 and reply.usage.prompt_tokens == 12
    assert complete(server, "", {"prompt_embeds": embeds[0]}, **options).choices[0].text == reply.choices[0].text


def repacked(change, compression=zipfile.ZIP_STORED):
    source = zipfile.ZipFile(io.BytesIO(base64.b64decode(saved(torch.zeros(100, 40)))))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name in source.namelist():
            archive.writestr(name, change(name, source.read(name)))
    return base64.b64encode(buffer.getvalue()).decode()


def test_embeddings_that_lie_about_their_size_or_are_no_tensor_are_refused(server):
    outside = torch.sparse_coo_tensor([[900], [0]], [1.0], (3, 40), check_invariants=False)
    for embeds, message in (
        ("not base64", "cannot be read"),
        (saved({"a": 1}), "holds a dict"),
        (saved(bytearray(9)), "it names"),
        (saved(Path("a")), "it names"),
        (saved(outside), "cannot be read"),
        (saved(torch.zeros(3, 40), _use_new_zipfile_serialization=False), "cannot be read"),
        (repacked(lambda _, data: data, zipfile.ZIP_DEFLATED), "more than its own size"),
        (repacked(lambda name, data: data[:16] if name.endswith("data/0") else data), "cannot be read"),
        (
            repacked(lambda name, data: data.replace(b"KdK(", b"KxK(") if name.endswith(".pkl") else data),
            "cannot be read",
        ),
        (saved(torch.zeros(1, 40).expand(10**12, 40)), "too long for the context"),
        (saved(torch.zeros(3, 41)), "the model's width"),
        (saved(torch.zeros(3, 40).long()), "tensor of floats"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            complete(server, "", {"prompt_embeds": embeds})


def test_a_second_turn_is_cached_and_replies_and_metrics_count_the_same_drafts(server):
    before, said = server.metrics(), [{"role": "user", "content": "one two one two " * 3}]
    first = chat(server, {"structured_outputs": {"choice": ["one two one two"]}}, said)
    second = chat(server, None, [*said, first.choices[0].message, *HI], max_tokens=9)
    assert (first.usage.prompt_tokens_details.cached_tokens, second.usage.prompt_tokens_details.cached_tokens) == (
        0,
        48,
    )
    gained = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    for metric, field in (
        ("num_drafts", "num_spec_steps"),
        ("num_draft_tokens", "num_draft_tokens"),
        ("num_accepted_tokens", "num_accepted_draft_tokens"),
        ("num_accepted_tokens_per_pos", "num_accepted_draft_tokens"),
    ):
        assert (
            gained[f"spec_decode_{metric}_total"]
            == sum(r.metrics["speculative_decoding"][field] for r in (first, second))
            > 0
        )
    assert first.timings["draft_n_accepted"] > 5 and gained["prefix_cache_hits_total"] == 48


def test_by_default_no_request_drafts_from_anothers_text(server):
    assert len({chat(server, FORCED).timings["draft_n_accepted"] for _ in range(3)}) == 1


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other"}, 404, "ask for 'm'"),
        ({"tools": [{"type": "function"}]}, 400, "tool 0 has the name None"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "'image_url' is not supported"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "nicode"),
        ({"temprature": 1}, 400, "did you mean 'temperature'"),
        ({"n": 129}, 400, "less than or equal to 128"),
        ({"stop": ["a"] * 17}, 400, "at most 16"),
        ({"top_logprobs": 2}, 400, "needs 'logprobs'"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "max_logprobs"),
        ({"max_tokens": 500}, 400, "too long for the context"),
        ({"logit_bias": {"999": 1}}, 400, "outside the vocabulary"),
        ({"bad_words": ["a"], "structured_outputs": {"choice": ["a"]}}, 400, "exclude every token"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": nested(80)}}}, 400, "nested more than"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "not supported"),
        ({"chat_template_kwargs": {"truncation": True}}, 400, "'truncation' is not supported"),
        ({"messages": [{"role": "user", "content": "a" * 90_000}]}, 400, "the prompt is too long"),
        ({"user": "x" * 100_000}, 413, "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_4xx_in_openais_shape(server, change, status, message, stream):
    code, body = server.fetch("/v1/chat/completions", json.dumps({"messages": HI, "stream": stream} | change).encode())
    error = json.loads(body)["error"]
    assert code == status and message in error["message"] and error.keys() == {"message", "type", "param", "code"}


def test_a_validators_message_arrives_without_pydantics_prefix(server):
    body = server.fetch("/v1/completions", b'{"prompt": "a", "suffix": "b"}')[1]
    assert (
        json.loads(body)["error"]["message"]
        == "'suffix' is not supported, as text is only ever continued; leave it out"
    )


def test_broken_bodies_unknown_routes_and_wrong_keys_get_that_shape_too(server):
    for arguments, status in (
        (("/v1/completions", b"{"), 400),
        (("/v1/completions", b"[" * 50_000), 400),
        (("/v1/completions", b'{"prompt": "a", "temperature": NaN}'), 400),
        (("/v1/completions", iter([b" " * 60_000] * 2)), 413),
        (("/v1/embeddings", b"{}"), 404),
        (("/v1/replace_head", b'{"head": "."}'), 404),
        (("/v1/completions",), 405),
        (("/v1/models", None, "wrong"), 401),
    ):
        code, body = server.fetch(*arguments)
        assert code == status and json.loads(body)["error"]["message"]
    assert server.fetch("/health", key="wrong")[0] == 200 and server.client.models.retrieve("m").max_model_len == 128


def test_the_example_client_runs(server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", server.url, KEY])
    runpy.run_path(str(ROOT / "examples/openai_client.py"))
    assert '{"yes": ' in capsys.readouterr().out


def test_a_port_in_use_is_refused_before_the_model_loads(server, cli):
    code, _, err = cli("serve", "--model", "missing", "--port", server.url.rpartition(":")[2])
    assert code == 2 and "choose another --host or --port" in err
