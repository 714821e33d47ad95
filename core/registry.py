"""Finds the installed plugins, and builds the chosen ones."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import pluggy
from pydantic import BaseModel, ValidationError

from forerun.core import hooks
from forerun.core.errors import ConfigError, ForerunError, describe, explain, unknown
from forerun.core.protocol.acceptor import Acceptor
from forerun.core.protocol.observer import Observer
from forerun.core.protocol.plugin import PLUGIN_API_VERSION, Plugin, Setup
from forerun.core.protocol.proposer import Proposer
from forerun.core.protocol.trainer import Trainer, TrainingSetup

logger = logging.getLogger("forerun")

_BASES: dict[str, type[Plugin]] = {"proposer": Proposer, "acceptor": Acceptor, "observer": Observer, "trainer": Trainer}


@dataclass(frozen=True)
class Registration:
    kind: str
    name: str
    plugin: type[Any]
    package: str
    default: bool
    spellings: Mapping[tuple[str, str], Mapping[str, Any]]

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"

    @property
    def option_names(self) -> list[str]:
        return [field.alias or name for name, field in self.plugin.Options.model_fields.items()]

    def choose(self, options: Mapping[str, Any]) -> "Choice":
        if self.plugin.api_version > PLUGIN_API_VERSION:
            raise ConfigError(
                f"{self} from {self.package} needs plugin API {self.plugin.api_version}, "
                f"and this forerun has {PLUGIN_API_VERSION}; upgrade forerun"
            )
        for key in options.keys() - self.option_names:
            raise ConfigError(f"{self}: {unknown('option', key, self.option_names)}")
        try:
            return Choice(self, self.plugin.Options.model_validate(options))
        except ValidationError as error:
            raise ConfigError(f"{self}: {explain(error, self.plugin.Options, 'option')}") from None
        except Exception as error:
            raise ConfigError(f"{self} failed to check its options: {describe(error)}") from error


@dataclass(frozen=True)
class Choice:
    """A plugin with its options checked, which is done before any model is loaded."""

    registration: Registration
    options: BaseModel

    def build(self, setup: Setup | TrainingSetup) -> Any:
        try:
            return self.registration.plugin(dataclasses.replace(setup, options=self.options))
        except ForerunError:
            raise
        except Exception as error:
            raise ConfigError(f"{self.registration} failed to start: {describe(error)}") from error


class Registry:
    def __init__(self, plugins: Iterable[object] = ()) -> None:
        self.registered: dict[str, dict[str, Registration]] = {kind: {} for kind in _BASES}
        self._broken: list[str] = []
        self._manager = pluggy.PluginManager(hooks.PROJECT)
        self._manager.add_hookspecs(hooks)
        for entry in metadata.entry_points(group=hooks.PROJECT):
            package = entry.dist.name if entry.dist else entry.module
            try:
                self._add(entry.load(), package)
            except ConfigError:
                raise
            except Exception as error:
                self._broken.append(f"plugin {entry.name!r} from {package} failed to load: {describe(error)}")
                logger.warning(self._broken[-1])
        for plugin in plugins if isinstance(plugins, Iterable) else filter(None, [plugins]):
            package = getattr(plugin, "__name__", type(plugin).__name__)
            try:
                self._add(plugin, package)
            except ConfigError:
                raise
            except Exception as error:
                raise ConfigError(f"plugin {package} failed to load: {describe(error)}") from error

    def _add(self, plugin: object, package: str) -> None:
        if self._manager.is_registered(plugin):
            return
        self._manager.register(plugin, f"{package}-{id(plugin)}")
        others = [other for _, other in self._manager.list_name_plugin() if other is not plugin]
        try:
            self._manager.check_pending()
            if not self._manager.get_hookcallers(plugin):
                raise TypeError("it has no function marked with @forerun.hookimpl")
            for kind in _BASES:
                hook = self._manager.subset_hook_caller(f"register_{kind}s", others)
                hook(register=self._register_as(kind, package))
        except Exception:
            self._manager.unregister(plugin)
            raise

    def _register_as(self, kind: str, package: str) -> hooks.Register:
        def register(name: str, plugin: type, *, default: bool = False, spellings: Any = None) -> None:
            if not (isinstance(plugin, type) and issubclass(plugin, _BASES[kind])):
                raise TypeError(f"{kind} {name!r} must be a subclass of forerun.{_BASES[kind].__name__}")
            options, version = plugin.Options, plugin.api_version
            if not (isinstance(options, type) and issubclass(options, BaseModel) and isinstance(version, int)):
                raise TypeError(f"{kind} {name!r} needs a pydantic model as Options, and a whole number as api_version")
            if rival := self.registered[kind].get(name):
                raise ConfigError(f"{rival} is registered by both {rival.package} and {package}; remove or rename one")
            self.registered[kind][name] = Registration(kind, name, plugin, package, default, spellings or {})

        return register

    def find(self, kind: str, name: str, label: str, also: Iterable[str] = ()) -> Registration:
        """`label` is what the user's config calls this kind, and `also` what else it accepts."""
        if name not in self.registered[kind]:
            raise ConfigError("; ".join([unknown(label, name, [*self.registered[kind], *also]), *self._broken]))
        return self.registered[kind][name]
