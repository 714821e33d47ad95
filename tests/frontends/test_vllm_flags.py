"""vLLM's flags and keywords mean the same here, or are refused by name."""

import json
import re

import jsonschema_rs
import pytest
import torch
import typer

from forerun import LLM, ConfigError
from forerun.core.config.from_vllm import ARGUMENTS
from forerun.core.config.settings import Settings, load_settings
from forerun.core.config.sources import SHORTCUTS
from forerun.core.config.vllm_names import HARMLESS, REFUSED, RENAMED, SHORT
from forerun.frontends import cli
from forerun.frontends.cli.config_schema import config_schema
from forerun.frontends.cli.flags import given, with_shortcuts
from forerun.frontends.server.options import ServerOptions, load_server
from support import ROOT, TESTS, tiny

# Each argument of `vllm serve` and `vllm.LLM` with its default, read from vLLM's source. Null stands for an object too.
VLLM = json.loads((TESTS / "stored/vllm-0.36-arguments.json").read_text())
DEFAULTS = VLLM["switches"] | VLLM["values"]
OURS = {*Settings.model_fields, *ServerOptions.model_fields, *SHORTCUTS}
SERVE = typer.main.get_command(cli.make_app(["serve"])).commands["serve"]


def read(*words):
    """The settings and options that a command line gives `forerun serve`, as one table."""
    flags = SERVE.make_context("serve", ["--model", "m", *words]).params
    settings, options, _ = load_server(None, with_shortcuts(flags) | given(flags, ServerOptions))
    return dict(settings) | dict(options)


def test_every_argument_at_vllms_default_is_accepted_as_flag_variable_file_key_and_keyword(tmp_path, monkeypatch):
    values = {name: value for name, value in DEFAULTS.items() if value is not None}
    words = [f"--{'' if value else 'no-'}{name}" for name, value in VLLM["switches"].items() if value is not None]
    words += [word for name in values.keys() & VLLM["values"] for word in (f"--{name}", str(values[name]))]
    (path := tmp_path / "a.json").write_text(json.dumps(DEFAULTS | {"model": "m"}))
    settings, options, _ = load_server(path, {})
    assert read(*words) == dict(settings) | dict(options)
    assert jsonschema_rs.is_valid(config_schema(), {name: DEFAULTS[name] for name in values})
    keywords = {name: DEFAULTS[name] for name in DEFAULTS.keys() - ServerOptions.model_fields}
    assert dict(load_settings(None, keywords | {"model": "m"})) == dict(settings)
    for name, value in values.items():
        monkeypatch.setenv(f"FORERUN_{name.upper()}", str(value))
    assert read() == dict(settings) | dict(options)


def test_each_refusal_names_the_argument_and_each_harmless_one_changes_nothing():
    plain, harmless = read(), []
    for name in DEFAULTS.keys() - OURS - RENAMED.keys():
        words = [f"--{name}", *["2"] * (name in VLLM["values"])]
        if ARGUMENTS[name].refused:
            with pytest.raises(ConfigError, match=f"'{name}'.*is not supported: .+; .*drop it"):
                read(*words)
        else:
            harmless += [*words, "--port=8000"]
        assert (ARGUMENTS[name].takes == "nothing") == (name in VLLM["switches"]), name
    assert read(*harmless) == plain


def test_the_manuals_table_is_true():
    def names(cell):
        return {name.replace("-", "_") for name in re.findall(r"`([a-z][\w.-]*)`", re.sub(r"\(.*?\)", "", cell))}

    sections = dict(re.findall(r"(?s)## (.*?)\n(.*?)(?=\n## |\Z)", (ROOT / "docs/vllm/flags.md").read_text()))
    rows = {title: re.findall(r"(?m)^\| (.*?) \|(.*)\|$", text)[1:] for title, text in sections.items()}
    working = set().union(*(names(cell) for cell, _ in rows["These work"]))
    assert working == (OURS & {*DEFAULTS, "model"}) | RENAMED.keys()
    for title, groups in {"These are accepted, and have no effect": HARMLESS, "These are refused": REFUSED}.items():
        listed = {reason.lower(): names(cell) for reason, cell in rows[title]}
        assert listed == {reason.lower(): set(re.sub(r"=\S*", "", text).split()) for reason, text in groups.items()}
    assert not OURS & ARGUMENTS.keys() and set(SHORT.values()) <= {*ARGUMENTS, *OURS}
    for page, model in {"settings": Settings, "operating": ServerOptions}.items():
        words = re.findall(r"\w+", (ROOT / f"docs/{page}.md").read_text().replace("--", "").replace("-", "_"))
        assert not model.model_fields.keys() - words


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--max-model-len 1k", "max_model_len", 1000),
        ("--max_model_len=1K", "max_model_len", 1024),
        ("--max-model-len 32.3k", "max_model_len", 32300),
        ("--max-model-len -1", "max_model_len", None),
        ("--max-model-len AUTO", "max_model_len", None),
        ("--max-num-batched-tokens 1M", "max_num_batched_tokens", 2**20),
        ("--kv-cache-memory-bytes 2g", "kv_cache_memory_bytes", 2 * 10**9),
        ("-tp 2 --distributed-executor-backend mp --disable-custom-all-reduce -pp 1", "tensor_parallel_size", 2),
        ("-tp=4", "tensor_parallel_size", 4),
        ("--tensor_parallel_size 8", "tensor_parallel_size", 8),
        ("--dtype half", "dtype", "float16"),
        ("--load-format safetensors", "load_format", "auto"),
        ("--load-format gguf", "load_format", "gguf"),
        ("-q gptq_marlin", "quantization", "gptq"),
        ("--quantization Q4_0", "quantization", "q4_0"),
        ("--quantization None", "quantization", None),
        ("--generation-config vllm", "generation_config", "none"),
        ("--no_enable_prefix_caching", "enable_prefix_caching", False),
        ("--enable-prefix-caching=false", "enable_prefix_caching", False),
        ("--device-memory-utilization 0.5", "gpu_memory_utilization", 0.5),
        ("--max-num-queued-reqs 9", "max_queue", 9),
        ("--logging-config.log_level DEBUG", "log_level", "debug"),
        ("--hf-token --port 1", "hf_token", True),
        ("--revision None -q None -pp=1 -O3 -cc.mode=0 --kv-cache-dtype auto", "revision", None),
        ('--structured-outputs-config {"backend":"xgrammar"} --seed 0', "seed", 0),
        ("--served-model-name old --served-model-name a_b 3.5", "served_model_name", ("a_b", "3.5")),
        ('--allowed-origins ["*"]', "allowed_origins", ("*",)),
        ("-sc.method=ngram --speculative_config.a_b 3", "speculative_config", {"method": "ngram", "a_b": 3}),
        (
            "--hf-overrides.A.b=1k --hf-overrides.c+ x,y --hf-overrides.c+=z",
            "hf_overrides",
            {"A": {"b": 1000}, "c": [*"xyz"]},
        ),
    ],
)
def test_a_flag_in_vllms_form_has_vllms_meaning(line, name, value):
    assert read(*line.split())[name] == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-tp 0", "'tensor_parallel_size'"),
        ("-pp 2", "'pipeline_parallel_size'.*only with tensor_parallel_size; set it to 1"),
        ("-tp 2 --nnodes 2", "'nnodes'.*torchrun"),
        ("-q bitsandbytes", "quantization"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("--max-model-len 1.5K", "'max_model_len'"),
        ("--tensor-paralel-size 1", "did you mean --tensor-parallel-size"),
        ("--port\N{NO-BREAK SPACE}1", "no-break space"),
        ("--port.a 1", "unknown flag"),
        ("--enforce-eager=maybe", "true or false"),
        ("-sc [] -sc.a 1", "not a table"),
        ("-tp", "needs a value"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(line, message):
    with pytest.raises(ConfigError, match=message):
        read(*line.split(" "))


def test_llm_takes_vllms_keywords(tmp_path):
    pasted = {"tensor_parallel_size": 1, "trust_remote_code": True, "enable_prompt_embeds": True, "swap_space": 4}
    plain = LLM(tiny(), warm_up=False).engine.stats.kv_bytes_per_token
    llm = LLM(tiny(), spec_method="ngram", dtype=torch.float32, kv_cache_memory_bytes=plain * 70, **pasted)
    assert (llm.engine.stats.kv_tokens_total, llm.engine.max_model_len) == (64, 64)
    (path := tmp_path / "a.toml").write_text("max_model_len = 50\nspec_tokens = 2\nno-enable-prefix-caching = true")
    settings = load_settings(path, {"model": "m", "max_model_len": -1, "chat_template": path})
    assert (settings.max_model_len, settings.chat_template) == (None, str(path))
    assert settings.speculative_config == {"num_speculative_tokens": 2} and not settings.enable_prefix_caching
    for keywords, message in (
        ({"port": 1}, "only `forerun serve`"),
        ({"trust_remote_cod": True}, "did you mean 'trust_remote_code'"),
        ({"logits_processors": [object]}, "'logits_processors'.*each request"),
    ):
        with pytest.raises(ConfigError, match=message):
            LLM(tiny(), **keywords)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'model = "m"\nport\xa0= 1'),
        ("a.json", '{"model": "m",\n"port":\xa01}'),
        ("a.yaml", "model: m\nport:\xa01"),
        ("a.yaml", "speculative_config:\n\xa0\xa0model: m"),
        ("a.yaml", "model: m\nport\u200b: 1"),
        ("a.yaml", "model: m\ndtype: half\u200b"),
    ],
)
def test_an_error_in_a_file_names_an_invisible_character(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(ConfigError, match=r"line 2: .*U\+(00A0 \(no-break|200B \(zero width) space\) in it$"):
        load_settings(tmp_path / name, {})


def test_the_cache_size_that_vllms_log_suggests_can_be_pasted():
    assert read("--kv-cache-memory=1G") == read("--kv-cache-memory-bytes", str(1 << 30)) != read()


def test_a_name_or_key_is_never_changed_by_being_read_as_a_number(tmp_path):
    for name in ("api_key", "served_model_name"):
        (path := tmp_path / "a.yaml").write_text(f"model: m\n{name}: 1.10")
        with pytest.raises(ConfigError, match=f"{name}.*in quotes"):
            load_server(path, {})
    assert read("--served-model-name", "1.10")["served_model_name"] == ("1.10",)
    assert read("--served-model-name", "") == read()
