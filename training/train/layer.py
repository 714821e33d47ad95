"""A decoder layer that can be trained, with the tensor names that `HeadLoader.layer` reads."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from forerun.core.api.trainer import TrainingBatch
from forerun.core.models.head_config import HeadConfig

KeysAndValues: TypeAlias = tuple[Tensor, Tensor]  # each [..., heads, head_dim]


def linear(inputs: int, outputs: int, bias: bool = False, gain: float = 1.0) -> nn.Linear:
    made = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(made.weight, std=gain / math.sqrt(inputs))
    if bias:
        nn.init.zeros_(made.bias)
    return made


class TrainableLayer(nn.Module):
    """A decoder layer of a `TrainableHead`. In shapes, A is the number of drafts, and S each one's rows in a pass."""

    def __init__(self, config: HeadConfig, inputs: int) -> None:
        super().__init__()
        self._heads, self._dim = config.num_attention_heads, config.head_dim
        self._theta = config.rope_parameters["rope_theta"]
        width, inner, attended = config.hidden_size, config.intermediate_size, self._heads * self._dim
        self.input_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        gains = {"q_proj": 0.5, "k_proj": 0.5, "v_proj": 1.0}
        self.self_attn = nn.ModuleDict({name: linear(inputs, attended, True, gain) for name, gain in gains.items()})
        self.self_attn["o_proj"] = linear(attended, width, True)
        if config.model_type == "qwen3":
            self.self_attn.update({name: nn.RMSNorm(self._dim, config.rms_norm_eps) for name in ("q_norm", "k_norm")})
        self.mlp = nn.ModuleDict({"gate_proj": linear(width, inner), "up_proj": linear(width, inner)})
        self.mlp["down_proj"] = linear(inner, width, gain=0.3)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        frequencies = self._theta ** -(torch.arange(0, self._dim, 2, device=x.device) / self._dim)
        angles = positions[..., None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    @torch.no_grad()
    def look_back(self, distances: Sequence[int | None], strength: float) -> None:
        """Initialise the attention heads, in turn, to attend to the key at each of `distances`, or for None to any key.

        `strength` is the size of the biases that do it. A draft head sees the newest token only through attention, and
        would spend much of a short run finding it.
        """
        fast = torch.arange(self._dim // 2) < max(int(self._dim * 0.2), 1)  # the frequencies that tell neighbours apart
        key = functional.pad(fast * float(strength), (0, self._dim // 2))[None]
        biases = (self.self_attn[name].get_parameter("bias").view(self._heads, -1) for name in ("q_proj", "k_proj"))
        for head, (query_bias, key_bias) in enumerate(zip(*biases, strict=True)):
            if (distance := distances[head % len(distances)]) is not None:
                query_bias.copy_(self._rotate(key, torch.tensor(-distance))[0])
                key_bias.copy_(key[0])

    def _project(self, name: str, x: Tensor, positions: Tensor) -> Tensor:
        heads = self.self_attn[f"{name}_proj"](x).unflatten(-1, (self._heads, -1))
        if f"{name}_norm" in self.self_attn:
            heads = self.self_attn[f"{name}_norm"](heads.float())
        return self._rotate(heads, positions)

    def keys_and_values(self, x: Tensor, positions: Tensor) -> KeysAndValues:
        """Project normed [..., inputs] rows to their rotated keys and their values."""
        return self._project("k", x, positions), self.self_attn["v_proj"](x).unflatten(-1, (self._heads, -1))

    def attend(
        self,
        x: Tensor,
        positions: Tensor,
        batch: TrainingBatch,
        *,
        context: KeysAndValues,
        reach: int,
        own: KeysAndValues | None = None,
    ) -> Tensor:
        """The projected attention of [A, S, inputs] rows, for drafts from the batch's `anchors`.

        They see the `context` of the last `reach` rows before their anchor, and all of their draft's `own` [A, n, ...].
        """
        queries = (self._project("q", x, positions) * self._dim**-0.5).permute(2, 0, 1, 3)  # [heads, A, S, head_dim]
        anchors = batch.anchors
        starts = [0, *accumulate(batch.lengths)]
        counts = torch.searchsorted(anchors, torch.tensor(starts, device=anchors.device)).diff().tolist()
        keys, values = (one.transpose(0, 1).split(batch.lengths, 1) for one in context)
        own_scores = torch.einsum("hasd,akhd->hask", queries, own[0]) if own else queries[..., :0]
        results, own_weights = [], []
        pieces = (anchors.split(counts), queries.split(counts, 1), own_scores.split(counts, 1), keys, values)
        for (start, end), rows, query, scores, key, value in zip(pairwise(starts), *pieces, strict=True):
            behind = rows[:, None, None] - torch.arange(start, end, device=rows.device)
            mask = torch.where((behind > 0) & (behind <= reach), 0.0, -torch.inf).expand(-1, x.shape[1], -1)
            seen = torch.baddbmm(mask.flatten(0, 1).to(query.dtype), query.flatten(1, 2), key.mT)
            weights = torch.cat([seen, scores.flatten(1, 2)], 2).softmax(2).split([end - start, scores.shape[3]], 2)
            results.append(weights[0] @ value)
            own_weights.append(weights[1])
        attended = torch.cat(results, 1).unflatten(1, x.shape[:2]).permute(1, 2, 0, 3)
        if own:
            on_own = torch.cat(own_weights, 1).unflatten(1, x.shape[:2])
            attended = attended + torch.einsum("hask,akhd->ashd", on_own, own[1])
        return self.self_attn["o_proj"](attended.flatten(2))

    def feed_forward(self, residual: Tensor, attended: Tensor) -> Tensor:
        """Add the attention's output to the residual, and then add the MLP of that sum's norm."""
        normed = self.post_attention_layernorm(total := residual + attended)
        gated = functional.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        return total + self.mlp["down_proj"](gated)
