"""`forerun distill`. Nothing here asserts a speed."""

import pytest

import forerun
from forerun import LLM
from forerun.core.config.files import read_config
from support import PLAIN, greedy
from training_support import target


def stored_prompts(folder):
    sequences = (one for batch in forerun.read_features(folder) for one in batch.manifest.token_map.sequences)
    return {tuple(one.token_ids[: one.loss_mask.index(1) + 1]) for one in sequences}


def test_it_goes_from_a_model_to_a_head_and_a_config_and_a_second_run_carries_on(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [f"prompt {number}." for number in range(16)]
    (tmp_path / "prompts.txt").write_text("\n".join(texts))
    command = ["distill", "--model", target(), "--out", "out", "--minutes", 0.04, "--max-tokens", 12]
    code, out, err = cli(*command, "--prompts", "prompts.txt", "--max-model-len", 99)
    assert code == 0 and "times as fast as by default" in out, err
    table = read_config(file := tmp_path / "out/forerun.toml").table
    with_head = [{"method": "eagle3", "model": str(tmp_path / "out/eagle3"), "tree_top_k": 3, "tree_depth": 3}]
    assert table["speculative_config"].get("method", [])[:1] == ([] if "keeps the default" in out else with_head)
    llm, plain = LLM(config=file), LLM(target(), speculative_config=PLAIN)
    assert llm.engine.max_model_len == 99
    assert llm.generate("a", greedy())[0].outputs == plain.generate("a", greedy())[0].outputs

    first = stored_prompts(tmp_path / "out/features")
    given = [any(text in plain.get_tokenizer().decode(one) for one in first) for text in texts]
    assert any(given) and not given[0] and not given[8]  # those two were kept for timing
    history = (tmp_path / "out/eagle3.training/history.jsonl").read_text()
    file.write_text("# mine\nport = 9\n" + file.read_text())
    assert cli(*command)[0] == 0 and stored_prompts(tmp_path / "out/features") > first
    assert len((tmp_path / "out/eagle3.training/history.jsonl").read_text()) > len(history)
    assert file.read_text().startswith("# mine\nport = 9\n") and read_config(file).table["max_model_len"] == 99


def test_a_store_with_no_room_names_its_flag(cli, tmp_path):
    code, _, err = cli("distill", "--model", target(), "--out", tmp_path, "--max-size", "1kB", "--max-tokens", 12)
    assert code == 2 and "too few to train on; raise --max-size" in err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--minutes", "0"], "--minutes"),
        (["--minutes", "nan"], "--minutes"),
        (["--method", "eagle"], "eagle3"),
        (["--max-size", "lots"], "max_size"),
        (["--concurrency", "500"], "max_num_seqs"),
        (["--prompts", "absent.txt"], "absent.txt"),
        (["-sc", '{"method": "ngram"}'], "--speculative-config"),
    ],
)
def test_a_mistake_is_refused_before_any_work(cli, tmp_path, flags, named):
    code, _, err = cli("distill", "--model", target(), "--out", tmp_path / "out", *flags)
    assert code == 2 and named in err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["eagle3/notes.txt", "forerun.toml"])
def test_files_that_it_did_not_write_are_refused_before_any_work(cli, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("mine")
    code, _, err = cli("distill", "--model", target(), "--out", tmp_path)
    assert code == 2 and "new folder" in err and path.read_text() == "mine" and not (tmp_path / "features").exists()
