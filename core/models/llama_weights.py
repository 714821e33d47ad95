"""Reads a Llama-style checkpoint, and packs the share of its weights that one rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from forerun.core.device.hardware import require_memory
from forerun.core.loader.checkpoint import Checkpoint, weight_dtype
from forerun.core.loader.files import with_progress
from forerun.core.loader.weights import RandomWeights, WeightReader, warn_of_unused
from forerun.core.models.positions import rotary_table
from forerun.core.models.shard import Shard, divide_heads, divide_outputs, scaled
from forerun.kernels.interface import Kernels, KVShape, Matrix, Norm, Rotary, Scoring
from forerun.kernels.quantised import Quantised, Weight

_WAY_OUT = "it must be a whole {} language model that matches its config"
_EMBEDDING, _OUTPUT = "embed_tokens.weight", "lm_head.weight"


def _window(config: Any, index: int) -> int | None:
    if config.model_type.startswith("qwen"):
        return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
    return config.sliding_window if config.model_type == "mistral" else None


def _same(one: Weight, other: Weight) -> bool:
    if isinstance(one, Quantised) and isinstance(other, Quantised):
        pairs = zip(one.tensors().values(), other.tensors().values(), strict=True)
        return one.coding == other.coding and one.order is other.order and all(torch.equal(*pair) for pair in pairs)
    return isinstance(one, Tensor) and isinstance(other, Tensor) and torch.equal(one, other)


@dataclass(frozen=True)
class Architecture:
    """What a decoder needs of its transformers config, as plain values that can be sent to another rank."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    eps: float
    windows: Sequence[int | None]  # for each layer
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied: bool

    @classmethod
    def of(cls, config: Any) -> Self:
        family = config.model_type
        attention_bias = family in ("llama", "qwen3") and config.attention_bias
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            query_heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            eps=config.rms_norm_eps,
            windows=[_window(config, index) for index in range(config.num_hidden_layers)],
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and config.mlp_bias,
            head_norms=family == "qwen3",
            tied=config.tie_word_embeddings,
        )


class Partition:
    """Each rank's outputs of every matrix."""

    def __init__(self, sizes: Architecture, ranks: int) -> None:
        self._sizes = sizes
        self.query_heads, self.kv_heads = divide_heads(sizes.query_heads, sizes.kv_heads, ranks)
        self.queries, self.keys = scaled(self.query_heads, sizes.head_dim), scaled(self.kv_heads, sizes.head_dim)
        self.hidden = divide_outputs(sizes.hidden_size, ranks)
        self.inner = divide_outputs(sizes.intermediate_size, ranks)
        self.vocabulary = divide_outputs(sizes.vocab_size, ranks)

    def kv_layers(self, rank: int) -> tuple[KVShape, ...]:
        return (KVShape(len(self.kv_heads[rank]), *[self._sizes.head_dim] * 2),) * len(self._sizes.windows)

    def weights(self, rank: int) -> int:
        """Count the numbers in a rank's matrices."""
        sizes = self._sizes
        rows = len(self.queries[rank]) + 2 * len(self.keys[rank]) + 2 * len(self.inner[rank])
        layer = rows * sizes.hidden_size + len(self.hidden[rank]) * (self.queries[-1].stop + sizes.intermediate_size)
        tables = len(self.vocabulary[rank]) if rank else sizes.vocab_size + len(self.vocabulary[0]) * (not sizes.tied)
        return len(sizes.windows) * layer + tables * sizes.hidden_size


class Source:
    """A checkpoint's tensors, as rank 0 reads them. No other rank opens the checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: str, kernels: Kernels, max_context: int, held: int, itemsize: float
    ) -> None:
        """If the `held` numbers of `itemsize` bytes that this device is to take do not fit, none is read."""
        self._checkpoint, self._max_context = checkpoint, max_context
        self.name, self.itemsize = checkpoint.name, itemsize
        subject, way_out = f"model {self.name!r}", _WAY_OUT.format(checkpoint.config.model_type)
        require_memory(int(held * itemsize), kernels.device, subject, "choose a smaller model, or fewer bits a weight")
        stored = {} if checkpoint.dummy else checkpoint.tensors(widen_to=weight_dtype(dtype, torch.float16))
        self.reader = WeightReader(
            subject=subject,
            if_missing=way_out,
            if_misshapen=way_out,
            stored={name.removeprefix("model.").removeprefix("model."): read for name, read in stored.items()},
            random=RandomWeights(checkpoint.stored_dtype, kernels.device) if checkpoint.dummy else None,
            kernels=kernels,
            dtype=dtype,
            rounding=checkpoint.rounding,
            cast_vectors=True,
        )
        self.tables = self._tables(checkpoint.config)

    def _tables(self, config: Any) -> list[str]:
        """Name the embedding, then any other output layer. Tied ones may be stored under either name, or differ."""
        if not config.tie_word_embeddings:
            return [_EMBEDDING, _OUTPUT]
        names = [name for name in (_EMBEDDING, _OUTPUT) if name in self.reader.stored] or [_EMBEDDING]
        read = partial(self.reader.matrix, shape=(config.vocab_size, config.hidden_size), vocabulary=True)
        return names[:1] if names[1:] and _same(*map(read, names)) else names

    def rotary_table(self, head_dim: int) -> Tensor:
        return rotary_table(self._checkpoint.config, head_dim, self._max_context)

    def account_for_spares(self) -> None:
        """Leave out tensors that the config has no use for, as transformers does."""
        spare = self.reader.unread()
        if self._checkpoint.module is None:
            warn_of_unused(self.name, spare)
        else:  # a module uses what it has, whatever its config says
            inside = [name for name in spare if name.startswith(("embed_tokens.", "layers.", "norm.", "lm_head."))]
            self.reader.refuse(inside, self.reader.if_missing)


@dataclass(frozen=True)
class Layer:
    """One decoder layer's packed weights and attention settings."""

    attention_norm: Norm
    qkv: Matrix
    rotary: Rotary
    scoring: Scoring
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Weights:
    """What one rank holds. The embedding is whole on rank 0, and only there."""

    embedding: Matrix | None
    head: Matrix
    norm: Norm
    layers: list[Layer]


class Loader:
    """Asks for a model's tensors in the same order on every rank, and packs this rank's rows of each."""

    def __init__(self, sizes: Architecture, kernels: Kernels, shard: Shard, source: Source | None) -> None:
        self._sizes, self._kernels, self._shard = sizes, kernels, shard
        self._source: Any = source
        self._parts = Partition(sizes, shard.size)

    def _vector(self, name: str, parts: Sequence[range]) -> Tensor:
        return self._shard.deal(lambda: self._source.reader.tensor(name, (parts[-1].stop,)), parts)

    def _rows(self, name: str, parts: Sequence[range], inputs: int) -> Weight:
        shape = (parts[-1].stop, inputs)
        return self._shard.deal(lambda: self._source.reader.matrix(name, shape, vocabulary=name == _OUTPUT), parts)

    def _norm(self, module: str, width: int) -> Norm:
        weight = self._vector(f"{module}.weight", [range(width)] * self._shard.size)
        return Norm(weight.to(self._kernels.device, self._kernels.dtype, copy=True).contiguous(), self._sizes.eps)

    def _linear(self, prefix: str, inputs: int, bias: bool, **modules: Sequence[range]) -> Matrix:
        """Fuse linear modules into one matrix."""
        weights = [self._rows(f"{prefix}.{module}.weight", parts, inputs) for module, parts in modules.items()]
        biases = [self._vector(f"{prefix}.{module}.bias", parts) for module, parts in modules.items() if bias]
        return self._kernels.pack_fused(weights, torch.cat(biases) if bias else None)

    def _layer(self, index: int, table: Tensor) -> Layer:
        sizes, parts = self._sizes, self._parts
        attention, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
        hidden, dim = sizes.hidden_size, sizes.head_dim
        qkv = {"q_proj": parts.queries, "k_proj": parts.keys, "v_proj": parts.keys}
        head_norms = [self._norm(f"{attention}.{name}", dim) for name in ("q_norm", "k_norm") if sizes.head_norms]
        return Layer(
            attention_norm=self._norm(f"layers.{index}.input_layernorm", hidden),
            qkv=self._linear(attention, hidden, sizes.qkv_bias, **qkv),
            rotary=Rotary(table, *head_norms),
            scoring=Scoring(dim**-0.5, sizes.windows[index]),
            output=self._linear(attention, sizes.query_heads * dim, sizes.output_bias, o_proj=parts.hidden),
            mlp_norm=self._norm(f"layers.{index}.post_attention_layernorm", hidden),
            gate_up=self._linear(mlp, hidden, sizes.mlp_bias, gate_proj=parts.inner, up_proj=parts.inner),
            down=self._linear(mlp, sizes.intermediate_size, sizes.mlp_bias, down_proj=parts.hidden),
        )

    def _tables(self) -> tuple[Matrix | None, Matrix]:
        """The embedding and the output layer. If they are tied, rank 0's share of the second lies in the first."""
        sizes, source, kernels, parts = self._sizes, self._source, self._kernels, self._parts.vocabulary
        if not source:
            return None, kernels.pack(self._rows(_OUTPUT, parts, sizes.hidden_size))
        table = source.reader.matrix(source.tables[0], (sizes.vocab_size, sizes.hidden_size), vocabulary=True)
        embedding = kernels.pack(table)
        if sizes.tied:
            return embedding, kernels.first_outputs(embedding, len(self._shard.deal(lambda: table, parts)))
        table = None  # freed before the output layer is read
        return embedding, kernels.pack(self._rows(_OUTPUT, parts, sizes.hidden_size))

    def load(self, max_context: int) -> Weights:
        sizes, source = self._sizes, self._source
        # The largest tensors go first, while a temporary second copy of one cannot raise the peak of memory.
        embedding, head = self._tables()
        norm = self._norm("norm", sizes.hidden_size)
        table = self._shard.deal(lambda: source.rotary_table(sizes.head_dim), [range(max_context)] * self._shard.size)
        table = table.to(self._kernels.device)
        indices = range(len(sizes.windows))
        shown = with_progress(indices, f"Loading {source.name}") if source else indices
        layers = [self._layer(index, table) for index in shown]
        if source:
            source.account_for_spares()
        return Weights(embedding, head, norm, layers)
