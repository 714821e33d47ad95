"""A hybrid's step on a CPU, at Qwen3.5-0.8B's shape with random weights: its time, and the memory of a tree."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import transformers

import forerun
from forerun.core.attention.kv_cache import bytes_per_token
from forerun.core.attention.states import StateRoom, bytes_per_state, recurrent

SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
NODES, ACCEPTED = 32, 3
PROMPT_TOKENS = 256


class Trees(forerun.Proposer):
    """Drafts `nodes` nodes: a wrong one, then three that follow the `text`, then wrong ones under all of those."""

    nodes = 0
    text: list[int] = []  # noqa: RUF012

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self.needs = forerun.Needs(trees=True)

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        right = Trees.text[proposal.positions[0] + 1 :][:ACCEPTED]
        tokens = [0, *right, *range(1, NODES)]
        parents = [-1, -1, *range(1, ACCEPTED), *range(NODES)]
        return forerun.Draft.from_lists([tokens[: Trees.nodes]], [parents[: Trees.nodes]])


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("trees", Trees)


def seconds(call: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    call()
    return clock() - start


def start(engine: forerun.Engine, prompt: list[int], tokens: int) -> None:
    params = forerun.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    engine.add_request("one", {"prompt_token_ids": prompt}, params)


def measure(engine: forerun.Engine, context: int, repeats: int, clock: Callable[[], float]) -> None:
    runner, prompt, length = engine._core.runner, list(range(100, 100 + context)), 3 * (ACCEPTED + 1) + 1
    size = runner.model.architecture.weights() * 2
    start(engine, prompt, 3 * length)
    while engine.has_unfinished_requests():
        results = engine.step()
    Trees.text = prompt + results[0].outputs[0].token_ids

    data, reads = runner.kernels._allocate((size // 4,), torch.float32).fill_(1), list[float]()
    steps: dict[int, list[float]] = {0: [], 5: [], NODES: []}
    for _ in range(repeats):  # they take turns, so that a drifting machine slows all alike
        reads.append(min(seconds(call, clock) for call in (data.sum, data.amax)))
        start(engine, prompt, 1000)
        while not engine.step():
            pass
        for Trees.nodes, times in steps.items():
            engine.step()  # so that each timed step also replays the path of one like it
            times += [seconds(engine.step, clock) for _ in range(2)]
        engine.abort("one")
    start(engine, list(range(PROMPT_TOKENS)), 1)
    reading, totals = seconds(engine.step, clock), engine.stats.speculation

    floor, plain = statistics.median(reads), statistics.median(steps[0])
    print(f"{size / 1e9:.2f} GB of weights at {size / floor / 1e9:.1f} GB/s on {torch.get_num_threads()} threads")
    print(f"the quickest read was at {size / min(reads) / 1e9:.1f} GB/s")
    print(f"a plain step: {1e3 * plain:.1f} ms, {plain / floor:.2f} times the weights' bytes over the bandwidth")
    for nodes in (5, NODES):
        step = statistics.median(steps[nodes])
        print(f"a tree of {nodes + 1} rows: {1e3 * step:.1f} ms, {step / plain:.2f} times a plain step")
    print(f"each tree had {totals.accepted / (6 * repeats):.1f} nodes accepted")
    print(f"a prompt of {PROMPT_TOKENS}: {PROMPT_TOKENS / reading:.0f} tokens/s")

    shapes, kernels = runner.kv.shapes, runner.kernels
    state = 4 * sum(one.heads * one.key_dim * one.value_dim for one in recurrent(shapes))
    ring = bytes_per_state(shapes, runner.kv.room, kernels) - bytes_per_state(shapes, StateRoom(), kernels)
    keys = NODES * bytes_per_token(shapes, kernels)
    print(f"{NODES} nodes add {ring / 1e6:.1f} MB of inputs and {keys / 1e6:.1f} MB of KV to a request:", end=" ")
    print(f"{(ring + keys) / state:.2f} times its recurrent state of {state / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    settings = {"device": "cpu", "load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    limits = {"max_model_len": args.context + 1024, "max_num_seqs": 1, "max_num_batched_tokens": PROMPT_TOKENS}
    drafting = {"speculative_config": {"method": "trees", "num_speculative_tokens": NODES}}
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE).save_pretrained(folder)
        with forerun.Engine(folder, plugins=[sys.modules[__name__]], **settings, **limits, **drafting) as engine:
            measure(engine, args.context, args.repeats, time.process_time if args.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
