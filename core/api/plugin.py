"""What every kind of plugin has in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from pydantic import BaseModel
from torch import Tensor

from forerun.core.attention.buffers import Places
from forerun.core.errors import ConfigError
from forerun.kernels.interface import KVShape

if TYPE_CHECKING:
    from forerun.core.loader.identity import ModelIdentity
    from forerun.core.models.head_loader import HeadLoader

PLUGIN_API_VERSION = 1


class Model(Protocol):
    """A language model that the core lends: the target, or one that a plugin had it load."""

    name: str
    vocab_size: int  # rows of the embedding, padding included
    hidden_size: int
    num_layers: int
    max_context: int
    kv_layers: tuple[KVShape, ...]
    capturable: bool  # a CUDA graph can hold `run`

    def vocabulary(self) -> Mapping[int, str] | None:
        """Each token's text by id, or None if the model came without a tokenizer."""

    def embed(self, ids: Tensor, raw: bool = False) -> Tensor:
        """[T] ids to [T, hidden_size] input embeddings, or the `raw` rows of the table, which a few models scale.

        Ids are clamped to the vocabulary, as none is read.
        """

    def final_norm(self, hidden: Tensor) -> Tensor:
        """The last layer's [T, hidden_size] output, as `head` takes it."""

    def head(self, hidden: Tensor) -> Tensor:
        """[T, hidden_size] normed states to [T, vocab_size] outputs of the last linear layer."""

    def run(self, places: Places, ids: Tensor, rows: Tensor | None = None) -> Tensor:
        """Run [T] ids, writing their KV. Returns the float32 logits after each of `rows`, or after all."""


class _Backend(Protocol):
    """The engine's side of a `Setup`."""

    def load_model(self, model: Any, revision: str | None, quantization: str | None) -> Model: ...
    def open_head(
        self, model: Any, revision: str | None, quantization: str | None, any_weights: bool
    ) -> "HeadLoader": ...
    def identify(self) -> "ModelIdentity": ...
    def taps_for(self, method: str) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class Setup:
    """What a plugin is built from."""

    options: Any  # an instance of the plugin's `Options`
    target: Model  # in another stack it is None for an acceptor, and has only a name and sizes for a proposer
    num_speculative_tokens: int | None  # as the user gave it
    max_num_seqs: int  # slots run from 0 up to this
    device: torch.device
    share_history: bool  # what it learns of one request's text may serve others
    _backend: _Backend | None

    @property
    def _engine(self) -> _Backend:
        if self._backend is None:
            raise ConfigError(
                "a plugin cannot load a model or a head outside forerun's engine; choose one that needs none"
            )
        return self._backend

    def load_model(self, model: Any, revision: str | None = None, quantization: str | None = None) -> Model:
        """Load another with the engine's kernels and dtype. The arguments are as in `DrafterOptions`."""
        return self._engine.load_model(model, revision, quantization)

    def open_head(
        self,
        model: Any,
        revision: str | None = None,
        quantization: str | None = None,
        *,
        allow_other_weights: bool = False,
    ) -> "HeadLoader":
        """Begin to load a head for the target. The arguments are as in `HeadOptions`."""
        return self._engine.open_head(model, revision, quantization, allow_other_weights)

    def identify(self) -> "ModelIdentity":
        """The target. It reads every weight the first time, so call it while starting."""
        return self._engine.identify()

    def taps_for(self, method: str) -> tuple[int, ...]:
        """The layers that a method's trainer wants of the target."""
        return self._engine.taps_for(method)


def without_a_model(target: Any, nodes: int | None, slots: int, device: torch.device, share: bool = False) -> Setup:
    """For a plugin that runs in another stack."""
    return Setup(None, target, nodes, slots, device, share, None)


@dataclass(frozen=True)
class CheckSetup:
    """What `forerun check` offers a plugin that must make something to be checked with."""

    model: str  # the tiny target's folder
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_speculative_tokens: int
    folder: Path  # an empty one, for its own files


class _NoOptions(BaseModel):
    pass


class Plugin:
    """One instance serves one engine, which calls it from one thread at a time."""

    Options: ClassVar[type[BaseModel]] = _NoOptions
    api_version: ClassVar[int] = 1  # the least PLUGIN_API_VERSION that it needs

    def __init__(self, setup: Setup) -> None:
        self.options = setup.options

    def close(self) -> None:
        """Called once, when the engine closes."""


class Checkable(Plugin):
    @classmethod
    def options_to_check(cls, setup: CheckSetup) -> Sequence[Mapping[str, Any]]:
        """The sets of options that `forerun check` tries, unless its user gives one."""
        return [{}]
