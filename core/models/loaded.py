"""A model ready to run, as the engine holds it and as plugins see it."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forerun.core.attention.buffers import Inputs, Places
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.errors import RequestError
from forerun.core.loader.checkpoint import Checkpoint, weight_dtype
from forerun.core.loader.files import failing_as
from forerun.core.loader.tokenizer import Tokenizer
from forerun.core.models.causal_lm import CausalLM
from forerun.core.models.native.families import describe
from forerun.core.models.native.model import NativeModel, open_source
from forerun.kernels.interface import AttentionMetadata, Kernels


@dataclass(frozen=True)
class Placed:
    """The value behind the opaque `forerun.Places`: a pass's attention metadata and its KV cache."""

    rows: AttentionMetadata
    kv: PagedKV
    reach: int  # every position is below it
    block: int = 0  # passing rows for each request; 0 if the rows are committed
    target_kv: PagedKV | None = None  # if the target has run every committed row
    tapped: dict[int, Tensor] | None = None  # `Model.run` puts the hidden states here that the keys name


def in_range(kernels: Kernels, indices: Tensor, count: int) -> Tensor:
    """Flatten a plugin's indices and clamp them below `count`, which makes them safe without a device sync."""
    return indices.to(kernels.device, torch.int64).clamp(0, count - 1).flatten().contiguous()


def _load_causal_lm(checkpoint: Checkpoint, dtype: str, kernels: Kernels, max_context: int, max_rows: int) -> CausalLM:
    with failing_as(f"cannot load model {checkpoint.name!r}"):
        if described := describe(checkpoint):
            opened = open_source(described, checkpoint, dtype, kernels, max_context)
            return NativeModel(*opened, kernels, max_context, max_rows)
    from forerun.core.models.transformers_model import TransformersModel  # it takes seconds to import

    return TransformersModel(checkpoint, dtype, kernels, max_context)


class LoadedModel:
    """Implements `forerun.Model`. Kernels follow raw addresses, so everything that a plugin passes is checked here."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        dtype: str,
        kernels: Kernels,
        max_context: int,
        max_rows: int,
        causal_lm: CausalLM | None = None,  # if it is loaded already
    ) -> None:
        self.causal_lm = causal_lm = causal_lm or _load_causal_lm(checkpoint, dtype, kernels, max_context, max_rows)
        self.name, self.text_config = checkpoint.name, checkpoint.text_config
        self.tokenizer = tokenizer
        self.special_tokens = frozenset(tokenizer.special if tokenizer else ())
        self.max_context, self.max_rows = max_context, max_rows
        self.vocab_size, self.hidden_size = causal_lm.vocab_size, causal_lm.hidden_size
        self.num_layers, self.kv_layers = causal_lm.num_layers, causal_lm.kv_layers
        self.capturable = causal_lm.capturable
        self.sampling_defaults: dict[str, Any] = {}  # under the names of `SamplingParams`
        self.eos_ids = frozenset[int]()  # the target gets these, and its defaults, from `GenerationSettings`
        self._kernels = kernels
        self.weight_dtype = weight_dtype(dtype, checkpoint.stored_dtype)

    def require_tokenizer(self, needed_for: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{needed_for} needs a tokenizer, and {self.name!r} has none; set `tokenizer`")
        return self.tokenizer

    def checked_ids(self, values: Iterable[Any], where: str) -> list[int]:
        try:
            ids = [operator.index(value) for value in values]
        except TypeError:
            raise RequestError(f"{where} must be a flat list of whole numbers, not {values!r:.60}") from None
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{where} holds the token id {token}, which is outside the vocabulary; "
                    f"ids run from 0 to {self.vocab_size - 1}"
                )
        return ids

    def vocabulary(self) -> Mapping[int, str] | None:
        if self.tokenizer is None:
            return None
        return {index: text for text, index in self.tokenizer.wrapped.get_vocab().items()}

    def encode(self, text: str) -> list[int] | None:
        return None if self.tokenizer is None else encode_piece(self.tokenizer, text, self.vocab_size)

    def encode_prompt(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int] | None:
        return None if self.tokenizer is None else self.tokenizer.encode_prompt(prompt)

    def token_bytes(self, token: int) -> bytes | None:
        return None if self.tokenizer is None else self.tokenizer.bytes_of(token)

    def embed(self, ids: Tensor, raw: bool = False) -> Tensor:
        rows = self.causal_lm.embed(in_range(self._kernels, ids, self.vocab_size), raw)
        return rows.view(*ids.shape, self.hidden_size)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.causal_lm.final_norm(hidden)

    def head(self, hidden: Tensor) -> Tensor:
        return self.causal_lm.head(hidden)

    def run(self, places: Places, ids: Tensor, rows: Tensor | None = None) -> Tensor:
        placed: object = places
        if not isinstance(placed, Placed) or placed.kv.shapes != self.kv_layers:
            raise ValueError("run() needs the places of a TensorProposer with Needs(kv_layers=model.kv_layers)")
        if placed.reach > self.max_context:
            raise ValueError(f"Needs.max_context plus Needs.lookahead must be at most the model's {self.max_context}")
        if ids.numel() != (count := len(placed.rows.slots)):
            raise ValueError(f"run() needs an id for each of {count} places, not {ids.numel()}")
        rows = None if rows is None else in_range(self._kernels, rows, count)
        shape = (count if rows is None else len(rows), self.vocab_size)
        logits = torch.empty(shape, dtype=torch.float32, device=self._kernels.device)
        inputs = Inputs(in_range(self._kernels, ids, self.vocab_size), placed.rows)
        tapped = self.causal_lm.forward(inputs, placed.kv, rows, logits, tuple(placed.tapped or ()))
        if placed.tapped:
            placed.tapped.update(tapped)
        return logits


def encode_piece(tokenizer: Tokenizer, text: str, vocab_size: int) -> list[int]:
    """Tokenize a piece of a reply, adding no token and no space."""
    ids = tokenizer.encode(text, False)
    if ids and b"".join(map(tokenizer.bytes_of, ids[:64])).startswith(b" " + text.encode()[:16].rstrip(b" ")):
        # SentencePiece has put a space first, which it does not do after a character that merges with nothing.
        lead, led = tokenizer.encode("\x02", False), tokenizer.encode("\x02" + text, False)
        ids = led[len(lead) :] if led[: len(lead)] == lead else ids
    return [token for token in ids if token < vocab_size]
