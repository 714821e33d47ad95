"""`forerun bench`."""

import json
import platform
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from forerun.core.errors import ConfigError
from forerun.frontends.bench import display, peers
from forerun.frontends.bench.backends import Backend, ForerunBackend
from forerun.frontends.bench.prompts import task_of
from forerun.frontends.bench.reader import PromptReader
from forerun.frontends.bench.trials import make_tasks, run_trials
from forerun.frontends.bench.verdicts import LEAST_SPEEDUP
from forerun.frontends.cli import bench_flags
from forerun.frontends.cli.flags import ConfigFile

_peer_option = partial(typer.Option, rich_help_panel="Other engines")


def _machine(target: Any) -> dict[str, Any]:
    import torch

    device = target.kernels.device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "threads": torch.get_num_threads(),
        **{package: metadata.version(package) for package in ("forerun", "torch")},
    }


@bench_flags.settings_flags
def bench(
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
    by_task: Annotated[bool, typer.Option("--by-task", help="Time each kind of prompt apart, at every load.")] = False,
    read_once: Annotated[
        bool, typer.Option("--read-once", help="Read each prompt once for all engines, off their clocks.")
    ] = False,
    control: Annotated[
        bool, typer.Option("--control", help="Also time plain decoding against itself, which shows the noise.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "--out", help="Also write the JSON to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the figures in this PNG, SVG or PDF file.")] = None,
    transformers: Annotated[bool, _peer_option("--transformers", help="Also time transformers' generate().")] = False,
    llama_cpp: Annotated[
        list[str] | None, _peer_option(metavar="GGUF|JSON", help="Also time llama-cpp-python. Repeatable.")
    ] = None,
    url: Annotated[list[str] | None, _peer_option(help="Also time an OpenAI-compatible server. Repeatable.")] = None,
    api_key: Annotated[str | None, _peer_option(help="For that server.")] = None,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    settings = bench_flags.read_settings(config, flags)
    loads = bench_flags.read_loads(concurrency, temperature, max_tokens, settings)
    allowed = bench_flags.read_seconds(seconds)
    questions = bench_flags.choose_questions(prompts, ids, category, limit, loads, restarts=not url, apart=by_task)
    bench_flags.require_output(output, "--output", [".json"], [prompts, config])
    bench_flags.require_output(plot, "--plot", display.PLOT_FORMATS)
    if api_key and not url:
        raise ConfigError("--api-key has no effect without --url; drop it")
    if read_once and (transformers or llama_cpp or url):
        raise ConfigError("--read-once cannot spare other engines their prompts; drop it, or time them in another run")
    default = [] if bench_flags.names_a_method(settings) else [bench_flags.DEFAULT]
    configs = bench_flags.read_methods(method or default, settings)
    configs |= {bench_flags.CONTROL: configs[bench_flags.PLAIN]} if control else {}
    gguf = [peers.LlamaCppOptions.parse(text) for text in llama_cpp or ()]
    servers = [peers.ServerBackend(address, api_key, str(settings.model)) for address in dict.fromkeys(url or ())]

    from forerun.core.registry.plugin_set import load_target  # it imports torch, which --help must not wait for
    from forerun.frontends.bench.figures import summarise

    target = load_target(settings)
    tasks = make_tasks(questions, target.model, raw, max_tokens)
    for server in servers:
        server.target = target.model
    with ExitStack() as cleanup:
        reader = None
        if read_once:
            cleanup.callback((reader := PromptReader(target, settings, max(len(task.ids) for task in tasks))).close)
        backends: list[Backend] = [ForerunBackend(name, target, settings, one, reader) for name, one in configs.items()]
        backends += [peers.LlamaCppBackend(options, target) for options in gguf]
        backends += [peers.TransformersBackend(target, settings.dtype)] if transformers else []
        for backend in backends:
            cleanup.callback(backend.close)
        groups = [*map(task_of, questions)] if by_task else None
        trials = summarise(run_trials([*backends, *servers], tasks, loads, groups, allowed))

    given = settings.model_dump(mode="json", exclude_unset=True, exclude={"model", "speculative_config"})
    about = {"model": target.model.name, "settings": given, "machine": _machine(target)}
    about |= {"read_once": read_once, "least_speedup": LEAST_SPEEDUP}
    report = json.dumps(about | {"loads": trials}, indent=2)
    if as_json:
        print(report)
    else:
        display.print_tables(trials)
    if output:
        output.write_text(report + "\n", "utf-8")
    if plot:
        display.save_plot(target.model.name, trials, plot)
