"""A mixture of gated experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from forerun.core.errors import ModelError
from forerun.core.models.native.architecture import Layer
from forerun.core.models.native.forward import Pass
from forerun.core.models.native.layers.expert_tensors import DOWN, GATE, UP, ExpertTensors
from forerun.core.models.native.layers.mlp import Mlp
from forerun.core.models.native.loader import Loader
from forerun.core.models.shard import WHOLE, divide_outputs
from forerun.kernels.interface import Activation, ExpertMatrices, Matrix
from forerun.kernels.routing import Clamp, Router, Routes


class RoutedRun(Protocol):
    """A `Run` whose router may read something other than the experts do."""

    def __call__(self, step: Pass, x: Tensor, out: Tensor, routed_by: Tensor | None = None, /) -> None: ...


@dataclass(frozen=True)
class Experts(Layer):
    """Each row's `top_k` of `count` MLPs, weighted by a router. Every rank routes, and has some of each expert."""

    count: int
    top_k: int
    width: int
    router: str = "gate"
    sigmoid: bool = False  # this and the next are as in `Router`
    renormalise: bool = True
    scale: float = 1.0  # of the routed experts' sum
    selection_bias: str | None = None  # this and the next name a tensor that has a number for each expert
    expert_scales: str | None = None
    activation: Activation = "silu"
    shared_width: int = 0  # of one more MLP, which every row takes, weighted by a sigmoid of its own
    bias: bool = False  # of the router and the experts
    clamp: Sequence[float] | None = None  # a `Clamp`, in the place of `activation`
    interleaved: bool = False  # as in `ExpertTensors`

    has_experts = True

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise ModelError(f"the model's config gives each token {self.top_k} of {self.count} experts; correct it")

    @property
    def _shared(self) -> Mlp:
        return Mlp(f"{self.name}.shared_expert", self.shared_width, activation=self.activation)

    @property
    def most_ranks(self) -> int:
        return min(self.width, self.shared_width or self.width)

    def weights(self, hidden: int, rank: int, ranks: int) -> int:
        inner, outputs = (len(divide_outputs(count, ranks)[rank]) for count in (self.width, hidden))
        return self.count * ((2 * inner + 1) * hidden + outputs * self.width) + self._shared.weights(
            hidden, rank, ranks
        )

    def _stored_name(self, source: Any) -> str:
        """Mixtral's files keep an older name than its modules have."""
        older = f"{self.name.removesuffix('mlp')}block_sparse_moe"
        return older if source and f"{older}.{self.router}.weight" in source.reader.stored else self.name

    def _load_router(self, loader: Loader, name: str) -> tuple[Matrix, Router]:
        """The matrix ends with the shared expert's gate. It is never rounded, as a small error changes the choice."""
        kernels, everywhere = loader.kernels, loader.everywhere(self.count)

        def matrix(module: str, outputs: int) -> Tensor:
            shape, parts = (outputs, loader.hidden_size), loader.everywhere(outputs)
            return loader.shard.deal(lambda: loader.source.reader.tensor(f"{name}.{module}.weight", shape), parts)

        def vector(own: str) -> Tensor:
            return loader.in_float32(loader.vector(f"{name}.{own}", everywhere))

        weights = [matrix(self.router, self.count), *([matrix("shared_expert_gate", 1)] if self.shared_width else [])]
        bias = torch.nn.functional.pad(vector(f"{self.router}.bias"), (0, len(weights) - 1)) if self.bias else None
        scales = vector(self.expert_scales) if self.expert_scales else torch.ones(self.count, device=kernels.device)
        selection = vector(self.selection_bias) if self.selection_bias else None
        router = Router(self.sigmoid, self.renormalise, selection, scales.float() * self.scale)
        return kernels.pack(torch.cat(weights), bias), router

    def _load_experts(self, loader: Loader, name: str, parts: Sequence[int], outputs: int) -> ExpertMatrices:
        """Fuse some parts of each expert. Only one expert is unpacked at a time."""
        sizes = (self.count, self.width, loader.hidden_size)
        stored = loader.source and ExpertTensors(loader.source.reader, f"{name}.experts", *sizes, self.interleaved)

        def deal(kind: str, expert: int) -> list[Any]:
            def read(part: int) -> Any:
                return getattr(stored, kind)(expert, part)

            return [loader.shard.deal(partial(read, part), loader.divide(outputs)) for part in parts]

        def pack(expert: int) -> Matrix:
            return loader.kernels.pack_fused(
                deal("weight", expert), torch.cat(deal("bias", expert)) if self.bias else None
            )

        return loader.kernels.pack_experts([pack(expert) for expert in range(self.count)])

    def _routes(self, step: Pass) -> Routes:
        experts, places, rows = (step.buffer(name, self.top_k, torch.int64) for name in ("experts", "places", "rows"))
        weights, tiles = (
            step.buffer("shares", self.top_k, torch.float32),
            step.buffer("tiles", 4 * self.top_k, torch.int64),
        )
        return Routes(experts, weights, places, rows.flatten(), tiles.flatten())

    def load(self, loader: Loader) -> RoutedRun:
        name, hidden_size = self._stored_name(loader.source), loader.hidden_size
        inner, hidden = loader.divide(self.width), loader.divide(hidden_size)
        scorer, router = self._load_router(loader, name)
        gate_up = self._load_experts(loader, name, (GATE, UP), self.width)
        down = self._load_experts(loader, name, (DOWN,), hidden_size)
        run_shared = self._shared.load(loader) if self.shared_width else None
        gating, columns = Clamp(*self.clamp) if self.clamp else self.activation, hidden[loader.shard.rank]

        def run(step: Pass, x: Tensor, out: Tensor, routed_by: Tensor | None = None, /) -> None:
            def by_place(name: str, width: int) -> Tensor:
                return step.buffer(f"experts' {name}", self.top_k * width).view(-1, width)

            kernels, routes = step.kernels, self._routes(step)
            logits = step.buffer("router", scorer.outputs, torch.float32)
            kernels.linear(x if routed_by is None else routed_by, scorer, logits)
            kernels.route(logits[:, : self.count], router, step.rows.seen, routes)
            activated, results = by_place("activated", self.width), by_place("results", down.outputs)
            own = activated if step.shard is WHOLE else by_place("own", gate_up.outputs // 2)
            kernels.gated_expert_linear(x, gate_up, routes, gating, by_place("gate_up", gate_up.outputs), own)
            step.shard.gather(own, inner, activated)
            kernels.expert_linear(activated, False, down, routes, results)
            shared = gate = None
            if run_shared:
                run_shared(step, x, whole := step.buffer("shared expert", hidden_size))
                shared, gate = whole[:, columns.start : columns.stop], logits[:, self.count :]
            kernels.combine_experts(results, routes, shared, gate, own := step.own(out, hidden))
            step.shard.gather(own, hidden, out)

        return run
