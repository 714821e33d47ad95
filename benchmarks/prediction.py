"""Rewrites files of about 100 lines with a small edit: plainly, with the default speculation, and with a prediction.

The three share one model and take turns on each file, so that a drifting machine slows all alike. The prediction is the
file as it was. Nothing is cached or shared between requests, and the texts must be identical.
"""

import argparse
import difflib
import time
from pathlib import Path
from typing import NamedTuple

import forerun
from forerun.core.config.settings import load_settings
from forerun.core.engine.engine import engine_on
from forerun.core.registry.plugin_set import load_target

FILES = Path(__file__).parent / "rewrites"
EDITS = {  # for each file, its language and what is to change
    "stock.py.txt": ("python", "Rename the method `restock` to `add_units`."),
    "ring.c.txt": ("c", "Rename the function `ring_peek` to `ring_front`."),
    "queue.js.txt": ("javascript", "Change MAX_RETRIES from 3 to 5."),
}


class Run(NamedTuple):
    """One reply, and its times."""

    result: forerun.RequestOutput
    seconds: float
    decode_seconds: float  # from the first token on


def rewrite(engine: forerun.Engine, name: str, predicted: bool, most: int) -> Run:
    (language, edit), text = EDITS[name], (FILES / name).read_text()
    content = f"```{language}\n{text}```\n\n{edit} Reply with the whole file, and change nothing else."
    params = forerun.SamplingParams(temperature=0, max_tokens=most, prediction=text if predicted else None)
    prompt = engine.chat_prompt([{"role": "user", "content": content}])
    start = time.perf_counter()
    engine.add_request(name, prompt, params)
    while engine.has_unfinished_requests():
        results = engine.step()
    [result] = results
    return Run(result, time.perf_counter() - start, result.metrics.last_token_ts - result.metrics.first_token_ts)


def report(name: str, runs: dict[str, Run]) -> None:
    first = next(iter(runs.values()))
    output, lines = first.result.outputs[0], (FILES / name).read_text().splitlines()
    kept = sum(
        block.size
        for block in difflib.SequenceMatcher(None, lines, output.text.splitlines(), False).get_matching_blocks()
    )
    sizes = f"{first.result.metrics.num_prompt_tokens} tokens read and {len(output.token_ids)} written"
    print(f"\n{name.removesuffix('.txt')}: {sizes}; {kept} of its {len(lines)} lines kept")
    print(f"{'':>10}  seconds  ratio  decoding  ratio  passes  accepted  rejected")
    for way, run in runs.items():
        counts, own = run.result.speculation, run.result.speculation.of("prediction")
        times = f"{run.seconds:8.2f} {first.seconds / run.seconds:6.2f}"
        decoding = f"{run.decode_seconds:9.2f} {first.decode_seconds / run.decode_seconds:6.2f}"
        print(f"{way:>10} {times} {decoding} {counts.target_passes:7} {own.accepted:9} {own.rejected:9}", flush=True)
        if run.result.outputs[0].token_ids != output.token_ids:
            raise SystemExit(f"the text of {way!r} differs")


def main() -> None:
    ways = ["plain", "default", "prediction"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--files", nargs="+", choices=EDITS, default=list(EDITS)[:2], help="Each takes minutes.")
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways, help="Ratios are to the first.")
    parser.add_argument("--max-tokens", type=int, default=1200)
    parser.add_argument("--no-warm-up", action="store_true")
    parser.add_argument("--show", action="store_true", help="Print how each reply differs from its file.")
    args = parser.parse_args()

    common = {"model": args.model, "max_model_len": 4096, "max_num_seqs": 1, "warm_up": not args.no_warm_up}
    common |= {"enable_prefix_caching": False, "share_history": False}
    configs = {way: {"method": "none"} if way == "plain" else {} for way in args.ways}
    settings = {way: load_settings(None, common | {"speculative_config": config}) for way, config in configs.items()}
    target = load_target(settings[args.ways[0]])
    engines = {way: engine_on(target, own) for way, own in settings.items()}
    for engine in engines.values():  # compile the kernels, and touch the weights
        engine.add_request("first", "Once upon a time", forerun.SamplingParams(temperature=0, max_tokens=8))
        while engine.has_unfinished_requests():
            engine.step()

    totals = {way: [0.0, 0.0] for way in engines}
    for name in args.files:
        runs = {way: rewrite(engine, name, way == "prediction", args.max_tokens) for way, engine in engines.items()}
        report(name, runs)
        for way, run in runs.items():
            totals[way] = [totals[way][0] + run.seconds, totals[way][1] + run.decode_seconds]
        if args.show:
            texts = (FILES / name).read_text(), runs[args.ways[0]].result.outputs[0].text
            print(*difflib.unified_diff(*map(str.splitlines, texts), n=0, lineterm=""), sep="\n")
    print()
    whole, decoding = totals[args.ways[0]]
    for way, own in totals.items():
        print(f"{way:>10}: {whole / own[0]:.2f} times as fast from end to end, and {decoding / own[1]:.2f} in decoding")


if __name__ == "__main__":
    main()
