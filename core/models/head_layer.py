"""A decoder layer in pieces, so that a head can wire it its own way."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from forerun.core.attention.buffers import Places
from forerun.core.models.causal_lm import as_rows, multiply, normalise
from forerun.core.models.loaded import Placed
from forerun.kernels.interface import ENTRY, AttentionMetadata, Kernels, KVLayer, KVShape, Matrix, Norm, Rotary, Scoring


@dataclass(frozen=True)
class HeadLayer:
    """A head's decoder layer, made by `HeadLoader.layer`. Its methods work on [T, width] rows, one to a place."""

    _kernels: Kernels
    _index: int  # among the proposer's KV layers
    _shape: KVShape
    _input_norm: Norm
    _queries: Matrix
    _keys_and_values: Matrix
    _rotary: Callable[[int], Rotary]  # for positions up to a limit
    _output: Matrix
    _mlp_norm: Norm
    _gate_and_up: Matrix
    _down: Matrix
    _window: int | None
    _causal: bool
    _anchored: bool
    _activation: str = "silu"
    _scale: float | None = None  # of the scores, if it is not the usual one
    _post_norms: tuple[Norm, ...] = ()  # of the attention's and the MLP's results, if it has them
    _scalar: float = 1.0  # of its output

    def __call__(self, x: Tensor, places: Places) -> Tensor:
        """Run the whole layer in the ordinary pre-norm order."""
        return self.feed_forward(x, self.attend(self.input_norm(x), places))

    def input_norm(self, x: Tensor) -> Tensor:
        return normalise(self._kernels, x, self._input_norm)[1]

    def store(self, x: Tensor, places: Places) -> None:
        """Cache the keys and values of `x`, without attending."""
        self._store(x, places, None)

    def attend(self, x: Tensor, places: Places) -> Tensor:
        """Cache the keys and values of `x`, attend, and project the result."""
        queries = multiply(self._kernels, x, self._queries).unflatten(1, (-1, self._shape.key_dim))
        placed, pages = self._store(x, places, queries)
        scoring = Scoring(self._scale or self._shape.key_dim**-0.5, None if self._anchored else self._window)
        attended = torch.empty_like(queries)
        self._kernels.paged_attention(queries, pages, self._visible(placed), scoring, attended)
        return self._post_norm(0, multiply(self._kernels, attended.flatten(1), self._output))

    def feed_forward(self, residual: Tensor, attended: Tensor) -> Tensor:
        """Add `attended` to `residual`, then add the MLP's output for the norm of that sum."""
        total, normed = normalise(self._kernels, residual, self._mlp_norm, attended)
        total = total + self.mlp(normed)
        return total if self._scalar == 1 else total * self._scalar

    def mlp_norm(self, x: Tensor) -> Tensor:
        return normalise(self._kernels, x, self._mlp_norm)[1]

    def mlp(self, x: Tensor) -> Tensor:
        """The gated MLP alone, without the norm before it or the residual."""
        rows = as_rows(self._kernels, x, self._gate_and_up.inputs)
        both, activated = (rows.new_empty(len(rows), n * self._down.inputs) for n in (2, 1))
        if self._activation == "silu":
            self._kernels.gated_linear(rows, self._gate_and_up, both, activated)
        else:
            self._kernels.linear(rows, self._gate_and_up, both)
            gates, values = both.chunk(2, 1)
            if self._activation == "gelu":  # the kernels have only its approximation by tanh
                activated = functional.gelu(gates) * values
            else:
                self._kernels.activate_and_mul(gates, values, "gelu", activated)
        return self._post_norm(1, multiply(self._kernels, activated, self._down)).view(x.shape)

    def _post_norm(self, index: int, x: Tensor) -> Tensor:
        return normalise(self._kernels, x, self._post_norms[index])[1] if self._post_norms else x

    def _store(self, x: Tensor, places: Places, queries: Tensor | None) -> tuple[Placed, KVLayer]:
        placed: object = places
        if not isinstance(placed, Placed) or placed.kv.shapes[self._index : self._index + 1] != (self._shape,):
            raise ValueError("a head's layer needs the places of a TensorProposer with Needs(kv_layers=head.kv_layers)")
        if x.shape[:-1] != (count := len(placed.rows.slots),):
            raise ValueError(f"a head's layer needs a row for each of {count} places, not {list(x.shape)}")
        both = multiply(self._kernels, x, self._keys_and_values)
        keys, *rest = both.unflatten(1, (-1, self._shape.heads, self._shape.key_dim)).unbind(1)
        values = rest[0] if rest else keys.clone()
        pages = placed.kv.layers[self._index]
        queries = keys.clone() if queries is None else queries  # the kernel always rotates some
        self._kernels.rotate_and_store(queries, keys, values, self._rotary(placed.reach), pages, placed.rows)
        return placed, pages

    def _visible(self, placed: Placed) -> AttentionMetadata:
        rows = placed.rows if self._causal else dataclasses.replace(placed.rows, seen=placed.rows.ends)
        if self._anchored and self._window is not None:
            if not placed.block:
                raise ValueError("a layer with an anchored window attends only at places from Frontier.place")
            oldest = (rows.segments[:, ENTRY, None] - self._window).expand(-1, placed.block).flatten()
            rows = dataclasses.replace(rows, first=rows.first.maximum(oldest).minimum(rows.seen))
        return rows
