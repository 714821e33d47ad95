"""`forerun bench` and `forerun tune`. Nothing here asserts a speed."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from forerun import LLM, ConfigError
from forerun.core.config.files import read_config
from forerun.core.warm_up.prompts import PROMPTS as WARM_UP_PROMPTS
from forerun.frontends.bench.backends import Clock, ForerunBackend, Load, Reply, Task
from forerun.frontends.bench.builtin import PROMPTS
from forerun.frontends.bench.figures import summarise
from forerun.frontends.bench.prompts import load_questions
from forerun.frontends.bench.trials import Run, Trial
from forerun.frontends.prompt_files import Question
from support import PLAIN, greedy

TEXTS = ["héllo", "ab ab ab", "[1] why?", "x" * 9, "yes", "no"]
PENALTY = 3.0


def user(text):
    return [{"role": "user", "content": text}]


def lines(entries):
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n\n".join(f" {text} " for text in TEXTS)),
        ("a.jsonl", lines(TEXTS)),
        ("a.JSONL", lines({"prompt": text} for text in TEXTS)),
        ("a.txt", lines({"messages": [*user(text), {"role": "assistant", "content": "a"}]} for text in TEXTS)),
        ("a.json", lines(map(user, TEXTS))),
        ("a.jsonl", lines({"question_id": 8, "category": "qa", "turns": [text, "more"]} for text in TEXTS)),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2)),
    ],
)
def test_every_form_of_prompt_file_gives_the_same_prompts(tmp_path, name, content, encoding):
    (tmp_path / name).write_text(content, encoding, newline="\r\n")
    assert [list(one.messages) for one in load_questions(tmp_path / name, [], [], None, 1)] == [*map(user, TEXTS)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: this is not valid JSON"),
        (b'{"prompt": "a", "prompt": "b"}', "appears twice"),
        (b'{"title": "a"}', "line 1: found no prompt"),
        (b'{"messages": [{"content": "a"}]}', "a role and a content"),
        (b'"a"\n"caf\xe9"', "line 2: this is not utf-8"),
        (b'{"messages": [{"role": "user", "content": null}]}', "a role and a content"),
        (b"\n", "has no prompts"),
    ],
)
def test_a_bad_prompt_file_is_refused_with_the_place(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load_questions(tmp_path / "a.jsonl", [], [], None, 1)


def test_broken_json_is_not_taken_for_lines_of_text_and_a_system_prompt_is_kept(tmp_path):
    (path := tmp_path / "a.txt").write_text('[\n{"prompt": "a"},\n]')
    with pytest.raises(ConfigError, match="not valid JSON"):
        load_questions(path, [], [], None, 1)
    path.write_text('{"system": "s", "prompt": "a"}')
    assert load_questions(path, [], [], None, 1)[0].messages == ({"role": "system", "content": "s"}, *user("a"))


def test_prompts_are_chosen_by_id_and_category_and_none_comes_twice_or_from_the_warm_up(tmp_path):
    rows = [{"question_id": 80 + n, "category": "ab"[n % 2], "turns": [text]} for n, text in enumerate(TEXTS * 2)]
    (path := tmp_path / "a.jsonl").write_text(lines(rows), "utf-8")
    assert [one.id for one in load_questions(path, ["83", "80", "86"], [], None, 1)] == ["83", "80"]
    assert [one.id for one in load_questions(path, [], ["b"], 2, 1)] == ["81", "83"]
    assert len(load_questions(None, [], [], None, 32)) == 32 and not {text for _, text in PROMPTS} & {*WARM_UP_PROMPTS}


def test_figures_are_those_worked_out_by_hand():
    def run(name, seconds, *replies):
        backend = ForerunBackend.__new__(ForerunBackend)
        backend.name, backend.describe = name, dict
        return Run(backend, Clock(seconds), [Reply(*times, tokens=len(ids), ids=ids) for *times, ids in replies])

    plain = run("plain", 10, (0, 1, 5, [1] * 5), (5, 8, 10, [2] * 3))
    fast = run("fast", 8, (0, 1, 2, [1] * 5), (2, 4, 8, [3] * 3))
    tasks = [Task(Question(kind, kind, ()), [], None, 0) for kind in "ab"]
    row = summarise([Trial(Load(1, 0, 9), tasks, [plain, fast])])[0]["engines"][1]
    expected = {"decode_tokens_per_second": 1.2, "speedup": 1.2, "overall_speedup": 1.25, "first_token_seconds": 1.5}
    assert {key: row[key] for key in expected} == expected and row["same_text"] == 1
    assert row["speedup_spread"] == [0.5, 2.25, 4] and row["speedup_by_category"] == {"a": 4, "b": 0.5}


@pytest.fixture
def flags(text_model, tmp_path):
    (tmp_path / "p.txt").write_text("\n".join(TEXTS), "utf-8")
    return ["--model", text_model, "--prompts", tmp_path / "p.txt", "--max-tokens", 16, "--no-warm-up"]


def test_counts_equal_a_fresh_engines_at_every_load_and_come_as_a_table_json_and_a_plot(
    cli, flags, text_model, tmp_path
):
    config = {"method": "suffix", "num_speculative_tokens": 3}
    lossy = {
        "method": "filler",
        "num_speculative_tokens": 2,
        "acceptance": "synthetic",
        "synthetic_acceptance_length": 3,
    }
    methods = ["-m", json.dumps(config), "-m", "suffix,recycle", "-m", json.dumps(lossy), "--transformers"]
    files = ["--output", tmp_path / "r.json", "--plot", tmp_path / "r.png"]
    code, out, _ = cli("bench", *flags, *methods, "--concurrency", "4,1", "--temperature", "0.8,0", *files)
    assert code == 0 and "suffix+recycle" in out and "transformers (one at a time)" in out
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
    loads = json.loads((tmp_path / "r.json").read_text())["loads"]
    assert [(load["concurrency"], load["temperature"]) for load in loads] == [(4, 0.8), (4, 0), (1, 0.8), (1, 0)]
    for load in loads:
        assert [row["same_text"] for row in load["engines"]] == [6, 6, 6, 0, None if load["temperature"] else 6]
        assert load["engines"][0]["tokens_per_pass"] == 1 and load["engines"][1]["phase_seconds"]["draft"] > 0
    llm = LLM(text_model, speculative_config=config)
    llm.chat(user("Name two colours."), greedy(8))
    counts = [llm.chat(user(text), greedy(16))[0].speculation for text in TEXTS]
    row, passes = loads[-1]["engines"][1], sum(one.target_passes for one in counts)
    assert row["tokens_per_pass"] == sum(one.emitted for one in counts) / passes > 1
    assert 1 + sum(row["acceptance_by_position"]) == pytest.approx(row["tokens_per_pass"], abs=0.1)


def test_a_config_that_names_no_method_adjusts_each_and_no_input_is_overwritten(cli, flags, tmp_path):
    out = cli("bench", *flags, "-m", "ngram", "-m", "suffix+recycle", "-sc", '{"num_speculative_tokens": 3}', "--json")[
        1
    ]
    assert [row["engine"] for row in json.loads(out)["loads"][0]["engines"]] == [
        "plain",
        "ngram k=3",
        "suffix+recycle k=3",
    ]
    (path := tmp_path / "p.json").write_text('["a"]')
    assert "also read" in cli("bench", *flags, "--prompts", path, "--output", path)[2] and path.read_text() == '["a"]'


@pytest.fixture
def server(text_model):
    """Another engine's server, on loopback. Gives its address and the prompts that it has seen."""
    llm, seen = LLM(text_model, speculative_config=PLAIN), []

    class Handler(BaseHTTPRequestHandler):
        def reply(self, body):
            allowed = self.headers["Authorization"] == "Bearer key"
            self.send_response(200 if allowed else 401)
            self.end_headers()
            self.wfile.write(body.encode() if allowed else b"wrong key")

        def do_GET(self):
            self.reply(json.dumps({"data": [{"id": "served"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(body["messages"][0]["content"])
            # As vLLM does, it takes from the model's generation config what the request does not name.
            penalty = body.get("repetition_penalty", PENALTY)
            output = llm.chat(body["messages"], greedy(body["max_tokens"], repetition_penalty=penalty))[0].outputs[0]
            events = [{"choices": [{"delta": {"content": piece}}]} for piece in output.text]
            events.append({"choices": [], "usage": {"completion_tokens": len(output.token_ids)}})
            self.reply("".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", seen
        httpd.shutdown()


def test_a_server_is_timed_and_sees_no_prompt_twice_and_no_engine_uses_the_models_defaults(
    cli, flags, server, text_model, tmp_path
):
    url, seen = server
    defaults = {"repetition_penalty": PENALTY, "no_repeat_ngram_size": 1, "eos_token_id": 256}
    (shutil.copytree(text_model, tmp_path / "m") / "generation_config.json").write_text(json.dumps(defaults))
    peers = ["--transformers", "--url", url + "/v1/chat/completions", "--api-key", "key"]
    code, out, _ = cli("bench", *flags, "--model", tmp_path / "m", *peers, "--concurrency", "1,3", "--json")
    assert code == 0 and len(seen) == len(set(seen)) == 1 + len(TEXTS)
    for load in json.loads(out)["loads"]:
        plain, *others = load["engines"]
        assert [(one["same_text"], one["tokens"]) for one in others] == [(len(load["prompts"]), plain["tokens"])] * 3
    assert "401 Unauthorized: wrong key" in cli("bench", *flags, "--url", url)[2]
    assert "needs 7 prompts" in cli("bench", *flags, "--url", url, "--concurrency", "3,4")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "sufix"], "did you mean 'suffix'"),
        (["--concurrency", "8"], "needs 8 prompts"),
        (["--concurrency", "0"], "numbers from 1 up"),
        (["--concurrency", "4", "--max-num-seqs", "2"], "exceeds max_num_seqs"),
        (["--temperature", "nan"], "numbers from 0 up"),
        (["--max-tokens", "120"], "prompt 1: its"),
        (["--ids", "9"], "no prompt has the id '9'"),
        (["--plot", "a.gif"], "end its name with"),
        (["--output", "missing/a.json"], "cannot write"),
        (["--llama-cpp", "missing.gguf"], "does not point to a file"),
        (["--url", "localhost:1"], "such as http://"),
        (["--api-key", "a"], "no effect"),
        (["--seconds", "nan"], "a number above 0"),
        (["--read-once", "--transformers"], "other engines"),
        (["--url", "http://[bad"], "check --url"),
    ],
)
def test_bad_input_gets_one_line(cli, flags, arguments, message):
    code, out, err = cli("bench", *flags, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize("suffix", [".toml", ".yaml", ".json"])
def test_tune_writes_a_config_that_loads_and_replaces_no_file_unasked(cli, flags, text_model, tmp_path, suffix):
    lossy = {
        "method": "filler",
        "num_speculative_tokens": 9,
        "acceptance": "synthetic",
        "synthetic_acceptance_length": 10,
    }
    path = tmp_path / f"best{suffix}"
    arguments = ["tune", *flags, "--limit", 2, "--out", path, "--max-model-len", 99]
    code, out, _ = cli(*arguments, "--drafter", text_model, "-m", json.dumps(lossy))
    assert code == 0 and all(
        name in out for name in ("plain", "ngram", "recycle+suffix", "(lossy)", "+recycle+suffix", "Fastest: ")
    )
    assert (
        read_config(path).table["speculative_config"] != lossy and (llm := LLM(config=path)).engine.max_model_len == 99
    )
    assert llm.generate("a", greedy())[0].outputs == LLM(text_model).generate("a", greedy())[0].outputs
    before = path.read_bytes()
    assert "--force" in cli(*arguments)[2] and path.read_bytes() == before
