"""The layout's rules, and the package as pip installs it outside the checkout."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections import Counter

import pytest

import forerun
from forerun.core.registry.registry import Registry
from support import ROOT, read_trace

EXAMPLES = sorted(path.parent.name for path in ROOT.glob("examples/*/pyproject.toml"))
FOLDERS = sorted(
    link.name for link in (ROOT / "src/forerun").iterdir() if (ROOT / link.name).is_dir() and link.name.isalpha()
)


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


def test_no_folder_holds_more_than_16_source_files():
    folders = Counter(path.parent for one in FOLDERS for path in sources(one))
    assert {folder: count for folder, count in folders.items() if count > 16} == {}


def test_every_class_says_what_it_is():
    for path in (path for one in FOLDERS for path in sources(one)):
        classes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef))
        assert [node.name for node in classes if not ast.get_docstring(node)] == [], path


def test_plugins_and_examples_use_only_public_names():
    for path in sources("plugins") + [path for name in EXAMPLES for path in sources(f"examples/{name}")]:
        own = f"forerun.plugins.{path.parent.name}"
        assert all(name.startswith(own) for name in imports(path) if name.startswith("forerun.")), path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and (owner := getattr(node.value, "id", None)) != "self":
                assert node.attr in forerun.__all__ if owner == "forerun" else not re.match("_[a-z]", node.attr), path


def test_the_core_names_no_plugin():
    names = "|".join(name for registered in Registry().registered.values() for name in registered)
    # A value of draft_sample_method, and a field of SamplingParams.
    homonyms = {"options.py": "greedy", "params.py": "prediction", "input_processor.py": "prediction"}
    for path in sources("core") + sources("kernels"):
        found = set(re.findall(rf"[\"']({names})[\"']", path.read_text()))
        assert found <= {homonyms.get(path.name)}, path


def test_every_public_name_exists():
    assert all(getattr(forerun, name) for name in forerun.__all__) and not hasattr(forerun, "Scheduler")


def shell(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def checkout(folder):
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, folder, symlinks=True, ignore=ignore)


def test_a_checkout_without_symlinks_builds_the_whole_package_and_installs_as_editable(tmp_path):
    source = checkout(tmp_path / "source")
    for name in FOLDERS:  # as git writes a link where it cannot make one
        (link := source / "src/forerun" / name).unlink()
        link.write_text(f"../../{name}")
    script = "import setuptools.build_meta as build; build.build_wheel('../whole'); build.build_editable('../editable')"
    shell(sys.executable, "-c", script, cwd=source)
    whole, editable = (zipfile.ZipFile(*tmp_path.glob(f"{kind}/*.whl")) for kind in ("whole", "editable"))
    wanted = {f"forerun/{path.relative_to(ROOT).as_posix()}" for folder in FOLDERS for path in sources(folder)}
    wanted.add("forerun/plugins/recycle/english.jsonl")
    assert len(wanted) > 100 and wanted <= set(whole.namelist())
    editable.extractall(tmp_path / "site")
    names = ("core.errors", "kernels.interface", "plugins.ngram")
    script = "import site, importlib.util as find; site.addsitedir('site')"
    script += f"\nfor name in {names}: print(find.find_spec('forerun.' + name).origin)"
    found = shell(sys.executable, "-I", "-S", "-c", script, cwd=tmp_path).stdout.splitlines()
    assert found == [
        str(source / name) for name in ("core/errors.py", "kernels/interface.py", "plugins/ngram/__init__.py")
    ]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with forerun installed from a wheel, itself built from an sdist, and the example packages."""
    work = tmp_path_factory.mktemp("install")
    shell(sys.executable, "-m", "build", "--no-isolation", "--outdir", work / "dist", checkout(work / "source"))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", work / "site"]
    shell(*pip, *(work / "dist").glob("*.whl"), *(work / "source/examples" / name for name in EXAMPLES))
    return work / "site"


def installed(site, *arguments):
    return shell(site / "bin/forerun", *arguments, cwd=site.parent, env=os.environ | {"PYTHONPATH": str(site)})


def test_the_wheel_holds_every_source_file(site):
    for path in (path for folder in FOLDERS for path in sources(folder)):
        assert (site / "forerun" / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    assert (site / "forerun/py.typed").exists()


def test_the_wheel_can_be_imported_without_unpacking_it(site):
    [wheel] = site.parent.glob("dist/*.whl")
    script = "import forerun; print(forerun.SamplingParams.__name__, forerun.__file__)"
    printed = shell(sys.executable, "-c", script, cwd=site.parent, env=os.environ | {"PYTHONPATH": str(wheel)}).stdout
    assert printed.startswith(f"SamplingParams {wheel}")


def test_the_example_packages_are_found_and_chosen_from_a_toml_file(site, text_model, tmp_path):
    flags = ["--config", ROOT / "examples/echo/echo.toml", "--model", text_model, "--trace", tmp_path / "trace"]
    flags += ["--kernels", "reference"]  # the installed copy would compile its own
    sampling = ["--temperature", 0, "--max-tokens", 30, "--logit-bias", '{"70": 100}', "--raw", "--json"]
    result = json.loads(
        installed(site, "generate", *flags, *sampling, "-sc", '{"acceptance": "typical"}', "agb").stdout
    )
    assert result["outputs"][0]["token_ids"] == [70] * 30 and not result["speculation"]["lossless"]
    first, second, *_ = read_trace(tmp_path / "trace")
    assert first["draft"] == [65, 70, 65, 70, 65] and (second["draft"], second["accepted"]) == ([70] * 5, 5)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_packages_pass_the_kit(site, name, cli, monkeypatch):
    monkeypatch.syspath_prepend(site)
    code, out, _ = cli("check", name)
    assert code == 0 and f"(from forerun-{name})" in out and ("passed  preemption" in out or name == "typical"), out


def test_the_example_packages_pass_strict_mypy_against_the_installed_wheel(site):
    files = [ROOT / "examples" / name / f"forerun_{name}.py" for name in EXAMPLES]
    # Our config is strict for all but forerun's own modules. With its cache, torch need not be read again.
    strict = [sys.executable, "-m", "mypy", "--strict", "--config-file", ROOT / "pyproject.toml"]
    strict += ["--cache-dir", ROOT / ".mypy_cache"]
    assert "Success" in shell(*strict, *files, cwd=site.parent, env=os.environ | {"PYTHONPATH": str(site)}).stdout
