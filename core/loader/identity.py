"""A model's identity. Feature stores and heads record it, so how it is computed may never change."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from forerun.core.loader.checkpoint import Checkpoint

HEAD_KEY = "forerun_target"  # in the config.json of a head

# Only these keys are hashed, as the rest of a config changes whenever another release of transformers saves it.
_CONFIG_KEYS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "rms_norm_eps",
    "sliding_window",
)
_ROPE_KEYS = ("rope_type", "rope_theta", "factor")
_NO_TOKENIZER = "none"
_NOT_WEIGHTS = (".inv_freq", ".attn.bias", ".masked_bias")  # old checkpoints store these constants
_HASHING_THREADS = 4


class ModelIdentity(BaseModel):
    """Digests that identify a model, alike on the Hub, in a folder or in memory, and after widening to float32."""

    model_config = ConfigDict(frozen=True)

    name: str  # for messages only; `difference` ignores it
    weight_version: str
    config_digest: str
    tokenizer_digest: str

    def difference(self, other: "ModelIdentity") -> str | None:
        """Say in words how `other` differs, or return None if it is the same model."""
        tokenizers = {self.tokenizer_digest, other.tokenizer_digest} - {_NO_TOKENIZER}
        if self.config_digest != other.config_digest:
            return "another model config"
        if len(tokenizers) > 1:
            return "another tokenizer"
        if self.weight_version != other.weight_version:
            return f"another weight version ({other.weight_version:.12}, not {self.weight_version:.12})"
        return None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _tensor_digest(name: str, read: Callable[[], Tensor]) -> str:
    tensor = read()
    if tensor.dtype != torch.bfloat16:
        narrow = (tensor := tensor.float()).bfloat16()
        tensor = narrow if torch.equal(narrow, tensor) else tensor
    # A name counts from its layer's number on: prefixes differ from file to memory, and a tied table has two names.
    digest = hashlib.sha256("".join(re.findall(r"\.\d+\..*", name)).encode())
    digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _weight_version(checkpoint: Checkpoint) -> str:
    if checkpoint.dummy:
        return "random"
    readers = {name: read for name, read in checkpoint.tensors().items() if not name.endswith(_NOT_WEIGHTS)}
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return _digest(sorted(set(pool.map(_tensor_digest, readers, readers.values()))))


def _identify(checkpoint: Checkpoint, vocabulary: Mapping[int, str] | None) -> ModelIdentity:
    """Compute a model's identity, which reads every weight."""
    config = checkpoint.text_config
    rope = getattr(config, "rope_parameters", None) or {}
    values = [*(getattr(config, key, None) for key in _CONFIG_KEYS), *map(rope.get, _ROPE_KEYS)]
    return ModelIdentity(
        name=checkpoint.name,
        weight_version=_weight_version(checkpoint),
        config_digest=_digest([float(value) if isinstance(value, int) else value for value in values]),
        tokenizer_digest=_NO_TOKENIZER if vocabulary is None else _digest(sorted(vocabulary.items())),
    )


class Identifier:
    """Identifies a model when first called, and then lets go of its checkpoint, which may be a model in memory."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: Callable[[], Mapping[int, str] | None]) -> None:
        self._known: ModelIdentity | Callable[[], ModelIdentity] = lambda: _identify(checkpoint, vocabulary())

    def __call__(self) -> ModelIdentity:
        if not isinstance(self._known, ModelIdentity):
            self._known = self._known()
        return self._known
