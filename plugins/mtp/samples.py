"""Random heads for `forerun check`, whose target is a tiny Llama."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import forerun


def _save(folder: Path, config: Any, shapes: Mapping[str, Tensor]) -> str:
    """Save random tensors like those given."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(like.shape, generator=generator) * 0.2 + (like.ndim == 1) for name, like in shapes.items()
    }
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def save_inner_head(setup: forerun.CheckSetup) -> str:
    from transformers import AutoConfig, AutoModel

    config, width = AutoConfig.from_pretrained(setup.model), setup.hidden_size
    with torch.device("meta"):
        shapes = {
            f"layers.0.{name}": like for name, like in AutoModel.from_config(config).layers[0].state_dict().items()
        }
        shapes |= {
            f"{name}.weight": torch.empty(width) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
        shapes["fc.weight"] = torch.empty(width, 2 * width)
    return _save(setup.folder / "inner", config, {f"mtp.{name}": like for name, like in shapes.items()})


def save_assistant(setup: forerun.CheckSetup) -> str:
    from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM

    target = json.loads(Path(setup.model, "config.json").read_text())
    text = {key: target[key] for key in ("vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim")}
    text |= {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    text |= {"global_head_dim": target["head_dim"], "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = Gemma4AssistantConfig(text_config=text, backbone_hidden_size=setup.hidden_size)
    with torch.device("meta"):
        shapes = Gemma4AssistantForCausalLM(config).state_dict()
    return _save(setup.folder / "assistant", config, shapes)
