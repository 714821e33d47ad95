"""Tiny drafters of each kind that a GPU captures and overlaps."""

import torch

import forerun
from oracles import specforge_eagle3, zlab_dflash
from support import PLAIN, build, tiny

METHODS = ["plain", "model", "model, sampled", "model, trees", "eagle3", "eagle3, trees", "dflash"]
SAMPLED = {"draft_sample_method": "probabilistic"}
SYNTHETIC = {"acceptance": "synthetic", "synthetic_acceptance_rates": [0.8, 0.6, 0.3]}


class Wandering(forerun.Acceptor):
    """Accepts the path to a node that the target's pick selects, so that a random head's trees are walked."""

    trees = capturable = True

    def accept(self, verification):
        draft, node = verification.draft, verification.picks[:, :1] % verification.draft.lengths[:, None].clamp(min=1)
        climbed = []
        for _ in range(width := draft.tokens.shape[1]):
            climbed.append(node.where(node >= 0, width))
            node = draft.parents.gather(1, node.clamp(min=0)).where(node >= 0, -1)
        path = torch.cat(climbed, 1).sort().values
        return forerun.Verdict((path < width).sum(1), verification.picks[:, 1], path.clamp(max=width - 1))


def drafting(method, folder, **sizes):
    if method == "plain":
        return PLAIN
    target = tiny("qwen3", **sizes)
    if method.startswith("eagle3"):
        specforge_eagle3(folder, target, (0, 1, 2), max_position_embeddings=44, **sizes)
        config = {"model": folder, "layer_ids": [0, 1, 2]}
    elif method.startswith("dflash"):
        zlab_dflash(folder, target, (1, 2), dflash_config={"target_layer_ids": [0, 1]}, num_target_layers=2, **sizes)
        config = {"model": folder}
    else:
        config = {"model": build("qwen3", max_position_embeddings=128 if "trees" in method else 44, **sizes)}
        config["model"].model.layers[0].mlp.down_proj.weight.data *= 0.7
    options = {
        "model, sampled": SAMPLED | {"rejection_sample_method": "block"},
        "model, trees": {"method": "branching"},
        "eagle3": SAMPLED | {"rejection_sample_method": "standard"},
        "eagle3, trees": {"tree_top_k": 2, "acceptance": "wandering", "num_speculative_tokens": 5},
        "dflash": SYNTHETIC,
    }
    return config | {"num_speculative_tokens": 3} | options.get(method, {})
