"""The cost of a step of a mixture of experts on a CPU, by its rows, against the bytes of the experts that they wake.

The model has random weights, and the layers of Qwen3-30B-A3B. It is cut down to a few of them, and its vocabulary in
proportion. Times are the CPU's, divided by the threads, so that other processes disturb them less.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import Qwen3MoeConfig

import forerun
from forerun.core.loader.quantised.rounding import BITS_PER_WEIGHT
from forerun.kernels.cpu import CpuKernels

HIDDEN, WIDTH, EXPERTS, HEAD_DIM, HEADS, KV_HEADS = 2048, 768, 128, 128, 32, 4
VOCABULARY = 151936 // 48  # for each layer
PROMPT_TOKENS = 512


class Random(forerun.Proposer):
    """Drafts `nodes` random tokens side by side, so that every step has `nodes + 1` rows."""

    needs, nodes = forerun.Needs(trees=True), 0

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        return forerun.Draft.from_lists([random.sample(range(VOCABULARY), self.nodes)], [[-1] * self.nodes])


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("random", Random)


def seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return (time.process_time() - start) / torch.get_num_threads()


def watch_routes() -> list[torch.Tensor]:
    """Collect the buffer of picked experts. The layers share it, so after a step it shows the last one's."""
    seen, route = [], CpuKernels.route
    CpuKernels.route = lambda self, *args: (seen.append(args[-1].experts), route(self, *args))[1]
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--quantization", choices=list(BITS_PER_WEIGHT))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()

    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
    sizes |= {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "num_experts_per_tok": 8}
    sizes |= {"num_hidden_layers": args.layers, "vocab_size": VOCABULARY * args.layers}
    config = Qwen3MoeConfig(**sizes, norm_topk_prob=True, max_position_embeddings=1024, dtype="bfloat16")
    itemsize = BITS_PER_WEIGHT[args.quantization] / 8 if args.quantization else 2
    always = HIDDEN * (2 * (HEADS + KV_HEADS) * HEAD_DIM * itemsize + 2 * EXPERTS)
    always += HIDDEN * VOCABULARY * (BITS_PER_WEIGHT["q8_0"] / 8 if args.quantization else 2)

    routes, memory = watch_routes(), torch.ones(1 << 27)
    engine = forerun.Engine(
        config,
        load_format="dummy",
        quantization=args.quantization,
        speculative_config={"method": "random", "num_speculative_tokens": max(*args.rows, 2) - 1},
        plugins=[sys.modules[__name__]],
        device="cpu",
        enable_prefix_caching=False,
        max_num_batched_tokens=PROMPT_TOKENS,
    )
    params = forerun.SamplingParams(seed=0, temperature=9, max_tokens=500, ignore_eos=True)
    steps: dict[int, list[tuple[float, int]]] = {rows: [] for rows in args.rows}
    prompts, bandwidths = [], []
    for turn in range(args.repeats + 1):
        engine.add_request("a", {"prompt_token_ids": random.choices(range(VOCABULARY), k=2)}, params)
        engine.step()
        for rows, found in steps.items():
            Random.nodes = rows - 1
            taken = seconds(engine.step)
            found.append((taken, len(next(one for one in routes if len(one) == rows).unique())))
        engine.abort("a")
        bandwidths.append(memory.nbytes / seconds(memory.sum))
        if turn < 3:
            engine.add_request("a", {"prompt_token_ids": random.choices(range(VOCABULARY), k=PROMPT_TOKENS)}, params)
            prompts.append(PROMPT_TOKENS / seconds(engine.step))
            engine.abort("a")

    bandwidth = statistics.median(bandwidths)
    print(f"summing a tensor reads {bandwidth / 1e9:.1f} GB/s; a prompt is read at {max(prompts):.0f} tokens/s")
    print(f"{'rows':>5}{'woken':>8}{'MB':>8}{'ms':>8}{'over bytes / bandwidth':>24}")
    for rows, found in steps.items():
        taken, woken = map(statistics.median, zip(*found[1:], strict=True))  # the first is cold
        size = args.layers * (always + woken * 3 * HIDDEN * WIDTH * itemsize)
        print(f"{rows:5}{woken:8.0f}{size / 1e6:8.0f}{taken * 1e3:8.1f}{taken * bandwidth / size:24.2f}")


if __name__ == "__main__":
    main()
