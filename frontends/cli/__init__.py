"""The `forerun` command. Only the command that is called is imported, so that `--help` answers at once."""

import importlib
import io
import logging
import sys
from collections.abc import Collection
from importlib import metadata
from typing import Annotated, TypeAlias

import typer

import forerun

# Each command's module, which has a function of the command's name, and its summary.
COMMANDS = {
    "generate": ("generate", "Stream the model's reply to a prompt, then print the speed on standard error."),
    "serve": ("serve", "Serve OpenAI's chat and completions API."),
    "warm-up": ("warm_up", "Have the model write the text that proposers start from, once, for all later starts."),
    "bench": ("bench", "Time methods and other engines side by side, against plain decoding."),
    "tune": ("tune", "Try the installed methods on your prompts, and write the fastest as a config file."),
    "plugins": ("plugin_list", "List the installed proposers, acceptors, observers and trainers, with their options."),
    "check": ("check", "Test a plugin on a tiny model, and exit with 1 if it breaks a rule."),
    "distill": ("distill", "Train a head for a model within a set time, and write the fastest config with it."),
    "collect": ("training", "Store the model's replies with their hidden states, to train a head on."),
    "train": ("training", "Train a draft head on collected features."),
}


def _print_version(asked: bool) -> None:
    if asked:
        print(metadata.version("forerun"))
        raise typer.Exit


Version: TypeAlias = Annotated[
    bool, typer.Option("--version", "-v", callback=_print_version, is_eager=True, help="Print the version.")
]


def _options(version: Version = False) -> None:
    """The options that come before a command."""


def make_app(wanted: Collection[str]) -> typer.Typer:
    """Build the app, importing only the `wanted` commands. The others are only listed."""
    summary = "Speculative decoding that never changes the answer."
    app = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    app.callback()(_options)
    for name, (module, summary) in COMMANDS.items():
        if name in wanted:
            from forerun.frontends.cli.arguments import Command

            command = getattr(importlib.import_module(f"{__name__}.{module}"), name.replace("-", "_"))
            app.command(name, help=summary, cls=Command)(command)
        else:
            app.command(name, help=summary)(lambda: None)
    return app


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("forerun").addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reply may hold what the terminal cannot show
    try:
        make_app([word for word in sys.argv[1:] if word in COMMANDS][:1])(prog_name="forerun")
    except Exception as error:  # naming ForerunError here would import it on every exit, even from --help
        if not isinstance(error, forerun.ForerunError | forerun.EngineDeadError | OSError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
