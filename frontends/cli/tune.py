"""`forerun tune`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from forerun.core.config.files import SUFFIXES
from forerun.core.config.settings import Settings
from forerun.core.errors import ConfigError, ForerunError
from forerun.frontends.bench import display
from forerun.frontends.bench.backends import ForerunBackend
from forerun.frontends.bench.trials import make_tasks, run_trials
from forerun.frontends.cli import bench_flags
from forerun.frontends.cli.fastest import lasting, scores, write_fastest
from forerun.frontends.cli.flags import ConfigFile, given

_STAND_IN = "filler"  # it drafts nothing real


def _candidates(drafters: Sequence[str]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The speculative configs to try: those with the user's drafters, and those of proposers that need no option."""
    from forerun.core.registry.registry import Registry

    installed = list(Registry().registered["proposer"].values())
    defaults: list[Any] = [one.name for one in installed if one.default]
    ready = [one for one in installed if not any(f.is_required() for f in one.plugin.Options.model_fields.values())]
    names = [one.name for one in ready if one.name != _STAND_IN and not one.standby]
    lists = [defaults, *([name, *defaults] for name in names if name not in defaults)]
    loaded = [config for name in drafters for config in ({"model": name}, {"method": [{"model": name}, *defaults]})]
    return loaded, [*({"method": several} for several in lists if several[1:]), *({"method": name} for name in names)]


@bench_flags.settings_flags
def tune(
    out: Annotated[Path, typer.Option(help="The TOML, YAML or JSON config file to write.")] = Path("forerun.toml"),
    force: Annotated[bool, typer.Option("--force", help="Replace that file if it exists.")] = False,
    drafter: Annotated[
        list[str] | None, typer.Option(help="A draft model or head to try, alone and with the default. Repeatable.")
    ] = None,
    method: bench_flags.Methods = None,
    concurrency: bench_flags.Concurrencies = None,
    temperature: bench_flags.Temperatures = None,
    max_tokens: bench_flags.MaxTokens = 128,
    prompts: bench_flags.Prompts = None,
    ids: bench_flags.Ids = None,
    category: bench_flags.Categories = None,
    limit: bench_flags.Limit = None,
    raw: bench_flags.Raw = False,
    seconds: bench_flags.Seconds = None,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    settings = bench_flags.read_settings(config, flags)
    loads = bench_flags.read_loads(concurrency, temperature, max_tokens, settings)
    allowed = bench_flags.read_seconds(seconds)
    questions = bench_flags.choose_questions(prompts, ids, category, limit, loads, restarts=True)
    bench_flags.require_output(out, "--out", SUFFIXES, [prompts])
    if out.exists() and not force:
        raise ConfigError(f"{out} exists; name another file with --out, or replace it with --force")
    loaded, installed = _candidates([lasting(name) for name in drafter or ()])
    asked = [*bench_flags.read_methods(method or (), settings).values(), *bench_flags.adjusted(loaded, settings)]
    configs = bench_flags.by_name([*asked, *bench_flags.adjusted(installed, settings)])

    from forerun.core.registry.plugin_set import load_target  # it imports torch, which --help must not wait for
    from forerun.frontends.bench.figures import summarise

    target = load_target(settings)
    tasks = make_tasks(questions, target.model, raw, max_tokens)
    backends = []
    with ExitStack() as cleanup:
        for name, table in configs.items():
            cleanup.callback((backend := ForerunBackend(name, target, settings, table)).close)
            try:
                backend.restart(loads[0], 0)
                backends.append(backend)
            except ForerunError as error:
                if table in asked:
                    raise
                print(f"note: {name} is passed over: {error}", file=sys.stderr)
        trials = summarise(run_trials(backends, tasks, loads, seconds=allowed))

    display.print_tables(trials)
    best, speedup = max(scores(trials).items(), key=lambda pair: pair[1])
    write_fastest(out, settings, given(flags, Settings), configs[best])
    print(f"Fastest: {best}, at {speedup:.2f} times plain decoding overall. Use it with --config {out}")
