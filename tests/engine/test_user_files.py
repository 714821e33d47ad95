"""Config and prompt files as people save them: the same result as a clean one, or the file, the line and the cause."""

import json
import pickle
import re

import jsonschema_rs
import pytest
from pydantic import BaseModel, field_validator
from pydantic_core import PydanticCustomError

import forerun
from forerun import LLM, ConfigError
from forerun.core.config.files import read_config
from forerun.core.config.settings import load_settings
from forerun.core.registry.registry import Registry
from forerun.core.registry.selection import select
from forerun.frontends.prompt_files import read_questions
from support import ROOT, plugin, tiny

CLEAN = {
    "a.toml": """model = "m"
max_model_len = 50
dtype = "float32"
warm_up = false
[speculative_config]
method = ["suffix", { method = "ngram", prompt_lookup_min = 2 }, { method = "draft_model", model = "d" }]
rejection_sample_method = "standard"
draft_sample_method = "greedy"
use_local_argmax_reduction = false
num_speculative_tokens = 10
""",
    "a.yaml": """model: "m"
max_model_len: 50
dtype: "float32"
warm_up: false
speculative_config:
  method:
    - "suffix"
    - { method: "ngram", prompt_lookup_min: 2 }
    - { method: "draft_model", model: "d" }
  rejection_sample_method: "standard"
  draft_sample_method: "greedy"
  use_local_argmax_reduction: false
  num_speculative_tokens: 10
""",
    "a.json": """{"model": "m",
"max_model_len": 50,
"dtype": "float32",
"warm_up": false,
"speculative_config": {
"method": ["suffix", {"method": "ngram", "prompt_lookup_min": 2}, {"method": "draft_model", "model": "d"}],
"rejection_sample_method": "standard",
"draft_sample_method": "greedy",
"use_local_argmax_reduction": false,
"num_speculative_tokens": 10}}
""",
}
WORDS = r"suffix|ngram|draft_model|standard|greedy|float32"
VARIANTS = {
    "Windows line ends": lambda text: text.replace("\n", "\r\n"),
    "old Mac line ends": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n\n" + text.replace("\n", "  \n\n"),
    "spaces in values": lambda text: re.sub(rf'"({WORDS}|m|d)"', r'" \1 "', text),
    "capitals in names": lambda text: re.sub(WORDS, lambda found: found[0].upper(), text),
    "capitals in keys": lambda text: re.sub(r'\w+(?="?( =|:|\]\n))', lambda found: found[0].title(), text),
    "dashes": lambda text: text.replace("_", "-"),
    "quoted numbers": lambda text: re.sub(r"(?<= )(\d+|false)", r'"\1"', text),
}


def meaning(path):
    settings = load_settings(path, {})
    chosen = select(Registry(), settings.speculative_config)
    choices = [*(method.choice for method in chosen.methods), chosen.acceptor]
    plugins = [(one.registration.name, one.options.model_dump()) for one in choices]
    return settings.model_dump(exclude={"speculative_config"}), plugins, chosen.num_speculative_tokens


@pytest.mark.parametrize("name", CLEAN)
def test_each_variant_of_a_config_means_what_the_clean_one_does(tmp_path, name):
    (path := tmp_path / name).write_text(CLEAN[name])
    settings, plugins, nodes = clean = meaning(path)
    assert (settings["model"], settings["max_model_len"], settings["warm_up"], nodes) == ("m", 50, False, 10)
    assert [name for name, _ in plugins] == ["suffix", "ngram", "draft_model", "rejection"]
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        path.write_text(CLEAN[name], encoding)
        assert meaning(path) == clean, encoding
    for variant, change in VARIANTS.items():
        path.write_bytes(change(CLEAN[name]).encode())
        assert path.read_bytes() != CLEAN[name].encode() and meaning(path) == clean, variant


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("max_model_len", "max_model_length", "did you mean 'max_model_len'"),
        ("50", '"fifty"', "'max_model_len'.*'fifty'"),
        ("50", "true", "not true or false"),
        ('"float32"', '"float31"', "'dtype'"),
        ('"ngram"', '"ngarm"', "unknown method 'ngarm'"),
        ("prompt_lookup_min", "prompt_lookup_mn", "unknown option"),
        (" 2", " true", "'prompt_lookup_min': expected a number"),
        (" 10", " 0", "'num_speculative_tokens'.*greater than"),
        ('"standard"', '"standart"', "did you mean 'standard'"),
        ("dtype", "model", "appears twice"),
        ("dtype", "Max-Model-Len", "are the same one"),
        ("draft_sample_method", "rejection_sample_method", "appears twice"),
        ("draft_sample_method", "Rejection-Sample-Method", "are the same one"),
        ('"float32"', '"float32" "', "not valid"),
        ('"float32"', '"caf\xe9"', "not utf-8"),
        ('"float32"', "[" * 40 + "]" * 40, "over 32 deep"),
        ('"float32"', "[" * 100_000, "over 32 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_in_a_config_is_named_with_its_file_and_line(tmp_path, name, old, new, cause):
    line = CLEAN[name][: CLEAN[name].index(old)].count("\n") + 1
    (tmp_path / name).write_text(CLEAN[name].replace(old, new, 1), "latin-1", newline="\r\n")
    with pytest.raises(ConfigError, match=rf"{name}, line {line}: .*{cause}"):
        LLM(config=tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'model = "m"\nspeculative_config.method = [\n"ngarm",\n]'),
        ("a.toml", 'model = "m"\n[speculative_config]\nmethod = "suffix, ngram"'),
        ("a.toml", 'model = "m"\n[speculative_config]\nmethod = ""'),
        ("a.json", '{"model": "m",\n"speculative_config": {"method": [{"method": "ngram",\n"lookup": 1}]}}'),
        ("a.yaml", "model: m\nobservers:\n  collect:"),
        ("a.yaml", "\n\nmodel: 5"),
    ],
)
def test_faults_within_lists_and_plugins_have_their_own_line(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=f"{name}, line 3: "):
        LLM(config=tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "dtype: auto\n\ndevice: tpu",
        "device: cpu\n\nmax_model_len: 129",
        "\n\ntrace: /no/such/folder/trace",
        "observers:\n\n  spy: {}",
        "speculative_config:\n  method: ngram\n  max_model_len: 129",
        "speculative_config:\n  method: ngram\n  acceptance: rejecton",
        "speculative_config:\n  method: ngram\n  rejection_sample_method: synthetic",
        "speculative_config:\n  method: [ngram, suffix]\n  prompt_lookup_min: 0",
        "speculative_config:\n  num_speculative_tokens: 2\n  method: draft_model",
        "speculative_config: {method: [{method: ngram, max_model_len: 9},\n{method: ngram,\nmax_model_len: 129}]}",
    ],
)
def test_the_line_is_that_of_the_key_at_fault_wherever_the_fault_is_found(monkeypatch, tmp_path, text):
    monkeypatch.delenv("FORERUN_DEVICE", raising=False)  # it would overrule the file
    (path := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError) as caught:
        LLM(tiny(), config=path)
    assert str(caught.value).startswith(f"config file {path}, line 3: ")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.args) == (ConfigError, caught.value.args)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[a]\n\n[a]\nb = 1", r"the key at '\[a\]' appears twice"),
        ("a = 1\na = [\n2]", "the key at 'a' appears twice"),
        ("a = 1\n\na.b = 2", "the key at 'a.b' appears twice"),
        ("\n\na = {b = 1, b = 2}", "this is not valid TOML .*'b'"),
        ("a = [\n1,\nb = 2", "this is not valid TOML"),
        ("a = [\n1,\n2\n\n", "this is not valid TOML"),
        ("\n\na = " + "1" * 5000, "this is not valid TOML"),
    ],
    ids=lambda value: value[:20],
)
def test_toml_tells_a_repeated_key_from_bad_syntax(tmp_path, text, cause):
    (path := tmp_path / "a.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"line 3: {cause}"):
        read_config(path)


@pytest.mark.parametrize("error", [ValueError("too odd"), PydanticCustomError("value_error", "too odd")])
def test_a_validators_own_words_are_reported(error):
    class Picky(forerun.TokenProposer):
        class Options(BaseModel):
            k: int

            @field_validator("k")
            @classmethod
            def refuse(cls, value):
                raise error

    with pytest.raises(ConfigError, match=r"^proposer 'picky': option 'k': too odd \(got 3\)$"):
        LLM(tiny(), plugins=[plugin(picky=Picky)], speculative_config={"method": "picky", "k": 3})


def test_an_optional_name_or_path_may_be_left_empty_or_none(tmp_path):
    (path := tmp_path / "a.yaml").write_text("model: m\ntrace: ''\ntokenizer: None\nrevision: 1234567")
    assert load_settings(path, {}).model_dump(include={"trace", "tokenizer", "revision"}) == {
        "trace": None,
        "tokenizer": None,
        "revision": "1234567",
    }


def test_a_file_is_not_blamed_for_what_overrules_it(tmp_path):
    (path := tmp_path / "a.toml").write_text(CLEAN["a.toml"])
    for keywords in ({"max_model_len": 0}, {"speculative_config": {"num_speculative_tokens": 0}}):
        with pytest.raises(ConfigError, match=r"^s.*greater than"):
            LLM(config=path, **keywords)


def test_a_file_is_not_blamed_for_a_method_that_bench_is_given(cli, tmp_path):
    (path := tmp_path / "a.toml").write_text(CLEAN["a.toml"])
    message = cli("bench", "--config", path, "--method", "ngarm")[2]
    assert "unknown method 'ngarm'" in message and "config file" not in message


def test_yaml_numbers_are_read_as_they_look_and_huge_files_are_refused(tmp_path):
    (path := tmp_path / "a.yml").write_text("model: m\nmax_model_len: 010\nrevision: 2025-01-31\nobservers:\n  spy:\n")
    settings = load_settings(path, {})
    assert (settings.max_model_len, settings.revision, settings.observers) == (10, "2025-01-31", {"spy": {}})
    bomb = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    for text, cause in (
        (bomb, "100,000 values"),
        ("a: &a [*a]", "32 deep"),
        ("#" * 2**20 + "\n", "over 1 MB"),
        ("model: m\nmax_model_len: 1:30", "line 2"),
    ):
        path.write_text(text)
        with pytest.raises(ConfigError, match=cause):
            load_settings(path, {})
    (path := tmp_path / "a.toml").write_text("a." * 100_000 + "a = 1")
    with pytest.raises(ConfigError, match="line 1: this is nested"):
        load_settings(path, {})


def test_a_plugins_own_spelling_and_spaces_reach_it():
    class Fussy(forerun.TokenProposer):
        class Options(BaseModel):
            K: int
            separator: str

        def __init__(self, setup):
            seen.append(setup.options.model_dump())

    seen, config = [], {"Method": "my-fussy", "k": "3", "separator": " "}
    LLM(tiny(), plugins=[plugin(My_Fussy=Fussy)], speculative_config=config)
    assert seen == [{"K": 3, "separator": " "}]


def test_the_published_schema_is_current_takes_good_configs_and_refuses_typos(cli, tmp_path):
    schema = json.loads((ROOT / "docs/config.schema.json").read_text())
    assert json.loads(cli("plugins", "--schema")[1]) == schema
    validator = jsonschema_rs.validator_for(schema)
    for name, text in CLEAN.items():
        (tmp_path / name).write_text(text)
        validator.validate(read_config(tmp_path / name).table)
    validator.validate({"$schema": "x", "observers": {"collect": {"out": "f", "max_size": "5GB"}}})
    for bad in ({"modle": "m"}, {"speculative_config": {"method": "ngarm"}}, {"speculative_config": {"tree_top_k": 0}}):
        assert not validator.is_valid(bad)
    (tmp_path / "a.json").write_text('{"$schema": "config.schema.json", "model": "m"}')
    assert load_settings(tmp_path / "a.json", {}).model == "m"


def test_keys_and_roles_of_a_prompt_file_may_be_spelt_loosely(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        '\n {"Question-ID": " 7", " Messages": [{"Role": "User ", "CONTENT": " a "}]} \n'
    )
    [question] = read_questions(path)
    assert (question.id, question.messages) == ("7", ({"role": "user", "content": " a "},))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '"a"\n\n{"prompt": "a", "Prompt": "b"}', "are the same one"),
        ("a.jsonl", '"a"\n\n{"prompt": "a", "prompt": "b"}', "appears twice"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "[",\n"prompt": "b"}]', "appears twice"),
        ("a.json", '["a",\n\n{"title": "b"}]', "found no prompt"),
        ("a.txt", '[\n"a",\n]', "not valid JSON"),
        ("a.txt", "a\n\nt\0w\0o\0", "NUL"),
        ("a.jsonl", '"a"\n\n[{"role": "usr", "content": "a"}]', "unknown role 'usr'"),
        ("a.jsonl", '"a"\n\n[{"role": "system", "content": "a"}]', "role 'user'"),
        ("a.jsonl", '"a"\n\n{"prompt": "a", "text": "b"}', "'prompt' and 'text' hold different"),
        ("a.jsonl", '"a"\n\n"\\ud800"', "surrogate"),
        ("a.json", '["a",\n\n"b" "c"]', "not valid JSON"),
        ("a.jsonl", '"a"\n\n' + "[" * 100_000, "over 32 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_in_a_prompt_file_is_named_with_its_file_and_line(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text, "utf-16", newline="\r\n")
    with pytest.raises(ConfigError, match=rf"{name}, line 3: .*{cause}"):
        read_questions(tmp_path / name)
