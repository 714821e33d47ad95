"""What a pass found, chunk by chunk."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from forerun.core.api.observer import Likeliest, Round
from forerun.core.api.outputs import TokenLogprobs
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.device.transfer import integers, upload
from forerun.core.scheduler.scheduler import Chunk


@dataclass
class ChunkOutput:
    """A pass's result for one chunk. `commit` decides how much is kept. The tensors last until the next pass."""

    chunk: Chunk
    first_row: int  # in the pass
    tapped: dict[int, Tensor]  # the whole pass's
    draft: Tree = NO_DRAFT
    path: tuple[int, ...] = ()  # accepted nodes
    tokens: list[int] = field(default_factory=list)  # the accepted nodes', then the target's own
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # for each of `tokens`, if asked for
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    error: str | None = None  # what the completion meets after `tokens`
    error_is_own: bool = True  # and not the model's or the acceptor's
    logits: Tensor | None = None  # [1 + nodes, V] raw
    likeliest: Sequence[Likeliest] = ()  # for the same rows, if asked for
    round: Round | None = None  # what a decode pass kept, once it is committed


def committed_states(outputs: Sequence[ChunkOutput], taps: tuple[int, ...]) -> Sequence[Tensor | None]:
    """Copy each output's tapped states, at those of its positions that are now committed."""
    if not (taps and outputs):
        return [None] * len(outputs)
    kept = []
    for one in outputs:
        rows = [*range(one.chunk.count), *(one.chunk.count + node for node in one.path)]
        kept.append([one.first_row + row for row in rows[: one.chunk.completion.computed - one.chunk.start]])
    states = [outputs[0].tapped[tap] for tap in taps]
    index = upload(integers([row for rows in kept for row in rows]), states[0].device)
    return torch.cat([state[index] for state in states], 1).split([len(rows) for rows in kept])
