"""Runs a `TensorProposer`: feeds it committed rows, and keeps its drafts on the device."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from forerun.core.api.observer import Span
from forerun.core.api.plugin import Model
from forerun.core.api.proposer import Admission, Needs
from forerun.core.api.tensor_proposer import Frontier, Reading, TensorProposer
from forerun.core.api.untrusted import vet
from forerun.core.attention.buffers import Embedded, InputBuffers, Places, Segment, lay_out, overlay
from forerun.core.attention.kv_cache import PagedKV
from forerun.core.attention.states import StateRoom
from forerun.core.device.graphs import CudaGraphRunner, power_of_two
from forerun.core.device.hardware import zeros
from forerun.core.device.transfer import integers, upload
from forerun.core.models.loaded import Placed
from forerun.core.models.shortlist import Shortlist
from forerun.core.scheduler.request import Completion
from forerun.core.spec_decode.cascade import Cascade, Help
from forerun.core.spec_decode.draft_sampler import DraftSampler, sampling_tables
from forerun.core.spec_decode.guessing import MOST_GUESSES, Guessing
from forerun.core.worker.memory import Demand
from forerun.kernels.interface import SIZE, DraftTensors

_FREE_ROWS = 64  # so many rows take a GPU hardly longer than one
_NO_ROWS = Segment(0, 0, ())
_Row = tuple[int, ...]
_Promising = Callable[[list[list[float]]], bool]
_Piece = tuple[Segment, Tensor | None]  # some of one request's rows, with their hidden states
# The drafts, whether they were sampled, their faults as `untrusted.vet` gives them, and their confidence.
Drafted = tuple[DraftTensors, bool, Tensor, Tensor | None]


@dataclass
class _Unread:
    """A completion's unread rows. The last is held back until a draft is wanted, which starts from its output."""

    slot: int
    first: int
    start: int
    embedded: int  # rows before this one have embeddings for tokens
    embeds: Tensor | None
    tokens: list[int] = field(default_factory=list)
    hidden: Tensor | None = None
    drafted: bool = False  # a draft has read them; they are kept in case it is asked for again

    def take(self, count: int) -> _Piece:
        embeds = None
        hidden = None if self.hidden is None else self.hidden[:count]
        if (given := min(self.embedded - self.start, count)) > 0:
            embeds = torch.zeros(given, 1) if self.embeds is None else self.embeds[self.start + 1 :][:given]
        return Segment(self.slot, self.start, self.tokens[:count], embeds=embeds, first=self.first), hidden

    def drop(self, count: int) -> None:
        self.start += count
        self.tokens = self.tokens[count:]
        self.drafted = False
        self.hidden = None if self.hidden is None or not self.tokens else self.hidden[count:].clone()


@dataclass(eq=False)
class DeviceDrafter:
    """Batches, pads and captures the passes of one `TensorProposer`."""

    name: str
    proposer: TensorProposer
    sampler: DraftSampler
    kv: PagedKV
    demand: Demand  # the engine's, but with this proposer's most nodes
    no_slot: int  # what marks padding: the `max_num_seqs` that the proposer was told, which memory may have lowered
    max_context: int
    graphs: bool
    shortlist: Shortlist
    fixed_width: bool  # drafts are meant to be whole, so one graph serves even those that are cut short
    target_kv: PagedKV | None = None  # set once it exists, if the proposer has taps or drafts in it

    def __post_init__(self) -> None:
        needs = self.proposer.needs
        self.kernels = kernels = self.sampler.kernels
        self._passing = self.demand.nodes + needs.lookahead
        self._capacity = max(self.demand.rows, self.demand.requests * (self._passing + 1))
        guesses = MOST_GUESSES if needs.target_kv else 0
        tree_width = max(self._passing if needs.trees else 0, guesses)
        self._buffers = InputBuffers(max(self._capacity, guesses + 1), tree_width, self.kv.blocks, kernels)
        width = len(needs.taps) * self.demand.hidden_size
        self._hidden = zeros((self._capacity, width), kernels.dtype, kernels.device)
        self._graph_runner = CudaGraphRunner(self.name, kernels.device)
        self._unread: dict[int, _Unread] = {}
        self._promising: _Promising | None = None
        self._guessing: dict[int, Guessing] = {}  # by the number of helpers, of which a lone proposer has none
        self._cascade: Cascade | None = None  # of the draft that is being made

    @staticmethod
    def room(nodes: int, needs: Needs) -> StateRoom:
        """What any recurrent layers need: a draft starts by reading up to `nodes + 1` rows, which may come again."""
        return StateRoom(nodes + needs.lookahead, unfolded=nodes + 1)

    def add(self, admission: Admission, cached: int) -> None:
        """Start on a request whose first `cached` rows are in the proposer's pages already."""
        first, embedded = (0, admission.embedded - 1) if self.proposer.needs.taps else (admission.embedded, 0)
        first = 0 if self.proposer.needs.target_kv else first
        slot, cached = admission.slot, 0 if self.kv.states else cached  # pages hold no recurrent state
        self._unread[slot] = _Unread(slot, first, max(first, cached), embedded, admission.prompt_embeds)

    def rows_read(self, slot: int) -> int:
        unread = self._unread[slot]
        return unread.start + len(unread.tokens) * unread.drafted

    def remove(self, slot: int) -> None:
        del self._unread[slot]

    def observe(self, spans: Sequence[Span], ended: Container[int]) -> None:
        """Take in new rows. No draft follows in the slots that have `ended`, so there none is held back."""
        behind = []
        for span in spans:
            unread = self._unread[span.slot]
            if self.proposer.needs.target_kv:  # which has every row but the last
                unread.start = span.start + len(span.tokens)
                continue
            if unread.drafted:
                unread.drop(len(unread.tokens))
            if span.hidden is None:
                unseen = span.start + len(span.tokens) + 1 - unread.start - len(unread.tokens)
                unread.tokens += span.new_tokens[-unseen:] if unseen > 0 else ()
            else:
                unread.tokens += (token or 0 for token in (*span.tokens[1:], span.next_token))
                unread.hidden = span.hidden if unread.hidden is None else torch.cat([unread.hidden, span.hidden])
            # A decode pass's rows wait for the next draft. A prompt is read as it comes, to spread its cost.
            many = len(unread.tokens) > self.demand.nodes + 1
            if span.round is None or many or unread.start < unread.embedded or span.slot in ended:
                behind.append(unread)
        for pieces in self._passes(behind, ended):
            self._read(*self._stage(pieces))

    def _read(self, table: Tensor, ids: Tensor, embedded: Embedded) -> None:
        segments, ids = upload(table, self.kernels.device), upload(ids, self.kernels.device)
        self.proposer.read(self._reading(segments, ids, ids[:0], embedded))

    def _passes(self, behind: Sequence[_Unread], ended: Container[int]) -> Iterator[list[_Piece]]:
        pieces, room = [], self.demand.rows
        for unread in behind:
            while (count := min(len(unread.tokens) - (unread.slot not in ended), room)) > 0:
                pieces.append(unread.take(count))
                unread.drop(count)
                if not (room := room - count):
                    yield pieces
                    pieces, room = [], self.demand.rows
        if pieces:
            yield pieces

    def _stage(self, pieces: Sequence[_Piece], requests: int = 0, rows: int = 0) -> tuple[Tensor, Tensor, Embedded]:
        if states := [hidden for _, hidden in pieces if hidden is not None]:
            torch.cat(states, out=self._hidden[: sum(map(len, states))])
        return lay_out([segment for segment, _ in pieces], requests, rows)

    def _reading(self, segments: Tensor, ids: Tensor, last: Tensor, embedded: Embedded = ()) -> Reading:
        hidden = self._hidden[: len(ids)] if self.proposer.needs.taps else None
        places = self._places(segments, len(ids), None, 0)
        return Reading(ids, hidden, places, last, partial(overlay, embedded=embedded))

    def _places(self, segments: Tensor, count: int, nodes: DraftTensors | None, skip: int) -> Places:
        reach = self.max_context + self.proposer.needs.lookahead
        metadata = self._buffers.place(segments, count, nodes, skip)
        kv = self.target_kv if self.target_kv and self.proposer.needs.target_kv else self.kv
        return Places(Placed(metadata, kv, reach, count // len(segments) if nodes else 0, self.target_kv))

    def propose(
        self, completions: Sequence[Completion], limits: Sequence[int], promising: _Promising, help: Help | None = None
    ) -> Drafted:
        """Read the unread rows and draft. `promising` says whether chains of these confidences merit another node."""
        unread = [self._unread[one.slot] for one in completions]
        if self.proposer.needs.target_kv and self.target_kv and len(unread) == 1:
            help = help or Help(limits[0])
            if (helpers := len(help.helpers)) not in self._guessing:
                self._guessing[helpers] = Guessing(helpers)
            place = (self._buffers, self.target_kv, unread[0].slot, unread[0].start, self.max_context)
            self._cascade = Cascade(self._guessing[helpers], help, *place)
        try:
            result = self._propose(completions, unread, [one.tokens[-1] for one in completions], limits, promising)
        finally:
            self._cascade = None
        for one in unread:
            one.drafted = True
        return result

    def read_on(
        self, completion: Completion, promising: _Promising
    ) -> Callable[[Sequence[int], Sequence[Tensor], int], Drafted]:
        """Return a way to draft after tokens that are not committed, with their states. They take temporary entries."""
        own = self._unread[completion.slot]
        further, taken = replace(own, tokens=[*own.tokens]), 0

        def draft(tokens: Sequence[int], states: Sequence[Tensor], limit: int) -> Drafted:
            nonlocal taken
            if new := tokens[taken:]:
                if further.drafted:
                    further.drop(len(further.tokens))
                hidden = torch.cat(list(states))[taken:]
                further.tokens += new
                further.hidden = hidden if further.hidden is None else torch.cat([further.hidden, hidden])
            further.drafted, taken = True, len(tokens)
            return self._propose([completion], [further], further.tokens[-1:], [limit], promising)

        return draft

    def _propose(
        self,
        completions: Sequence[Completion],
        unread: Sequence[_Unread],
        last_tokens: Sequence[int],
        limits: Sequence[int],
        promising: _Promising,
    ) -> Drafted:
        self._promising = None if self.kernels.capturable else promising
        static = self.graphs and self.proposer.capturable
        requests = power_of_two(len(unread), self.demand.requests) if static else len(unread)
        rows = self.rows_for(sum(len(one.tokens) for one in unread), requests) if static else 0
        segments, ids, _ = self._stage([one.take(len(one.tokens)) for one in unread], requests, rows)
        ahead, keys = [], []  # for each request: the segment that its draft starts from, and what `_draft` unbinds
        last = -1
        for row, (token, one, limit) in enumerate(zip(last_tokens, unread, limits, strict=True)):
            last += len(one.tokens)
            ahead.append((row, 1, one.slot, one.start + len(one.tokens), 0, one.first))
            keys.append((one.slot, token, limit, last, limit + self.proposer.needs.lookahead))
        inputs = (segments, ids, *self._tables(completions, ahead, keys, requests))
        width = self.demand.nodes if static and self.fixed_width else max(limits)
        try:
            return self._graph_runner.run(self._draft, static, *inputs, width=width)
        finally:
            self._promising = None

    def rows_for(self, unread: int, requests: int) -> int:
        """The bucket for a draft's unread rows. They differ with every verdict, so a coarse one saves many graphs."""
        return power_of_two(max(unread, min(requests * (self.demand.nodes + 1), _FREE_ROWS)), self._capacity)

    def _tables(
        self, completions: Sequence[Completion], ahead: Sequence[_Row], keys: Sequence[_Row], requests: int
    ) -> tuple[Tensor, ...]:
        """Pad the tables that `_draft` takes after the ids."""
        ahead = [*ahead, *((row, 1, 0, 0, 0, 0) for row in range(len(ahead), requests))]
        keys = [*keys, *[(self.no_slot, 0, 0, 0, 0)] * (requests - len(keys))]
        sampling = sampling_tables(completions, requests) if self.proposer.needs.probs else ()
        return integers(ahead), integers(list(zip(*keys, strict=True))), *sampling

    def read_padding(self, rows: int) -> None:
        """Compile what reading so many rows of a prompt needs."""
        self._read(*lay_out([_NO_ROWS], 1, rows))

    def draft_padding(self, requests: int, rows: int, width: int) -> Drafted:
        """Run one bucket's graph for no request at all."""
        segments, ids, _ = lay_out([_NO_ROWS], requests, rows)
        return self._graph_runner.run(
            self._draft, True, segments, ids, *self._tables((), (), (), requests), width=width
        )

    def _draft(
        self, segments: Tensor, ids: Tensor, ahead: Tensor, keys: Tensor, *sampling: Tensor, width: int
    ) -> Drafted:
        slots, last_tokens, limits, last, room = keys.unbind()

        def place(start: int, count: int, parents: Tensor | None) -> Places:
            if not 0 <= start < start + count <= self._passing:
                raise ValueError(f"place() reaches row {start + count} of {self._passing}; raise Needs.lookahead")
            table = ahead if count == 1 else torch.cat([ahead[:, : SIZE + 1] * count, ahead[:, SIZE + 1 :]], 1)
            if parents is not None:
                if not self.proposer.needs.trees or parents.shape != (len(ahead), start + count):
                    raise ValueError(f"place() takes {[len(ahead), start + count]} parents, with Needs(trees=True)")
                earlier = torch.arange(-1, start + count - 1, device=ahead.device)
                parents = parents.long().clamp(min=-1).minimum(earlier).contiguous()
            nodes = DraftTensors(room.clamp(max=start + count), None, parents)
            return self._places(table, len(ahead) * count, nodes, start)

        def sample(logits: Tensor, depth: int) -> tuple[Tensor, Tensor]:
            if not sampling:
                raise ValueError("sample() needs Needs(probs=True)")
            return self.sampler.sample(logits, depth, *sampling)

        def promising(confidence: Tensor) -> bool:
            return self._promising is None or self._promising(confidence.tolist())

        def run_next(model: Model, token: int, guesses: Sequence[tuple[int, float]]) -> Tensor:
            if not self._cascade:
                raise ValueError("run_next() needs Needs(target_kv=True), and a frontier of one request")
            return self._cascade.run_next(model, token, guesses)

        state = None if self.proposer.needs.target_kv else self.proposer.read(self._reading(segments, ids, last))
        frontier = Frontier(slots, last_tokens, limits.clone(), width, place, sample, promising, run_next)
        draft = self.proposer.draft(frontier, state)
        nodes, faults = vet(draft, limits, width, self.proposer.needs, self.sampler.probs)
        return nodes, draft.probs is not None, faults, None if draft.confidence is None else draft.confidence.float()
