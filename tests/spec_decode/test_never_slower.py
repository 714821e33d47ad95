"""The budget near break-even and with several proposers, on a simulated machine that charges for planning too."""

import random
import time
from functools import cache
from itertools import count

import pytest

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

    def __init__(self, monkeypatch, seed=0, plan_ms=0.0, **proposers):
        """Each proposer is given as its chance of being right, and its milliseconds for a call and for a level."""
        self.now, self.speed, self.work, self.random = 0.0, 1.0, 0.0, random.Random(seed)
        self.calls, self.names = dict.fromkeys(proposers, 0), count()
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

                def propose(self, proposal):
                    machine.calls[name] += 1
                    machine.spend(call_ms + level_ms * max(proposal.limits))
                    rows = zip(proposal.slots, proposal.positions, proposal.limits, strict=True)
                    places = [[slot * 4096 + position + n for n in range(limit)] for slot, position, limit in rows]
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
        work, before, plain = self.work, self.engine.stats.generation_tokens, 0
        while (done := (stats := self.engine.stats).generation_tokens - before) < requests * tokens:
            for _ in range(requests - stats.running - stats.waiting):
                length = self.random.randint(reply // 2, reply)
                self.engine.add_request(str(next(self.names)), ids([1]), greedy(length, logit_bias={SAID: 100}))
            self.engine.step()
        return (plain + done / requests * pass_ms(requests)) / (self.work - work)
