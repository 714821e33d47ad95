"""`forerun distill`: collects, trains a head, and times it against the default, all within a set time."""

import math
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.core.config.files import read_config
from forerun.core.config.settings import Settings
from forerun.core.config.spelling import fold
from forerun.core.errors import ConfigError
from forerun.frontends.bench.backends import ForerunBackend, Load
from forerun.frontends.bench.prompts import load_questions
from forerun.frontends.bench.trials import make_tasks, run_trials
from forerun.frontends.cli import bench_flags
from forerun.frontends.cli.fastest import lasting, replace_fastest, scores, write_fastest
from forerun.frontends.cli.flags import ConfigFile, flags_from, given
from forerun.frontends.cli.training import PROMPTS_HELP, resumable
from forerun.frontends.prompt_files import Question
from forerun.training.options import CollectOptions, TrainOptions, split

if TYPE_CHECKING:
    from forerun.training.collect.collecting import CollectResult

_COLLECTING, _TIMING = 0.45, 0.08  # shares of the time; training has the rest
_MOST_TIMING_SECONDS = 180
_TIMED_SHARE, _TIMED_PROMPTS = 8, 12  # one in so many of the user's prompts is kept for timing, up to so many
_TIMED_TOKENS = 128
# By method: its options for training, and for drafting.
_RECIPES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "eagle3": ({"num_speculative_tokens": 2}, {"tree_top_k": 3, "tree_depth": 3})
}
_OF_COLLECTING = ("max_size", "max_tokens")


def _minutes_until(end: float) -> float:
    """A stage whose time has gone on loading still does its least work."""
    return max(end - time.monotonic(), 0.01) / 60


def _questions(prompts: Path | None, needed: int) -> tuple[list[Question], list[Question]]:
    """Return the prompts to collect replies to, and those to time on, which the head must not have seen."""
    found = load_questions(prompts, (), (), None, needed) if prompts else []
    count = min(len(found) // _TIMED_SHARE, max(_TIMED_PROMPTS, needed))
    if count < needed:
        return found, bench_flags.choose_questions(None, None, None, None, [Load(needed, 0, 1)], restarts=True)
    timed = range(0, len(found), len(found) // count)[:count]
    return [one for index, one in enumerate(found) if index not in timed], [found[index] for index in timed]


def _collect(settings: Settings, options: CollectOptions, questions: Sequence[Question], end: float) -> "CollectResult":
    """Reply to the user's prompts, and then to the model's own."""
    from forerun.training.collect.collecting import collect_with

    def run(prompts: Any) -> "CollectResult":
        return collect_with(settings, options.model_copy(update={"minutes": _minutes_until(end)}), prompts, (), True)

    result = run([one.messages for one in questions]) if questions else None
    return run(None) if not result or result.stopped_by == "prompts" else result


def _race(
    settings: Settings, head: dict[str, Any], questions: Sequence[Question], loads: Sequence[Load], end: float
) -> tuple[dict[str, Any], float]:
    """Return the fastest config with the head, and its speed over the default's."""
    from forerun.core.registry.plugin_set import load_target
    from forerun.core.registry.registry import Registry
    from forerun.frontends.bench.figures import summarise

    settings = settings.model_copy(update={"warm_up": False})  # it could take all the time that is left
    target = load_target(settings)
    # A refusal would come too late, so what does not fit the context is cut.
    context = target.model.max_context
    loads = [replace(load, max_tokens=min(load.max_tokens, context // 2)) for load in loads]
    tasks = make_tasks(questions, target.model, raw=False, max_tokens=None)
    tasks = [replace(task, ids=task.ids[loads[0].max_tokens - context :]) for task in tasks]
    with ExitStack() as cleanup:
        cleanup.callback((default := ForerunBackend(bench_flags.DEFAULT, target, settings, {})).close)
        default.restart(loads[0], 0)
        usual = [one.name for one in Registry().registered["proposer"].values() if one.default]
        configs = bench_flags.by_name({"method": [head, *others]} for others in (default.proposers, usual))
        backends = [ForerunBackend(name, target, settings, table) for name, table in configs.items()]
        for backend in backends:
            cleanup.callback(backend.close)
        trials = summarise(run_trials([default, *backends], tasks, loads, seconds=60 * _minutes_until(end)))
    speeds = scores(trials)
    return configs[best := max(configs, key=speeds.__getitem__)], speeds[best]


@bench_flags.settings_flags
@flags_from(CollectOptions, "Collecting", skip=CollectOptions.model_fields.keys() - _OF_COLLECTING)
def distill(
    out: Annotated[Path, typer.Option(help="The folder for the features, the head and forerun.toml.")],
    minutes: Annotated[float, typer.Option(help="How long it may all take.")] = 30,
    method: Annotated[str, typer.Option(help="The kind of head.")] = "eagle3",
    prompts: Annotated[Path | None, typer.Option(help=PROMPTS_HELP, rich_help_panel="Collecting")] = None,
    concurrency: bench_flags.Concurrencies = None,
    temperature: bench_flags.Temperatures = None,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    start, out = time.monotonic(), out.expanduser()
    if not 0 < minutes < math.inf:
        raise ConfigError(f"--minutes takes a number above 0, not {minutes:g}")
    settings = bench_flags.read_settings(config, flags)
    if "speculative_config" in given(flags, Settings):
        raise ConfigError("--speculative-config is what this command finds; drop it")
    seed, method = (settings.seed or 0) % 2**32, fold(method)
    keywords = {name: flags[name] for name in _OF_COLLECTING} | {"out": out / "features", "method": method}
    collecting, _ = split(CollectOptions, keywords)
    collecting = collecting.model_copy(update={"approximate": True, "seed": seed})
    loads = bench_flags.read_loads(concurrency, temperature, min(_TIMED_TOKENS, collecting.max_tokens), settings)
    to_collect, to_time = _questions(prompts, max(load.concurrency for load in loads))
    for_training, for_drafting = _RECIPES.get(method, ({}, {}))
    training = TrainOptions(method=method, features=collecting.out, out=out / method, seed=seed, **for_training)
    bare = settings.model_copy(update={"speculative_config": {}, "observers": {}})
    if (file := out / "forerun.toml").exists():
        if not collecting.out.exists():
            raise ConfigError(f"{file} exists, and is not from this command; choose a new folder for --out")
        read_config(file)

    from forerun.training.train.checkpointer import Checkpointer  # they import torch, which --help must not wait for
    from forerun.training.train.starting import train_with

    Checkpointer(training.out, None)  # it refuses a folder that holds something else
    end = start + 60 * minutes
    with resumable():
        stored = _collect(bare, collecting, to_collect, start + 60 * minutes * _COLLECTING)
        if is_full := stored.stopped_by == "max_size":
            print(f"note: {collecting.out} is full; raise --max-size to collect more", file=sys.stderr)
        if stored.total_tokens <= collecting.max_tokens:
            flag = "--max-size" if is_full else "--minutes"
            raise ConfigError(f"only {stored.total_tokens} tokens were collected, too few to train on; raise {flag}")
        left = _minutes_until(end - min(60 * minutes * _TIMING, _MOST_TIMING_SECONDS))
        trained = train_with(bare, training.model_copy(update={"minutes": left}), (), True)
        head = {"method": method, "model": lasting(str(training.out)), **for_drafting}
        fastest, speedup = _race(bare, head, to_time, loads, end)

    chosen = fastest if speedup > 1 else {}
    if file.exists():
        replace_fastest(file, chosen)
    else:
        write_fastest(file, settings, given(flags, Settings), chosen)
    print(
        f"Wrote {training.out}, from {stored.total_tokens} tokens: "
        f"{trained.best.tokens_per_pass:.2f} tokens per pass on its own."
    )
    if chosen:
        print(f"With it, the model ran {speedup:.2f} times as fast as by default. Use it with --config {file}")
    else:
        print(
            f"With it, the model ran only {speedup:.2f} times as fast as by default, so {file} keeps the default. "
            "Run the command again to train more."
        )
