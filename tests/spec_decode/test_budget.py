"""The budget that sets itself, on a simulated machine: the clock moves only as its cost model says."""

import math
import random
import time
from collections import defaultdict
from itertools import count

import pytest
import torch

import forerun
from forerun import Engine, SamplingParams
from forerun.core.device.graphs import CudaGraphRunner, padded_rows
from forerun.core.spec_decode.costs import PRICINGS
from support import drain, forcing, greedy, ids, plugin, read_trace, run, tiny

SAID = 7
CURVES = {  # milliseconds for a pass of so many rows
    "cpu": lambda rows: max(24 + rows, 5 * rows),
    "tiles": lambda rows: 28 * math.ceil(rows / 6),
    "wide": lambda rows: max(10 + rows / 50, rows / 10),
}


class Machine:
    """The target always says one token. A proposer knows it with a set chance, and has set costs."""

    def __init__(
        self,
        monkeypatch,
        curve="cpu",
        right=0.7,
        call_ms=0.05,
        node_ms=0.01,
        row_ms=0.0,
        settings=(),
        model=(),
        **config,
    ):
        self.curve, self.right, self.now, self.speed, self.stall = CURVES.get(curve, curve), right, 0.0, 1.0, 0.0
        self.nodes, self.rows_read, self.random, self.names = [], 0, random.Random(0), map(str, count())
        self.work = self.reading_stall = 0
        self.pass_stall = lambda rows: 0  # milliseconds more for the next pass
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        machine = self

        class Passes(forerun.Observer):
            def observe(self, observation):
                nodes = sum(len(span.round.draft) for span in observation.spans if span.round)
                rows = nodes + sum(1 if span.round else len(span.tokens) for span in observation.spans)
                machine.spend(machine.curve(rows) + machine.pass_stall(rows))
                machine.nodes.append(nodes / len(observation.spans))

        class Guesser(forerun.Proposer):
            def observe(self, observation):
                machine.rows_read += (rows := sum(len(span.tokens) for span in observation.spans))
                machine.spend(row_ms * rows + machine.reading_stall)
                machine.reading_stall = 0

            def propose(self, proposal):
                machine.spend(call_ms + node_ms * sum(proposal.limits) + machine.stall)
                machine.stall = 0
                chains = [[SAID + (machine.random.random() > machine.right) for _ in range(n)] for n in proposal.limits]
                return forerun.Draft.from_lists(chains)

        self.engine = Engine(
            tiny(max_position_embeddings=4096, num_hidden_layers=1, **dict(model)),
            speculative_config={"method": "guesser", **config},
            observers={"passes": {}},
            plugins=[plugin(guesser=Guesser, passes=Passes)],
            **dict(settings),
        )

    def spend(self, milliseconds):
        # Its speed drifts, and each timing is noisy, by more than a row costs.
        self.speed = self.speed**0.99 * self.random.lognormvariate(0, 0.01)
        self.now += milliseconds * self.speed * self.random.lognormvariate(0, 0.05) / 1000
        self.work += milliseconds

    def serve(self, requests, tokens, prompt=4):
        """The speed-up over plain decoding, noise aside, and the mean nodes for a request in the later steps."""
        self.work, self.nodes = 0, []
        for _ in range(requests):
            self.engine.add_request(next(self.names), ids([1] * prompt), greedy(tokens, logit_bias={SAID: 100}))
        assert all(result.outputs[0].token_ids == [SAID] * tokens for result in drain(self.engine).values())
        later = self.nodes[len(self.nodes) // 3 : -len(self.nodes) // 10]
        plain = self.curve(requests * prompt) + (tokens - 1) * self.curve(requests)
        return plain / self.work, sum(later) / len(later)

    def share_of_best(self, after):
        """The expected speed of one request's drafts in the 100 steps from `after`, over the best fixed length's."""
        self.nodes = []
        while len(self.nodes) < after + 100:
            if not self.engine.has_unfinished_requests():
                self.engine.add_request("a", ids([1] * 4), greedy(4000, logit_bias={SAID: 100}))
            self.engine.step()

        def speed(drafts):
            tokens = sum((1 - self.right ** (nodes + 1)) / (1 - self.right) for nodes in drafts)
            return tokens / sum(self.curve(1 + nodes) for nodes in drafts)

        return speed(self.nodes[after:]) / max(speed([nodes]) for nodes in range(17))


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(("right", "node_ms"), [(0.4, 0.01), (0.9, 0.01), (0.8, 2.0)])
def test_it_comes_near_the_best_fixed_length(monkeypatch, curve, right, node_ms):
    cost = CURVES[curve]
    best = max((1 - right ** (k + 1)) / (1 - right) * cost(1) / (cost(1 + k) + k * node_ms) for k in range(17))
    machine = Machine(monkeypatch, curve, right, node_ms=node_ms)
    machine.serve(1, 400)
    assert machine.serve(1, 2000)[0] > 0.9 * best


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("requests", "right"), [(1, 0.3), (1, 0.9), (16, 0.9)])
def test_it_sees_that_rows_wake_experts_until_all_are_awake(monkeypatch, device, requests, right):
    """Each row picks 1 of 16 experts at random. A GPU's padding picks none."""

    def cost(rows):
        traffic = 0.5 + 0.5 * 16 * (1 - (15 / 16) ** rows)
        return 30 * math.hypot(traffic, rows / 7 if device == "cpu" else padded_rows(rows, 4096) / 150)

    monkeypatch.setitem(PRICINGS, ("cpu", False), PRICINGS[device, True])
    model = {"family": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 1}
    machine = Machine(monkeypatch, cost, right, model=model)
    best = max((1 - right ** (k + 1)) / (1 - right) * cost(requests) / cost(requests * (1 + k)) for k in range(17))
    if right > 0.5:
        machine.serve(requests, 200)
    # A batch loses some of the best speed as its requests finish one by one: a fifth to a third, by the noise.
    assert machine.serve(requests, 300)[0] > (0.97 if best == 1 else 0.7 * best)


def test_it_falls_to_nothing_under_load_and_comes_back(monkeypatch):
    machine = Machine(monkeypatch, right=0.6, node_ms=0.5)
    assert machine.serve(1, 300)[1] > 2
    speedup, nodes = machine.serve(32, 100)
    assert speedup > 0.98 and nodes < 0.02
    speedup, nodes = machine.serve(1, 100)
    assert speedup > 1.5 and nodes > 2


@pytest.mark.parametrize("requests", [1, 4, 32])
@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("node_ms", [0.01, 0.5])
def test_a_proposer_that_is_always_wrong_costs_next_to_nothing(monkeypatch, requests, curve, node_ms):
    speedup, nodes = Machine(monkeypatch, curve, right=0, node_ms=node_ms).serve(requests, 1200 // min(requests, 8))
    assert speedup > 0.97 and nodes < 0.1


@pytest.mark.parametrize("node_ms", [0.01, 2.0])
def test_a_proposer_that_stops_being_wrong_is_taken_back(monkeypatch, node_ms):
    machine = Machine(monkeypatch, right=0, node_ms=node_ms)
    machine.serve(1, 600)
    machine.right = 0.9
    assert machine.serve(1, 1500)[1] > 2


def test_a_proposer_that_is_right_but_too_slow_is_left_idle_and_reads_no_long_prompt(monkeypatch):
    machine = Machine(monkeypatch, right=1, node_ms=30, row_ms=3)
    machine.serve(1, 200, prompt=40)
    before = machine.rows_read
    assert machine.serve(1, 100, prompt=1000)[0] > 0.99 and machine.rows_read == before


@pytest.mark.parametrize("when", [0, 200])
def test_a_stall_such_as_compiling_does_not_turn_a_good_proposer_off(monkeypatch, when):
    machine = Machine(monkeypatch, right=0.8, node_ms=1)
    if when:
        machine.serve(1, when)
    machine.stall = 10_000
    assert machine.serve(1, 200)[1] > 2


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(("step", "stall_ms"), [(0, 10_000), (1, 300), (2, 300), (3, 10_000), (5, 60), (40, 300)])
def test_a_stalled_pass_is_forgotten_within_200_steps(monkeypatch, curve, step, stall_ms):
    machine = Machine(monkeypatch, curve, right=0.9)
    machine.pass_stall = lambda rows: stall_ms * (len(machine.nodes) == step)
    assert machine.share_of_best(after=step + 200) > 0.9


@pytest.mark.parametrize("curve", CURVES)
def test_so_is_a_stall_on_the_first_pass_of_every_size(monkeypatch, curve):
    machine, sizes = Machine(monkeypatch, curve, right=0.9), defaultdict(count)
    machine.pass_stall = lambda rows: 300 * (next(sizes[rows]) == 0)
    assert machine.share_of_best(after=400) > 0.9  # new sizes, and so stalls, go on coming for a while


def test_steps_that_compile_or_capture_a_graph_are_not_priced_however_many_they_are(monkeypatch):
    machine, sizes = Machine(monkeypatch, "wide", right=0.9), defaultdict(count)

    def capture(rows):
        cold = rows > 2 and next(sizes[rows]) < 4
        return CudaGraphRunner("pass", torch.device("cpu")).run(lambda: 300, True) if cold else 0

    machine.pass_stall = capture
    assert machine.share_of_best(after=50) > 0.9


@pytest.mark.parametrize("curve", CURVES)
def test_rows_that_were_dear_for_a_long_time_are_used_once_they_are_cheap(monkeypatch, curve):
    machine = Machine(monkeypatch, curve, right=0.9)
    machine.pass_stall = lambda rows: 20 * (rows - 1) * (len(machine.nodes) < 300)
    assert machine.share_of_best(after=1000) > 0.9


def test_nor_does_a_stall_in_its_first_reading_of_a_prompt(monkeypatch):
    machine = Machine(monkeypatch, right=0.8, node_ms=1, row_ms=1)
    machine.reading_stall = 10_000
    assert all(machine.serve(1, 200, prompt=300)[1] > 2 for _ in range(3))


def test_a_long_prompt_is_not_read_while_replies_are_short_but_is_once_its_own_goes_on(monkeypatch):
    machine, read = Machine(monkeypatch, right=0.8, node_ms=2, row_ms=2), []
    for tokens in (5, 5, 5, 300):
        params = greedy(500, logits_processors=[forcing([SAID] * tokens + [9])], stop_token_ids=[9])
        machine.engine.add_request("a", ids([tokens % 64] * 400), params)
        read.append(drain(machine.engine) and machine.rows_read)
    assert read[0] == read[2] < read[3] - 400


def test_one_request_that_cannot_be_guessed_does_not_keep_drafts_from_another(monkeypatch):
    machine = Machine(monkeypatch, right=0)
    machine.serve(1, 300)
    machine.right = 0.95
    for name, token in (("hard", 20), ("easy", SAID)):
        machine.engine.add_request(name, ids(), greedy(1000, logit_bias={token: 100}))
    assert drain(machine.engine)["easy"].speculation.tokens_per_pass > 1.5


def test_its_drafts_never_delay_a_prompt(monkeypatch):
    engine = Machine(monkeypatch, right=1, settings={"max_num_batched_tokens": 16}).engine
    engine.add_request("a", ids(), greedy(2000, logit_bias={SAID: 100}))
    assert [engine.step() for _ in range(20)][-1][0].speculation.accepted > 40
    engine.add_request("b", ids([2] * 150), greedy())
    assert [len(engine.step()) for _ in range(10)][-1] == 2


def test_seeded_requests_under_rejection_keep_the_budget_if_drafts_are_not_sampled(monkeypatch):
    machine = Machine(monkeypatch, right=0, acceptance="rejection")
    machine.engine.add_request("a", ids(), SamplingParams(seed=0, n=32, max_tokens=50, logit_bias={SAID: 100}))
    assert drain(machine.engine)["a"].speculation.drafted < 100


def test_a_given_length_is_drafted_in_full_however_useless(monkeypatch):
    assert Machine(monkeypatch, right=0, num_speculative_tokens=5).serve(32, 60)[1] == 5


def test_a_seeded_request_under_rejection_keeps_one_size_and_so_replays(tmp_path):
    config = {"model": tiny(seed=1), "draft_sample_method": "probabilistic", "acceptance": "rejection"}
    seeded = SamplingParams(seed=3, max_tokens=60)
    alone = run(tiny(), seeded, speculative_config=config, trace=tmp_path / "trace")
    assert {len(line["draft"]) for line in read_trace(tmp_path / "trace") if line["position"] < 60} == {4}
    crowd = forerun.LLM(tiny(), speculative_config=config).generate([ids()] * 9, [*[greedy(60)] * 8, seeded])
    assert crowd[-1].outputs == alone.outputs


@pytest.mark.parametrize(("acceptance", "heeded"), [("rejection", False), ("greedy", True)])
def test_a_token_sampled_with_noise_of_its_own_is_never_cut_by_its_probability(monkeypatch, acceptance, heeded):
    def drafted(confidence):
        class Sampling(forerun.Proposer):
            needs = forerun.Needs(probs=True)

            def propose(self, proposal):
                assert heeded or not any(proposal.floors)
                tokens = torch.full((1, proposal.limits[0]), SAID)
                probs = torch.nn.functional.one_hot(tokens, 64).float()
                return forerun.Draft(tokens, torch.tensor(proposal.limits), None, probs, tokens * 0 + confidence)

        monkeypatch.setattr(time, "perf_counter", count().__next__)
        config, params = {"method": "s", "acceptance": acceptance}, SamplingParams(max_tokens=40, logit_bias={SAID: 99})
        return run(tiny(), params, speculative_config=config, plugins=[plugin(s=Sampling)]).speculation

    sure, unsure = drafted(0.99), drafted(0.01)
    assert (sure != unsure) == heeded and sure.proposer_faults == 0 < sure.accepted
