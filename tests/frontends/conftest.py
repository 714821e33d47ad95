import json
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import pytest
from starlette.testclient import TestClient
from tokenizers import processors

from forerun.core.config.settings import load_settings
from forerun.frontends.server.app import make_app, start_service
from forerun.frontends.server.options import ServerOptions
from serving import KEY, Server
from support import PLAIN, build, byte_tokenizer, save

TEMPLATE = (
    "{% for d in documents or [] %}<{{ d.text }}>{% endfor %}{{ reasoning_effort }}"
    "{% for m in messages %}[{{ m.role }}{{ m.name }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[reply]{% endif %}"
)


class App(Server):
    """The server's app in this process, which saves starting another."""

    def __init__(self, http, service):
        self.http, self.service = http, service

    @property
    def client(self):
        return openai.OpenAI(base_url="http://127.0.0.1/v1", api_key=KEY, max_retries=0, http_client=self.http)

    def fetch(self, route, body=None, key=KEY):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        reply = self.http.request("GET" if body is None else "POST", route, content=body, headers=headers)
        return reply.status_code, reply.text

    def post(self, body, route=None):
        """The status, and the reply or a stream's chunks. The route follows from the body."""
        route = route or ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        status, text = self.fetch(route, json.dumps(body, separators=(",", ":")))
        streamed = text.startswith(("data: ", "event: "))
        events = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
        assert text.endswith("data: [DONE]\n\n") == text.startswith("data: ")
        return status, list(map(json.loads, events)) if streamed else json.loads(text)

    def reply(self, body, route=None):
        status, reply = self.post(body, route)
        assert status == 200, reply
        return reply

    def error(self, body, route=None):
        status, reply = self.post(body, route)
        assert status == 400, reply
        return reply["error"]


@pytest.fixture(scope="session")
def app_of():
    @contextmanager
    def start(model, options=None, **settings):
        settings = load_settings(None, {"model": model, "device": "cpu", "speculative_config": PLAIN, **settings})
        options = ServerOptions(api_key=KEY, served_model_name="m", **options or {})
        service = start_service(settings, options)
        with closing(service.engine), TestClient(make_app(service), base_url="http://127.0.0.1") as http:
            yield App(http, service)

    return start


@pytest.fixture(scope="session")
def app_model(tmp_path_factory):
    """A model with a context of 2,048, whose tokenizer begins each text with its end token."""
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<end> $A", None, [("<end>", 256)])
    tokenizer.chat_template = TEMPLATE
    model = build(vocab_size=257, eos_token_id=256, max_position_embeddings=2048)
    return Path(save(tmp_path_factory.mktemp("app_model"), model, tokenizer))


@pytest.fixture(scope="module")
def app(app_of, app_model):
    with app_of(str(app_model), {"enable_prompt_embeds": True, "max_body_bytes": 4 << 20}) as running:
        yield running
