"""Everything that needs a GPU, with no network: the GPU tests, then whole steps and single kernels on random weights.

Steps are timed beside the floor, which is the weights' bytes over the measured bandwidth, and beside transformers'
`generate`. Prints Markdown, and exits non-zero if a test fails.
"""

import argparse
import gc
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import forerun
from forerun.kernels.reference import ReferenceKernels
from forerun.kernels.triton import TritonKernels
from kernel_calls import MODELS, all_calls

GPU = torch.device("cuda", 0)
TESTS = ["tests/kernels/test_kernels.py", "tests/engine/test_gpu_engine.py", "tests/models/test_heads.py"]
CHOSEN = "triton or test_gpu_engine or captured"
WARM_UP = 4  # a step is compiled, rehearsed, captured and then replayed
AIMS = {"a plain step over the floor": 1.35, "a 5-row step over a plain one": 1.1}  # at batch 1
CALLS_IN_A_GRAPH = 10


def run_tests() -> bool:
    # Compiling for each random shape takes most of the time, so it is spread over the cores.
    spread = ["-n", "auto", "--maxprocesses", "12"] if importlib.util.find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *spread, *TESTS, "-k", CHOSEN]
    return subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == 0


def seconds(call: Callable[[], object], repeats: int) -> float:
    """The median time of a call, with the device idle before and after."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def bandwidth(size: int) -> float:
    """Bytes per second: the better of reading alone and copying."""
    data = torch.ones(2, size // 8, device=GPU)
    return size / min(seconds(data.sum, 9), seconds(lambda: data[0].copy_(data[1]), 9))


def forerun_steps(config: Any, rows: int, args: argparse.Namespace) -> dict[int, float]:
    """The time of a whole step, host included, for each batch size. Every draft is verified and none is accepted."""
    drafts = {"method": "filler", "num_speculative_tokens": rows - 1} if rows > 1 else {"method": "none"}
    most, room, times = max(args.batches), (WARM_UP + args.steps + 2) * rows + max(args.batches), {}
    with forerun.Engine(
        config,
        load_format="dummy",
        device=str(GPU),
        speculative_config=drafts,
        max_num_seqs=most,
        max_num_batched_tokens=most * (args.context + rows),
        max_model_len=args.context + room,
    ) as engine:
        params = forerun.SamplingParams(temperature=0, max_tokens=room, ignore_eos=True)
        for batch in args.batches:
            for request in range(batch):
                prompt = torch.randint(config.vocab_size, (args.context,)).tolist()
                engine.add_request(str(request), {"prompt_token_ids": prompt}, params)
            for _ in range(1 + WARM_UP):
                results = engine.step()
            assert len(results) == batch and not any(result.finished for result in results), results[0].error
            times[batch] = seconds(engine.step, args.steps)
            for request in range(batch):
                engine.abort(str(request))
    return times


def transformers_steps(config: Any, args: argparse.Namespace) -> tuple[dict[int, float], int]:
    """The time for each token after the first, by batch size; and the bytes of weights that a step must read."""
    with GPU:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
    unread = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes

    def generate(batch: int, count: int) -> float:
        ids = torch.randint(config.vocab_size, (batch, args.context), device=GPU)
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options), 3)

    times = {batch: (generate(batch, 1 + args.steps) - generate(batch, 1)) / args.steps for batch in args.batches}
    return times, sum(weight.nbytes for weight in model.parameters()) - unread


def report_steps(config: Any, args: argparse.Namespace) -> None:
    theirs, weight_bytes = transformers_steps(config, args)
    gc.collect()
    speed = bandwidth(min(weight_bytes, 8 << 30))
    floor, ours = weight_bytes / speed, {rows: forerun_steps(config, rows, args) for rows in args.rows}
    print(f"\nThe floor is {floor * 1e3:.2f} ms: {weight_bytes / 1e9:.2f} GB of weights at {speed / 1e9:.0f} GB/s.\n")
    print("| batch | rows for each | ms per step | times the floor | times a plain step | transformers, ms per token |")
    print("|---" * 6 + "|")
    for batch in args.batches:
        for rows, times in ours.items():
            ratios = f"{times[batch] / floor:.2f} | {times[batch] / ours[1][batch]:.2f}"
            print(f"| {batch} | {rows} | {times[batch] * 1e3:.2f} | {ratios} | {theirs[batch] * 1e3:.2f} |")
    if 1 in args.batches and 5 in args.rows:
        for (what, aim), ratio in zip(AIMS.items(), (ours[1][1] / floor, ours[5][1] / ours[1][1]), strict=True):
            print(f"\nAt batch 1, {what} is {ratio:.2f}: the aim of {aim} is {'met' if ratio <= aim else 'MISSED'}.")


def replayed(call: Callable[[], object], repeats: int) -> float:
    """The time of one call inside a graph, as the engine runs it."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=torch.cuda.graph_pool_handle()):
        for _ in range(min(repeats, CALLS_IN_A_GRAPH)):
            call()
    return seconds(graph.replay, repeats) / min(repeats, CALLS_IN_A_GRAPH)


def report_kernels(model: dict[str, Any], dtype: torch.dtype, args: argparse.Namespace) -> None:
    print("\n| kernel | Triton in a graph, µs | PyTorch reference, µs |\n|---|---|---|")
    both = (
        all_calls(kind(GPU, dtype), model, args.context, max(args.batches))
        for kind in (TritonKernels, ReferenceKernels)
    )
    for (name, ours), (_, reference) in zip(*both, strict=True):
        print(f"| {name} | {replayed(ours, args.steps) * 1e6:.1f} | {seconds(reference, 5) * 1e6:.0f} |", flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="Qwen3-8B", help="whose shape to take")
    parser.add_argument("--override", type=json.loads, default={}, help="JSON that changes its config")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 5, 17], help="for each request; 1 is always timed")
    parser.add_argument("--context", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=32, help="timed for each figure")
    parser.add_argument("--no-tests", action="store_true")
    args = parser.parse_args(arguments)
    if not torch.cuda.device_count():
        parser.error("PyTorch finds no CUDA device")
    args.rows, model = sorted({1, *args.rows}), MODELS[args.model] | args.override
    passed = args.no_tests or run_tests()

    config = transformers.AutoConfig.for_model(**model, dtype=args.dtype, bos_token_id=None, eos_token_id=None)
    print(f"{torch.cuda.get_device_properties(GPU).name}, torch {torch.__version__}: ", end="")
    print(f"{args.model}'s shape in {args.dtype}, after {args.context} tokens of context.")
    report_steps(config, args)
    report_kernels(model, config.dtype, args)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
