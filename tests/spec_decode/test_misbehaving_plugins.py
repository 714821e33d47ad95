"""Installed packages that fail to import, clash, or need a later forerun."""

import sys

import pytest

from forerun import LLM, ConfigError
from support import greedy, run, tiny

REGISTERS = """
import forerun
class Mine(forerun.TokenProposer):
    api_version = {version}
@forerun.hookimpl
def register_proposers(register):
    register({name!r}, Mine, default={version} > 1)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def add(package, source):
        (info := tmp_path / f"{package}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[forerun]\nmine = {package}\n")
        (tmp_path / f"{package}.py").write_text(source)
        monkeypatch.delitem(sys.modules, package, raising=False)
        monkeypatch.syspath_prepend(tmp_path)

    return add


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "no_such_module"),
        ("def broken(", "SyntaxError"),
        ("import sys; sys.exit('needs a GPU')", "needs a GPU"),
        ("import forerun; raise forerun.ConfigError('no licence')", "no licence"),
        ("import forerun; forerun.LaterClass", "upgrade forerun"),
        ("from forerun import LaterClass", "upgrade forerun"),
        (REGISTERS.format(name="mine", version=1) + "    raise OSError('midway')", "midway"),
        (REGISTERS.format(name="mine", version=2).replace("proposers", "novelties"), "upgrade forerun"),
    ],
    ids=lambda value: value[-20:],
)
def test_one_that_fails_to_load_only_warns_unless_it_is_chosen(install, caplog, source, cause):
    install("wreck", source)
    assert run(tiny(), greedy(2)).finished and "plugin 'mine' from wreck failed to load" in caplog.text
    with pytest.raises(ConfigError, match=f"from wreck failed to load.*{cause}"):
        LLM(tiny(), speculative_config={"method": "mine"})


def test_an_error_that_only_mentions_forerun_does_not_advise_an_upgrade(install, caplog):
    install("wreck", "import os; os.forerun")
    LLM(tiny())
    assert "has no attribute 'forerun'" in caplog.text and "upgrade" not in caplog.text


def test_two_with_one_name_are_an_error_that_names_both_packages(install):
    install("first", REGISTERS.format(name="my_way", version=1))
    install("second", REGISTERS.format(name="My-Way", version=1))
    with pytest.raises(ConfigError, match=r"registered by both (first and second|second and first)"):
        LLM(tiny())


def test_one_for_a_newer_api_is_refused_when_chosen_and_disturbs_nothing_else(install, cli):
    install("future", REGISTERS.format(name="mine", version=2))
    assert run(tiny(), greedy(2), speculative_config={}).finished
    message = "proposer 'mine' from future needs plugin API 2, and this forerun has 1; upgrade forerun"
    with pytest.raises(ConfigError, match=message):
        LLM(tiny(), speculative_config={"method": "mine"})
    assert message in cli("check", "mine")[2]
