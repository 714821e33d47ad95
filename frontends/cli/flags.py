"""Makes command-line flags of pydantic models' fields, so that a setting is declared once."""

import inspect
import re
import types
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

import typer
from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

from forerun.core.config.settings import Settings
from forerun.core.config.spelling import fold_keys
from forerun.core.config.user_files import parse_json
from forerun.core.errors import ConfigError

_Command = TypeVar("_Command", bound=Callable[..., None])
_ALIASES = {"speculative_config": ["-sc"]}
ConfigFile: TypeAlias = Annotated[Path | None, typer.Option(help="A TOML, YAML or JSON file of settings.")]


def _flag_type(annotation: Any) -> tuple[Any, str | None]:
    """The type that typer should parse, and what to call it. Everything else is left for pydantic to check."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return _flag_type(arguments[0])
    if origin is tuple:
        return list[_flag_type(arguments[0])[0]], None  # type: ignore[misc]
    if origin is dict or (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return str, "JSON"
    if origin is Literal:
        return str, "NAME"
    return annotation if annotation in (bool, int, float) else str, None


def _parameter(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    """The keyword parameter from which typer makes a field's flag."""
    kind, metavar = _flag_type(field.annotation)
    flag = name.replace("_", "-")
    names = [f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}", *_ALIASES.get(name, ())]
    notes = [field.description or ""]
    if metavar == "NAME":
        notes.append(f"One of {', '.join(get_args(field.annotation))}.")
    if get_origin(kind) is list:
        notes.append("Repeatable.")
    elif isinstance(field.default, int | float | str):
        notes.append(f"Default: {field.default}.")
    option = typer.Option(*names, help=" ".join(notes), metavar=metavar, rich_help_panel=panel, show_default=False)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def flags_from(model: type[BaseModel], panel: str, skip: Collection[str] = ()) -> Callable[[_Command], _Command]:
    """Give a command that takes `**flags` one flag for each field. A flag that is not given arrives as None."""

    def decorate(command: _Command) -> _Command:
        parameters = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        taken = {*skip, *(one.name for one in parameters)}  # a command's own --seed serves as the engine's too
        fields = model.model_fields.items()
        parameters += [_parameter(name, field, panel) for name, field in fields if name not in taken]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


class _Shortcuts(BaseModel):
    """Flags that each set one key of the speculative config."""

    spec_method: str | None = Field(default=None, description="Sets 'method' in the speculative config.")
    spec_model: str | None = Field(default=None, description="Sets its 'model'.")
    spec_tokens: int | None = Field(default=None, description="Sets its 'num_speculative_tokens'.")


def engine_flags(command: _Command) -> _Command:
    """Give a command a flag for every setting, and the `--spec-*` shortcuts."""
    return flags_from(_Shortcuts, "Settings")(flags_from(Settings, "Settings")(command))


def with_shortcuts(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given to a command with `engine_flags`, with the shortcuts merged in."""
    config = flags["speculative_config"]
    table = {} if config is None else parse_json(config, "--speculative-config")
    if not isinstance(table, dict):
        raise ConfigError(f'--speculative-config must be a JSON object such as {{"method": ...}}, not {config}')
    table = fold_keys(table, "--speculative-config")
    values = (flags["spec_method"] and method_names(flags["spec_method"]), flags["spec_model"], flags["spec_tokens"])
    for key, value in zip(("method", "model", "num_speculative_tokens"), values, strict=True):
        if value is not None and table.setdefault(key, value) != value:
            raise ConfigError(f"{key!r} is set both in --speculative-config and by its own flag; drop one")
    return given(flags, Settings) | {"speculative_config": table}


def method_names(text: str) -> str | list[str]:
    """Read a flag's `method`, in which commas or plus signs join several names."""
    names = [name.strip() for name in re.split("[,+]", text)]
    return names if names[1:] else text


def given(flags: Mapping[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """The flags that were given, of those made from `model`."""
    return {name: value for name, value in flags.items() if name in model.model_fields and value is not None}
