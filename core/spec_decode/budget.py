"""Decides how much each proposer drafts, and how much of that is verified.

Before a step, each proposer gets the width whose drafts have lately saved the most time beyond what they took. Once
they are made, the step verifies the nodes that give the most expected tokens per second.
"""

import time
from collections.abc import Iterable, Sequence
from itertools import accumulate, zip_longest
from typing import Literal, TypeAlias

import numpy as np

from forerun.core.spec_decode.costs import Array, DraftCost, PassCost, Pricing

STEP_NODES = 256  # the most in one step, for which memory is set aside
NEARLY_CERTAIN = 0.4  # the least chance of a whole path that goes beyond the planned size of a draft
_TRIAL_SHARE = 0.005  # of the time, for trying drafts that the plan leaves out
_TRIAL_NODES = 2
_NARROW = 4  # a narrow trial drafts one in so many of the planned nodes
_EARLY_DRAFTS, _EARLY_GAP, _LATER_GAP = 48, 5, 64  # the drafts from one such trial to the next, at first and later
_PLAUSIBLE = 0.6  # of the best size's speed: slower sizes are not probed
_PROBE_SHARE = 0.008  # of the time, for verifying other sizes than the best, when drafts double the speed
_CHECK_SHARE = 0.01  # of the time, for plain passes near break-even
_CLEAR_GAIN, _CLOSE = 0.25, 0.85  # none at this gain, nor in a step where plain has less of the best speed than this
_PLAN_STEPS = 16  # at least, between plans, while the load stays the same
_IDLE_PLAN_SHARE, _PLAN_SHARE = 0.002, 0.015  # of the time, for planning: a stale plan to draft is the dearer fault
_QUIET_STEPS = 12  # the most in a row that go unseen
_SAME_LOAD = 1.5  # a plan to draft nothing holds until the number of requests changes by this factor
_LEAST_PROBE = 0.03  # of a step: what a probe is charged, however free it seems
_VERIFYING = 0.02  # of a plain step: what it costs to have any draft at all
_UNTIMED = 0.015  # of a step: the most that a proposer adds to scheduling and to the pass, beyond its rows
_LEAST_GAIN = 0.02  # of the time; the best of many noisy estimates is too high, so a smaller one is likely a loss
_DEAR, _CLEARLY_FASTER = 0.25, 1.15  # a draft's time in plain steps, and a speed-up, of a proposer that stands in
_BINS = 16  # of a node's chance
_REMEMBERED = 150  # drafts
_RECENT = 40  # steps
_HOPES = 3.0  # made-up, hopeful drafts, so that a new proposer is tried at a fair width
_HORIZON = 200  # the most tokens of a reply that are counted on, to pay for reading its prompt
_LENIENCE = 0.7  # a proposer's own confidence is not calibrated, so its floors lie below the price

# Of a proposer's node: its index, the chance that would decide whether to verify it, its true chance, and its share.
Credit: TypeAlias = tuple[int, float, float, float]
Role: TypeAlias = Literal["helped", "head", None]  # it drafts in the target's KV cache, or reads hidden states


class ProposerStats:
    """One proposer's recent record: what each node of its drafts was worth, what they cost, and its planned width."""

    def __init__(self, most: int, pricing: Pricing, role: Role = None) -> None:
        self.role = role
        self.cost = DraftCost(pricing)
        self.width = 0  # nodes for each request
        self._floors: tuple[float, ...] = ()
        self.on_trial = False  # this step drafts more than the plan: for one request if that is 0, or else for all
        self.on_streak = False  # the last trial beat the odds
        self.surplus = 0.0  # seconds that it saves each request in a step
        self.stands_in_below = 0.0  # if set, it drafts only where the others' drafts give fewer tokens per second
        self.load = np.zeros((2, _BINS))  # a step's rows and tokens at that width, by the last bin that is verified
        self._seconds = 0.0  # that it has lately taken for one request
        self._most, self._pricing = most, pricing
        self._wide_drafts = 0  # so far, of those that could have been narrowed
        self._awaited = 0.0  # credit that the next trial waits for, as the last one could not pay for its reading
        self._surprised = False  # a trial has just beaten the odds
        self._credit = self._trial_cost = self._saving = 0.0  # seconds: for trials, of one, and to read before one
        self._expected = self._hits = 0.0
        hopes = 0.8 ** np.arange(1.0, most + 1)
        self._asked, self._offered = np.full(most, _HOPES), np.full(most, _HOPES)
        bins = ((1 - hopes) * _BINS).astype(int).clip(max=_BINS - 1)
        counts = _HOPES * np.eye(_BINS)[bins]
        # [its share of its nodes or all of them, rows or tokens, nodes from the best, bins]
        self._record = np.array([[counts, counts * hopes[:, None]]] * 2)
        self._drafts, self._nodes = list[tuple[int, int]](), list[Credit]()  # since the last plan

    def record_draft(self, limit: int, size: int, credited: Iterable[Credit]) -> None:
        self._drafts.append((limit, size))
        self._nodes += credited

    def _fold_in(self) -> None:
        for limit, size in self._drafts:
            self._asked[:limit] += 1
            self._offered[:size] += 1
        if self._nodes:
            index, rank, reach, share = np.array(self._nodes).T
            bins = ((1 - rank) * _BINS).astype(int).clip(max=_BINS - 1)
            places = index.astype(int) * _BINS + bins
            sums = [np.bincount(places, one, self._most * _BINS) for one in (share, share * reach, None, reach)]
            self._record += np.reshape(sums, self._record.shape)
        self._drafts, self._nodes = [], []
        fading = np.minimum(_REMEMBERED / self._asked, 1)
        for table in (self._asked, self._offered, self._record.swapaxes(2, 3)):
            table *= fading

    def note_seconds(self, seconds: float) -> None:
        self._seconds += (seconds - self._seconds) / 16

    def is_cheaper_than(self, other: "ProposerStats") -> bool:
        """A head counts as dearer than a proposer that it can guess for, so that it is judged by what it adds to it."""
        if {self.role, other.role} == {"helped", "head"}:
            return self.role == "helped"
        return self._seconds < other._seconds / 2

    def record_call(self, sizes: Sequence[int], seconds: float) -> None:
        self.cost.record(sizes, seconds)
        self._credit -= self._trial_cost if self.on_trial else 0

    def record_outcome(self, chance: float, hit: bool, seconds_saved: float) -> None:
        """Count whether a draft had the next token. `chance` is how likely that had been predicted to be."""
        fading = 1 - 1 / _REMEMBERED
        self._expected, self._hits = self._expected * fading + chance, self._hits * fading + hit
        if hit and not self.width:  # a trial that beats the odds, or pays for itself, is followed by another
            self._surprised = chance < 0.5
            self._credit += seconds_saved

    def affords_trial(self, unread: int) -> bool:
        """If a trial is due and its credit covers reading `unread` tokens, charge for them and return True."""
        reading = self.cost.reading_seconds(unread)
        if not self.on_trial or (reading and self._credit < self._trial_cost + reading):
            if self.on_trial:  # it is asked again once it has saved more, as a shorter text may have come by then
                self._saving, self._awaited = reading, min(2 * self._credit, self._trial_cost + reading)
            return False
        self._credit -= reading
        self._saving = self._awaited = 0.0
        return True

    def plan(self, requests: int, plain: float, added: Array, rate: float, others: Array) -> None:
        """Set the width and floors, from the seconds of a `plain` step and those `added` by 0, 1, 2 ... more rows.

        Seconds are priced at `rate`, in tokens per second. Its nodes compete for the cheap rows with the `load` of
        `others`, so only what they add to that counts.
        """
        self._fold_in()
        share = requests / self._asked
        # By width, and by the last bin that is verified.
        loads = np.zeros((2, 2, self._most + 1, _BINS))
        loads[:, :, 1:] = (self._record * share[:, None]).cumsum(2).cumsum(3)
        loads[:, 1] *= min((self._hits + 1) / (self._expected + 1), 2)  # chances from before calibration caught up
        # Its share adds to the others' load. But a sure proposer also shows which of their nodes are wrong, and spares
        # those rows, so a step is worth at least what its own draft is.
        rows, tokens = np.stack([loads[0] + others[:, None], loads[1]], 1)
        verifying = np.asarray(np.interp(rows, np.arange(len(added)), added, right=np.inf))
        nodes = (self._offered * share).cumsum()
        seconds = np.append(0, self.cost.seconds(requests, np.minimum(np.arange(1, self._most + 1), nodes), nodes))
        # After an easy stretch, the rate is one that no width could reach, at which a dear proposer would seem to lose.
        rate = min(rate, float(((requests + tokens) / (plain + verifying + seconds[:, None])).max()))
        prices, gains = added * rate, (tokens - verifying * rate).max((0, 2)).clip(min=0)
        surplus = (gains - gains[0]) / rate - seconds - np.minimum(seconds / 2, _UNTIMED * requests / rate)
        self.width = int(surplus.argmax()) if surplus.max() > _LEAST_GAIN * requests / rate else 0
        alone = ((requests + tokens[1]) / (plain + verifying[1] + seconds[:, None])).max(1)
        own, self.stands_in_below = int(alone.argmax()), 0.0
        if not self.width and requests == 1 and seconds[own] > _DEAR * plain and alone[own] * plain > _CLEARLY_FASTER:
            # It is no better than the others on average, but they may be good only while a reply copies.
            self.width, self.stands_in_below = own, float(alone[own])
            rate, surplus[own] = self.stands_in_below, (alone[own] * plain - 1) * plain / 2
            prices = added * rate
        self.load = loads[0, :, self.width]
        self.surplus = float(surplus[self.width]) / requests
        if self.width:  # a wider draft earns some of its cost back, so a close call is tried often
            wider, self._awaited = self.trial_width, 0.0
            loss = max(surplus[self.width] - surplus[wider], (seconds[wider] - seconds[self.width]) / 8)
            self._trial_cost = float(loss)
        else:
            self._trial_cost = float(self.cost.seconds(1, *np.full((2, 1), self.trial_width))[0])

        # A draft's node i adds at least the cheapest mean price of a run of rows from there, and its own drafting.
        # Once most experts are awake rows get cheaper, so a run that follows the others' earlier nodes counts too.
        indices, ends = np.arange(min(len(prices) - 1, self._most)), np.arange(len(prices))
        starts = np.stack([indices, np.minimum(indices * requests, len(prices) - 2)])[..., None]
        runs = ends - starts
        least = np.where(runs > 0, (prices - prices[starts]) / np.maximum(runs, 1), np.inf).min((0, 2))
        shorter, longer = self.cost.seconds(requests, np.array([0.0, 1]), np.array([0.0, requests]))
        self._floors = tuple((_LENIENCE * least + (longer - shorter) * rate / requests).tolist())

    @property
    def floors(self) -> tuple[float, ...]:
        """As in `Proposal`. A trial lowers them, or a bucket that once seemed dear would never be reached again."""
        if self._pricing.explores and self.on_trial and self.width:
            return tuple(min(floor, self._pricing.probe_chance) for floor in self._floors)
        return self._floors

    @property
    def drafts_to_spare(self) -> bool:
        return self.on_trial or self.width == self._most

    @property
    def credit_needed(self) -> float:
        """The seconds that it lacks for its next trial."""
        return max(self._trial_cost, self._awaited) - self._credit

    @property
    def trial_width(self) -> int:
        return min(max(2 * self.width, _TRIAL_NODES), self._most)

    def begin_step(self, allowance: float, in_doubt: bool) -> int:
        """Return the nodes to ask the proposer for. `allowance` is the seconds that it has gained for trials."""
        self._credit = min(self._credit + allowance, self._trial_cost + 2 * self._saving)
        self.on_streak = self._surprised
        urged = not self.width and (self._surprised or in_doubt)
        self.on_trial = self.width < self._most and (self.credit_needed <= 0 or urged)
        self._surprised = False
        if self._pricing.explores and self.width >= _NARROW and not self.on_trial:
            # Drafts of one size cannot tell the cost of a call from that of its nodes.
            self._wide_drafts += 1
            if not self._wide_drafts % (_EARLY_GAP if self._wide_drafts < _EARLY_DRAFTS else _LATER_GAP):
                return self.width // _NARROW
        return self.trial_width if self.on_trial else self.width


class Budget:
    """Sets each proposer's width before a step, and then the number of nodes that the step verifies."""

    def __init__(self, most: Sequence[int], pricing: Pricing, longest: int = 0, roles: Sequence[Role] = ()) -> None:
        """`most` has each proposer's largest planned draft. A nearly certain one may have `longest` nodes."""
        self.pricing = pricing
        self.stats = [ProposerStats(nodes, pricing, role) for nodes, role in zip_longest(most, roles)]
        self._passes = PassCost(pricing)
        self._most, self._longest = max(most), max(*most, longest)
        self._requests = self._age = 0  # the requests that the plan is for, and the steps so far
        self._last_load = 0  # the requests in the last step
        self._planned_at = 0  # the age at the last plan
        self._plan_debt = 0.0  # seconds of planning that the steps since have not yet paid for
        self._trial_share = _TRIAL_SHARE
        self._plain_seconds = self._rate = 1.0  # the time of a step without drafts, and tokens per second
        self._added = [0.0]  # the seconds that 0, 1, 2 ... nodes add to such a step
        self._tokens = self._time = 1.0  # of a recent step: tokens for each request, and its time in plain steps
        self._reply, self._replies = float(_HORIZON), 0  # the mean length of recent replies, and their number
        self._have_read: set[int] = set()
        self._unspent = 0.0  # seconds of decoding that trials have not yet had their share of
        self._probe_credit = -_LEAST_PROBE  # in steps; none is given in advance, which a short run would feel
        self._check_credit = 0.0  # the same, for plain passes
        self._probed: set[int] = set()

    def plan(self, requests: int, in_doubt: Sequence[bool]) -> list[int]:
        """Return the nodes that each proposer may draft for a request. One that is `in_doubt` is at least tried."""
        if self._needs_plan(requests):
            start = time.perf_counter()
            self._make_plan(requests)
            # One stall must not put off the next plan for long.
            self._plan_debt = min(time.perf_counter() - start, self._plain_seconds)
        self._last_load = requests
        allowance, self._unspent = self._unspent * self._trial_share / len(self.stats), 0.0
        return [one.begin_step(allowance, doubt) for one, doubt in zip(self.stats, in_doubt, strict=True)]

    def _needs_plan(self, requests: int) -> bool:
        """A plan can take a third as long as a small model's step, so it is made only when it may matter."""
        since = self._age - self._planned_at
        if not self._requests or (since and self._age in (1, 2, 3, 4, 6, 8, 12)):  # early steps teach the most
            return True
        if requests == self._requests:
            changed = False
        elif any(one.width for one in self.stats):
            changed = True
        else:
            changed = not 1 / _SAME_LOAD < requests / self._requests < _SAME_LOAD
        # A request that ends is often replaced in the next step.
        if changed and not self._requests - 1 == requests < self._last_load:
            return True
        return since >= _PLAN_STEPS and (self._plan_debt <= 0 or any(one.on_streak for one in self.stats))

    def _make_plan(self, requests: int) -> None:
        self._requests, self._planned_at = requests, self._age
        self._plain_seconds = self._passes.curve(requests, 0)[0]
        self._rate = max(self._tokens / self._time, 1) * requests / self._plain_seconds
        self._added = self._row_seconds(requests, requests * self._longest)
        added = np.array(self._added[: requests * self._most + 1])
        for one in self.stats:  # a dearer proposer cannot crowd out a cheap one
            rivals = (other.load for other in self.stats if other is not one and not one.is_cheaper_than(other))
            one.plan(requests, self._plain_seconds, added, self._rate, sum(rivals, np.zeros((2, _BINS))))
        # Where even a certain node would hardly repay its row, a trial has little to find.
        margin = 1 - (added[1:] * self._rate / np.arange(1, len(added))).min(initial=1)
        self._trial_share = _TRIAL_SHARE * min(max(2 * margin, 0.2), 1)

    def quiet_steps(self) -> int:
        """After a step in which nothing was drafted, count the steps that can pass before a trial is due."""
        allowance = self._plain_seconds * self._trial_share / len(self.stats)
        steps = min(min(one.credit_needed for one in self.stats) / allowance, _QUIET_STEPS)
        return int(steps) if steps > 1 and self._age > _PLAN_STEPS else 0

    def count_plain_steps(self, steps: int) -> None:
        """Count steps without drafts that were not timed."""
        self._age += steps
        self._unspent += steps * self._plain_seconds
        self._plan_debt -= steps * self._plain_seconds * _IDLE_PLAN_SHARE
        kept = (1 - 1 / _RECENT) ** steps
        self._tokens, self._time = 1 + (self._tokens - 1) * kept, 1 + (self._time - 1) * kept

    def floors(self, proposer: int | None, width: int, limit: int) -> tuple[float, ...]:
        """Return `Proposal.floors` for `limit` nodes, of which `width` are planned. One on standby has no record."""
        if proposer is None:
            cheapest = min((added / rows for rows, added in enumerate(self._added) if rows), default=0)
            planned: tuple[float, ...] = (_LENIENCE * cheapest * self._rate,) * width
        else:
            planned = self.stats[proposer].floors
        if limit <= width:
            return planned
        return (*planned[:width], *[max((NEARLY_CERTAIN, *planned[width - 1 : width + 1]))] * (limit - width))

    def forget(self, proposer: int, most: int) -> None:
        self.stats[proposer] = ProposerStats(most, self.pricing, self.stats[proposer].role)
        self._requests = 0  # which calls for a new plan

    def _row_seconds(self, rows: int, extra: int) -> list[float]:
        """Return the seconds that 0 to `extra` nodes would add to a pass of `rows`."""
        # A lone request gains much from finding cheap rows. A large batch gains little, so there doubt counts against.
        # Among experts, a lone request's rows are dear and a batch's may be cheap, so neither holds.
        optimism = 0 if self.pricing.picked else 1 / self._requests - 0.5
        added = self._passes.curve(rows, min(extra, STEP_NODES), optimism)[1]
        added[1:] += _VERIFYING * self._plain_seconds * (1 - 1 / self._requests)  # alone, the curve holds it
        least = np.arange(len(added)) * (self.pricing.least_price * self._plain_seconds / self._requests)
        return (np.maximum.accumulate(added - least) + least).tolist()

    def worth_reading(self, proposer: int, rows: int, written: int, most: int) -> bool:
        """Whether a proposer's drafts for the rest of a reply should make up for the rows that it must first read."""
        # A reply that has outlasted the usual length is likely to go on for as long again.
        left = min(most - written, max(self._reply - written, written), _HORIZON)
        stats = self.stats[proposer]
        return stats.cost.reading_seconds(rows) <= stats.surplus * left / self._tokens

    def is_quick(self, proposer: int, rows: int) -> bool:
        """Whether a proposer reads so many rows within the time of a step."""
        return self.stats[proposer].cost.reading_seconds(rows) <= self._plain_seconds

    def record_reading(self, proposer: int, rows: int, seconds: float) -> None:
        # A first reading that takes longer than the target's own has compiled something.
        # With graphs, the target's own is not known.
        if proposer in self._have_read or (not self.pricing.graphs and seconds <= self._passes.curve(rows, 0)[0]):
            self.stats[proposer].cost.record_reading(rows, seconds)
        self._have_read.add(proposer)

    def record_reply(self, tokens: int | None) -> None:
        """Count a finished reply. `tokens` is None if a limit cut it short."""
        self._replies = min(self._replies + 1, 16)
        self._reply += (min(tokens or _HORIZON, _HORIZON) - self._reply) / self._replies

    def _outlook(
        self, reaches: Sequence[float], rows: int, drafting_seconds: float
    ) -> tuple[list[float], list[float], list[float]]:
        """For 0, 1, 2 ... of the nodes: the seconds that they add, the step's tokens, and its tokens per second."""
        added = self._added if rows == self._requests else self._row_seconds(rows, len(reaches))
        tokens = list(accumulate(reaches[: len(added) - 1], initial=float(self._requests)))
        # A prompt's time is left out: beside it, any node would seem to cost next to nothing.
        speeds = [gain / (self._plain_seconds + drafting_seconds + added[n]) for n, gain in enumerate(tokens)]
        return added, tokens, speeds

    def best_speed(self, reaches: Sequence[float], rows: int, drafting_seconds: float) -> float:
        """The tokens per second that `cut` could get from these nodes."""
        return max(self._outlook(reaches, rows, drafting_seconds)[2])

    def cut(self, reaches: Sequence[float], rows: int, drafting_seconds: float) -> tuple[int, float]:
        """Return how many nodes to add to a pass of `rows`, and the seconds saved. `reaches` must be descending."""
        added, tokens, speeds = self._outlook(reaches, rows, drafting_seconds)
        count = speeds.index(max(speeds))
        if self._probe_credit > 0 and rows == self._requests and any(one.drafts_to_spare for one in self.stats):
            likely = sum(reach > self.pricing.probe_chance for reach in reaches)
            count = self._probe(speeds[: max(count, likely) + 1], count)
        elif count and self._check_credit > 0 and rows == self._requests and speeds[0] > _CLOSE * speeds[count]:
            # If every pass had a draft, its rows' time could not be told from the plain pass's.
            self._check_credit -= max(1 - speeds[0] / speeds[count], _LEAST_PROBE)
            count = 0
        return count, (tokens[count] - self._requests) / self._rate - added[count]

    def _probe(self, speeds: Sequence[float], best: int) -> int:
        """Choose a number of nodes other than the best, because a size that never runs is never timed again."""
        sizes = {size for size, speed in enumerate(speeds) if speed > _PLAUSIBLE * speeds[best] or size == best + 1}
        if sizes <= self._probed | {best}:
            self._probed.clear()
        self._probed.add(best)
        # One node more comes first, and then whichever size lies farthest from those that this round has timed.
        fresh = list(sizes - self._probed) or [best]
        gaps = abs(np.subtract.outer(fresh, list(self._probed))).min(1)
        size = best + 1 if best + 1 in fresh else fresh[int(gaps.argmax())]
        self._probed.add(size)
        self._probe_credit -= max(1 - speeds[size] / speeds[best], _LEAST_PROBE)
        return size

    def record(
        self,
        rows: int,
        requests: int,
        tokens: int | None,
        seconds: float,
        drafting_seconds: float,
        planned: bool = True,
    ) -> None:
        """Count a step. Its `tokens` are None if it held a prompt, and its `seconds` leave out drafting.

        Drafts that were not `planned` are far better than most, and would raise the price of rows for long after.
        """
        self._age += 1
        self._passes.record(rows, requests, seconds, with_prompt=tokens is None)
        self._plan_debt -= seconds * (_PLAN_SHARE if any(one.width for one in self.stats) else _IDLE_PLAN_SHARE)
        self._unspent += 0 if tokens is None else seconds
        if tokens is not None and requests == self._requests:
            added = self._added[min(rows - requests, len(self._added) - 1)]
            if planned:
                self._tokens += (tokens / requests - self._tokens) / _RECENT
                self._time += (1 + min((added + drafting_seconds) / self._plain_seconds, 10) - self._time) / _RECENT
            gain = max(self._tokens / self._time - 1, 0)
            self._check_credit = min(self._check_credit + _CHECK_SHARE * max(1 - gain / _CLEAR_GAIN, 0), _LEAST_PROBE)
            # Where drafts gain little, so would a better size.
            self._probe_credit = min(self._probe_credit + _PROBE_SHARE * min(max(gain, 0.2), 1.5), 1)
