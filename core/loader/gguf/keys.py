"""Reads the metadata that describe a GGUF file's model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from forerun.core.errors import ModelError
from forerun.core.loader.gguf.header import StoredTensor

WAY_OUT = "use the model's safetensors"


class Keys:
    """The metadata that begin with the architecture's name, and the tensors, by which some options are told."""

    def __init__(self, name: str, metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
        self._name, self._metadata, self.tensors = name, metadata, tensors
        self.architecture = str(metadata.get("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        value = self._metadata.get(f"{self.architecture}.{key}", default)
        if not isinstance(value, int | float | str | None):
            raise self.unsupported(key, "a value for each layer")
        return value

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        if not isinstance(value := self.get(key, default), int) or value < least:
            raise self._invalid(key)
        return value

    @property
    def layers(self) -> int:
        """How many blocks the model has, besides those of its MTP head."""
        layers = self.size("block_count") - self.size("nextn_predict_layers", 0, least=0)
        if not 0 < layers <= len(self.tensors):
            raise self._invalid("block_count")
        return layers

    def listed(self, key: str) -> list[int] | None:
        """Each layer's value, if the file has a list of them."""
        if not isinstance(values := self._metadata.get(f"{self.architecture}.{key}"), np.ndarray):
            return None
        if values.dtype.kind not in "biu" or len(values) < self.layers:
            raise self._invalid(key)
        return [*map(int, values[: self.layers])]

    def sizes(self, key: str, default: int | None = None) -> list[int]:
        """Each layer's value, whether the file has one for each or one for all."""
        return self.listed(key) or [self.size(key, default)] * self.layers

    def in_a_block(self, name: str) -> bool:
        return any(f"blk.{index}.{name}" in self.tensors for index in range(self.layers))

    def require(self, key: str, usual: Any, what: str) -> None:
        """Refuse a file that gives the key another value."""
        if self.get(key, usual) != usual:
            raise self.unsupported(key, what)

    def unsupported(self, key: str, what: str) -> ModelError:
        return ModelError(f"{self._name!r} has {what} ({self.architecture}.{key}), which is not supported; {WAY_OUT}")

    def _invalid(self, key: str) -> ModelError:
        return ModelError(f"{self._name!r} has no valid {self.architecture}.{key}; convert the model again")
