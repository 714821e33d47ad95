"""Prompt files in the layouts of well-known datasets and batch APIs, and as spreadsheets export them."""

import csv
import json

import pytest

from forerun import ConfigError, read_features
from forerun.frontends.prompt_files import read_questions
from support import byte_tokenizer


def said(role, content):
    return {"role": role, "content": content}


S, Q, A, MORE = said("system", "Be brief."), said("user", "Why?"), said("assistant", "So."), said("user", "And?")
WITH_TEXT = said("user", "Why?\n\nA text.")
WITH_CHOICES = said("user", "Why?\n\nA. x\nB. 2")


def shared(*turns):
    return {"id": "x", "conversations": [{"from": name, "value": text, "weight": None} for name, text in turns]}


def batch(url, **body):
    return {"custom_id": "r", "method": "POST", "url": url, "body": {"model": "m", "max_tokens": 9, "user": "u"} | body}


LAYOUTS = {
    "Alpaca": ({"instruction": "Why?", "input": "A text.", "output": "So."}, [WITH_TEXT]),
    "Alpaca, no input": ({"instruction": "Why?", "input": "", "output": "So.", "history": []}, [Q]),
    "Alpaca, from pandas": ({"instruction": "Why?", "input": float("nan")}, [Q]),
    "Alpaca, a number": ({"instruction": "Why?", "input": 0}, [said("user", "Why?\n\n0")]),
    "Alpaca, rendered too": ({"instruction": "Why?", "input": "A text.", "text": "### Task:\nWhy? So."}, [WITH_TEXT]),
    "LLaMA-Factory": ({"instruction": "And?", "system": "Be brief.", "history": [["Why?", "So."]]}, [S, Q, A, MORE]),
    "Self-Instruct": ({"instruction": "Why?", "instances": [{"input": "A text.", "output": "So."}]}, [WITH_TEXT]),
    "input alone": ({"input": "Why?", "output": "So."}, [Q]),
    "prompt and input": ({"prompt": "Why?", "input": "A text."}, [WITH_TEXT]),
    "Dolly": ({"instruction": "Why?", "context": "A text.", "response": "So.", "category": "qa"}, [WITH_TEXT]),
    "OpenOrca": ({"id": "t0.1", "system_prompt": "Be brief.", "question": "Why?", "response": "So."}, [S, Q]),
    "GSM8K": ({"question": "Why?", "answer": "So."}, [Q]),
    "MATH": ({"problem": "Why?", "solution": "So.", "level": 2}, [Q]),
    "MMLU": ({"question": "Why?", "choices": ["x", 2], "answer": 1}, [WITH_CHOICES]),
    "MMLU in columns": ({"question": "Why?", "A": "x", "B": "2", "answer": "A"}, [WITH_CHOICES]),
    "ARC": ({"question": "Why?", "choices": {"text": ["x", "2"], "label": ["A", "B"]}}, [WITH_CHOICES]),
    "HumanEval": ({"task_id": "H/0", "prompt": "def f():\n", "test": "f()"}, [said("user", "def f():\n")]),
    "MT-Bench": ({"question_id": 81, "turns": ["Why?", "And?"], "reference": ["So."]}, [Q]),
    "Arena-Hard": ({"turns": [{"content": "Why?"}]}, [Q]),
    "ShareGPT": (shared(("system", "Be brief."), ("human", "Why?"), ("gpt", "So.")), [S, Q]),
    "ShareGPT, two turns": (shared(("human", "Why?"), ("chatgpt", "So."), ("user", "And?"), ("gpt", "")), [Q, A, MORE]),
    "ShareGPT, a system key": (shared(("human", "Why?")) | {"system": "Be brief.", "tools": "[]"}, [S, Q]),
    "UltraChat": ({"prompt": "why", "prompt_id": "f0", "messages": [Q, A, MORE, A]}, [Q, A, MORE]),
    "UltraChat's first form": ({"id": "0", "data": ["Why?", "So.", "And?", "So."]}, [Q, A, MORE]),
    "WildChat": ({"conversation": [Q | {"language": "English"}, A], "turn": 1}, [Q]),
    "gpt-oss": ({"messages": [Q, A | {"thinking": "Hm."}, MORE]}, [Q, A | {"thinking": "Hm."}, MORE]),
    "Capybara": ({"conversation": [{"input": "Why?", "output": "So."}, {"input": "And?"}]}, [Q, A, MORE]),
    "UltraFeedback": ({"prompt": "Why?", "chosen": [Q, A], "rejected": [Q, A], "messages": [Q, A]}, [Q]),
    "preferences, as text": ({"system": "Be brief.", "question": "Why?", "chosen": "So.", "rejected": "No."}, [S, Q]),
    "preferences, as chats": ({"prompt": [S, Q], "chosen": [A], "rejected": [A]}, [S, Q]),
    "preferences, no prompt": ({"chosen": [Q, A, MORE, A], "rejected": [Q, A]}, [Q, A, MORE]),
    "HH-RLHF": ({"chosen": "\n\nHuman: Why?\n\nAssistant: So.\n\nHuman: And?\n\nAssistant: So."}, [Q, A, MORE]),
    "OpenAI's preferences": ({"input": {"messages": [Q], "tools": []}, "preferred_output": [A]}, [Q]),
    "OpenAI's evals": ({"input": [S, Q], "ideal": "So."}, [S, Q]),
    "parts": ({"messages": [said("user", [{"type": "text", "text": "Why?"}])]}, [Q]),
    "a batch of chats": (batch("/v1/chat/completions", messages=[S, Q]), [S, Q]),
    "a batch of completions": (batch("/v1/completions", prompt=["Why?"]), [Q]),
    "a batch of responses": (batch("/v1/responses", instructions="Be brief.", input="Why?"), [S, Q]),
    "Anthropic's batch": ({"params": {"system": [{"type": "text", "text": "Be brief."}], "messages": [Q]}}, [S, Q]),
    "Gemini's batch": ({"request": {"contents": [{"parts": [{"text": "Why?"}]}]}}, [Q]),
}


def read(path):
    return [list(question.messages) for question in read_questions(path)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_whole_prompt_and_no_answer(tmp_path, capsys, layout):
    row, expected = LAYOUTS[layout]
    line = json.dumps(row)
    for name, text, count in (
        ("a.jsonl", f"{line}\n{line}\n", 2),
        ("a.jsonl", line, 1),
        ("a.json", json.dumps([row, row], indent=2), 2),
        ("a.json", json.dumps({"version": 1, "data": [row, row]}), 2),
        ("a.txt", json.dumps(row, indent=2) * 2, 2),
    ):
        (tmp_path / name).write_text(text)
        assert read(tmp_path / name) == [expected] * count, text
    assert not capsys.readouterr().err


CELLS = ["Why?", 'Say "hi", twice', "Two\nlines,\twith a tab", "é; 漢", "x" * 200_000]


@pytest.mark.parametrize(
    ("name", "delimiter", "encoding"),
    [("a.txt", "\t", "utf-16"), ("a.tsv", "\t", "utf-8"), ("a.csv", ",", "utf-8-sig"), ("a.CSV", ";", "utf-8")],
)
def test_a_spreadsheets_export_gives_its_cells(tmp_path, name, delimiter, encoding):
    def export(*rows):
        with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
        return tmp_path / name

    numbered = [[f"q{number}", cell] for number, cell in enumerate(CELLS)]
    expected = [[said("user", cell)] for cell in CELLS]
    assert read(path := export(["id", "prompt"], *numbered)) == expected
    assert [question.id for question in read_questions(path)] == [name for name, _ in numbered]
    assert read(export(["Prompts"], [], ["ID", " Question ", ""], *numbered, ["", "", ""])) == expected
    assert read(export(["prompt"], *zip(CELLS))) == expected
    assert read(export(["", "instruction", "input"], [0, "Why?", "A text."], [1, "Why?", ""])) == [[WITH_TEXT], [Q]]
    assert read(export(["messages"], [json.dumps([S, Q, A])])) == [[S, Q]]
    for rows in (numbered, [["id", "wording"], *numbered], [[1, "question", "Why?"], [2, "task", "Sing."]]):
        with pytest.raises(ConfigError, match=r"line 1: .* names the columns"):
            read(export(*rows))
    if name == "a.txt":
        assert read(export(*zip(CELLS))) == expected


@pytest.mark.parametrize(
    "lines",
    [
        ['"To be", who said that?', "Given a text, question it", "[1] a\tb", '"Hello"', "prompt"],
        ["Fix this:\tdef f(): pass"],
        ["Translate:\tbonjour", "Translate:\tmerci"],
        ["1.\tWhy?", "2.\tHow?"],
        ['Who said:\t"To be"?', "Why?", "How?"],
        ["Name a cat", "Question\twhat is it", "How?"],
        ["Question, please", "Why?"],
        ["Hello, world", "Yes, why not?"],
        ["Add 1,000 and 5", "Is 2,000 even?"],
        ["int x;", "x = 1;"],
        ['"""A docstring"""', '"To be", who said that?'],
    ],
    ids=lambda lines: lines[0],
)
def test_plain_text_with_quotes_commas_or_tabs_stays_as_it_is(tmp_path, lines):
    (path := tmp_path / "a.txt").write_text("\n".join(lines))
    assert read(path) == [[said("user", line)] for line in lines]


ASKED = "Read this. Why?\nA. x\nB. y"
BESIDE = {"question": "Who?", "instruction": "Why?", "user": "ann", "problem": 12, "conversation": 7, "image": "1.png"}
BESIDE |= {"context": "Read this.", "choices": ["x", "y"], "options": {"n": 2}, "history": "new", "instances": [1]}


@pytest.mark.parametrize("key", ["prompt", "text", "turns", "messages"])
def test_a_row_with_one_of_the_first_released_keys_keeps_its_prompt_whatever_stands_beside_it(tmp_path, capsys, key):
    main = {key: {"turns": [ASKED], "messages": [said("user", ASKED)]}.get(key, ASKED), "system": "Be brief."}
    others = [{name: value} for name, value in BESIDE.items() if (key, name) != ("text", "instruction")]
    rows = [main | other for other in (*others, {"a": 1, "b": 2}, {"context": 4096}, {"tools": False})]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    assert read(path) == [[S, said("user", ASKED)]] * len(rows)
    notes = capsys.readouterr().err
    assert "'question'" in notes and "'image'" in notes


def test_what_is_left_out_is_named(tmp_path, capsys):
    rows = [{"prompt": "Why?", "sentence": "x", "options": {"seed": 1}}, shared(), shared(("gpt", "So.")), "And?"]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    assert [(one.id, *one.messages) for one in read_questions(path)] == [("1", Q), ("4", MORE)]
    notes = capsys.readouterr().err
    assert "2 conversations" in notes and "not read: 'options', 'sentence'" in notes


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", {"prompt": "Who?", "messages": [Q]}, "'messages' and 'prompt' hold different prompts"),
        ("a.jsonl", {"instruction": "Sing.", "question": "Why?"}, "'instruction' and 'question' hold different"),
        ("a.txt", "\n\nid,wording\n1,Why?\n2,How?", "looks like a table, cut by ','"),
        ("a.txt", '\n\n"act";"wording"\nChef;"Cook; now."\nPoet;Sing.', "looks like a table, cut by ';'"),
        ("a.txt", '\n\nwording\tid\n"a\nb\nc\nd\ne"\t1', "looks like a table"),
        ("a.txt", "\n\nwording\tnotes\nWhy?\t\nHow?\t\nWho?\t", "looks like a table"),
        ("a.jsonl", {"user": "ann", "message": "Why?"}, "'user' and 'message' hold different"),
        ("a.jsonl", {"prompt": ["Why?", "And?"]}, "expected text"),
        ("a.jsonl", batch("/v1/chat/completions", messages=[Q], tools=[{"type": "function"}]), "'tools' is not"),
        ("a.jsonl", batch("/v1/embeddings", input="Why?"), "asks for no text"),
        ("a.jsonl", shared(("human", "<image> Why?")) | {"image": "1.jpg"}, "'image' is not"),
        ("a.jsonl", [said("user", [{"type": "image_url", "image_url": {}}])], "only text"),
        ("a.csv", "id,prompt\n1,a\n2,Hello, world", "has 3 cells, and the header names 2"),
        ("a.csv", "prompt,category\na,b\nline one\nline two,c", "has 1 cells"),
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b', "opens with a quote"),
        ("a.csv", "id,prompt\n1,a\n2,", "found no prompt"),
        ("a.csv", "\n\nprompt,Prompt\na,b", "the same name"),
        ("a.csv", f'messages\na\n"{[Q]}"', "not valid JSON"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_not_text_is_refused_with_its_line(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text if isinstance(text, str) else f'"a"\n\n{json.dumps(text)}')
    with pytest.raises(ConfigError, match=f"{name}, line 3: .*{cause}"):
        read(tmp_path / name)


def test_collect_and_bench_show_the_model_the_same_prompts(cli, text_model, tmp_path):
    rows = [LAYOUTS["Alpaca"][0], LAYOUTS["a batch of chats"][0]]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    flags = ["--model", text_model, "--prompts", path, "--max-tokens", 2, "--no-warm-up"]
    assert cli("collect", *flags, "--layer-ids", 1, "--out", tmp_path / "store")[0] == 0
    stored = [one for batch in read_features(tmp_path / "store") for one in batch.manifest.token_map.sequences]
    texts = sorted(byte_tokenizer().decode(one.token_ids[: one.loss_mask.index(1) + 1]) for one in stored)
    assert texts == ["[system]Be brief.[user]Why?[reply]", "[user]Why?\n\nA text.[reply]"]
    assert json.loads(cli("bench", *flags, "-m", "ngram", "--json")[1])["loads"][0]["prompts"] == ["1", "r"]
