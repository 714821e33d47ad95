"""A tiny model whose text a head can learn in seconds, with features and heads made once."""

import functools
import random
import tempfile
from pathlib import Path

import torch

import forerun
from support import build, byte_tokenizer, ids, save

_FOLDER = tempfile.TemporaryDirectory()
ROOT = Path(_FOLDER.name)
QUICK = {"batch_tokens": 256, "learning_rate": 0.02}
OPTIONS = {"draft_vocab_size": 96, "sliding_window": 24}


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
