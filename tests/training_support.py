"""A tiny model whose text a head can learn in seconds, with features and heads made once."""

import copy
import functools
import json
import random
import tempfile
from pathlib import Path

import safetensors.torch
import torch

import forerun
from support import build, byte_tokenizer, ids, save

_FOLDER = tempfile.TemporaryDirectory()
ROOT = Path(_FOLDER.name)
QUICK = {"batch_tokens": 256, "learning_rate": 0.02}
OPTIONS = {"draft_vocab_size": 96, "sliding_window": 24}
TOKEN_MAP = {
    "sequences": [
        {"sample_id": 7, "token_ids": [30, 31, 32, 33], "loss_mask": [0, 1, 1, 0]},
        {"sample_id": 3, "token_ids": [40, 41, 42], "loss_mask": [1, 0, 0]},
    ],
    "sequence_offsets": [0, 4, 7],
    "selected_tokens": [
        {"sample_id": 7, "token_position": 1, "packed_position": 1, "target_token_id": 32},
        {"sample_id": 7, "token_position": 2, "packed_position": 2, "target_token_id": 33},
        {"sample_id": 3, "token_position": 0, "packed_position": 4, "target_token_id": 41},
    ],
}


@functools.cache
def target(seed=0):
    """Its folder. Its layers are weak, so that the next token depends on the last more than on the rest."""
    model = build(seed=seed, vocab_size=257, num_hidden_layers=3)
    with torch.no_grad():
        model.model.embed_tokens.weight *= 30
        model.lm_head.weight[128:] = 0  # so it writes few enough tokens for a pruned vocabulary
        model.lm_head.weight *= 3
    return save(ROOT / f"model-{seed}", model, byte_tokenizer())


def prompts(count, seed):
    rng = random.Random(seed)
    return [ids(rng.choices(range(128), k=rng.randint(1, 20))) for _ in range(count)]


@functools.cache
def store():
    forerun.collect(target(), prompts(150, 0), out=ROOT / "features", method="eagle3", max_tokens=40)
    return ROOT / "features"


def train(out, method="eagle3", **keywords):
    return forerun.train(
        target(), **{"method": method, "features": store(), "out": out, "options": OPTIONS} | QUICK | keywords
    )


@functools.cache
def head(method, steps=60):
    train(ROOT / f"{method}-{steps}", method, steps=steps)
    return str(ROOT / f"{method}-{steps}")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def vime_batch(folder, head, **changes):
    """As vime lays out schema 1. Its first form has no `hidden_size`."""
    (folder := folder / "run/round-2").mkdir(parents=True)
    features, token_map = torch.arange(3.0 * head.shape[1]).view(3, -1).half(), copy.deepcopy(TOKEN_MAP)
    for sequence in token_map["sequences"]:
        sequence |= {"group_id": 1, "rollout_id": None, "weight_versions": ["4"]}
    safetensors.torch.save_file({"weight": head}, folder / "head.safetensors")
    safetensors.torch.save_file({"features": features}, folder / "batch-0000.safetensors")
    manifest = {
        "schema_version": 1,
        "feature_batch_id": "run/round-2/batch-0",
        "run_id": "run",
        "round_id": 2,
        "policy_source_version": "5",
        "head_source_version": "5",
        "model_tag": "old_actor",
        "model_config_digest": "a",
        "tokenizer_digest": "b",
        "capture_point": "lm_head_input",
        "layer_ids": [],
        "head_snapshot_ref": "head.safetensors",
        "payload_ref": "batch-0000.safetensors",
        "dtype": "float16",
        "byte_count": features.nbytes,
        "ready": True,
        "tp": 1,
        "pp": 1,
        "cp": 1,
        "dp": 1,
        "token_map": token_map,
    }
    (folder / "batch-0000.json").write_text(json.dumps(manifest | changes))
    (folder / "summary.json").write_text('{"batches": 1}')
    return features
