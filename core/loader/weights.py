"""Reads a Llama-style checkpoint strictly: every tensor that is needed is there, and every one there is used."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forerun.core.device.hardware import require_memory
from forerun.core.errors import ModelError
from forerun.core.loader.checkpoint import Checkpoint, weight_dtype
from forerun.kernels.interface import Kernels, Matrix, Norm

EMBEDDING, HEAD = "embed_tokens", "lm_head"
_STOCK = 1_000_003  # a prime, so that no two rows of a matrix are alike


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _expected_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    family, hidden, inner, dim = config.model_type, config.hidden_size, config.intermediate_size, head_dim(config)
    queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    qkv_bias, mlp_bias = attention_bias or family == "qwen2", family == "llama" and config.mlp_bias
    modules = {
        "input_layernorm": ((hidden,), False),
        "self_attn.q_proj": ((queries, hidden), qkv_bias),
        "self_attn.k_proj": ((keys, hidden), qkv_bias),
        "self_attn.v_proj": ((keys, hidden), qkv_bias),
        "self_attn.o_proj": ((hidden, queries), attention_bias),
        "post_attention_layernorm": ((hidden,), False),
        "mlp.gate_proj": ((inner, hidden), mlp_bias),
        "mlp.up_proj": ((inner, hidden), mlp_bias),
        "mlp.down_proj": ((hidden, inner), mlp_bias),
    }
    if family == "qwen3":
        modules |= {"self_attn.q_norm": ((dim,), False), "self_attn.k_norm": ((dim,), False)}
    shapes: dict[str, tuple[int, ...]] = {f"{EMBEDDING}.weight": (config.vocab_size, hidden), "norm.weight": (hidden,)}
    if not config.tie_word_embeddings:
        shapes[f"{HEAD}.weight"] = (config.vocab_size, hidden)
    for layer in range(config.num_hidden_layers):
        for module, (shape, biased) in modules.items():
            shapes[f"layers.{layer}.{module}.weight"] = shape
            if biased:
                shapes[f"layers.{layer}.{module}.bias"] = shape[:1]
    return shapes


class RandomWeights:
    """Repeats of one stock of numbers: far quicker than drawing billions, and the same on every device."""

    def __init__(self, dtype: Any, device: torch.device) -> None:
        self._stock = torch.from_numpy(np.random.default_rng(0).normal(0, 0.02, _STOCK)).to(
            device, dtype or torch.float32
        )

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        count, start = math.prod(shape), zlib.crc32(name.encode()) % _STOCK
        values = self._stock.roll(start).repeat(-(-count // _STOCK))[:count].view(shape)
        return values + 1 if "norm" in name else values


class Weights:
    def __init__(self, checkpoint: Checkpoint, dtype: str, kernels: Kernels) -> None:
        self._name, self._dtype, self._kernels = checkpoint.name, dtype, kernels
        self._eps = checkpoint.config.rms_norm_eps
        self._shapes = _expected_shapes(checkpoint.config)
        size = sum(map(math.prod, self._shapes.values())) * weight_dtype(dtype, checkpoint.stored_dtype).itemsize
        require_memory(size, kernels.device, f"model {self._name!r}", "choose a smaller model, or a 16-bit dtype")
        self._readers: dict[str, Callable[[], Tensor]]
        if checkpoint.dummy:
            random = RandomWeights(checkpoint.stored_dtype, kernels.device)
            self._readers = {name: partial(random.read, name, shape) for name, shape in self._shapes.items()}
        else:
            self._readers = {name.removeprefix("model."): read for name, read in checkpoint.tensors().items()}
        if f"{HEAD}.weight" in self._readers:
            self._shapes[f"{HEAD}.weight"] = self._shapes[f"{EMBEDDING}.weight"]
        # Old checkpoints store the rotary frequencies, which transformers too computes from the config instead.
        stored = {name for name in self._readers if not name.endswith("rotary_emb.inv_freq")}
        for problem, names in (
            ("lacks", self._shapes.keys() - stored),
            ("has no use for", stored - self._shapes.keys()),
        ):
            if names:
                raise ModelError(
                    f"model {self._name!r} {problem} the tensor {min(names)!r} ({len(names)} such in all); "
                    f"it must be a whole {checkpoint.config.model_type} language model that matches its config"
                )

    def _read(self, name: str) -> Tensor:
        tensor = self._readers[name]()
        if tensor.shape != self._shapes[name] or not tensor.is_floating_point() or tensor.is_meta:
            raise ModelError(
                f"model {self._name!r}: tensor {name!r} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}, "
                f"but its config calls for loaded floats {list(self._shapes[name])}"
            )
        return tensor.to(weight_dtype(self._dtype, tensor.dtype))

    def _join(self, names: list[str]) -> Tensor:
        return self._read(names[0]) if len(names) == 1 else torch.cat([self._read(name) for name in names])

    def matrix(self, *modules: str) -> Matrix:
        """The modules' outputs side by side, as one product."""
        biased = f"{modules[0]}.bias" in self._shapes
        bias = self._join([f"{module}.bias" for module in modules]) if biased else None
        return self._kernels.pack(self._join([f"{module}.weight" for module in modules]), bias)

    def norm(self, module: str) -> Norm:
        weight = self._read(f"{module}.weight").to(self._kernels.device, self._kernels.dtype, copy=True)
        return Norm(weight.contiguous(), self._eps)

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._shapes

    def head_is_embedding(self) -> bool:
        return not self.has(HEAD) or torch.equal(self._read(f"{HEAD}.weight"), self._read(f"{EMBEDDING}.weight"))
