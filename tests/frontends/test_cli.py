import io
import json
import re
import subprocess
import sys

import pytest

from forerun import LLM, SamplingParams
from support import baseline, build, byte_tokenizer, greedy, run, save


def test_generate_prints_the_chat_reply_and_then_the_speed_on_standard_error(cli, text_model):
    code, out, err = cli("generate", "--model", text_model, "--temperature", 0, "--max-tokens", 30, "hi")
    [expected] = LLM(text_model).chat([{"role": "user", "content": "hi"}], greedy(30))
    assert (code, out) == (0, expected.outputs[0].text + "\n")
    assert re.search(r"[\d.]+ tokens per second, [\d.]+ tokens per pass", err)


def test_json_holds_what_the_python_api_gives_for_the_same_flags(cli, text_model, monkeypatch):
    flags = "--seed 3 --top-k 9 --n 2 --logprobs 0 --max-tokens 12 --stop zz --stop yy --ignore-eos --spec-tokens 2"
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi"))
    more = ["--logit-bias", '{"70": 2}', "-sc", json.dumps({"model": text_model}), "--raw", "--json", "-"]
    code, out, _ = cli("generate", "--model", text_model, *flags.split(), *more)
    params = SamplingParams(seed=3, top_k=9, n=2, logprobs=0, max_tokens=12, ignore_eos=True, logit_bias={70: 2})
    data, expected = json.loads(out), run(text_model, params, "hi")
    assert code == 0 and data["prompt"] == "hi" and data["timing"]["tokens_per_second"] > 0
    assert len(data["speculation"]["drafted_per_position"]) == 2 and data["speculation"]["tokens_per_pass"] >= 1
    for printed, output in zip(data["outputs"], expected.outputs, strict=True):
        assert (printed["text"], printed["token_ids"]) == (output.text, output.token_ids)
        assert printed["cumulative_logprob"] == output.cumulative_logprob and len(printed["logprobs"]) == 12


def test_json_writes_an_excluded_tokens_logprob_as_a_finite_number(cli, text_model):
    flags = "--top-k 1 --logprobs 2 --logprobs-mode processed_logprobs --max-tokens 1 --no-warm-up --json hi"
    [row] = json.loads(cli("generate", "--model", text_model, *flags.split())[1])["outputs"][0]["logprobs"]
    assert [entry["logprob"] for entry in row.values()] == [0, -9999]


def test_a_flag_beats_the_config_file_and_generation_runs_to_the_contexts_end(cli, text_model, tmp_path):
    (tmp_path / "c.yaml").write_text(f"model: {text_model}\nmax_model_len: 100\n")
    _, out, _ = cli(
        "generate", "--config", tmp_path / "c.yaml", "--max-model-len", 20, "--ignore-eos", "--raw", "--json", "hi"
    )
    assert len(json.loads(out)["outputs"][0]["token_ids"]) == 18


def test_a_model_without_a_chat_template_continues_the_prompt_and_says_so(cli, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    _, out, err = cli("generate", "--model", save(tmp_path, build(vocab_size=257), tokenizer), "--json", "hi")
    assert json.loads(out)["prompt"] == "hi" and "no chat template" in err


def test_ids_and_random_weights_need_nothing_but_a_config(cli, tmp_path):
    build().config.save_pretrained(tmp_path)
    flags = ["generate", "--model", tmp_path, "--load-format", "dummy", "--seed", 0, "--max-tokens", 5]
    expected = run(tmp_path, SamplingParams(seed=0, max_tokens=5), {"prompt_token_ids": [5, 9]}, load_format="dummy")
    assert cli(*flags, "--ids", "[5, 9]")[1].split() == [str(token) for token in expected.outputs[0].token_ids]
    assert "give ids with --ids" in cli(*flags, "hi")[2] and "whole numbers" in cli(*flags, "--ids", "hi")[2]


@pytest.mark.parametrize("more", [[], ["--ids"], ["--stop", "zz", "--n", 2]], ids=str)
def test_show_drafts_marks_the_drafted_tokens_and_changes_no_text(cli, text_model, monkeypatch, more):
    flags = ["generate", "--model", text_model, "--temperature", 0, "--max-tokens", 6, "--logit-bias", '{"70": 100}']
    flags += ["--spec-method", "suffix,filler", "--spec-tokens", 9, "--raw", *more, "1"]
    monkeypatch.delenv("NO_COLOR", raising=False)
    plain, (_, coloured, legend) = cli(*flags)[1], cli(*flags, "--show-drafts")
    assert coloured != plain == re.sub(r"\x1b\[\d+m", "", coloured) and "from suffix" in legend
    monkeypatch.setenv("NO_COLOR", "1")
    expected = "70 70 [suffix|70] 70 [suffix|70] 70" if "--ids" in more else "gg[suffix|g]g[suffix|g]g"
    assert cli(*flags, "--show-drafts")[1].splitlines()[0] == expected


def test_generate_takes_the_models_defaults_for_flags_that_are_not_given(cli, tmp_path):
    model = build()
    save(tmp_path, model)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "max_new_tokens": 9}')

    def tokens(*flags):
        command = ["generate", "--model", tmp_path, "--seed", 0, "--ignore-eos", "--no-warm-up", "--ids", "5 9"]
        return [int(word) for word in cli(*command, *flags)[1].split()]

    expected = baseline(model, [5, 9], 9)[0]
    assert tokens() == expected != tokens("--top-k", 50) and tokens("--max-model-len", 6) == expected[:4]
    assert tokens("--generation-config", "vllm", "--max-tokens", 9) != expected


def test_synthetic_text_is_flagged(cli, text_model):
    config = {"acceptance": "synthetic", "synthetic_acceptance_length": 2, "num_speculative_tokens": 2}
    assert "not the model's own" in cli("generate", "--model", text_model, "-sc", json.dumps(config), "hi")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--spec-method", "ngarm", "hi"], "did you mean 'ngram'"),
        (["--speculative-config", "{method}", "hi"], "--speculative-config is not valid JSON"),
        (["--speculative-config", "[]", "hi"], "must be a JSON object"),
        (["-sc", '{"method": "none"}', "--spec-method", "ngram", "hi"], "set both"),
        (["--top-p", "2", "hi"], "'top_p'"),
        (["--logprobs", "0", "hi"], "add --json"),
        (["--show-drafts", "--json", "hi"], "'drafted_by'"),
        (["--dtype", "int8", "hi"], "'dtype'"),
        (["x" * 200], "too long for the context"),
        ([""], "prompt is empty"),
    ],
)
def test_bad_input_gets_one_line_and_no_traceback(cli, text_model, arguments, message):
    code, out, err = cli("generate", "--model", text_model, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1) and err.startswith("error: ") and message in err


def test_plugins_lists_each_plugin_with_its_options(cli):
    _, out, _ = cli("plugins")
    for expected in (
        "proposer ngram",
        "prompt_lookup_max",
        "model (required)",
        "acceptor greedy",
        "block_verification",
    ):
        assert expected in out
    listed = {one["name"]: one for one in json.loads(cli("plugins", "--json")[1])}
    assert listed["suffix"]["default"] and "synthetic_acceptance_rates" in listed["synthetic"]["options"]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "forerun", "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "temperature" in done.stdout and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
