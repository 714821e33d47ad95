"""Our own decoder for Llama, Mistral, Qwen2 and Qwen3, built from the kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from forerun.core.attention.buffers import Inputs, overlay
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.device.hardware import zeros
from forerun.core.loader.checkpoint import Checkpoint
from forerun.core.loader.files import with_progress
from forerun.core.loader.weights import EMBEDDING, HEAD, Weights, head_dim
from forerun.core.models.causal_lm import CausalLM, is_customised, look_up, multiply, normalise
from forerun.core.models.positions import rotary_table
from forerun.kernels.interface import AttentionMetadata, Kernels, KVShape, Matrix, Norm, Rotary, Scoring

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_RECORDINGS = 64  # passes of different sizes that are kept ready to replay


def is_supported(checkpoint: Checkpoint) -> bool:
    config, module = checkpoint.config, checkpoint.module
    return (
        config.model_type in _FAMILIES
        and config.hidden_act == "silu"
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and getattr(config, "is_causal", True)
        and (module is None or not any(map(is_customised, module.modules())))
    )


@dataclass(frozen=True)
class _Layer:
    attention_norm: Norm
    qkv: Matrix
    rotary: Rotary
    scoring: Scoring
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


def _window(config: Any, index: int) -> int | None:
    if config.model_type == "mistral" or (
        config.model_type != "llama" and config.layer_types[index] == "sliding_attention"
    ):
        return config.sliding_window
    return None


def _load_layer(weights: Weights, config: Any, index: int, table: Tensor) -> _Layer:
    attention, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
    head_norms = [weights.norm(name) for name in (f"{attention}.q_norm", f"{attention}.k_norm") if weights.has(name)]
    return _Layer(
        attention_norm=weights.norm(f"layers.{index}.input_layernorm"),
        qkv=weights.matrix(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
        rotary=Rotary(table, *head_norms),
        scoring=Scoring(head_dim(config) ** -0.5, _window(config, index)),
        output=weights.matrix(f"{attention}.o_proj"),
        mlp_norm=weights.norm(f"layers.{index}.post_attention_layernorm"),
        gate_up=weights.matrix(f"{mlp}.gate_proj", f"{mlp}.up_proj"),
        down=weights.matrix(f"{mlp}.down_proj"),
    )


class LlamaModel(CausalLM):
    capturable = True

    def __init__(self, checkpoint: Checkpoint, dtype: str, kernels: Kernels, max_context: int, max_rows: int) -> None:
        config, weights = checkpoint.config, Weights(checkpoint, dtype, kernels)
        dim, inner = head_dim(config), config.intermediate_size
        self.vocab_size, self.hidden_size = config.vocab_size, config.hidden_size
        self.num_layers = config.num_hidden_layers
        self.kv_layers = (KVShape(config.num_key_value_heads, dim, dim),) * self.num_layers
        self._kernels, self._max_rows = kernels, max_rows
        self._heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]

        # The largest tensors go first, while a passing second copy of one cannot raise the peak.
        tied = config.tie_word_embeddings and weights.head_is_embedding()
        self._embedding = weights.matrix(EMBEDDING)
        self._head = self._embedding if tied else weights.matrix(HEAD)
        self._norm = weights.norm("norm")
        table = rotary_table(config, dim, max_context).to(kernels.device)
        indices = with_progress(range(self.num_layers), f"Loading {checkpoint.name}")
        self._layers = [_load_layer(weights, config, index, table) for index in indices]

        qkv, attended = sum(self._heads) * dim, self._heads[0] * dim
        self._widths = {
            "qkv": qkv,
            "attended": attended,
            "gate_up": 2 * inner,
            "activated": inner,
            "logits": self.vocab_size,
        }
        self._buffers: dict[tuple[str | int, int], Tensor] = {}

    def _buffer(self, name: str | int, count: int, planned: int | None = None) -> Tensor:
        """Recordings and graphs hold a buffer's address, so a larger pass than was planned for gets a new one."""
        planned = planned or self._max_rows
        key = (name, planned if count <= planned else 1 << (count - 1).bit_length())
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
            key = (self, count, taps, inputs.rows.slots.data_ptr())
            self._replay(kv.recordings, key, lambda: self._run(inputs.rows, kv, tapped))
        normed = self._buffer("normed", count)
        normed = normed if logit_rows is None else normed.index_select(0, logit_rows)
        if logits.dtype == normed.dtype:
            self._kernels.linear(normed, self._head, logits)
        else:
            # Made inside a graph, this would stay in its pool once for every size of pass.
            narrow = self._buffer("logits", len(normed), planned=1)
            self._kernels.linear(normed, self._head, narrow)
            logits.copy_(narrow)
        return tapped

    def _replay(self, recordings: dict[Any, Callable[[], None]], key: Any, operations: Callable[[], None]) -> None:
        recordings[key] = replay = recordings.pop(key, None) or self._kernels.record(operations)
        if len(recordings) > _RECORDINGS:
            del recordings[next(iter(recordings))]
        replay()

    def _run(self, rows: AttentionMetadata, kv: PagedKV, tapped: dict[int, Tensor]) -> None:
        kernels, count = self._kernels, len(rows.slots)
        residual, normed, delta = (self._buffer(name, count) for name in ("residual", "normed", "delta"))
        qkv, attended, gate_up, activated = (
            self._buffer(name, count) for name in ("qkv", "attended", "gate_up", "activated")
        )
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
            kernels.linear(normed, layer.gate_up, gate_up)
            kernels.silu_and_mul(gate_up, activated)
            kernels.linear(activated, layer.down, delta)
        kernels.add_rms_norm(residual, delta, self._norm, tapped.get(self.num_layers, residual), normed)

    def embed(self, ids: Tensor, raw: bool = False) -> Tensor:
        return look_up(self._kernels, self._embedding, ids)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return normalise(self._kernels, hidden, self._norm)[1]

    def head(self, hidden: Tensor) -> Tensor:
        return multiply(self._kernels, hidden, self._head)
