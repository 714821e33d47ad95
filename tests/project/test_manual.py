"""The manual's code runs, on a tiny model in place of the one that it names, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.models.native import families
from serving import serving
from support import PROMPT, ROOT, assert_matches, build, byte_tokenizer, greedy, run, save

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny = build(vocab_size=257, eos_token_id=256, max_position_embeddings=1024)
    return save(tmp_path_factory.mktemp("manual"), tiny, byte_tokenizer())


def blocks(page, model):
    """Each one's language and code, with the file that the text before it says to save it as."""
    text = re.sub(r"HuggingFaceTB/[\w.-]+", model, (ROOT / page).read_text())
    for prose, language, code in re.findall(r"(.*?)```(\w+)\n(.*?)```", text, re.DOTALL):
        yield language, code, next(iter(re.findall(r"[Ss]ave\s+this\s+as\s+`(.+?)`", prose)), None)


def test_the_readmes_code_runs(cli, model, tmp_path, capsys):
    ran = []
    for language, code, _ in blocks("README.md", model):
        if language == "python":
            exec(code, {})
            ran.append(bool(capsys.readouterr().out) and "python")
        for _, program, *words in (shlex.split(line, comments=True) for line in code.splitlines() if language == "sh"):
            if words[0] == "serve":
                with serving(tmp_path, model, *words[1:]) as server:
                    assert server.fetch("/v1/models")[0] == 200
            elif program == "pytest":
                assert f"./run pytest {' '.join(words)}\n" in (ROOT / ".ci/run").read_text()
            else:
                assert cli(*words)[0] == 0
            ran.append(program if program == "pytest" else words[0])
    assert ran == ["generate", "serve", "pytest", "python"]


def test_the_tutorial_makes_a_plugin_that_installs_passes_and_drafts(cli, model, tmp_path, monkeypatch):
    (folder := tmp_path / "habit").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # The package's metadata goes to a folder of the test's own, and its module is found where it lies, as if editable.
    site, said = tmp_path / "site", []
    for path in (site, folder):
        monkeypatch.syspath_prepend(path)
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{site}"}
    for language, code, name in blocks("docs/plugins/writing-a-plugin.md", model):
        if language != "sh":
            (folder / name).write_text(code)
            sys.modules.pop("habit", None)
        for program, *words in (shlex.split(line) for line in code.splitlines() if language == "sh"):
            if program == "forerun":
                code, out, err = cli(*words)
                assert code == 0, out + err
                said.append(out)
            else:
                own = ["--no-deps", "--no-build-isolation", "--target", site] * (program == "pip")
                done = subprocess.run(
                    [sys.executable, "-m", program, *words, *own], env=environment, capture_output=True
                )
                assert done.returncode == 0, done.stdout + done.stderr
    sys.modules.pop("habit")
    assert "proposer habit (from forerun-habit)" in said[0] and "habit+suffix" in said[3]
    assert all("passed  preemption" in said[index] for index in (1, 4))
    assert "commonest sequels" in cli("plugins")[1]


def test_the_family_that_the_manual_adds_runs_natively_and_gives_transformers_logprobs(monkeypatch):
    [(_, code, _)] = blocks("docs/models.md", "")
    exec(code, names := {})
    monkeypatch.setitem(families.FAMILIES, "seed_oss", names["describe"])
    model = build("seed_oss")
    assert families.describe(Checkpoint(model, None))
    assert_matches(run(model, greedy(6, logprobs=2)), model, PROMPT, 6)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert page.parent == ROOT or f"({page.relative_to(ROOT).as_posix()})" in (ROOT / "README.md").read_text()
    for file, anchor in re.findall(
        r"\]\((?!https:)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (file, anchor)
