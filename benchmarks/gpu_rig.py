"""What the stages on a GPU share: the sizes, a random target with engines on it, and the ways to time."""

import argparse
import dataclasses
import gc
import logging
import platform
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
import triton

import forerun
from forerun.core.config.settings import load_settings
from forerun.core.device.graphs import cold_runs
from forerun.core.engine.engine import engine_on
from forerun.core.registry.plugin_set import Target, load_target
from gpu_methods import PLAIN, Plugins
from gpu_results import Stage
from kernel_calls import MODELS, SIZES

GPU = torch.device("cuda", 0)
_TINY = dict(zip(SIZES, (16, 16, 1, 1, 1), strict=True)) | {"head_dim": 16, "vocab_size": 50}


@dataclass(frozen=True)
class Sizes:
    """How much is run for each figure."""

    dtype: str = "bfloat16"
    context: int = 512  # tokens in each prompt
    batches: tuple[int, ...] = (8, 32)
    prompts: tuple[int, ...] = (32, 512, 4096)
    long_context: int = 8192
    room: int = 1024  # tokens that a request may generate
    settled: int = 4  # steps in a row that must capture nothing before any is timed
    steps: int = 12  # in a block
    blocks: int = 5  # whose median is taken
    learning: int = 100  # steps for the budget to set itself in
    compared: int = 48  # tokens of each request, for their bits
    streamed: int = 15 << 28  # bytes, for the bandwidth


_REHEARSAL = Sizes("float16", 4, (2,), (2, 5), 20, 100, 1, 1, 1, 2, 5, 1 << 16)


class _Warnings(logging.Handler):
    """Keeps the engine's warnings with the stage's figures, as they tell of faults and of graphs that were refused."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(logging.WARNING)
        self._stage = stage

    def emit(self, record: logging.LogRecord) -> None:
        if "cannot be captured" in (message := record.getMessage()):
            self._stage.fail(message.partition(" cannot")[0], message)
        elif "are random" not in message:
            self._stage.warn(message)


@contextmanager
def on_the_gpu(stage: Stage, rehearse: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if rehearse:
            import triton_interpreter

            from simulated_gpu import SimulatedGPU

            triton_interpreter.hasten()
            if stage.name == "bits":  # NumPy's own products are quicker, but sum in an order that depends on the shape
                stack.enter_context(triton_interpreter.ordered_dots())
            stack.enter_context(SimulatedGPU().installed())
        if not torch.cuda.device_count():
            raise RuntimeError("PyTorch finds no CUDA device; to try the script without one, pass --rehearse")
        machine = {"GPU": torch.cuda.get_device_properties(GPU).name, "Python": platform.python_version()}
        versions = {package.__name__: package.__version__ for package in (torch, triton, transformers)}
        stage.results.content["machine"] = machine | versions
        logging.getLogger("forerun").addHandler(handler := _Warnings(stage))
        stack.callback(logging.getLogger("forerun").removeHandler, handler)
        gc.freeze()  # or each collection between engines would look through all that the imports made
        yield


def wall_seconds(call: Callable[[], object], repeats: int) -> float:
    """The median time of a call, with the device idle before and after."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def device_seconds(call: Callable[[], object], repeats: int) -> list[float]:
    """The device's time for each of several calls, which are queued behind one that is not timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return [events[index].elapsed_time(events[index + 1]) / 1e3 for index in range(repeats)]


class Rig:
    """A random target, which is loaded once, and the engines that take turns on it."""

    def __init__(self, args: argparse.Namespace, **settings: Any) -> None:
        given = {name: value for name in ("dtype", "context", "batches", "steps") if (value := getattr(args, name))}
        self.sizes = sizes = dataclasses.replace(_REHEARSAL if args.rehearse else Sizes(), **given)
        self.batches = sorted({1, *sizes.batches})
        self.shape = MODELS[args.model] | (_TINY if args.rehearse else {}) | args.override
        self.config = transformers.AutoConfig.for_model(
            **self.shape, dtype=sizes.dtype, bos_token_id=None, eos_token_id=None
        )
        self.settings = {"model": self.config, "load_format": "dummy", "device": str(GPU)}
        self.settings |= ({"max_num_batched_tokens": 48} if args.rehearse else {}) | dict(args.set) | settings
        self._random = random.Random(0)
        self._requests: list[str] = []

    @cached_property
    def target(self) -> Target:
        return load_target(load_settings(None, self.settings))

    @contextmanager
    def engine(
        self, method: dict[str, Any] = PLAIN, batch: int = 1, context: int = 0, **settings: Any
    ) -> Iterator[forerun.Engine]:
        """An engine with room for `batch` requests. A proposer's fault fails it, as its figures would mislead."""
        tokens = batch * ((context or self.sizes.context) + self.sizes.room + 64)
        own = {"speculative_config": method, "max_num_seqs": batch, "kv_cache_tokens": tokens, "warm_up": False}
        try:
            with engine_on(self.target, load_settings(None, own | self.settings | settings), [Plugins()]) as engine:
                yield engine
                if faults := engine.stats.speculation.proposer_faults + engine.stats.acceptor_faults:
                    raise RuntimeError(f"the plugins had {faults} faults; see the stage's warnings")
        finally:
            gc.collect()

    def prompt(self, length: int) -> dict[str, list[int]]:
        return {"prompt_token_ids": self._random.choices(range(self.config.vocab_size), k=length)}

    def step(self, engine: forerun.Engine, count: int) -> bool:
        """Step without waiting in between. Returns False as soon as a request ends, since the batch has then shrunk."""
        for _ in range(count):
            for result in engine.step():
                if result.error:
                    raise RuntimeError(result.error)
                if result.finished:
                    return False
        return True

    def fill(self, engine: forerun.Engine, batch: int, context: int = 0, temperature: float = 0) -> None:
        """Replace the engine's requests by fresh ones, and step until all decode and their graphs are captured."""
        for name in self._requests:
            engine.abort(name)
        self._requests = [f"{self._random.getrandbits(64):x}" for _ in range(batch)]
        for seed, name in enumerate(self._requests):
            params = forerun.SamplingParams(temperature=temperature, seed=seed, max_tokens=self.sizes.room)
            engine.add_request(name, self.prompt(context or self.sizes.context), params)
        reading = set(self._requests)
        while reading:
            reading -= {result.request_id for result in engine.step()}
        quiet = 0
        for _ in range(4 * self.sizes.settled):  # a budget that sets itself may never stop meeting new shapes
            before = cold_runs()
            self.step(engine, 1)
            if (quiet := (quiet + 1) * (cold_runs() == before)) == self.sizes.settled:
                break

    def decode(self, engine: forerun.Engine, batch: int, context: int = 0, temperature: float = 0) -> dict[str, Any]:
        """Time sustained decoding by the wall clock, host included, as the median of a few blocks of steps."""
        self.fill(engine, batch, context, temperature)
        steps, times, cold = self.sizes.steps, [], cold_runs()
        counts = [engine.stats.speculation]
        for _ in range(self.sizes.blocks):
            start = time.perf_counter()
            if not self.step(engine, steps):
                break
            times.append((time.perf_counter() - start) / steps)
            counts.append(engine.stats.speculation)
        if not times:
            raise RuntimeError("a request ended before one block was timed; lower --steps")
        first, last = counts[0], counts[-1]
        passes, seconds = last.target_passes - first.target_passes, statistics.median(times)
        per_pass = (last.emitted - first.emitted) / passes
        rates = [(counts[at + 1].emitted - counts[at].emitted) / steps / each for at, each in enumerate(times)]
        return {
            "ms per step": seconds * 1e3,
            "rows per request": 1 + (last.drafted - first.drafted) / passes,
            "tokens per pass": per_pass,
            "tokens per second": statistics.median(rates),
            "captures while timed": cold_runs() - cold,
            "ms per step, by block": [round(each * 1e3, 3) for each in times],
        }
