"""Runs a plugin in engines with its methods wrapped, to see what it raises and what it does to its arguments."""

import copy
import dataclasses
import functools
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from forerun.core.api import hooks
from forerun.core.api.acceptor import Acceptor, Verification
from forerun.core.api.observer import Observer
from forerun.core.api.outputs import RequestOutput
from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import Proposer
from forerun.core.engine.engine import Engine, engine_on
from forerun.core.errors import ConfigError, describe
from forerun.core.registry.registry import Registration
from forerun.core.scheduler.input_processor import Prompt
from forerun.frontends.check.findings import FindingLog
from forerun.frontends.check.tiny_model import ON_TINY_MODEL, TinyModel, settings_for

Requests = Mapping[str, tuple[Prompt, SamplingParams]]
_OURS = tuple(str(Path(__file__).parents[2] / folder) for folder in ("core", "kernels", "frontends"))


def run_all(engine: Engine, requests: Requests) -> dict[str, RequestOutput]:
    results: dict[str, RequestOutput] = {}
    for name, request in requests.items():
        engine.add_request(name, *request)
    while engine.has_unfinished_requests():
        results |= {result.request_id: result for result in engine.step() if result.finished}
    return results


def _parts(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each part of an argument that a plugin could change, with its name."""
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
    if part.shape != before.shape:
        return False
    return torch.equal(part, before) or bool(((part == before) | (part.isnan() & before.isnan())).all())


def describe_with_line(error: BaseException) -> str:
    """Describe an error, and name the last line of the plugin's own code in its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [one for one in frames if not one.filename.startswith((*_OURS, str(Path(torch.__file__).parent)))]
    return describe(error) + (f", at {own[-1].filename}, line {own[-1].lineno}" if own else "")


@dataclasses.dataclass(eq=False)  # pluggy needs to hash it
class _PluginBundle:
    """A plugin package in memory, which registers each of its classes under the given name."""

    classes: Mapping[str, type]

    def _offer(self, register: hooks.Register, base: type) -> None:
        for name, one in self.classes.items():
            if issubclass(one, base):
                register(name, one)

    @hooks.hookimpl
    def register_proposers(self, register: hooks.Register) -> None:
        self._offer(register, Proposer)

    @hooks.hookimpl
    def register_acceptors(self, register: hooks.Register) -> None:
        self._offer(register, Acceptor)

    @hooks.hookimpl
    def register_observers(self, register: hooks.Register) -> None:
        self._offer(register, Observer)


@dataclasses.dataclass
class Harness(ABC):
    """Starts engines with one plugin and one set of its options, and logs the rules that the plugin breaks."""

    registration: Registration
    options: Mapping[str, Any]
    log: FindingLog
    plugins: Iterable[object]  # the caller's, as for `Engine`
    instance: Any = None  # the plugin in the latest engine

    @property
    def name(self) -> str:
        """The name of the watched subclass. The plugin itself is registered too, so its own name is taken."""
        return f"checked:{self.registration.name}"

    @abstractmethod
    def _watch_methods(self) -> None:
        """Call `_watch` for each method of a new `instance` that the engine calls."""

    def _watch(self, method: str, argument: str = "", then: Callable[[Any, Any], object] | None = None) -> None:
        """Wrap a method. `argument` names its first argument in findings; `then` gets that argument and the result."""
        call = getattr(self.instance, method)

        @functools.wraps(call)
        def watched(*arguments: Any) -> Any:
            parts = [(name, part, _copied(part)) for one in arguments[:1] for name, part in _parts(one, argument)]
            try:
                result = call(*arguments)
            except Exception as error:
                self.log.fail("exceptions", f"{method}() raised {describe_with_line(error)}")
                raise
            for name in (name for name, part, before in parts if not _same(part, before)):
                self.log.fail("inputs", f"{method}() changed {name}; work on a copy")
            if then:
                then(arguments[0], result)
            return result

        setattr(self.instance, method, watched)

    def _start_engine(self, model: TinyModel, helpers: Mapping[str, type], **settings: Any) -> Engine:
        """Start an engine whose settings can choose the watched plugin by `name`, and any of the `helpers`."""
        base = self.registration.plugin

        def start(instance: Any, setup: Any) -> None:
            try:
                base.__init__(instance, setup)
            except (Exception, SystemExit) as error:
                self.log.circumstances = ON_TINY_MODEL
                self.log.fail("exceptions", f"__init__() raised {describe_with_line(error)}")
                raise ConfigError("it failed to start") from error
            substitute = getattr(instance, "substitute", None)
            self.instance = substitute if isinstance(substitute, Proposer) else instance
            self._watch("close")
            self._watch_methods()

        bundle = _PluginBundle({self.name: type(base.__name__, (base,), {"__init__": start}), **helpers})
        return engine_on(model.target, settings_for(model.folder, **settings), [*self.plugins, bundle])
