"""Asks an engine's proposers for a step's drafts, merges them, and cuts them to the budget.

Drafts are asked for after the scheduler has set their limits and are verified in the same step, so none can outlive a
change to its request.
"""

import time
from collections.abc import Sequence
from functools import partial

from forerun.core.api.observer import Round
from forerun.core.attention.draft_batch import DraftBatch, as_nodes
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.device.graphs import cold_runs
from forerun.core.scheduler.chunk_output import ChunkOutput
from forerun.core.scheduler.request import Completion
from forerun.core.scheduler.scheduler import Chunk
from forerun.core.spec_decode.budget import STEP_NODES, Budget
from forerun.core.spec_decode.merging import Calibration, Candidates
from forerun.core.spec_decode.proposer_runner import DraftRequest, ProposerRunner

_LONG_READING = 24  # rows for each request: more than any one pass commits


class Speculator:
    def __init__(self, sources: Sequence[ProposerRunner], budget: Budget | None, chains: bool) -> None:
        """Without a budget, every draft is as long as its limit allows. With `chains`, none branches."""
        self._chains = chains
        self.likeliest = max(source.proposer.needs.likeliest for source in sources)  # to report in this step
        self._sources, self._budget, self._names = sources, budget, [source.label for source in sources]
        # One proposer's whole drafts need no look from the host, so they can stay on the device.
        self._only = sources[0] if len(sources) == 1 and not (budget or chains) else None
        self._widths = [source.most for source in sources]
        self._calibrations = {greedy: Calibration(len(sources)) for greedy in (False, True)}
        self._candidates: dict[Completion, Candidates] = {}
        self._offers: dict[int, dict[int, Tree]] = {}  # the step's, by chunk and source
        self._seconds = [0.0] * len(sources)  # that each has lately taken for one request
        self._saved = 0.0  # seconds, by the step's drafts
        self._sampled = False  # they were drawn with noise of their own
        self._cold_runs = 0  # before the step

    def plan(self, running: Sequence[Completion]) -> int | None:
        """The nodes to make room for in each draft, or None for all that the policy allows."""
        if not self._budget:
            return None
        self._cold_runs = cold_runs()
        requests = max(sum(completion.generated > 0 for completion in running), 1)
        self._widths = self._budget.plan(requests, [source.in_doubt for source in self._sources])
        # Finding them costs something for each row, which a crowd should not pay for an idle proposer.
        active = (source for source, width in zip(self._sources, self._widths, strict=True) if width or requests == 1)
        self.likeliest = max((source.proposer.needs.likeliest for source in active), default=0)
        return min(sum(self._widths), STEP_NODES // requests)

    def propose(self, chunks: Sequence[Chunk]) -> DraftBatch | None:
        if self._only:
            order = self._order(0, chunks)
            self._only.catch_up(order.readers)
            return self._only.propose(order)
        self._offers, self._saved, spent = {}, 0.0, {}
        sampled: DraftBatch | None = None
        for number, source in enumerate(self._sources):
            order, start = self._order(number, chunks), time.perf_counter()
            order.branching = not self._chains
            if (rows := source.catch_up(order.readers)) > _LONG_READING * len(order.readers) and self._budget:
                self._budget.record_reading(number, rows, time.perf_counter() - start)
                start = time.perf_counter()
            trees, drafts = source.propose_and_read(order)
            for index, tree in trees.items():
                self._offers.setdefault(index, {})[number] = tree
            if drafts and drafts.sampled and not source.shares_noise:
                sampled = drafts
            if trees:
                spent[number] = (order, time.perf_counter() - start)
        self._sampled = bool(sampled)
        if not self._offers:
            return None
        start = time.perf_counter()
        trees = self._choose(chunks, sum(seconds for _, seconds in spent.values()))
        # Sampled drafts keep their places, which are those of their distributions.
        kept = list(sampled.chunks) if sampled else [index for index, tree in trees.items() if tree]
        chosen = [trees[index] for index in kept]
        drafts = DraftBatch(kept, [*map(len, chosen)], as_nodes(chosen), bool(sampled), chosen) if any(chosen) else None
        if self._budget and cold_runs() == self._cold_runs:
            self._account(self._budget, spent, (time.perf_counter() - start) / len(spent))
        return drafts

    def _order(self, number: int, chunks: Sequence[Chunk]) -> DraftRequest:
        source, budget, width = self._sources[number], self._budget, self._widths[number]
        stats = budget.stats[number] if budget else None
        readers, asked, idle = [], {}, []
        for index, chunk in enumerate(chunks):
            completion = chunk.completion
            if not source.follows(completion) or (chunk.decoding and not chunk.draft_limit):
                continue
            # Observing waits while no draft is wanted, but a prompt's features would pile up.
            forced = chunk.whole or (not chunk.decoding and bool(source.proposer.needs.taps))
            if budget and stats and not forced:
                lengths = completion.generated, completion.request.max_tokens
                unread = source.unread(completion) - _LONG_READING
                if not (stats.width and (unread <= 0 or budget.worth_reading(number, unread, *lengths))):
                    idle += [(unread, index)] * chunk.decoding
                    continue
            readers.append(completion)
            if chunk.decoding:
                asked[index] = (completion, min(chunk.draft_limit, source.most if chunk.whole else width))
        if not (budget and stats and width) or any(chunk.whole for chunk in chunks):
            return DraftRequest(readers, asked)
        if idle and not asked:
            # Trials go round, to whichever has gone unread for longest; a streak stays with its request.
            quick = [] if stats.on_streak else [entry for entry in idle if budget.is_quick(number, entry[0])]
            unread, index = max(quick, default=min(idle))
            if stats.affords_trial(unread):
                completion, limit = chunks[index].completion, min(chunks[index].draft_limit, width)
                return DraftRequest([*readers, completion], {index: (completion, limit)})
        return DraftRequest(readers, asked, stats.floors, partial(self._reach, number))

    def _reach(self, source: int, completion: Completion, confidence: Sequence[float]) -> float:
        return self._candidates_of(completion).chain_reach(source, confidence)

    def _candidates_of(self, completion: Completion) -> Candidates:
        if completion not in self._candidates:
            self._candidates[completion] = Candidates(self._calibrations[completion.request.params.greedy])
        return self._candidates[completion]

    def _choose(self, chunks: Sequence[Chunk], drafting_seconds: float) -> dict[int, Tree]:
        """Merge each request's offers, and keep the nodes of the whole batch that are worth their rows."""
        chosen: dict[int, list[int]] = {}
        optional: list[tuple[float, int, int]] = []
        for index, offers in self._offers.items():
            chunk, candidates = chunks[index], self._candidates_of(chunks[index].completion)
            candidates.merge(offers.items())
            ranked = (candidates.best_path() if self._chains else candidates.ranked())[: chunk.draft_limit]
            chosen[index] = ranked if chunk.whole or not self._budget else []
            optional += ((candidates.nodes[node].reach, index, node) for node in ranked[len(chosen[index]) :])
        if self._budget:
            optional.sort(key=lambda entry: -entry[0])
            rows = sum(chunk.count for chunk in chunks) + sum(map(len, chosen.values()))
            count, self._saved = self._budget.cut([entry[0] for entry in optional], rows, drafting_seconds)
            for _, index, node in optional[:count]:
                chosen[index].append(node)
        return {
            index: self._candidates[chunks[index].completion].tree(nodes, self._names) if nodes else NO_DRAFT
            for index, nodes in chosen.items()
        }

    def _account(self, budget: Budget, spent: dict[int, tuple[DraftRequest, float]], merging_seconds: float) -> None:
        """Tell the budget what each proposer cost and offered. A node is credited to the cheapest that had it."""
        for number, (order, seconds) in spent.items():
            self._seconds[number] += (seconds / len(order.asked) - self._seconds[number]) / 16
        for number, (order, seconds) in spent.items():
            stats, sizes = budget.stats[number], []
            cheaper = {other for other in spent if self._seconds[other] < self._seconds[number] / 2}
            for index, (completion, limit) in order.asked.items():
                sizes.append(len(self._offers[index][number]))
                credited = [
                    (vote.index, node.reach)
                    for node in self._candidates[completion].nodes
                    if not (cheaper and any(vote.source in cheaper for vote in node.votes))
                    for vote in node.votes
                    if vote.source == number
                ]
                stats.record_draft(limit, sizes[-1], credited)
            stats.record_call(sizes, seconds + merging_seconds)

    def record(self, passes: Sequence[tuple[ChunkOutput, Round | None]], drafts: DraftBatch | None) -> None:
        """Keep what the proposers need of a committed pass, and learn from it."""
        if self._only:
            self._only.report_faults(drafts, [output.chunk.completion for output, _ in passes])
            for _, last_round in passes:
                if last_round and last_round.draft:
                    self._only.count_draft(hit=bool(last_round.path))
        else:
            for index, (output, last_round) in enumerate(passes):
                if last_round and (candidates := self._candidates.get(output.chunk.completion)):
                    self._grade(candidates, self._offers.get(index, {}), output)
        for source in self._sources:
            source.record(passes)

    def _grade(self, candidates: Candidates, offers: dict[int, Tree], output: ChunkOutput) -> None:
        sampled = self._sampled and not output.chunk.completion.request.params.greedy
        for number in (number for number, tree in offers.items() if tree):
            chances = candidates.first_tokens(number)
            self._sources[number].count_draft(hit := output.tokens[0] in chances)
            if self._budget and (output.draft or not sampled):
                saved = self._saved if len(offers) == len(self._offers) == 1 else 0
                self._budget.stats[number].record_outcome(sum(chances.values()), hit, saved)
        # A sampled token is accepted more often than it matches by chance, so there only verified nodes are graded.
        candidates.grade(output.tokens[: len(output.draft)] if sampled else output.tokens)
        if sampled:
            candidates.forget()

    def time(self, outputs: Sequence[ChunkOutput], seconds: float, drafting_seconds: float) -> None:
        """A step has ended. Its `seconds` leave out drafting."""
        if self._budget and cold_runs() == self._cold_runs:
            rows = sum(output.chunk.count + len(output.draft) for output in outputs)
            decoding = all(output.chunk.decoding for output in outputs)
            tokens = sum(len(output.tokens) for output in outputs) if decoding else None
            self._budget.record(rows, len(outputs), tokens, seconds, drafting_seconds if self._offers else 0)

    def forget(self, source: ProposerRunner) -> None:
        """What has been learnt of its drafts no longer holds."""
        for calibration in self._calibrations.values():
            calibration.forget(self._sources.index(source))
        if self._budget:
            self._budget.forget(self._sources.index(source), source.most)

    def release(self, completion: Completion) -> None:
        self._candidates.pop(completion, None)
        if self._budget and completion.finish_reason in ("stop", "length"):
            self._budget.record_reply(completion.generated if completion.finish_reason == "stop" else None)
        for source in self._sources:
            source.release(completion)
