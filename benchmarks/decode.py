"""Times forerun's plain decoding, a step of six rows and ngram speculation, beside llama.cpp if given a GGUF file.

Each engine lives in its own process. They take turns prompt by prompt, so that a drifting machine slows all alike,
and none sees a prompt twice. Decoding is greedy. Prints a Markdown table.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil

PROMPTS = [
    "Explain to a ten-year-old why the sky is blue.",
    "Write a Python function that merges two sorted lists, with a docstring and two examples.",
    "A baker sells 14 trays of 12 rolls and gives 19 rolls away. How many rolls left the shop? Show your steps.",
    "Fix the spelling: The comittee will recieve the anual report on Wendesday, and the tresurer will answer "
    "questions about the bugdet for the new libary afterwards.",
]
WARM_UP = "Name two colours."


class Reply(NamedTuple):
    tokens: list[int]
    passes: int  # after the first token
    first_s: float
    rest_s: float
    kv_bytes: int  # the most in use
    peak_bytes: int


Steps = Callable[[list[int], int], Iterator[tuple[list[int], int]]]  # yields the tokens so far and the KV in use
_steps: Steps


def start_forerun(model: str, config: dict[str, Any]) -> None:
    import forerun

    engine = forerun.Engine(model, speculative_config=config)

    def steps(prompt: list[int], max_tokens: int) -> Iterator[tuple[list[int], int]]:
        params = forerun.SamplingParams(temperature=0, max_tokens=max_tokens)
        engine.add_request("0", {"prompt_token_ids": prompt}, params)
        while engine.has_unfinished_requests():
            for result in engine.step():
                stats = engine.stats
                yield result.outputs[0].token_ids, stats.kv_tokens_used * stats.kv_bytes_per_token

    global _steps
    _steps = steps


def start_llama_cpp(path: str) -> None:
    from llama_cpp import Llama

    model = Llama(path, n_ctx=2048, n_threads=psutil.cpu_count(logical=False), flash_attn=True, verbose=False)

    def steps(prompt: list[int], max_tokens: int) -> Iterator[tuple[list[int], int]]:
        tokens = []
        model.reset()
        for token in islice(model.generate(prompt, temp=0), max_tokens):
            tokens.append(token)
            yield tokens, 0
            if token == model.token_eos():
                return

    global _steps
    _steps = steps


def ask(prompt: list[int], max_tokens: int) -> Reply:
    clock, tokens, kv_bytes = [time.perf_counter()], [], 0
    for tokens, in_use in _steps(prompt, max_tokens):  # noqa: B007
        clock.append(time.perf_counter())
        kv_bytes = max(kv_bytes, in_use)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Reply(tokens, len(clock) - 2, clock[1] - clock[0], clock[-1] - clock[1], kv_bytes, peak)


def read_prompts(path: Path | None, ids: list[int] | None) -> list[str]:
    if path is None:
        return PROMPTS
    rows = {row["question_id"]: row["turns"][0] for row in map(json.loads, path.read_text("utf-8").splitlines())}
    return [rows[one] for one in ids or rows]


def report(replies: dict[str, list[Reply]]) -> None:
    print("| engine | tokens/s | ms per step | tokens per pass | first token, s | same tokens | peak MB | KV MB |")
    print("|---" * 8 + "|")
    for name, runs in replies.items():
        tokens, passes = sum(len(run.tokens) - 1 for run in runs), sum(run.passes for run in runs)
        seconds, first = sum(run.rest_s for run in runs), sum(run.first_s for run in runs) / len(runs)
        same = sum(run.tokens == plain.tokens for run, plain in zip(runs, replies["plain"], strict=True))
        peak, kv = max(run.peak_bytes for run in runs) / 1e6, max(run.kv_bytes for run in runs) / 1e6
        print(
            f"| {name} | {tokens / seconds:.1f} | {seconds / passes * 1e3:.1f} | {tokens / passes:.2f} | {first:.2f} "
            f"| {same} of {len(runs)} | {peak:.0f} | {f'{kv:.0f}' if kv else ''} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--gguf", help="the same model for llama.cpp; needs llama-cpp-python")
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--ids", type=int, nargs="+", help="the questions to take from it")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--also", type=json.loads, action="append", default=[], help="another speculative config")
    args = parser.parse_args()
    if args.ids and not args.prompts:
        parser.error("--ids needs --prompts")

    from transformers import AutoTokenizer

    configs = {
        "plain": {"method": "none"},
        "six rows": {"method": "filler", "num_speculative_tokens": 5},
        "ngram": {"method": "ngram", "num_speculative_tokens": 4},
        **{json.dumps(config): config for config in args.also},
    }
    starts: dict[str, Any] = {"llama.cpp": (start_llama_cpp, args.gguf)} if args.gguf else {}
    starts |= {name: (start_forerun, args.model, config) for name, config in configs.items()}
    workers = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in starts}
    for name, start in starts.items():
        workers[name].submit(*start).result()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    replies: dict[str, list[Reply]] = {name: [] for name in workers}
    for text in [WARM_UP, *read_prompts(args.prompts, args.ids)]:
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for name, worker in workers.items():
            replies[name].append(worker.submit(ask, prompt, args.max_tokens).result())
    report({name: runs[1:] for name, runs in replies.items()})


if __name__ == "__main__":
    main()
