"""The operations that every kernel back end provides, and the data they share.

T is a number of rows (token positions in one pass), R a number of logit rows, B a number of requests, N the most nodes
in a draft and V the vocabulary's size. Indices are int64. A tensor's last axis is contiguous; its other strides are
free unless noted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self, get_args

import torch
from torch import Tensor

from forerun.kernels.quantised import Coding, Quantised, Weight, join_outputs
from forerun.kernels.recurrent import Convolution, DeltaRule, StateLayer
from forerun.kernels.routing import Clamp, Router, Routes

BLOCK = 16  # cache entries in a page

# The columns of `AttentionMetadata.segments`. A segment is one request's SIZE rows from ROW on: first COUNT committed
# positions from ENTRY on, then draft nodes that follow them, then padding. FIRST is the entry of position 0.
ROW, SIZE, SLOT, ENTRY, COUNT, FIRST = range(6)
COLUMNS = 6

Activation = Literal["silu", "gelu", "sigmoid"]  # GELU in its tanh form
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)


@dataclass(frozen=True)
class KVShape:
    """The size of one attention layer's keys and values."""

    heads: int
    key_dim: int
    value_dim: int
    window: int | None = field(default=None, compare=False)  # as in `Scoring`; a target frees the pages behind it


@dataclass(frozen=True, kw_only=True)
class StateShape(KVShape):
    """The size of a recurrent layer, which takes no pages. Each head has a state of [key_dim, value_dim]."""

    channels: int  # the inputs that are kept of a row
    history: int  # the earlier rows that its convolution reads


@dataclass(frozen=True)
class KVLayer:
    """One layer's pages. Only the stride between pages is free."""

    keys: Tensor  # [pages, heads, key_dim, BLOCK]: transposed, so that a page's scores are one matrix product
    values: Tensor  # [pages, heads, BLOCK, value_dim rounded up to a multiple of 16]


@dataclass(frozen=True)
class Pages:
    """Every layer's pages at once. Number i of entry e of a page lies at `starts[i] + e * steps[i]` in its row."""

    data: Tensor  # [pages, numbers], contiguous
    starts: Tensor
    steps: Tensor
    block_table: Tensor


@dataclass(frozen=True)
class DraftTensors:
    """A draft for each request. Entries past `lengths` are padding: any token, and any parent from -1 to N - 1."""

    lengths: Tensor  # [B], contiguous
    tokens: Tensor | None = None  # [B, N]
    parents: Tensor | None = None  # [B, N]: an earlier node, or -1; None for chains


@dataclass(frozen=True)
class AttentionMetadata:
    """Where each row of a pass writes its key, and which keys it sees.

    An *entry* is an index into a request's cache. It equals the position, except for the nodes of a tree. A row sees
    the entries `first <= e < seen`, and then entry `seen + j` wherever `tree[j]` is set. Padding has `seen` 0 and the
    table's last slot, so it sees nothing and writes only to the scratch page.
    """

    segments: Tensor  # [B, COLUMNS], contiguous; together they cover the T rows, in order
    slots: Tensor  # [T] the request's row of `block_table`
    positions: Tensor  # [T]
    entries: Tensor  # [T]
    first: Tensor  # [T]
    seen: Tensor  # [T]
    ends: Tensor  # [T] what `seen` would be if the row saw its whole segment
    tree: Tensor  # [T, W] bool, contiguous; W is 0 where no tree can occur
    block_table: Tensor  # [slots + 1, pages per request], contiguous
    branching: bool = True  # if not, `tree` holds nothing, so a kernel need not read it


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, in the layout of the back end that packed them."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int


@dataclass(frozen=True, kw_only=True)
class QuantisedMatrix(Matrix):
    """A `Quantised`, packed. `data` holds its codes."""

    coding: Coding
    groups: Quantised  # its other tensors, also in the back end's layout


@dataclass(frozen=True, kw_only=True)
class MixedMatrix(Matrix):
    """Fused matrices that are stored in different ways. `data` is empty, and each part has its own bias."""

    parts: tuple[Matrix, ...]


def parts_of(matrix: Matrix, out: Tensor) -> Iterator[tuple[Matrix, Tensor]]:
    """Yield each part of a matrix that may be mixed, with its columns of `out`."""
    if isinstance(matrix, MixedMatrix):
        yield from zip(matrix.parts, out.split([part.outputs for part in matrix.parts], 1), strict=True)
    else:
        yield matrix, out


@dataclass(frozen=True)
class Stack:
    """Matrices of different experts that are stored alike, and give the same outputs."""

    start: int  # the first of those outputs
    matrices: Mapping[int, Matrix]  # by expert
    table: Tensor | None = None  # where a kernel finds each expert's, in the layout of the back end


@dataclass(frozen=True)
class ExpertMatrices:
    """A matrix for each of `count` experts. One stack holds them all, unless they are stored in different ways."""

    stacks: tuple[Stack, ...]
    count: int
    outputs: int


@dataclass(frozen=True)
class Norm:
    """An RMS norm. The normed values are rounded to the dtype of `weight`, which may be float32, before it applies."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class Rotary:
    """Half-split rotary embedding of as much of each head as the table is wide, after an optional norm over it all."""

    table: Tensor  # [positions, width] float32, contiguous: the cosines, then the sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None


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


def strided(table: Tensor | None) -> tuple[Tensor | None, int]:
    """Return an optional table and the stride between its rows, to pass to a kernel."""
    return table, 0 if table is None else table.stride(0)


def by_head(*tensors: Tensor | None) -> list[Tensor | int | None]:
    """List each optional [T, heads, dim] with the strides between its rows and its heads. [T, dim] is one head."""
    return [word for x in tensors for word in (*strided(x), x.stride(1) if x is not None and x.dim() == 3 else 0)]


def head_norms(rotary: Rotary | None) -> list[Tensor | float | None]:
    """List the weight and the epsilon of the queries' norm, the keys' and the values', to pass to a kernel."""
    norms = (rotary.query_norm, rotary.key_norm, rotary.value_norm) if rotary else (None, None, None)
    return [word for norm in norms for word in ((norm.weight, float(norm.eps)) if norm else (None, 0.0))]


def noise_keys(noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
    return noise.seeds.contiguous(), noise.positions.contiguous(), noise.streams.contiguous()


def cdiv(count: int, size: int) -> int:
    """Divide, rounding up."""
    return -(-count // size)


class Kernels(ABC):
    """The kernel back end of one engine. Model operations write into `out`, so that a pass can be replayed."""

    capturable = False  # no operation makes the host wait for a value, so a CUDA graph can hold any of them

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.kv_dtype = dtype  # of activations, and of the KV cache

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Return a way to run `operations` many times. They may only call model operations, on fixed tensors."""
        return operations

    def rounding_to(self, bits: Literal[4, 8]) -> Self | None:
        """Return a back end like this one whose `pack` rounds floats, or None if that would not be faster."""
        return None

    rounds_to_4_bits = False  # whether `in_4_bits` ever makes a copy

    def in_4_bits(self, matrix: Matrix, importance: Tensor) -> Matrix:
        """Return a copy for `linear` alone, whose error is least on the inputs of most `importance`; or the matrix."""
        return matrix

    def top(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's `count` likeliest tokens, best first, and their probabilities, which are 0 in an invalid row."""
        best = logits.topk(count)
        return best.indices, (best.values - logits.logsumexp(1, keepdim=True)).exp().nan_to_num(0)

    @abstractmethod
    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Copy `weight` [outputs, inputs] to the device, keeping its dtype or its size."""

    def pack_fused(self, weights: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        """Pack matrices that have the same inputs as one, with their outputs in order. It is not for `lookup`."""
        runs = join_outputs(weights)
        if len(runs) == 1:
            return self.pack(runs[0], bias)
        sizes = [len(run) for run in runs]
        parts = tuple(map(self.pack, runs, [None] * len(runs) if bias is None else bias.split(sizes)))
        return MixedMatrix(parts[0].data[:0], None, sum(sizes), parts[0].inputs, parts=parts)

    def pack_experts(self, matrices: Sequence[Matrix]) -> ExpertMatrices:
        """Take over each expert's packed matrix. They have one shape, and either all or none have a bias."""
        members: dict[tuple[int, int, object], dict[int, Matrix]] = {}
        for expert, matrix in enumerate(matrices):
            start = 0
            for part in matrix.parts if isinstance(matrix, MixedMatrix) else (matrix,):
                kind = (
                    (part.coding, part.groups.order is None) if isinstance(part, QuantisedMatrix) else part.data.dtype
                )
                members.setdefault((start, part.outputs, kind), {})[expert] = part
                start += part.outputs
        stacks = (self._index(Stack(key[0], alike), len(matrices)) for key, alike in members.items())
        return ExpertMatrices(tuple(stacks), len(matrices), matrices[0].outputs)

    def _index(self, stack: Stack, experts: int) -> Stack:
        """Lay a stack out so that a kernel can find any expert's matrix."""
        return stack

    def first_outputs(self, matrix: Matrix, count: int) -> Matrix:
        """View the first outputs of a matrix that has no bias."""
        return replace(matrix, data=matrix.data[:count], outputs=count)

    @abstractmethod
    def prepare(self, rows: AttentionMetadata, nodes: DraftTensors | None, skip: int, ids: Tensor | None) -> None:
        """Fill in `rows` from their segments. Each segment's nodes begin with its draft's node `skip`.

        `ids` [T] holds the committed tokens, and gets the nodes' tokens, and 0 for padding.
        """

    @abstractmethod
    def lookup(self, matrix: Matrix, ids: Tensor, out: Tensor) -> None:
        """out[t] = weight[ids[t]], so that a tied embedding needs no second copy."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = x @ weight.T + bias. `out` may be float32 whatever `x` is, and then its sums are not rounded."""

    def gated_linear(self, x: Tensor, matrix: Matrix, gates: Tensor, out: Tensor) -> None:
        """`linear` into `gates`, then `silu_and_mul`. A back end that fuses the two need not write `gates`."""
        self.linear(x, matrix, gates)
        self.silu_and_mul(gates, out)

    @abstractmethod
    def add_rms_norm(
        self, x: Tensor, delta: Tensor | None, norm: Norm, total: Tensor, out: Tensor, scale: float = 1.0
    ) -> None:
        """total = (x + delta) * scale, and out = norm(total). `total` may be `x`."""

    def silu_and_mul(self, x: Tensor, out: Tensor) -> None:
        """out = silu(first half of x) * second half."""
        gates, values = x.chunk(2, 1)
        self.activate_and_mul(gates, values, "silu", out)

    @abstractmethod
    def activate_and_mul(self, gates: Tensor, values: Tensor, activation: Activation, out: Tensor) -> None:
        """out = activation(gates) * values, all [T, width] or all [T, heads, dim]. `out` may be either input."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """logits = cap * tanh(logits / cap), in place, on float32 [R, V]."""

    @abstractmethod
    def rotate_and_store(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        rotary: Rotary | None,
        layer: KVLayer,
        rows: AttentionMetadata,
    ) -> None:
        """Rotate `query` in place, and cache the rotated `key` and `value`, which may be overwritten.

        All three are [T, heads, dim], and `value` may be `key`. A layer that reads another's pages gives neither.
        """

    @abstractmethod
    def paged_attention(
        self, queries: Tensor, layer: KVLayer, rows: AttentionMetadata, scoring: Scoring, out: Tensor
    ) -> None:
        """Paged grouped-query attention from [T, heads, key_dim] to [T, heads, value_dim]. Padding gets zeros."""

    @abstractmethod
    def route(self, logits: Tensor, router: Router, seen: Tensor, routes: Routes) -> None:
        """Fill in `routes` from float32 `logits` [T, experts]. A row whose `seen` is 0 is padding."""

    @abstractmethod
    def expert_linear(self, x: Tensor, by_row: bool, matrices: ExpertMatrices, routes: Routes, out: Tensor) -> None:
        """`linear` at each place that is taken, with its expert's matrix. `x` is `by_row`, or else by place."""

    def gated_expert_linear(
        self,
        x: Tensor,
        matrices: ExpertMatrices,
        routes: Routes,
        gating: Activation | Clamp,
        gates: Tensor,
        out: Tensor,
    ) -> None:
        """`expert_linear` by row into `gates`, whose first half then gates the second. `gates` may be left alone."""
        self.expert_linear(x, True, matrices, routes, gates)
        if isinstance(gating, Clamp):
            self.clamped_swiglu(gates, gating, out)
        else:
            self.activate_and_mul(gates[:, : out.shape[1]], gates[:, out.shape[1] :], gating, out)

    @abstractmethod
    def clamped_swiglu(self, x: Tensor, clamp: Clamp, out: Tensor) -> None:
        """Apply a `Clamp` to the gates in the first half of x and the values in the second."""

    @abstractmethod
    def combine_experts(
        self, results: Tensor, routes: Routes, shared: Tensor | None, gate: Tensor | None, out: Tensor
    ) -> None:
        """Sum each row's weighted `results`, best pick first, then any sigmoid(`gate` [T, 1] float32) * `shared`."""

    @abstractmethod
    def gated_delta(
        self, x: Tensor, gates: Tensor, rule: DeltaRule, layer: StateLayer, rows: AttentionMetadata, out: Tensor
    ) -> None:
        """out = norm(the rule's results) * silu(gates). Padding gets zeros. `store_inputs` must follow."""

    @abstractmethod
    def short_convolution(
        self,
        x: Tensor,
        gates: Tensor,
        convolution: Convolution,
        layer: StateLayer,
        rows: AttentionMetadata,
        out: Tensor,
    ) -> None:
        """out = gates * convolution(first half of x * second half). Padding gets zeros. `store_inputs` must follow."""

    @abstractmethod
    def store_inputs(self, x: Tensor, layer: StateLayer, rows: AttentionMetadata) -> None:
        """End a recurrent layer's pass: put each segment's last rows in its ring, and note how far it has folded."""

    @abstractmethod
    def copy_accepted_inputs(self, ring: Tensor, segments: Tensor, path: Tensor, lengths: Tensor) -> None:
        """As `copy_accepted_kv`, in the contiguous ring [slots, R, channels] of all recurrent layers."""

    @abstractmethod
    def filter_logits(self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        """Apply each row's temperature, min-p, top-k (0 keeps all) and top-p in place. Ties at a cut are kept."""

    @abstractmethod
    def sample(self, logits: Tensor, greedy: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Each row's argmax, after Gumbel noise unless the row is greedy; and whether the row is valid.

        A row with NaN, with +inf, or with only -inf is invalid, and its token is 0.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log-sum-exp, and the number of its logits that are at least its token's."""

    @abstractmethod
    def verify_tree(self, nodes: DraftTensors, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Find each draft's longest path on which every node is the target's pick [B, N + 1] at the node's parent.

        Returns the path's nodes [B, N], padded with 0, its length [B], and the pick that follows it [B].
        """

    @abstractmethod
    def ratio_test(
        self, nodes: DraftTensors, probs: Tensor, logits: Tensor, rows: Tensor, noise: Noise, block: bool
    ) -> tuple[Tensor, Tensor]:
        """Speculative sampling of chains drawn from q, `probs` [B, N, V], against p, the softmax of `logits[rows]`.

        `rows` is [B, N + 1]. Each token is kept with probability min(1, p / q), up to the first failure (Leviathan et
        al., arXiv 2211.17192). With `block`, the longest prefix that passes as a whole is kept (Sun et al., arXiv
        2403.10444). Returns how many are kept [B], and the log of the residual [B, V] at the first that is not.
        """

    @abstractmethod
    def draw_lengths(self, lengths: Tensor, rates: Tensor, noise: Noise) -> Tensor:
        """Draw [B] lengths up to `lengths`, each above i with probability `rates[i]`. The rates must not increase."""

    @abstractmethod
    def copy_accepted_kv(self, pages: Pages, segments: Tensor, path: Tensor, lengths: Tensor) -> None:
        """In every layer, copy the entries of each path's nodes [B, N] to follow their segment's committed ones."""
