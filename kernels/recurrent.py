"""The data of layers that carry state from row to row: Gated DeltaNet and short convolutions.

A slot's state *lags*. It has taken in ("folded") only entries that no later pass can take back, and the inputs of the
entries since then wait in a ring. A pass folds what has become final, and works out the rest on copies. So a draft
needs no undoing, and a short pass may be run again.
"""

from dataclasses import dataclass

from torch import Tensor

L2_EPS = 1e-6  # under the root, when a query or a key is scaled to length 1


@dataclass(frozen=True)
class StateLayer:
    """One recurrent layer's storage. Only the strides between slots, and between a ring's rows, are free.

    A segment that starts at its FIRST entry starts from zeros. One with committed rows folds all entries but its last
    `unfolded` committed ones and its nodes; one without folds nothing. Rows in the block table's last slot are padding.
    """

    states: Tensor  # [slots, heads, key_dim * value_dim] float32, both dims rounded up to 16; in the back end's order
    ring: Tensor  # [slots, R, channels] the inputs of entry e are in row e % R; slots lie R rows apart
    folded: Tensor  # [slots] the entry that each state has reached
    unfolded: int


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself."""

    taps: Tensor  # [length, channels] float32, contiguous; the last is for the row itself
    bias: Tensor | None = None  # [channels] float32


@dataclass(frozen=True)
class DeltaRule:
    """A Gated DeltaNet (Yang et al., arXiv 2412.06464). Each key head serves a run of consecutive value heads.

    A row's inputs are its queries, keys and values, which pass through the convolution and SiLU, and then b and a for
    each value head. q and k are scaled to length 1, and q by key_dim ** -0.5. Then, for a state S [key_dim, value_dim]:

        S *= exp(rate * softplus(a + dt_bias));  S += outer(k, sigmoid(b) * (v - k @ S));  result = q @ S
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: Tensor  # as a `Convolution`'s
    rates: Tensor  # [value_heads] float32, negative
    dt_bias: Tensor  # [value_heads] float32
    norm: Tensor  # [value_dim] float32: the weight of an RMS norm over each head's result
    eps: float
