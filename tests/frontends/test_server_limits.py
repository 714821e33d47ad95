"""The work that one request can cause, counted in memory and in calls, and what the metrics say of it."""

import base64
import io
import json
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jinja2
import pytest
import torch

from forerun.frontends.server import wire
from forerun.frontends.server.replies import size as reply_size
from support import build, byte_tokenizer, save

HI = [{"role": "user", "content": "hi"}]
MANY = 20_000
KEYS = dict.fromkeys(map(str, range(MANY)), "x")
FLOODS = {
    "ids": {"prompt": [-1] * 200_000},
    "batch": {"prompt": [[-1] * 100] * 200},
    "mixed": {"prompt": ["a", *[None] * MANY]},
    "embeds": {"prompt_embeds": [1] * MANY},
    "messages": {"messages": [1] * MANY},
    "parts": {"messages": [{"role": "user", "content": [1] * MANY}]},
    "documents": {"messages": HI, "documents": [1] * MANY},
    "keys": {"prompt": "a", **KEYS},
    "message keys": {"messages": [HI[0] | KEYS]},
    "form keys": {"prompt": "a", "structured_outputs": KEYS},
    "choices": {"prompt": "a", "structured_outputs": {"choice": [1] * MANY}},
    "biases": {"prompt": "a", "logit_bias": KEYS},
    "long key": {"prompt": "a", "k" * 200_000: 1},
    "long bias key": {"prompt": "a", "logit_bias": {"k" * 200_000: 1}},
    "long form key": {"prompt": "a", "structured_outputs": {"k" * 200_000: 1}},
    "lists": {"prompt": "a", "metadata": {"a": [[]] * 300_000}},
    **{
        name: {"prompt": "a", name: [-1] * MANY}
        for name in ("stop", "bad_words", "stop_token_ids", "allowed_token_ids")
    },
}


@pytest.mark.parametrize("name", FLOODS)
def test_a_body_with_many_faults_costs_little_more_than_reading_it(app, name):
    body = json.dumps(FLOODS[name]).encode()
    app.error({"prompt": [-1]})  # the first request imports things
    tracemalloc.start()
    try:
        status, text = app.fetch("/v1/chat/completions" if "messages" in FLOODS[name] else "/v1/completions", body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert status == 400 and len(text) < 1500 and peak < 20 * len(body) + 200_000


def test_brackets_in_text_are_not_counted_as_lists(app):
    assert app.reply({"prompt": "a", "max_tokens": 1, "user": '\\"[{' * 200_000})["choices"]


def test_a_reply_past_the_limit_is_refused_before_any_prompt_runs(app):
    before = app.metrics()
    for body in (
        {"prompt": [5] * 2000, "n": 128, "prompt_logprobs": 20},
        {"prompt": [[5] * 2000] * 128, "prompt_logprobs": 20},
        {"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0, "stream": True},
        {"prompt": ["a"] * 8, "n": 16, "logprobs": 20, "max_tokens": 2000},
        {"messages": HI, "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 2000},
    ):
        assert "limit of 64 MiB" in app.error(body)["message"]
    assert "outside the vocabulary" in app.error({"prompt": [*[[5]] * 20, [999]]})["message"]
    after = app.metrics()
    assert after["prefix_cache_queries_total"] == before["prefix_cache_queries_total"]
    assert after["request_failure_total"] - before["request_failure_total"] == 6


def test_a_reply_with_no_length_of_its_own_ends_at_the_limit(app, monkeypatch):
    monkeypatch.setattr(reply_size, "_MOST_BYTES", 2 * 7 * (1 + 3) * 64)
    reply = app.reply({"messages": HI, "n": 2, "logprobs": True, "top_logprobs": 3, "ignore_eos": True})
    assert [(len(one["logprobs"]["content"]), one["finish_reason"]) for one in reply["choices"]] == [(7, "length")] * 2


def test_echoed_text_counts_as_it_is_written(app, monkeypatch):
    monkeypatch.setattr(reply_size, "_MOST_BYTES", 4000)
    for letter, status in (("a", 200), ("\N{GRINNING FACE}", 400)):
        chat = {"messages": [{"role": "assistant", "content": letter * 100}]}
        for body in (chat, {"prompt": letter * 100}):
            assert app.post(body | {"echo": True, "n": 4, "max_tokens": 1})[0] == status
    assert app.error({"prompt": "a", "request_id": "a" * 129})["param"] == "request_id"


def test_a_small_request_does_not_wait_for_many_large_ones_to_be_prepared(app, monkeypatch):
    begun, answered = threading.Semaphore(0), threading.Event()

    def slowly(text):
        begun.release()
        assert answered.wait(60)
        return text

    # The chat template stands for any slow part of preparing a prompt.
    monkeypatch.setitem(jinja2.defaults.DEFAULT_FILTERS, "slowly", slowly)
    monkeypatch.setattr(app.service.engine.tokenizer, "chat_template", "{{ messages[0].content | slowly }}")
    large = {"messages": HI, "max_tokens": 1, "user": "a" * 70_000}
    with ThreadPoolExecutor(34) as clients:  # asyncio has at most 32 threads
        try:
            replies = [clients.submit(app.reply, large) for _ in range(33)]
            assert all(begun.acquire(timeout=60) for _ in range(3))
            assert clients.submit(app.reply, {"prompt": "a", "max_tokens": 1}).result(30)["choices"]
            assert not begun.acquire(blocking=False)
        finally:
            answered.set()
    assert all(one.result()["choices"] for one in replies)


def test_sparse_embeddings_cannot_stand_for_more_than_a_body_could_hold(app):
    torch.save(torch.zeros(2000, 40).to_sparse(), buffer := io.BytesIO())
    embeds = [base64.b64encode(buffer.getvalue()).decode()] * 128
    assert "more than 4194304 numbers" in app.error({"prompt_embeds": embeds})["message"]


def calls_on_the_event_loop(app, body):
    calls = []
    app.http.portal.call(sys.setprofile, lambda *_: calls.append(None))
    try:
        app.reply(body)
    finally:
        app.http.portal.call(sys.setprofile, None)
    return len(calls)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [5] * 200, "n": 2, "prompt_logprobs": 20},
        {"prompt": [5] * 200, "n": 2, "logprobs": 20, "echo": True, "stream": True},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 1000}]},
    ],
    ids=["whole", "streamed", "parsed"],
)
def test_the_event_loop_leaves_large_bodies_and_replies_to_threads(app, body):
    small = calls_on_the_event_loop(app, {"prompt": "a", "max_tokens": 1})
    assert calls_on_the_event_loop(app, body | {"max_tokens": 1}) < 2 * small


def test_the_encoder_builds_each_deferred_part_only_when_it_gets_there():
    alive = []

    def part():
        alive.append(tracemalloc.get_traced_memory()[0])
        return [[] for _ in range(1000)]

    tracemalloc.start()
    written = wire.encode([part] * 200)
    tracemalloc.stop()
    assert json.loads(written) == [[[]] * 1000] * 200 and max(alive) < 200 * 1000 * 56 / 4


def test_metrics_count_each_prompt_token_and_step(app):
    before = app.metrics()
    for stream in (False, True):
        app.reply({"prompt": [7] * 40, "max_tokens": 9, "ignore_eos": True, "stream": stream, "cache_salt": "metrics"})
    gained = {name: value - before[name] for name, value in app.metrics().items()}
    expected = {"prompt_tokens": 80, "generation_tokens": 18, "prefix_cache_queries": 80, "prefix_cache_hits": 32}
    assert {name: gained[f"{name}_total"] for name in expected} == expected and gained["request_success_total"] == 2
    assert gained["inter_token_latency_seconds_count"] == 16 and gained["request_queue_time_seconds_count"] == 2
    assert gained["inter_token_latency_seconds_sum"] == pytest.approx(gained["request_decode_time_seconds_sum"])
    parts = sum(gained[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert 0 < parts < gained["e2e_request_latency_seconds_sum"]


def test_a_model_that_gives_nan_is_a_500_and_a_failure_in_the_metrics_and_the_log(app_of, tmp_path, caplog):
    model = build(vocab_size=257, eos_token_id=256)
    model.model.embed_tokens.weight.data[byte_tokenizer().encode("!")] = torch.nan
    with app_of(save(tmp_path, model, byte_tokenizer())) as app:
        for stream in (False, True):
            status, reply = app.post({"prompt": "a secret!", "stream": stream})
            assert (status, reply["error"]["type"]) == (500, "server_error")
        app.reply({"prompt": "a", "max_tokens": 1})
        page = app.fetch("/metrics")[1]
    assert 'request_failure_total{model_name="m",status="500"} 2.0' in page
    assert 'request_success_total{finished_reason="error",model_name="m"} 2.0' in page
    assert "NaN" in caplog.text and "secret" not in caplog.text
