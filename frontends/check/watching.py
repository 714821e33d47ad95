"""Wraps a plugin's methods, to see what it raises and what it does to its arguments."""

import copy
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from forerun.core.api import hooks
from forerun.core.api.acceptor import Acceptor, Verification
from forerun.core.api.observer import Observer
from forerun.core.api.proposer import Proposer
from forerun.core.errors import ConfigError, describe
from forerun.frontends.check.findings import Notes
from forerun.frontends.check.stage import ON_STAGE

_OURS = tuple(str(Path(__file__).parents[2] / folder) for folder in ("core", "kernels", "frontends"))


def _parts(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """All that a plugin could change in an argument, by name."""
    if isinstance(value, Tensor | list | dict):
        yield name, value
    elif isinstance(value, tuple) and value and not isinstance(value[0], int | float | tuple):
        for index, item in enumerate(value):
            yield from _parts(item, f"{name}[{index}]")
    elif isinstance(value, BaseModel):
        yield name, vars(value)
    elif dataclasses.is_dataclass(value):
        names = [one.name for one in dataclasses.fields(value) if one.name[0] != "_" and one.name != "places"]
        for field in names + ["logits"] * isinstance(value, Verification):
            yield from _parts(getattr(value, field), f"{name}.{field}")


def _copied(part: Any) -> Any:
    if isinstance(part, dict):
        return {key: copy.copy(item) if isinstance(item, dict | list) else item for key, item in part.items()}
    return part.clone() if isinstance(part, Tensor) else part.copy()


def _same(part: Any, before: Any) -> bool:
    if not isinstance(part, Tensor):
        return part == before
    return part.shape == before.shape and (
        torch.equal(part, before) or bool(((part == before) | (part.isnan() & before.isnan())).all())
    )


def account_of(error: BaseException) -> str:
    """With the last line of the plugin's own code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [one for one in frames if not one.filename.startswith((*_OURS, str(Path(torch.__file__).parent)))]
    return describe(error) + (f", at {own[-1].filename}, line {own[-1].lineno}" if own else "")


def watch(
    plugin: Any, method: str, argument: str, notes: Notes, then: Callable[[Any, Any], None] | None = None
) -> None:
    """`argument` is what to call its first. `then` is shown that, and the result."""
    call = getattr(plugin, method)

    @functools.wraps(call)
    def watched(*arguments: Any) -> Any:
        parts = [(name, part, _copied(part)) for one in arguments[:1] for name, part in _parts(one, argument)]
        try:
            result = call(*arguments)
        except Exception as error:
            notes.fail("exceptions", f"{method}() raised {account_of(error)}")
            raise
        for name in (name for name, part, before in parts if not _same(part, before)):
            notes.fail("inputs", f"{method}() changed {name}; work on a copy")
        if then:
            then(arguments[0], result)
        return result

    setattr(plugin, method, watched)


def watched_class(base: type, notes: Notes, on_start: Callable[[Any], None]) -> type:
    def start(self: Any, setup: Any) -> None:
        try:
            base.__init__(self, setup)  # type: ignore[misc]
        except (Exception, SystemExit) as error:
            notes.circumstances = ON_STAGE
            notes.fail("exceptions", f"__init__() raised {account_of(error)}")
            raise ConfigError("it failed to start") from error
        watch(self, "close", "", notes)
        on_start(self)

    return type(base.__name__, (base,), {"__init__": start})


class Cast:
    """A plugin that registers each class under its keyword."""

    def __init__(self, **classes: type) -> None:
        self._classes = classes

    def _offer(self, register: hooks.Register, base: type) -> None:
        for name, one in self._classes.items():
            if issubclass(one, base):
                register(f"check:{name}", one)

    @hooks.hookimpl
    def register_proposers(self, register: hooks.Register) -> None:
        self._offer(register, Proposer)

    @hooks.hookimpl
    def register_acceptors(self, register: hooks.Register) -> None:
        self._offer(register, Acceptor)

    @hooks.hookimpl
    def register_observers(self, register: hooks.Register) -> None:
        self._offer(register, Observer)
