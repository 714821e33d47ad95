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
    from forerun.core.models.decoder_loader import DecoderLoader
    from forerun.core.models.head_loader import HeadLoader

PLUGIN_API_VERSION = 1


class Model(Protocol):
    """A language model that a plugin may use: the target, or one from `Setup.load_model`."""

    name: str
    vocab_size: int  # rows of the embedding, padding included
    hidden_size: int
    num_layers: int
    max_context: int
    kv_layers: tuple[KVShape, ...]
    capturable: bool  # a CUDA graph can hold `run`
    special_tokens: frozenset[int]  # the ids that are not text

    def vocabulary(self) -> Mapping[int, str] | None:
        """Each token's text by id, or None if the model came without a tokenizer."""

    def encode(self, text: str) -> list[int] | None:
        """Tokenize a piece of a reply, adding no token and no space. Without a tokenizer, return None."""

    def encode_prompt(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int] | None:
        """Tokenize a whole prompt: a text, or a chat's messages. None if no tokenizer or chat template takes it."""

    def token_bytes(self, token: int) -> bytes | None:
        """A token's bytes in the middle of a text, or None without a tokenizer."""

    def embed(self, ids: Tensor, raw: bool = False) -> Tensor:
        """Map [T] ids to [T, hidden_size] input embeddings, or to the table's `raw` rows, which a few models scale.

        Ids are clamped to the vocabulary, because checking them would mean reading them on the host.
        """

    def final_norm(self, hidden: Tensor) -> Tensor:
        """Normalise the last layer's [T, hidden_size] output, ready for `head`."""

    def head(self, hidden: Tensor) -> Tensor:
        """Map [T, hidden_size] normed states to [T, vocab_size] float32 outputs of the last linear layer."""

    def run(self, places: Places, ids: Tensor, rows: Tensor | None = None) -> Tensor:
        """Run [T] ids, writing their KV. Returns the float32 logits after each of `rows`, or after all."""


class SequenceCache(Protocol):
    """The KV cache of a `Proposer` that runs a model on tokens of its own choosing: one sequence for each slot."""

    max_length: int  # of a sequence, which must also fit the model's `max_context`

    def run(self, model: Model, sequences: Mapping[int, tuple[Sequence[int], Sequence[int]]], last: int = 1) -> Tensor:
        """Return the float32 logits [B, last, vocab_size] after the `last` tokens of each slot's whole sequence.

        A sequence comes in two parts: its settled tokens, and the tentative ones that a later call may change. Only
        what is new is run. Settled tokens may change too, at more cost. Too short a sequence repeats its first row.
        """


class _Backend(Protocol):
    """The engine's side of a `Setup`."""

    def load_model(self, model: Any, revision: str | None, quantization: str | None) -> Model: ...
    def open_head(
        self, model: Any, revision: str | None, quantization: str | None, any_weights: bool
    ) -> "HeadLoader": ...
    def open_decoder(self, model: Any, revision: str | None, quantization: str | None) -> "DecoderLoader": ...
    def why_not_rounded(self) -> str | None: ...
    def round_target(self) -> Model: ...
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
    share_history: bool  # what the plugin learns of one request's text may serve others
    _backend: _Backend | None

    @property
    def _engine(self) -> _Backend:
        if self._backend is None:
            problem = "a plugin cannot load a model or a head outside forerun's engine; choose one that needs none"
            raise ConfigError(problem)
        return self._backend

    def _chosen(self, quantization: str | None) -> str | None:
        """Whoever fixes the draft's length is measuring or comparing, and expects drafts from the stored weights."""
        return "none" if quantization == "auto" and self.num_speculative_tokens else quantization

    def load_model(self, model: Any, revision: str | None = None, quantization: str | None = None) -> Model:
        """Load another model with the engine's kernels and dtype. The arguments are as in `DrafterOptions`."""
        return self._engine.load_model(model, revision, self._chosen(quantization))

    def open_head(
        self,
        model: Any,
        revision: str | None = None,
        quantization: str | None = None,
        *,
        allow_other_weights: bool = False,
    ) -> "HeadLoader":
        """Begin to load a head for the target. The arguments are as in `HeadOptions`."""
        return self._engine.open_head(model, revision, self._chosen(quantization), allow_other_weights)

    def open_decoder(
        self, model: Any = None, revision: str | None = None, quantization: str | None = None
    ) -> "DecoderLoader":
        """Begin to load a head that is made of a model family's own layers, by default from the target's checkpoint."""
        return self._engine.open_decoder(model, revision, self._chosen(quantization))

    @property
    def can_round_target(self) -> bool:
        """Whether `round_target` would succeed, and leave memory to spare."""
        return self._backend is not None and not self._backend.why_not_rounded()

    def round_target(self) -> Model:
        """Make a copy of the target in 4 bits, which runs on the places of a proposer with `Needs.target_kv`."""
        return self._engine.round_target()

    def identify(self) -> "ModelIdentity":
        """Return the target's identity. The first call reads every weight, so make it while starting."""
        return self._engine.identify()

    def taps_for(self, method: str) -> tuple[int, ...]:
        """Return the target's layers whose hidden states a method's trainer needs."""
        return self._engine.taps_for(method)


def without_a_model(target: Any, nodes: int | None, slots: int, device: torch.device, share: bool = False) -> Setup:
    """Make the `Setup` of a plugin that runs in another stack, and so cannot load models."""
    return Setup(None, target, nodes, slots, device, share, None)


@dataclass(frozen=True)
class CheckSetup:
    """What `forerun check` offers a plugin that must make something to be checked with."""

    model: str  # the tiny target's folder
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_speculative_tokens: int
    folder: Path  # an empty folder for the plugin's own files


class NoOptions(BaseModel):
    """The options of a plugin that declares none."""


class Plugin:
    """The base of all plugins. An instance serves one engine, which calls it from one thread at a time."""

    Options: ClassVar[type[BaseModel]] = NoOptions
    api_version: ClassVar[int] = 1  # the least PLUGIN_API_VERSION that it needs

    def __init__(self, setup: Setup) -> None:
        self.options = setup.options

    def close(self) -> None:
        """Called once, when the engine closes."""


class Checkable(Plugin):
    """A plugin that `forerun check` can test."""

    @classmethod
    def options_to_check(cls, setup: CheckSetup) -> Sequence[Mapping[str, Any]]:
        """The sets of options that `forerun check` tries, unless its user gives one."""
        return [{}]
