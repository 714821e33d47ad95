"""Finds the installed plugins, and builds the chosen ones."""

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import pluggy
from pydantic import BaseModel, ValidationError

from forerun.core.api import hooks
from forerun.core.api.acceptor import Acceptor
from forerun.core.api.observer import Observer
from forerun.core.api.plugin import PLUGIN_API_VERSION, Plugin, Setup
from forerun.core.api.proposer import Proposer
from forerun.core.api.trainer import Trainer, TrainingSetup
from forerun.core.config.spelling import fields_of, fold, fold_keys, tidy
from forerun.core.errors import ConfigError, ForerunError, describe, explain, key_error, logger, unknown

_BASES: dict[str, type[Plugin]] = {"proposer": Proposer, "acceptor": Acceptor, "observer": Observer, "trainer": Trainer}
_Blamed = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Registration:
    """A plugin class, as a package has offered it."""

    kind: str
    name: str
    plugin: type[Any]
    package: str
    default: bool
    spellings: hooks.Spellings
    standby: bool

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"

    @property
    def option_names(self) -> list[str]:
        """The keys of its options, folded."""
        return list(fields_of(self.plugin.Options))

    def choose(self, options: Mapping[str, Any], blamed: _Blamed = nullcontext) -> "Choice":
        with blamed():
            return Choice(self, self._validate(options), blamed)

    def _validate(self, options: Mapping[str, Any]) -> BaseModel:
        if self.plugin.api_version > PLUGIN_API_VERSION:
            raise ConfigError(
                f"{self} from {self.package} needs plugin API {self.plugin.api_version}, "
                f"and this forerun has {PLUGIN_API_VERSION}; upgrade forerun"
            )
        model: type[BaseModel] = self.plugin.Options
        options = fold_keys(options, str(self))
        for key in options.keys() - self.option_names:
            raise key_error(f"{self}: {unknown('option', key, self.option_names)}", key)
        options = tidy(model, options, f"{self}: option")
        try:
            return model.model_validate(options)
        except ValidationError as error:
            place = error.errors()[0]["loc"][:1]
            raise key_error(f"{self}: {explain(error, model, 'option')}", *map(fold, place)) from None
        except Exception as error:
            raise ConfigError(f"{self} failed to check its options: {describe(error)}") from error


@dataclass(frozen=True)
class Choice:
    """A plugin with its options checked, which is done before any model is loaded."""

    registration: Registration
    options: BaseModel
    # Within it, a `ConfigError` gains the key that chose the plugin, or that set the option at fault.
    blamed: _Blamed = dataclasses.field(compare=False)

    def build(self, setup: Setup | TrainingSetup) -> Any:
        with self.blamed():
            try:
                return self.registration.plugin(dataclasses.replace(setup, options=self.options))
            except ForerunError:
                raise
            except Exception as error:
                raise ConfigError(f"{self.registration} failed to start: {describe(error)}") from error


def _register_as(kind: str, package: str, offered: list[Registration]) -> hooks.Register:
    def register(
        name: str, plugin: type, *, default: bool = False, spellings: Any = None, standby: bool = False
    ) -> None:
        if not (isinstance(plugin, type) and issubclass(plugin, _BASES[kind])):
            raise TypeError(f"{kind} {name!r} must be a subclass of forerun.{_BASES[kind].__name__}")
        if not (isinstance(name, str) and re.fullmatch(r"[^\s,+#]+", name)):
            raise TypeError(f"a {kind}'s name is one word, without ',', '+' or '#', not {name!r:.60}")
        options, version = plugin.Options, plugin.api_version
        if not (isinstance(options, type) and issubclass(options, BaseModel) and isinstance(version, int)):
            raise TypeError(f"{kind} {name!r} needs a pydantic model as Options, and a whole number as api_version")
        if standby and kind != "proposer":
            raise TypeError(f"{kind} {name!r} cannot be on standby; only a proposer can")
        # A plugin that cannot run here must not take the default from those that can.
        default = default and version <= PLUGIN_API_VERSION
        offered.append(Registration(kind, name, plugin, package, default, dict(spellings or {}), standby))

    return register


def _cause(error: BaseException) -> str:
    """Say why a plugin failed to load. A name or a hook that forerun lacks may belong to a later release."""
    newer = (
        isinstance(error, pluggy.PluginValidationError)
        or (isinstance(error, ImportError) and error.name == "forerun")
        or (isinstance(error, AttributeError) and error.obj is sys.modules["forerun"])
    )
    return describe(error) + f" (if it is written for a plugin API above {PLUGIN_API_VERSION}, upgrade forerun)" * newer


def listed(plugins: Iterable[object] | object) -> list[object]:
    """Return the plugins as a list, even if a single one was given."""
    return list(plugins if isinstance(plugins, Iterable) else filter(None, [plugins]))


def _stamped(folder: str) -> tuple[str, int]:
    try:
        return os.path.abspath(folder), os.stat(folder or ".").st_mtime_ns
    except OSError:
        return folder, 0


@functools.lru_cache(1)
def _entry_points(search_path: object) -> list[tuple[metadata.EntryPoint, str]]:
    """Find the entry points and their packages. This reads all metadata, so it is cached until a folder changes."""
    return [(one, one.dist.name if one.dist else one.module) for one in metadata.entry_points(group=hooks.PROJECT)]


class Registry:
    """The installed and the given plugins, by kind and by folded name."""

    def __init__(self, plugins: Iterable[object] = ()) -> None:
        self.registered: dict[str, dict[str, Registration]] = {kind: {} for kind in _BASES}
        self._broken: list[str] = []
        self._manager = pluggy.PluginManager(hooks.PROJECT)
        self._manager.add_hookspecs(hooks)
        for entry, package in _entry_points(tuple(map(_stamped, sys.path))):
            try:
                offered = self._offers(entry.load(), package)
            except (Exception, SystemExit) as error:
                self._broken.append(f"plugin {entry.name!r} from {package} failed to load: {_cause(error)}")
                logger.warning(self._broken[-1])
            else:
                self._add(offered)
        for plugin in listed(plugins):
            package = getattr(plugin, "__name__", type(plugin).__name__)
            try:
                offered = self._offers(plugin, package)
            except Exception as error:
                raise ConfigError(f"plugin {package} failed to load: {_cause(error)}") from error
            self._add(offered)

    def _offers(self, plugin: object, package: str) -> list[Registration]:
        """Collect what a plugin registers without adding it yet, so that one that fails midway adds nothing."""
        offered: list[Registration] = []
        if self._manager.is_registered(plugin):
            return offered
        others = self._manager.get_plugins()
        try:
            self._manager.register(plugin, f"{package}-{id(plugin)}")
            self._manager.check_pending()
            if not self._manager.get_hookcallers(plugin):
                raise TypeError("it has no function marked with @forerun.hookimpl")
            for kind in _BASES:
                hook = self._manager.subset_hook_caller(f"register_{kind}s", others)
                hook(register=_register_as(kind, package, offered))
        except BaseException:
            self._manager.unregister(plugin)
            raise
        return offered

    def _add(self, offered: Iterable[Registration]) -> None:
        for one in offered:
            if (rival := self.registered[one.kind].setdefault(fold(one.name), one)) is not one:
                packages = f"{rival.package} and {one.package}"
                raise ConfigError(f"{rival} is registered by both {packages}; remove or rename one")

    def find(self, kind: str, name: str, label: str, also: Iterable[str] = ()) -> Registration:
        """Look up a plugin. An error calls its kind `label`, and lists `also` among the valid names."""
        if (found := self.registered[kind].get(fold(name))) is None:
            known = [one.name for one in self.registered[kind].values()]
            raise ConfigError("; ".join([unknown(label, name, [*known, *also]), *self._broken]))
        return found
