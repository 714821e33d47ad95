"""A step's drafts, all checked. They stay on the device, unread, unless the host needs them before verifying."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.device.transfer import download, integers, upload, wait
from forerun.kernels.interface import DraftTensors


def as_nodes(trees: Sequence[Tree], requests: int = 0, width: int = 0) -> DraftTensors:
    """Pad the trees to one width, and to at least [requests, width], as host tensors."""
    trees, width = [*trees, *[NO_DRAFT] * (requests - len(trees))], max(width, *map(len, trees))
    tokens = integers([tree.tokens + (0,) * (width - len(tree)) for tree in trees])
    branching = any(tree.branches for tree in trees)
    parents = integers([tree.parents + (-1,) * (width - len(tree)) for tree in trees]) if branching else None
    return DraftTensors(integers([len(tree) for tree in trees]), tokens, parents)


def fit(nodes: DraftTensors, requests: int, width: int) -> DraftTensors:
    """The same drafts, padded or cut to [requests, width]."""

    def fitted(table: Tensor) -> Tensor:
        if table.shape == (requests, width)[: table.ndim]:
            return table
        columns = (0, width - table.shape[1]) if table.ndim == 2 else ()
        return functional.pad(table, (*columns, 0, requests - len(table)))

    tables = (None if x is None else fitted(x) for x in (nodes.tokens, nodes.parents))
    return DraftTensors(fitted(nodes.lengths), *tables)


def on_device(nodes: DraftTensors, device: torch.device) -> DraftTensors:
    tables = (None if x is None else upload(x, device) for x in (nodes.tokens, nodes.parents))
    return DraftTensors(upload(nodes.lengths, device), *tables)


@dataclass
class DraftBatch:
    """The checked drafts of one step, as tensors and, once the host has read them, as trees."""

    chunks: Sequence[int]  # which of the step's chunks they are for
    sizes: Sequence[int]  # the rows that each takes in the pass: its length, or its limit while that is unknown
    nodes: DraftTensors | None  # None if they were made on the host, as trees
    sampled: bool  # their distributions are in the engine's buffer of probs
    trees: list[Tree] | None = None  # None until they are read
    faults: Tensor | None = None  # [B] why a draft was emptied on the device, as `untrusted.vet` numbers the reasons
    confidence: Tensor | None = None  # [B, N] of drafts that are not yet read
    proposer: str = ""  # the one that made the drafts that are not yet read
    _copies: Sequence[Tensor | None] = ()

    def fitted(self, requests: int, width: int) -> DraftTensors:
        return fit(self.nodes, requests, width) if self.nodes else as_nodes(self.downloaded(), requests, width)

    def download(self) -> None:
        if self.trees is None:
            assert self.nodes
            tables = (self.nodes.lengths, self.nodes.tokens, self.nodes.parents, self.confidence, self.faults)
            *self._copies, self.faults = (None if x is None else download(x[: len(self.chunks)]) for x in tables)

    def downloaded(self) -> list[Tree]:
        """Return the drafts as trees. Call `download` and wait for the device first."""
        if self.trees is None:
            lengths, tokens, parents, confidence = ([] if x is None else x.tolist() for x in self._copies)
            self.trees = [
                Tree(
                    tuple(tokens[row][:count]),
                    tuple(parents[row][:count] if parents else range(-1, count - 1)),
                    tuple(confidence[row][:count] if confidence else ()),
                    (self.proposer,) * count,
                )
                for row, count in enumerate(lengths)
            ]
        return self.trees

    def read_now(self, device: torch.device) -> None:
        if self.trees is None:
            self.download()
            wait(device)
        self.sizes = [len(tree) for tree in self.downloaded()]
