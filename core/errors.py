"""The errors that bad input raises, the helpers that word them, and the logger for warnings."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, BeforeValidator, ValidationError

logger = logging.getLogger("forerun")  # for all of forerun's warnings

KeyPath: TypeAlias = tuple[str | int, ...]  # the keys and list indices that lead to a value in nested tables


class ForerunError(ValueError):
    """Bad input. The message names the cause and the way out."""


class ConfigError(ForerunError):
    """A setting, a config file or a plugin that cannot be honoured."""

    _key: KeyPath = ()  # the setting at fault, whose line a config file can then name


class ModelError(ForerunError):
    """A model that cannot be found, loaded or run exactly."""


class RequestError(ForerunError):
    """A prompt or sampling parameter that cannot be honoured. The engine and its other requests are unharmed."""


class ContextLengthError(RequestError):
    """A prompt that, with the tokens to generate, does not fit the model's context."""

    code = "context_length_exceeded"  # OpenAI's, on which clients shorten their conversation


class FeatureError(ForerunError):
    """Features that are incomplete, damaged or from another model, or that cannot be stored."""


class EngineDeadError(RuntimeError):
    """An engine has failed in a way that no request caused, as when a rank dies, or an `AsyncEngine` is closed."""


def key_error(message: str, *key: str | int) -> ConfigError:
    """Make an error about `key`, which is relative to any enclosing `under`."""
    error = ConfigError(message)
    error._key = key
    return error


def setting_error(name: str, problem: str) -> ConfigError:
    return key_error(f"setting {name!r}: {problem}", name)


@contextmanager
def under(*prefix: str | int, elsewhere: Mapping[str, KeyPath] | None = None) -> Iterator[None]:
    """Put `prefix` before the key of a `ConfigError` raised within, unless `elsewhere` has that key's whole path."""
    try:
        yield
    except ConfigError as error:
        moved = elsewhere.get(str(error._key[0])) if elsewhere and error._key else None
        error._key = moved or (*prefix, *error._key)
        raise


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number, not true or false")
    return value


Whole = Annotated[int, BeforeValidator(_refuse_bool)]


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Word the refusal of a name, with the nearest known one."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, 1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    return f"unknown {kind} {name!r}; {hint}{'choose from: ' + ', '.join(choices) if choices else 'there are none'}"


def explain(error: ValidationError, model: type[BaseModel], kind: str, most: int | None = None) -> str:
    """Word the problems that pydantic found, or the first `most` of them, in one line."""
    problems = []
    for problem in error.errors()[:most]:
        place = ".".join(map(str, problem["loc"]))
        raised = problem.get("ctx", {}).get("error") if problem["type"] == "value_error" else None  # by a validator
        message = problem["msg"] if raised is None else str(raised)
        if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
            problems.append(unknown(kind, place, model.model_fields))
        elif problem["type"] == "missing":
            problems.append(f"{kind} {place!r} is required")
        elif problem["type"] == "value_error" and isinstance(problem["input"], dict) and most:
            problems.append(message)  # a table's own check has said where
        elif place and isinstance(raised, RequestError):
            problems.append(f"{kind} {place!r}: {message}")  # an inner table has already shown what it got
        elif place:
            problems.append(f"{kind} {place!r}: {message[:1].lower()}{message[1:]} (got {problem['input']!r:.60})")
        else:
            problems.append(message)
    return "; ".join(problems)


def describe(error: BaseException) -> str:
    """Describe another library's or a plugin's exception, in one line."""
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{'.'.join([error.title, *map(str, problem['loc'])])}: {problem['msg']} (got {problem['input']!r:.60})"
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
