"""The KV cache of a proposer that runs a model on tokens of its own, whose number need not be the target's."""

import hashlib
import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from forerun.core.api.plugin import Model
from forerun.core.attention.buffers import InputBuffers, Places, Segment
from forerun.core.attention.draft_batch import as_nodes
from forerun.core.attention.kv_cache import BlockTable, PagedKV
from forerun.core.attention.states import StateRoom
from forerun.core.attention.tree import Tree
from forerun.core.device.transfer import integers, upload
from forerun.core.models.loaded import Placed
from forerun.kernels.interface import BLOCK, Kernels, KVShape


@dataclass
class _Held:
    """What the cache holds for one slot."""

    keys: list[bytes]  # a hash of the salt, then one for each published page, which must not be written again
    tokens: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class _Piece:
    """One slot's rows in a pass."""

    segment: Segment
    nodes: list[int]  # rows after the segment's own, which a recurrent state does not take in
    wanted: int  # the last so many rows need logits
    settled: int  # leading tokens of the whole sequence whose pages may be published


def _common_length(held: list[int], tokens: list[int], likely: int) -> int:
    """Count the leading tokens that two lists share. The `likely` first ones are compared in one go."""
    end = min(len(held), len(tokens))
    start = min(likely, end)
    start = start if held[:start] == tokens[:start] else 0
    return next((index for index in range(start, end) if held[index] != tokens[index]), end)


class OwnCache:
    """Implements `forerun.SequenceCache`, in as many pages as the target has.

    When they run out, another slot gives up its own. Those stay in the prefix cache until they are reused, so it
    usually has only its end to read again.
    """

    def __init__(
        self, shapes: Sequence[KVShape], blocks: BlockTable, kernels: Kernels, room: StateRoom, rows: int, shares: bool
    ) -> None:
        """A pass has at most so many `rows`. With `shares`, a request may start from another's pages."""
        self._room = StateRoom(room.nodes + room.unfolded - 1)  # as large, but no settled row is ever run again
        self._kv = PagedKV(shapes, blocks, kernels, room=self._room)
        self._blocks, self._rows, self._shares, self._device = blocks, rows, shares, kernels.device
        self._buffers = InputBuffers(rows, 0, blocks, kernels)
        self._held: dict[int, _Held] = {}  # the one that ran most lately comes last
        self.max_length = min(blocks.pages * BLOCK, blocks.max_entries)
        self.forget()

    def forget(self) -> None:
        """Let no later request find the pages that have been written so far."""
        self._epoch = secrets.token_bytes()

    def add(self, slot: int, salt: str | None) -> None:
        seed = self._epoch + repr(salt).encode() if self._shares else secrets.token_bytes()
        self._held[slot] = _Held([hashlib.sha256(seed).digest()])

    def remove(self, slot: int) -> None:
        if self._held.pop(slot, None):
            self._blocks.release(slot)

    def run(self, model: Model, sequences: Mapping[int, tuple[Sequence[int], Sequence[int]]], last: int = 1) -> Tensor:
        most = min(self.max_length, model.max_context)
        for slot, (settled, tentative) in sequences.items():
            if slot not in self._held:
                raise ValueError(f"run() was given slot {slot!r}, which has not been added")
            if not 0 < (length := len(settled) + len(tentative)) <= most or last < 0:
                raise ValueError(f"run() takes 1 to {most} tokens for a slot, not {length}, and no negative `last`")
        found: list[Tensor] = []
        order: list[int] = []  # the row of `found` for each row of the result
        waiting: list[_Piece] = []
        room, scored = self._rows, 0

        def flush() -> None:
            nonlocal room
            found.extend([self._pass(model, waiting)] if waiting else ())
            waiting.clear()
            room = self._rows

        for slot, (settled, tentative) in sequences.items():
            tokens = [*settled, *tentative]
            wanted = min(last, len(tokens))
            order += (scored + max(wanted - last + index, 0) for index in range(last))
            scored += wanted
            start = self._rewind(slot, tokens, len(tokens) - wanted)
            while not self._reserve(slot, len(tokens), {piece.segment.slot for piece in waiting}):
                flush()
            end = len(tokens)
            if self._kv.states:
                end = max(start, len(settled), len(tokens) - min(self._room.nodes, self._rows))
            while start < len(tokens):
                whole = len(tokens) - start <= room
                count = end - start if whole else min(end - start, room)
                nodes = tokens[end:] if whole else []
                if size := count + len(nodes):
                    segment = Segment(slot, start, tokens[start : start + count], len(nodes))
                    start, room = start + size, room - size
                    reached = max(start - len(tokens) + wanted, 0)
                    waiting.append(_Piece(segment, nodes, min(reached, size), len(settled)))
                if not whole:
                    flush()
        flush()
        if not order:
            return torch.empty(len(sequences), last, model.vocab_size, dtype=torch.float32, device=self._device)
        logits = found[0] if len(found) == 1 else torch.cat(found)
        logits = logits if len(order) == scored else logits[upload(integers(order), self._device)]
        return logits.view(len(sequences), last, -1)

    def _rewind(self, slot: int, tokens: list[int], most: int) -> int:
        """Keep what the cache has of the first `most` tokens, and return how many that is."""
        held = self._held[slot] = self._held.pop(slot)
        published = (len(held.keys) - 1) * BLOCK
        fixed = len(held.tokens) if self._kv.states else published
        kept = min(_common_length(held.tokens, tokens, fixed), most)
        if kept >= max(fixed, 1):
            del held.tokens[kept:]
            return kept
        self._empty(slot)
        pages: list[int] = []
        while (len(pages) + 1) * BLOCK <= most and (page := self._blocks.cached(key := self._key(held, tokens))):
            pages.append(page)
            held.keys.append(key)
        self._blocks.share(slot, pages)
        held.tokens = tokens[: len(pages) * BLOCK]
        return len(held.tokens)

    @staticmethod
    def _key(held: _Held, tokens: list[int]) -> bytes:
        """Hash the first page that has no key yet."""
        start = (len(held.keys) - 1) * BLOCK
        return hashlib.sha256(held.keys[-1] + array("q", tokens[start : start + BLOCK]).tobytes()).digest()

    def _empty(self, slot: int) -> None:
        self._held[slot].tokens = []
        del self._held[slot].keys[1:]
        self._blocks.release(slot)

    def _reserve(self, slot: int, entries: int, spared: set[int]) -> bool:
        """Take pages from the slots that ran most lately, as in a batch their next turn is the furthest off."""
        others = (one for one in reversed(self._held) if one != slot and one not in spared)
        while self._blocks.room(slot) < entries:
            if (other := next(others, None)) is None:
                return False
            self._empty(other)
        self._blocks.reserve(slot, entries)
        return True

    def _pass(self, model: Model, pieces: Sequence[_Piece]) -> Tensor:
        chains = [Tree(tuple(piece.nodes), tuple(range(-1, len(piece.nodes) - 1))) for piece in pieces]
        inputs = self._buffers.fill([piece.segment for piece in pieces], as_nodes(chains) if any(chains) else None)
        rows: list[int] = []
        end = 0
        for piece in pieces:
            end += len(piece.segment.tokens) + len(piece.nodes)
            rows += range(end - piece.wanted, end)
        places = Places(Placed(inputs.rows, self._kv, model.max_context))
        logits = model.run(places, inputs.ids, upload(integers(rows), self._device))
        for piece in pieces:
            held, pages = self._held[piece.segment.slot], self._blocks.owned(piece.segment.slot)
            held.tokens += piece.segment.tokens
            while len(held.keys) * BLOCK <= min(len(held.tokens), piece.settled) and not self._kv.states:
                held.keys.append(self._key(held, held.tokens))
                self._blocks.publish(pages[len(held.keys) - 2], held.keys[-1], None)
        return logits
