"""What programs were written against, and what users have stored, keeps working."""

import shutil
import subprocess
import sys
from pathlib import Path

import forerun
from support import greedy, ids, run
from surface import recorded, surface

STORED = Path(__file__).parent / "stored"


def test_the_public_surface_has_lost_nothing_and_gained_nothing_unnoticed():
    now, before = surface(), recorded()
    assert not before - now, "these are promised to users, and may not change"
    assert not now - before, "if these are meant to be public for good, record them with `python tests/surface.py`"


def test_help_imports_nothing_slow():
    script = "import sys, forerun.frontends.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "typer" in loaded and not {"torch", "numpy", "transformers", "fastapi", "huggingface_hub"} & set(loaded)


def test_a_stored_config_store_head_and_checkpoint_still_open(tmp_path, monkeypatch):
    """Never make these files again: their age is what is tested. Add newer ones beside them."""
    monkeypatch.chdir(shutil.copytree(STORED / "1", tmp_path / "stored"))
    plain = run("model", greedy(30), ids([1, 2, 3]))
    [drafted] = forerun.LLM(config="config.toml").generate(ids([1, 2, 3]), greedy(30))
    assert drafted.outputs == plain.outputs and drafted.speculation.tokens_per_pass > 1.5
    assert (
        forerun.collect("model", [ids([1])], out="features", method="eagle3", max_tokens=4).total_tokens == 12 * 16 + 4
    )
    for method in ("eagle3", "dflash"):
        resumed = forerun.train("model", method=method, features="features", out=method, steps=1)
        assert resumed.history[-1].step == 41 and resumed.best.tokens_per_pass > 1.3
