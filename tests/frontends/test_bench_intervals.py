"""The intervals of `forerun bench`, on a simulated machine whose true speed-ups are known."""

import json
import math
import random
import time

import numpy as np
import pytest

from forerun.frontends.bench.backends import Backend, ForerunBackend, Load, Reply, Task
from forerun.frontends.bench.display import print_tables
from forerun.frontends.bench.figures import summarise
from forerun.frontends.bench.intervals import Rounds, speedup_interval
from forerun.frontends.bench.prompts import by_task
from forerun.frontends.bench.trials import run_trials
from forerun.frontends.prompt_files import Question


class Machine:
    """Its speed wanders, halves for seconds at a time, jitters by 10% from step to step, and sometimes stalls."""

    def __init__(self, seed):
        self.now, self.drift, self.busy, self.random = 0.0, 0.0, False, random.Random(seed)

    def work(self, seconds):
        chance = self.random
        self.drift += chance.gauss(0, 0.2 * math.sqrt(seconds)) - self.drift * seconds
        self.busy ^= chance.random() < seconds / 2
        stall = chance.expovariate(50) if chance.random() < seconds / 2 else 0
        self.now += seconds * math.exp(self.drift + chance.gauss(0, 0.1)) * (1 + self.busy) + stall


class Simulated(Backend):
    """Gives `stride` tokens in a step, at `speed` times plain decoding's rate. Later tokens are dearer."""

    leads, turn_seconds = True, 0.02

    def __init__(self, machine, speed=1.0, stride=1, log=None):
        self.name, self.machine, self.speed, self.stride, self.log = f"{speed} x", machine, speed, stride, log

    def run(self, tasks, load, clock, replies):
        for task in tasks:
            replies.append(reply := Reply(clock.now()))
            while (done := reply.tokens) < load.max_tokens:
                count = min(self.stride if done else 1, load.max_tokens - done)
                self.machine.work(sum(0.015 + n / 5000 for n in range(done, done + count)) / self.speed)
                reply.note(clock.now(), done + count)
                if self.log is not None:
                    self.log.append((self, task.seed * load.max_tokens + reply.tokens))
                if self.leads:
                    yield
            yield


@pytest.fixture
def race(monkeypatch):
    monkeypatch.setattr("gc.collect", int)

    def race(machine, others, prompts, loads=(1,), **options):
        tasks = [Task(Question(str(n), "ab"[n % 2], ()), [0], None, n) for n in range(prompts + 1)]
        backends = [Simulated(machine, log=others[0].log), *others]
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda: machine.now)
            return summarise(run_trials(backends, tasks, [Load(n, 0, 50) for n in loads], **options))

    return race


@pytest.mark.parametrize(("speed", "stride"), [(1, 1), (1.3, 3)])
def test_intervals_hold_the_true_speed_up_as_often_as_they_say(race, speed, stride):
    rows = [race(one, [Simulated(one, speed, stride)], 4)[0]["engines"][1] for one in map(Machine, range(100))]
    for intervals in zip(
        *((r["speedup_interval"], r["overall_speedup_interval"], r["speedup_interval_by_category"]["a"]) for r in rows),
        strict=True,
    ):
        assert 0.9 <= np.mean([low <= speed <= high for low, high in intervals]) < 1
    assert all(math.prod(row["speedup_interval"]) == pytest.approx(row["speedup"] ** 2) for row in rows)


def test_a_loss_of_two_per_cent_is_found_in_a_minute_or_so(race):
    rows = [race(one, [Simulated(one, 0.98)], 30)[0]["engines"][1] for one in map(Machine, range(20))]
    assert sum(row["overall_speedup_interval"][1] < 1 for row in rows) >= 16
    assert np.mean([row["overall_speedup"] for row in rows]) == pytest.approx(0.98, abs=0.004)


def test_noise_that_lingers_in_one_engine_widens_the_interval():
    chance, ones, held, naive = np.random.default_rng(0), np.ones(300), 0, 0
    for _ in range(400):
        noise = np.convolve(chance.normal(0, 0.03, 339), 0.7 ** np.arange(40), "valid")
        low, high = speedup_interval(Rounds(ones, 1 + noise), Rounds(ones, ones))
        held += low <= 1 <= high
        naive += abs(noise.mean()) <= 1.97 * noise.std() / math.sqrt(300)
    assert 365 <= held <= 392 and naive < 280


def test_engines_stay_at_the_same_point_and_each_goes_first_as_often(race):
    machine, log = Machine(0), []
    race(machine, [other := Simulated(machine, log=log)], 20)
    first, reached = {}, {}
    for backend, position in (entry for entry in log if entry[1] > 50):
        first.setdefault(position, backend)
        reached[backend] = position
        assert max(reached.values()) - min(reached.values()) <= 2
    assert sum(backend is other for backend in first.values()) == pytest.approx(500, abs=5)


def test_an_engine_that_cannot_pause_has_only_as_many_rounds_as_turns(race):
    for prompts in (3, 12):
        whole = Simulated(machine := Machine(0))
        whole.leads = False
        _, coarse, fine = race(machine, [whole, Simulated(machine)], prompts)[0]["engines"]
        widths = [np.ptp(row["overall_speedup_interval"] or [0, math.inf]) for row in (coarse, fine)]
        assert widths[0] > 2 * widths[1] and math.isinf(widths[0]) == (prompts == 3)


def test_a_grid_keeps_to_its_time_and_names_the_cells_that_are_slower(race, capsys):
    machine = Machine(0)
    others = [Simulated(machine, speed) for speed in (0.8, 0.98, 1.2)]
    trials = race(machine, others, 400, (1, 2), groups=["x", "y"] * 200, seconds=200)
    assert machine.now == pytest.approx(200, rel=0.05)
    assert [(trial["concurrency"], trial["task"]) for trial in trials] == [(1, "x"), (1, "y"), (2, "x"), (2, "y")]
    assert all(row["tokens"] == 50 * len(trial["prompts"]) for trial in trials for row in trial["engines"])
    assert [row["verdict"] for row in trials[0]["engines"]] == [None, "slower", "unclear", "not_slower"]
    print_tables(trials)
    out = capsys.readouterr().out
    assert "0 too wide to tell (?), 4 below (!)\n  below: x, 1 at once, temperature 0" in out and "4 not below" in out


def test_spec_benchs_eight_kinds_of_conversation_are_one_task():
    given = [("81", "writing"), ("82", "writing"), ("160", "humanities"), ("161", "translation"), ("1", "writing")]
    tasks = by_task([Question(*one, ()) for one in given])
    expected = {"conversation": ["81", "160", "82"], "translation": ["161"], "writing": ["1"]}
    assert {name: [one.id for one in own] for name, own in tasks.items()} == expected


def test_prompts_that_are_read_once_give_the_same_drafts_and_no_engine_reads_them(
    cli, text_model, tmp_path, monkeypatch
):
    texts = [letter + " ab ab cd ab" * 5 for letter in "pqrstu"]
    rows = [json.dumps({"prompt": text, "category": "xy"[n % 2]}) for n, text in enumerate(texts)]
    (tmp_path / "p.jsonl").write_text("\n".join(rows))
    hits, close = [], ForerunBackend.close

    def counting(self):
        hits.extend([self._engine.stats.prefix_cache_hits] if self._engine else [])
        close(self)

    monkeypatch.setattr(ForerunBackend, "close", counting)
    flags = ["--model", text_model, "--prompts", tmp_path / "p.jsonl", "--max-tokens", 12, "--no-warm-up", "--raw"]
    flags += ["-m", "suffix", "-m", json.dumps({"model": str(text_model)}), "-sc", '{"num_speculative_tokens": 3}']
    flags += ["--by-task", "--concurrency", 2, "--control", "--json"]
    figures = []
    for more in ([], ["--read-once"]):
        loads = json.loads(cli("bench", *flags, *more)[1])["loads"]
        assert [(load["task"], load["prompts"]) for load in loads] == [("x", ["1", "3", "5"]), ("y", ["2", "4", "6"])]
        figures.append([(r["engine"], r["same_text"], r["tokens_per_pass"]) for one in loads for r in one["engines"]])
    assert figures[0] == figures[1] and figures[0][3] == ("control", 3, 1) and figures[0][2][2] > 3
    assert hits == [0] * 4 + [6 * 48 + 16] * 4  # the full pages of each prompt, and of the untimed one
    assert "needs 4 prompts of x" in cli("bench", *flags, "--concurrency", 4)[2]
    assert "needs prefix caching" in cli("bench", *flags, "--read-once", "--no-enable-prefix-caching")[2]
