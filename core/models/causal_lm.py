"""The interface that the model runner needs of a model, and kernel calls that allocate their own outputs."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from forerun.core.attention.buffers import Inputs
from forerun.core.attention.kv_cache import PagedKV
from forerun.kernels.interface import Kernels, KVShape, Matrix, Norm


class CausalLM(ABC):
    """A language model that runs ragged batches on the paged KV cache."""

    kv_layers: tuple[KVShape, ...]
    vocab_size: int
    hidden_size: int  # of the input embeddings
    num_layers: int
    takes_embeddings = True
    capturable = False  # a CUDA graph can hold `forward`

    @abstractmethod
    def forward(
        self, inputs: Inputs, kv: PagedKV, logit_rows: Tensor | None, logits: Tensor, taps: tuple[int, ...] = ()
    ) -> dict[int, Tensor]:
        """Run a ragged batch. Writes the float32 `logits` of `logit_rows`, or of all rows.

        Returns each tap's [T, width] states, which the next pass may overwrite.
        """

    def copy_state(self, kv: PagedKV, source: int, target: int) -> None:
        """Copy the recurrent state at one place of `kv.states` to another, on every rank."""
        assert kv.states
        kv.states.copy(source, target)

    @abstractmethod
    def embed(self, ids: Tensor, raw: bool = False) -> Tensor: ...

    @abstractmethod
    def final_norm(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor: ...


def is_customised(module: torch.nn.Module) -> bool:
    """A subclass, a wrapped layer or a user's hook may compute anything, so such a module keeps its own code."""
    parts = (type(module), *module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all(str(getattr(part, "__module__", "")).startswith(("torch.", "transformers.")) for part in parts)


def as_rows(kernels: Kernels, x: Tensor, width: int) -> Tensor:
    if x.shape[-1] != width:
        raise ValueError(f"expected rows of width {width}, not {x.shape[-1]}")
    return x.to(kernels.device, kernels.dtype).reshape(-1, width).contiguous()


def look_up(kernels: Kernels, matrix: Matrix, ids: Tensor) -> Tensor:
    """`kernels.lookup`, into a new tensor."""
    out = torch.empty(len(ids), matrix.inputs, dtype=kernels.dtype, device=kernels.device)
    kernels.lookup(matrix, ids, out)
    return out


def normalise(kernels: Kernels, x: Tensor, norm: Norm, delta: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`kernels.add_rms_norm` on any layout of `x`, into new tensors: the sum, and its norm."""
    rows = as_rows(kernels, x, len(norm.weight))
    total, out = torch.empty_like(rows), torch.empty_like(rows)
    delta = None if delta is None else as_rows(kernels, delta.expand_as(x), x.shape[-1])
    kernels.add_rms_norm(rows, delta, norm, total, out)
    return total.view(x.shape), out.view(x.shape)


def multiply(kernels: Kernels, x: Tensor, matrix: Matrix, dtype: torch.dtype | None = None) -> Tensor:
    """`kernels.linear` on any layout of `x`, into a new tensor. Logits ask for float32, as 16 bits would make ties."""
    rows = as_rows(kernels, x, matrix.inputs)
    out = rows.new_empty(len(rows), matrix.outputs, dtype=dtype)
    kernels.linear(rows, matrix, out)
    return out.view(*x.shape[:-1], matrix.outputs)
