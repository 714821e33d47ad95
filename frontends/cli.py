"""The `forerun` command."""

import io
import logging
import sys

import typer

from forerun.core.errors import ForerunError
from forerun.frontends.bench.bench import bench
from forerun.frontends.bench.tune import tune
from forerun.frontends.generate import generate
from forerun.frontends.kit.command import check
from forerun.frontends.plugin_list import plugins
from forerun.frontends.server.command import serve
from forerun.frontends.training import collect, train

app = typer.Typer(
    help="Speculative decoding that never changes the answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(serve)
app.command()(bench)
app.command()(tune)
app.command()(plugins)
app.command()(check)
app.command()(collect)
app.command()(train)


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("forerun").addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reply may hold what the terminal cannot show
    try:
        app(prog_name="forerun")
    except (ForerunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
