"""The flags that `bench` and `tune` share, and the checks on them that come before any model is loaded."""

import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

import typer

from forerun.core.config.settings import Settings, load_settings
from forerun.core.config.sources import method_names
from forerun.core.config.spelling import fold, fold_keys
from forerun.core.config.user_files import parse_json
from forerun.core.errors import ConfigError
from forerun.frontends.bench.backends import Load
from forerun.frontends.bench.prompts import by_task, load_questions
from forerun.frontends.bench.trials import prompts_needed
from forerun.frontends.cli.flags import SAMPLING_DEFAULTS, flags_from, given
from forerun.frontends.prompt_files import Question

_Number = TypeVar("_Number", int, float)
PLAIN, DEFAULT, CONTROL = "plain", "default", "control"
_SHORT = {"num_speculative_tokens": "k"}
_Values: TypeAlias = Sequence[str] | None  # of a repeatable flag

_NO_FLAG = ("trace", "logprobs_mode", "max_logprobs", "kv_cache_memory_bytes", *SAMPLING_DEFAULTS)
settings_flags = flags_from(Settings, "Settings", _NO_FLAG, defaults={"kv_cache_tokens": "what each load needs"})
_option = partial(typer.Option, show_default=False)
_prompt_option = partial(_option, rich_help_panel="Prompts")
_METHOD_HELP = "A method, several joined by commas, a whole speculative config, or 'default'. Repeatable."
Methods: TypeAlias = Annotated[list[str] | None, _option("--method", "-m", metavar="NAME|JSON", help=_METHOD_HELP)]
Prompts: TypeAlias = Annotated[
    Path | None, _prompt_option(help="Text with a prompt on each line, CSV, JSON Lines or JSON. Default: our own.")
]
Ids: TypeAlias = Annotated[list[str] | None, _prompt_option(help="Take only these, joined by commas.")]
Categories: TypeAlias = Annotated[list[str] | None, _prompt_option(help="Take only these kinds.")]
Limit: TypeAlias = Annotated[int | None, _prompt_option(help="Take only the first so many.", min=1)]
Raw: TypeAlias = Annotated[bool, _prompt_option("--raw", help="Apply no chat template.")]
MaxTokens: TypeAlias = Annotated[int, _option(help="Most tokens in a reply. Default: 128.", min=2)]
Concurrencies: TypeAlias = Annotated[
    list[str] | None, _option(metavar="N,N", help="Requests at once; each figure is run. Default: 1.")
]
Seconds: TypeAlias = Annotated[
    float | None, _option(help="Begin only the prompts that should fit in this time. Default: all of them.")
]
Temperatures: TypeAlias = Annotated[list[str] | None, _option(metavar="T,T", help="Each is run. Default: 0.")]


def _words(values: _Values) -> list[str]:
    """The distinct values of a flag that may be repeated, or joined by commas."""
    return list(dict.fromkeys(word.strip() for value in values or () for word in value.split(",") if word.strip()))


def _numbers(values: _Values, flag: str, kind: Callable[[str], _Number], least: _Number) -> list[_Number]:
    try:
        numbers = [kind(word) for word in _words(values)]
    except ValueError:
        numbers = []
    if values and not (numbers and all(least <= number < math.inf for number in numbers)):
        raise ConfigError(f"{flag} takes numbers from {least:g} up, joined by commas, not {' '.join(values)!r}")
    return numbers or [least]


def read_loads(concurrency: _Values, temperature: _Values, max_tokens: int, settings: Settings) -> list[Load]:
    counts = _numbers(concurrency, "--concurrency", int, 1)
    temperatures = _numbers(temperature, "--temperature", float, 0.0)
    if max(counts) > settings.max_num_seqs:
        raise ConfigError(f"--concurrency {max(counts)} exceeds max_num_seqs ({settings.max_num_seqs}); raise that")
    return [Load(count, one, max_tokens) for count in counts for one in temperatures]


def read_seconds(seconds: float | None) -> float:
    if seconds is not None and not seconds > 0:
        raise ConfigError(f"--seconds takes a number above 0, not {seconds:g}")
    return seconds or math.inf


def choose_questions(
    path: Path | None,
    ids: _Values,
    categories: _Values,
    limit: int | None,
    loads: Sequence[Load],
    restarts: bool,
    apart: bool = False,
) -> list[Question]:
    """Choose enough prompts for the loads, and if tasks are timed `apart`, enough of each.

    `restarts` says that every engine can forget them between loads.
    """
    needed = prompts_needed(loads, restarts)
    found = load_questions(path, _words(ids), _words(categories), sys.maxsize if apart else limit, needed)
    groups = {f" of {name}": own[:limit] for name, own in by_task(found).items()} if apart else {"": found}
    for kind, questions in groups.items():
        if len(questions) < needed:
            reason = "" if restarts else ", as a server cannot be made to forget them between loads"
            raise ConfigError(
                f"no engine may see a prompt twice, so this needs {needed} prompts{kind}{reason}, "
                f"and there are {len(questions)}; give more with --prompts, or lower --concurrency"
            )
    return [question for questions in groups.values() for question in questions]


def read_settings(config: Path | None, flags: dict[str, Any]) -> Settings:
    if (settings := load_settings(config, given(flags, Settings))).trace:
        raise ConfigError("setting 'trace': several engines cannot write one trace; drop it, or use `forerun generate`")
    if settings.kv_cache_memory_bytes:
        raise ConfigError(
            "setting 'kv_cache_memory_bytes': engines are compared at one size in tokens; set kv_cache_tokens"
        )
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
    """Lay each config over the settings' speculative config, if that names no method of its own."""
    below = {} if names_a_method(settings) else settings.speculative_config
    return [config if fold(config.get("method", "")) == "none" else below | config for config in configs]


def read_methods(methods: Sequence[str], settings: Settings) -> dict[str, dict[str, Any]]:
    """Speculative configs by name, all checked: plain decoding, those given, and any method in the settings."""
    from forerun.core.loader.hub import HubAccess
    from forerun.core.registry.registry import Registry
    from forerun.core.registry.selection import select

    configs: list[Any] = [{"method": "none"}]
    for text in map(str.strip, methods):
        if text.startswith(("{", "[")):
            table = parse_json(text, "--method")
            configs.append(fold_keys(table, "--method") if isinstance(table, dict) else {"method": table})
        elif fold(text) != PLAIN:
            configs.append({} if fold(text) == DEFAULT else {"method": method_names(text)})
    configs = adjusted(configs, settings) + [settings.speculative_config] * names_a_method(settings)
    registry = Registry()
    for config in configs:
        with settings.model_copy(update={"speculative_config": config}).blamed(), HubAccess.of(settings).in_force():
            select(registry, config)
    return by_name(configs)


def require_output(path: Path | None, flag: str, suffixes: Collection[str], inputs: Iterable[Path | None] = ()) -> None:
    """Refuse a file that cannot be written, before the long wait for the trials."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"{flag}: cannot tell the format of {path}; end its name with {' or '.join(suffixes)}")
    if any(given and given.expanduser().resolve() == path.resolve() for given in inputs):
        raise ConfigError(f"{flag}: {path} is also read by this command; name another file")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"{flag}: cannot write {path}; name a file in a writable folder")
