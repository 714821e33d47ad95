"""`forerun plugins`."""

import json
import textwrap
from typing import Annotated, Any

import typer


def _installed() -> list[dict[str, Any]]:
    from forerun.core.registry.registry import Registry  # it imports torch, which --help must not wait for

    return [
        {
            "kind": one.kind,
            "name": one.name,
            "package": one.package,
            "default": one.default,
            "standby": one.standby,
            "description": (one.plugin.__doc__ or "").strip().partition("\n")[0],
            "options": {
                name: {
                    "required": field.is_required(),
                    "default": None if field.is_required() else field.get_default(call_default_factory=True),
                    "description": field.description or "",
                }
                for name, field in zip(one.option_names, one.plugin.Options.model_fields.values(), strict=True)
            },
            "also_chosen_by": [{key: value} for key, value in one.spellings],
        }
        for registered in Registry().registered.values()
        for _, one in sorted(registered.items())
    ]


def plugins(
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print a JSON Schema of config files for them.")] = False,
) -> None:
    if schema:
        from forerun.frontends.cli.config_schema import config_schema

        print(json.dumps(config_schema(), indent=2))
        return
    installed = _installed()
    if as_json:
        print(json.dumps(installed, default=str))
        return
    for one in installed:
        default = ", on by default" if one["default"] else ", on standby" if one["standby"] else ""
        typer.secho(f"{one['kind']} {one['name']} (from {one['package']}{default})", bold=True)
        lines = [one["description"]]
        for name, option in one["options"].items():
            value = "(required)" if option["required"] else f"= {json.dumps(option['default'], default=str)}"
            lines.append(f"{name} {value}  {option['description']}")
        if one["also_chosen_by"]:
            lines.append(f"Also chosen by {' or '.join(map(json.dumps, one['also_chosen_by']))}.")
        for line in filter(None, lines):
            print(textwrap.fill(line, 120, initial_indent=" " * 4, subsequent_indent=" " * 8))
        print()
