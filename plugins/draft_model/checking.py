"""A draft model with another tokenizer, for `forerun check`."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import forerun

_CONTEXT = 64  # less than the target's, so that long requests are drafted from a window


def with_another_tokenizer(setup: forerun.CheckSetup) -> str:
    """Save the target with its ids reversed and with tokens for some pairs of letters. Return the folder."""
    folder = Path(shutil.copytree(setup.model, setup.folder / "retokenised"))
    tokenizer, config = (json.loads((folder / name).read_text("utf-8")) for name in ("tokenizer.json", "config.json"))
    ids = tokenizer["model"]["vocab"]
    pairs = [[first, second] for first in "abcdefghijklmnopqrstuvwxyz" for second in "aeinost"]
    names = [*sorted(ids, key=ids.get, reverse=True), *map("".join, pairs)]
    tokenizer["model"] |= {"vocab": {name: index for index, name in enumerate(names)}, "merges": pairs}
    config |= {"vocab_size": len(names), "max_position_embeddings": _CONTEXT}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(Path(setup.model, "model.safetensors"))
    # A pair is read like its last letter, and is about as likely as its first.
    for table, end in (("model.embed_tokens.weight", -1), ("lm_head.weight", 0)):
        tensors[table] = tensors[table][torch.tensor([ids[name[end]] for name in names])]
    tensors["lm_head.weight"][len(ids) :] *= 0.9
    save_file(tensors, folder / "model.safetensors")
    return str(folder)
