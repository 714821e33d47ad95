"""Compiles the kernels and captures the CUDA graphs of the usual steps at start-up, so that no request waits for them.

The steps are made of stand-ins. Their KV goes to the scratch page, their drafts are empty, and nothing is committed. A
plugin is shown only padding, and only if it is capturable.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.core.api.params import SamplingParams
from forerun.core.attention.draft_batch import DraftBatch
from forerun.core.device.graphs import captures, cold_runs, padded_rows, power_of_two
from forerun.core.device.hardware import free_bytes
from forerun.core.device.transfer import wait
from forerun.core.engine.core import EngineCore
from forerun.core.errors import describe, logger
from forerun.core.scheduler.request import Completion
from forerun.core.scheduler.scheduler import Chunk
from forerun.core.spec_decode.device_drafter import DeviceDrafter
from forerun.core.worker.input_batch import SHORT_PROMPT_ROWS, InputBatch
from forerun.core.worker.memory import Demand
from forerun.kernels.interface import DraftTensors

_MOST_REQUESTS = 64  # larger batches are captured when they come
_MOST_PROMPT_ROWS = 2048  # longer passes compile nothing new
_CHOSEN_NODES = 64  # each width that the budget may choose takes a drafter's graph, so only steps this small get one
_COLD_RUNS = 3  # a region is run, then watched for calls that need the host, then captured


class _Form(NamedTuple):
    """What, besides their size, gives a step's drafts graphs of their own."""

    branching: bool
    sampled: bool


def _prompt_sizes(most: int) -> list[int]:
    """Enough numbers of rows to meet every tile that a kernel may choose."""
    most = min(most, _MOST_PROMPT_ROWS)
    return sorted({min(size << shift, most) for size in (2, 3) for shift in range(most.bit_length())}, reverse=True)


@dataclass(eq=False)
class _StandIns:
    """Runs stand-in steps. The largest go first, so that the smaller graphs fit in the memory that they leave."""

    core: EngineCore
    demand: Demand
    step_nodes: int  # the most in one step
    trees: bool

    def __post_init__(self) -> None:
        most = min(self.demand.requests, self.demand.rows, _MOST_REQUESTS)
        self._batches: dict[int, list[int]] = {}  # the numbers of requests that each bucket holds
        for count in range(most, 0, -1):
            self._batches.setdefault(power_of_two(count, self.demand.requests), []).append(count)
        self._greedy = self._completion(temperature=0, logprobs=1)
        self._filtered = self._completion(temperature=0.5)
        self._forms = [_Form(tree, sampled) for tree in {False, self.trees} for sampled in {False, self.demand.sampled}]

    def _completion(self, temperature: float, logprobs: int | None = None) -> Completion:
        inputs = self.core.input_processor
        params = SamplingParams(temperature=temperature, max_tokens=1, seed=0, speculation=False)
        completion = inputs.make_request("", {"prompt_token_ids": [0]}, params).completions[0]
        completion.request.params.logprobs = logprobs  # whatever `max_logprobs` allows
        completion.slot, completion.tokens = self.demand.requests, [0] * min(inputs.max_model_len, _MOST_PROMPT_ROWS)
        return completion

    def _until_captured(self, region: Callable[[], object]) -> None:
        device, needed = self.core.runner.kernels.device, self.demand.passing_bytes
        # The first reading is quick, and the second also counts what the allocator can give back.
        if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < needed and free_bytes(device) < needed:
            raise torch.OutOfMemoryError("what is left must be kept for the steps that are not captured")
        for _ in range(_COLD_RUNS):
            before = cold_runs()
            region()
            if cold_runs() == before:
                return

    def run(self) -> None:
        for runner in self.core.speculator.runners:
            if runner.on_device and runner.on_device.proposer.capturable:
                try:
                    self.draft(runner.on_device)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # it counts as a fault if a request meets it too
                    logger.info("%s could not draft for padding alone: %s", runner.name, describe(error))
        self.decode()
        self.read_prompts()

    def draft(self, drafter: DeviceDrafter) -> None:
        for rows in _prompt_sizes(self.demand.rows):
            drafter.read_padding(rows)
        most = drafter.demand.nodes
        for requests, counts in self._batches.items():
            widths = [most] if drafter.fixed_width else range(min(most, max(_CHOSEN_NODES // requests, 1)), 0, -1)
            sizes = {drafter.rows_for(rows, requests) for rows in range(counts[-1], counts[0] * (most + 1) + 1)}
            for rows in sorted(sizes, reverse=True):
                for width in widths:
                    self._until_captured(partial(drafter.draft_padding, requests, rows, width))
            if (ahead := self.core.overlap.drafter) and self.core.runner.verifier.acceptor.capturable:
                self._until_captured(partial(ahead.queue_padding, requests))
        if self.core.speculator.only:  # its drafts reach the pass in the form that it gives them
            nodes, sampled, _, _ = drafter.draft_padding(1, drafter.rows_for(1, 1), most)
            self._forms = [_Form(nodes.parents is not None, sampled)]

    def _drafts(self, requests: int, nodes: int, form: _Form) -> DraftBatch | None:
        """Empty drafts that take so many rows in all."""
        if not nodes:
            return None
        sizes = [len(range(index, nodes, requests)) for index in range(min(requests, nodes))]
        tokens = torch.zeros(len(sizes), sizes[0], dtype=torch.int64, device="cpu")
        tensors = DraftTensors(tokens[:, 0].clone(), tokens, tokens - 1 if form.branching else None)
        return DraftBatch(range(len(sizes)), sizes, tensors, form.sampled, trees=[])

    def read_prompts(self) -> None:
        """Run prompts alone and beside a draft of each form, and capture the short ones."""
        runner, completion = self.core.runner, self._greedy
        likeliest = {one.proposer.needs.likeliest for one in self.core.speculator.runners} | {0}
        length = len(completion.tokens)
        for rows in _prompt_sizes(self.demand.rows):
            sizes = [min(length, rows - start) for start in range(0, rows, length)][: self.demand.requests]
            chunks = [Chunk(completion, 0, size, decoding=False, samples=True) for size in sizes]
            runner.launch(chunks, None, likeliest.pop() if likeliest else 0, None)
            if self.demand.nodes and sizes[0] > 1:
                chunks[0].count -= 1
                for form in self._forms:
                    runner.forward(InputBatch(chunks, self._drafts(1, 1, form), None))
        short = range(1, min(SHORT_PROMPT_ROWS, self.demand.rows, length) + 1) if runner.graph_limits else ()
        for rows in reversed({padded_rows(rows, self.demand.rows): rows for rows in short}.values()):
            batch = InputBatch([Chunk(completion, 0, rows, decoding=False, samples=True)], None, runner.graph_limits)
            self._until_captured(partial(runner.forward, batch))

    def _shapes(self, counts: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Yield a number of requests and of nodes for each bucket of rows, with drafts and without."""
        shapes = {}
        for count in counts:
            for nodes in range(min(count * self.demand.nodes, self.step_nodes, self.demand.rows - count) + 1):
                shapes[padded_rows(count + nodes, self.demand.logit_rows), bool(nodes)] = count, nodes
        return (shapes[key] for key in sorted(shapes, reverse=True))

    def decode(self) -> None:
        for counts in self._batches.values() if self.core.runner.graph_limits else [[1]]:
            for count, nodes in self._shapes(counts):
                for form in self._forms if nodes else self._forms[:1]:
                    self._step(count, self._drafts(count, nodes, form))

    def _step(self, requests: int, drafts: DraftBatch | None) -> None:
        runner = self.core.runner
        greedy, filtered = (
            InputBatch([Chunk(one, 0, 1, decoding=True, samples=True)] * requests, drafts, runner.graph_limits)
            for one in (self._greedy, self._filtered)
        )
        self._until_captured(partial(runner.forward, greedy))
        positions = torch.zeros(greedy.sampled_rows, dtype=torch.int64, device=runner.kernels.device)
        for batch in (greedy, filtered):
            self._until_captured(partial(self._sample, batch, positions))

    def _sample(self, batch: InputBatch, positions: Tensor) -> None:
        runner = self.core.runner
        picks = runner.sampler.sample(batch, positions)
        if runner.verifier.acceptor.capturable and (pending := runner.verifier.launch(batch, picks)):
            pending.forget_traceback()  # a fault is reported if a request meets it too


def capture_usual_steps(core: EngineCore, demand: Demand, step_nodes: int, trees: bool) -> None:
    start, before = time.perf_counter(), captures()
    logger.info("Compiling kernels and capturing CUDA graphs (--no-warm-up leaves that to the first requests)")
    try:
        _StandIns(core, demand, step_nodes, trees).run()
    except torch.OutOfMemoryError:
        logger.warning("memory is short, so the other graphs are left to the requests; lower gpu_memory_utilization")
    wait(core.runner.kernels.device)
    core.check_ranks()
    logger.info("Captured %d CUDA graphs in %.1f s", captures() - before, time.perf_counter() - start)
