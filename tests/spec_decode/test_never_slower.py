"""The budget near break-even and with several proposers, on a simulated machine that charges for planning too."""

import random
import time
from functools import cache
from itertools import count

import forerun
from forerun import Engine
from forerun.core.spec_decode.budget import ProposerStats
from support import greedy, ids, plugin, tiny

SAID = 7


def pass_ms(rows):
    return max(6 + rows, 1.6 * rows)


@cache
def difficulty(position):
    return random.Random(position).random()


class Machine:
    """The target always says one token. Proposers agree on which places are hard, as real ones largely do."""

    def __init__(self, monkeypatch, plan_ms=0.0, **proposers):
        """Each proposer is given as its chance of being right, and its milliseconds for a call and for a level."""
        self.now, self.speed, self.work, self.random = 0.0, 1.0, 0.0, random.Random(0)
        self.calls, self.names, self.spans = dict.fromkeys(proposers, 0), count(), []
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        machine, plan = self, ProposerStats.plan
        monkeypatch.setattr(ProposerStats, "plan", lambda *given: self.spend(plan_ms) or plan(*given))

        class Passes(forerun.Observer):
            def observe(self, observation):
                spans = observation.spans
                machine.spend(pass_ms(sum(1 + len(one.round.draft) if one.round else len(one.tokens) for one in spans)))

        def guesser(name, right, call_ms, level_ms):
            class Guesser(forerun.Proposer):
                needs = forerun.Needs(max_nodes=8)

                def observe(self, observation):
                    machine.spans += observation.spans

                def propose(self, proposal):
                    machine.calls[name] += 1
                    machine.spend(call_ms + level_ms * max(proposal.limits))
                    rows = zip(proposal.slots, proposal.positions, proposal.limits, strict=True)
                    places = [[slot * 4096 + position + n for n in range(limit)] for slot, position, limit in rows]
                    if callable(right):  # it knows where it is right
                        return forerun.Draft.from_lists([[SAID] * len(row) * right(row[0]) for row in places])
                    return forerun.Draft.from_lists([[SAID + (difficulty(n) > right) for n in row] for row in places])

            return Guesser

        self.engine = Engine(
            tiny(max_position_embeddings=4096, num_hidden_layers=1),
            speculative_config={"method": list(proposers)},
            observers={"passes": {}},
            plugins=[plugin(passes=Passes, **{name: guesser(name, *own) for name, own in proposers.items()})],
        )

    def spend(self, milliseconds):
        self.speed = self.speed**0.99 * self.random.lognormvariate(0, 0.01)
        self.now += milliseconds * self.speed * self.random.lognormvariate(0, 0.05) / 1000
        self.work += milliseconds

    def serve(self, requests, tokens, reply=4000):
        """The speed-up, noise aside, over `tokens` for each of so many clients, who ask again as each reply ends."""
        work, before = self.work, self.engine.stats.generation_tokens
        while (done := (stats := self.engine.stats).generation_tokens - before) < requests * tokens:
            for _ in range(requests - stats.running - stats.waiting):
                length = self.random.randint(reply // 2, reply)
                self.engine.add_request(str(next(self.names)), ids([1]), greedy(length, logit_bias={SAID: 100}))
            self.engine.step()
        return done / requests * pass_ms(requests) / (self.work - work)


def test_two_proposers_with_the_same_drafts_are_not_each_credited_with_all_of_the_gain(monkeypatch):
    """One node of either gains 4% over plain decoding, and of both it loses 4%."""
    machine = Machine(monkeypatch, one=(0.28, 0.6, 0.02), twin=(0.28, 0.6, 0.02))
    machine.serve(1, 100)
    assert machine.serve(1, 400) > 1


def test_a_dear_but_sure_proposer_is_not_left_idle_beside_a_cheap_one(monkeypatch):
    """At their best lengths, the cheap one alone gives 1.34 and the sure one 1.80."""
    machine = Machine(monkeypatch, cheap=(0.5, 0.1, 0.01), sure=(0.9, 0.2, 1.2))
    machine.serve(1, 100)
    assert machine.serve(1, 400) > 1.55


def test_a_dear_proposer_stands_in_where_a_cheap_one_that_is_better_on_average_has_nothing(monkeypatch):
    """The cheap one gives 4.4 on five sixths of the text, so 2.8 in all. The sure one gives 1.6 on the rest."""
    machine = Machine(monkeypatch, sure=(0.9, 0.2, 1.7), copies=(lambda place: place % 180 < 150, 0.1, 0.01))
    machine.serve(1, 360)
    assert machine.serve(1, 720) > 2.95


def test_under_a_load_that_keeps_changing_idle_proposers_and_their_plans_cost_next_to_nothing(monkeypatch):
    machine = Machine(monkeypatch, plan_ms=1, cheap=(0.4, 0.4, 0.02), sure=(0.9, 0.2, 2))
    machine.serve(8, 40, reply=40)
    assert machine.serve(8, 200, reply=40) > 0.99 and machine.calls["sure"] < 6


def test_a_proposer_that_wakes_is_shown_the_newest_pass(monkeypatch):
    machine = Machine(monkeypatch, wrong=(0, 0.4, 0.02))
    machine.serve(2, 300, reply=200)
    decoded = [span for span in machine.spans if span.start + len(span.tokens) > 1]
    assert max(len(span.tokens) for span in decoded) > 12 and not machine.engine.stats.speculation.proposer_faults
    assert all(span.round.position + len(span.round.path) + 1 == span.start + len(span.tokens) for span in decoded)
