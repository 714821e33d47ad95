"""Settings, their sources, and how they choose plugins."""

import json

import pytest

import forerun
from forerun import LLM, ConfigError, Engine, ModelError
from support import Oracle, greedy, ids, plugin, tiny

FILES = {
    "a.toml": 'model = "{model}"\nmax_model_len = 50\n'
    '[speculative_config]\nmodel = "{model}"\nnum_speculative_tokens = 2\n',
    "a.yaml": "model: {model}\nmax_model_len: 50\nspeculative_config:\n  model: {model}\n  num_speculative_tokens: 2\n",
    "a.json": '{{"model": "{model}", "max_model_len": 50,\n'
    '"speculative_config": {{"model": "{model}", "num_speculative_tokens": 2}}}}',
}


def depth(llm):
    return len(llm.generate(ids(), greedy(ignore_eos=True))[0].speculation.drafted_per_position)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_in_each_format_chooses_the_model_and_method(tmp_path, text_model, name, encoding):
    (tmp_path / name).write_text(FILES[name].format(model=text_model), encoding, newline="\r\n")
    llm = LLM(config=tmp_path / name)
    assert (llm.engine.max_model_len, depth(llm)) == (50, 2)


def test_a_keyword_beats_the_environment_which_beats_the_file(tmp_path, text_model, monkeypatch):
    (tmp_path / "a.toml").write_text(FILES["a.toml"].format(model=text_model))
    monkeypatch.setenv("FORERUN_CONFIG", str(tmp_path / "a.toml"))
    monkeypatch.setenv("FORERUN_MAX_MODEL_LEN", "60")
    monkeypatch.setenv("FORERUN_SPECULATIVE_CONFIG", '{"num_speculative_tokens": 3}')
    assert (LLM().engine.max_model_len, depth(LLM())) == (60, 3)
    llm = LLM(max_model_len=70, speculative_config={"num_speculative_tokens": 5})
    assert (llm.engine.max_model_len, depth(llm)) == (70, 5)
    assert depth(LLM(speculative_config={"method": "none"})) == 0  # the other method's options do not leak in
    monkeypatch.setenv("FORERUN_SPECULATIVE_CONFIG", '{"method": "ngram", "num_speculative_tokens": 1}')
    assert depth(LLM(speculative_config={"method": "ngram", "prompt_lookup_min": 1})) == 1  # the same method's do


def test_naming_a_method_keeps_the_keys_of_a_file_that_names_none(tmp_path, text_model):
    (path := tmp_path / "a.toml").write_text("[speculative_config]\nnum_speculative_tokens = 2")
    llm = LLM(text_model, config=path, speculative_config={"method": "filler"})
    assert depth(llm) == 2 and llm.get_tokenizer().eos_token == "<end>"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.toml",
            "max_model_length = 5",
            "a.toml, line 1: unknown setting 'max_model_length'; did you mean 'max_model_len'",
        ),
        ("a.toml", "a = \n", "a.toml, line 1: this is not valid TOML"),
        ("a.yaml", "dtype: auto\ndtype: float32", "'dtype' appears twice"),
        ("a.json", '{"dtype": "auto", "dtype": "float32"}', "'dtype' appears twice"),
        ("a.json", "[1]", "must hold a table"),
        ("a.ini", "", r"name it \*.toml"),
        ("a.toml", None, "cannot read config file"),
    ],
)
def test_a_bad_config_file_is_named_with_its_fault(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        LLM(tiny(), config=tmp_path / name)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FORERUN_MAX_NUM_SEQ", "4", "did you mean FORERUN_MAX_NUM_SEQS"),
        ("FORERUN_SPECULATIVE_CONFIG", "{method: ngram}", "the environment is not valid JSON"),
        ("FORERUN_MAX_NUM_SEQS", "many", "'max_num_seqs'.*'many'"),
    ],
)
def test_a_bad_variable_is_refused(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=message):
        LLM(tiny())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_num_seq": 1}, "did you mean 'max_num_seqs'"),
        ({"max_num_batched_tokens": 0}, "'max_num_batched_tokens'.*greater than or equal to 1"),
        ({"max_num_seqs": 10**9}, "'max_num_seqs'.*less than"),
        ({"config": {"dtype": "auto"}}, "the path of a file"),
        ({"logprobs_mode": "raw"}, "'raw_logprobs'"),
        ({"max_model_len": 129}, "at most 128"),
        ({"device": "tpu"}, "'tpu' is not supported"),
        ({"device": "cuda:99"}, "finds no 'cuda:99'"),
        ({"gpu_memory_utilization": 1.5}, "less than or equal to 1"),
        ({"observers": {"spy": {}}}, "unknown observer 'spy'"),
        ({"trace": "/no/such/folder/trace"}, "cannot write"),
        ({"model": None}, "no model is set"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        Engine(**{"model": tiny(), **settings})


def test_a_kv_cache_larger_than_memory_is_refused():
    with pytest.raises(ModelError, match=r"does not fit.*lower kv_cache_tokens"):
        Engine(tiny(), kv_cache_tokens=10**12)


SYNTHETIC = {"rejection_sample_method": "synthetic", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "ngarm"}, "unknown method 'ngarm'; did you mean 'ngram'"),
        ({"acceptance": "reject"}, "did you mean 'rejection'"),
        ({"prompt_lookup_mx": 3}, "did you mean 'prompt_lookup_max'"),
        ({"num_speculative_token": 3}, "did you mean 'num_speculative_tokens'"),
        ({"num_speculative_tokens": 0}, "greater than or equal to 1"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "exceeds prompt_lookup_max"),
        ({"method": "ngram", "model": "x"}, "'model' is an option of .*proposer 'draft_model'"),
        ({"method": "draft_model"}, "'model' is required"),
        ({"method": "none", "num_speculative_tokens": 3}, "no effect with method 'none'"),
        ({"method": "none", "enable_adaptive_verification": True}, "no effect with method 'none'"),
        ({"method": ["ngram", "draft_model"]}, "option 'model' is required"),
        ({"max_model_len": 129}, "exceeds the 128"),
        ({"use_heterogeneous_vocab": True}, "is an option of proposer 'draft_model'"),
        ({"rejection_sample_method": "blocks"}, "did you mean 'block'"),
        ({"rejection_sample_method": "block", "acceptance": "greedy"}, "'greedy' is chosen too"),
        ({"rejection_sample_method": "block", "block_verification": False}, "contradicts"),
        ({"synthetic_acceptance_length": 2}, "option of acceptor 'synthetic'"),
        (SYNTHETIC, "exactly one of"),
        (SYNTHETIC | {"synthetic_acceptance_rates": [0.5]}, "one for each of the 2"),
        (SYNTHETIC | {"synthetic_acceptance_rates": [0.5, 0.6]}, "must not increase"),
        (SYNTHETIC | {"synthetic_acceptance_length": 3.5}, "at most 3"),
        ({"acceptance": "synthetic", "synthetic_acceptance_length": 2}, "set num_speculative_tokens"),
    ],
    ids=str,
)
def test_a_speculative_config_that_cannot_be_honoured_is_refused_by_name(config, message):
    with pytest.raises(ConfigError, match=message):
        Engine(tiny(), speculative_config=config)


@pytest.mark.parametrize(
    "config",
    [
        {"model": "[ngram]", "num_speculative_tokens": 2, "prompt_lookup_max": 1},
        {"method": "ngram", "model": None, "num_speculative_tokens": 2, "prompt_lookup_max": 1, "quantization": None},
        {
            "num_speculative_tokens": 2,
            "suffix_decoding_max_tree_depth": 2,
            "draft_sample_method": None,
            "parallel_drafting": False,
        },
        {"method": [{"method": "suffix", "enable_adaptive_verification": False}], "num_speculative_tokens": 2},
        json.dumps({"method": "suffix", "num_speculative_tokens": 2, "rejection_sample_method": "standard"}),
    ],
)
def test_what_people_paste_from_vllm_works(config):
    assert depth(LLM(tiny(), speculative_config=config)) == 2


def test_plugins_that_clash_or_are_malformed_are_refused():
    class Future(forerun.TokenProposer):
        api_version = forerun.PLUGIN_API_VERSION + 1

    class Crashes(forerun.TokenProposer):
        def __init__(self, setup):
            raise OSError("no table")

    class Vague(forerun.TokenProposer):
        def __init__(self, setup):
            self.needs = forerun.Needs(lookahead=1.5)

    class Misspelt:
        @forerun.hookimpl
        def register_proposer(self, register):
            pass

    for plugins, message in (
        ([plugin(ngram=Oracle)], "registered by both forerun and Hooks"),
        ([plugin(mine=Future)], "needs plugin API 2"),
        ([plugin(mine=Crashes)], "proposer 'mine' failed to start: OSError: no table"),
        ([plugin(mine=Vague)], r"failed to start: Needs.lookahead: .*\(got 1.5\)"),
        ([plugin(mine=type("Odd", (forerun.Proposer,), {"Options": dict}))], "pydantic model as Options"),
        ([Misspelt()], "unknown hook 'register_proposer'"),
        ([Oracle], "no function marked"),
    ):
        with pytest.raises(ConfigError, match=message):
            Engine(tiny(), plugins=plugins, speculative_config={"method": "mine"})
