"""Reads what people paste from vLLM: renames it, drops what is harmless, and refuses the rest by name."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from forerun.core.config.spelling import fold
from forerun.core.config.user_files import parse_json
from forerun.core.config.vllm_names import HARMLESS, REFUSED, RENAMED
from forerun.core.errors import ConfigError, key_error

_NOT_GIVEN = ("", "none", "null", "{}", "[]")
_OFF = ("false", "no", "off", "0")


@dataclass(frozen=True)
class Argument:
    """One of vLLM's arguments that is not a setting of ours."""

    takes: Literal["nothing", "one", "several"]  # the words that follow it on a command line
    reason: str = ""  # why it has no effect, or is refused
    refused: bool = False
    neutral: tuple[str, ...] = ()  # the values at which a refused one changes nothing

    def accepts(self, value: Any) -> bool:
        words = [fold(one).removesuffix(".0") for one in (value if isinstance(value, list | tuple | set) else [value])]
        return not self.refused or all(word in (*_NOT_GIVEN, *self.neutral) for word in words)


def _read(groups: Mapping[str, str], refused: bool) -> Iterator[tuple[str, Argument]]:
    for reason, names in groups.items():
        for name, equals, values in (word.partition("=") for word in names.split()):
            if not equals:
                yield name, Argument("nothing", reason, refused, _OFF)
            elif values == "...":
                yield name, Argument("several", reason, refused)
            else:
                yield name, Argument("one", reason, refused, tuple(values.split("|")) if values else ())


ARGUMENTS = dict([*_read(HARMLESS, False), *_read(REFUSED, True), *((name, Argument("one")) for name in RENAMED)])
_SPLIT = {name.partition(".")[0] for name in ARGUMENTS if "." in name}  # the tables whose keys fare differently


def _entries(name: str, value: Any) -> list[tuple[str, Any]]:
    if name not in _SPLIT:
        return [(name, value)]
    if isinstance(value, str):
        with suppress(ConfigError):
            value = parse_json(value, name)
    if not isinstance(value, Mapping):
        return [(name, value)]
    return [(f"{name}.{fold(key)}", item) for key, item in value.items() if item is not False]


def from_vllm(table: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return a folded table in our own names, and the names in it that have no effect here."""
    own = {name: value for name, value in table.items() if name not in ARGUMENTS}
    unused = []
    for given in (name for name in table if name in ARGUMENTS and table[name] is not None):
        for name, value in _entries(given, table[given]):
            if name in RENAMED:
                if own.get(RENAMED[name]) not in (None, value):
                    raise key_error(f"{name!r} and {RENAMED[name]!r} are the same setting; drop either", given)
                own[RENAMED[name]] = value
            elif (argument := ARGUMENTS.get(name, ARGUMENTS[given])).accepts(value):
                unused += [] if argument.refused else [name]
            else:
                values = " or ".join(argument.neutral) if argument.takes == "one" else ""
                way_out = f"set it to {values}, or drop it" if values else "drop it"
                spelt = f"{name!r} (--{given.replace('_', '-')})"
                raise key_error(f"vLLM's {spelt} is not supported: {argument.reason}; {way_out}", given)
    return own, unused
