"""Random heads for `forerun check`, of the kinds that forerun has no trainer for."""

import json
from typing import Any

import torch
from safetensors.torch import save_file

import forerun

_RANK, _GROUP = 8, 4


def _save(setup: forerun.CheckSetup, name: str, keys: dict[str, Any], parts: dict[str, tuple[int, ...]]) -> str:
    """Save a head of one layer in the flat layout, with these keys and parts besides DFlash's."""
    width = setup.hidden_size
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 1, "vocab_size": setup.vocab_size}
    block = {"block_size": 1 + setup.num_speculative_tokens, "mask_token_id": 0}
    matrices = [*(f"self_attn.{one}_proj" for one in "qkvo"), *(f"mlp.{one}_proj" for one in ("gate", "up", "down"))]
    norms = ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
    shapes = parts | {f"{one}.weight": (width, width) for one in ["fc", *(f"layers.0.{one}" for one in matrices)]}
    generator = torch.Generator().manual_seed(0)
    tensors = {key: torch.randn(shape, generator=generator) * shape[-1] ** -0.5 for key, shape in shapes.items()}
    for norm in ["norm", "hidden_norm", *(f"layers.0.{one}" for one in norms)]:
        tensors[f"{norm}.weight"] = torch.ones(width)
    (folder := setup.folder / name).mkdir()
    (folder / "config.json").write_text(json.dumps({"architectures": [name], **sizes, **block, **keys}))
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def random_dflash2(setup: forerun.CheckSetup) -> str:
    width = setup.hidden_size
    parts: dict[str, tuple[int, ...]] = {"candidate_selector.hidden_projection.weight": (_RANK, width)}
    for sublayer in ("attention", "mlp"):
        parts[f"layers.0.{sublayer}_conv.base_kernel"] = (2, 2, width)
        parts[f"layers.0.{sublayer}_conv.kernel_projection.weight"] = (4 * width // _GROUP, width)
    parts |= {f"candidate_selector.{one}_codebook": (setup.vocab_size, _RANK) for one in ("predecessor", "successor")}
    return _save(setup, "DFlash2DraftModel", {"conv_group_size": _GROUP, "selector_rank": _RANK}, parts)


def random_dspark(setup: forerun.CheckSetup) -> str:
    parts: dict[str, tuple[int, ...]] = {f"markov_head.markov_w{one}.weight": (setup.vocab_size, _RANK) for one in "12"}
    parts |= {"confidence_head.proj.weight": (1, setup.hidden_size + _RANK), "confidence_head.proj.bias": (1,)}
    keys = {"markov_rank": _RANK, "enable_confidence_head": True, "confidence_head_with_markov": True}
    return _save(setup, "DSparkDraftModel", keys, parts)
