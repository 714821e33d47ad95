"""A model's identity. Feature stores and heads record it, so how it is computed may never change."""

import hashlib
import json
import os
import re
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from forerun.core.errors import ModelError
from forerun.core.loader.checkpoint import Checkpoint
from forerun.kernels.quantised import Quantised, Weight

HEAD_KEY = "forerun_target"  # in the config.json of a head
SAMPLE_KEY = "forerun_target_sample"  # beside it; heads from early releases lack it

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
_RUNS, _RUN_LENGTH = 4, 16  # a tensor's sample is a few runs of values, so that it touches few pages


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


def _stable_name(name: str) -> bytes:
    """A name counts from its layer's number on: prefixes differ from file to memory, and a tied table has two names."""
    return "".join(re.findall(r"\.\d+\..*", name)).encode()


def _tensor_digest(name: str, tensor: Tensor) -> str:
    if tensor.dtype != torch.bfloat16:
        narrow = (tensor := tensor.float()).bfloat16()
        tensor = narrow if torch.equal(narrow, tensor) else tensor
    digest = hashlib.sha256(_stable_name(name))
    digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _weight_digest(name: str, weight: Weight, part_of: Callable[[Tensor], Tensor]) -> str:
    if not isinstance(weight, Quantised):
        return _tensor_digest(name, part_of(weight))
    digest = hashlib.sha256(_stable_name(name) + json.dumps([weight.zero, weight.group, weight.levels]).encode())
    for tensor in [*weight.tensors().values(), *([] if weight.order is None else [weight.order])]:
        digest.update(part_of(tensor.cpu().contiguous().flatten().view(torch.uint8)).numpy().data)
    return digest.hexdigest()


def _sample_of(tensor: Tensor) -> Tensor:
    values = tensor.flatten()
    return torch.cat([part[:_RUN_LENGTH] for part in values.tensor_split(_RUNS)])


def _weights_digest(checkpoint: Checkpoint, part_of: Callable[[Tensor], Tensor]) -> str:
    if checkpoint.dummy:
        return "random"
    readers = {name: read for name, read in checkpoint.tensors().items() if not name.endswith(_NOT_WEIGHTS)}
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        digests = sorted(set(pool.map(lambda name: _weight_digest(name, readers[name](), part_of), readers)))
    return _digest([*digests, checkpoint.rounding] if checkpoint.rounding else digests)


class Identifier:
    """Identifies a model: exactly, by reading every weight, or quickly, by a sample of each tensor."""

    def __init__(
        self, checkpoint: Checkpoint, vocabulary: Callable[[], Mapping[int, str] | None], cache: Callable[[], Path]
    ) -> None:
        self.name, config = checkpoint.name, checkpoint.text_config
        if getattr(config, "is_heterogeneous", False):  # it refuses to give a size that varies between its layers
            config = config.per_layer_config[0]
        self._cache = cache
        rope = getattr(config, "rope_parameters", None) or {}
        self._config = {key: getattr(config, key, None) for key in _CONFIG_KEYS}
        self._config |= {key: rope.get(key) for key in _ROPE_KEYS}
        self._vocabulary, self._rounding = vocabulary, checkpoint.rounding
        self._checkpoint: Checkpoint | None = checkpoint
        self._module: Callable[[], Any] | None = None  # a weak reference, which takes the checkpoint's place
        self._settled = False
        self._known: ModelIdentity | None = None

    def config_digest(self, **changes: Any) -> str:
        values = (self._config | changes).values()
        return _digest([float(value) if isinstance(value, int) else value for value in values])

    @cached_property
    def sample(self) -> str:
        assert self._checkpoint is not None
        return _weights_digest(self._checkpoint, _sample_of)

    def sample_for(self, weight_version: str) -> str:
        """The value of `SAMPLE_KEY` in a head for this model. It vouches for that one weight version only."""
        return _digest([self.sample, weight_version])

    def has_weights(self, weight_version: str) -> bool | None:
        """Whether the weights are of that version, or None if they can no longer be read.

        This reads every weight, so a match is remembered, as an empty file that is named for the files and the sample.
        """
        files = self._checkpoint.stamps() if self._checkpoint else []
        mark = self._cache() / "weights-v1" / _digest([self.sample_for(weight_version), files])
        if os.path.exists(mark):
            return True
        if (identity := self._if_possible()) is None:
            return None
        if identity.weight_version != weight_version:
            return False
        with suppress(OSError):  # the next start then reads them again
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        return True

    def settle(self) -> None:
        """Take the sample now, as the weights may change later, and stop keeping a model in memory alive."""
        _ = self.sample
        self._settled = True
        if self._checkpoint and self._checkpoint.module is not None:
            self._module, self._checkpoint = weakref.ref(self._checkpoint.module), None

    def _as_loaded(self) -> Checkpoint | None:
        """Return the checkpoint, unless its weights are gone or are no longer those that were loaded."""
        module = self._module() if self._module else None
        checkpoint = self._checkpoint if module is None else Checkpoint(module, None, quantization=self._rounding)
        try:
            changed = checkpoint and self._settled and _weights_digest(checkpoint, _sample_of) != self.sample
        except (ModelError, OSError):
            return None
        return None if changed else checkpoint

    def _if_possible(self) -> ModelIdentity | None:
        if self._known is None and (checkpoint := self._as_loaded()):
            vocabulary = self._vocabulary()
            self._known = ModelIdentity(
                name=self.name,
                weight_version=_weights_digest(checkpoint, lambda whole: whole),
                config_digest=self.config_digest(),
                tokenizer_digest=_NO_TOKENIZER if vocabulary is None else _digest(sorted(vocabulary.items())),
            )
            self.settle()
        return self._known

    def __call__(self) -> ModelIdentity:
        if (identity := self._if_possible()) is None:
            raise ModelError(f"the weights that {self.name!r} was loaded from have since changed; start a new engine")
        return identity
