"""`forerun check`."""

import dataclasses
import json
from typing import Annotated

import typer

import forerun
from forerun.core.config.user_files import parse_json


def check(
    name: Annotated[str, typer.Argument(help="An installed proposer or acceptor.")],
    options: Annotated[
        str | None, typer.Option(metavar="JSON", help="Its options. Default: those that it offers.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    if not isinstance(table := None if options is None else parse_json(options, "--options"), dict | None):
        raise forerun.ConfigError(f'--options must be a JSON object such as {{"key": 1}}, not {options!r:.60}')
    report = forerun.check(name, table)
    print(json.dumps([dataclasses.asdict(finding) for finding in report.findings]) if as_json else report)
    raise typer.Exit(0 if report.passed else 1)
