"""A model ready to run, as the engine holds it and lends it to plugins."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from forerun.core.buffers import InputBuffers, Segment
from forerun.core.kv_cache import PagedKV
from forerun.core.models import decoder
from forerun.core.models.backbone import Backbone
from forerun.core.models.checkpoint import Checkpoint, failing_as
from forerun.core.protocol.plugin import Feed, KVCache
from forerun.core.tokenizer import Tokenizer
from forerun.kernels.interface import Kernels


def _load_backbone(checkpoint: Checkpoint, dtype: str, kernels: Kernels, max_context: int, max_rows: int) -> Backbone:
    if decoder.is_supported(checkpoint):
        with failing_as(f"cannot load model {checkpoint.name!r}"):
            return decoder.Decoder(checkpoint, dtype, kernels, max_context, max_rows)
    from forerun.core.models.bridge import Bridge  # transformers' modelling code takes seconds to import

    return Bridge(checkpoint, dtype, kernels, max_context)


class LoadedModel:
    """Implements `forerun.Model`. Kernels follow raw addresses, so everything that a plugin passes is checked here."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, kernels: Kernels, max_context: int, max_rows: int) -> None:
        self.backbone = backbone = _load_backbone(checkpoint, dtype, kernels, max_context, max_rows)
        self.name, self.max_context, self.kv_layers = checkpoint.name, max_context, backbone.kv_layers
        self.vocab_size, self.hidden_size = backbone.vocab_size, backbone.hidden_size
        self.num_layers = backbone.num_layers
        self.tokenizer: Tokenizer | None = None
        self._kernels, self._max_rows = kernels, max_rows
        self._buffers: InputBuffers | None = None

    def vocabulary(self) -> Mapping[int, str] | None:
        if self.tokenizer is None:
            return None
        return {index: text for text, index in self.tokenizer.wrapped.get_vocab().items()}

    def embed(self, ids: Tensor) -> Tensor:
        ids = ids.to(self._kernels.device, torch.int64)
        if ((ids < 0) | (ids >= self.vocab_size)).any():
            raise ValueError(f"a token id is outside the vocabulary of {self.vocab_size}")
        return self.backbone.embed(ids.flatten().contiguous()).view(*ids.shape, self.hidden_size)

    def head(self, hidden: Tensor) -> Tensor:
        return self.backbone.head(hidden)

    def _check(self, kv: PagedKV, feed: Feed) -> None:
        end = feed.start + len(feed.tokens)
        if not feed.tokens or min(feed.tokens) < 0 or max(feed.tokens) >= self.vocab_size:
            raise ValueError(f"a feed needs at least one token, and ids from 0 to {self.vocab_size - 1}")
        if feed.slot < 0 or not 0 <= feed.first <= feed.start or end > min(kv.blocks.held(feed.slot), self.max_context):
            raise ValueError(
                f"positions {feed.start} to {end} lie outside the pages or the context of slot {feed.slot}"
            )

    def _passes(self, feeds: Sequence[Feed]) -> Iterator[tuple[list[Segment], list[int]]]:
        """Cut the feeds into passes that fit the buffers, each with the rows at which a feed ends."""
        segments: list[Segment] = []
        ends: list[int] = []
        used = 0
        for feed in feeds:
            done = 0
            while done < len(feed.tokens):
                if used == self._max_rows:
                    yield segments, ends
                    segments, ends, used = [], [], 0
                tokens = feed.tokens[done : done + self._max_rows - used]
                segments.append(Segment(feed.slot, feed.start + done, tokens, first=feed.first))
                done, used = done + len(tokens), used + len(tokens)
            ends.append(used - 1)
        yield segments, ends

    def extend(self, kv: KVCache, feeds: Sequence[Feed]) -> Tensor:
        if not isinstance(kv, PagedKV) or kv.shapes != self.kv_layers:
            raise ValueError("extend() needs the cache that Needs(kv_layers=model.kv_layers) provides")
        for feed in feeds:
            self._check(kv, feed)
        device = self._kernels.device
        if not feeds:
            return torch.empty(0, self.vocab_size, device=device)
        if self._buffers is None:
            self._buffers = InputBuffers(self._max_rows, 0, self.hidden_size, kv.blocks, self._kernels)
        logits = [
            self.backbone.forward(
                self._buffers.fill(segments), kv, torch.tensor(ends, dtype=torch.int64, device=device)
            )[0]
            for segments, ends in self._passes(feeds)
        ]
        return logits[0] if len(logits) == 1 else torch.cat(logits)
