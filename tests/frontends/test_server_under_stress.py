"""Crowds, clients that leave, generated requests, signals, and an engine that dies."""

import http.client
import json
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from forerun import LLM
from serving import KEY, serving
from support import PLAIN, build, byte_tokenizer, greedy, save

ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 50_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    model = build(vocab_size=257, eos_token_id=256, max_position_embeddings=100_000)
    return save(tmp_path_factory.mktemp("long_model"), model, byte_tokenizer())


def send_only(server, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    return connection


def test_five_hundred_mixed_requests_and_then_generated_ones_harm_nothing(text_model, tmp_path, monkeypatch):
    monkeypatch.setenv("USUAL_GC", "1")  # or garbage would wait, and look like a leak
    solo = LLM(text_model, speculative_config=PLAIN)

    def request(number):
        rng = random.Random(number)
        prompt, most = (
            "the same old beginning, " * rng.randint(0, 2) + "ab"[: rng.randint(1, 2)] * rng.randint(1, 9),
            rng.randint(1, 60),
        )
        body = {
            "prompt": prompt,
            "max_tokens": most,
            "temperature": rng.choice([0, 0, 1]),
            "stream": rng.random() < 0.5,
        }
        if number % 10 == 0:
            connection = send_only(server, body | {"max_tokens": 60, "ignore_eos": True})
            if body["stream"]:
                assert connection.getresponse().status == 200
            return connection.close()
        if number % 10 == 1:
            flaw = rng.choice([{"max_tokens": 999}, {"prompt": [999]}, {"n": "two"}, {"prompt": ""}, {"suffix": "x"}])
            assert server.fetch("/v1/completions", json.dumps(body | flaw).encode())[0] == 400
            return None
        reply = client.completions.create(model="m", n=rng.choice([1, 1, 2]), logprobs=rng.choice([None, 1]), **body)
        choices = [chunk.choices[0] for chunk in reply] if body["stream"] else reply.choices
        return None if body["temperature"] else (prompt, most, "".join(one.text for one in choices if one.index == 0))

    with serving(tmp_path, text_model, "--kv-cache-tokens", 512) as server, ThreadPoolExecutor(32) as pool:
        client, replies, memory = server.client, [], []
        for numbers in (range(150), range(150, 500)):
            replies += filter(None, pool.map(request, numbers))
            metrics = server.wait_until_running(0)
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
        assert metrics["kv_cache_usage_perc"] == 0 < metrics["num_preemptions_total"] and memory[1] - memory[0] < 16e6
        assert len(replies) > 200
        assert all(solo.generate(prompt, greedy(most))[0].outputs[0].text == text for prompt, most, text in replies)

        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{server.url}/openapi.json",
            "--max-examples",
            "10",
        ]
        command += [
            "--checks",
            "not_a_server_error",
            "--generation-deterministic",
            "-H",
            f"Authorization: Bearer {KEY}",
        ]
        done = subprocess.run([*command, "--phases", "fuzzing"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in (tmp_path / "server.log").read_text()


def test_a_batch_that_holds_every_slot_makes_room_for_another_request(long_model, tmp_path):
    with serving(tmp_path, long_model, "--max-num-seqs", 4, "--no-warm-up") as server:
        connection = send_only(server, {"prompt": list("abcdef"), "max_tokens": 50_000, "ignore_eos": True})
        server.wait_until_running(6)
        reply = server.client.completions.create(model="m", prompt="a", max_tokens=1, timeout=30)
        assert reply.usage.completion_tokens == 1 == server.metrics()["num_preemptions_total"]
        connection.close()


def test_a_client_that_leaves_is_freed_a_full_queue_says_429_and_sigterm_drains(long_model, tmp_path):
    with serving(tmp_path, long_model, "--max-queue", 2, "--max-num-seqs", 1, "--no-warm-up") as server:
        bodies = [{"prompt": "a", "max_tokens": 50_000, "ignore_eos": True, "stream": on} for on in (False, True)]
        connections = [send_only(server, body) for body in bodies]
        server.wait_until_running(2)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(**ENDLESS)
        for left in (1, 0):  # first the one that is waiting
            connections.pop().close()
            metrics = server.wait_until_running(left)
        assert metrics["kv_cache_usage_perc"] == 0 < metrics["generation_tokens_total"]
        assert 'finished_reason="abort",model_name="m"} 2.0' in server.fetch("/metrics")[1]
        with pytest.raises(openai.BadRequestError, match="--enable-prompt-embeds"):
            server.client.completions.create(model="m", prompt="", extra_body={"prompt_embeds": "AAAA"})

        stream = server.client.completions.create(**ENDLESS | {"max_tokens": 2000, "stream": True})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length" and server.process.wait(60) == 0


FATAL = """
import forerun

class Fatal(forerun.Observer):
    def observe(self, observation):
        if any(span.tokens == (1, 2, 3) for span in observation.spans):
            raise SystemExit("out of order")

@forerun.hookimpl
def register_observers(register):
    register("fatal", Fatal)
"""


def test_when_the_engine_dies_open_requests_get_an_error_and_health_fails(long_model, tmp_path):
    (tmp_path / "fatal.py").write_text(FATAL)
    (info := tmp_path / "fatal-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: fatal\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[forerun]\nfatal = fatal\n")
    paths = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    with serving(tmp_path, long_model, "--observers", '{"fatal": {}}', environment=os.environ | paths) as server:
        stream = server.client.completions.create(**ENDLESS, stream=True)
        for prompt in ([1, 2, 3], "later"):
            with pytest.raises(openai.InternalServerError, match="has died"):
                server.client.completions.create(model="m", prompt=prompt)
        with pytest.raises(openai.APIError, match="has died"):
            list(stream)
        assert server.fetch("/health")[0] == 503
