"""Asks an engine's proposers for a step's drafts, merges them, and cuts them to the budget.

Drafts are asked for after the scheduler has set their limits and are verified in the same step, so none can outlive a
change to its request.
"""

import time
from collections.abc import Sequence
from functools import partial

from forerun.core.attention.draft_batch import DraftBatch
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.device.graphs import cold_runs
from forerun.core.device.stopwatch import Stopwatch
from forerun.core.scheduler.chunk_output import ChunkOutput
from forerun.core.scheduler.request import Completion
from forerun.core.scheduler.scheduler import Chunk
from forerun.core.spec_decode.budget import STEP_NODES, Budget
from forerun.core.spec_decode.choosing import MergedDrafts, Ranking
from forerun.core.spec_decode.helping import gather_help
from forerun.core.spec_decode.merging import Calibration, Candidates, own_reaches
from forerun.core.spec_decode.proposer_runner import DraftRequest, ProposerRunner
from forerun.core.worker.memory import FEW_REQUESTS, Demand

_LONG_READING = 24  # rows for each request: more than a pass commits, but for a long draft
_COVERED = 0.6  # of a dear proposer's nodes: if the cheap ones should get so many accepted, it is not asked


def _leaves_reading_queued(runner: ProposerRunner, request: DraftRequest) -> bool:
    """Whether reading may outlast its lap. A short one that a draft follows does not, as the host waits for drafts."""
    return len(request.readers) > len(request.asked) or any(
        runner.unread(completion) > _LONG_READING for completion in request.readers
    )


class Speculator:
    """Drives all of an engine's proposers, of which there may be none."""

    def __init__(
        self, runners: Sequence[ProposerRunner], budget: Budget | None, demand: Demand, chains: bool, watch: Stopwatch
    ) -> None:
        """Without a budget, every draft is as long as its limit allows. With `chains`, none branches.

        The runners that are on standby come last, and the budget keeps no record of them.
        """
        self.runners = runners
        self.likeliest = max((one.proposer.needs.likeliest for one in runners), default=0)  # to report in this step
        self._budget = budget
        self._demand, self._never_branches = demand, chains
        self._chosen = range(sum(not runner.standby for runner in runners))
        self._standing: list[int] = []  # those on standby that follow a running request
        # One proposer's whole drafts need no look from the host, so they can stay on the device.
        self._only = runners[0] if len(self._chosen) == 1 and not budget else None
        self._widths = [runner.max_nodes for runner in runners if not runner.standby]
        self._calibrations = {greedy: Calibration(len(runners)) for greedy in (False, True)}
        self._candidates: dict[Completion, Candidates] = {}
        self._offers: dict[int, dict[int, Tree]] = {}  # the step's drafts, by chunk and proposer
        self._verified: Ranking = {}
        self._saved = 0.0  # seconds that the step's drafts are expected to save
        self._sampled = False  # the step's drafts were drawn with noise of their own
        self._cold_runs = 0  # before the step
        # The step's laps are priced after its pass, when the device is sure to have finished them.
        self._watch = watch
        self._readings: list[tuple[int, int, int]] = []  # the proposer, rows and lap of each long one
        self._calls: dict[int, tuple[DraftRequest, int]] = {}  # by proposer, with their laps
        self._merging: int | None = None  # its lap, unless drafting compiled or captured something
        self._resting = False  # no proposer has anything to read or to draft in this step
        # Even a step at rest costs a small model 2%, so a few more may follow it with no plan and no record. The last
        # of those has its record, from which proposers learn of the newest pass.
        self._quiet = self._quiet_load = 0  # how many are still to come, and for how many completions
        self._unplanned = 0  # how many there have been
        self._upkeep = 0.0  # the host's seconds for the step's drafts outside those laps

    @property
    def only(self) -> ProposerRunner | None:
        """The proposer whose drafts go straight to the pass, if there is such a one."""
        return self._only

    @property
    def direct(self) -> ProposerRunner | None:
        """The same, unless this step merges its drafts with those of a proposer on standby."""
        return None if self._standing else self._only

    @property
    def _chains(self) -> bool:
        """Whether no draft may branch in this step. A batch that holds sampled drafts has only chains."""
        return self._never_branches or bool(self._standing and any(runner.has_own_noise for runner in self.runners))

    def plan(self, running: Sequence[Completion]) -> int | None:
        """Return the nodes to make room for in each draft, or None for all that the policy allows."""
        if self._quiet:
            self._quiet = self._quiet - 1 if len(running) == self._quiet_load else 0
            self._unplanned += 1
            return 0
        self._standing = [n for n in range(len(self._chosen), len(self.runners)) if self.runners[n].is_busy]
        if not self._budget:
            return None if self.runners else 0
        self._cold_runs = cold_runs()
        requests = max(sum(completion.generated > 0 for completion in running), 1)
        self._widths = self._budget.plan(requests, [runner.in_doubt for runner in self.runners if not runner.standby])
        widths = list(zip(self.runners, self._widths, strict=False))
        # Finding the likeliest tokens costs time for each row, which no step should pay for an idle proposer.
        active = (runner for runner, width in widths if width)
        self.likeliest = max((runner.proposer.needs.likeliest for runner in active), default=0)
        demand = self._demand
        self._resting = not (self._standing or any(width or runner.has_taps for runner, width in widths))
        nodes = demand.nodes if self._standing else min(sum(self._widths), demand.nodes)
        if requests <= FEW_REQUESTS and (self._standing or any(width and one.reaches for one, width in widths)):
            nodes = max(nodes, min(demand.longest, demand.rows // requests - 1))
        return min(nodes, STEP_NODES // requests)

    def propose(self, chunks: Sequence[Chunk]) -> DraftBatch | None:
        if direct := self.direct:
            request = self._request_for(0, chunks)
            direct.catch_up(request.readers)
            return direct.propose(request)
        self._offers, self._readings, self._calls, self._merging = {}, [], {}, None
        self._saved = 0.0
        watch = self._watch
        self._resting = self._resting and not any(chunk.whole for chunk in chunks)
        if self._resting:
            self._sampled = False
            watch.start(queues=False)
            return None
        start = time.perf_counter()
        requests = [self._request_for(number, chunks) for number in self._chosen]
        self._upkeep = time.perf_counter() - start
        queues = any(map(_leaves_reading_queued, self.runners, requests))
        may_only_read = bool(self._standing) and any(runner.on_device for runner in self.runners)
        watch.start(queues=bool(self._budget) and (queues or may_only_read))
        sampled: DraftBatch | None = None
        for number in self._standing:
            self._ask_standby(number, chunks)
        waited = [watch.lap()] if self._standing else []
        below = [one.stands_in_below for one in self._budget.stats] if self._budget else [0.0] * len(requests)
        last = [runner.proposer.needs.target_kv for runner in self.runners]  # as the others' drafts are its guesses
        for number in sorted(self._chosen, key=lambda number: (below[number], last[number])):
            runner, request = self.runners[number], requests[number]
            if not request.readers:
                continue
            request.branching = not self._chains
            if below[number] and self._speed_so_far(chunks) >= below[number]:
                request.asked = {}
            if self._standing or (self._offers and runner.on_device):
                asked = request.asked.items()
                request.asked = {n: one for n, one in asked if not self._covered(runner, n, chunks[n], one[1])}
            if (rows := runner.catch_up(request.readers)) > _LONG_READING * len(request.readers):
                self._readings.append((number, rows, watch.lap()))
            if last[number] and len(request.asked) == 1:
                [index] = request.asked
                request.help = gather_help(self.runners, chunks[index], self._offers.get(index, {}))
            trees, drafts = runner.propose_and_read(request)
            for index, tree in trees.items():  # to drop a sampled token for what it is would bias the output
                pruned = tree if runner.has_own_noise else chunks[index].completion.processors.prune(tree)
                self._offers.setdefault(index, {})[number] = pruned
            if drafts and drafts.sampled and not runner.sampler.shares_noise:
                sampled = drafts
            lap = watch.lap()
            if trees:
                self._calls[number] = (request, lap)
        self._sampled = bool(sampled)
        if not self._offers:
            return None
        trees = self._choose(chunks, sum(map(watch.seconds, [*waited, *(lap for _, lap in self._calls.values())])))
        # Sampled drafts keep their places, which are those of their distributions.
        kept = list(sampled.chunks) if sampled else []
        others = [index for index, tree in trees.items() if tree and index not in kept]
        # A draft from standby is judged by the same rule, and so with the same noise, whatever is drafted beside it.
        first = self.runners[0]
        with_probs = bool(sampled) or (first.has_own_noise and any(0 not in self._offers[index] for index in others))
        for row, index in enumerate(others if with_probs else (), len(kept)):
            first.sampler.make_certain(row, trees[index].tokens)
        kept += others
        chosen = [trees[index] for index in kept]
        drafts = DraftBatch(kept, [*map(len, chosen)], None, with_probs, chosen) if any(chosen) else None
        lap = watch.lap()
        self._merging = lap if cold_runs() == self._cold_runs else None
        return drafts

    def _ask_standby(self, number: int, chunks: Sequence[Chunk]) -> None:
        runner = self.runners[number]
        asked = {
            index: (chunk.completion, min(chunk.draft_limit, runner.long_nodes))
            for index, chunk in enumerate(chunks)
            if chunk.draft_limit and runner.follows(chunk.completion)
        }
        request = DraftRequest([completion for completion, _ in asked.values()], asked, branching=not self._chains)
        if self._budget and not any(chunk.whole for chunk in chunks):
            request.floors = self._budget.floors(None, runner.max_nodes, runner.long_nodes)
        runner.catch_up(request.readers)
        for index, tree in runner.propose_and_read(request)[0].items():
            if pruned := chunks[index].completion.processors.prune(tree):
                self._offers.setdefault(index, {})[number] = pruned

    def _speed_so_far(self, chunks: Sequence[Chunk]) -> float:
        """The tokens per second that a lone request should get from the drafts that have been made for it."""
        if not self._budget or len(self._offers) != 1 or any(chunk.whole for chunk in chunks):
            return 0.0
        [(index, offers)] = self._offers.items()
        (candidates := self._candidates_of(chunks[index].completion)).merge(offers.items())
        return self._budget.best_speed(sorted((node.reach for node in candidates.nodes), reverse=True), 1, 0.0)

    def _covered(self, runner: ProposerRunner, index: int, chunk: Chunk, nodes: int) -> bool:
        """Whether cheap proposers have drafted about all that a dear one's `nodes` could add for a chunk."""
        # A draft with noise of its own cannot be merged, and one that a seed must replay cannot depend on what has
        # been learnt. So there it is one or the other, by their own confidence.
        exclusive = runner.has_own_noise or chunk.whole
        offers = self._offers.get(index, {})
        cheap = (
            self._standing if exclusive or not self._budget else [n for n in offers if not self.runners[n].on_device]
        )
        standing = [(number, offers[number]) for number in cheap if number in offers]
        if not (standing and (exclusive or runner.on_device)):
            return False
        candidates = Candidates(Calibration(len(self.runners))) if exclusive else self._candidates_of(chunk.completion)
        candidates.merge(standing)
        covered = sum(candidates.nodes[node].reach for node in candidates.best_path()) >= _COVERED * nodes
        if exclusive and not covered:
            del self._offers[index]
        return covered

    def _request_for(self, number: int, chunks: Sequence[Chunk]) -> DraftRequest:
        """Decide which completions a proposer reads in this step, and which it drafts for."""
        runner, width = self.runners[number], self._widths[number]
        budget = self._budget
        stats = budget.stats[number] if budget else None
        replaying = any(chunk.whole for chunk in chunks)
        if stats and not (width or replaying or runner.has_taps):
            return DraftRequest([], {})
        limit = runner.long_nodes if stats and stats.width and runner.reaches and not replaying else width
        readers, asked = [], {}
        idle = []  # (unread rows, chunk) for each decoding completion that the plan leaves out
        for index, chunk in enumerate(chunks):
            completion = chunk.completion
            if not runner.follows(completion):
                continue
            awaited = [completion] * (chunk.awaited and runner.has_taps)
            if chunk.decoding and not chunk.draft_limit:
                readers += awaited
                continue
            # Observing waits while no draft is wanted, but a prompt's features would pile up.
            forced = chunk.whole or (not chunk.decoding and runner.has_taps)
            if budget and stats and not forced:
                lengths = completion.generated, completion.request.max_tokens
                unread = runner.unread(completion) - _LONG_READING
                if not (stats.width and (unread <= 0 or budget.worth_reading(number, unread, *lengths))):
                    readers += awaited
                    idle += [(unread, index)] * (chunk.decoding and not awaited)
                    continue
            readers.append(completion)
            if chunk.decoding:
                asked[index] = (completion, min(chunk.draft_limit, runner.max_nodes if chunk.whole else limit))
        if not (budget and stats and width) or replaying:
            return DraftRequest(readers, asked)
        if idle and not asked:
            # Trials go round, to whichever has gone unread for longest; a streak stays with its request.
            quick = [] if stats.on_streak else [entry for entry in idle if budget.is_quick(number, entry[0])]
            unread, index = max(quick, default=min(idle))
            if stats.affords_trial(unread):
                chunk = chunks[index]
                asked[index] = (chunk.completion, min(chunk.draft_limit, width))
                return DraftRequest([*readers, chunk.completion], asked)
        return DraftRequest(readers, asked, budget.floors(number, width, limit), partial(self._reach, number))

    def _reach(self, number: int, completion: Completion, confidence: Sequence[float]) -> float:
        return self._candidates_of(completion).chain_reach(number, confidence)

    def _candidates_of(self, completion: Completion) -> Candidates:
        if completion not in self._candidates:
            self._candidates[completion] = Candidates(self._calibrations[completion.request.params.greedy])
        return self._candidates[completion]

    def _choose(self, chunks: Sequence[Chunk], drafting_seconds: float) -> dict[int, Tree]:
        """Merge each request's offers, and keep the nodes of the whole batch that are worth their rows."""
        merged = {index: self._candidates_of(chunks[index].completion) for index in self._offers}
        for index, candidates in merged.items():
            candidates.merge(self._offers[index].items())
        drafts = MergedDrafts(chunks, merged, self._demand.nodes, self._chains)
        if self._budget:
            self._verified, self._saved = drafts.worth_their_rows(self._budget, drafting_seconds)
        else:
            self._verified = drafts.whole()
        names = [runner.label for runner in self.runners]
        return {index: merged[index].tree(own, names) if own else NO_DRAFT for index, own in self._verified.items()}

    def _account(self, budget: Budget, recording: Sequence[float]) -> None:
        """Tell the budget what each proposer offered and cost, with the seconds of its `recording` after the pass.

        A node is credited to the cheapest that had it, or shared among those that cost about the same.
        """
        for number, rows, lap in self._readings:
            budget.record_reading(number, rows, self._watch.seconds(lap))
        if self._merging is None or not self._calls:
            return
        start = time.perf_counter()
        spent = {number: (request, self._watch.seconds(lap)) for number, (request, lap) in self._calls.items()}
        for number, (request, seconds) in spent.items():
            budget.stats[number].note_seconds(seconds / len(request.asked))
        sizes: dict[int, list[int]] = {number: [] for number in spent}
        for number, (request, _) in spent.items():
            stats, width = budget.stats[number], self._widths[number]
            cheaper = {other for other in spent if budget.stats[other].is_cheaper_than(stats)}
            peers = {other for other in spent if not stats.is_cheaper_than(budget.stats[other])}
            for index, (completion, limit) in request.asked.items():
                sizes[number].append(size := len(self._offers[index][number]))
                planned = min(limit, width) if self.runners[number].reaches else limit
                # Without the dearer ones it could not tell its good nodes so well, and they are judged against that.
                helped = not peers.issuperset(self._offers[index].keys() & spent.keys())
                ranks = own_reaches(self._offers[index][number]) if helped else None
                credited = [
                    (vote.index, ranks[vote.index] if ranks else node.reach, node.reach, node.share(cheaper, peers))
                    for node in self._candidates[completion].nodes
                    for vote in node.votes
                    if vote.proposer == number and vote.index < planned
                ]
                stats.record_draft(planned, min(size, planned), credited)
        shared = self._watch.seconds(self._merging) + self._upkeep + time.perf_counter() - start
        for number, (_, seconds) in spent.items():
            budget.stats[number].record_call(sizes[number], seconds + recording[number] + shared / len(spent))

    def update(self, outputs: Sequence[ChunkOutput], drafts: DraftBatch | None) -> None:
        """Keep what the proposers need of a committed pass, and learn from its tokens and its time."""
        decoding = all(output.chunk.decoding for output in outputs)
        if self._quiet and self._resting and decoding:
            return
        skipped, self._quiet, self._unplanned = self._unplanned, 0, 0
        if self._budget:
            drafting, seconds = self._watch.split()
        start = time.perf_counter()
        if direct := self.direct:
            direct.report_faults(drafts, dict(enumerate(output.chunk.completion for output in outputs)))
        for index, output in enumerate(outputs):
            if direct and output.round and output.round.draft:
                direct.count_draft(hit=bool(output.round.path))
                direct.count_tokens(output, output.draft, len(output.draft))
            elif not direct and output.round and (candidates := self._candidates.get(output.chunk.completion)):
                if not ((offers := self._offers.get(index, {})) or candidates.ungraded):
                    continue
                for number, offer in offers.items():
                    self.runners[number].count_tokens(output, offer, candidates.backed(self._verified[index], number))
                self._grade(candidates, offers, output)
        self._upkeep += time.perf_counter() - start
        recording = []
        for runner in self.runners:
            start = time.perf_counter()
            if not runner.standby or runner.is_busy or not decoding:  # it takes up a request at its prompt
                runner.record(outputs)
            recording.append(time.perf_counter() - start if decoding else 0)
        if self._budget:
            self._account(self._budget, recording)
        if self._budget and cold_runs() == self._cold_runs and not self._may_have_run_ahead(outputs):
            rows = sum(output.chunk.count + len(output.draft) for output in outputs)
            tokens = sum(len(output.tokens) for output in outputs) if decoding else None
            long = bool(drafts) and any(len(output.draft) > self._demand.nodes for output in outputs)
            planned = not (long or any(number in own for own in self._offers.values() for number in self._standing))
            self._budget.record(rows, len(outputs), tokens, seconds, drafting if self._offers else 0, planned)
            if skipped:
                self._budget.count_plain_steps(skipped - 1)
            elif self._resting and decoding and not any(one.ungraded for one in self._candidates.values()):
                self._quiet, self._quiet_load = self._budget.quiet_steps(), len(outputs)

    def _may_have_run_ahead(self, outputs: Sequence[ChunkOutput]) -> bool:
        """A pass that no proposer follows can be queued in the step before, and then seems to take next to no time."""
        followed = (runner.follows(output.chunk.completion) for runner in self.runners for output in outputs)
        return bool(self._budget and self._budget.pricing.graphs) and not any(followed)

    def _grade(self, candidates: Candidates, offers: dict[int, Tree], output: ChunkOutput) -> None:
        sampled = self._sampled and not output.chunk.completion.request.params.greedy
        for number in (number for number, tree in offers.items() if tree):
            chances = candidates.first_tokens(number)
            self.runners[number].count_draft(hit := output.tokens[0] in chances)
            if self._budget and number in self._chosen and (output.draft or not sampled):
                saved = self._saved if len(offers) == len(self._offers) == 1 else 0
                self._budget.stats[number].record_outcome(sum(chances.values()), hit, saved)
        # A sampled token is accepted more often than it matches by chance, so there only verified nodes are graded.
        candidates.grade(output.tokens[: len(output.draft)] if sampled else output.tokens)
        if sampled:
            candidates.forget()

    def forget(self, runner: ProposerRunner) -> None:
        """Drop what has been learnt of a proposer's drafts, because it has a new head."""
        number = self.runners.index(runner)
        for calibration in self._calibrations.values():
            calibration.forget(number)
        if self._budget:
            self._budget.forget(number, runner.max_nodes)

    def release(self, completion: Completion) -> None:
        self._candidates.pop(completion, None)
        if self._budget and completion.finish_reason in ("stop", "length"):
            self._budget.record_reply(completion.generated if completion.finish_reason == "stop" else None)
        for runner in self.runners:
            runner.release(completion)
