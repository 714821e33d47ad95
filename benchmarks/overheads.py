"""What `forerun bench` does not show: start-up time, peak memory, and how drafting's cost grows with the context."""

import argparse
import os
import pydoc_data.topics
import statistics
import subprocess
import sys
import time

import forerun

CONTEXTS = (700, 7000)


def start_up(model: str) -> tuple[float, float]:
    """The seconds until `forerun generate` prints its first token, and its peak megabytes."""
    command = [sys.executable, "-m", "forerun", "generate", "--model", model, "--temperature", "0"]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--max-tokens", "128", "Explain how tides work."], stdout=subprocess.PIPE)
    assert process.stdout and process.stdout.read(1), "it printed nothing"
    seconds = time.perf_counter() - start
    process.stdout.read()
    return seconds, os.wait4(process.pid, 0)[2].ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def drafting_ms(engine: forerun.Engine, context: int, offset: int) -> float:
    """Drafting and scheduling for each decode pass, indexing the prompt included. The text is Python's manual."""
    manual = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    tokens = engine.tokenizer.encode(manual[offset : offset + 10 * context], verbose=False)[: context - 50]
    prompt = engine.chat_prompt([{"role": "user", "content": f"{engine.tokenizer.decode(tokens)}\n\nExplain this."}])
    before = engine.stats
    engine.add_request("0", prompt, forerun.SamplingParams(temperature=0, max_tokens=256, min_tokens=256))
    while engine.has_unfinished_requests():
        engine.step()
    seconds = sum(engine.stats.phase_seconds[phase] - before.phase_seconds[phase] for phase in ("schedule", "draft"))
    return 1e3 * seconds / (engine.stats.speculation.target_passes - before.speculation.target_passes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    start_up(args.model)  # the first start compiles kernels and warms up
    seconds, peaks = zip(*(start_up(args.model) for _ in range(args.repeats)), strict=True)
    print(f"First token after {', '.join(f'{one:.1f}' for one in seconds)} s; peak memory {max(peaks):.0f} MB")
    with forerun.Engine(args.model, share_history=False) as engine:
        runs = [[drafting_ms(engine, size, 60_000 * turn) for size in CONTEXTS] for turn in range(args.repeats)]
    for size, times in zip(CONTEXTS, zip(*runs, strict=True), strict=True):
        print(f"Drafting and scheduling after {size} tokens: {statistics.median(times):.2f} ms for each pass")


if __name__ == "__main__":
    main()
