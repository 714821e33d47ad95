"""The operations that every kernel back end provides, and the data they share.

T is a number of rows (token positions in one pass), R a number of logit rows and V the vocabulary's size. Indices are
int64. A tensor's last axis is contiguous; its other strides are free unless noted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 16  # cache entries in a page


@dataclass(frozen=True)
class KVShape:
    """The size of one attention layer's keys and values."""

    heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class KVLayer:
    """One layer's pages. Only the stride between pages is free."""

    keys: Tensor  # [pages, heads, key_dim, BLOCK]: transposed, so that a page's scores are one matrix product
    values: Tensor  # [pages, heads, BLOCK, value_dim rounded up to a multiple of 16]


@dataclass(frozen=True)
class Rows:
    """Where each row of a pass writes its key, and which keys it sees.

    An *entry* is an index into a request's cache. It equals the position, except for the nodes of a tree. A row sees
    the entries `first <= e < seen`, and then entry `seen + j` wherever `tree[j]` is set.
    """

    slots: Tensor  # [T] the request's row of `block_table`
    positions: Tensor  # [T]
    entries: Tensor  # [T]
    first: Tensor  # [T]
    seen: Tensor  # [T]
    tree: Tensor  # [T, W] bool, contiguous; W is 0 where no tree can occur
    block_table: Tensor  # [slots, pages per request], contiguous


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, in the layout of the back end that packed them."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class Rotary:
    """Half-split rotary embedding, after an optional norm over each head."""

    table: Tensor  # [positions, head_dim] float32, contiguous: the cosines, then the sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Scoring:
    """How a layer turns query-key products into attention weights."""

    scale: float
    window: int | None = None  # a row sees keys fewer than this many positions away
    softcap: float | None = None
    sinks: Tensor | None = None  # [query heads] logits that join the softmax and carry no value


@dataclass(frozen=True)
class Noise:
    """The key of each row's random numbers; `forerun.kernels.noise` defines them."""

    seeds: Tensor  # [R]
    positions: Tensor  # [R]
    streams: Tensor  # [R]


class Kernels(ABC):
    """One back end, for one engine. Model operations write into `out`, so that a pass can be replayed."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of activations and the KV cache

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Return a way to run `operations` many times. They may only call model operations, on fixed tensors."""
        return operations

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Copy `weight` [outputs, inputs] to the device, keeping its dtype."""

    @abstractmethod
    def lookup(self, matrix: Matrix, ids: Tensor, out: Tensor) -> None:
        """out[t] = weight[ids[t]], so that a tied embedding needs no second copy."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = x @ weight.T + bias."""

    @abstractmethod
    def add_norm(self, x: Tensor, delta: Tensor | None, norm: Norm, total: Tensor, out: Tensor) -> None:
        """total = x + delta, and out = norm(total). `total` may be `x`."""

    @abstractmethod
    def gated_silu(self, x: Tensor, out: Tensor) -> None:
        """out = silu(first half of x) * second half."""

    @abstractmethod
    def rotate_and_store(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotary: Rotary | None, layer: KVLayer, rows: Rows
    ) -> None:
        """Rotate queries and keys in place, then write keys and values to the cache. Each is [T, heads, dim]."""

    @abstractmethod
    def attend(self, queries: Tensor, layer: KVLayer, rows: Rows, scoring: Scoring, out: Tensor) -> None:
        """Paged grouped-query attention from [T, heads, key_dim] to [T, heads, value_dim]."""

    @abstractmethod
    def truncate(self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        """Apply each row's temperature, min-p, top-k (0 keeps all) and top-p in place. Ties at a cut are kept."""

    @abstractmethod
    def pick(self, logits: Tensor, greedy: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Each row's argmax, after Gumbel noise unless it is greedy; and whether the row is a distribution at all.

        A row with NaN, with +inf, or with only -inf is not; its token is 0.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log-sum-exp, and the number of its logits that are at least its token's."""

    @abstractmethod
    def follow(self, tokens: Tensor, parents: Tensor, lengths: Tensor, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The longest path of each draft [B, N] along which every node equals the pick [B, N + 1] before it.

        Returns the path's nodes [B, N], padded with 0, its length [B], and the pick that follows it [B].
        """
