"""What `bench` and `tune` both take, and the checks that come before any model is loaded."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

import typer

from forerun.core.config.settings import Settings, load_settings
from forerun.core.config.spelling import fold, fold_keys
from forerun.core.config.user_files import parse_json
from forerun.core.errors import ConfigError
from forerun.frontends.bench.backends import Load
from forerun.frontends.bench.prompts import load_questions
from forerun.frontends.bench.race import prompts_needed, require_prompts
from forerun.frontends.cli.flags import given, method_names, settings_flags
from forerun.frontends.prompt_files import Question

_Number = TypeVar("_Number", int, float)
PLAIN, DEFAULT = "plain", "default"
_PROMPTS = "Prompts"
race_flags = partial(settings_flags, skip=("trace", "logprobs_mode", "max_logprobs"))
_SHORT = {"num_speculative_tokens": "k"}


def _option(*names: str, help: str, panel: str | None = None, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False, **options)


Methods: TypeAlias = Annotated[
    list[str] | None,
    _option(
        "--method",
        "-m",
        metavar="NAME|JSON",
        help="A method, several joined by commas, a whole speculative config, or 'default'. Repeatable.",
    ),
]
Prompts: TypeAlias = Annotated[
    Path | None, _option(help="Text with a prompt on each line, JSON Lines or JSON. Default: our own.", panel=_PROMPTS)
]
Ids: TypeAlias = Annotated[list[str] | None, _option(help="Take only these, joined by commas.", panel=_PROMPTS)]
Categories: TypeAlias = Annotated[list[str] | None, _option(help="Take only these kinds.", panel=_PROMPTS)]
Limit: TypeAlias = Annotated[int | None, _option(help="Take only the first so many.", panel=_PROMPTS, min=1)]
Raw: TypeAlias = Annotated[bool, _option("--raw", help="Apply no chat template.", panel=_PROMPTS)]
MaxTokens: TypeAlias = Annotated[int, _option(help="Most tokens in a reply. Default: 128.", min=2)]
Concurrencies: TypeAlias = Annotated[
    list[str] | None, _option(metavar="N,N", help="Requests at once; each figure is run. Default: 1.")
]
Temperatures: TypeAlias = Annotated[list[str] | None, _option(metavar="T,T", help="Each is run. Default: 0.")]


def _words(values: Sequence[str] | None) -> list[str]:
    """Of a flag that may be repeated, or joined by commas."""
    return list(dict.fromkeys(word.strip() for value in values or () for word in value.split(",") if word.strip()))


def _numbers(values: Sequence[str] | None, flag: str, kind: Callable[[str], _Number], least: _Number) -> list[_Number]:
    try:
        numbers = [kind(word) for word in _words(values)]
    except ValueError:
        numbers = []
    if values and not (numbers and all(least <= number < math.inf for number in numbers)):
        raise ConfigError(f"{flag} takes numbers from {least:g} up, joined by commas, not {' '.join(values)!r}")
    return numbers or [least]


def read_loads(
    concurrency: Sequence[str] | None, temperature: Sequence[str] | None, max_tokens: int, settings: Settings
) -> list[Load]:
    counts, trials = _numbers(concurrency, "--concurrency", int, 1), _numbers(temperature, "--temperature", float, 0.0)
    if max(counts) > settings.max_num_seqs:
        raise ConfigError(f"--concurrency {max(counts)} exceeds max_num_seqs ({settings.max_num_seqs}); raise that")
    return [Load(count, trial, max_tokens) for count in counts for trial in trials]


def choose_questions(
    path: Path | None,
    ids: Sequence[str] | None,
    categories: Sequence[str] | None,
    limit: int | None,
    loads: Sequence[Load],
    restarts: bool,
) -> list[Question]:
    """Enough for the loads. `restarts` is whether every engine can be made to forget them between loads."""
    questions = load_questions(path, _words(ids), _words(categories), limit, prompts_needed(loads, restarts))
    require_prompts(len(questions), loads, restarts)
    return questions


def read_settings(config: Path | None, flags: dict[str, Any]) -> Settings:
    if (settings := load_settings(config, given(flags, Settings))).trace:
        raise ConfigError("setting 'trace': several engines cannot write one trace; drop it, or use `forerun generate`")
    return settings


def _name_of(entry: Any) -> str:
    if isinstance(entry, list):
        return "+".join(map(_name_of, entry))
    if not isinstance(entry, dict):
        return PLAIN if entry == "none" else str(entry)
    rest = {_SHORT.get(key, key): value for key, value in entry.items() if key not in ("method", "model")}
    words = [_name_of(entry["method"])] if entry.get("method") else [] if entry.get("model") else [DEFAULT]
    words += [Path(str(entry["model"])).name] if entry.get("model") else []
    return " ".join([*words, *(f"{key}={value}" for key, value in rest.items())])


def by_name(configs: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each distinct speculative config, under a short name of its own."""
    named: dict[str, dict[str, Any]] = {}
    for config in (config for config in configs if config not in named.values()):
        name = _name_of(config)
        named[f"{name} #{len(named) + 1}" if name in named else name] = config
    return named


def names_a_method(settings: Settings) -> bool:
    return bool(settings.speculative_config.get("method") or settings.speculative_config.get("model"))


def adjusted(configs: Iterable[dict[str, Any]], settings: Settings) -> list[dict[str, Any]]:
    """A speculative config in the settings that names no method adjusts each of these."""
    below = {} if names_a_method(settings) else settings.speculative_config
    return [config if fold(config.get("method", "")) == "none" else below | config for config in configs]


def read_methods(methods: Sequence[str], settings: Settings) -> dict[str, dict[str, Any]]:
    """Speculative configs by name, all checked: plain decoding, those given, and any method in the settings."""
    from forerun.core.registry.registry import Registry
    from forerun.core.registry.selection import select

    configs: list[Any] = [{"method": "none"}]
    for text in map(str.strip, methods):
        if text.startswith(("{", "[")):
            table = parse_json(text, "--method")
            configs.append(fold_keys(table, "--method") if isinstance(table, dict) else {"method": table})
        elif fold(text) != PLAIN:
            configs.append({} if fold(text) == DEFAULT else {"method": method_names(text)})
    configs, registry = (
        adjusted(configs, settings) + [settings.speculative_config] * names_a_method(settings),
        Registry(),
    )
    for config in configs:
        with settings.model_copy(update={"speculative_config": config}).blamed():
            select(registry, config)
    return by_name(configs)


def require_output(path: Path | None, flag: str, suffixes: Collection[str], inputs: Iterable[Path | None] = ()) -> None:
    """A race can take long, so a file that cannot be written is refused before it."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"{flag}: cannot tell the format of {path}; end its name with {' or '.join(suffixes)}")
    if any(given and given.expanduser().resolve() == path.resolve() for given in inputs):
        raise ConfigError(f"{flag}: {path} is also read by this command; name another file")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"{flag}: cannot write {path}; name a file in a writable folder")
