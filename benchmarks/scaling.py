"""How the engine's time and memory grow when a job is ten times as large.

The model is tiny and random, so that the engine's own work shows. Each figure comes from a process of its own.
"""

import argparse
import multiprocessing
import random
import time
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import transformers

import forerun


class Job(NamedTuple):
    """The requests that one run adds at its start."""

    requests: int = 8
    prompt: int = 50
    reply: int = 16
    n: int = 1


USUAL = {
    "prompt": Job(prompt=1000),
    "reply": Job(reply=500),
    "requests": Job(requests=200),
    "n": Job(requests=1, prompt=1000, n=64),
}


def steps(engine: forerun.Engine, job: Job, vocab_size: int, seed: int) -> Iterator[int]:
    rng = random.Random(seed)
    params = forerun.SamplingParams(n=job.n, max_tokens=job.reply, seed=seed, ignore_eos=True, logprobs=0, stop="END")
    for number in range(job.requests):
        engine.add_request(str(number), {"prompt_token_ids": rng.choices(range(vocab_size), k=job.prompt)}, params)
    while engine.has_unfinished_requests():
        yield len(engine.step())


def measure(job: Job, tokenizer_name: str) -> tuple[float, float, float]:
    """CPU seconds in all, those outside the model's passes, and the peak megabytes of Python's objects and the KV."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=16_384, **sizes)
    engine = forerun.Engine(transformers.LlamaForCausalLM(config), tokenizer=tokenizer, device="cpu", warm_up=False)
    sum(steps(engine, Job(requests=64, prompt=40), len(tokenizer), seed=0))  # to load the kernels
    before, start = engine.stats, time.process_time()
    sum(steps(engine, job, len(tokenizer), seed=1))
    seconds = time.process_time() - start
    phases = {name: total - before.phase_seconds[name] for name, total in engine.stats.phase_seconds.items()}
    in_passes = (phases["prefill"] + phases["verify"]) / sum(phases.values())
    tracemalloc.start()  # it is slow, so it gets a run of its own
    kv_tokens = max(engine.stats.kv_tokens_used for _ in steps(engine, job, len(tokenizer), seed=2))
    peak = tracemalloc.get_traced_memory()[1] + kv_tokens * before.kv_bytes_per_token
    return seconds, seconds * (1 - in_passes), peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    print(f"{'':>22}{'seconds':>22}{'outside the passes':>22}{'peak MB':>22}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, usual in USUAL.items():
            size = getattr(usual, name)
            jobs = (usual, usual._replace(**{name: 10 * size}))
            small, large = pool.map(measure, jobs, [args.tokenizer] * 2)
            cells = (f"{one:.2f} -> {ten:.2f} ({ten / one:.1f}x)" for one, ten in zip(small, large, strict=True))
            print(f"{f'{name} {size} -> {10 * size}':>22}", *(f"{cell:>21}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
