"""The Triton back end, for CUDA. Under TRITON_INTERPRET=1 it also runs, slowly, on a CPU."""

import torch
from torch import Tensor

from forerun.kernels.interface import (
    Activation,
    AttentionMetadata,
    ExpertMatrices,
    Kernels,
    KVLayer,
    Matrix,
    MixedMatrix,
    QuantisedMatrix,
    Scoring,
    parts_of,
)
from forerun.kernels.quantised import Quantised, Weight
from forerun.kernels.routing import Clamp, Router, Routes
from forerun.kernels.triton import (
    acceptance,
    attention,
    experts,
    layers,
    linear,
    packing,
    placing,
    quantised,
    recurrent,
    sampling,
)


class TritonKernels(Kernels):
    """The Triton back end. The caller must make its CUDA device the current one.

    Unless it is `batch_invariant`, it leaves matrix products to cuBLAS, whose order of summation follows their shape.
    """

    capturable = True

    prepare = staticmethod(placing.prepare)
    copy_accepted_kv = staticmethod(placing.copy_accepted_kv)
    add_rms_norm = staticmethod(layers.add_rms_norm)
    activate_and_mul = staticmethod(layers.activate_and_mul)
    soft_cap = staticmethod(layers.soft_cap)
    rotate_and_store = staticmethod(layers.rotate_and_store)
    _index = staticmethod(experts.joined)
    clamped_swiglu = staticmethod(experts.clamped_swiglu)
    combine_experts = staticmethod(experts.combine_experts)
    gated_delta = staticmethod(recurrent.gated_delta)
    short_convolution = staticmethod(recurrent.short_convolution)
    store_inputs = staticmethod(recurrent.store_inputs)
    copy_accepted_inputs = staticmethod(recurrent.copy_accepted_inputs)
    filter_logits = staticmethod(sampling.filter_logits)
    sample = staticmethod(sampling.sample)
    score = staticmethod(sampling.score)
    top = staticmethod(sampling.top)
    verify_tree = staticmethod(acceptance.verify_tree)
    ratio_test = staticmethod(acceptance.ratio_test)
    draw_lengths = staticmethod(acceptance.draw_lengths)

    def __init__(self, device: torch.device, dtype: torch.dtype, batch_invariant: bool = True) -> None:
        super().__init__(device, dtype)
        self._batch_invariant = batch_invariant
        self.processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if isinstance(weight, Quantised):
            return packing.pack(weight, bias, self.device)
        data = weight.to(self.device, self.dtype, copy=True).contiguous()
        return Matrix(data, bias, weight.shape[0], weight.shape[1])

    def lookup(self, matrix: Matrix, ids: Tensor, out: Tensor) -> None:
        if isinstance(matrix, QuantisedMatrix):
            quantised.lookup(matrix, ids, out)
        else:
            torch.index_select(matrix.data, 0, ids, out=out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if isinstance(matrix, MixedMatrix):
            for part, columns in parts_of(matrix, out):
                self.linear(x, part, columns)
        elif isinstance(matrix, QuantisedMatrix):
            quantised.linear(x, matrix, out, False, self.processors)
        elif self._batch_invariant or out.dtype != x.dtype:  # PyTorch cannot write a wider result in place
            linear.linear(x, matrix, out, False, self.processors)
        elif matrix.bias is None:
            torch.mm(x, matrix.data.T, out=out)
        else:
            torch.addmm(matrix.bias, x, matrix.data.T, out=out)

    def gated_linear(self, x: Tensor, matrix: Matrix, gates: Tensor, out: Tensor) -> None:
        if isinstance(matrix, QuantisedMatrix):
            quantised.linear(x, matrix, out, True, self.processors)
        elif self._batch_invariant and not isinstance(matrix, MixedMatrix):
            linear.linear(x, matrix, out, True, self.processors)
        else:
            super().gated_linear(x, matrix, gates, out)

    def route(self, logits: Tensor, router: Router, seen: Tensor, routes: Routes) -> None:
        experts.route(logits, router, seen, routes, self.dtype.itemsize)

    def expert_linear(self, x: Tensor, by_row: bool, matrices: ExpertMatrices, routes: Routes, out: Tensor) -> None:
        experts.expert_linear(x, by_row, matrices, routes, None, out)

    def gated_expert_linear(
        self,
        x: Tensor,
        matrices: ExpertMatrices,
        routes: Routes,
        gating: Activation | Clamp,
        gates: Tensor,
        out: Tensor,
    ) -> None:
        if any(stack.start for stack in matrices.stacks):  # a gate is stored apart from its values
            super().gated_expert_linear(x, matrices, routes, gating, gates, out)
        else:
            experts.expert_linear(x, True, matrices, routes, gating, out)

    def paged_attention(
        self, queries: Tensor, layer: KVLayer, rows: AttentionMetadata, scoring: Scoring, out: Tensor
    ) -> None:
        attention.paged_attention(queries, layer, rows, scoring, out, self.processors)
