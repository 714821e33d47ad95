"""Rewrites a command line as vLLM would read it into the plain flags that typer parses."""

import difflib
import json
import re
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from typer.core import TyperCommand

from forerun.core.config.from_vllm import ARGUMENTS, from_vllm
from forerun.core.config.spelling import expanded, invisible_in
from forerun.core.config.user_files import parse_json
from forerun.core.config.vllm_names import SHORT
from forerun.core.errors import ConfigError

UNUSED = "forerun.unused"  # in a context's `meta`: the flags of vLLM's that were given, and have no effect
SEVERAL = "TEXT..."  # the metavar of a flag that takes all the words up to the next flag
_VALUE_IF_BARE = {"--hf-token": "true"}
_ROOMY_COLUMNS = 130  # a narrower terminal has no room for both forms of a switch
_SWITCHED = {"true": True, "1": True, "false": False, "0": False}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


_VLLM_FLAGS = {_flag(name): name for name in ARGUMENTS if "." not in name}
_VLLM_FLAGS |= {_flag(f"no_{name}"): name for name, one in ARGUMENTS.items() if one.takes == "nothing"}


def _dotted_value(text: str, as_list: bool) -> Any:
    if as_list:
        return text.split(",")
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return expanded(text)


class _Rewriter:
    """Reads one command line, given each of the command's own flags."""

    def __init__(self, words: list[str], own: Mapping[str, Any], takes_settings: bool) -> None:
        self._words, self._own = deque(words), own
        self._vllm = _VLLM_FLAGS if takes_settings else {}
        self._known = {*own, *self._vllm, "--help"}
        self._pasted: dict[str, Any] = {}  # vLLM's arguments, by name
        self._tables: dict[str, str] = {}  # the JSON so far of each flag that takes a table
        self.unused: list[str] = []

    def _values(self, flag: str, attached: str | None, several: bool = False) -> list[str]:
        """Take a flag's values. The first may begin with a dash, as a generated key can, unless it is a flag too."""
        if attached is not None:
            return [attached]
        if not self._words or self._long(self._words[0])[0] in self._known:
            if flag in _VALUE_IF_BARE:
                return [_VALUE_IF_BARE[flag]]
            raise ConfigError(f"{flag} needs a value; give one")
        values = [self._words.popleft()]
        while several and self._words and not self._words[0].startswith("-"):
            values.append(self._words.popleft())
        return values

    def _switch(self, flag: str, attached: str | None) -> bool:
        """Whether a flag that needs no value is meant as it is spelt."""
        if (meant := _SWITCHED.get("true" if attached is None else attached.lower())) is None:
            raise ConfigError(f"{flag} takes no value but true or false; drop it")
        return meant

    def _with_key(self, flag: str, table: str, keys: str, text: str) -> str:
        """Return the JSON of `table` with one entry set, as by `--flag.outer.inner value`."""
        place = whole = parse_json(table, flag)
        *outer, last = keys.removesuffix("+").split(".")
        for key in outer:
            place = place.setdefault(key, {}) if isinstance(place, dict) else place
        if not isinstance(place, dict):
            raise ConfigError(f"{flag}.{keys} is inside something that is not a table; drop either")
        value = _dotted_value(text, as_list=keys.endswith("+"))
        place[last] = place[last] + value if keys.endswith("+") and isinstance(place.get(last), list) else value
        return json.dumps(whole)

    def _read_vllms(self, flag: str, keys: str, attached: str | None) -> None:
        name = self._vllm[flag]
        takes = ARGUMENTS[name].takes
        if takes == "nothing":
            self._pasted[name] = self._switch(flag, attached) == (flag == _flag(name))
        elif keys:
            [text] = self._values(flag, attached)
            self._pasted[name] = self._with_key(flag, self._pasted.get(name, "{}"), keys, text)
        else:
            values = self._values(flag, attached, takes == "several")
            self._pasted[name] = values if takes == "several" else values[0]

    def _read_own(self, flag: str, keys: str, attached: str | None) -> Iterator[str]:
        option = self._own[flag]
        if option.is_flag:
            opposite = option.secondary_opts if flag in option.opts else option.opts
            yield from [flag] if self._switch(flag, attached) else opposite[:1]
        elif option.metavar == "JSON":
            [text] = self._values(flag, attached)
            flag = option.opts[0]
            self._tables[flag] = self._with_key(flag, self._tables.get(flag, "{}"), keys, text) if keys else text
            yield from (flag, self._tables[flag])  # typer keeps the last
        elif option.metavar == SEVERAL:
            values = self._values(flag, attached, several=True)
            yield from (flag, json.dumps(values) if values[1:] else values[0])
        elif attached is not None or flag in _VALUE_IF_BARE or not self._words:
            yield from (flag, *self._values(flag, attached))
        else:
            yield from (flag, self._words.popleft())  # whatever it looks like, as in `--stop --raw`

    def _long(self, word: str) -> tuple[str, str, str | None]:
        """Split a word into its flag, the dotted keys after that, and any attached value."""
        name, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        flag, _, keys = name.partition(".")
        flag = flag.replace("_", "-")
        if flag in SHORT and flag not in self._own:
            flag = f"-{flag}" if f"-{flag}" in self._own else _flag(SHORT[flag]) if self._vllm else flag
        return flag, keys, value if equals else None

    def _unknown(self, flag: str) -> ConfigError:
        nearest = difflib.get_close_matches(flag, self._known, 1)
        hint = f"did you mean {nearest[0]}?" if nearest else "--help lists them"
        return ConfigError(f"unknown flag {flag!r:.60}; {hint}{invisible_in(flag)}")

    def rewritten(self) -> list[str]:
        plain: list[str] = []
        while self._words and self._words[0] != "--":
            flag, keys, attached = self._long(word := self._words.popleft())
            if flag in ("--help", "-h"):
                return ["--help"]
            if flag in self._own and (not keys or self._own[flag].metavar == "JSON"):
                plain += self._read_own(flag, keys, attached)
            elif flag in self._vllm:
                self._read_vllms(flag, keys, attached)
            elif flag.startswith("--"):
                raise self._unknown(word.partition("=")[0])
            else:
                plain.append(word)
        renamed, self.unused = from_vllm(self._pasted)
        for name, value in renamed.items():
            if _flag(name) not in self._own:
                raise self._unknown(_flag(name))
            plain += [_flag(name), str(value)]
        return [*plain, *self._words]


class Command(TyperCommand):
    """A command that reads flags in all of vLLM's forms, and if it takes settings, vLLM's own flags too."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """typer would cut the names short to make them fit, so in a narrow terminal the --no- forms give way."""
        shown = copy(self)
        if any(one.secondary_opts for one in self.params) and shutil.get_terminal_size().columns < _ROOMY_COLUMNS:
            shown.params = [copy(one) for one in self.params]
            for one in shown.params:
                one.secondary_opts = []
            shown.epilog = "To turn off a switch that shows a default, begin its name with --no-."
        TyperCommand.format_help(shown, ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [one for one in self.params if one.param_type_name == "option"]
        own = {flag: one for one in options for flag in (*one.opts, *one.secondary_opts)}
        rewriter = _Rewriter(args, own, takes_settings="--config" in own)
        plain = rewriter.rewritten()
        ctx.meta[UNUSED] = rewriter.unused
        return super().parse_args(ctx, plain)
