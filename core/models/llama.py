"""Our own decoder for Llama, Mistral, Qwen2 and Qwen3, built from the kernels."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.core.attention.buffers import Inputs, overlay
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.device.hardware import require_memory, zeros
from forerun.core.loader.checkpoint import Checkpoint, weight_dtype
from forerun.core.loader.files import with_progress
from forerun.core.loader.weights import RandomWeights, WeightReader, warn_of_unused
from forerun.core.models.causal_lm import CausalLM, is_customised, look_up, multiply, normalise
from forerun.core.models.positions import rotary_table
from forerun.kernels.interface import AttentionMetadata, Kernels, KVShape, Matrix, Norm, Rotary, Scoring

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_RECORDINGS = 64  # passes of different sizes that are kept ready to replay
_WAY_OUT = "it must be a whole {} language model that matches its config"


def is_supported(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return (
        config.model_type in _FAMILIES
        and config.hidden_act == "silu"
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and getattr(config, "is_causal", True)
        and (checkpoint.module is None or not any(map(is_customised, checkpoint.module.modules())))
    )


@dataclass(frozen=True)
class _Layer:
    """One decoder layer's packed weights and attention settings."""

    attention_norm: Norm
    qkv: Matrix
    rotary: Rotary
    scoring: Scoring
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


def _window(config: Any, index: int) -> int | None:
    if config.model_type.startswith("qwen"):
        return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
    return config.sliding_window if config.model_type == "mistral" else None


def _open_weights(checkpoint: Checkpoint, dtype: str, kernels: Kernels, dim: int) -> WeightReader:
    """Refuse a model whose matrices do not fit in memory, before any is downloaded."""
    config = checkpoint.config
    subject = f"model {checkpoint.name!r}"
    layer_rows = 2 * (config.num_attention_heads + config.num_key_value_heads) * dim + 3 * config.intermediate_size
    rows = config.num_hidden_layers * layer_rows + config.vocab_size * (1 if config.tie_word_embeddings else 2)
    size = rows * config.hidden_size * weight_dtype(dtype, checkpoint.stored_dtype).itemsize
    require_memory(size, kernels.device, subject, "choose a smaller model, or a 16-bit dtype")
    stored = {} if checkpoint.dummy else checkpoint.tensors()
    return WeightReader(
        subject=subject,
        if_missing=_WAY_OUT.format(config.model_type),
        if_misshapen=_WAY_OUT.format(config.model_type),
        stored={name.removeprefix("model.").removeprefix("model."): read for name, read in stored.items()},
        random=RandomWeights(checkpoint.stored_dtype, kernels.device) if checkpoint.dummy else None,
        kernels=kernels,
        dtype=dtype,
        cast_vectors=True,
    )


def _load_tables(weights: WeightReader, config: Any) -> tuple[Matrix, Matrix]:
    """Return the embedding and the output layer. Tied ones may be stored under either name, or even differ."""
    read = partial(weights.tensor, shape=(config.vocab_size, config.hidden_size))
    names = ["embed_tokens.weight", "lm_head.weight"]
    if config.tie_word_embeddings:
        names = [name for name in names if name in weights.stored] or names[:1]
        names = names[:1] if names[1:] and torch.equal(*map(read, names)) else names
    tables = [weights.pack(read(name)) for name in names]
    return tables[0], tables[-1]


def _account_for_spares(weights: WeightReader, checkpoint: Checkpoint) -> None:
    """Leave out tensors that the config has no use for, as transformers does."""
    spare = weights.unread()
    if checkpoint.module is None:
        warn_of_unused(checkpoint.name, spare)
    else:  # a module uses what it has, whatever its config says
        inside = [name for name in spare if name.startswith(("embed_tokens.", "layers.", "norm.", "lm_head."))]
        weights.refuse(inside, _WAY_OUT.format(checkpoint.config.model_type))


def _load_layer(weights: WeightReader, config: Any, dim: int, index: int, table: Tensor) -> _Layer:
    norm = partial(weights.norm, eps=config.rms_norm_eps)
    family = config.model_type
    attention, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    mlp_bias = family == "llama" and config.mlp_bias
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    head_norms = [norm(f"{attention}.{name}", dim) for name in ("q_norm", "k_norm") if family == "qwen3"]
    return _Layer(
        attention_norm=norm(f"layers.{index}.input_layernorm", hidden),
        qkv=weights.linear(hidden, qkv, attention_bias or family == "qwen2"),
        rotary=Rotary(table, *head_norms),
        scoring=Scoring(dim**-0.5, _window(config, index)),
        output=weights.linear(queries, {f"{attention}.o_proj": hidden}, attention_bias),
        mlp_norm=norm(f"layers.{index}.post_attention_layernorm", hidden),
        gate_up=weights.linear(hidden, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, mlp_bias),
        down=weights.linear(inner, {f"{mlp}.down_proj": hidden}, mlp_bias),
    )


class LlamaModel(CausalLM):
    """A Llama-style decoder that runs in fixed buffers, so that its passes can be recorded and replayed."""

    capturable = True

    def __init__(self, checkpoint: Checkpoint, dtype: str, kernels: Kernels, max_context: int, max_rows: int) -> None:
        config = checkpoint.config
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.num_layers = config.num_hidden_layers
        self.kv_layers = (KVShape(config.num_key_value_heads, dim, dim),) * self.num_layers
        self._kernels, self._max_rows = kernels, max_rows
        self._heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]

        # The largest tensors go first, while a temporary second copy of one cannot raise the peak of memory.
        weights = _open_weights(checkpoint, dtype, kernels, dim)
        self._embedding, self._head = _load_tables(weights, config)
        self._norm = weights.norm("norm", self.hidden_size, config.rms_norm_eps)
        table = rotary_table(config, dim, max_context).to(kernels.device)
        indices = with_progress(range(self.num_layers), f"Loading {checkpoint.name}")
        self._layers = [_load_layer(weights, config, dim, index, table) for index in indices]
        _account_for_spares(weights, checkpoint)

        self._widths = {  # of the buffers that are not `hidden_size` wide
            "qkv": sum(self._heads) * dim,
            "attended": config.num_attention_heads * dim,
            "gate_up": 2 * config.intermediate_size,
            "activated": config.intermediate_size,
        }
        self._buffers: dict[tuple[str | int, int], Tensor] = {}

    def _buffer(self, name: str | int, count: int) -> Tensor:
        """Recordings and graphs hold a buffer's address, so a larger pass than was planned for gets a new one."""
        key = (name, self._max_rows if count <= self._max_rows else 1 << (count - 1).bit_length())
        if key not in self._buffers:
            width = self._widths.get(str(name), self.hidden_size)
            self._buffers[key] = zeros((key[1], width), self._kernels.dtype, self._kernels.device)
        return self._buffers[key][:count]

    def forward(
        self, inputs: Inputs, kv: PagedKV, logit_rows: Tensor | None, logits: Tensor, taps: tuple[int, ...] = ()
    ) -> dict[int, Tensor]:
        count = len(inputs.ids)
        embeddings = self._buffer("residual", count)
        self._kernels.lookup(self._embedding, inputs.ids, embeddings)
        overlay(embeddings, inputs.embedded)
        tapped = {tap: self._buffer(tap, count) for tap in taps}

        if self._kernels.capturable:  # a graph records the pass; our own recording would keep stale `rows.segments`
            self._run(inputs.rows, kv, tapped)
        else:
            self._replay(inputs.rows, kv, tapped)
        normed = self._buffer("normed", count)
        normed = normed if logit_rows is None else normed.index_select(0, logit_rows)
        self._kernels.linear(normed, self._head, logits)
        return tapped

    def _replay(self, rows: AttentionMetadata, kv: PagedKV, tapped: dict[int, Tensor]) -> None:
        """Replay the kernel launches of `_run`, which are recorded the first time that a pass of this size is seen."""
        key = (self, len(rows.slots), tuple(tapped), rows.slots.data_ptr())
        replay = kv.recordings.pop(key, None) or self._kernels.record(lambda: self._run(rows, kv, tapped))
        kv.recordings[key] = replay  # put last, so that the first is the longest unused
        if len(kv.recordings) > _RECORDINGS:
            del kv.recordings[next(iter(kv.recordings))]
        replay()

    def _run(self, rows: AttentionMetadata, kv: PagedKV, tapped: dict[int, Tensor]) -> None:
        kernels = self._kernels
        buffer = partial(self._buffer, count=len(rows.slots))
        residual, normed, delta = map(buffer, ("residual", "normed", "delta"))
        qkv, attended, gate_up, activated = map(buffer, ("qkv", "attended", "gate_up", "activated"))
        queries, keys, values = qkv.unflatten(1, (sum(self._heads), -1)).split(self._heads, 1)
        attended_by_head = attended.view(queries.shape)
        for index, (layer, pages) in enumerate(zip(self._layers, kv.layers, strict=True)):
            entering = tapped.get(index, residual)
            kernels.add_rms_norm(residual, delta if index else None, layer.attention_norm, entering, normed)
            kernels.linear(normed, layer.qkv, qkv)
            kernels.rotate_and_store(queries, keys, values, layer.rotary, pages, rows)
            kernels.paged_attention(queries, pages, rows, layer.scoring, attended_by_head)
            kernels.linear(attended, layer.output, delta)
            kernels.add_rms_norm(entering, delta, layer.mlp_norm, residual, normed)
            kernels.gated_linear(normed, layer.gate_up, gate_up, activated)
            kernels.linear(activated, layer.down, delta)
        kernels.add_rms_norm(residual, delta, self._norm, tapped.get(self.num_layers, residual), normed)

    def embed(self, ids: Tensor, raw: bool = False) -> Tensor:
        return look_up(self._kernels, self._embedding, ids)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return normalise(self._kernels, hidden, self._norm)[1]

    def head(self, hidden: Tensor) -> Tensor:
        return multiply(self._kernels, hidden, self._head)
