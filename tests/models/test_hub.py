"""Models from a Hub on loopback: a failed download is an error, an absent file is not, and the cache needs no Hub."""

import hashlib
import json
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from forerun import LLM, CheckpointInfo, ModelError, SamplingParams
from gguf_files import small, vocabulary_keys, write_gguf
from support import PLAIN, WHOLE, baseline, build, byte_tokenizer, forcing, greedy, ids, run, save, tiny

NAME, COMMIT, STOP = "tiny/model", "c0" * 20, 65
TOKEN = "made-up"
SHARD = "model-00002-of-00002.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        name = "listing" if "/tree/" in path else unquote(path.split("/", 5)[-1])
        self.server.asked.append(name)
        self.server.paths.append(path)
        status, body, code = 200, b"", ""
        if self.server.gate and self.headers["Authorization"] != f"Bearer {TOKEN}" and name not in self.server.public:
            status, code = self.server.gate
        elif name in self.server.refused:  # not a 5xx, which the client would retry for half a minute
            status = 403
        elif name == "listing":
            names = [str(one.relative_to(self.server.repo)) for one in self.server.repo.rglob("*") if one.is_file()]
            files = [{"type": "file", "path": one, "size": 1, "oid": "0"} for one in names]
            body = json.dumps(files).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        elif (self.server.repo / name).is_file():
            body = (self.server.repo / name).read_bytes()
        else:
            status, code = 404, "EntryNotFound"
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", code)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Two shards, a chat template in its own file, and a stop token that only generation_config.json names."""
    model = build(vocab_size=257)
    model.generation_config.eos_token_id = STOP
    return save(tmp_path_factory.mktemp("published"), model, byte_tokenizer(), max_shard_size="100KB")


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repo = Path(shutil.copytree(published, tmp_path / "repo"))
        server.refused, server.asked = set(), []
        server.gate, server.public, server.paths = None, (), []
        server.cache = tmp_path / "cache/models--tiny--model"
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The library has already read HF_ENDPOINT and the other variables into these.
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", huggingface_hub.HfApi(), raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def go_offline():
    constants.HF_HUB_OFFLINE = True  # the fixture restores it


def assert_loads_whole():
    with LLM(NAME, speculative_config=PLAIN) as llm:
        params = SamplingParams(max_tokens=4, logits_processors=[forcing([66, STOP, 66])])
        result = llm.chat([{"role": "user", "content": "hi"}], params)[0]
    assert result.prompt_token_ids == byte_tokenizer().encode("[user]hi[reply]")
    assert result.outputs[0].token_ids == [66, STOP]


@pytest.mark.parametrize(
    "name", ["generation_config.json", "chat_template.jinja", "tokenizer.json", "model.safetensors.index.json", SHARD]
)
def test_a_failed_download_is_an_error_online_and_offline_until_it_succeeds(hub, name):
    hub.refused = {name}
    for offline in (False, True):
        constants.HF_HUB_OFFLINE = offline
        with pytest.raises(ModelError, match=f"cannot download .*{name}.* of '{NAME}'; check the connection"):
            LLM(NAME, speculative_config=PLAIN)
    constants.HF_HUB_OFFLINE, hub.refused = False, set()
    assert_loads_whole()


def test_a_hub_that_fails_after_the_config_is_not_taken_for_an_empty_repository(hub):
    hub.refused = {"listing", *(path.name for path in hub.repo.iterdir())} - {"config.json", "tokenizer_config.json"}
    for load in (LLM, lambda name: CheckpointInfo(name).tensor_names, lambda name: LLM(tiny(), tokenizer=name)):
        with pytest.raises(ModelError, match="not wholly in the cache, and cannot be downloaded"):
            load(NAME)


def test_files_that_the_repository_lacks_are_no_failure_and_unused_ones_are_not_fetched(hub, caplog):
    for name in ("generation_config.json", "chat_template.jinja"):
        (hub.repo / name).unlink()
    (hub.repo / "pytorch_model.bin").touch()
    expected = baseline(tiny(vocab_size=257), [1, 2], 3)[0]
    assert run(NAME, greedy(3), ids([1, 2])).outputs[0].token_ids == expected
    assert "pytorch_model.bin" not in hub.asked
    hub.asked.clear()
    assert run(NAME, greedy(3), ids([1, 2])).outputs[0].token_ids == expected
    assert hub.asked == ["config.json"] and not caplog.text
    (hub.repo / SHARD).unlink()
    constants.HF_HUB_CACHE += "-new"
    with pytest.raises(ModelError, match=f"lacks the weight file {SHARD}"):
        LLM(NAME)


def by_transformers(hub):
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    transformers.AutoTokenizer.from_pretrained(NAME)


def by_patterns(hub):
    (hub.repo / "merges.txt").touch()
    snapshot_download(NAME, allow_patterns=["*.json", "*.jinja", "*.safetensors"])


def file_by_file(hub):
    """As forerun's first release does. The cache then records absent files, but has no listing."""
    absent = ["model.safetensors", "special_tokens_map.json", "added_tokens.json"]
    for name in [*(one.name for one in hub.repo.iterdir()), *absent]:
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(NAME, name)


@pytest.mark.parametrize("download", [lambda _: assert_loads_whole(), by_transformers, by_patterns, file_by_file])
def test_a_model_that_is_wholly_in_the_cache_loads_offline(hub, download, caplog):
    download(hub)
    go_offline()
    caplog.clear()
    assert_loads_whole()
    assert not caplog.text


def test_a_cache_that_cannot_tell_what_it_lacks_loads_offline_with_one_warning(hub, caplog):
    shutil.copytree(hub.repo, hub.cache / "snapshots" / COMMIT)
    (hub.cache / "refs").mkdir()
    (hub.cache / "refs/main").write_text(COMMIT)
    go_offline()
    assert_loads_whole()
    assert caplog.text.count("load it once with a connection") == 1
    caplog.clear()
    for offline in (False, True):
        constants.HF_HUB_OFFLINE = offline
        assert_loads_whole()
    assert not caplog.text


def test_cached_weights_in_the_other_format_load_offline(hub):
    torch.save(tiny(vocab_size=257).state_dict(), hub.repo / "pytorch_model.bin")
    snapshot_download(NAME, ignore_patterns="*.safetensors*")
    go_offline()
    assert_loads_whole()


def test_a_model_in_memory_says_why_it_runs_without_its_tokenizer(hub, caplog):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    hub.refused = {"tokenizer.json"}
    assert run(model, greedy(1)).outputs[0].token_ids
    assert "runs without its tokenizer: cannot download tokenizer.json" in caplog.text


def test_a_mirror_that_lists_no_files_still_gives_a_whole_model(hub, caplog):
    hub.refused = {"listing"}
    assert_loads_whole()
    assert not caplog.text


def test_with_such_a_mirror_a_failed_download_is_not_passed_over_in_silence(hub, caplog):
    hub.refused = {"listing", "generation_config.json"}
    LLM(NAME, speculative_config=PLAIN)
    assert "if its stop tokens or chat template are missing" in caplog.text


def test_a_legacy_tokenizer_file_that_transformers_would_not_read_is_not_needed(hub):
    (hub.repo / "special_tokens_map.json").write_text("{}")
    config = json.loads((hub.repo / "tokenizer_config.json").read_text())
    (hub.repo / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": {}}))
    hub.refused = {"special_tokens_map.json"}
    assert_loads_whole()


@pytest.mark.parametrize(
    ("gate", "public", "message"),
    [
        ((401, "GatedRepo"), (), f"gated; accept its terms at http://127.0.0.1:[0-9]+/{NAME}, then log in"),
        ((403, "GatedRepo"), ("config.json", "listing"), "gated; accept its terms"),
        ((401, "RepoNotFound"), (), "no such repository; check the name, or if it is private, log in"),
        ((403, ""), (), "if it is private or gated, log in"),
    ],
)
def test_a_gated_or_private_repository_gets_a_message_that_says_how_to_log_in(hub, gate, public, message):
    hub.gate, hub.public = gate, public
    for load in (
        LLM,
        lambda name: LLM(tiny(), speculative_config={"model": name}),
        lambda name: LLM(tiny(), tokenizer=name),
    ):
        with pytest.raises(ModelError, match=message) as caught:
            load(NAME)
        assert "`hf auth login`, or give your access token in HF_TOKEN" in str(caught.value)


def test_the_token_and_the_download_folder_serve_the_model_its_tokenizer_and_its_drafter(hub, tmp_path):
    hub.gate = (401, "GatedRepo")
    settings = {
        "hf_token": TOKEN,
        "download_dir": tmp_path / "own",
        "speculative_config": {"model": "tiny/drafter", **WHOLE},
    }
    for offline in (False, True):
        constants.HF_HUB_OFFLINE = offline
        assert run(NAME, greedy(6), "hi", tokenizer_revision="v2", **settings).speculation.accepted
    assert f"/{NAME}/resolve/v2/tokenizer_config.json" in hub.paths
    assert len(list((tmp_path / "own").glob("models--*"))) == 2 and not (tmp_path / "cache").exists()
    hub.gate, constants.HF_HUB_OFFLINE = (404, "RevisionNotFound"), False
    with pytest.raises(ModelError, match="has no such revision"):
        LLM(NAME, revision="v3")


def test_a_tokenizer_is_of_the_class_that_transformers_chooses_by_its_hub_name(hub):
    name = "deepseek-ai/deepseek-coder-tiny"  # whose files name a class that misreads them
    config = json.loads((hub.repo / "tokenizer_config.json").read_text())
    (hub.repo / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "BertTokenizer"}))
    assert run(name, greedy(1), "a b").prompt_token_ids == byte_tokenizer().encode("a b")


@pytest.fixture
def gguf_hub(hub):
    """A repository of GGUF files, each with another number of layers, of which one is split and in a folder."""
    shutil.rmtree(hub.repo)
    (hub.repo / "Q8_0").mkdir(parents=True)
    keys = vocabulary_keys(byte_tokenizer())
    for layers, name in enumerate(["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"], 1):
        write_gguf(hub.repo / name, small(num_hidden_layers=layers), keys=keys)
    write_gguf(hub.repo / "Q8_0/m.gguf", small(num_hidden_layers=4), keys=keys, split_max_tensors=20)
    (hub.repo / "mmproj-Q8_0.gguf").touch()
    return hub


def layers_of(name):
    return CheckpointInfo(name).config["num_hidden_layers"]


@pytest.mark.parametrize(
    ("tag", "layers", "files"),
    [
        ("", 1, 1),
        (":q4_k_m", 1, 1),
        (":UD-Q4_K_M", 2, 1),
        (":Q4_K_XL", 3, 1),
        (":Q8_0", 4, 2),
        (":m-Q4_K_M.gguf", 1, 1),
    ],
)
def test_a_type_chooses_the_gguf_files_to_fetch_and_the_cache_then_serves(gguf_hub, tag, layers, files):
    assert layers_of(NAME + tag) == layers
    assert len({name for name in gguf_hub.asked if name.endswith(".gguf")}) == files
    go_offline()
    assert layers_of(NAME + tag) == layers


def test_a_gguf_repository_with_a_config_and_no_q4_k_m_gives_q8_0(gguf_hub):
    (gguf_hub.repo / "config.json").write_text('{"model_type": "llama"}')
    for path in gguf_hub.repo.glob("*Q4_K_M*"):
        path.unlink()
    for constants.HF_HUB_OFFLINE in (False, True):
        assert layers_of(NAME) == 4


def test_a_mirror_that_lists_no_files_gives_gguf_files_by_name(gguf_hub):
    gguf_hub.refused = {"listing"}
    assert layers_of(f"{NAME}:Q8_0/m-00001-of-00002.gguf") == 4


def test_gguf_files_that_are_absent_or_refused_are_named(gguf_hub):
    with pytest.raises(ModelError, match=r"no GGUF model that fits 'Q4_K'.* Q8_0/m-00001-of-00002\.gguf, m-Q4_K_M"):
        LLM(f"{NAME}:Q4_K")
    (gguf_hub.repo / "Q8_0/m-00002-of-00002.gguf").unlink()
    with pytest.raises(ModelError, match=r"lacks Q8_0/m-00002-of-00002\.gguf"):
        LLM(f"{NAME}:Q8_0")
    gguf_hub.refused = {"m-Q4_K_M.gguf"}
    with pytest.raises(ModelError, match=r"cannot download m-Q4_K_M\.gguf"):
        LLM(f"{NAME}:Q4_K_M")
    go_offline()
    with pytest.raises(ModelError, match=r"cannot be listed on the Hub: check the connection"):
        LLM(f"{NAME}:Q4_K_M")


def test_the_token_the_revision_and_the_download_folder_serve_gguf_files(gguf_hub, tmp_path):
    gguf_hub.gate = (401, "GatedRepo")
    with pytest.raises(ModelError, match="gated; accept its terms"):
        LLM(f"{NAME}:Q8_0")
    settings = {"hf_token": TOKEN, "download_dir": tmp_path / "own", "revision": "v2", "tokenizer": NAME}
    for constants.HF_HUB_OFFLINE in (False, True):
        drafter = {"model": f"{NAME}:Q8_0", **WHOLE}
        assert run(f"{NAME}:Q8_0", greedy(6), "hi", speculative_config=drafter, **settings).speculation.accepted
    assert f"/{NAME}/resolve/v2/Q8_0/m-00001-of-00002.gguf" in gguf_hub.paths and not (tmp_path / "cache").exists()
