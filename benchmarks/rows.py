"""The cost of one step on a CPU by its number of rows, and the speed of reading a prompt.

Each variant of the kernels has a process of its own. They take turns, so that a drifting machine slows all alike.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection

from numba.core import codegen

import forerun

AVX2 = {"NUMBA_CPU_NAME": "znver3", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
PROMPT_TOKENS = 512


class Fixed(forerun.Proposer):
    """Drafts `nodes` tokens that the model will not say, so that every step has `nodes + 1` rows."""

    nodes = 0

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        return forerun.Draft.from_lists([0] * min(limit, Fixed.nodes) for limit in proposal.limits)


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("fixed", Fixed)


def timed_step(engine: forerun.Engine) -> float:
    start = time.perf_counter()
    engine.step()
    return time.perf_counter() - start


def one_round(engine: forerun.Engine, context: int, rows: list[int]) -> list[float]:
    """Milliseconds for a step of each size, then prompt tokens per second."""
    params, figures = forerun.SamplingParams(temperature=0, max_tokens=1000, ignore_eos=True), []
    engine.add_request("steps", {"prompt_token_ids": list(range(100, 100 + context))}, params)
    while not engine.step():
        pass
    for count in rows:
        Fixed.nodes = count - 1
        figures.append(1e3 * timed_step(engine))
    engine.abort("steps")
    engine.add_request("prompt", {"prompt_token_ids": list(range(100, 100 + PROMPT_TOKENS))}, params)
    figures.append(PROMPT_TOKENS / timed_step(engine))
    engine.abort("prompt")
    return figures


def serve(pipe: Connection, args: argparse.Namespace) -> None:
    config = {"method": "fixed", "num_speculative_tokens": max(*args.rows, 2) - 1}
    settings = {"device": "cpu", "enable_prefix_caching": False, "max_num_batched_tokens": PROMPT_TOKENS}
    with forerun.Engine(args.model, speculative_config=config, plugins=[sys.modules[__name__]], **settings) as engine:
        while pipe.recv():
            pipe.send(one_round(engine, args.context, args.rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=list(range(1, 33)))
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()

    variants = {"AVX-512": {}, "AVX2": AVX2} if "+avx512f" in codegen.get_host_cpu_features() else {"this CPU": {}}
    pipes, spawning = {}, multiprocessing.get_context("spawn")
    for name, environment in variants.items():
        os.environ.update(environment)
        pipes[name], theirs = spawning.Pipe()
        spawning.Process(target=serve, args=(theirs, args), daemon=True).start()
    rounds: dict[str, list[list[float]]] = {name: [] for name in variants}
    for _ in range(args.repeats + 1):
        for name, pipe in pipes.items():
            pipe.send(True)
            rounds[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    for process in multiprocessing.active_children():
        process.join()

    print(f"{'':>16}", *(f"{name:>9}" for name in variants))
    for index, label in enumerate([*(f"{count} rows, ms" for count in args.rows), "prompt tokens/s"]):
        medians = (statistics.median(one[index] for one in rounds[name][1:]) for name in variants)  # the first is cold
        print(f"{label:>16}", *(f"{median:9.1f}" for median in medians))


if __name__ == "__main__":
    main()
