"""What programs were written against, and what users have stored, keeps working."""

import hashlib
import json
import math
import subprocess
import sys

import safetensors.torch
import torch

import forerun
from support import TESTS, greedy, ids, run
from surface import recorded, surface
from training_support import edit

STORED = TESTS / "stored"


def test_the_public_surface_has_lost_nothing_and_gained_nothing_unnoticed():
    now, before = surface(), recorded()
    assert not before - now, "these are promised to users, and may not change"
    assert not now - before, "if these are meant to be public for good, record them with `python tests/surface.py`"


def test_help_imports_nothing_slow():
    script = "import sys; from forerun.frontends import cli; cli.make_app(cli.COMMANDS); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "typer" in loaded and not {"torch", "numpy", "transformers", "fastapi", "huggingface_hub"} & set(loaded)


def waves(*shape):
    """Numbers that every processor and release agrees on."""
    return ((torch.arange(math.prod(shape)) * 37 % 101 - 50) / 64).view(shape)


def restore(folder):
    """The files that the first release wrote. Their weights are made up again, from their names and shapes."""
    for name, content in json.loads((STORED / "first-release.json").read_text()).items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            tensors = {key: waves(*shape).to(getattr(torch, dtype)) for key, (dtype, shape) in content.items()}
            safetensors.torch.save_file(tensors, path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2) + "\n")
    [manifest] = (folder / "features").rglob("*.json")
    edit(manifest, checksum=hashlib.sha256(manifest.with_suffix(".safetensors").read_bytes()).hexdigest())


def test_a_config_a_feature_store_and_heads_from_the_first_release_still_open(tmp_path, monkeypatch):
    """Never write that record again, as its age is what is tested. It also pins how a model is identified."""
    restore(tmp_path)
    monkeypatch.chdir(tmp_path)
    [drafted] = forerun.LLM(config="config.toml").generate(ids([1, 2, 3]), greedy())
    assert drafted.outputs == run("model", greedy(), ids([1, 2, 3])).outputs
    assert drafted.speculation.drafted > 0 == drafted.speculation.proposer_faults
    assert forerun.collect("model", [ids([9])], out="features", method="eagle3", max_tokens=4).total_tokens == 2 * 3 + 4
    for method in ("eagle3", "dflash"):
        assert forerun.train(
            "model", method=method, features="features", out=f"new-{method}", init=method, steps=1
        ).best


def test_results_and_parameters_that_the_first_release_pickled_still_load():
    script = f"import pickle; print(repr(pickle.loads(open({str(STORED / 'first-release.pickle')!r}, 'rb').read())))"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    expected = [
        forerun.SamplingParams(top_k=3, structured_outputs=forerun.StructuredOutputsParams(regex="a+")),
        forerun.Logprob(-0.5, 1, "a"),
        forerun.Needs(trees=True),
        forerun.TokenMap.of([forerun.FeatureSequence(sample_id=0, token_ids=[1, 2], loss_mask=[1, 0])]),
    ]
    assert printed.strip() == repr(expected)
