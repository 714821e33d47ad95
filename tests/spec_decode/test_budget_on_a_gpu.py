"""The budget on a modelled GPU, where rows are nearly free, the host's time counts, and work is queued."""

import math
import random
import time
from itertools import count

import pytest
import torch

import forerun
from forerun import Engine
from forerun.core.device.graphs import padded_rows
from forerun.core.device.stopwatch import Stopwatch
from forerun.core.spec_decode.costs import PRICINGS
from support import drain, greedy, ids, plugin, tiny

SAID, MOST = 7, 24
DEVICES = {  # milliseconds for a replayed pass, by its bucket's rows
    "8B": lambda rows: 5.7 * math.hypot(1, rows / 150),
    "8B, with tiles": lambda rows: 5.7 * math.hypot(1, rows / 150) * (1.25 if rows > 16 else 1),
    "small": lambda rows: 0.8 + rows / 1000,
}


class Machine:
    """The target always says one token. A proposer offers it among others, at rank r with the chance `right` / r."""

    def __init__(self, monkeypatch, device="8B", right=0.25, node_ms=0.01):
        self.device, self.right, self.node_ms = DEVICES[device], right, node_ms
        self.now, self.work, self.nodes, self.random, self.names = 0.0, 0.0, [], random.Random(0), map(str, count())
        self.slowed = 1.0  # a factor on the time of passes with more than 8 rows
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setitem(PRICINGS, ("cpu", False), PRICINGS["cuda", True])
        machine = self

        class Passes(forerun.Observer):
            def observe(self, observation):
                spans = observation.spans
                if not all(span.round for span in spans):
                    machine.spend(15, counted=False)  # a prompt's pass is launched kernel by kernel
                    return
                nodes = sum(len(span.round.draft) for span in spans)
                machine.spend(machine.pass_ms(len(spans) + nodes) * (machine.slowed if nodes > 7 else 1))
                machine.nodes.append(nodes / len(spans))

        class Fan(forerun.Proposer):
            needs = forerun.Needs(trees=True, max_nodes=MOST)

            def propose(self, proposal):
                roots = [machine.random.choices(range(MOST + 1), machine.chances())[0] for _ in proposal.slots]
                draft = proposal.grow(roots, self.children)
                machine.spend(0.03 + machine.node_ms * int(draft.lengths.sum()))
                return draft

            def children(self, hit):
                ranks = range(0 if hit is None else MOST)
                return [(SAID if rank == hit else 10 + rank, 0.25 / (1 + rank), None) for rank in ranks]

        model, plugins = tiny(max_position_embeddings=4096, num_hidden_layers=1), [plugin(fan=Fan, passes=Passes)]
        self.engine = Engine(model, speculative_config={"method": "fan"}, observers={"passes": {}}, plugins=plugins)

    def chances(self):
        each = [self.right / rank for rank in range(1, MOST + 1)]
        return [*each, 1 - sum(each)]

    def pass_ms(self, rows):
        return self.device(padded_rows(rows, 1024)) + 0.008 * rows

    def spend(self, milliseconds, counted=True):
        self.now += milliseconds * self.random.lognormvariate(0, 0.02) / 1000
        self.work += milliseconds * counted

    def tokens(self, nodes):
        return 1 + sum(self.chances()[: int(nodes)]) + nodes % 1 * self.chances()[int(nodes)]

    def best(self, requests):
        """The speed-up of the best fixed size."""
        costs = [self.pass_ms(requests * (1 + n)) + (n and 0.03 + requests * n * self.node_ms) for n in range(MOST + 1)]
        return max(self.tokens(n) * costs[0] / cost for n, cost in enumerate(costs) if requests * n <= 256)

    def serve(self, requests, steps):
        """The expected speed-up over plain decoding in so many steps, and their mean nodes for a request."""
        names = [next(self.names) for _ in range(requests)]
        for name in names:
            self.engine.add_request(name, ids([1]), greedy(4000, logit_bias={SAID: 100}))
        self.work, self.nodes = 0, []
        while len(self.nodes) < steps:
            self.engine.step()
        assert all(set(self.engine.abort(name).outputs[0].token_ids) == {SAID} for name in names)
        return sum(map(self.tokens, self.nodes)) * self.pass_ms(requests) / self.work, sum(self.nodes) / steps


def test_wide_drafts_are_found_at_once_and_kept(monkeypatch):
    machine = Machine(monkeypatch)
    assert machine.serve(1, 30)[0] > 0.96 * machine.best(1)
    speedup, nodes = machine.serve(1, 100)
    assert speedup > 0.98 * machine.best(1) and nodes > 16


@pytest.mark.parametrize(
    ("requests", "kind"),
    [(1, {"node_ms": 0.1}), (1, {"device": "small"}), (1, {"right": 0.05}), (8, {})],
    ids=["a slow proposer", "a quick device", "poor drafts", "a batch"],
)
def test_it_comes_near_the_best_fixed_size(monkeypatch, requests, kind):
    machine = Machine(monkeypatch, **kind)
    machine.serve(requests, 40)
    assert machine.serve(requests, 80)[0] > 0.97 * machine.best(requests)


def test_a_bucket_is_filled_and_a_dearer_one_is_left(monkeypatch):
    machine = Machine(monkeypatch, "8B, with tiles")
    machine.serve(1, 40)
    machine.serve(1, 60)
    assert machine.nodes.count(15) > 45


@pytest.mark.parametrize(("requests", "device"), [(1, "8B"), (1, "small"), (8, "8B")])
def test_drafts_that_are_always_wrong_fall_to_nothing(monkeypatch, requests, device):
    machine = Machine(monkeypatch, device, right=0)
    machine.serve(requests, 80)
    speedup, nodes = machine.serve(requests, 80)
    assert speedup > 0.985 and nodes < 1.5


def test_wide_drafts_come_back_after_a_time_in_which_they_were_dear(monkeypatch):
    machine = Machine(monkeypatch)
    machine.slowed = 1.5
    machine.serve(1, 60)
    assert machine.serve(1, 40)[1] < 9
    machine.slowed = 1
    machine.serve(1, 300)
    assert machine.serve(1, 50)[0] > 0.96 * machine.best(1)


class Queue:
    """Gives the simulated GPU a clock of its own. Work that is queued takes none of the host's time until it waits."""

    def __init__(self, gpu, monkeypatch):
        if gpu is None:
            pytest.skip("it needs the simulated GPU's clock")
        self.now = self._busy_until = 0.0
        gpu.clock, wait = lambda: max(self.now, self._busy_until), gpu._wait
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(gpu, "_wait", lambda **what: (wait(**what), setattr(self, "now", gpu.clock())))

    def add(self, seconds):
        self._busy_until = max(self.now, self._busy_until) + seconds

    def wait(self):
        (event := torch.cuda.Event()).record()
        event.synchronize()


def test_each_lap_gets_its_own_work_whenever_the_device_does_it(gpu, monkeypatch):
    queue, watch = Queue(gpu, monkeypatch), Stopwatch(torch.device("cuda"))
    watch.start(queues=True)
    queue.add(40)
    queue.now += 1
    reading = watch.lap()
    queue.now += 2
    on_the_host = watch.lap()
    queue.add(5)
    queue.wait()
    drafting = watch.lap()
    assert (watch.seconds(reading), watch.seconds(drafting)) == (40, 5)
    queue.add(30)
    left_for_the_pass = watch.lap()
    queue.add(6)
    queue.wait()
    assert [watch.seconds(lap) for lap in (reading, on_the_host, drafting, left_for_the_pass)] == [40, 2, 5, 30]
    assert watch.split() == (75, 6) and gpu.waits == 2


@pytest.mark.parametrize(("row_ms", "reads"), [(0.01, True), (3, False)])
def test_a_prompt_is_read_only_if_the_devices_time_for_that_is_repaid(gpu, monkeypatch, row_ms, reads):
    queue, read = Queue(gpu, monkeypatch), []

    class Passes(forerun.Observer):
        def observe(self, observation):
            queue.now += 0.006

    class Reader(forerun.Proposer):
        def observe(self, observation):
            read.append(rows := sum(len(span.tokens) for span in observation.spans))
            queue.add(rows * row_ms / 1000 * (rows > MOST))

        def propose(self, proposal):
            queue.add(0.001)
            queue.wait()
            return forerun.Draft.from_lists([SAID] * limit for limit in proposal.limits)

    settings = {"speculative_config": {"method": "reader"}, "observers": {"passes": {}}, "kv_cache_tokens": 512}
    model, plugins = tiny(max_position_embeddings=512, num_hidden_layers=1), [plugin(reader=Reader, passes=Passes)]
    engine = Engine(model, device="cuda", kernels="reference", max_num_seqs=1, plugins=plugins, **settings)
    for token in range(3):
        read.clear()
        engine.add_request("a", ids([token] * 300), greedy(12, logit_bias={SAID: 100}))
        assert drain(engine)["a"].outputs[0].token_ids == [SAID] * 12
    assert (sum(read) >= 300) == reads
