"""Makes command-line flags of pydantic models' fields, so that a setting is declared once."""

import inspect
import types
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

import typer
from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

from forerun.core.config.server_options import ServerOptions
from forerun.core.config.settings import Settings
from forerun.core.config.sources import merge_shortcuts
from forerun.core.config.spelling import fold, fold_keys
from forerun.core.config.user_files import parse_json
from forerun.core.errors import ConfigError
from forerun.frontends.cli.arguments import SEVERAL

_Command = TypeVar("_Command", bound=Callable[..., None])
# Commands that choose their own sampling parameters and seeds have no flag for these.
SAMPLING_DEFAULTS = ("seed", "generation_config", "override_generation_config")
_ALIASES = {"speculative_config": ["-sc"], "tensor_parallel_size": ["-tp"], "quantization": ["-q"]}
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
        return str, "|".join(arguments)
    return annotation if annotation in (bool, int, float) else str, None


def _parameter(name: str, field: FieldInfo, default: Any, panel: str, as_text: bool) -> inspect.Parameter:
    """The keyword parameter from which typer makes a field's flag."""
    kind, metavar = _flag_type(field.annotation)
    notes = [field.description or ""]
    if metavar and "|" in metavar:
        notes.append(f"One of {metavar.replace('|', ', ')}.")
        metavar = "NAME"
    if as_text and kind is not bool:
        metavar = SEVERAL if get_origin(kind) is list else "NUMBER" if kind in (int, float) else metavar
        kind = str
    if get_origin(kind) is list:
        notes.append("Repeatable.")
    elif isinstance(default, int | float | str):
        notes.append(f"Default: {default}.")
    flag = name.replace("_", "-")
    names = [f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}", *_ALIASES.get(name, ())]
    option = typer.Option(*names, help=" ".join(notes), metavar=metavar, rich_help_panel=panel, show_default=False)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def flags_from(
    model: type[BaseModel],
    panel: str | Callable[[str], str],
    skip: Collection[str] = (),
    defaults: Mapping[str, Any] | None = None,
) -> Callable[[_Command], _Command]:
    """Give a command that takes `**flags` one flag for each field. A flag that is not given arrives as None.

    `defaults` are those of the command that differ from the model's, for its help.
    """
    as_text = model in (Settings, ServerOptions)  # these are read as a file's are, so 4k, auto and None work

    def decorate(command: _Command) -> _Command:
        parameters = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        taken = {*skip, *(one.name for one in parameters)}  # a command's own --seed serves as the engine's too
        for name, field in model.model_fields.items():
            if name not in taken:
                default = (defaults or {}).get(name, field.default)
                parameters.append(_parameter(name, field, default, panel(name) if callable(panel) else panel, as_text))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


class _Shortcuts(BaseModel):
    """Flags that each set one key of the speculative config."""

    spec_method: str | None = Field(default=None, description="Sets 'method' in the speculative config.")
    spec_model: str | None = Field(default=None, description="Sets its 'model'.")
    spec_tokens: int | None = Field(default=None, description="Sets its 'num_speculative_tokens'.")


def engine_flags(
    skip: Collection[str] = (), defaults: Mapping[str, Any] | None = None
) -> Callable[[_Command], _Command]:
    """Give a command a flag for every setting, and the `--spec-*` shortcuts."""
    settings, shortcuts = flags_from(Settings, "Settings", skip, defaults), flags_from(_Shortcuts, "Settings")
    return lambda command: shortcuts(settings(command))


def with_shortcuts(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given to a command with `engine_flags`, with the shortcuts merged in."""
    config = flags["speculative_config"]
    table = {} if config is None or fold(config) in ("", "none") else parse_json(config, "--speculative-config")
    if not isinstance(table, dict):
        raise ConfigError(f'--speculative-config must be a JSON object such as {{"method": ...}}, not {config}')
    settings = given(flags, Settings) | given(flags, _Shortcuts)
    settings["speculative_config"] = fold_keys(table, "--speculative-config")
    merge_shortcuts(settings)
    return settings


def given(flags: Mapping[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """The flags that were given, of those made from `model`."""
    return {name: value for name, value in flags.items() if name in model.model_fields and value is not None}
