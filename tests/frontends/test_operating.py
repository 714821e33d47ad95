"""What an operator types and sees: the server's options, its log, and its errors."""

import json
import logging
import re
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import httpx2 as httpx
import pytest
from starlette.testclient import TestClient

from forerun import LLM, ConfigError
from forerun.core.config.files import read_config
from forerun.core.config.settings import Settings
from forerun.frontends.server import on_ray
from forerun.frontends.server.app import make_app, start_service
from forerun.frontends.server.options import ServerOptions, load_server
from support import build, byte_tokenizer, save

QUICK = ["--no-warm-up", "--spec-method", "ngram"]
ASK = {"prompt": "a private matter", "max_tokens": 2}
SITE = "https://app.example"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def serve(cli, flags, client, visit):
    """Run the command itself, while another thread visits it and then sends it SIGTERM. Return its log."""
    ended = threading.Event()

    def visitor():
        while not ended.wait(0.05):
            try:
                client.get("/health")
            except httpx.TransportError:
                continue
            try:
                return visit()
            finally:
                client.close()  # or the server would wait for its farewell under TLS
                signal.raise_signal(signal.SIGTERM)
        return None

    with ThreadPoolExecutor(1) as pool:
        visited = pool.submit(visitor)
        try:
            code, _, log = cli("serve", *flags, *QUICK)
        finally:
            ended.set()
        assert code == 0, log
        visited.result()
    return log


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A certificate for loopback that signs itself, and its key."""
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out cert"
    )
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    return folder / "cert", folder / "key"


@pytest.fixture(scope="module")
def app_with(text_model):
    """Makes a client of an app with the given options, on one shared engine."""
    template = "{{ tone }}:{{ messages[0].content }}"
    settings = Settings(model=text_model, device="cpu", warm_up=False, chat_template=template)
    service = start_service(settings, ServerOptions())

    def make(**options):
        service.options = ServerOptions(**options)
        return TestClient(make_app(service))

    yield make
    service.engine.close()


def test_a_command_pasted_from_vllm_serves_and_logs_without_text_or_keys(cli, tmp_path):
    model = save(tmp_path, build(vocab_size=257, max_position_embeddings=2048), byte_tokenizer())
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    port = free_port()
    flags = f"-tp 1 --trust-remote-code --max-model-len 1k --served_model_name x y --port={port} --api-key -k1 k2"
    (template := tmp_path / "mine.jinja").write_text("<{{ messages[0].content }}>")
    flags += f" --disable-access-log-for-endpoints /health,/metrics --chat-template {template}"
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"Authorization": "Bearer -k1"}, trust_env=False)

    def visit():
        card = client.get("/v1/models?key=k2").json()["data"][0]
        assert (card["id"], card["max_model_len"]) == ("x", 1000)
        headers = {"Authorization": "Bearer k2", "X-Request-Id": "mine-1"}
        reply = client.post("/v1/completions", json=ASK | {"model": "y"}, headers=headers)
        assert (reply.json()["model"], reply.headers["x-request-id"]) == ("x", "mine-1")
        chat = {"messages": [{"role": "user", "content": "private"}], "max_tokens": 1}
        assert client.post("/v1/chat/completions", json=chat).json()["usage"]["prompt_tokens"] == len("<private>")
        assert client.get("/v1/models", headers={"Authorization": "Bearer k3"}).status_code == 401
        assert client.get("/%1B[2J%0Aforged", headers={"X-Forwarded-For": 'a "b'}).status_code == 404

    log = serve(cli, [model, *flags.split()], client, visit)
    for expected in (
        r"no effect here: trust_remote_code\n",
        r"in float32, on cpu with \d+ threads",
        r"Context: 1000 tokens; KV cache: \d+ tokens",
        r"Speculation: ngram;.*shared history: off",
        r"Sampling defaults.*top_k=7",
        rf"Serving x on http://127.0.0.1:{port}\n",
        r'127.0.0.1 "POST /v1/completions" 200 [\d.]+s id=mine-1\n',
        r'"GET /v1/models" 401 [\d.]+s id=\w{32}\n',
    ):
        assert re.search(expected, log), expected
    assert not re.search(r"private|k1|k2|k3|/health|\x1b|\nforged|\"b", log.replace(str(model), ""))
    assert (logging.getLogger("forerun").level, logging.getLogger("uvicorn").handlers) == (logging.NOTSET, [])


def test_one_file_sets_up_a_tls_server_and_serves_the_other_entry_points_too(cli, text_model, tmp_path, pem):
    port, (certificate, key) = free_port(), pem
    (path := tmp_path / "serve.yaml").write_text(
        f"model: {text_model}\nport: {port}\napi-key: 90210\nserved-model-name: [a, b]\ntensor-parallel-size: 1\n"
        f"ssl-certfile: {certificate}\nssl-keyfile: {key}\nssl-ca-certs: {certificate}\nssl-cert-reqs: 2\n"
        "log-level: WARNING\nwarm-up: false\nmax-model-len: 0.1k\n"
    )
    known, stranger = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    known.load_cert_chain(certificate, key)
    url = f"https://127.0.0.1:{port}"
    client = httpx.Client(base_url=url, verify=known, trust_env=False)

    def visit():
        assert client.get("/v1/models").status_code == 401
        assert client.get("/v1/models", headers={"Authorization": "Bearer 90210"}).json()["data"][0]["id"] == "a"
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url}/health", verify=stranger, trust_env=False)

    assert serve(cli, ["--config", path], client, visit) == ""
    assert LLM(config=path).engine.max_model_len == 100
    assert cli("generate", "--config", path, "--max-tokens", 1, "hi")[0] == 0


def test_a_unix_socket_replaces_one_left_behind_and_is_removed(cli, text_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with socket.socket(socket.AF_UNIX) as old:
        old.bind("s")
        old.listen()
        assert "choose another --uds" in cli("serve", text_model, "--uds", "s")[2]
    client = httpx.Client(base_url="http://localhost", transport=httpx.HTTPTransport(uds="s"), trust_env=False)
    log = serve(cli, [text_model, "--uds", "s", "--uvicorn-log-level", "warning"], client, lambda: None)
    assert log.endswith(" on unix:s\n") and not (tmp_path / "s").exists()


def test_tune_keeps_the_servers_options_and_secrets_only_from_the_file(cli, text_model, tmp_path):
    (path := tmp_path / "a.yaml").write_text(f"model: {text_model}\napi-key: k\nport: 9\ndevice-memory-utilization: .9")
    path.chmod(0o600)
    flags = ["--out", tmp_path / "b.toml", "--hf-token", "hf_x", "--limit", 2, "--max-tokens", 2, "--no-warm-up"]
    (prompts := tmp_path / "prompts.txt").write_text("one\ntwo\n")
    code, _, err = cli("tune", "--config", path, "--prompts", prompts, *flags)
    assert code == 0, err
    written = read_config(tmp_path / "b.toml").table
    assert [written.get(key) for key in ("api_key", "port", "gpu_memory_utilization", "hf_token")] == [
        "k",
        9,
        0.9,
        None,
    ]
    assert (tmp_path / "b.toml").stat().st_mode == path.stat().st_mode


@pytest.mark.parametrize("prefix", ["", "/llm"], ids=["stripped", "kept"])
def test_probes_need_no_key_and_all_else_does_under_a_root_path(app_with, prefix):
    client = app_with(api_key="k", root_path="llm/")
    for probe in ("HEAD /health", "GET /ping", "POST /ping", "GET /metrics", "GET /openapi.json"):
        method, path = probe.split()
        assert client.request(method, prefix + path).status_code == 200, probe
    assert client.get(f"{prefix}/version").json() == {"version": metadata.version("forerun")}
    for path in ("/v1/models", "/tokenizer_info", "/v1/models/health", "/llm/llm/health"):
        assert client.get(prefix + path, headers={"Host": "localhost/health?"}).status_code == 401
    assert client.get(f"{prefix}/openapi.json", headers={"Authorization": "Bearer k"}).json()["servers"] == [
        {"url": "/llm"}
    ]


def test_only_allowed_origins_are_let_in_and_they_still_need_the_key(app_with):
    def preflight(client, origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        reply = client.options("/v1/completions", headers={"Origin": origin, **asks})
        return reply.status_code == 200 and reply.headers.get("access-control-allow-origin")

    assert not preflight(app_with(), SITE)
    assert "access-control-allow-origin" not in app_with().get("/health", headers={"Origin": SITE}).headers
    client = app_with(api_key="k", allowed_origins=json.dumps(["HTTPS://app.example:443/"]))
    assert preflight(client, SITE) == SITE and not preflight(client, f"{SITE}.other")
    refused = client.post("/v1/completions", json=ASK, headers={"Origin": SITE})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, SITE)
    assert not preflight(app_with(allowed_origins="*", allowed_methods="get"), SITE)
    assert not preflight(app_with(allowed_origins="*", allowed_headers="x-a,x-b"), SITE)
    assert preflight(app_with(allowed_origins="*", allow_credentials=True), SITE) == SITE


def test_the_operators_defaults_lie_beneath_a_requests_own_fields(app_with):
    client = app_with(
        default_chat_template_kwargs={"tone": "dry"}, return_tokens_as_token_ids=True, enable_force_include_usage=True
    )
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    for more, tone in (({}, "dry"), ({"chat_template_kwargs": {"tone": "warm"}}, "warm")):
        tokens = client.post("/tokenize", json=chat | more).json()["tokens"]
        assert client.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == f"{tone}:hi"
    for more, as_ids in (({}, True), ({"return_tokens_as_token_ids": False}, False)):
        reply = client.post("/v1/completions", json=ASK | {"logprobs": 0} | more)
        assert reply.json()["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:") == as_ids
    assert '"prompt_tokens":16' in client.post("/v1/completions", json=ASK | {"stream": True}).text


@pytest.mark.parametrize("given", ["", "a b", "x" * 129, "\x1b[2J", '"'])
def test_a_request_id_that_is_not_plain_is_replaced(app_with, given):
    reply = app_with().get("/health", headers={"X-Request-Id": given})
    assert re.fullmatch("[0-9a-f]{32}", reply.headers["x-request-id"])


def test_an_unexpected_error_is_a_500_whose_id_leads_to_the_log(app_with, caplog):
    client = app_with(disable_uvicorn_access_log=True, disable_fastapi_docs=True)
    client.app.get("/fails")(lambda text: int(text))
    with caplog.at_level(logging.INFO):
        assert client.get("/openapi.json").status_code == 404
        reply = client.get("/fails?text=private", headers={"X-Request-Id": "r-7"})
    assert reply.status_code == 500 and "r-7" in reply.json()["error"]["message"]
    cause, access = (record.getMessage() for record in caplog.records if record.name.startswith("forerun"))
    assert re.match(r"request r-7 failed with ValueError at \S+test_operating.py:\d+", cause) and '" 500 ' in access
    assert "private" not in cause + access + reply.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-certfile {key}", "must hold a PEM certificate"),
        ("--ssl-certfile {cert}", "check --ssl-certfile and --ssl-keyfile"),
        ("--ssl-certfile absent.pem", "'ssl_certfile'.*absent.pem"),
        ("--ssl-keyfile {key}", "without --ssl-certfile"),
        ("{tls} --ssl-cert-reqs 2", "without --ssl-ca-certs"),
        ("{tls} --ssl-ca-certs {key}", "holds no PEM certificate"),
        ("{tls} --ssl-ciphers NONSENSE", "names no cipher"),
        ("{tls} --ray-replicas 1", "TLS proxy"),
        ("-tp 2 --ray-replicas 1", "each replica has one device"),
        ("--port {busy}", r"\(Address already in use\); choose another"),
        ("--port {busy} --ray-replicas 1", "already in use"),
        ("--ray-address auto", "without --ray-replicas"),
        ("--allowed-origins app.example", "origins such as"),
        ("--root-path a?b", "a path such as"),
        ("--log-level loud", "'log_level'"),
        ("--skip-tokenizer-init", "needs a tokenizer"),
        ("--model other", "two models"),
        ("--api-key=", "'api_key': expected text"),
        ("--api-key --port 1", "--api-key needs a value"),
    ],
)
def test_a_mistake_gets_one_line_of_our_own_before_the_model_loads(cli, pem, flags, message):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        tls = f"--ssl-certfile {pem[0]} --ssl-keyfile {pem[1]}"
        words = flags.format(cert=pem[0], key=pem[1], tls=tls, busy=busy.getsockname()[1]).split()
        code, _, err = cli("serve", "./absent", *words)
    assert (code, err.count("\n")) == (2, 1) and re.search(message, err) and not re.search(r"_ssl|Errno", err)


@pytest.mark.parametrize(
    "text",
    [
        "api_key: {hush: 1}",
        "api_key: [hush, '']",
        "hf_token: [hush]",
        "api_kye: hush",
        "api_key: *hush",
        "api_key: !hush",
        "api_key: hush\nssl_cert_reqs: 2",
        "api_key: hush\nhf_token: hush\nport: x",
    ],
)
def test_no_error_shows_a_secret(cli, tmp_path, text):
    (path := tmp_path / "a.yaml").write_text(text)
    code, _, err = cli("serve", "./absent", "--config", path)
    assert code == 2 and "absent" not in err and "hush" not in err.replace(str(path), "")


def test_variables_set_the_servers_options_and_nothing_prints_the_secrets(monkeypatch):
    for name, value in {"API_KEY": '["hush", "b"]', "HF_TOKEN": "hush", "PORT": "81", "MAX_QUEUE": "1K"}.items():
        monkeypatch.setenv(f"FORERUN_{name}", value)
    settings, options, _ = load_server(None, {"model": "m"})
    assert (options.api_key, options.port, options.max_queue, settings.hf_token) == (("hush", "b"), 81, 1024, "hush")
    assert "hush" not in f"{settings!r} {options!r} {options} {settings.model_dump()} {options.model_dump()}"
    monkeypatch.setenv("FORERUN_PORT", "tcp://127.0.0.1:80")  # as Kubernetes sets it for a service of this name
    assert load_server(None, {"model": "m"})[1].port == 8000


def test_help_gives_each_commands_own_defaults(cli, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 250)
    for command, default in {"serve": False, "generate": True}.items():
        assert re.search(rf"--share-history .*Default: {default}", cli(command, "--help")[1])
    assert cli("--version")[:2] == cli("serve", "--version")[:2] == (0, metadata.version("forerun") + "\n")


def test_help_shows_long_names_whole_in_a_narrow_terminal(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    shown = cli("serve", "--help")[1]
    assert {"--default-chat-template-kwargs", "--override-generation-config", "--no-."} <= set(shown.split())


CPUS, GPUS = [{"CPU": 8}, {"CPU": 4}], [{"CPU": 16, "GPU": 2}, {"CPU": 64}]


@pytest.mark.parametrize(
    ("given", "nodes", "free", "expected"),
    [
        ({}, CPUS, {"CPU": 12}, (4, 0)),
        ({}, CPUS, {"CPU": 5}, (2, 0)),
        ({"ray_cpus_per_replica": 3}, CPUS, {"CPU": 12}, (3, 0)),
        ({"ray_cpus_per_replica": 5}, CPUS, {"CPU": 12}, None),
        ({}, CPUS, {"CPU": 1}, None),
        ({"device": "cuda"}, CPUS, {"CPU": 12}, None),
        ({}, GPUS, {"CPU": 80, "GPU": 2}, (1, 1)),
        ({}, GPUS, {"CPU": 80, "GPU": 1}, None),
        ({"gpu_memory_utilization": 0.4}, GPUS, {"CPU": 80, "GPU": 1}, (1, 0.4)),
        ({"gpu_memory_utilization": 0.6}, GPUS, {"CPU": 80, "GPU": 1.4}, None),
        ({"device": "cpu"}, GPUS, {"CPU": 80, "GPU": 2}, (32, 0)),
    ],
    ids=str,
)
def test_two_ray_replicas_ask_for_what_they_will_use_of_what_is_free(monkeypatch, given, nodes, free, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    settings, options, _ = load_server(None, {"model": "m", "ray_replicas": 2, "device": "auto"} | given)
    if expected:
        assert tuple(on_ray.replica_resources(settings, options, nodes, free).values()) == expected
    else:
        with pytest.raises(ConfigError, match="do not fit"):
            on_ray.replica_resources(settings, options, nodes, free)


def test_ray_deployments_have_their_own_names_and_a_failure_is_told_in_one_line():
    first, second = (on_ray.application_name("org/Model-1.5B") for _ in range(2))
    assert first != second and re.fullmatch(r"forerun-org-Model-1-5B-\w+", first)
    report = (
        "Failed.\n\x1b[36mray::\x1b[39m\nRuntimeError: Traceback:\n  File x\nforerun.core.errors.ModelError: no model\n"
    )
    assert str(on_ray.start_failure(report)) == "the replicas failed to start: no model"
