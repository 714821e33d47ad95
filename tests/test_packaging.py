"""The layout's rules, and the package as pip installs it outside the checkout."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import forerun
from forerun.core.registry import Registry
from support import greedy, read_trace, run

ROOT = Path(__file__).parents[1]
FOLDERS = sorted(link.name for link in (ROOT / "src/forerun").iterdir() if link.is_symlink())


def sources(folder):
    return sorted((ROOT / folder).rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield node.module


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(["forerun", *path.parent.relative_to(ROOT).parts]) for one in FOLDERS for path in sources(one)}
    assert set(listed) == {"forerun", *found}


def test_our_kernels_folder_does_not_shadow_the_package_that_transformers_uses():
    assert not (ROOT / "kernels/__init__.py").exists()


def test_imports_point_one_way_and_plugins_use_only_public_names():
    for folder, allowed in (
        ("kernels", "kernels"),
        ("core", "core|kernels"),
        ("training", "training|core"),
        ("frontends", "frontends|training|core"),
    ):
        for path in sources(folder):
            ours = [name for name in imports(path) if name.startswith("forerun.")]
            assert all(re.match(rf"forerun\.({allowed})\b", name) for name in ours), path
    for path in sources("plugins"):
        own = f"forerun.plugins.{path.parent.name}"
        assert all(name.startswith(own) for name in imports(path) if name.startswith("forerun.")), path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and (owner := getattr(node.value, "id", None)) != "self":
                assert node.attr in forerun.__all__ if owner == "forerun" else not re.match("_[a-z]", node.attr), path


def test_the_core_names_no_plugin():
    names = "|".join(name for registered in Registry().registered.values() for name in registered)
    for path in sources("core") + sources("kernels"):
        found = set(re.findall(rf"[\"']({names})[\"']", path.read_text()))
        assert found <= ({"greedy"} if path.name == "options.py" else set()), path  # there, a draft_sample_method


def test_every_public_name_exists():
    assert all(getattr(forerun, name) for name in forerun.__all__) and not hasattr(forerun, "Scheduler")


def shell(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with forerun installed from a wheel, itself built from an sdist, and the example package."""
    work = tmp_path_factory.mktemp("install")
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, work / "source", symlinks=True, ignore=ignore)
    shell(sys.executable, "-m", "build", "--no-isolation", "--outdir", work / "dist", work / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", work / "site"]
    shell(*pip, *(work / "dist").glob("*.whl"), work / "source/examples/echo")
    return work / "site"


def installed(site, *arguments):
    return shell(site / "bin/forerun", *arguments, cwd=site.parent, env=os.environ | {"PYTHONPATH": str(site)})


def test_the_wheel_holds_every_source_file(site):
    for path in (path for folder in FOLDERS for path in sources(folder)):
        assert (site / "forerun" / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    assert (site / "forerun/py.typed").exists()


def test_another_packages_proposer_and_acceptor_are_found_and_chosen_from_a_toml_file(site, text_model, tmp_path):
    flags = ["--config", ROOT / "examples/echo/echo.toml", "--model", text_model, "--trace", tmp_path / "trace"]
    sampling = ["--temperature", 0, "--max-tokens", 30, "--logit-bias", '{"70": 100}', "--raw", "--json"]
    result = json.loads(installed(site, "generate", *flags, *sampling, "ab").stdout)
    assert (
        result["outputs"][0]["token_ids"]
        == run(text_model, greedy(30, logit_bias={70: 100}), "ab").outputs[0].token_ids
    )
    first, second, *_ = read_trace(tmp_path / "trace")
    assert first["draft"] == [65, 70, 65, 70, 65] and (second["draft"], second["accepted"]) == ([70] * 5, 3)
    assert re.search(r"proposer echo \(from forerun-echo\)\n.*\n +period = 1", installed(site, "plugins").stdout)


def test_a_plugin_that_fails_to_import_only_warns_unless_it_is_wanted(tmp_path, monkeypatch, caplog, text_model):
    (info := tmp_path / "wreck-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: wreck\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[forerun]\nwreck = no_such_module\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert run(text_model, greedy(2)).finished and "plugin 'wreck' from wreck failed to load" in caplog.text
    with pytest.raises(forerun.ConfigError, match="no_such_module"):
        forerun.LLM(text_model, speculative_config={"method": "wreck"})
